"""Training of one run, with no knowledge of studies or of Ray.

Where to start reading:

- `trainer`: the training loop, which steps, saves checkpoints and validates.
- `learner`: one optimization step.
- `objectives`: the paper's value loss (equation 1) and latent loss (equation 2).
- `early_stopping`: the rule that ends a run.
- `data_loader`, `batches` and `masking`: how a prior's tables become masked micro-batches.
- `recipe`: the settings of all of these.
"""
