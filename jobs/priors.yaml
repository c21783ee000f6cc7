# Appendix A.2 of the paper: a value head that reads the predictor, on three priors, against one that reads the
# encoder, on `graph`.
extends: collapse.yaml
prior: {name: graph}
validation: {prior: null}  # each arm is validated on its training prior, as in the paper

arms:
  predictor-read-scm: {like: predictor-read, prior.name: scm}
  predictor-read-mixed: {like: predictor-read, prior.name: mixed}
