"""Compare the estimators of checkpoints with baselines on full datasets, on one thread, by TabArena's error metrics.

Usage: python -m experiments.full_tables SUITE OUTPUT_DIRECTORY SPLIT MODEL...

SPLIT is tune, test or all. A MODEL is a checkpoint, catboost, lightgbm, xrfm, or untrained, which is the shipped
network with its initial weights. The first model is compared with each of the others.

Each dataset is split once, as in the first fold of the protocol `tabarena`, with at most 3,000 test rows.
OUTPUT_DIRECTORY gets a score file for each model, from which a later call resumes. `tabjepa leaderboard` reads them.
"""

import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import root_mean_squared_error
from threadpoolctl import threadpool_limits

from experiments.baselines import make_lightgbm, make_xrfm
from experiments.untrained import save_untrained_checkpoint
from tabjepa import TabJEPAClassifier, TabJEPARegressor
from tabjepa.evaluation.baselines import make_catboost
from tabjepa.evaluation.cross_validation import iterate_folds
from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.metrics import evaluate_classifier
from tabjepa.evaluation.scores import KEY_COLUMNS, select_metric
from tabjepa.evaluation.suites import load_suite
from tabjepa.statistics.elo import compute_leaderboard
from tabjepa.statistics.sign_test import compute_sign_test_p_value

MAX_TEST_ROW_COUNT = 3_000
CONTEXT_ROW_COUNT = 1_024
LARGE_DATASET_ROW_COUNT = 5_000
MIN_ERROR = 1e-4  # keeps ratios of errors finite
BASELINE_FACTORIES = {
    "catboost": partial(make_catboost, protocol="tabarena", thread_count=1),
    "lightgbm": make_lightgbm,
    "xrfm": make_xrfm,
}

DatasetKey = tuple[str, str, str]  # the values of KEY_COLUMNS


def select_datasets(suite: str, split: str) -> dict[DatasetKey, Dataset]:
    """Return the datasets that the suite's index assigns to `split`."""
    index = pd.read_csv(Path(suite, "index.csv"))
    if split != "all":
        index = index[index["split"] == split]
    selected_keys = set(zip(index["benchmark"], index["name"], index["task"], strict=True))
    datasets = {(dataset.benchmark, dataset.name, dataset.task): dataset for dataset in load_suite(suite)}
    return {key: dataset for key, dataset in datasets.items() if key in selected_keys}


def make_estimator(model: str, task: str) -> Any:
    """Return an estimator for `model`, which is a baseline's name or a checkpoint."""
    if model in BASELINE_FACTORIES:
        return BASELINE_FACTORIES[model](task)
    return TabJEPARegressor(model) if task == "regression" else TabJEPAClassifier(model)


def score_dataset(model: str, dataset: Dataset) -> dict[str, float]:
    """Return the error and the CPU time of `model` on the first fold, and our regressor's interval coverage."""
    frame, target = dataset.load_labeled_frame()
    train_indices, test_indices = next(iterate_folds(target, dataset.task, openml_folds=None))
    test_indices = np.random.default_rng(0).permutation(test_indices)[:MAX_TEST_ROW_COUNT]
    train_frame = frame.iloc[train_indices]
    train_target = target[train_indices]
    test_frame = frame.iloc[test_indices]
    test_target = target[test_indices]
    estimator = make_estimator(model, dataset.task)
    start_time = time.process_time()
    if dataset.task == "regression":
        predictions = estimator.fit(train_frame, train_target).predict(test_frame)
        error = root_mean_squared_error(test_target, predictions) / target.std()
    else:
        class_count = target.max() + 1
        metrics = evaluate_classifier(
            lambda: estimator, train_frame, train_target, test_frame, test_target, class_count
        )
        error = metrics["log_loss"] if class_count > 2 else 1 - metrics["auroc"]
    row = {"rows": len(train_indices), "task_error": max(error, MIN_ERROR), "seconds": time.process_time() - start_time}
    if isinstance(estimator, TabJEPARegressor):
        lower, upper = estimator.predict_interval(test_frame).T
        row["coverage"] = np.mean((lower <= test_target) & (test_target <= upper))
    return row


def score_model(model: str, datasets: dict[DatasetKey, Dataset], output_directory: Path) -> pd.DataFrame:
    """Add the datasets that the score file of `model` lacks, and return the rows of all `datasets`."""
    file_stem = re.sub(r"\W+", "-", model)
    score_file = output_directory / f"{file_stem}.csv"
    rows = pd.read_csv(score_file, index_col=KEY_COLUMNS).to_dict("index") if score_file.exists() else {}
    if model == "untrained":
        model = str(save_untrained_checkpoint("default", output_directory))
    for key, dataset in datasets.items():
        if key not in rows:
            with threadpool_limits(1):
                rows[key] = score_dataset(model, dataset)
            pd.DataFrame.from_dict(rows, "index").rename_axis(KEY_COLUMNS).to_csv(score_file)
    return pd.read_csv(score_file, index_col=KEY_COLUMNS).loc[list(datasets)]


def format_error_ratios(ratios: pd.Series) -> str:
    """Return the geometric mean, the median and the sign test of `ratios` as one line."""
    geometric_mean = np.exp(np.log(ratios).mean())
    win_count = int((ratios < 1).sum())
    loss_count = int((ratios > 1).sum())
    return (
        f"{len(ratios)} datasets, geometric mean {geometric_mean:.3f}, median {ratios.median():.3f}, "
        f"wins:losses {win_count}:{loss_count}, p = {compute_sign_test_p_value(win_count, loss_count):.2g}"
    )


def report_comparison(scores: pd.DataFrame, baseline_scores: pd.DataFrame, baseline_name: str) -> None:
    """Print the ratios of error, by training set size, and of CPU time."""
    ratios = scores["task_error"] / baseline_scores["task_error"]
    row_counts = scores["rows"]
    print(f"Error relative to {baseline_name}: {format_error_ratios(ratios)}")
    print(f"  up to {CONTEXT_ROW_COUNT} rows: {format_error_ratios(ratios[row_counts <= CONTEXT_ROW_COUNT])}")
    for threshold in (CONTEXT_ROW_COUNT, LARGE_DATASET_ROW_COUNT):
        print(f"  over {threshold} rows: {format_error_ratios(ratios[row_counts > threshold])}")
    print(f"  relative CPU time: {scores['seconds'].sum() / baseline_scores['seconds'].sum():.2f}")


def report_elo_ratings(scores_by_model: dict[str, pd.DataFrame]) -> None:
    errors = {model: select_metric(scores.reset_index(), "task_error") for model, scores in scores_by_model.items()}
    for standing in compute_leaderboard(errors, "task_error").standings:
        low, high = standing.interval
        print(f"{standing.model}: Elo {standing.elo:.0f} ({low:.0f} to {high:.0f})")


def main(suite: str, output_directory: Path, split: str, models: list[str]) -> None:
    datasets = select_datasets(suite, split)
    output_directory.mkdir(parents=True, exist_ok=True)
    scores_by_model = {model: score_model(model, datasets, output_directory) for model in models}
    scores = scores_by_model[models[0]]
    for model in models[1:]:
        report_comparison(scores, scores_by_model[model], model)
    if "coverage" in scores:
        coverages = sorted(scores["coverage"].dropna())
        print("Coverage of the 80% interval:", *(f"{coverage:.2f}" for coverage in coverages))
    if len(models) > 1:
        report_elo_ratings(scores_by_model)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
