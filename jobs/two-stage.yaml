# Latent-only pretraining for a fixed number of steps, then a probe. `probe-untrained` is the control: a probe of
# the initial weights. The first stages have no trained head, so their scores are meaningless.
extends: paper.yaml
seeds: [0, 1, 2]
contrast: {a: two-stage, b: probe-untrained}

arms:
  latent-only: {like: jepa, objective.value_weight: 0, stop: {max_steps: 100000, patience: 1000000}}
  untrained: {like: latent-only, stop.max_steps: 1, optimizer.learning_rate: 1.0e-30}
  two-stage: {like: ds, probe.arm: latent-only}
  probe-untrained: {like: ds, probe.arm: untrained}
