# The reference for every example: the value-only arm of `small`, with enough seeds for a verdict.
extends: small
seeds: [0, 1, 2]
stop: {max_steps: 300}
arms: {jepa: false}
