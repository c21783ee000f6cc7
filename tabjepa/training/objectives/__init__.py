"""The training objective: a weighted sum of loss terms.

- `terms`: the interface of a loss term, and the value loss (equation 1 of the paper).
- `jepa`: the latent loss, which equation 2 adds to it.
- `objective`: runs a recipe's built-in and custom terms.
"""
