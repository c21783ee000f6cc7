"""One kernel regression over all rows of a table, in time linear in their number.

It captures what no single context can. Its terms are Laplace kernels around some of the rows, a piecewise linear
function of each column, and a linear function. Nothing in it is pretrained.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special
from sklearn.utils import gen_batches

from tabjepa.inference.metric_learning import SEGMENT_COUNT, LearnedMetric, compute_gram_matrix, compute_kernel
from tabjepa.inference.progress import track_progress

MAX_CENTER_COUNT = 2_048
MAX_HINGE_COUNT = 768
MAX_LINEAR_COUNT = 1_024
MAX_VALIDATION_ROWS = 4_096
CHUNK_ROWS = 4_096
MAX_LEVERAGE = 0.999
# The prior scales of the hinge terms and the linear terms, relative to that of the kernels.
HINGE_SCALE = 0.5
LINEAR_SCALE = 4.0

# The calibration's sharpness and softness: their initial values, and their bounds.
INITIAL_CALIBRATION = (1.25, 0.08)
CALIBRATION_BOUNDS = ((0.3, 8), (0.003, 1))
MAX_CALIBRATION_ITERATIONS = 15
BIAS_ITERATIONS = 3


class _Solution(NamedTuple):
    coefficients: np.ndarray
    residuals: np.ndarray


class GlobalKernelRegressor:
    """A weighted ridge regression on kernels, hinge features and linear features, which is fitted on construction.

    Args:
        metric: The distance between rows.
        features: All rows [rows, columns], with NaN in missing cells.
        outcomes: The values to predict [rows, outcomes].
        weights: The weight of each row [rows].
        sample: Row indices in random order, drawn according to `weights`. The first become the kernels' centers, and
            the last are the validation rows.

    Attributes:
        validation_rows: The indices of the rows on which the ridge penalty was selected.
        residuals: The leave-one-out residuals of those rows [validation rows, outcomes].
    """

    def __init__(
        self, metric: LearnedMetric, features: np.ndarray, outcomes: np.ndarray, weights: np.ndarray, sample: np.ndarray
    ) -> None:
        self.metric = metric
        hinge_count = min(MAX_HINGE_COUNT, np.count_nonzero(metric.segment_lengths))
        self.hinge_segments = np.argsort(-metric.segment_lengths.ravel(), kind="stable")[:hinge_count]
        self.linear_columns = np.argsort(-metric.column_lengths, kind="stable")[:MAX_LINEAR_COUNT]
        center_positions = metric.compute_positions(features[sample[:MAX_CENTER_COUNT]])
        self.centers = metric.embed_positions(center_positions)
        self.additive_term_means = self._compute_additive_terms(center_positions, self.centers).mean(axis=0)
        self.outcome_means = np.average(outcomes, axis=0, weights=weights)
        self.validation_rows = sample[-MAX_VALIDATION_ROWS:]
        self.coefficients, self.residuals = self._solve_ridge(features, outcomes, weights)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the predicted outcomes [rows, outcomes]."""
        chunks = (features[rows] for rows in gen_batches(len(features), CHUNK_ROWS))
        return np.concatenate([self._compute_terms(chunk) @ self.coefficients for chunk in chunks]) + self.outcome_means

    def _solve_ridge(self, features: np.ndarray, outcomes: np.ndarray, weights: np.ndarray) -> _Solution:
        """Solve for a penalty below and one above the metric's, and return the solution with the lower error."""
        normal_matrix, moments = self._accumulate_normal_equations(features, outcomes, weights)
        penalty_matrix = linalg.block_diag(compute_gram_matrix(self.centers), np.eye(len(self.additive_term_means)))
        rows = self.validation_rows
        terms = self._compute_terms(features[rows])
        solutions = []
        for penalty in (self.metric.ridge_penalty / 3, 2 * self.metric.ridge_penalty):
            factor = linalg.cholesky(normal_matrix + penalty * penalty_matrix, lower=True, overwrite_a=True)
            coefficients = linalg.cho_solve((factor, True), moments)
            leverages = np.square(linalg.solve_triangular(factor, terms.T, lower=True)).sum(axis=0) * weights[rows]
            residuals = outcomes[rows] - self.outcome_means - terms @ coefficients
            solutions.append(_Solution(coefficients, residuals / (1 - leverages.clip(max=MAX_LEVERAGE))[:, None]))
        return min(solutions, key=lambda solution: np.square(solution.residuals).mean())

    def _accumulate_normal_equations(
        self, features: np.ndarray, outcomes: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return X'WX [terms, terms] and X'WY [terms, outcomes], where X holds the terms and Y is centered."""
        term_count = len(self.centers) + len(self.additive_term_means)
        normal_matrix = np.zeros((term_count, term_count))
        moments = np.zeros((term_count, outcomes.shape[1]))
        for rows in track_progress(list(gen_batches(len(features), CHUNK_ROWS)), "fitting the kernel regression"):
            root_weights = np.sqrt(weights[rows, None])
            terms = self._compute_terms(features[rows]) * root_weights
            normal_matrix += terms.T @ terms
            moments += terms.T @ ((outcomes[rows] - self.outcome_means) * root_weights)
        return normal_matrix, moments

    def _compute_terms(self, features: np.ndarray) -> np.ndarray:
        positions = self.metric.compute_positions(features)
        points = self.metric.embed_positions(positions)
        additive_terms = self._compute_additive_terms(positions, points) - self.additive_term_means
        return np.hstack([compute_kernel(points, self.centers), additive_terms])

    def _compute_additive_terms(self, positions: np.ndarray, points: np.ndarray) -> np.ndarray:
        columns, segments = np.divmod(self.hinge_segments, SEGMENT_COUNT)
        hinge_features = (positions[:, columns] - segments).clip(0, 1)
        hinge_features = hinge_features * np.sqrt(self.metric.segment_lengths[columns, segments])
        # Over many columns the kernels are nearly linear themselves.
        linear_scale = LINEAR_SCALE * len(self.linear_columns) ** -0.25
        return np.hstack([HINGE_SCALE * hinge_features, linear_scale * points[:, self.linear_columns]])


class GlobalKernelClassifier(GlobalKernelRegressor):
    """A regression on one-hot classes, whose scores are calibrated on their leave-one-out values.

    Its arguments are those of `GlobalKernelRegressor`, with `class_ids` [rows] in place of `outcomes`.

    Attributes:
        log_calibration: The logarithms of the sharpness and the softness of the map from scores to logits.
        class_biases: The offsets of the logits [classes], which match the classes' frequencies.
    """

    def __init__(
        self,
        metric: LearnedMetric,
        features: np.ndarray,
        class_ids: np.ndarray,
        weights: np.ndarray,
        sample: np.ndarray,
    ) -> None:
        one_hot_classes = np.eye(class_ids.max() + 1, dtype=bool)[class_ids]
        super().__init__(metric, features, one_hot_classes, weights, sample)
        validation_classes = one_hot_classes[self.validation_rows]
        self._fit_calibration(validation_classes - self.residuals, validation_classes)
        del self.residuals  # They are large where there are many classes.

    def predict_log_proba(self, features: np.ndarray) -> np.ndarray:
        """Return the log-probabilities [rows, classes]."""
        return self._calibrate_scores(self.predict(features), self.log_calibration)

    def _fit_calibration(self, scores: np.ndarray, one_hot_classes: np.ndarray) -> None:
        # Without label smoothing, separable classes would be predicted with certainty.
        smoothed_classes = (one_hot_classes + 1 / one_hot_classes.size) / (1 + 1 / len(one_hot_classes))

        def compute_loss(log_calibration: np.ndarray) -> float:
            return -float((smoothed_classes * self._calibrate_scores(scores, log_calibration)).sum(axis=1).mean())

        self.class_biases = np.zeros(one_hot_classes.shape[1])
        self.log_calibration = optimize.minimize(
            compute_loss,
            np.log(INITIAL_CALIBRATION),
            method="L-BFGS-B",
            bounds=np.log(CALIBRATION_BOUNDS),
            options={"maxiter": MAX_CALIBRATION_ITERATIONS},
        ).x
        for _ in range(BIAS_ITERATIONS):
            predicted_counts = np.exp(self._calibrate_scores(scores, self.log_calibration)).sum(axis=0)
            self.class_biases += np.log((one_hot_classes.sum(axis=0) + 1) / (predicted_counts + 1))

    def _calibrate_scores(self, scores: np.ndarray, log_calibration: np.ndarray) -> np.ndarray:
        sharpness, softness = np.exp(log_calibration)
        positive_scores = np.logaddexp(0, scores / softness) + 1e-4
        return special.log_softmax(sharpness * np.log(positive_scores) + self.class_biases, axis=1)
