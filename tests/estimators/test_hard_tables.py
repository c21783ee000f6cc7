"""Tables that are long, wide, imbalanced, duplicated or weighted. Small contexts keep these tests fast."""

import pickle

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score

from tabjepa import InputError, TabJEPAClassifier, TabJEPARegressor
from tabjepa.inference import kernel_regression


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def limit_kernel_centers(monkeypatch):
    monkeypatch.setattr(kernel_regression, "MAX_CENTER_COUNT", 512)


def measure_coverage(model, features, target, nominal_coverage=0.8):
    lower, upper = model.predict_interval(features, nominal_coverage).T
    return np.mean((lower <= target) & (target <= upper))


def test_global_model_does_not_degrade_far_more_accurate_network(rng):
    features = rng.standard_normal((400, 8))
    target = features @ rng.standard_normal(8)

    def measure_error(overview):
        model = TabJEPARegressor(overview=overview).fit(features[:100], target[:100])
        return np.abs(model.predict(features[100:]) - target[100:]).mean()

    assert measure_error(overview=True) < 2 * measure_error(overview=False)


@pytest.mark.parametrize("overview", [True, False])
def test_rows_beyond_one_context_lower_error(rng, overview):
    features = rng.uniform(-1, 1, (2_300, 3))
    target = np.sin(7 * features[:, 0]) * np.sin(7 * features[:, 1])
    model = TabJEPARegressor(max_rows=128, n_estimators=1, overview=overview)
    queries = features[2_000:]

    single_context_error = 1 - model.fit(features[:128], target[:128]).score(queries, target[2_000:])
    full_table_error = 1 - model.fit(features[:2_000], target[:2_000]).score(queries, target[2_000:])

    assert full_table_error < single_context_error / 10
    predictions = model.predict(queries)
    np.testing.assert_allclose(model.predict(queries[5:7]), predictions[5:7], atol=1e-3)
    pickled = pickle.dumps(model)
    assert len(pickled) < 10 * features.nbytes + len(pickle.dumps(model.network_))
    np.testing.assert_array_equal(pickle.loads(pickled).predict(queries), predictions)


def test_rare_distant_class_is_recalled(rng):
    features = rng.standard_normal((6_100, 6))
    labels = np.full(6_100, 2)
    labels[:5_985] = features[:5_985, 0] > 0
    features[5_985:, 1] += 5

    model = TabJEPAClassifier(max_rows=256).fit(features[:6_000], labels[:6_000])

    bayes_recall = np.mean(5 * features[6_000:, 1] - 12.5 > np.log(5_985 / 15))
    assert model.score(features[6_000:], labels[6_000:]) >= bayes_recall - 0.03


def test_two_positives_per_thousand_are_ranked_and_calibrated(rng):
    def make_table(negative_count, positive_count):
        labels = np.arange(negative_count + positive_count) < positive_count
        return rng.standard_normal((len(labels), 10)) + labels[:, None] * (np.arange(10) < 5), labels

    model = TabJEPAClassifier(max_rows=256).fit(*make_table(30_000, 60))
    # With only a few hundred positives, the AUROC would vary by .01 by chance.
    queries, labels = make_table(4_000, 4_000)
    probabilities = model.predict_proba(queries)[:, 1]

    assert roc_auc_score(labels, probabilities) > 0.92  # The optimum is .943.
    assert 0.001 < probabilities[~labels].mean() < 0.004


def test_intervals_are_calibrated_when_averaging_views_removes_most_error(rng):
    model = TabJEPARegressor(max_rows=128, n_estimators=3, overview=False)
    coverages = []
    # Calibration on 500 rows leaves one table's coverage uncertain by .03.
    for features in rng.standard_normal((3, 1_500, 4)):
        target = np.sin(features[:, 0]) + features[:, 1] * features[:, 2]
        model.fit(features[:500], target[:500])
        coverages.append(measure_coverage(model, features[500:], target[500:]))
    assert 0.72 < np.mean(coverages) < 0.88, coverages


@pytest.mark.parametrize("repeat_count", [2, 5, "mixed"])
def test_intervals_are_calibrated_with_duplicate_rows(rng, repeat_count):
    features = rng.standard_normal((1_200, 4))
    target = features[:, 0] + features[:, 1] / 2 + rng.standard_normal(1_200)
    rows = np.repeat(np.arange(200), rng.choice([2, 3, 5], 200) if repeat_count == "mixed" else repeat_count)

    model = TabJEPARegressor().fit(features[rows], target[rows])

    assert 0.72 < measure_coverage(model, features[200:], target[200:]) < 0.88
    # These queries are further duplicates.
    assert model.predict(features[:200]) == pytest.approx(target[:200], abs=0.05)


