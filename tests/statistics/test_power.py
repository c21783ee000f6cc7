"""The number of seeds that a comparison needs, against a simulation."""

import numpy as np
import pytest
from scipy import stats

from tabjepa.statistics.power import compute_required_seed_count
from tabjepa.statistics.sequential import compute_anytime_p_value

DIFFERENCE = 0.005


def simulate_power(std, seed_count):
    differences = np.random.default_rng(0).normal(DIFFERENCE, std, (40_000, seed_count))
    t_statistics = stats.ttest_1samp(differences, 0, axis=1).statistic
    return (compute_anytime_p_value(t_statistics, seed_count) < 0.05).mean()


@pytest.mark.parametrize("std", [0.003, 0.006, 0.013])
def test_required_seed_count_is_smallest_with_80_percent_power(std):
    seed_count = compute_required_seed_count(std, DIFFERENCE)
    assert simulate_power(std, seed_count - 1) < 0.805
    assert simulate_power(std, seed_count) > 0.795
