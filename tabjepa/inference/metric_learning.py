"""A distance between rows that is learned from the target.

Each column is divided into segments at its quantiles, and each segment has a length. A kernel regression is fitted with
those lengths, the segments in which it is steep are lengthened, and that is repeated. An uninformative column shrinks,
and a threshold becomes a long distance.

Shapes: F is the number of the table's columns, plus one missing-value indicator for each column with missing values.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

SEGMENT_COUNT = 32
MAX_CENTER_COUNT = 384
MAX_GRADIENT_ROWS = 4_096
MAX_GRADIENT_OUTCOMES = 10
RIDGE_PENALTIES = 10.0 ** np.arange(-3.5, 2.1, 0.5)
# The root mean square distance of the rows from their centroid, relative to the kernel's length scale.
ROW_RADIUS = 0.3
# Added to squared distances, which makes the Laplace kernel differentiable at 0.
KERNEL_SMOOTHING = 1e-4
KERNEL_JITTER = 1e-4
MAX_Z_SCORE = 4
MIN_RESIDUAL_DEGREES_OF_FREEDOM = 0.02
# The weight, in rows, with which a segment's gradient is shrunk towards that of its column.
SEGMENT_PRIOR_ROWS = 5

# A table with fewer rows per feature is wide. Most of its columns are likely to be noise, so margins are capped.
WIDE_TABLE_ROWS_PER_FEATURE = 4
WIDE_TABLE_MAX_MARGIN = 1.5
MARGINAL_BIN_COUNT = 8
# Chance seldom exceeds this chi-squared statistic over MARGINAL_BIN_COUNT bins.
MARGINAL_CHANCE_LEVEL = 30


class UpdateRound(NamedTuple):
    """One update of the segments' lengths.

    Attributes:
        exponent: The power of a column's gradient to which its length becomes proportional. A high one leaves few
            columns. That suits a few informative columns among noise, and otherwise hurts more than the error shows.
        margin: The factor by which the updated metric must lower the error in order to be selected.
    """

    exponent: float
    margin: float


UPDATE_ROUNDS = 3 * (UpdateRound(exponent=0.5, margin=1.0),) + 2 * (UpdateRound(exponent=1.0, margin=2.0),)


class RidgeFit(NamedTuple):
    """A kernel ridge regression.

    Attributes:
        coefficients: The weight of each center's kernel [centers, outcomes].
        penalty: The ridge penalty.
        error: The leave-one-out mean squared error.
    """

    coefficients: np.ndarray
    penalty: float
    error: float


@dataclass(frozen=True)
class LearnedMetric:
    """A piecewise linear map of each column, after which distances between rows are Euclidean.

    Attributes:
        has_missing: Whether each of the table's columns has a missing-value indicator [columns]. The indicators follow
            all the table's columns.
        knots: The ascending bounds of the segments, for each of the F columns.
        missing_positions: The position that stands in for a missing cell [F].
        segment_lengths: The length of each segment [F, SEGMENT_COUNT].
        ridge_penalty: The best penalty of a kernel regression with this metric.
        error: That regression's leave-one-out mean squared error, inflated for the overfitting of the lengths.
    """

    has_missing: np.ndarray
    knots: list[np.ndarray]
    missing_positions: np.ndarray
    segment_lengths: np.ndarray
    ridge_penalty: float = 1.0
    error: float = np.inf

    @classmethod
    def fit(cls, features: np.ndarray, outcomes: np.ndarray) -> Self:
        """Return the metric with the lowest error among the initial one and those after each of `UPDATE_ROUNDS`.

        Args:
            features: Finite or missing values [rows, columns], with the rows in random order.
            outcomes: The values to predict [rows, outcomes].
        """
        initial = cls._from_quantiles(features)
        positions = initial.compute_positions(features)
        outcomes = outcomes - outcomes.mean(axis=0)
        row_count, feature_count = positions.shape
        is_wide = row_count < WIDE_TABLE_ROWS_PER_FEATURE * feature_count

        metric = initial._normalize_radius(positions)
        error_inflation = 1.0
        candidates = []
        for update in (*UPDATE_ROUNDS, None):
            points = metric.embed_positions(positions)
            centers = points[: min(MAX_CENTER_COUNT, row_count // 2)]
            regression = _fit_kernel_ridge(points, centers, outcomes)
            error = regression.error * error_inflation
            candidates.append(replace(metric, ridge_penalty=regression.penalty, error=error))
            if update is None:
                break
            gradients = _compute_squared_gradients(points[-MAX_GRADIENT_ROWS:], centers, regression.coefficients)
            if is_wide and len(candidates) == 1:
                # The first regression on a wide table is nearly linear, and misses a U-shaped effect.
                gradients += gradients.mean() * _score_marginal_effects(positions, outcomes)
            metric = initial._scale_by_gradients(metric, positions[-MAX_GRADIENT_ROWS:], gradients, update.exponent)
            metric = metric._normalize_radius(positions)
            margin = min(update.margin, WIDE_TABLE_MAX_MARGIN) if is_wide else update.margin
            error_inflation = margin * metric._estimate_optimism(row_count)
        return min(candidates, key=lambda candidate: candidate.error)

    @property
    def column_lengths(self) -> np.ndarray:
        """The total length of each column [F]."""
        return self.segment_lengths.sum(axis=1)

    @property
    def column_relevance(self) -> np.ndarray:
        """The length of each of the table's columns plus that of its missing-value indicator [columns]."""
        relevance, indicator_lengths = np.split(self.column_lengths, [len(self.has_missing)])
        relevance[self.has_missing] += indicator_lengths
        return relevance

    def compute_positions(self, features: np.ndarray) -> np.ndarray:
        """Return the index of each cell's segment plus its fraction of the way through that segment [rows, F]."""
        columns = zip(_append_missing_indicators(features, self.has_missing).T, self.knots, strict=True)
        positions = np.column_stack([np.interp(column, knots, np.arange(len(knots))) for column, knots in columns])
        return np.where(np.isnan(positions), self.missing_positions, positions)

    def embed_positions(self, positions: np.ndarray) -> np.ndarray:
        """Map `positions` [rows, F] to the points [rows, F] whose Euclidean distances are this metric."""
        segments = _get_segment_indices(positions)
        columns = np.arange(positions.shape[1])
        starts = self.segment_lengths.cumsum(axis=1) - self.segment_lengths
        return starts[columns, segments] + self.segment_lengths[columns, segments] * (positions - segments)

    @classmethod
    def _from_quantiles(cls, features: np.ndarray) -> Self:
        """Return the initial metric, which is halfway between the columns' standardized values and their ranks."""
        has_missing = np.isnan(features).any(axis=0)
        all_knots = []
        missing_positions = []
        segment_lengths = []
        for column in _append_missing_indicators(features, has_missing).T:
            is_observed = ~np.isnan(column)
            observed = np.sort(column[is_observed]) if is_observed.any() else np.zeros(1)
            knots = np.unique(observed)
            if len(knots) > SEGMENT_COUNT + 1:
                quantile_indices = np.linspace(0, len(observed) - 1, SEGMENT_COUNT + 1).round().astype(int)
                knots = np.unique(observed[quantile_indices])
            ranks = np.searchsorted(observed, knots) + np.searchsorted(observed, knots, "right")
            rank_std = np.interp(observed, knots, ranks).std() or 1
            z_scores = np.clip((knots - observed.mean()) / (observed.std() or 1), -MAX_Z_SCORE, MAX_Z_SCORE)
            lengths = np.diff(ranks) / rank_std + np.diff(z_scores)
            all_knots.append(knots)
            missing_positions.append(np.interp(np.median(observed), knots, np.arange(len(knots))))
            segment_lengths.append(np.pad(lengths, (0, SEGMENT_COUNT - len(lengths))))
        return cls(has_missing, all_knots, np.array(missing_positions), np.array(segment_lengths))

    def _normalize_radius(self, positions: np.ndarray) -> Self:
        radius = np.sqrt(self.embed_positions(positions).var(axis=0).sum())
        return replace(self, segment_lengths=self.segment_lengths * ROW_RADIUS / (radius or 1))

    def _scale_by_gradients(
        self, current: "LearnedMetric", positions: np.ndarray, squared_gradients: np.ndarray, exponent: float
    ) -> Self:
        """Scale each length by the gradient along its column and its segment, as measured under `current`."""
        flat_segments = (_get_segment_indices(positions) + SEGMENT_COUNT * np.arange(positions.shape[1])).ravel()
        size = self.segment_lengths.size
        row_counts = np.bincount(flat_segments, minlength=size).reshape(-1, SEGMENT_COUNT)
        sums = np.bincount(flat_segments, squared_gradients.ravel(), minlength=size).reshape(-1, SEGMENT_COUNT)
        sums *= np.square(current.segment_lengths / (self.segment_lengths + 1e-12))
        column_means = sums.sum(axis=1, keepdims=True) / len(positions) + 1e-300
        segment_ratios = (sums / column_means + SEGMENT_PRIOR_ROWS) / (row_counts + SEGMENT_PRIOR_ROWS)
        column_factors = (column_means / column_means.mean() + 1e-4) ** (exponent / 2)
        segment_factors = (segment_ratios + 0.02) ** 0.25
        return replace(self, segment_lengths=self.segment_lengths * (column_factors * segment_factors))

    def _estimate_optimism(self, row_count: int) -> float:
        """Return the factor by which the leave-one-out error is too low, since all rows have fitted the lengths.

        It grows with the number of columns that stay long.
        """
        squared_lengths = np.square(self.column_lengths) + 1e-100
        normalization = np.sqrt(len(squared_lengths) / (squared_lengths @ squared_lengths))
        return 1 + squared_lengths.sum() * normalization / row_count


