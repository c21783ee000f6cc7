# The paper's two fixed-budget runs, which differ only in whether the value head reads the encoder or the predictor.
extends: paper.yaml
stop: {max_steps: 20000, every: 250, patience: 1000000}
contrast: {a: predictor-read, b: jepa}

arms:
  ds: false
  predictor-read: {like: jepa, model.head_reads: predictor}
