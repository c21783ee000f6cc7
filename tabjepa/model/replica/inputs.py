"""The authors' standardization and bins. A class label is a value like any other: its standardized index."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tabjepa.model.bins import Bins, compute_bin_centers
from tabjepa.model.inputs import Cells, Scale, compute_visible_moments, to_bins
from tabjepa.model.settings import ModelSettings

MAX_STANDARDIZED_VALUE = 100.0
STD_EPSILON = 1e-8


@dataclass(frozen=True)
class ReplicaCells(Cells):
    """The replica's input."""

    def unmasked(self) -> Self:
        """Return the cells with none hidden, and with each missing cell as the value 0."""
        return replace(super().unmasked(), missing=torch.zeros_like(self.missing))


@dataclass(frozen=True)
class ReplicaScale(Scale):
    """Standardization by the visible cells of each column, with a wide clamp."""

    limit = MAX_STANDARDIZED_VALUE

    @classmethod
    def of(cls, values: np.ndarray, hidden: np.ndarray) -> Self:
        """Fit the mean and standard deviation of each column of `values` [R, C], over the cells not `hidden`."""
        mean, std = compute_visible_moments(values, hidden)
        return cls(mean, std + STD_EPSILON)

    def codes(self, rng: np.random.Generator, model: ModelSettings) -> np.ndarray:
        """Draw a standard normal code for each column, [C, model.width]."""
        return rng.standard_normal((len(self.mean), model.width), dtype=np.float32)

    def cells(
        self, values: np.ndarray, hidden: np.ndarray, classes: int, codes: np.ndarray, model: ModelSettings
    ) -> ReplicaCells:
        """Standardize one table, as `Scale.cells` does."""
        return ReplicaCells(**super().cells(values, hidden, classes, codes, model).tensors())


class ReplicaBins(Bins):
    """Bins of a standardized value, for class labels too."""

    def true_bins(self, cells: Cells, read: Tensor) -> Tensor:
        """Return the target bin [M] of each cell of `read`. The two outermost bins are never a target."""
        return to_bins(cells.values.flatten()[read], self.settings).clamp(1, self.settings.bins - 2)

    def class_probabilities(self, logits: Tensor, cells: Cells, classes: int) -> Tensor:
        """Return probabilities [M, classes], by assigning each bin's probability to the nearest class."""
        bin_centers = compute_bin_centers(self.settings, logits.device)
        nearest_classes = (bin_centers[:, None] - cells.class_values[0, :classes]).abs().argmin(dim=1)
        return logits.double().softmax(dim=-1) @ functional.one_hot(nearest_classes, classes).double()
