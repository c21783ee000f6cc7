# The arms of `small` with seconds of training, to check an installation or a cluster. The networks learn little.
extends: small.yaml
name: smoke

prior: {rows: [32, 48], row_multiple: 16, features: [2, 5]}
model: {width: 32, layers: 1, code_width: 16}
stop: {every: 10, max_steps: 30}
validation: {batches: 2}
scoring: {rows: 128, features: 8, splits: 1, baselines: [linear]}

arms:
  jepa:
    masking: {warmup_steps: 5}
