"""A custom prior: the small causal model of the paper's authors. It needs `prior.classification_share: 0`."""

import numpy as np
from small_scm_mechanisms import apply_mlp, apply_step_function, apply_tree


def table(rng, rows, features, classes):
    """Return X [rows, features] and y [rows], which are random nodes of a DAG. Some of them are discretized."""
    edge_probability = rng.uniform(0.15, 0.5)
    nodes = np.zeros((rows, features + 1 + rng.integers(4)))
    for node in range(nodes.shape[1]):
        parents = rng.permutation(np.flatnonzero(rng.random(node) < edge_probability))[:3]
        if node and not len(parents) and rng.random() < 0.7:
            parents = rng.integers(node, size=1)
        nodes[:, node] = sample_node(rng, nodes[:, parents])
    observed = nodes[:, rng.permutation(nodes.shape[1])[: features + 1]]
    for column in np.flatnonzero(rng.random(features + 1) < 0.2):
        thresholds = np.quantile(observed[:, column], rng.random(rng.integers(1, 5)))
        observed[:, column] = (observed[:, [column]] >= thresholds).sum(axis=1)
    return observed[:, :-1], observed[:, -1]


def sample_node(rng, causes):
    """Return a noisy function of `causes` [rows, parents], or only noise if there is no parent."""
    rows, parent_count = causes.shape
    noises = [rng.normal(size=rows), rng.laplace(0, 0.5**0.5, rows), rng.uniform(-(3**0.5), 3**0.5, rows)]
    noise = noises[rng.integers(3)]
    if not parent_count:
        return noise
    mechanism = rng.choice([apply_mlp, apply_tree, apply_step_function], p=[0.4, 0.3, 0.3])
    effects = (mechanism(rng, causes) for _ in range(3))
    effect = next(filter(np.ptp, effects), np.zeros(rows))  # the first that is not constant
    return (effect - effect.mean()) / (effect.std() + 1e-8) + 0.01 * 30 ** rng.random() * noise
