# Whether harder tables and learned features improve the recipe of `default-1`. This selects a recipe, so set
# scoring.suite to tables on which no result will be reported.
extends: default.yaml
name: choices
seeds: [0, 1, 2]
contrast: {a: encoder, b: hard, metric: log_loss}
verdict: {smallest_difference: 0.003}

stop: {max_seconds: null, max_steps: 4000, every: 500}
validation: {batches: 24, prior: {name: hard, rows: [64, 512], features: [2, 40], shapes: log_uniform}}
checkpoints: {snapshot_every: 4000, resume_every: 100}
scoring: {protocol: fair, splits: 2, baselines: []}

arms:
  hard: {like: fast, prior: {name: hard}}
  encoder: {like: hard, model: {learned_features: true}}
