# Small tables followed by large ones, against only large ones, at equal total FLOPs. Takes minutes on two cores.
extends: small.yaml
name: curriculum
seeds: [0, 1, 2]
contrast: {a: small-then-large, b: large}

stop: {max_steps: 100000, patience: 1000}
checkpoints: {snapshot_every: 100000, score_every: 100000}

arms:
  ds: false
  jepa: false
  large: {stop.max_flops: 6.0e+11}
  small: {prior: {rows: [32, 32], row_multiple: 32, features: [2, 6]}, stop.max_flops: 1.5e+11}
  small-then-large: {init_from: small, stop.max_flops: 4.5e+11}
