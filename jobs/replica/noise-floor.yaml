extends: ../noise-floor.yaml
base: ../replica.yaml
arms.predictor-read: false