@pytest.mark.parametrize(("distinct_count", "repeat_count"), [(100, 3), (25, 5)])
def test_duplicates_are_detected_despite_line_numbers_or_few_distinct_rows(rng, distinct_count, repeat_count):
    features = np.c_[rng.standard_normal((900, 4)), np.arange(900) % repeat_count]
    target = features[:, 0] + rng.standard_normal(900)
    rows = np.repeat(np.arange(distinct_count), repeat_count)
    line_numbers = features[: len(rows), 4]

    model = TabJEPARegressor().fit(np.c_[features[rows, :4], line_numbers], target[rows])

    assert 0.65 < measure_coverage(model, features[200:], target[200:]) < 0.92


def test_frequency_table_predicts_like_its_repeated_rows(rng):
    patterns = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    true_probabilities = [0.1, 0.3, 0.6, 0.9]
    features = np.tile(patterns, (2, 1))
    labels = np.repeat([0, 1], 4)
    counts = np.array([90, 70, 40, 10, 10, 30, 60, 90])
    repeated_rows = rng.permutation(np.repeat(np.arange(8), counts))

    from_counts = TabJEPAClassifier().fit(features, labels, sample_weight=counts).predict_proba(patterns)
    from_repeats = TabJEPAClassifier().fit(features[repeated_rows], labels[repeated_rows]).predict_proba(patterns)

    np.testing.assert_allclose(from_repeats, from_counts)
    assert from_counts[:, 1] == pytest.approx(true_probabilities, abs=0.05)


def test_intervals_are_calibrated_with_more_columns_than_rows(rng):
    features = rng.standard_normal((600, 150))
    target = features[:, :30].sum(axis=1) / 5 + rng.standard_normal(600)
    model = TabJEPARegressor(n_estimators=1).fit(features[:100], target[:100])
    assert 0.7 < measure_coverage(model, features[100:], target[100:]) < 0.9


def test_few_outlying_targets_are_predicted_and_covered(rng):
    is_outlier = (np.arange(700) % 100 == 0) | (np.arange(700) >= 650)
    features = np.c_[rng.standard_normal((700, 3)), is_outlier]
    target = np.where(is_outlier, 5_000, 100) + 5 * rng.standard_normal(700)

    model = TabJEPARegressor().fit(features[:500], target[:500])

    assert model.predict(features[650:]) == pytest.approx(5_000, rel=0.03)
    assert model.predict(features[501:600]) == pytest.approx(100, abs=10)
    assert measure_coverage(model, features[650:], target[650:], nominal_coverage=0.99) > 0.9


def test_long_tailed_target_is_predicted_as_well_as_its_logarithm(rng):
    features = rng.standard_normal((1_000, 4))
    target = 1_000 * np.exp(1.6 * features[:, 0] + features[:, 1])

    predictions = TabJEPARegressor().fit(features[:500], target[:500]).predict(features[500:])
    logarithms = TabJEPARegressor().fit(features[:500], np.log(target[:500])).predict(features[500:])

    assert predictions.min() > 0
    assert r2_score(target[500:], predictions) > r2_score(target[500:], np.exp(logarithms)) - 0.02


def test_zero_inflated_target_is_never_negative_and_keeps_its_mean(rng):
    features = rng.standard_normal((1_500, 4))
    has_claim = rng.random(1_500) < 1 / (1 + np.exp(2 - 2 * features[:, 0]))
    target = has_claim * rng.lognormal(6 + features[:, 1] / 2, 0.5)
    queries = features[500:]
    actual = target[500:]

    model = TabJEPARegressor().fit(features[:500], target[:500])
    logarithms = TabJEPARegressor().fit(features[:500], np.log1p(target[:500])).predict(queries)

    predictions = model.predict(queries)
    assert predictions.min() >= 0
    assert predictions.mean() == pytest.approx(actual.mean(), rel=0.25)
    assert model.score(queries, actual) > max(0, r2_score(actual, np.expm1(logarithms))) + 0.15
    assert np.mean(model.predict_interval(queries)[:, 0] == 0) > 0.7
    assert measure_coverage(model, queries, actual) > 0.78


