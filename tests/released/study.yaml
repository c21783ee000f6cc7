name: released
prior: {batch_size: 2, rows: [16, 24], features: [2, 4]}
model: {width: 8, layers: 1, heads: 1, mlp_ratio: 1, code_width: 4, bins: 12}
optimizer: {learning_rate: 0.01, warmup_steps: 6, weight_decay: 0.1}
stop: {every: 4, max_steps: 8}
validation: {batches: 1}
scoring: {rows: 32, test_rows: 16, features: 3, splits: 1, baselines: [linear]}
precision: fp32
cache: {gigabytes: 0}
arms:
  ds: {}
  jepa:
    model: {predictor_layers: 1, head_reads: predictor}
    objective: {latent_weight: 1}
    masking: {policies: [cells, columns], warmup_steps: 2}
  kernel:
    prior: {rows: [24, 32]}
    model: {group: 2, kernels: [gaussian], support: 6}
    masking: {policies: [target]}
  probe: {probe.arm: kernel}
