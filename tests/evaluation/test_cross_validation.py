"""The `tabarena` protocol. Scoring on OpenML's folds is tested in test_openml.py."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import RepeatedKFold, RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tabjepa import TabJEPARegressor
from tabjepa.evaluation.cross_validation import iterate_folds
from tabjepa.evaluation.models import load_model
from tabjepa.evaluation.protocols import score_dataset
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tabjepa.evaluation.suites import load_suite
from tests.support.helpers import run_cli


def test_task_errors_match_scikit_learn(tmp_path):
    fold_settings = {"n_splits": 3, "n_repeats": 10, "random_state": 0}
    aurocs = cross_val_score(
        make_pipeline(StandardScaler(), LogisticRegression()),
        *load_breast_cancer(return_X_y=True),
        cv=RepeatedStratifiedKFold(**fold_settings),
        scoring="roc_auc",
    )
    negative_rmses = cross_val_score(
        make_pipeline(StandardScaler(), Ridge()),
        *load_diabetes(return_X_y=True),
        cv=RepeatedKFold(**fold_settings),
        scoring="neg_root_mean_squared_error",
    )

    result = run_cli("score", "linear", "--protocol", "tabarena", "--out", tmp_path / "linear.csv")

    assert "TabArena result" in result.stdout
    errors = pd.read_csv(tmp_path / "linear.csv").set_index("dataset")["task_error"]
    assert errors["breast_cancer"] == pytest.approx(1 - aurocs.mean(), rel=1e-3)
    assert errors["diabetes"] == pytest.approx(-negative_rmses.mean(), rel=1e-3)


def test_large_dataset_gets_three_repeats():
    assert len(list(iterate_folds(np.zeros(2500), "regression", None))) == 9


def test_checkpoint_is_scored_through_its_estimator():
    dataset = next(dataset for dataset in load_suite("builtin") if dataset.name == "diabetes")
    frame, target = dataset.load_labeled_frame()
    train, test = next(iterate_folds(target, "regression", None))
    regressor = TabJEPARegressor().fit(frame.iloc[train], target[train])

    row = score_dataset(load_model("default", "tabarena"), dataset, ProtocolSettings(protocol="tabarena", splits=1))

    assert row["score"] == pytest.approx(regressor.score(frame.iloc[test], target[test]))
    assert row["seconds"] > 0
