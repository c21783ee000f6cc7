"""The selection of a text embedder and a reducer, or of no text features, by validation within the training rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold

from tabjepa.inference.kernel_regression import GlobalKernelRegressor
from tabjepa.inference.metric_learning import LearnedMetric
from tabjepa.inference.views import find_varying_columns
from tabjepa.tables.scaling import RobustLogScaler
from tabjepa.text.pipeline import TextPipeline, make_embedder
from tabjepa.text.reducers import MAX_OUTCOME_COUNT, RidgeReducer, encode_outcomes

MIN_VALIDATION_ROWS = 20
MAX_VALIDATION_ROWS = 6_000
FOLD_COUNT = 4
# No further fold is evaluated once this many rows have been held out.
SUFFICIENT_HELD_OUT_ROWS = 750
# Text features are used only if they lower the loss by more than this.
MIN_LOSS_REDUCTION = 1e-3


@dataclass(frozen=True)
class TextTrial:
    """The validation loss with one way of encoding text.

    Attributes:
        embedder: The embedder as it was given, or None for no text features.
        reducer: The name of the reducer, or None for no text features.
        loss: A squared error on held-out rows, which is comparable only among the trials of one fit.
    """

    embedder: Any
    reducer: str | None
    loss: float


class HeldOutPredictions(NamedTuple):
    """The outcomes of held-out rows [rows, outcomes], as one-hot classes or as the standardized target."""

    actual: np.ndarray
    predicted: np.ndarray


def screen_embedders(
    structured_features: np.ndarray, text: pd.DataFrame, target: np.ndarray, task: str, embedders: Sequence[Any]
) -> list[TextTrial]:
    """Compare no text with each embedder under the ridge reducer, and return the trials with the best first.

    The loss is the global kernel regression's leave-one-out error, which is fast because it needs no folds.
    """
    rows = _sample_cross_validation_rows(len(target))
    structured_features = structured_features[rows]
    text = text.iloc[rows]
    target = target[rows]
    outcomes = encode_outcomes(target, task == "classification", MAX_OUTCOME_COUNT)

    def run_trial(embedder: Any) -> TextTrial:
        pipeline = TextPipeline(make_embedder(embedder), RidgeReducer(MAX_OUTCOME_COUNT, task))
        features = np.hstack([structured_features, pipeline.fit_transform(text, target)])
        return TextTrial(embedder, "ridge", _compute_leave_one_out_loss(features, outcomes))

    baseline = TextTrial(None, None, _compute_leave_one_out_loss(structured_features, outcomes))
    return _rank_trials(baseline, [run_trial(embedder) for embedder in embedders])


def cross_validate_text_options(
    estimator: Any, frame: pd.DataFrame, target: np.ndarray, embedders: Sequence[Any], reducers: Sequence[str]
) -> list[TextTrial]:
    """Cross-validate `estimator` with several text options, and return the trials with the best first.

    The options are no text, each embedder with the first reducer, and the best embedder with each other reducer.
    """

    def run_trial(embedder: Any, reducer: str | None) -> TextTrial:
        candidate = clone(estimator).set_params(text=embedder, text_reducer=reducer or reducers[0])
        actual, predicted = predict_held_out_rows(candidate, frame, target)
        return TextTrial(embedder, reducer, float(np.square(actual - predicted).sum(axis=1).mean()))

    baseline = run_trial(None, None)
    trials = [run_trial(embedder, reducers[0]) for embedder in embedders]
    best_embedder = min(trials, key=lambda trial: trial.loss).embedder
    trials += [run_trial(best_embedder, reducer) for reducer in reducers[1:]]
    return _rank_trials(baseline, trials)


def predict_held_out_rows(estimator: Any, frame: pd.DataFrame, target: np.ndarray) -> HeldOutPredictions:
    """Cross-validate clones of `estimator`, on as many folds as it takes to hold out `SUFFICIENT_HELD_OUT_ROWS` rows.

    Args:
        estimator: A classifier or a regressor.
        frame: The features, with at least `MIN_VALIDATION_ROWS` rows.
        target: The class ids or target values [rows].
    """
    is_classification = is_classifier(estimator)
    if not is_classification:
        target = target / (np.abs(target).max() or 1)
        target = (target - target.mean()) / (target.std() or 1)
    actual = np.eye(target.max() + 1)[target] if is_classification else target[:, None]
    predicted = np.zeros_like(actual)

    rows = _sample_cross_validation_rows(len(target))
    fold_count = math.ceil(SUFFICIENT_HELD_OUT_ROWS * FOLD_COUNT / len(rows))
    folds = [rows[held_out] for _, held_out in itertools.islice(KFold(FOLD_COUNT).split(rows), fold_count)]
    for held_out_rows in folds:
        training_rows = np.setdiff1d(rows, held_out_rows)
        model = clone(estimator).fit(frame.iloc[training_rows], target[training_rows])
        if is_classification:
            predicted[np.ix_(held_out_rows, model.classes_)] = model.predict_proba(frame.iloc[held_out_rows])
        else:
            predicted[held_out_rows, 0] = model.predict(frame.iloc[held_out_rows])
    evaluated_rows = np.concatenate(folds)
    return HeldOutPredictions(actual[evaluated_rows], predicted[evaluated_rows])


def _sample_cross_validation_rows(row_count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(row_count)[:MAX_VALIDATION_ROWS]


def _compute_leave_one_out_loss(features: np.ndarray, outcomes: np.ndarray) -> float:
    """Return the global kernel regression's squared error, as a fraction of the outcomes' variance."""
    features = features[:, find_varying_columns(features)]
    if features.size == 0 or not outcomes.var(axis=0).any():
        return 1.0
    features = RobustLogScaler().fit_transform(features)
    metric = LearnedMetric.fit(features, outcomes)
    regressor = GlobalKernelRegressor(metric, features, outcomes, np.ones(len(features)), np.arange(len(features)))
    return float(np.square(regressor.residuals).mean() / outcomes.var(axis=0).mean())


def _rank_trials(baseline: TextTrial, trials: list[TextTrial]) -> list[TextTrial]:
    return sorted([baseline, *trials], key=lambda trial: trial.loss + (0 if trial is baseline else MIN_LOSS_REDUCTION))
