# The study that trained the shipped checkpoint. It starts from `default-1`, adds learned features, and continues on
# the `hard` prior.
extends: default.yaml
name: default-2
workers: 2

stop: {max_seconds: null, max_steps: 30000, every: 500}
validation: {batches: 24, prior: {name: hard, rows: [64, 512], features: [2, 40], shapes: log_uniform}}
checkpoints: {snapshot_every: 1000, resume_every: 100}
scoring: {baselines: []}

arms:
  fast: false
  encoder:
    init_from: default-1
    prior:
      name: hard
      batch_size: 4
      rows: [48, 1024]
      row_multiple: 16
      features: [2, 100]
      shapes: log_uniform
      classification_share: 0.6
    model: {learned_features: true}
    masking: {policies: [target, target, target, target, target, cells]}
    optimizer: {learning_rate: 2.0e-3, betas: [0.95, 0.99], warmup_steps: 100}
    precision: fp32
