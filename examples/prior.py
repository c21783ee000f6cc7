"""A custom prior: targets that follow a few threshold rules on correlated features."""

import numpy as np


def table(rng, rows, features, classes, rules=3, noise=0.1):
    """Return X [rows, features] and y [rows], which holds class ids below `classes`, or numbers if that is 0."""
    X = rng.standard_normal((rows, features))
    X = X @ (np.eye(features) + 0.5 * rng.standard_normal((features, features)))
    rule_inputs = X[:, rng.integers(features, size=rules)]
    is_rule_active = rule_inputs > 0.5 * rng.standard_normal(rules)
    y = is_rule_active @ rng.standard_normal(rules) + noise * rng.standard_normal(rows)
    if classes:
        y = np.searchsorted(np.quantile(y, np.arange(1, classes) / classes), y)
    return X, y
