"""The `tabarena` protocol: repeated 3-fold cross-validation on whole datasets, with TabArena's error metrics."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, root_mean_squared_error
from sklearn.model_selection import PredefinedSplit, RepeatedKFold, RepeatedStratifiedKFold

from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.metrics import evaluate_classifier
from tabjepa.evaluation.models import ScoringModel
from tabjepa.evaluation.scores import GENERATED_FOLDS, OPENML_FOLDS, average_metrics
from tabjepa.tables.ordinal import encode_frame

FOLD_COUNT = 3
REPEAT_COUNT = 3
SMALL_DATASET_REPEAT_COUNT = 10
SMALL_DATASET_ROW_LIMIT = 2_500


def cross_validate(
    model: ScoringModel, dataset: Dataset, frame: pd.DataFrame, target: np.ndarray, max_fold_count: int
) -> dict[str, Any]:
    """Score `model` on the first `max_fold_count` folds of `dataset`, whose labeled rows are `frame` and `target`.

    Returns:
        The mean of each metric over the folds, and as `limits` the number and the origin of the folds.

    """
    openml_folds = dataset.read_folds()
    if openml_folds is not None and openml_folds.shape[1] != len(target):
        openml_folds = None  # Their indices would refer to other rows.
    features = frame if model.accepts_frames else encode_frame(frame)
    folds = itertools.islice(iterate_folds(target, dataset.task, openml_folds), max_fold_count)
    fold_metrics = [_score_fold(model, dataset.task, features, target, train, test) for train, test in folds]
    origin = GENERATED_FOLDS if openml_folds is None else OPENML_FOLDS
    # Stored scores are matched by this text, so it must not change.
    limits = f"whole tables, {len(fold_metrics)} of {origin} folds"
    return {**average_metrics(fold_metrics), "limits": limits}


def iterate_folds(
    target: np.ndarray, task: str, openml_folds: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the train and test row indices of each fold, repeat by repeat.

    Args:
        target: Shape [rows].
        task: The dataset's task. Generated folds are stratified for classification.
        openml_folds: The test fold of each row, of shape [repeats, rows], or None to generate seeded folds.

    """
    repeat_count = SMALL_DATASET_REPEAT_COUNT if len(target) < SMALL_DATASET_ROW_LIMIT else REPEAT_COUNT
    if openml_folds is None:
        splitter_class = RepeatedStratifiedKFold if task == "classification" else RepeatedKFold
        yield from splitter_class(n_splits=FOLD_COUNT, n_repeats=repeat_count, random_state=0).split(target, target)
    else:
        for test_folds in openml_folds[:repeat_count]:
            yield from PredefinedSplit(test_folds).split()


def _score_fold(
    model: ScoringModel,
    task: str,
    features: pd.DataFrame | np.ndarray,
    target: np.ndarray,
    train_indices: np.ndarray,
    test_indices: np.ndarray,
) -> dict[str, float]:
    """Return a fold's metrics. `task_error` is RMSE, 1 - AUROC for two classes, or log loss for more."""
    rows = features.iloc if isinstance(features, pd.DataFrame) else features
    train_features = rows[train_indices]
    test_features = rows[test_indices]
    train_target = target[train_indices]
    test_target = target[test_indices]
    make_estimator = model.estimator_factories[task]

    start_time = time.perf_counter()
    if task == "regression":
        predictions = make_estimator().fit(train_features, train_target).predict(test_features)
        metrics = {
            "score": r2_score(test_target, predictions),
            "task_error": root_mean_squared_error(test_target, predictions),
        }
    else:
        class_count = target.max() + 1
        metrics = evaluate_classifier(
            make_estimator, train_features, train_target, test_features, test_target, class_count
        )
        if "log_loss" not in metrics:
            raise ValueError("the protocol tabarena requires a classifier with predict_proba")
        metrics["task_error"] = metrics["log_loss"] if class_count > 2 else 1 - metrics.get("auroc", np.nan)
    return {**metrics, "seconds": time.perf_counter() - start_time}
