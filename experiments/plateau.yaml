# Tests whether the latent loss improves the authors' recipe at equal FLOPs. plateau-reached.yaml tests at convergence.
extends: base.yaml
name: plateau
seeds: [0, 1, 2, 3, 4, 5]
contrast: {a: jepa, b: control, metric: score}
verdict: {smallest_difference: 0.005}

stop: {max_flops: 1.0e+13, max_steps: 1000000, patience: 20}
search: {optimizer.learning_rate: {low: 1.0e-3, high: 1.6e-2, log: true}}
tuning: {trials: 5}

arms:
  control: {like: jepa, objective.latent_weight: 0}
  # With an untrained head, tuning has no metric, so this arm uses the authors' learning rate for small latent runs.
  latent-only:
    like: jepa
    objective.value_weight: 0
    optimizer.learning_rate: 2.0e-3
    stop: {max_flops: 5.0e+12, patience: 1000000}
  two-stage: {like: ds, init_from: latent-only, stop.max_flops: 5.0e+12}
  # Added post hoc: the tuned learning rate of ds, 0.016, trains poorly at some seeds. This is the second-best rate.
  ds-slower: {like: ds, optimizer.learning_rate: 8.0e-3}
