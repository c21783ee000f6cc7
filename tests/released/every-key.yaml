# Sets every study key of the release, and names each built-in value. It is only planned, never run.
extends: control
base: small
name: every-key
seeds: [0, 1, 2]
workers: 1
contrast: {a: transformer, b: kernel, metric: log_loss}
verdict: {smallest_difference: 0.01, most_seeds: 4}
scoring:
  suite: builtin
  protocol: fair
  rows: 64
  features: 4
  test_rows: 16
  splits: 1
  baselines: [linear, {name: histgb, args: {max_iter: 5}, label: short}]
tuning: {trials: 2, seed: 7}
cluster:
  concurrent_runs: 1
  prior_actors: 2
  scorers: 1
  retries: 1
  wait_for_nodes: 1
  nodes: [{cpus: 8, gpus: 1, count: 2}]
cache: {gigabytes: 1}
tracking: {uri: "sqlite:///mlflow.db", experiment: keys, final_wait: 1}

arms:
  transformer:
    prior:
      name: scm
      version: 1
      args: {}
      weight: 2
      mix: [{name: hard, weight: 0.5}]
      batch_size: 2
      rows: [32, 64]
      features: [2, 4]
      shapes: uniform
      row_multiple: 16
      max_cells: 4096
      classification_share: 0.5
      max_classes: 4
      missing_share: 0.2
      max_missing_rate: 0.2
      missing_rates: per_column
      shuffle_columns: false
      reuse: 2
    model:
      name: transformer
      block: {name: standard, args: {}}
      width: 16
      layers: 1
      heads: 2
      mlp_ratio: 1
      bins: 16
      support: 4
      max_classes: 10
      class_labels: embedding
      code_width: 8
      row_summary: false
      similarity_init: false
      predictor_layers: 1
      head_reads: predictor
      context_split: false
      mask_tokens: false
    objective: {value_weight: 0.5, latent_weight: 1, latent_target: full, ema_decay: 0.9, terms: {}}
    masking:
      policies: [cells, columns, rectangles, target]
      share: 0.3
      warmup_steps: 2
      warmup_policy: cells
      target_share: [0.1, 0.3]
    optimizer: {name: schedulefree, learning_rate: 1.0e-3, betas: [0.8, 0.9], weight_decay: 0.1, clip_norm: null}
    stop:
      every: 10
      metric: latent_loss
      patience: 3
      min_gain: 0.01
      max_steps: 100
      max_flops: 1.0e+12
      max_seconds: 60
      share: 0.5
    validation:
      batches: 1
      seed: 3
      prior: {rows: [64, 64]}
      support: 3
      per_seed: true
      rank_cells: 64
      masking:
        policies: [cells]
        share: 0.1
        target_share: [0.1, 0.2]
        context_share: null
        warmup_steps: 0
        warmup_policy: target
    precision: fp32
    init_seed_offset: 1
    checkpoints: {resume_every: 20, resume_keep: 3, snapshot_every: 50, score_every: 100}
    compute: {device: cpu, threads: 1, gpu_share: 1, micro_batch_cells: 1024, recompute: true, compile: false, prefetch: 2}
  kernel:
    prior: {name: hard, shapes: log_uniform}
    model: {group: 2, kernels: [additive, gaussian, laplace], learned_features: true, blend: false, head_reads: encoder}
    objective: {kernel_weight: 0.5}
    optimizer: {name: muon, args: {momentum: 0.9}, warmup_steps: 5, decay: cosine, decay_steps: 50, final_share: 0.1}
    stop: {metric: target_column_value_mse}
    precision: auto
    compute: {device: auto, micro_batch_cells: auto}
  replica:
    prior: {name: graph, shapes: features_first, missing_rates: per_table, shuffle_columns: true}
    model: {name: replica, class_labels: value, predictor_layers: 1, args: {cls_columns: 2, rotary: false, pre_norm: true}}
    objective: {latent_weight: 1, latent_target: difference}
    masking: {context_share: [0.3, 0.9], policies: [query_cells, query_column, query_columns, query_blocks]}
    optimizer: {name: adamw, decay: linear}
    stop: {metric: value_loss}
    precision: bf16
    compute: {device: cuda, gpu_share: 0.5, compile: true}
  mixed:
    prior: {name: mixed}
    optimizer: {decay: none}
    stop: {metric: value_mse}
  real-tables:
    prior: {name: tables, folder: real-tables, target: price}
    stop: {metric: target_column_value_loss}
  probe-of-arm: {probe: {arm: mixed}}
  probe-of-checkpoint: {probe: {checkpoint: default-1, trust_code: true}}
  stage-of-arm: {init_from: {arm: mixed}}
  stage-of-checkpoint: {init_from: {checkpoint: default-2, trust_code: true}}
  short-stage: {init_from: mixed}
  searched:
    like: mixed
    search: {optimizer.learning_rate: {low: 1.0e-3, high: 0.1, log: true}, masking.share: [0.1, 0.2]}
  gridded: {grid: {optimizer.learning_rate: [0.001, 0.01]}}
