"""The scale on which a regression is solved: that of the target, or its logarithm if it has a long tail."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import stats

MIN_LONG_TAIL_SKEWNESS = 1.5
# A non-negative target that is more skewed than this is taken for an amount, which cannot be negative.
MIN_AMOUNT_SKEWNESS = 1
MIN_ZERO_INFLATED_FRACTION = 0.02
# A zero-inflated target is one-sided if its values of one sign are this many times as frequent as those of the other.
ONE_SIDED_RATIO = 20
# The distances below the minimum that are tried as the origin of a logarithm, relative to the median distance above it.
ORIGIN_DISTANCE_FACTORS = 2.0 ** np.arange(-4, 5)

# A distribution's mean is approximated by the weighted sum of its quantiles at these levels.
_QUADRATURE_NODES = np.linspace(-3.2, 3.2, 33)
QUADRATURE_LEVELS = stats.norm.cdf(_QUADRATURE_NODES)
QUADRATURE_WEIGHTS = stats.norm.pdf(_QUADRATURE_NODES) / stats.norm.pdf(_QUADRATURE_NODES).sum()


@dataclass(frozen=True)
class TargetTransform:
    """The identity or a shifted logarithm, with bounds on the predictions. The target's magnitude must be at most 2.

    Attributes:
        lower_bound: The lowest value that is ever predicted.
        upper_bound: The highest value that is ever predicted.
        is_zero_inflated: Whether the target is often exactly 0, and otherwise positive.
        tail_sign: The direction of the long tail, 1 or -1, for a logarithm. It is 0 for the identity.
        origin: The value that is subtracted from `tail_sign * target` before its logarithm is taken.
        max_logarithm: The cap on a logarithm before it is inverted, since the exponential would soon be absurd.
    """

    lower_bound: float
    upper_bound: float = np.inf
    is_zero_inflated: bool = False
    tail_sign: float = 0.0
    origin: float = 0.0
    max_logarithm: float = np.inf

    @classmethod
    def fit_identity(cls, target: np.ndarray) -> Self:
        """Return the identity, bounded at 0 if `target` is an amount that is concentrated near 0."""
        if target.min() == target.max():
            return cls(lower_bound=target[0], upper_bound=target[0])
        has_many_zeros = np.count_nonzero(target == 0) > max(2, MIN_ZERO_INFLATED_FRACTION * len(target))
        negative_fraction = np.mean(target < 0)
        positive_fraction = np.mean(target > 0)
        # A few values may have the other sign, such as refunds among claims.
        if has_many_zeros and negative_fraction <= positive_fraction / ONE_SIDED_RATIO:
            return cls(lower_bound=0, is_zero_inflated=True)
        if has_many_zeros and positive_fraction <= negative_fraction / ONE_SIDED_RATIO:
            return cls(lower_bound=-np.inf, upper_bound=0)
        is_amount = negative_fraction == 0 and _compute_skewness(target) > MIN_AMOUNT_SKEWNESS
        return cls(lower_bound=0 if is_amount else -np.inf)

    @property
    def is_logarithmic(self) -> bool:
        """Whether this is a logarithm rather than the identity."""
        return self.tail_sign != 0

    def fit_logarithm(self, target: np.ndarray) -> Self | None:
        """Return the logarithm with these bounds that leaves `target` least skewed, or None without a long tail."""
        if self.lower_bound == self.upper_bound:
            return None
        skewness = _compute_skewness(target)
        if abs(skewness) < MIN_LONG_TAIL_SKEWNESS:
            return None
        tail_sign = float(np.sign(skewness))
        values = tail_sign * target
        minimum = values.min()
        median_distance = np.median(values[values > minimum] - minimum)
        origins = [
            origin for origin in (*(minimum - median_distance * ORIGIN_DISTANCE_FACTORS), 0.0) if origin < minimum
        ]
        if not origins:
            return None
        origin = min(origins, key=lambda origin: abs(_compute_skewness(np.log(values - origin))))
        logarithms = np.log(values - origin)
        return replace(self, tail_sign=tail_sign, origin=origin, max_logarithm=logarithms.max() + logarithms.std() / 2)

    def transform(self, target: np.ndarray) -> np.ndarray:
        """Map target values to the scale of the regression. The map is increasing."""
        if not self.is_logarithmic:
            return target
        return self.tail_sign * np.log(np.maximum(self.tail_sign * target - self.origin, 1e-300))

    def inverse_transform(self, values: np.ndarray) -> np.ndarray:
        """Map values on the scale of the regression to target values within the bounds."""
        if self.is_logarithmic:
            logarithms = np.minimum(self.tail_sign * values, self.max_logarithm)
            values = self.tail_sign * (np.exp(logarithms) + self.origin)
        return np.clip(values, self.lower_bound, self.upper_bound)

    def estimate_means(self, predictions: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return the target's mean for each row [rows], by Duan's smearing estimate.

        Args:
            predictions: The predicted means on the scale of the regression [rows].
            residuals: A sample of the errors of such predictions.
        """
        if not self.is_logarithmic:
            return self.inverse_transform(predictions)
        quantiles = predictions[:, None] + np.quantile(residuals, QUADRATURE_LEVELS)
        return self.inverse_transform(quantiles) @ QUADRATURE_WEIGHTS


def _compute_skewness(values: np.ndarray) -> float:
    centered = values - values.mean()
    return float(np.mean((centered / (centered.std() or 1)) ** 3))
