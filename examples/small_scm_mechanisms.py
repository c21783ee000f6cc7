"""The random functions of `small_scm.py`, each from `causes` [rows, parents] to an effect [rows]."""

import numpy as np


def apply_mlp(rng, causes):
    """Apply an MLP whose small weights keep it close to linear, so that an effect is informative about its causes."""
    parent_count = causes.shape[1]
    unit_count = rng.integers(4, 17)
    activation = rng.choice([np.tanh, lambda x: x.clip(0), np.sin])
    weights = rng.normal(size=(parent_count, unit_count)) / parent_count**0.5
    return activation(causes @ weights + rng.normal(size=unit_count) / 2) @ rng.normal(size=unit_count)


def apply_tree(rng, causes):
    """Apply a tree of depth up to 3, in which node n has the children 2n and 2n + 1, and node 1 always splits."""
    rows, parent_count = causes.shape
    split_inputs = rng.integers(parent_count, size=8)
    thresholds = rng.normal(size=8)
    is_split = rng.random(8) < 0.7
    node = np.ones(rows, int)
    for depth in range(3):
        child = 2 * node + (causes[np.arange(rows), split_inputs[node]] > thresholds[node])
        node = np.where(is_split[node] | (depth == 0), child, node)
    return rng.normal(size=16)[node]


def apply_step_function(rng, causes):
    """Apply a piecewise constant function of a linear projection."""
    projection = causes @ rng.normal(size=causes.shape[1])
    step_values = rng.normal(size=8)
    thresholds = projection.mean() + (projection.std() + 1e-8) * rng.normal(size=rng.integers(2, 8))
    return step_values[(projection[:, None] >= thresholds).sum(axis=1)]