def compute_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the smoothed Euclidean distances between two sets of points [len(left), len(right)]."""
    squares = left @ (-2 * right.T)
    squares += np.square(left).sum(axis=1, keepdims=True)
    squares += np.square(right).sum(axis=1) + KERNEL_SMOOTHING
    return np.sqrt(np.maximum(squares, KERNEL_SMOOTHING, out=squares), out=squares)


def compute_kernel(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the Laplace kernel between two sets of points [len(left), len(right)]."""
    return np.exp(-compute_distances(left, right))


def compute_gram_matrix(centers: np.ndarray) -> np.ndarray:
    """Return the kernel among `centers`, with jitter that keeps it positive definite where some coincide."""
    return compute_kernel(centers, centers) + KERNEL_JITTER * np.eye(len(centers))


def _fit_kernel_ridge(points: np.ndarray, centers: np.ndarray, outcomes: np.ndarray) -> RidgeFit:
    """Regress `outcomes` on the centers' kernels, with the penalty whose leave-one-out error is lowest."""
    kernel = compute_kernel(points, centers)
    eigenvalues, eigenvectors = linalg.eigh(kernel.T @ kernel, compute_gram_matrix(centers))
    design = kernel @ eigenvectors
    shrinkages = 1 / (eigenvalues.clip(min=0)[:, None] + RIDGE_PENALTIES)
    projections = design.T @ outcomes
    leverages = np.square(design) @ shrinkages
    errors = []
    for shrinkage, leverage in zip(shrinkages.T, leverages.T, strict=True):
        residuals = outcomes - design @ (projections * shrinkage[:, None])
        degrees_of_freedom = (1 - leverage[:, None]).clip(min=MIN_RESIDUAL_DEGREES_OF_FREEDOM)
        errors.append(np.square(residuals / degrees_of_freedom).mean())
    best_index = int(np.argmin(errors))
    coefficients = eigenvectors @ (projections * shrinkages[:, best_index, None])
    return RidgeFit(coefficients, float(RIDGE_PENALTIES[best_index]), float(errors[best_index]))


