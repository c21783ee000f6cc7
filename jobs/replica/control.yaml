extends: ../control.yaml
base: ../replica.yaml
arms.predictor-read: false
