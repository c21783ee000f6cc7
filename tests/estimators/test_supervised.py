"""`TabJEPAClassifier` and `TabJEPARegressor` on ordinary tables, and the loading of their checkpoints."""

import copy
import datetime
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes, load_iris, make_blobs
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from tabjepa import InputError, TabJEPAClassifier, TabJEPAImputer, TabJEPARegressor
from tabjepa.errors import ReadingWarning
from tabjepa.estimators.feature_encoding import FeatureEncoder
from tabjepa.model.checkpoint_config import DEFAULT_CHECKPOINT_DIRECTORY

FOLDS = KFold(3, shuffle=True, random_state=0)


def make_houses(row_count, seed):
    """Return a table and its prices, to which a number, a category, a boolean and a date each contribute."""
    rng = np.random.default_rng(seed)
    days = rng.integers(0, 300, row_count)
    table = pd.DataFrame(
        {
            "area": rng.uniform(0, 10, row_count),
            "town": rng.choice(["north", "south", "west"], row_count),
            "garden": rng.random(row_count) < 0.5,
            "built": pd.Timestamp("2020-01-01") + pd.to_timedelta(days, unit="D"),
        }
    )
    return table, table["area"] + 6 * (table["town"] == "south") + 5 * table["garden"] + days / 30


TRAIN, PRICE = make_houses(120, seed=0)
TEST, TEST_PRICE = make_houses(40, seed=1)


def predict_prices(train=TRAIN, test=TEST, target=PRICE, **parameters):
    return TabJEPARegressor(**parameters).fit(train, target).predict(test)


@pytest.fixture(scope="module")
def expected():
    """The predictions for the unmodified tables."""
    return predict_prices()


@pytest.mark.parametrize("estimator_class", [TabJEPAClassifier, TabJEPARegressor, TabJEPAImputer])
def test_scikit_learn_estimator_checks_pass(estimator_class):
    results = check_estimator(estimator_class(), on_fail=None, on_skip=None)
    assert not [(result["check_name"], result["exception"]) for result in results if result["status"] == "failed"]
    assert sum(result["status"] == "passed" for result in results) > 40


def test_estimators_work_in_pipeline_and_pickled_grid_search():
    features, labels = load_iris(return_X_y=True)
    features[::9, 2] = np.nan
    pipeline = make_pipeline(TabJEPAImputer(), TabJEPAClassifier())
    assert cross_val_score(pipeline, features, labels, cv=FOLDS).mean() > 0.9

    search = GridSearchCV(TabJEPARegressor(), {"max_rows": [4, 200], "n_estimators": [1]}, cv=FOLDS).fit(TRAIN, PRICE)
    assert search.best_params_["max_rows"] == 200
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(TEST), search.predict(TEST))


def test_every_column_type_is_used_from_pandas_polars_and_lists(expected):
    assert r2_score(TEST_PRICE, expected) > 0.97
    np.testing.assert_allclose(predict_prices(pl.from_pandas(TRAIN), pl.from_pandas(TEST), pl.Series(PRICE)), expected)
    np.testing.assert_allclose(predict_prices(TRAIN.to_numpy().tolist(), TEST.to_numpy(), list(PRICE)), expected)
    np.testing.assert_allclose(predict_prices(TRAIN.convert_dtypes(), TEST.astype({"town": "category"})), expected)
    np.testing.assert_allclose(predict_prices(test=TEST.assign(built=TEST["built"].dt.date)), expected)


def test_numbers_dates_and_booleans_are_parsed_from_other_formats(expected):
    def format_as_strings(table):
        return table.assign(area=table["area"].astype(str), built=table["built"].dt.strftime("%m/%d/%Y"))

    train = format_as_strings(TRAIN)
    test = format_as_strings(TEST)
    np.testing.assert_allclose(predict_prices(train, test.astype({"garden": float})), expected)

    with_placeholder = train.assign(area=train["area"].mask(train.index == 0, "?"))
    with_missing = train.assign(area=train["area"].mask(train.index == 0, None))
    np.testing.assert_array_equal(predict_prices(with_placeholder, test), predict_prices(with_missing, test))
    with pytest.warns(ReadingWarning, match="'large' in place of a number"):
        np.testing.assert_array_equal(predict_prices(with_missing.fillna("large")), predict_prices(with_missing))


def test_columns_can_be_selected_by_mask_and_named_by_integers(expected):
    np.testing.assert_array_equal(predict_prices(categorical=[False, True, False, False]), expected)
    years = [2019, 2020, 2021, 2022]
    test = TEST.set_axis(list(map(str, years)), axis=1).iloc[:, ::-1]
    np.testing.assert_array_equal(predict_prices(TRAIN.set_axis(years, axis=1), test), expected)


