# The smallest model that the paper's authors recorded, on their small prior: hours on a CPU.
extends: replica
name: p2_anycell

prior:
  name: small_scm.py:table
  batch_size: 32
  rows: [64, 150]
  features: [2, 7]
  shapes: uniform
  classification_share: 0
model: {width: 96, heads: 4, mlp_ratio: 2, layers: 3, args: {cls_columns: 0, rotary: false}}
optimizer: {learning_rate: 4.0e-3}
stop: {max_steps: 20000, patience: 1000000}
checkpoints: {snapshot_every: 1000}
scoring: {suite: builtin, rows: 128, features: 8, splits: 5}
compute: {threads: 1, prefetch: 8, micro_batch_cells: 6000}
cache: {gigabytes: 0}

arms: {jepa: false, predictor-read: false}
