"""Regression on a table of any length, with calibrated quantiles."""

import itertools
import math
from typing import NamedTuple, Self

import numpy as np
from sklearn.model_selection import KFold

from tabjepa.inference.ensemble import InContextRegressor, compute_target_unit
from tabjepa.inference.full_table import BASE_NETWORK_WEIGHT, MIN_GLOBAL_MODEL_ROWS, FullTableModel
from tabjepa.inference.kernel_regression import GlobalKernelRegressor
from tabjepa.inference.metric_learning import LearnedMetric
from tabjepa.inference.row_sampling import RowSampler
from tabjepa.inference.target_transform import QUADRATURE_LEVELS, QUADRATURE_WEIGHTS, TargetTransform
from tabjepa.inference.views import EnsembleBudget
from tabjepa.model.interface import TableNetwork

MAX_TRANSFORM_SELECTION_ROWS = 1_024
# A long-tailed target is regressed as a logarithm, unless the identity's squared error is lower by this factor.
IDENTITY_MARGIN = 1.05

# The central interval of this coverage is calibrated, on as many folds as it takes to hold out CALIBRATION_ROWS rows.
CALIBRATED_COVERAGE = 0.8
CALIBRATED_LEVELS = 0.5 + np.array([-1, 1]) * CALIBRATED_COVERAGE / 2
CALIBRATION_ROWS = 800
CALIBRATION_FOLD_COUNT = 5
CANDIDATE_INTERVAL_SCALES = np.geomspace(1 / 64, 16, 201)


class NetworkPrediction(NamedTuple):
    """The network's predictive distribution for each row. All but `means` are on the scale of the transformed target.

    Attributes:
        means: The means of the target [rows].
        transformed_means: The means of the transformed target [rows].
        variances: The variances [rows].
        bin_widths: The width of the network's bins [rows].
        quantiles: The quantiles at the requested levels [rows, levels].
    """

    means: np.ndarray
    transformed_means: np.ndarray
    variances: np.ndarray
    bin_widths: np.ndarray
    quantiles: np.ndarray


class UncalibratedQuantiles(NamedTuple):
    """Quantiles of the transformed target.

    Attributes:
        median: The median [rows, 1].
        lower: The quantile at the first of `CALIBRATED_LEVELS` [rows, 1].
        upper: The quantile at the second of `CALIBRATED_LEVELS` [rows, 1].
        requested: The quantiles at the requested levels [rows, levels].
        bin_widths: The width of the network's bins [rows, 1].
    """

    median: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    requested: np.ndarray
    bin_widths: np.ndarray


