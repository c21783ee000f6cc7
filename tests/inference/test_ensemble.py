"""The in-context ensembles, on untrained networks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa.inference import in_context
from tabjepa.inference.ensemble import InContextClassifier, InContextRegressor
from tests.model.test_transformer import MODEL_VARIANTS
from tests.support.helpers import JEPA_SETTINGS, make_network, make_tiny_recipe


def make_table(seed, row_count=40):
    """Return features with a tenth of the cells missing, and the first feature's full values as the target."""
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((row_count, 4))
    return np.where(rng.random(features.shape) < 0.1, np.nan, features), features[:, 0]


@given(variant=st.sampled_from(MODEL_VARIANTS), seed=st.integers(0, 99))
def test_prediction_is_independent_of_other_query_rows(variant, seed):
    network = make_network(make_tiny_recipe(JEPA_SETTINGS, model=variant))
    features, target = make_table(seed)
    queries, _ = make_table(seed + 1, row_count=9)
    queries_with_outliers = np.vstack([queries[:1], 1e6 * queries[1:]])
    classifier = InContextClassifier(network).fit(features, np.digitize(target, [-0.5, 0.5]))
    regressor = InContextRegressor(network).fit(features, target)

    for predict in (classifier.predict_proba, regressor.predict):
        expected = predict(queries)
        assert np.ptp(expected, axis=0).max() > 1e-4
        np.testing.assert_allclose(np.concatenate([predict(row[None]) for row in queries]), expected, atol=1e-5)
        np.testing.assert_allclose(predict(queries_with_outliers)[0], expected[0], atol=1e-5)


def test_predictions_depend_on_context_and_scale_with_target(monkeypatch):
    regressor = InContextRegressor(make_network(make_tiny_recipe()))
    features, target = make_table(0)
    queries, _ = make_table(1, row_count=9)
    expected = regressor.fit(features, target).predict(queries)
    assert not np.allclose(regressor.fit(features, target[::-1]).predict(queries), expected)

    monkeypatch.setattr(in_context, "MAX_CHUNK_CELLS", 10)
    scaled = regressor.fit(1e9 + features, 1e12 * target + 5).predict(1e9 + queries)
    np.testing.assert_allclose((scaled - 5) / 1e12, expected, atol=1e-4)


def test_constant_column_empty_column_and_constant_target_are_accepted():
    regressor = InContextRegressor(make_network(make_tiny_recipe()))
    features, target = make_table(0)
    queries, _ = make_table(1)
    features[:, 1] = 7
    features[:, 2] = np.nan
    assert np.isfinite(regressor.fit(features, target).predict(queries)).all()
    assert set(regressor.fit(features, np.full(40, 3.0)).predict(features)) == {3}


@pytest.mark.parametrize("class_count", [2, 10, 11, 25])
def test_every_class_gets_positive_probability(class_count):
    features, _ = make_table(0, row_count=75)
    labels = 3 * (np.arange(75) % class_count)
    classifier = InContextClassifier(make_network(make_tiny_recipe())).fit(features, labels)

    probabilities = classifier.predict_proba(features[:5])

    assert probabilities.shape == (5, class_count)
    assert (probabilities > 0).all()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_array_equal(classifier.predict(features[:5]), 3 * probabilities.argmax(axis=1))
