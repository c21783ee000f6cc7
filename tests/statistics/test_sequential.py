"""The anytime-valid t-test."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from experiments.verdict import NoiseModel, simulate_sequential_testing
from tabjepa.statistics.sequential import EFFECT_SIZE_PRECISION, compute_anytime_p_value, compute_critical_t


@given(seed_count=st.integers(3, 60), t_statistic=st.floats(0.1, 20))
def test_p_value_is_reciprocal_likelihood_ratio(seed_count, t_statistic):
    # With a normally distributed effect size, the t statistic has a scaled t distribution.
    scale = np.sqrt(1 + seed_count / EFFECT_SIZE_PRECISION)
    ratio = stats.t.pdf(t_statistic, seed_count - 1, scale=scale) / stats.t.pdf(t_statistic, seed_count - 1)

    assert compute_anytime_p_value(np.array(t_statistic), seed_count) == pytest.approx(min(1, 1 / ratio))


@given(seed_count=st.integers(3, 60))
def test_critical_t_has_p_value_of_five_percent(seed_count):
    assert compute_anytime_p_value(compute_critical_t(seed_count), seed_count) == pytest.approx(0.05)


def test_error_rate_and_coverage_hold_when_testing_after_every_seed():
    rates = simulate_sequential_testing(
        NoiseModel.from_file(), np.random.default_rng(0), study_count=300, dataset_count=12
    )

    assert rates.false_positive_rate <= 0.05
    assert rates.t_test_false_positive_rate > 0.2
    assert rates.coverage >= 0.95
