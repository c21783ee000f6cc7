"""The protocols that split a dataset in halves, and `tabjepa score`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_wine
from sklearn.linear_model import Ridge

from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.models import load_model
from tabjepa.evaluation.protocols import iterate_splits, score_dataset
from tabjepa.evaluation.scores import read_user_scores
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tests.support.helpers import run_cli


@pytest.fixture
def suite(tmp_path):
    wine = load_wine(as_frame=True).frame
    wine["target"] = wine["target"].map({0: "a", 1: "b", 2: "c"})
    wine.loc[::7, "ash"] = np.nan
    wine.to_csv(tmp_path / "wine.csv", index=False, sep=";", decimal=",")
    load_diabetes(as_frame=True).frame.to_parquet(tmp_path / "diabetes.parquet")
    (tmp_path / "index.csv").write_text(
        "Name,File,Task,Target\n=wine,wine.csv,Classification,TARGET\ndiabetes,diabetes.parquet,regression,target\n"
    )
    return tmp_path


def score_suite(model, suite, *options):
    result = run_cli("score", model, "--suite", suite, "--out", suite / "out/scores.csv", *options)
    assert result.exit_code == 0, result.stderr
    return read_user_scores(suite / "out/scores.csv").set_index("dataset")


def test_paper_protocol_splits_as_paper_describes():
    features = np.random.default_rng(0).standard_normal((3000, 80))
    target = features[:, 16:].sum(axis=1)

    checkpoint_splits = list(iterate_splits(features, target, "regression", ProtocolSettings(), is_in_context=True))
    baseline_splits = list(iterate_splits(features, target, "regression", ProtocolSettings(), is_in_context=False))

    assert len({split.test.tobytes() for split in checkpoint_splits}) == 3
    for checkpoint, baseline in zip(checkpoint_splits, baseline_splits, strict=True):
        assert (len(checkpoint.train), len(baseline.train), len(checkpoint.test)) == (1024, 1500, 512)
        assert set(checkpoint.train) < set(baseline.train)
        assert not set(checkpoint.test) & set(baseline.train)
        assert list(checkpoint.test) == list(baseline.test)
        assert list(checkpoint.columns) == list(baseline.columns) == list(range(16, 80))


@pytest.mark.parametrize(("name", "uses_test_labels", "train_row_count"), [("paper", True, 100), ("fair", False, 50)])
def test_only_paper_protocol_selects_features_on_test_labels(name, uses_test_labels, train_row_count):
    rng = np.random.default_rng(0)
    protocol = ProtocolSettings(protocol=name, features=3, rows=50)
    features = rng.standard_normal((200, 30))
    target = rng.standard_normal(200)

    before = next(iterate_splits(features, target, "regression", protocol, is_in_context=False))
    target[before.test] = 10 * features[before.test, 29]
    after = next(iterate_splits(features, target, "regression", protocol, is_in_context=False))

    assert (list(before.columns) != list(after.columns)) == uses_test_labels
    assert len(before.train) == train_row_count


def test_linear_baseline_matches_scikit_learn(suite):
    features, target = load_diabetes(return_X_y=True)
    expected_scores = [
        Ridge().fit(features[split.train], target[split.train]).score(features[split.test], target[split.test])
        for split in iterate_splits(features, target, "regression", ProtocolSettings(), is_in_context=False)
    ]

    scores = score_suite("linear", suite)

    assert scores.loc["diabetes", "score"] == pytest.approx(np.mean(expected_scores))
    assert scores.loc["=wine", "score"] > 0.9
    assert ",'=wine,,classification,3," in (suite / "out/scores.csv").read_text()


def test_histgb_and_checkpoint_score_every_dataset(suite, finished_study):
    assert score_suite("histgb", suite, "--protocol", "fair")["score"].min() > 0.2
    assert score_suite(finished_study / "jepa/seed-0/final", suite)["score"].between(-1, 1).all()


@pytest.mark.parametrize("protocol", ["fair", "tabarena"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_catboost_learns_from_categories_with_missing_values(protocol, task):
    pytest.importorskip("catboost")
    codes = np.random.default_rng(0).integers(4, size=120)
    categories = pd.Categorical(np.array(["x", None, "y", "z"])[codes])
    frame = pd.DataFrame({"category": categories, "number": np.arange(120) % 7})
    dataset = Dataset("b", "d", "", task, lambda: (frame, pd.Series(codes % 2)))

    row = score_dataset(load_model("catboost", protocol), dataset, ProtocolSettings(protocol=protocol, splits=1))

    assert row["score"] > 0.95


def test_imported_classifier_records_error_for_regression(suite):
    scores = score_suite("sklearn.naive_bayes:GaussianNB", suite)

    assert scores.loc["=wine", "score"] > 0.9
    assert scores.loc["diabetes", "error"] == "the model does not support regression"


@pytest.mark.parametrize(
    ("model", "index_row", "message"),
    [
        ("linear", "w,absent.csv,regression,ash", "does not exist"),
        ("linear", "w,wine.csv,ranking,ash", "'ranking'"),
        ("linear", "w,wine.csv,regression,ashe", "the nearest is 'ash'"),
        ("linear", "w,wine.csv,regression,target", "must hold numbers"),
        ("linear", "w,wine.csv,classification,proline", "is it a regression?"),
        ("lineer", "w,wine.csv,regression,ash", "not a checkpoint directory"),
        ("no.such:Thing", "w,wine.csv,regression,ash", "cannot make an estimator"),
    ],
)
def test_score_rejects_invalid_input(suite, model, index_row, message):
    (suite / "index.csv").write_text(f"name,file,task,target\n{index_row}\n")

    result = run_cli("score", model, "--suite", suite, "--out", suite / "scores.csv")

    assert result.exit_code == 2
    assert message in result.stderr
    assert not (suite / "scores.csv").exists()
