"""The names of all metrics, and the computation of the classification metrics.

AUROC and log loss are computed here, and tested against scikit-learn. Its versions take about 30 times as long, which
exceeds the time to fit a small model, and would inflate the `seconds` that the `tabarena` protocol records. Its log
loss also clips probabilities at another value than stored scores do.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

METRIC_BY_TASK = {"classification": "accuracy", "regression": "r2"}  # what the column `score` holds
PROBABILITY_METRICS = ("auroc", "log_loss", "calibration_error")
LOWER_IS_BETTER = ("log_loss", "calibration_error", "mse", "rmse", "mae", "task_error", "seconds")
METRIC_LABELS = {
    "score": "score",
    "accuracy": "accuracy",
    "r2": "R²",
    "auroc": "AUROC",
    "log_loss": "log-loss",
    "calibration_error": "calibration error",
}
# Means are rounded, so that equal numbers of correct rows tie regardless of the order of summation.
SCORE_DECIMALS = 12
CALIBRATION_BIN_COUNT = 15
# A class that is absent from the training rows has probability 0, which must not make the log loss infinite.
MIN_PROBABILITY = 1e-7


def evaluate_classifier(
    make_classifier: Callable[[], Any],
    train_features: Any,
    train_labels: np.ndarray,
    test_features: Any,
    test_labels: np.ndarray,
    class_count: int,
) -> dict[str, float]:
    """Fit a new classifier, and compute its metrics on the test rows.

    Args:
        make_classifier: Returns an unfitted scikit-learn classifier. It is not called for a single training class.
        train_features: An array or data frame of shape [train rows, features].
        train_labels: Class ids, of shape [train rows]. Some classes may be absent.
        test_features: An array or data frame of shape [test rows, features].
        test_labels: Class ids, of shape [test rows].
        class_count: The number of classes in the whole dataset.

    Returns:
        The accuracy as `score`, and the `PROBABILITY_METRICS` if the classifier predicts probabilities.

    """
    train_classes, contiguous_labels = np.unique(train_labels, return_inverse=True)
    probabilities = np.zeros((len(test_labels), class_count))
    if len(train_classes) == 1:
        probabilities[:, train_classes] = 1
    else:
        classifier = make_classifier().fit(train_features, contiguous_labels)
        if not hasattr(classifier, "predict_proba"):
            predicted_labels = train_classes[classifier.predict(test_features)]
            return {"score": float(np.mean(predicted_labels == test_labels))}
        probabilities[:, train_classes] = np.asarray_chkfinite(classifier.predict_proba(test_features))
    accuracy = float(np.mean(probabilities.argmax(axis=1) == test_labels))
    return {"score": accuracy, **compute_probability_metrics(test_labels, probabilities)}


def compute_probability_metrics(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Compute the log loss, the expected calibration error and the AUROC.

    Args:
        labels: True class ids, of shape [rows].
        probabilities: Predicted probabilities, of shape [rows, classes].

    Returns:
        The `PROBABILITY_METRICS`. `auroc` is the one-vs-rest mean over the classes in `labels`, and is omitted if there
        is only one.

    """
    true_class_probabilities = probabilities[np.arange(len(labels)), labels]
    metrics = {
        "log_loss": float(-np.log(true_class_probabilities.clip(min=MIN_PROBABILITY)).mean()),
        "calibration_error": _compute_calibration_error(labels, probabilities),
    }
    classes = np.unique(labels)
    if len(classes) > 1:
        aurocs = [_compute_binary_auroc(labels == class_id, probabilities[:, class_id]) for class_id in classes]
        metrics["auroc"] = float(np.mean(aurocs))
    return metrics


def _compute_calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    confidences = probabilities.max(axis=1)
    is_correct = probabilities.argmax(axis=1) == labels
    bin_indices = np.minimum(confidences * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    overconfidence_by_bin = np.bincount(bin_indices, confidences - is_correct)
    return float(np.abs(overconfidence_by_bin).sum() / len(labels))


def _compute_binary_auroc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the fraction of positive-negative pairs that are ordered correctly, where a tie counts half."""
    positives = scores[is_positive]
    negatives = np.sort(scores[~is_positive])
    lower_count = np.searchsorted(negatives, positives, "left").sum()
    lower_or_equal_count = np.searchsorted(negatives, positives, "right").sum()
    return (lower_count + lower_or_equal_count) / (2 * len(positives) * len(negatives))
