# Common settings, with keys that every release knows. The suite is written beside this file.
prior: {batch_size: 2, rows: [24, 32], features: [2, 4]}
model: {width: 8, layers: 1, heads: 1, mlp_ratio: 1, code_width: 4, bins: 12}
optimizer: {learning_rate: 0.01}
stop: {every: 2, max_steps: 4}
validation: {batches: 1}
scoring: {suite: suite, rows: 24, test_rows: 16, features: 3, splits: 1, baselines: [linear]}
precision: fp32
cache: {gigabytes: 0}
arms: {ds: {}}
