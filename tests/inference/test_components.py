"""The statistical components of full-table inference, which need no network."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from tabjepa.inference.regions import RegionRouter, RegionTree
from tabjepa.inference.row_sampling import RowSampler
from tabjepa.inference.step_features import StepFeatures
from tabjepa.inference.target_transform import TargetTransform


@given(row_count=st.integers(1, 300), context_size=st.integers(1, 80), seed=st.integers(0, 9))
def test_context_has_full_size_and_contains_its_region(row_count, context_size, seed):
    features, targets = np.random.default_rng(seed).standard_normal((2, row_count, 3))
    router = RegionRouter(
        features,
        targets[:, 0],
        np.arange(row_count),
        is_classification=False,
        context_size=context_size,
        is_randomized=seed % 2 == 1,
        seed=seed,
    )
    regions = router.find_regions(features)
    for region in np.unique(regions):
        context_rows = router.select_context_rows(region, features)
        assert len(set(context_rows)) == len(context_rows) == min(context_size, row_count)
        assert set(np.flatnonzero(regions == region)) <= set(context_rows)


@given(st.integers(0, 2**31), st.integers(1, 200), st.sampled_from([0, 0.3]))
def test_region_tree_finds_same_leaves_as_scikit_learn(seed, row_count, missing_fraction):
    rng = np.random.default_rng(seed)
    train, test = rng.standard_normal((2, row_count, 3)).round(1)
    train[rng.random(train.shape) < missing_fraction] = np.nan
    test[rng.random(test.shape) < 0.2] = np.nan
    estimator = DecisionTreeRegressor(min_samples_leaf=3, random_state=0).fit(train, rng.standard_normal(row_count))
    thresholds = estimator.tree_.threshold[np.isfinite(estimator.tree_.threshold)]
    rows = np.vstack([test, np.tile(thresholds[:, None], 3) + 1e-12])
    assert np.array_equal(RegionTree.from_estimator(estimator).find_leaves(rows), estimator.apply(rows))


@given(weights=st.lists(st.floats(0.01, 100), min_size=4, max_size=200), context_size=st.integers(1, 50))
def test_corrected_sample_gives_each_class_its_weight(weights, context_size):
    weights = np.array(weights)
    class_ids = (np.arange(len(weights)) < 2).astype(int)

    sampler = RowSampler.from_weights(weights, class_ids, context_size)

    totals = np.bincount(class_ids, sampler.inclusion_probabilities) * sampler.class_corrections
    assert totals / totals.sum() == pytest.approx(np.bincount(class_ids, weights) / weights.sum())
    sample = sampler.sample_rows(np.random.default_rng(0))
    assert abs(len(sample) - sampler.inclusion_probabilities.sum()) <= 1


@given(seed=st.integers(0, 99), sign=st.sampled_from([-1, 1]), shift=st.sampled_from([0, -3, 50]))
def test_logarithmic_transform_is_increasing_and_invertible(seed, sign, shift):
    target = np.sort(sign * np.random.default_rng(seed).lognormal(0, 1.5, 300) + shift)
    logarithm = TargetTransform.fit_identity(target).fit_logarithm(target)
    transformed = logarithm.transform(target)
    assert (np.diff(transformed) > 0).all()
    assert logarithm.inverse_transform(transformed) == pytest.approx(target)


def test_step_features_find_jump_and_seldom_split_slope():
    rng = np.random.default_rng(0)
    features = rng.uniform(size=(2_000, 3))
    slopes = 3 * features[:, 0] + np.sin(6 * features[:, 1])
    target = slopes + (features[:, 2] > 0.37) + 0.1 * rng.standard_normal(2_000)

    steps = StepFeatures.fit(features, target[:, None])

    assert steps.thresholds[steps.columns == 2] == pytest.approx(0.37, abs=0.01)
    # The tree itself splits the slopes twenty times.
    assert np.sum(steps.columns == 2) > np.sum(steps.columns != 2)