def test_columns_are_matched_by_name(expected):
    test = TEST.iloc[:, ::-1].rename(columns=str.upper).assign(id=1)
    np.testing.assert_array_equal(predict_prices(test=test), expected)
    with pytest.raises(InputError, match="no column 'town'"):
        predict_prices(test=TEST.drop(columns="town"))


@pytest.mark.parametrize("training_value", [np.nan, None, pd.NA, pd.NaT, 7.0, "same"])
def test_column_that_is_empty_or_constant_in_training_is_ignored(expected, training_value):
    test_values = "new" if isinstance(training_value, str) else np.arange(40)
    predictions = predict_prices(TRAIN.assign(extra=training_value), TEST.assign(extra=test_values))
    np.testing.assert_allclose(predictions, expected)


@pytest.mark.parametrize("column", list(TRAIN))
def test_other_columns_are_used_when_one_is_missing_in_all_test_rows(column):
    predictions = [predict_prices(test=TEST.assign(**{column: value})) for value in (np.nan, None, pd.NA)]
    assert r2_score(TEST_PRICE, predictions[0]) > 0.4
    np.testing.assert_array_equal(predictions, [predictions[0]] * 3)


def test_unseen_levels_and_every_missing_marker_count_as_missing():
    def replace_towns(table, value):
        return table.assign(town=table["town"].astype(object).mask(np.arange(len(table)) % 5 == 0, value))

    with_none = predict_prices(replace_towns(TRAIN, None), replace_towns(TEST, None))
    assert r2_score(TEST_PRICE, with_none) > 0.8
    for training_value, test_value in [(pd.NA, pd.NA), (np.nan, "east"), ("", 17)]:
        predictions = predict_prices(replace_towns(TRAIN, training_value), replace_towns(TEST, test_value))
        np.testing.assert_array_equal(predictions, with_none)


@pytest.mark.parametrize("factor", [1e-300, 1e300])
def test_predictions_are_invariant_to_magnitude(expected, factor):
    train = TRAIN.assign(area=TRAIN["area"] * factor)
    test = TEST.assign(area=TEST["area"] * factor)
    np.testing.assert_allclose(predict_prices(train, test, PRICE * factor) / factor, expected, rtol=1e-5)


def test_infinity_counts_as_extreme_value_and_outlier_does_not_affect_other_rows():
    infinite = TEST[:2].assign(area=[-np.inf, np.inf])
    extreme = TEST[:2].assign(area=[TRAIN["area"].min(), TRAIN["area"].max()])
    np.testing.assert_array_equal(predict_prices(test=infinite), predict_prices(test=extreme))
    with_outliers = TRAIN.assign(area=[1e308, -np.inf, *TRAIN["area"][2:]])
    assert r2_score(TEST_PRICE, predict_prices(with_outliers)) > 0.85


def test_constant_target_is_predicted_exactly():
    regressor = TabJEPARegressor().fit(TRAIN, np.full(120, 0.1))
    assert {*regressor.predict(TEST), *regressor.predict_interval(TEST).ravel()} == {0.1}
    assert TabJEPAClassifier().fit(TRAIN, ["a"] * 120).predict_proba(TEST).tolist() == [[1]] * 40


@pytest.mark.parametrize(
    "labels", [("no", "yes"), (False, True), (-3, 10**12), (1, "one"), (datetime.date(2020, 1, 1), datetime.date.max)]
)
def test_labels_keep_their_values_and_types(labels):
    classifier = TabJEPAClassifier().fit(TRAIN, [labels[has_garden] for has_garden in TRAIN["garden"].tolist()])
    assert classifier.predict(TEST).tolist() == [labels[has_garden] for has_garden in TEST["garden"].tolist()]


def test_many_classes_including_singleton_are_predicted():
    features, labels = make_blobs(260, 6, centers=13, random_state=0)
    features[0] = 25
    labels[0] = 99

    classifier = TabJEPAClassifier(max_rows=100).fit(features[:200], labels[:200])

    assert classifier.score(features[200:], labels[200:]) > 0.95
    probabilities = classifier.predict_proba(features)
    assert probabilities[:, -1].argmax() == 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_rows_and_features_beyond_budget_are_used():
    features = np.random.default_rng(0).standard_normal((700, 300))
    target = features[:, 250] + np.abs(features[:, 299])
    regressor = TabJEPARegressor(max_rows=100, max_features=8).fit(features[:600], target[:600])
    assert regressor.score(features[600:], target[600:]) > 0.9


def test_levels_of_high_cardinality_column_are_distinguished():
    rng = np.random.default_rng(0)
    levels = rng.integers(60, size=(600, 1))
    target = rng.standard_normal(60)[levels[:, 0]]
    regressor = TabJEPARegressor(categorical=[0], max_rows=256).fit(levels[:500], target[:500])
    assert regressor.score(levels[500:], target[500:]) > 0.8