def _compute_squared_gradients(points: np.ndarray, centers: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Return the regression's squared gradients [rows, F], summed over outcomes, or over random mixtures of many."""
    outcome_count = coefficients.shape[1]
    if outcome_count > MAX_GRADIENT_OUTCOMES:
        coefficients = coefficients @ np.random.default_rng(0).standard_normal((outcome_count, MAX_GRADIENT_OUTCOMES))
    distances = compute_distances(points, centers)
    # A center that coincides with a row gives no information about the gradient there.
    is_distinct = distances > 2 * KERNEL_SMOOTHING**0.5
    derivatives = np.exp(-distances) / distances * is_distinct
    total = np.zeros_like(points)
    for weights in coefficients.T:
        gradients = derivatives @ (centers * weights[:, None]) - points * (derivatives @ weights)[:, None]
        total += np.square(gradients)
    return total


def _score_marginal_effects(positions: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Return how far beyond chance each column's bins alone separate the outcomes [F], with a mean of at most 1."""
    total_variance = outcomes.var(axis=0).sum() + 1e-300
    bin_indices = _get_segment_indices(positions) // (SEGMENT_COUNT // MARGINAL_BIN_COUNT)
    scores = []
    for column_bins in bin_indices.T:
        membership = np.eye(MARGINAL_BIN_COUNT)[column_bins]
        squared_sums = np.square(membership.T @ outcomes).sum(axis=1)
        between_bins = (squared_sums / membership.sum(axis=0).clip(min=1)).sum()
        scores.append(max(0.0, between_bins / total_variance - MARGINAL_CHANCE_LEVEL))
    return np.array(scores) / max(1.0, np.mean(scores))


def _append_missing_indicators(features: np.ndarray, has_missing: np.ndarray) -> np.ndarray:
    return np.hstack([features, np.isnan(features[:, has_missing])])


def _get_segment_indices(positions: np.ndarray) -> np.ndarray:
    return (np.ceil(positions).astype(int) - 1).clip(min=0)
