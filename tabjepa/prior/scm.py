"""The `scm` prior, a structural causal model: a random DAG of vector-valued nodes, some of whose coordinates are seen.

Internal arrays are [variables, rows], so that each variable is contiguous. The constants and the order of the random
draws are part of the prior's version.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from tabjepa.errors import RunError
from tabjepa.prior.columns import discretize_values, sample_level_frequencies, skew_variables, transform_marginals
from tabjepa.prior.mechanisms import (
    Mechanism,
    apply_additive_model,
    apply_linear_map,
    apply_random_mechanism,
    assign_nearest_prototype,
    sample_normal,
    standardize_variables,
)
from tabjepa.prior.settings import LATEST_VERSIONS
from tabjepa.prior.table import MIN_MEAN_ROWS_PER_CLASS, takes_limits
from tabjepa.randomness import sample_log_uniform

MAX_ATTEMPT_COUNT = 200
MAX_REQUIRED_CORRELATION = 0.6
MAX_REGRESSION_NODE_NOISE = 2
MAX_REGRESSION_TARGET_NOISE = 1
BINARY_PROBABILITY = 0.35
CONFOUNDED_PROBABILITY = 0.2
UNTRANSFORMED_CAUSES_PROBABILITY = 0.4
SECOND_ROOT_PROBABILITY = 0.3
IRRELEVANT_FEATURES_PROBABILITY = 0.25
VORONOI_CLASSES_PROBABILITY = 0.6
HETEROSCEDASTIC_PROBABILITY = 0.3
SKEWED_TARGET_PROBABILITY = 0.35


@dataclass(frozen=True)
class ClassificationParameters:
    """The distribution of classification tables, which is the only difference between the prior's versions.

    Attributes:
        prefers_binary: Whether about half of all tasks are binary. Otherwise each number of classes is equally likely.
        max_node_noise: The maximum typical noise of a node, relative to its signal.
        max_target_noise: The same for the variable that is discretized into labels.
        imbalance: The maximum standard deviation of the classes' log frequencies.
        anticausal_probability: The probability that the class causes the features.
    """

    prefers_binary: bool
    max_node_noise: float
    max_target_noise: float
    imbalance: float
    anticausal_probability: float

    def sample_class_count(self, rng: Generator, max_classes: int) -> int:
        """Sample a number of classes from 2 to `max_classes`."""
        if not self.prefers_binary:
            return int(rng.integers(2, max_classes, endpoint=True))
        return 2 if rng.random() < BINARY_PROBABILITY else int(sample_log_uniform(rng, 2, max_classes + 1))


PARAMETERS_BY_VERSION = {
    1: ClassificationParameters(
        prefers_binary=True, max_node_noise=2, max_target_noise=1.5, imbalance=1.2, anticausal_probability=0.25
    ),
    2: ClassificationParameters(
        prefers_binary=False, max_node_noise=0.8, max_target_noise=0.5, imbalance=2, anticausal_probability=0.35
    ),
}


@takes_limits
def sample_table(
    rng: Generator, rows: int, features: int, classes: int, version: int = LATEST_VERSIONS["scm"]
) -> tuple[np.ndarray, np.ndarray]:
    """Sample a table that passes `is_predictable`.

    Args:
        rng: The source of all randomness.
        rows: The number of rows.
        features: The number of features.
        classes: The maximum number of classes, or 0 for regression.
        version: The prior's version.

    Returns:
        The features [rows, features] and the target [rows].
    """
    parameters = PARAMETERS_BY_VERSION[version]
    class_count = parameters.sample_class_count(rng, min(classes, rows // MIN_MEAN_ROWS_PER_CLASS)) if classes else 0
    for _ in range(MAX_ATTEMPT_COUNT):
        columns, target = _sample_candidate(rng, rows, features, class_count, parameters)
        if is_predictable(columns, target, class_count):
            return columns.T, target
    raise RunError(
        f"the scm prior generated no predictable table in {MAX_ATTEMPT_COUNT} attempts "
        f"({rows} rows, {features} features, {class_count} classes)"
    )


def is_predictable(columns: np.ndarray, target: np.ndarray, class_count: int) -> bool:
    """Return whether one of `columns` [features, rows], or its magnitude, correlates with `target` beyond chance."""
    row_count = len(target)
    targets = target[None]
    if class_count:
        targets = (target == np.arange(class_count)[:, None]).astype(np.float32)
        # A class of a few rows would correlate with any outlier.
        targets = targets[targets.sum(axis=1) >= max(2, row_count // 20)]
        if len(targets) < 2:
            return False
    standardized = standardize_variables(columns)
    predictors = np.concatenate([standardized, standardize_variables(np.abs(standardized))])
    correlations = standardize_variables(targets) @ predictors.T / row_count
    chance_level = np.sqrt(2 * np.log(20 * correlations.size) / row_count)
    return bool(np.abs(correlations).max() > min(chance_level, MAX_REQUIRED_CORRELATION))


def _sample_candidate(
    rng: Generator, row_count: int, feature_count: int, class_count: int, parameters: ClassificationParameters
) -> tuple[np.ndarray, np.ndarray]:
    """Sample columns [features, rows] and a target that causes them, is caused by them, or shares a hidden cause."""
    noise = sample_log_uniform(rng, 0.03, parameters.max_node_noise if class_count else MAX_REGRESSION_NODE_NOISE)
    structure_draw = rng.random()
    if class_count and structure_draw < parameters.anticausal_probability:
        frequencies = sample_level_frequencies(rng, class_count, parameters.imbalance)
        labels = rng.choice(class_count, row_count, p=frequencies)
        nodes = _sample_graph(rng, _sample_clusters(rng, labels, class_count), feature_count, noise)
        return transform_marginals(rng, _select_observed(rng, nodes, feature_count)), labels

    nodes = _sample_graph(rng, _sample_root(rng, row_count, feature_count), feature_count, noise)
    variables = _select_observed(rng, nodes, feature_count)
    columns = transform_marginals(rng, variables)
    if structure_draw < 1 - CONFOUNDED_PROBABILITY:
        causes = variables if rng.random() < UNTRANSFORMED_CAUSES_PROBABILITY else standardize_variables(columns)
        feature_order = rng.permutation(feature_count)
        cause_count = int(sample_log_uniform(rng, 2, 3 * feature_count + 2))
        causes = causes[feature_order[:cause_count]]
    else:
        causes = nodes[rng.integers(len(nodes))]
    return columns, _sample_target(rng, causes, class_count, parameters)


def _sample_root(rng: Generator, row_count: int, feature_count: int) -> np.ndarray:
    """Sample a node without parents, which is normal, uniform or clustered."""
    width = int(sample_log_uniform(rng, 1, feature_count + 2))
    distribution_draw = rng.random()
    if distribution_draw < 0.45:
        return sample_normal(rng, width, row_count)
    if distribution_draw < 0.7:
        return standardize_variables(rng.random((width, row_count), dtype=np.float32))
    cluster_count = int(sample_log_uniform(rng, 2, 10))
    return _sample_clusters(rng, rng.integers(cluster_count, size=row_count), cluster_count, width)


def _sample_clusters(
    rng: Generator, cluster_ids: np.ndarray, cluster_count: int, width: int | None = None
) -> np.ndarray:
    """Sample a Gaussian mixture [width, rows], in which each row belongs to the component in `cluster_ids`."""
    width = width or int(sample_log_uniform(rng, 2, 2 * cluster_count + 4))
    stds = sample_log_uniform(rng, 0.15, 1.5) * np.exp(0.3 * sample_normal(rng, width, cluster_count))
    centers = sample_normal(rng, width, cluster_count)
    noise = sample_normal(rng, width, len(cluster_ids))
    return standardize_variables(centers[:, cluster_ids] + stds[:, cluster_ids] * noise)


def _sample_graph(rng: Generator, root: np.ndarray, feature_count: int, noise: float) -> list[np.ndarray]:
    """Sample nodes in causal order from `root`, with at least `feature_count` coordinates among them."""
    row_count = root.shape[1]
    nodes = [root]
    child_count = int(sample_log_uniform(rng, 1, 6))
    if rng.random() < SECOND_ROOT_PROBABILITY:
        nodes.append(_sample_root(rng, row_count, feature_count // 2))
    for _ in range(child_count):
        parent_indices = rng.permutation(len(nodes))[: rng.integers(1, 4)]
        width = int(np.ceil(feature_count / child_count * (1 + 0.3 * rng.random())))
        signal = apply_random_mechanism(rng, np.concatenate([nodes[index] for index in parent_indices]), width)
        noise_stds = noise * np.exp(0.5 * sample_normal(rng, width, 1))
        node = signal + noise_stds * sample_normal(rng, width, row_count)
        nodes.append(node / np.sqrt(1 + np.square(noise_stds)))
    return nodes


def _select_observed(rng: Generator, nodes: list[np.ndarray], feature_count: int) -> np.ndarray:
    """Return `feature_count` random coordinates of `nodes`, of which some may be replaced by noise."""
    coordinates = np.concatenate(nodes)
    variables = coordinates[rng.permutation(len(coordinates))[:feature_count]]
    if rng.random() < IRRELEVANT_FEATURES_PROBABILITY:
        is_irrelevant = rng.random(feature_count) < 0.5 * rng.random()
        variables[is_irrelevant] = sample_normal(rng, int(is_irrelevant.sum()), variables.shape[1])
    return variables


def _sample_target(
    rng: Generator, causes: np.ndarray, class_count: int, parameters: ClassificationParameters
) -> np.ndarray:
    """Sample a target [rows] as a noisy function of `causes`, which is discretized if `class_count` is not 0."""
    has_voronoi_classes = class_count > 2 and rng.random() < VORONOI_CLASSES_PROBABILITY
    width = int(rng.integers(2, 5)) if has_voronoi_classes else 1
    mechanism = _sample_target_mechanism(rng)
    signal = standardize_variables(mechanism(rng, causes, width))
    max_noise = parameters.max_target_noise if class_count else MAX_REGRESSION_TARGET_NOISE
    noise = sample_log_uniform(rng, 0.05, max_noise) * sample_normal(rng, *signal.shape)
    if rng.random() < HETEROSCEDASTIC_PROBABILITY:
        noise *= np.exp(0.5 * np.clip(apply_linear_map(rng, causes, 1), -2, 2))
    signal = standardize_variables(signal + noise)
    if not class_count:
        return (skew_variables(rng, signal) if rng.random() < SKEWED_TARGET_PROBABILITY else signal)[0]
    if has_voronoi_classes:
        labels = assign_nearest_prototype(rng, signal, class_count)
    else:
        labels = discretize_values(rng, signal[0], class_count, parameters.imbalance)
    return rng.permutation(class_count)[labels]


def _sample_target_mechanism(rng: Generator) -> Mechanism:
    mechanism_draw = rng.random()
    if mechanism_draw < 0.1:
        return apply_linear_map
    return apply_additive_model if mechanism_draw < 0.5 else apply_random_mechanism
