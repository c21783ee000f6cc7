"""An anytime-valid one-sample t-test, which may be repeated after each added seed without inflating its error rate.

This is the sequential t-test of Lai (1976), "On confidence sequences", in the form of Wang and Ramdas (2023),
"Anytime-valid t-tests and confidence sequences for Gaussian means with unknown variance". The p-value is the reciprocal
of the t statistic's likelihood ratio, averaged over normally distributed effect sizes. Under the null hypothesis, the
probability that this ratio ever reaches 1 / p is at most p.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

ALPHA = 0.05
MIN_SEED_COUNT = 3
# The inverse variance of the effect sizes' distribution. Above 0.157, three seeds would give no finite interval.
EFFECT_SIZE_PRECISION = 0.1
# A smaller standard error is rounding noise, and counts as zero.
MIN_STANDARD_ERROR = 1e-10


def compute_anytime_p_value(t_statistic: np.ndarray, seed_count: int) -> np.ndarray:
    """Return the two-sided anytime-valid p-value of each t statistic of `seed_count` observations."""
    r_squared = t_statistic**2 / (t_statistic**2 + seed_count - 1)
    shrunk_r_squared = r_squared * seed_count / (seed_count + EFFECT_SIZE_PRECISION)
    mixture_penalty = np.sqrt(1 + seed_count / EFFECT_SIZE_PRECISION)
    return np.minimum(1, mixture_penalty * (1 - shrunk_r_squared) ** (seed_count / 2))


def compute_critical_t(seed_count: int | np.ndarray) -> np.ndarray:
    """Return the t statistic at which `compute_anytime_p_value` equals `ALPHA`."""
    threshold = ALPHA**2 * EFFECT_SIZE_PRECISION / (seed_count + EFFECT_SIZE_PRECISION)
    shrunk_r_squared = 1 - threshold ** (1 / seed_count)
    r_squared = (1 + EFFECT_SIZE_PRECISION / seed_count) * shrunk_r_squared
    return np.sqrt((seed_count - 1) * r_squared / (1 - r_squared))


def compute_equal_signs_p_value(seed_count: int) -> float:
    """Return the two-sided sign test's p-value for `seed_count` differences that all have the same sign."""
    return 0.5 ** (seed_count - 1)


@dataclass(frozen=True)
class SequentialTestResult:
    """A confidence interval for a mean, and the evidence for each sign of the mean.

    Attributes:
        low: The lower bound of the anytime-valid 95% confidence interval.
        high: The upper bound.
        p_positive: The two-sided p-value if the sample mean is positive, and otherwise 1.
        p_negative: The two-sided p-value if the sample mean is negative, and otherwise 1.

    """

    low: float
    high: float
    p_positive: float
    p_negative: float

    @property
    def p_value(self) -> float:
        """The two-sided p-value for the null hypothesis that the mean is zero."""
        return min(self.p_positive, self.p_negative)

    def combine_downward(self, other: Self) -> Self:
        """Return, for each field, the value of the two results that favors a lower mean."""
        return type(self)(
            low=min(self.low, other.low),
            high=min(self.high, other.high),
            p_positive=max(self.p_positive, other.p_positive),
            p_negative=min(self.p_negative, other.p_negative),
        )

    def combine_upward(self, other: Self) -> Self:
        """Return, for each field, the value of the two results that favors a higher mean."""
        return type(self)(
            low=max(self.low, other.low),
            high=max(self.high, other.high),
            p_positive=min(self.p_positive, other.p_positive),
            p_negative=max(self.p_negative, other.p_negative),
        )


def run_sequential_test(samples: np.ndarray) -> SequentialTestResult:
    """Test each row of `samples` for a nonzero mean, and return the conclusion that holds for all rows.

    Args:
        samples: Shape [samples, seeds], with at least `MIN_SEED_COUNT` seeds.

    Returns:
        The smallest interval that contains every row's interval, and the largest p-values of any row.

    """
    seed_count = samples.shape[1]
    means = samples.mean(axis=1)
    standard_errors = samples.std(axis=1, ddof=1) / np.sqrt(seed_count)
    t_statistics = means / standard_errors.clip(min=MIN_STANDARD_ERROR)
    # Identical differences, which accuracies on a small suite can produce, have no t statistic. Only their signs count.
    p_values = np.where(
        standard_errors > MIN_STANDARD_ERROR,
        compute_anytime_p_value(t_statistics, seed_count),
        compute_equal_signs_p_value(seed_count),
    )
    margins = compute_critical_t(seed_count) * standard_errors
    return SequentialTestResult(
        low=float((means - margins).min()),
        high=float((means + margins).max()),
        p_positive=float(np.where(means > 0, p_values, 1).max()),
        p_negative=float(np.where(means < 0, p_values, 1).max()),
    )
