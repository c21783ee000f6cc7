extends: ../control.yaml
base: ../small.yaml
