# The recipe with the best score per second that we have found, against the paper's value-only arm, for 15 minutes each.
name: fast
seeds: [0]

prior: {name: scm, row_multiple: 64}
optimizer: {learning_rate: 3.0e-3, betas: [0.9, 0.99], warmup_steps: 20}
stop: {max_seconds: 900, every: 100, patience: 1000}
validation: {batches: 4}
checkpoints: {snapshot_every: 100, score_every: 100000}
scoring: {protocol: fair, rows: 256, features: 12}

arms:
  ds:
    prior: {batch_size: 4, rows: [64, 128], features: [2, 12]}
    model: {width: 64, layers: 2, heads: 2, mlp_ratio: 2}
  fast:
    prior: {batch_size: 2, rows: [64, 384], features: [2, 24], classification_share: 0.6}
    model:
      width: 32
      layers: 1
      heads: 1
      mlp_ratio: 2
      group: 8
      bins: 128
      support: 6
      kernels: [additive, gaussian, gaussian, laplace, laplace, laplace]
    masking: {policies: [target, target, target, target, target, target, target, cells]}
    precision: fp32  # the transformer takes so little of a step that bf16 gives no speedup
