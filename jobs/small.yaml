# Both arms of the paper, scaled down to a few minutes per run on two CPU cores. Other small studies extend this one.
name: small
seeds: [0]

prior:
  name: scm
  batch_size: 4
  rows: [64, 128]
  row_multiple: 64  # limits the number of shapes, since a CPU compiles and caches bf16 kernels for each
  features: [2, 12]

model: {width: 64, layers: 2, heads: 2, mlp_ratio: 2, code_width: 32}
optimizer: {learning_rate: 3.0e-3, betas: [0.9, 0.99], warmup_steps: 20}
stop: {every: 100, patience: 4, max_steps: 1000}
validation: {batches: 12}
checkpoints: {snapshot_every: 500, score_every: 500}

arms:
  ds: {}
  jepa:
    model: {predictor_layers: 1}
    objective: {latent_weight: 1.0}
    masking: {policies: [cells, columns, rectangles], warmup_steps: 100}
