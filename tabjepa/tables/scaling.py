"""A scaler that makes arbitrary floats safe to standardize."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

# In units of a column's scale. Distances from the median beyond this grow logarithmically.
LINEAR_RANGE = 100.0
MAX_FLOAT = np.finfo(np.float64).max


class RobustLogScaler(TransformerMixin, BaseEstimator):
    """Center each column on its median, divide it by its scale, and compress outliers logarithmically.

    The scale is the median of the nonzero absolute deviations from the median. The transformation is monotonic, and
    linear within `LINEAR_RANGE`, so that no outlier flattens the rest of its column. NaN stays NaN, and an infinity
    is treated as the column's most extreme finite value. Inputs are float arrays of shape [rows, columns] or [rows].

    Attributes:
        data_min_: The smallest finite value of each column.
        data_max_: The largest finite value of each column.
        half_center_: Half of each median. All values are halved, so that no difference overflows.
        half_scale_: Half of each scale, or 1 for a constant column.
    """

    data_min_: np.ndarray
    data_max_: np.ndarray
    half_center_: np.ndarray
    half_scale_: np.ndarray

    def fit(self, X: np.ndarray, y: Any = None) -> Self:
        """Compute the statistics of each column of `X`. `y` is ignored."""
        finite_values = np.where(np.isfinite(X), X, np.nan)
        # NumPy warns of columns with fewer than two distinct finite values.
        with warnings.catch_warnings(action="ignore"):
            self.data_min_ = np.nanmin(finite_values, axis=0)
            self.data_max_ = np.nanmax(finite_values, axis=0)
            self.half_center_ = np.nan_to_num(np.nanmedian(finite_values / 2, axis=0))
            deviations = np.abs(finite_values / 2 - self.half_center_)
            nonzero_deviations = np.where(deviations > 0, deviations, np.nan)
            half_scale = np.nanquantile(nonzero_deviations, 0.5, axis=0, method="lower")
        self.half_scale_ = np.nan_to_num(half_scale, nan=1.0)
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return the scaled values, which are finite or NaN."""
        values = np.where(-np.inf == X, self.data_min_, X)
        values = np.where(np.inf == X, self.data_max_, values)
        with np.errstate(over="ignore"):
            deviations = values / 2 - self.half_center_
            distances = np.minimum(np.abs(deviations) / self.half_scale_, MAX_FLOAT)
        excess = np.maximum(distances - LINEAR_RANGE, 0)
        return np.sign(deviations) * (np.minimum(distances, LINEAR_RANGE) + np.log1p(excess))

    def inverse_transform(self, X: np.ndarray) -> np.ndarray:
        """Invert `transform`, and clip the result to the range of the fitted values."""
        magnitudes = np.abs(X)
        excess = np.maximum(magnitudes - LINEAR_RANGE, 0)
        with np.errstate(over="ignore"):
            distances = np.minimum(magnitudes, LINEAR_RANGE) + np.expm1(excess)
            half_values = np.sign(X) * distances * self.half_scale_ + self.half_center_
            return np.clip(2 * half_values, self.data_min_, self.data_max_)
