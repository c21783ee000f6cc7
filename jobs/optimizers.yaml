# Schedule-free AdamW against Muon at equal FLOPs, each with a tuned learning rate. Takes minutes on two cores.
extends: small.yaml
name: optimizers
seeds: [0, 1, 2, 3]
contrast: {a: muon, b: schedulefree}

stop: {max_flops: 1.0e+12, max_steps: 100000, patience: 1000}
validation: {batches: 24}
checkpoints: {snapshot_every: 100000, score_every: 100000}
search: {optimizer.learning_rate: {low: 3.0e-4, high: 1.0e-1, log: true}}

arms:
  ds: false
  jepa: false
  schedulefree: {}
  muon: {optimizer: {name: muon, decay: linear}}
