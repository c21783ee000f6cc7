"""Power analysis for the test over seeds: the number of seeds that it needs to detect a difference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from tabjepa.statistics.sequential import MIN_SEED_COUNT, compute_critical_t

TARGET_POWER = 0.8
MAX_SEED_COUNT = 4_096
# These two keep the noncentral t distribution's parameter finite when the pilot seeds agree exactly.
MIN_STD = 1e-12
MAX_NONCENTRALITY = 30


class SeedCountEstimate(NamedTuple):
    """The required number of seeds with its 80% confidence interval. None stands for more than `MAX_SEED_COUNT`."""

    estimate: int | None
    low: int | None
    high: int | None


def compute_required_seed_count(std: float, difference: float) -> int | None:
    """Return the smallest number of seeds that detects `difference` with probability `TARGET_POWER`.

    Args:
        std: The standard deviation, over seeds, of the two arms' difference.
        difference: The magnitude of the true difference.

    Returns:
        The number of seeds, or None if it exceeds `MAX_SEED_COUNT`.

    """
    seed_counts = np.arange(MIN_SEED_COUNT, MAX_SEED_COUNT + 1)
    effect_size = difference / max(std, MIN_STD)
    noncentrality = np.minimum(effect_size * np.sqrt(seed_counts), MAX_NONCENTRALITY)
    power = stats.nct.sf(compute_critical_t(seed_counts), seed_counts - 1, noncentrality)
    sufficient_counts = seed_counts[power >= TARGET_POWER]
    return int(sufficient_counts[0]) if len(sufficient_counts) else None


def estimate_required_seed_count(pilot_differences: Sequence[float], difference: float) -> SeedCountEstimate:
    """Estimate the number of seeds that detects `difference`, from the standard deviation of a pilot study.

    Args:
        pilot_differences: The two arms' difference at each of two or more seeds.
        difference: The magnitude of the true difference.

    Returns:
        The number at the pilot's standard deviation, and at both ends of that deviation's 80% confidence interval.

    """
    degrees_of_freedom = len(pilot_differences) - 1
    std = float(np.std(pilot_differences, ddof=1))
    low_std, high_std = std * np.sqrt(degrees_of_freedom / stats.chi2.ppf([0.9, 0.1], degrees_of_freedom))
    return SeedCountEstimate(
        estimate=compute_required_seed_count(std, difference),
        low=compute_required_seed_count(low_std, difference),
        high=compute_required_seed_count(high_std, difference),
    )
