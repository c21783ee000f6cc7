"""The marginal distributions of the `scm` prior's columns: categorical, ordinal, zero-inflated, skewed, heavy-tailed.

Arrays are [variables, rows].
"""

import numpy as np
from numpy.random import Generator

from tabjepa.prior.mechanisms import sample_normal
from tabjepa.randomness import sample_log_uniform

DEFAULT_IMBALANCE = 1.2
# The probabilities that a table has any discrete, skewed, heavy-tailed and zero-inflated columns.
COLUMN_TYPE_PROBABILITIES = (0.6, 0.6, 0.3, 0.3)
UNORDERED_LEVELS_PROBABILITY = 0.4


def sample_level_frequencies(rng: Generator, level_count: int, imbalance: float = DEFAULT_IMBALANCE) -> np.ndarray:
    """Sample frequencies [level_count] that sum to 1. `imbalance` is the maximum standard deviation of their logs."""
    weights = np.exp(imbalance * rng.random() * rng.standard_normal(level_count))
    return weights / weights.sum()


def discretize_values(
    rng: Generator, values: np.ndarray, level_count: int, imbalance: float = DEFAULT_IMBALANCE
) -> np.ndarray:
    """Convert `values` [rows] to ordered levels below `level_count`, split at random quantiles."""
    quantiles = np.cumsum(sample_level_frequencies(rng, level_count, imbalance))[:-1]
    ranks = (quantiles * (len(values) - 1)).astype(int)
    return np.searchsorted(np.sort(values)[ranks], values)


def skew_variables(rng: Generator, variables: np.ndarray) -> np.ndarray:
    """Make standardized `variables` approximately log-normal, each with a random skew."""
    rates = 0.2 + rng.random((len(variables), 1), dtype=np.float32)
    return np.exp(np.clip(variables, -4, 4) * rates)


def transform_marginals(rng: Generator, variables: np.ndarray) -> np.ndarray:
    """Convert standardized `variables` to feature columns, with a random fraction of each column type."""
    columns = variables.copy()
    fractions = rng.random(4) ** 2 * (rng.random(4) < COLUMN_TYPE_PROBABILITIES)
    discrete_fraction, skewed_fraction, heavy_tailed_fraction, zero_inflated_fraction = fractions
    skewed_draws, heavy_tailed_draws, discrete_draws, zero_inflated_draws = rng.random((4, len(columns)))

    is_zero_inflated = zero_inflated_draws < zero_inflated_fraction
    if is_zero_inflated.any():
        thresholds = np.minimum(sample_normal(rng, is_zero_inflated.sum(), 1), 1)
        columns[is_zero_inflated] = np.maximum(columns[is_zero_inflated] - thresholds, 0)

    is_skewed = skewed_draws < skewed_fraction
    if is_skewed.any():
        columns[is_skewed] = skew_variables(rng, columns[is_skewed])

    is_heavy_tailed = heavy_tailed_draws < heavy_tailed_fraction
    if is_heavy_tailed.any():
        noise = np.exp(0.1 * sample_normal(rng, is_heavy_tailed.sum(), columns.shape[1]))
        columns[is_heavy_tailed] *= np.abs(columns[is_heavy_tailed]) ** 0.7 * noise

    for index in np.flatnonzero(discrete_draws < 1.2 * discrete_fraction):
        level_count = int(sample_log_uniform(rng, 2, 12))
        levels = discretize_values(rng, variables[index], level_count)
        if rng.random() < UNORDERED_LEVELS_PROBABILITY:
            levels = rng.permutation(level_count)[levels]
        columns[index] = levels
    return columns
