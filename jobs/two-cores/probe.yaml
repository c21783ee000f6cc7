extends: ../probe.yaml
base: ../small.yaml