def test_ten_informative_columns_are_found_among_ninety_of_noise(rng):
    features = rng.standard_normal((1_600, 100))
    target = np.sin(2 * features[:, :4]).sum(axis=1) + np.abs(features[:, 4:8]).sum(axis=1)
    target += features[:, 8] * features[:, 9] + 0.5 * rng.standard_normal(1_600)

    def measure_r2(model):
        return model.fit(features[:1_000], target[:1_000]).score(features[1_000:], target[1_000:])

    assert measure_r2(TabJEPARegressor()) > measure_r2(HistGradientBoostingRegressor(max_iter=60))


def test_hundreds_of_weak_columns_are_combined(rng):
    labels = rng.integers(2, size=1_800)
    counts = rng.poisson(0.1 * np.exp(0.25 * rng.standard_normal(600) * labels[:, None]))

    def measure_auroc(model):
        return roc_auc_score(labels[800:], model.fit(counts[:800], labels[:800]).predict_proba(counts[800:])[:, 1])

    auroc = measure_auroc(TabJEPAClassifier(max_features=30, n_estimators=1))
    assert auroc > measure_auroc(LogisticRegression(C=0.1)) - 0.03


def test_two_hundred_classes_are_separated(rng):
    centers = 3 * rng.standard_normal((200, 10))
    labels = np.arange(2_020) % 200
    features = centers[labels] + rng.standard_normal((2_020, 10))
    model = TabJEPAClassifier(max_rows=256, n_estimators=1).fit(features[:2_000], labels[:2_000])
    assert model.score(features[2_000:], labels[2_000:]) >= 0.9


def test_sample_weights_mix_two_populations_and_zero_removes_row(rng):
    features = rng.standard_normal((400, 2))
    is_positive_slope = np.arange(400) % 2 == 0
    target = np.where(is_positive_slope, 1, -1) * features[:, 0] + 0.1 * rng.standard_normal(400)

    def predict_slope(weights, rows=slice(None)):
        return TabJEPARegressor().fit(features[rows], target[rows], sample_weight=weights).predict([[1, 0]])[0]

    assert predict_slope(np.where(is_positive_slope, 3.0, 1.0)) == pytest.approx(0.5, abs=0.25)
    assert predict_slope(np.where(is_positive_slope, 0.001, 0.02)) == pytest.approx(-0.9, abs=0.2)
    assert predict_slope(weights=is_positive_slope) == predict_slope(weights=None, rows=is_positive_slope)


def test_class_weights_multiply_odds_by_their_ratio(rng):
    labels = np.where(np.arange(300) < 30, "ill", "well")
    features = rng.standard_normal((300, 2)) + (labels == "ill")[:, None]

    unweighted, balanced, explicit = (
        TabJEPAClassifier(class_weight=class_weight).fit(features, labels).predict_proba(features[:9] + 0.1)
        for class_weight in (None, "balanced", {"ill": 9})
    )

    np.testing.assert_allclose(balanced[:, 0] / balanced[:, 1], 9 * unweighted[:, 0] / unweighted[:, 1])
    np.testing.assert_allclose(explicit, balanced)
    with pytest.raises(InputError, match="names 'sick'"):
        TabJEPAClassifier(class_weight={"sick": 9}).fit(features, labels)
    with pytest.raises(InputError, match=r"-1\.0 in row 1"):
        TabJEPAClassifier().fit(features[:2], labels[29:31], sample_weight=[1, -1])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_balanced_class_weights_ignore_class_whose_rows_have_no_weight(rng):
    labels = np.repeat(["absent", "ill", "well"], [5, 10, 30])
    features = rng.standard_normal((45, 2)) + (labels == "ill")[:, None]
    model = TabJEPAClassifier(class_weight="balanced")

    probabilities = model.fit(features, labels, sample_weight=labels != "absent").predict_proba(features[:3])

    assert (probabilities[:, 0] == 0).all()
    np.testing.assert_allclose(probabilities[:, 1:], model.fit(features[5:], labels[5:]).predict_proba(features[:3]))


@pytest.mark.parametrize(("extra_copy_count", "weight"), [(60, 1), (0, 60)])
def test_one_heavy_row_does_not_displace_others(rng, extra_copy_count, weight):
    features = rng.standard_normal((500, 3))
    target = np.sin(2 * features[:, 0]) + features[:, 1] / 2
    rows = np.r_[np.zeros(extra_copy_count, dtype=int), :200]
    model = TabJEPARegressor().fit(features[rows], target[rows], sample_weight=np.where(rows == 0, weight, 1))
    assert model.score(features[200:], target[200:]) > 0.9
