# The study that trained the checkpoint `default-1`: `fast` with more layers and larger tables, for two hours on one
# core.
extends: fast.yaml
name: default

stop: {max_seconds: 7200, every: 200}
validation: {batches: 6}
checkpoints: {snapshot_every: 2000}
scoring: {protocol: paper, rows: 1024, features: 64}

arms:
  ds: false
  fast:
    prior: {version: 1, rows: [48, 1024], row_multiple: 16, features: [2, 100], shapes: log_uniform}
    model:
      width: 64
      layers: 2
      heads: 2
      kernels: [additive, additive, gaussian, gaussian, gaussian, laplace, laplace, laplace]
    masking: {policies: [target, target, target, target, target, cells]}
    optimizer: {learning_rate: 2.0e-3, betas: [0.95, 0.99], warmup_steps: 100}
