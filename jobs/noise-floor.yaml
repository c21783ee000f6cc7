# The variation between two runs of one recipe on the same tables. They have different initial weights, since runs
# with the same ones would be identical.
extends: paper.yaml
seeds: [0, 1, 2]

arms:
  jepa: false
  ds-again: {like: ds, init_seed_offset: 1000000}
