extends: ../ablations.yaml
base: ../small.yaml
