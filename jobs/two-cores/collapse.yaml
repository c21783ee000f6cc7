# This uses the smallest model, so that two cores can train for all of the paper's 20,000 steps.
extends: ../collapse.yaml
base: ../smoke.yaml
validation: {batches: 16}
