# Tests the latent loss at convergence: the arms of plateau.yaml at their tuned learning rates, with no FLOP budget.
extends: plateau.yaml
name: plateau-reached

stop: {max_flops: null}
search: null

arms:
  ds: {optimizer.learning_rate: 8.0e-3}  # that of ds-slower, since the tuned rate is too high for some seeds
  ds-slower: false
  jepa: {optimizer.learning_rate: 4.0e-3}
  two-stage: {stop.max_flops: null}
