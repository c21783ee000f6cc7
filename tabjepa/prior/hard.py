"""The `hard` prior: tables of `scm`, modified to have properties that `scm` itself seldom or never produces.

Internal arrays are [variables, rows]. The constants and the order of the random draws are part of the prior's version.
"""

import numpy as np
from numpy.random import Generator

from tabjepa.errors import RunError
from tabjepa.prior import scm
from tabjepa.prior.columns import discretize_values
from tabjepa.prior.mechanisms import apply_linear_map, sample_normal, standardize_variables
from tabjepa.prior.table import takes_limits
from tabjepa.randomness import sample_log_uniform

# The probability of each modification. They are independent.
IRRELEVANT_FEATURES_PROBABILITY = 0.2
LOCAL_REGION_PROBABILITY = 0.25
RARE_CLASS_PROBABILITY = 0.15
RULE_TARGET_PROBABILITY = 0.2
COARSE_FEATURES_PROBABILITY = 0.08
LONG_TAIL_PROBABILITY = 0.15

PARITY_PROBABILITY = 0.3
ZERO_INFLATED_PROBABILITY = 0.6
# The size limit of the longer table that a region or a rare class is subsampled from.
MAX_SOURCE_CELL_COUNT = 2**19
MAX_LEAF_COUNT = 24
MAX_REGION_DEPTH = 8
# The maximum fraction of a region's rows that are taken from its leaf. The others are the nearest rows.
MAX_LEAF_FRACTION = 0.7
# The number of rows whose target has to differ from the most frequent one.
MIN_MINORITY_ROW_COUNT = 3


