# Finds the widths and learning rates at which a head on the predictor collapses. A run counts as collapsed if its
# final MSE is at least 98% of the mean predictor's.
extends: base.yaml
name: collapse

stop: {max_steps: 3000}
validation: {batches: 16}
scoring: {splits: 1}

arms:
  ds: false
  jepa: {masking.warmup_steps: 500}
  narrow:
    like: jepa
    model.head_reads: predictor
    grid: {model.args.pre_norm: [false, true], optimizer.learning_rate: [0.002, 0.008, 0.032]}
  middle: {like: narrow, model: {width: 96, heads: 4}}
  # Added post hoc: controls with the head on the encoder, at the lowest learning rate that collapsed at each width.
  narrow-encoder: {like: jepa, optimizer.learning_rate: 0.032}
  middle-encoder: {like: jepa, model: {width: 96, heads: 4}, optimizer.learning_rate: 0.008}
  wide:
    like: narrow
    model: {width: 256, heads: 8}
    grid: {optimizer.learning_rate: [0.0005, 0.002]}
