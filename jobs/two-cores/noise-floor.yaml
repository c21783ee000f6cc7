extends: ../noise-floor.yaml
base: ../small.yaml
