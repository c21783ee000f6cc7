"""What a user sees of stored data, as JSON values.

The recorder calls these functions under an earlier release and the tests call them under the current code, so they
use nothing but the public surface.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes, load_iris

from tabjepa import TabJEPAClassifier, TabJEPARegressor

# Timings depend on the machine, and FLOP counts on the operators that a version of torch dispatches.
UNSTABLE_FIELDS = {"seconds", "steps_per_second", "waiting_share", "time", "flops"}
OUTPUT_METHODS = ("predict", "predict_proba", "predict_quantiles", "predict_interval", "transform", "embed")
FITTED_ATTRIBUTES = (
    "classes_",
    "column_types_",
    "feature_names_in_",
    "n_features_in_",
    "text_columns_",
    "text_embedder_",
    "text_reducer_",
)
EMBEDDING_COLUMN_COUNT = 4
# Dates are compared as days from this one, which keeps a relative tolerance meaningful.
DATE_ORIGIN = pd.Timestamp("2020-01-01", tz="UTC")


def to_json_value(value: Any) -> Any:
    """Convert arrays and data frames to lists, with None for missing values and text for other objects."""
    if isinstance(value, pd.DataFrame):
        return {str(name): to_json_value(column.tolist()) for name, column in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return to_json_value(value.tolist())
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if pd.isna(value):
        return None
    if isinstance(value, pd.Timestamp):
        return (value - DATE_ORIGIN) / pd.Timedelta(days=1)
    return value if isinstance(value, int | float | str) else str(value)


def observe_estimator(estimator: Any, table: pd.DataFrame) -> dict[str, Any]:
    """Return a fitted estimator's parameters, its fitted attributes, and each method's output for `table`."""
    observed = {"parameters": estimator.get_params(deep=False)}
    for name in FITTED_ATTRIBUTES:
        if hasattr(estimator, name):
            observed[name] = getattr(estimator, name)
    if hasattr(estimator, "text_trials_"):
        observed["text_trial_count"] = len(estimator.text_trials_)
    for name in OUTPUT_METHODS:
        if hasattr(estimator, name):
            observed[name] = getattr(estimator, name)(table)
    observed["embed"] = observed["embed"][:, :EMBEDDING_COLUMN_COUNT]
    return to_json_value(observed)


def observe_checkpoint(checkpoint: Path | str) -> dict[str, Any]:
    """Return the network's predictions from contexts that are short enough for every checkpoint to read whole."""
    regressor = TabJEPARegressor(checkpoint, n_estimators=1)
    classifier = TabJEPAClassifier(checkpoint, n_estimators=1)
    if "overview" in regressor.get_params():
        regressor.set_params(overview=False, trust_code=True)
        classifier.set_params(overview=False, trust_code=True)
    X, y = load_diabetes(return_X_y=True)
    means = regressor.fit(X[:20, :4], y[:20]).predict(X[20:23, :4])
    X, y = load_iris(return_X_y=True)
    probabilities = classifier.fit(X[::7], y[::7]).predict_proba(X[[1, 71]])
    return to_json_value({"predict": means, "predict_proba": probabilities})


def read_metrics(run_directory: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def drop_unstable_fields(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in UNSTABLE_FIELDS}


def observe_scores(directory: Path) -> dict[str, Any]:
    """Return the score of each dataset in each scores file of a study directory, by the file's relative path."""
    paths = [*directory.glob("[!_]*/**/scores.csv"), *directory.glob("_baselines/*.csv")]
    scores = {}
    for path in sorted(paths):
        table = pd.read_csv(path)
        scores[str(path.relative_to(directory))] = dict(zip(table["dataset"], table["score"], strict=True))
    return to_json_value(scores)


def observe_study(directory: Path) -> dict[str, Any]:
    """Return the metrics, results, scores and final predictions of a finished study directory."""
    runs = {}
    for run_directory in sorted(directory.glob("[!_]*/seed-*")):
        run = {
            "metrics": [drop_unstable_fields(row) for row in read_metrics(run_directory)],
            "result": drop_unstable_fields(json.loads((run_directory / "result.json").read_text())),
            "final": observe_checkpoint(run_directory / "final"),
        }
        endings_path = run_directory / "endings.json"
        if endings_path.exists():
            endings = json.loads(endings_path.read_text())
            run["endings"] = {step: drop_unstable_fields(result) for step, result in endings.items()}
        runs[str(run_directory.relative_to(directory))] = run
    arms = json.loads((directory / "study.json").read_text())["arms"]
    winners = {name: arm["winner"] for name, arm in arms.items() if arm.get("winner")}
    return {"run_names": list(runs), "runs": runs, "winners": winners, "scores": observe_scores(directory)}


def observe_text_benchmark(directory: Path) -> dict[str, Any]:
    """Return each fold's score in a text benchmark directory, by dataset, embedder, reducer, model and fold."""
    table = pd.read_csv(directory / "scores.csv", keep_default_na=False)
    keys = table[["dataset", "embedder", "reducer", "model", "fold"]].astype(str).agg("/".join, axis=1)
    return to_json_value(dict(zip(keys, table["score"], strict=True)))
