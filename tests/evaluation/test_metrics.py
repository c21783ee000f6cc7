"""The metrics of predicted class probabilities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from tabjepa.evaluation.metrics import compute_probability_metrics


@given(seed=st.integers(0, 99))
def test_auroc_and_log_loss_match_scikit_learn(seed):
    counts = np.random.default_rng(seed).integers(1, 4, (30, 3))
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    labels = np.arange(30) % 3

    metrics = compute_probability_metrics(labels, probabilities)

    assert metrics["auroc"] == pytest.approx(roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert metrics["log_loss"] == pytest.approx(log_loss(labels, probabilities))


def test_log_loss_clips_zero_probability_as_stored_scores_do():
    metrics = compute_probability_metrics(np.array([0]), np.array([[0.0, 1.0]]))

    assert metrics["log_loss"] == pytest.approx(-np.log(1e-7))


def test_calibration_error_is_difference_of_confidence_and_accuracy():
    probabilities = np.array([[0.9, 0.1]] * 10 + [[0.4, 0.6]] * 10)
    labels = np.array([0] * 5 + [1] * 5 + [1] * 8 + [0] * 2)

    assert compute_probability_metrics(labels, probabilities)["calibration_error"] == pytest.approx((0.4 + 0.2) / 2)
