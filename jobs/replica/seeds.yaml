extends: ../seeds.yaml
base: ../replica.yaml
arms.predictor-read: false
