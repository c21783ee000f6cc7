"""The kernel network's `Cells` and `Scale`, which add the basis functions of each feature cell."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tabjepa.model.inputs import Cells, Scale
from tabjepa.model.kernel.basis import Basis
from tabjepa.model.settings import ModelSettings


@dataclass(frozen=True)
class KernelCells(Cells):
    """A batch with the inputs of the kernel layers.

    Attributes:
        basis: The basis functions of each feature cell, [B, R, F, P].
        residual_variance: The variance of each feature given the others, [B, F].
        labeled_rows: The indices of the rows whose target is visible, padded with -1, [B, N].
        unlabeled_rows: The indices of the other rows, padded with -1.
    """

    basis: Tensor
    residual_variance: Tensor
    labeled_rows: Tensor
    unlabeled_rows: Tensor

    def with_guesses(self, shown: Tensor) -> Tensor:
        """Return `shown` [B, R, C] with the basis's values as its features, which include the imputed ones."""
        return torch.cat([self.basis[..., 0], shown[..., -1:]], dim=-1)

    @classmethod
    def _concatenate_field(cls, name: str, tensors: list[Tensor]) -> Tensor:
        if name in ("labeled_rows", "unlabeled_rows"):
            return pad_sequence([row_indices[0] for row_indices in tensors], batch_first=True, padding_value=-1)
        return super()._concatenate_field(name, tensors)


@dataclass(frozen=True)
class KernelScale(Scale):
    """Standardizes columns, and computes the basis functions of the standardized features."""

    basis: Basis

    @classmethod
    def of(cls, values: np.ndarray, hidden: np.ndarray) -> Self:
        """Fit the standardization and the basis on the cells that are neither missing nor hidden."""
        scale = Scale.of(values, hidden)
        return cls(scale.mean, scale.deviation, Basis.fit(scale.seen_features(values, hidden)))

    def cells(
        self, values: np.ndarray, hidden: np.ndarray, classes: int, codes: np.ndarray, model: ModelSettings
    ) -> KernelCells:
        """Convert one table to a batch of one, as `Scale.cells` does."""
        is_unlabeled = torch.from_numpy(hidden[:, -1] | np.isnan(values[:, -1]))
        return KernelCells(
            **super().cells(values, hidden, classes, codes, model).tensors(),
            basis=self.basis.transform(self.seen_features(values, hidden))[None],
            residual_variance=self.basis.residual_variance.float()[None],
            labeled_rows=(~is_unlabeled).nonzero().T,
            unlabeled_rows=is_unlabeled.nonzero().T,
        )
