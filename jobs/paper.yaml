# "A JEPA Recipe for Tabular Foundation Models" at full scale. Takes days of GPU time.
# The paper does not specify the values marked "ours". All other values are the paper's.
name: paper
seeds: [0]                    # one seed per arm; its value is ours
workers: 1                    # ours

prior:
  name: graph
  rows: [128, 1024]
  features: [2, 100]          # the lower bound is ours
  max_cells: 65536
  classification_share: 0.7
  max_classes: 10
  missing_share: 0.3
  max_missing_rate: 0.3       # ours
  batch_size: 8               # ours

model:
  layers: 6
  heads: 8
  width: 256
  bins: 32
  class_labels: value
  head_reads: encoder
  mlp_ratio: 4                # ours
  code_width: 128             # ours
  row_summary: true           # ours
  similarity_init: true       # ours

masking:
  policies: [cells]
  share: 0.2                  # ours
  target_share: [0.2, 0.5]    # ours

objective:
  value_weight: 1.0

optimizer:
  learning_rate: 5.0e-4
  betas: [0.9, 0.999]         # ours
  weight_decay: 0.0           # ours
  warmup_steps: 500           # ours
  clip_norm: 1.0              # ours

stop:
  every: 250
  patience: 80
  min_gain: 0.002
  max_steps: 1000000

checkpoints:
  snapshot_every: 5000
  score_every: 20000

scoring:
  suite: paper                # the paper's 147 OpenML tables
  protocol: paper
  rows: 1024
  features: 64
  test_rows: 512
  splits: 3
  baselines: [linear, histgb]

precision: auto               # ours
compute:                      # ours
  threads: 2
  prefetch: 64
  micro_batch_cells: auto
cache:                        # ours; holds all tables of ds, at about 0.9 MB per step
  gigabytes: 200

arms:
  ds:
    validation: {batches: 4}  # 32 tables
  jepa:
    validation: {batches: 8}  # 64 tables; the first 32 are those of ds
    model: {predictor_layers: 4, context_split: true, mask_tokens: true}
    objective: {latent_weight: 1.0, latent_target: difference, ema_decay: 0.996}
    masking: {policies: [cells, columns, rectangles], warmup_steps: 4000}

formerly: {scoring.suite: builtin}  # applies to study directories created by the first release
