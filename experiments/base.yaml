# Shared settings: the authors' network, masks, losses and small prior, scaled down to converge on one CPU core.
extends: ../examples/p2_anycell.yaml

prior: {batch_size: 4}
model: {width: 32, heads: 2, mlp_ratio: 4, layers: 2, args: {cls_columns: 4, rotary: true}}
precision: fp32
validation: {per_seed: false, batches: 64}
checkpoints: {snapshot_every: 1000000, score_every: 1000000}
scoring: {protocol: fair, rows: 128, features: 7, splits: 3, baselines: []}

arms:
  jepa:
    model: {predictor_layers: 1, context_split: true}
    objective: {latent_weight: 1.0, latent_target: difference, ema_decay: 0.996}
    masking: {policies: [query_cells, query_columns, query_blocks], warmup_steps: 1000, warmup_policy: query_column}
