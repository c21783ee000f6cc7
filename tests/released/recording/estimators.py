"""Records pickled estimators, and the predictions of checkpoints and MLflow models."""

import pickle
import shutil
import tarfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tabjepa import TabJEPAClassifier, TabJEPAImputer, TabJEPARegressor
from tests.released.observations import observe_checkpoint, observe_estimator, to_json_value
from tests.released.recording.commands import run_command
from tests.released.recording.directories import make_run_command
from tests.released.recording.tables import NUMERIC_COLUMNS, make_table

MIXED_COLUMNS = [*NUMERIC_COLUMNS, "color", "brand", "in_stock", "length"]
ALL_COLUMNS = [*MIXED_COLUMNS, "sold", "listed", "delay", "review"]
TEXT_COLUMNS = ["weight", "review"]
IMPUTED_COLUMNS = ["weight", "height", "color", "sold"]
TEST_ROW_COUNT = 4
KERNEL = "checkpoints/kernel"


class Case(NamedTuple):
    """An unfitted estimator, and the part of the synthetic table on which to fit it."""

    estimator: Any
    columns: list[str]
    target: str | None = None
    row_count: int = 30
    repeat_count: int = 1


def train_checkpoints() -> None:
    """Leave a tiny checkpoint of each built-in network in `checkpoints/ARM`."""
    run_command(*make_run_command("checkpoints"))
    study_directory = Path("checkpoints").rename("checkpoints-study")
    for checkpoint in study_directory.glob("*/seed-0/final"):
        shutil.copytree(checkpoint, Path("checkpoints", checkpoint.parts[1]))
    shutil.rmtree(study_directory)


def list_common_cases(shipped_row_count: int) -> dict[str, Case]:
    """Return the cases that every release with pickled estimators supports.

    Only `classifier` holds the shipped weights, fitted on `shipped_row_count` rows. The first pickles also hold an
    encoded context, whose size grows with that count.
    """
    cases = {
        "classifier": Case(TabJEPAClassifier(), MIXED_COLUMNS, "grade", shipped_row_count),
        "regressor-text-dates": Case(TabJEPARegressor(KERNEL, max_features=40, max_rows=64), ALL_COLUMNS, "price", 64),
        "long-classifier": Case(TabJEPAClassifier(KERNEL, n_estimators=2), NUMERIC_COLUMNS, "grade", 100),
        "long-regressor": Case(TabJEPARegressor(KERNEL, n_estimators=2), NUMERIC_COLUMNS, "price", 100),
        "many-classes": Case(TabJEPAClassifier(KERNEL, max_rows=48), NUMERIC_COLUMNS, "shelf", 48),
        "transformer": Case(TabJEPARegressor("checkpoints/ds"), MIXED_COLUMNS, "price"),
        "text-auto": Case(TabJEPARegressor("checkpoints/ds", text="auto", n_estimators=1), TEXT_COLUMNS, "price", 60),
        "imputer-target": Case(TabJEPAImputer(KERNEL), IMPUTED_COLUMNS),
        "imputer-cells": Case(TabJEPAImputer(KERNEL, method="cells"), IMPUTED_COLUMNS),
        "imputer-latent": Case(TabJEPAImputer("checkpoints/jepa", method="latent", rounds=2), IMPUTED_COLUMNS),
    }
    for reducer in ("shap", "pca", "lasso", "ttest"):
        estimator = TabJEPARegressor("checkpoints/ds", n_estimators=1, text="chars", text_reducer=reducer)
        cases[f"text-{reducer}"] = Case(estimator, TEXT_COLUMNS, "price")
    return cases


def list_later_cases() -> dict[str, Case]:
    """Return the cases that need the custom study's checkpoints, or arguments that the first estimators lacked."""
    cases = {
        "class-weight": Case(TabJEPAClassifier(KERNEL, class_weight="balanced"), NUMERIC_COLUMNS, "grade"),
        "repeated-rows": Case(TabJEPARegressor(KERNEL), MIXED_COLUMNS, "price", repeat_count=3),
    }
    for arm in ("components", "network", "replica"):
        estimator = TabJEPAClassifier(f"custom/{arm}/seed-0/snapshots/step-000000004", trust_code=True)
        cases[f"custom-study-{arm}"] = Case(estimator, NUMERIC_COLUMNS, "grade")
    return cases


def record_pickles(cases: dict[str, Case]) -> dict[str, Any]:
    """Write `pickles/NAME.pkl` and its test rows `pickles/NAME.parquet`, and return what each gives once loaded."""
    Path("pickles").mkdir()
    expected = {}
    for name, case in cases.items():
        train = make_table(case.row_count, seed=0)
        test = make_table(TEST_ROW_COUNT, seed=1)[case.columns]
        if case.repeat_count > 1:
            test = pd.concat([test, train[case.columns].head(2)], ignore_index=True)
            train = pd.concat([train] * case.repeat_count, ignore_index=True)
        if case.target is None:
            test = test.mask(np.eye(*test.shape, dtype=bool) | np.eye(*test.shape, k=1, dtype=bool))
        case.estimator.fit(train[case.columns], train[case.target] if case.target else None)
        pickled = pickle.dumps(case.estimator)
        Path("pickles", f"{name}.pkl").write_bytes(pickled)
        test.to_parquet(f"pickles/{name}.parquet")
        expected[name] = observe_estimator(pickle.loads(pickled), pd.read_parquet(f"pickles/{name}.parquet"))
    return expected


def record_resaved_pickle(archive_path: Path, name: str) -> dict[str, Any]:
    """Load a pickle of an earlier release and save it again, which makes it name this release's migration classes."""
    with tarfile.open(archive_path) as archive:
        for suffix in ("pkl", "parquet"):
            Path(f"pickles/resaved-{name}.{suffix}").write_bytes(
                archive.extractfile(f"./pickles/{name}.{suffix}").read()
            )
    path = Path(f"pickles/resaved-{name}.pkl")
    path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes())))
    table = pd.read_parquet(path.with_suffix(".parquet"))
    return {path.stem: observe_estimator(pickle.loads(path.read_bytes()), table)}


def record_checkpoints() -> dict[str, Any]:
    return {str(path): observe_checkpoint(path) for path in sorted(Path("checkpoints").iterdir())}


def record_mlflow_models() -> dict[str, Any]:
    """Return the predictions for `mlflow-input.parquet` of each model that the custom study logged, by its path."""
    import mlflow.pyfunc

    table = make_table(24, seed=0)[[*NUMERIC_COLUMNS, "price"]]
    table.loc[table.index[-TEST_ROW_COUNT:], "price"] = np.nan
    table.to_parquet("mlflow-input.parquet")
    params = {"target": "price", "task": "regression", "coverage": 0.5, "trust_code": True}
    predictions = {}
    for path in sorted(Path("custom").rglob("MLmodel")):
        predictions[str(path.parent)] = to_json_value(mlflow.pyfunc.load_model(path.parent).predict(table, params))
    return {"params": params, "predictions": predictions}
