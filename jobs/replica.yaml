# The recipe in the public code of "A JEPA Recipe for Tabular Foundation Models". Takes days of GPU time.
# The authors trained in fp32; add --set precision=fp32 to do the same.
name: replica
seeds: [0]

prior:
  name: graph
  batch_size: 4
  rows: [128, 1024]
  features: [1, 100]
  shapes: features_first
  max_cells: 65536
  classification_share: 0.7
  max_classes: 10
  shuffle_columns: true
  missing_share: 0.3
  max_missing_rate: 0.1
  missing_rates: per_table

model:
  name: replica
  layers: 6
  heads: 8
  width: 256
  mlp_ratio: 4
  bins: 32
  support: 3.2                # bins of width 0.2, of which 30 lie between -3 and 3
  class_labels: value
  max_classes: 32             # classes per forward pass; labels are values, so this adds no parameters
  context_split: false

masking:
  context_share: [0.3, 0.9]
  policies: [query_cells]

optimizer: {learning_rate: 5.0e-4, betas: [0.9, 0.999], clip_norm: 1.0}
stop: {every: 250, patience: 80, min_gain: 0.002, max_steps: 1000000}

validation:
  seed: 10000
  per_seed: true
  batches: 8                  # 32 tables
  support: 3.1
  masking: {context_share: [0.3, 0.9], policies: [query_cells]}
  rank_cells: 512

checkpoints: {snapshot_every: 5000, score_every: 20000}
scoring:
  suite: paper                # the paper's 147 OpenML tables
  protocol: replica
compute: {threads: 2, prefetch: 64, micro_batch_cells: auto}
cache: {gigabytes: 200}

arms:
  ds: {}
  jepa:
    validation: {batches: 16} # 64 tables; the first 32 are those of ds
    model: {predictor_layers: 4, context_split: true}
    objective: {latent_weight: 1.0, latent_target: difference, ema_decay: 0.996}
    masking:
      policies: [query_cells, query_columns, query_blocks]
      warmup_steps: 4000
      warmup_policy: query_column
  predictor-read:             # the variant that collapsed
    like: jepa
    model: {head_reads: predictor}
    stop: {max_steps: 20000, patience: 1000000}