@takes_limits
def sample_table(rng: Generator, rows: int, features: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Sample features [rows, features] and a target [rows] with up to `classes` classes, or numbers if that is 0."""
    for _ in range(scm.MAX_ATTEMPT_COUNT):
        columns, target = _sample_candidate(rng, rows, features, classes)
        _, value_counts = np.unique(target, return_counts=True)
        if value_counts.max() <= rows - MIN_MINORITY_ROW_COUNT:
            return columns.T, target
    raise RunError(f"the hard prior generated no table of {rows} rows whose target varies")


def _sample_candidate(
    rng: Generator, row_count: int, feature_count: int, max_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    probabilities = (
        IRRELEVANT_FEATURES_PROBABILITY,
        LOCAL_REGION_PROBABILITY,
        RARE_CLASS_PROBABILITY if max_classes else 0,
        RULE_TARGET_PROBABILITY,
        COARSE_FEATURES_PROBABILITY,
        0 if max_classes else LONG_TAIL_PROBABILITY,
    )
    is_modified = rng.random(len(probabilities)) < probabilities
    has_irrelevant_features, is_local, has_rare_class, has_rule_target, is_coarse, has_long_tail = is_modified

    relevant_count = feature_count
    if has_irrelevant_features:
        relevant_count = int(sample_log_uniform(rng, 1, feature_count / 2 + 1.01))
    source_row_count = row_count
    if is_local or has_rare_class:
        requested_row_count = int(row_count * sample_log_uniform(rng, 2, 12))
        source_row_count = max(row_count, min(requested_row_count, MAX_SOURCE_CELL_COUNT // relevant_count))
    scm_version = int(rng.integers(1, 3))
    features, target = scm.sample_table(rng, source_row_count, relevant_count, max_classes, scm_version)
    columns = features.T

    if has_rule_target:
        target = _sample_rule_target(rng, columns, int(target.max()) + 1 if max_classes else 0)
    if has_long_tail:
        target = _add_long_tail(rng, target)
    if is_coarse:  # so that rows repeat
        levels = [discretize_values(rng, column, int(rng.integers(2, 5))) for column in columns]
        columns = np.array(levels, np.float32)
    if source_row_count > row_count:
        if is_local:
            row_indices = _select_region_rows(rng, columns, target, row_count)
        else:
            row_indices = _undersample_one_class(rng, target, row_count)
        columns = columns[:, row_indices]
        target = target[row_indices]
    if relevant_count < feature_count:
        columns = _add_irrelevant_columns(rng, columns, feature_count - relevant_count)
    if max_classes:
        _, target = np.unique(target, return_inverse=True)
    return columns, target


def _sample_rule_target(rng: Generator, columns: np.ndarray, class_count: int) -> np.ndarray:
    """Sample a target that is a noisy function of a decision tree's leaf, or of the parity of a few thresholds."""
    row_count = columns.shape[1]
    column_order = rng.permutation(len(columns))
    inputs = columns[column_order[: int(sample_log_uniform(rng, 2, 9))]]
    leaves = _sample_parity(rng, inputs) if rng.random() < PARITY_PROBABILITY else _sample_tree_leaves(rng, inputs)
    if class_count:
        labels = rng.permutation(np.arange(MAX_LEAF_COUNT) % class_count)[leaves] if leaves.max() > 1 else leaves
        is_noisy = rng.random(row_count) < sample_log_uniform(rng, 0.002, 0.3)
        return np.where(is_noisy, rng.permutation(labels), labels)
    trend_gain = rng.random() ** 2
    trends = apply_linear_map(rng, standardize_variables(inputs), MAX_LEAF_COUNT)[leaves, np.arange(row_count)]
    intercepts = sample_normal(rng, MAX_LEAF_COUNT)[leaves]
    noise = sample_log_uniform(rng, 0.02, 0.7) * sample_normal(rng, row_count)
    return intercepts + trend_gain * trends + noise


def _sample_parity(rng: Generator, inputs: np.ndarray) -> np.ndarray:
    """Return the XOR of thresholds on two or three `inputs`, none of which is informative alone."""
    parity = np.zeros(inputs.shape[1], int)
    for column in inputs[: rng.integers(2, 4)]:
        parity ^= column > np.quantile(column, rng.uniform(0.35, 0.65))
    return parity


def _sample_tree_leaves(rng: Generator, inputs: np.ndarray) -> np.ndarray:
    """Return each row's leaf in a tree that is grown by splitting the leaf of a random row at a random quantile."""
    row_count = inputs.shape[1]
    leaves = np.zeros(row_count, int)
    leaf_count = int(sample_log_uniform(rng, 2, max(3, min(MAX_LEAF_COUNT, row_count / 12))))
    for new_leaf in range(1, leaf_count):
        is_in_leaf = leaves == leaves[rng.integers(row_count)]
        column = inputs[rng.integers(len(inputs))]
        threshold = np.quantile(column[is_in_leaf], rng.uniform(0.1, 0.9))
        leaves[is_in_leaf & (column > threshold)] = new_leaf
    return leaves


def _add_long_tail(rng: Generator, target: np.ndarray) -> np.ndarray:
    """Make a numeric target log-normal, and often zero in many rows."""
    signal = standardize_variables(target)
    amounts = np.exp(rng.uniform(0.3, 1.6) * signal.clip(-4, 4))
    gate = signal + sample_log_uniform(rng, 0.1, 2) * sample_normal(rng, len(signal))
    if rng.random() < ZERO_INFLATED_PROBABILITY:
        return amounts * (gate > np.quantile(gate, rng.uniform(0.2, 0.9)))
    return amounts


def _select_region_rows(rng: Generator, columns: np.ndarray, target: np.ndarray, row_count: int) -> np.ndarray:
    """Select the rows in and around one leaf of a tree whose splits follow the target, like an estimator's context."""
    points = standardize_variables(columns)
    outcome = sample_normal(rng, int(target.max()) + 1)[target] if target.dtype.kind == "i" else target
    relevances = np.abs(points @ standardize_variables(outcome.astype(np.float32))) / len(target) + 0.02
    split_weights = relevances.astype(float) ** 2
    leaf_rows = np.arange(len(target))
    for _ in range(MAX_REGION_DEPTH):
        column = points[rng.choice(len(points), p=split_weights / split_weights.sum()), leaf_rows]
        is_above = column > np.quantile(column, rng.uniform(0.25, 0.75))
        child_rows = leaf_rows[is_above == (rng.random() < 0.5)]
        if len(child_rows) > row_count / 4:
            leaf_rows = child_rows
        if len(leaf_rows) <= MAX_LEAF_FRACTION * row_count:
            break
    center = points[:, leaf_rows].mean(axis=1, keepdims=True)
    distances = relevances @ np.square(points - center)
    distances[rng.permutation(leaf_rows)[: int(MAX_LEAF_FRACTION * row_count)]] = -1
    return rng.permutation(np.argsort(distances, kind="stable")[:row_count])


def _undersample_one_class(rng: Generator, labels: np.ndarray, row_count: int) -> np.ndarray:
    """Select `row_count` rows, among which one class is rare."""
    is_rare = labels == labels[rng.integers(len(labels))]
    weights = np.where(is_rare, sample_log_uniform(rng, 0.02, 0.3), 1)
    return rng.permutation(rng.choice(len(labels), row_count, replace=False, p=weights / weights.sum()))


def _add_irrelevant_columns(rng: Generator, columns: np.ndarray, added_count: int) -> np.ndarray:
    """Shuffle `added_count` columns into `columns`. They are those of an unrelated table, or Gaussian noise."""
    unrelated_features, _ = scm.sample_table(rng, columns.shape[1], added_count, classes=0)
    added = unrelated_features.T if rng.random() < 0.5 else sample_normal(rng, added_count, columns.shape[1])
    return rng.permutation(np.concatenate([columns, added]))
