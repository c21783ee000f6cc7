extends: ../seeds.yaml
base: ../small.yaml
