extends: ../priors.yaml
base: ../smoke.yaml
stop: {max_steps: 1000, every: 50}  # the graph prior generates about 3 tables per second per core
validation: {batches: 16}
