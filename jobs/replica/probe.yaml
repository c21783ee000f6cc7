extends: ../probe.yaml
base: ../replica.yaml
arms.predictor-read: false
