# Inherits its seeds and its arms from a bundled study that has changed since the first release.
extends: quickstart
prior: {batch_size: 2, rows: [24, 32], row_multiple: 8, features: [2, 4]}
model: {width: 8, layers: 1, heads: 1, mlp_ratio: 1, code_width: 4, bins: 12}
stop: {every: 2, max_steps: 6}
validation: {batches: 1}
scoring: {suite: suite, rows: 24, test_rows: 16, features: 3, splits: 1, baselines: [linear]}
precision: fp32
cache: {gigabytes: 0}
