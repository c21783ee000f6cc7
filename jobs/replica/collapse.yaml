extends: ../collapse.yaml
base: ../replica.yaml