def test_target_encoding_carries_no_information_about_level_that_other_folds_lack():
    """With the other folds' mean outcome left in, each fold would give such a level a value of its own."""
    levels = pd.Categorical(np.arange(40), ordered=True)
    target = np.random.default_rng(0).standard_normal(40)

    features = FeatureEncoder().fit_transform(pd.DataFrame({"level": levels}), target, False, ())

    assert features.shape == (40, 2)
    assert (features[:, 1] == 0).all()


def test_quantiles_increase_and_interval_covers():
    features, target = load_diabetes(return_X_y=True)
    regressor = TabJEPARegressor().fit(features[:221], target[:221])
    assert (np.diff(regressor.predict_quantiles(features[221:], [0.01, 0.1, 0.5, 0.9, 0.99])) > 0).all()
    lower, upper = regressor.predict_interval(features[221:]).T
    assert 0.7 < np.mean((lower < target[221:]) & (target[221:] < upper)) < 0.9


@settings(max_examples=10)
@given(rows=st.lists(st.integers(0, 39), min_size=1, max_size=9), uses_transformer=st.booleans())
def test_output_is_independent_of_batch(finished_study, rows, uses_transformer):
    checkpoint = finished_study / "jepa/seed-0/final" if uses_transformer else None
    classifier = TabJEPAClassifier(checkpoint, n_estimators=2).fit(TRAIN[:50], PRICE[:50] > 15)
    regressor = TabJEPARegressor(checkpoint).fit(TRAIN[:50], PRICE[:50] / 30)
    for method in (classifier.predict_proba, classifier.embed, regressor.predict, regressor.predict_interval):
        np.testing.assert_allclose(method(TEST.iloc[rows]), method(TEST)[rows], atol=1e-5)


def test_input_arrays_are_neither_modified_nor_referenced():
    features = TRAIN[["area"]].assign(other=[np.inf, np.nan, *range(118)]).to_numpy(copy=True)
    target = PRICE.to_numpy(copy=True)
    original_features, original_target = copy.deepcopy([features, target])

    regressor = TabJEPARegressor().fit(features, target)
    predictions = regressor.predict(features)
    TabJEPAImputer().fit_transform(features)

    np.testing.assert_equal([features, target], [original_features, original_target])
    features[:] = 0
    target[:] = 0
    np.testing.assert_array_equal(regressor.predict(original_features), predictions)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": TRAIN[:0], "target": []}, "the table is empty"),
        ({"target": PRICE[:5]}, "120"),
        ({"target": PRICE.mask(PRICE.index == 3)}, "row 3"),
        ({"test": TEST.assign(area="large")}, "'large', which is not a number"),
        ({"test": TEST.assign(built=5)}, "not a date"),
        ({"train": np.zeros((120, 10_001))}, "10,000 columns"),
        ({"max_rows": 10**6}, "max_rows"),
        ({"categorical": ["twon"]}, "the nearest is 'town'"),
        ({"checkpoint": "nowhere"}, "not a checkpoint directory"),
        ({"text": "word2vec"}, "no embedder"),
    ],
)
def test_invalid_input_raises_error_that_names_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        predict_prices(**arguments)


def test_corrupt_or_newer_checkpoint_is_rejected(tmp_path):
    directory = shutil.copytree(DEFAULT_CHECKPOINT_DIRECTORY, tmp_path / "checkpoint")
    weights_file = directory / "model.safetensors"
    weights_file.write_bytes(weights_file.read_bytes()[:-9])
    with pytest.raises(InputError, match="corrupt"):
        predict_prices(checkpoint=directory)

    (directory / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="upgrade tabjepa"):
        predict_prices(checkpoint=directory)


def test_checkpoint_loads_from_subdirectory_of_hub_repository(tmp_path, monkeypatch, expected):
    from huggingface_hub import constants

    commit = "a" * 40
    shutil.copytree(DEFAULT_CHECKPOINT_DIRECTORY, tmp_path / "models--someone--tables/snapshots" / commit / "final")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    np.testing.assert_array_equal(predict_prices(checkpoint=f"hf://someone/tables@{commit}/final"), expected)
    with pytest.raises(InputError, match="cannot fetch"):
        predict_prices(checkpoint="hf://someone/else")
    with pytest.raises(InputError, match="should be"):
        predict_prices(checkpoint=f"hf://someone/tables@{commit}/../x")


def test_prediction_imports_neither_ray_nor_mlflow():
    program = (
        "import sys, tabjepa; tabjepa.TabJEPARegressor().fit([[0], [1]], [0, 1]).predict([[2]]); print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "torch" in modules
    assert not modules & {"ray", "mlflow", "sentence_transformers"}


def test_shipped_checkpoint_is_below_ten_megabytes():
    assert sum(file.stat().st_size for file in DEFAULT_CHECKPOINT_DIRECTORY.iterdir()) < 10**7
