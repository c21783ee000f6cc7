extends: ../probe-checkpoint.yaml
base: ../small.yaml