class FullTableRegressor(FullTableModel[InContextRegressor]):
    """Blends the network's and the global model's means, with a weight for each row.

    Attributes:
        target_unit: The power of two by which the target is divided.
        scaled_target: The target in that unit [rows].
        target_transform: The map from `scaled_target` to `target`, on which the regression is solved.
        interval_scale: The factor that calibrates the intervals' widths, or None until quantiles are first predicted.
    """

    is_classification = False

    def fit(self, features: np.ndarray, target: np.ndarray, weights: np.ndarray) -> Self:
        """Fit on `features` [rows, columns], in which NaN is missing, `target` [rows] and positive `weights` [rows]."""
        self.target_unit = compute_target_unit(target)
        self.scaled_target = target / self.target_unit
        self.weights = weights.astype(np.float32)
        self.interval_scale: float | None = None
        sampler = RowSampler.from_weights(weights, np.zeros(len(target), dtype=int), context_size=0)
        router_rows = self._fit_features(features, sampler, lambda rows: self.scaled_target[rows, None])

        self.uses_global_model &= bool(np.ptp(self.scaled_target[self.sample]) > 0)
        self.target_transform, metric = self._select_transform_and_metric()
        self.target = self.target_transform.transform(self.scaled_target)
        if metric is not None and self.uses_global_model:
            self.global_model = GlobalKernelRegressor(
                metric, self.features, self.target[:, None], sampler.inclusion_probabilities, self.sample
            )
        self._fit_routers(router_rows, metric)
        return self

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return each row's predicted mean [rows]."""
        features = self._transform_features(features)
        means = self._blend_means(features, self._predict_with_network(features, levels=np.zeros(0)))
        return self.target_unit * np.clip(means, self.target_transform.lower_bound, self.target_transform.upper_bound)

    def predict_quantiles(self, features: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return each row's quantiles at `levels` [rows, levels]. The first call calibrates their widths."""
        if self.interval_scale is None:
            self.interval_scale = self._calibrate_interval_scale()
        return self._rescale_quantiles(self._predict_uncalibrated_quantiles(features, levels), self.interval_scale)

    def _fit_local_model(self, network: TableNetwork, budget: EnsembleBudget, rows: np.ndarray) -> InContextRegressor:
        regressor = InContextRegressor(network, budget, widen_support=True)
        return regressor.fit(self.features[np.ix_(rows, self.context_columns)], self.target[rows])

    def _select_transform_and_metric(self) -> tuple[TargetTransform, LearnedMetric | None]:
        """Return the target's transform, and the metric that was learned with it if one is needed."""
        identity = TargetTransform.fit_identity(self.scaled_target)
        sample_outcomes = self.scaled_target[self.sample, None]
        logarithm = identity.fit_logarithm(self.scaled_target) if len(self.sample) >= MIN_GLOBAL_MODEL_ROWS else None
        if logarithm is None:
            needs_metric = self.uses_global_model or self.is_routed
            return identity, self._fit_metric(sample_outcomes) if needs_metric else None

        logarithm_metric = self._fit_metric(logarithm.transform(sample_outcomes))
        identity_metric = self._fit_metric(sample_outcomes)
        logarithm_error = self._estimate_squared_error(logarithm, logarithm_metric)
        identity_error = self._estimate_squared_error(identity, identity_metric)
        if IDENTITY_MARGIN * identity_error < logarithm_error:
            return identity, identity_metric
        return logarithm, logarithm_metric

    def _estimate_squared_error(self, transform: TargetTransform, metric: LearnedMetric) -> float:
        """Return a kernel regression's leave-one-out error in the target itself, if it is solved after `transform`."""
        rows = self.sample[:MAX_TRANSFORM_SELECTION_ROWS]
        outcomes = transform.transform(self.scaled_target[rows])
        regressor = GlobalKernelRegressor(
            metric, self.features[rows], outcomes[:, None], np.ones(len(rows)), np.arange(len(rows))
        )
        residuals = regressor.residuals[:, 0]
        means = transform.estimate_means(outcomes - residuals, residuals)
        return float(np.square(means - self.scaled_target[rows]).mean())

    def _predict_with_network(self, features: np.ndarray, levels: np.ndarray) -> NetworkPrediction:
        all_levels = np.concatenate([QUADRATURE_LEVELS, levels])

        def predict_region(model: InContextRegressor, region_features: np.ndarray, rows: np.ndarray) -> np.ndarray:
            bin_widths = np.full(len(rows), model.bin_width)
            return np.column_stack([bin_widths, model.predict_mean_and_quantiles(region_features, all_levels)])

        outputs = self._average_over_routers(features, predict_region)
        bin_widths = outputs[:, 0]
        transformed_means = outputs[:, 1]
        quadrature_quantiles, quantiles = np.split(outputs[:, 2:], [len(QUADRATURE_LEVELS)], axis=1)
        variances = np.square(quadrature_quantiles - transformed_means[:, None]) @ QUADRATURE_WEIGHTS
        means = transformed_means
        if self.target_transform.is_logarithmic:
            means = self.target_transform.inverse_transform(quadrature_quantiles) @ QUADRATURE_WEIGHTS
        return NetworkPrediction(means, transformed_means, variances, bin_widths, quantiles)

    def _blend_means(self, features: np.ndarray, network: NetworkPrediction) -> np.ndarray:
        if not self.uses_global_model:
            return network.means
        residuals = self.global_model.residuals[:, 0]
        global_error = np.square(residuals).mean() + 1e-300
        global_transformed_means = self.global_model.predict(features)[:, 0]
        global_means = self.target_transform.estimate_means(global_transformed_means, residuals)

        # The network's weight falls where the quantization error of its bins alone would exceed the global error.
        quantization_factor = global_error / (global_error + np.square(network.bin_widths) / 12)
        # It rises where the network expects a lower error. The global error is a mean over rows, and overstates that
        # of a row on which the two models agree.
        row_errors = np.minimum(global_error, np.square(network.transformed_means - global_transformed_means)) + 1e-300
        precision_factor = row_errors / (row_errors + network.variances) / BASE_NETWORK_WEIGHT
        network_weights = self.network_weight * np.maximum(quantization_factor, precision_factor)
        return network_weights * network.means + (1 - network_weights) * global_means

    def _predict_uncalibrated_quantiles(self, features: np.ndarray, levels: np.ndarray) -> UncalibratedQuantiles:
        """Return the network's quantiles, shifted by as much as blending shifts its mean."""
        features = self._transform_features(features)
        prediction = self._predict_with_network(features, np.r_[0.5, CALIBRATED_LEVELS, levels])
        quantiles = prediction.quantiles
        # A shift would also move the point mass of a zero-inflated target.
        if self.uses_global_model and not self.target_transform.is_zero_inflated:
            transform = self.target_transform.transform
            shifts = transform(self._blend_means(features, prediction)) - transform(prediction.means)
            quantiles = quantiles + shifts[:, None]
        median, lower, upper, requested = np.split(quantiles, [1, 2, 3], axis=1)
        return UncalibratedQuantiles(median, lower, upper, requested, prediction.bin_widths[:, None])

    def _rescale_quantiles(self, quantiles: UncalibratedQuantiles, interval_scale: float) -> np.ndarray:
        """Scale the requested quantiles' distances from the median, and return them in the units of the target."""
        inner = quantiles.requested.clip(quantiles.lower, quantiles.upper)
        # Only the inner interval was calibrated, so the tails beyond it are never shortened.
        tails = max(1.0, interval_scale) * (quantiles.requested - inner)
        rescaled = quantiles.median + interval_scale * (inner - quantiles.median) + tails
        values = self.target_transform.inverse_transform(rescaled)
        if self.target_transform.is_zero_inflated:
            is_in_zero_bin = rescaled < self.target_transform.transform(np.zeros(1)) + quantiles.bin_widths
            values = np.where(is_in_zero_bin, 0, values)
        return self.target_unit * values

    def _calibrate_interval_scale(self) -> float:
        """Return the scale nearest to 1 whose coverage of held-out rows is nominal within one standard error."""
        if len(self.sample) < MIN_GLOBAL_MODEL_ROWS or np.ptp(self.scaled_target[self.sample]) == 0:
            return 1.0
        fold_size = min(len(self.sample) // CALIBRATION_FOLD_COUNT, CALIBRATION_ROWS)
        rows = self.sample[: CALIBRATION_FOLD_COUNT * fold_size]
        folds = itertools.islice(KFold(CALIBRATION_FOLD_COUNT).split(rows), math.ceil(CALIBRATION_ROWS / fold_size))
        is_covered = np.hstack([self._test_held_out_coverage(rows[held_out]) for _, held_out in folds])
        coverages = is_covered.mean(axis=1)
        standard_error = np.sqrt(CALIBRATED_COVERAGE * (1 - CALIBRATED_COVERAGE) / is_covered.shape[1])
        min_scale = _find_covering_scale(coverages, CALIBRATED_COVERAGE - standard_error)
        max_scale = _find_covering_scale(coverages, CALIBRATED_COVERAGE + standard_error)
        if self.target_transform.is_zero_inflated:
            # An interval that ends on a point mass covers more than it claims, however narrow it is.
            return max(min_scale, 1.0)
        return max(min_scale, min(1.0, max_scale))

    def _test_held_out_coverage(self, held_out_rows: np.ndarray) -> np.ndarray:
        """Fit without these rows, and return whether each candidate scale covers each of them [scales, rows]."""
        # The step features are left out, since they were fitted on the held-out rows too.
        features = self.features[:, : max(1, len(self.varying_columns))]
        training_rows = np.setdiff1d(np.arange(len(features)), held_out_rows)
        # The budget keeps its views: fewer would have larger errors, and make the intervals too wide.
        model = FullTableRegressor(self.network, self.budget, self.uses_global_model)
        model.fit(features[training_rows], self.scaled_target[training_rows], self.weights[training_rows].astype(float))
        quantiles = model._predict_uncalibrated_quantiles(features[held_out_rows], CALIBRATED_LEVELS)
        bounds = np.array([model._rescale_quantiles(quantiles, scale) for scale in CANDIDATE_INTERVAL_SCALES])
        actual = self.scaled_target[held_out_rows]
        return (bounds[..., 0] <= actual) & (actual <= bounds[..., 1])


def _find_covering_scale(coverages: np.ndarray, min_coverage: float) -> float:
    """Return the smallest candidate scale whose coverage reaches `min_coverage`, or else the largest."""
    index = min(int(np.count_nonzero(coverages < min_coverage)), len(CANDIDATE_INTERVAL_SCALES) - 1)
    return float(CANDIDATE_INTERVAL_SCALES[index])
