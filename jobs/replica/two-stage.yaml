extends: ../two-stage.yaml
base: ../replica.yaml
arms.predictor-read: false
