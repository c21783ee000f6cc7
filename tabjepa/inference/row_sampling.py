"""Sample weights for a network that takes none: rows are sampled by weight, and the class odds are then corrected."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

# A class is undersampled to this many times the number of all other rows, or contexts would hold almost none of those.
MAX_IMBALANCE_RATIO = 10
# Each class's heaviest rows are in every sample: this many, or a quarter of a small class, and those above this
# weighted quantile of its weights.
MIN_CERTAIN_ROWS = 32
CERTAIN_WEIGHT_QUANTILE = 0.9


@dataclass(frozen=True)
class RowSampler:
    """Draws rows without replacement.

    Attributes:
        inclusion_probabilities: Each row's probability of being in a sample [rows].
        class_corrections: The factors [classes] that turn the class odds in a sample into those that the weights imply.
    """

    inclusion_probabilities: np.ndarray
    class_corrections: np.ndarray

    @classmethod
    def from_weights(cls, weights: np.ndarray, class_ids: np.ndarray, context_size: int) -> Self:
        """Return a sampler that follows `weights` within each class.

        Args:
            weights: The positive weight of each row [rows].
            class_ids: The class of each row [rows], or zeros for a regression.
            context_size: The number of rows below which no class is undersampled.
        """
        weights = weights / weights.max()
        probabilities = np.empty(len(class_ids))
        for class_id in np.unique(class_ids):
            is_in_class = class_ids == class_id
            class_weights = weights[is_in_class]
            probabilities[is_in_class] = np.minimum(class_weights / _find_weight_cap(class_weights), 1)
        expected_counts = np.bincount(class_ids, probabilities)
        if len(expected_counts) > 1:
            max_counts = np.maximum(context_size, MAX_IMBALANCE_RATIO * (expected_counts.sum() - expected_counts))
            probabilities *= np.minimum(max_counts / expected_counts, 1)[class_ids]
        return cls(probabilities, np.bincount(class_ids, weights) / np.bincount(class_ids, probabilities))

    @property
    def includes_all_rows(self) -> bool:
        """Whether every sample is the full table."""
        return bool((self.inclusion_probabilities == 1).all())

    def sample_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Return ascending row indices by systematic sampling, so that their number is the sum of the probabilities."""
        order = rng.permutation(len(self.inclusion_probabilities))
        cumulative_probabilities = np.r_[0, self.inclusion_probabilities[order].cumsum()]
        counts = np.diff(np.floor(cumulative_probabilities + rng.random())).astype(int)
        return np.sort(np.repeat(order, counts))


def _find_weight_cap(weights: np.ndarray) -> float:
    """Return the weight from which a row is in every sample.

    It is not the maximum, with which a few heavy rows would displace all others.
    """
    quantile = np.quantile(weights, CERTAIN_WEIGHT_QUANTILE, weights=weights, method="inverted_cdf")
    certain_row_count = min(MIN_CERTAIN_ROWS, math.ceil(len(weights) / 4))
    return min(quantile, np.sort(weights)[-certain_row_count])
