"""A custom loss term: the distance from the predicted mean to the true value, which a cross-entropy ignores."""

from torch.nn import functional


def distance(batch, delta=1.0):
    """Return the Huber loss [M] of each hidden cell. `batch` also has the head's `logits` and its input, `latents`."""
    return functional.huber_loss(batch.predictions, batch.truth, delta=delta, reduction="none")
