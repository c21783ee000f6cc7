"""The input of the kernel layers: P fixed basis functions of each feature cell. Nothing here is learned."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# The frequencies of cosines of a cell's rank. Squared distances between the weighted cosines approach
# |rank - rank'|, which is the distance that tree ensembles induce.
RANK_FREQUENCIES = (1, 2, 3, 4, 6, 9)
# The channels are the value, the whitened value and whether the cell is missing or hidden, then the rank cosines.
FIRST_RANK_CHANNEL = 3
CHANNEL_COUNT = FIRST_RANK_CHANNEL + len(RANK_FREQUENCIES)
MAX_FEATURE_VALUE = 5.0
IMPUTATION_ITERATION_COUNT = 6


@dataclass(frozen=True)
class Basis:
    """The statistics of one table's features from which the basis functions are computed.

    Attributes:
        sorted_values: Each column's visible values in ascending order, followed by infinities, [F, R].
        precision: The regularized inverse of the features' covariance, [F, F].
        whitening: The regularized inverse square root of that covariance, [F, F].
    """

    sorted_values: Tensor
    precision: Tensor
    whitening: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> Self:
        """Fit on standardized `features` [R, F], with NaN in missing and hidden cells."""
        row_count, feature_count = features.shape
        is_visible = (~features.isnan()).double()
        values = features.nan_to_num().clamp(-MAX_FEATURE_VALUE, MAX_FEATURE_VALUE)
        covariance = values.T @ values / (is_visible.T @ is_visible).clamp(min=1)
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        eigenvalues = eigenvalues.clamp(min=0)
        # Pairwise covariances come from different rows, so they become inconsistent as more cells are missing.
        missing_ridge = (feature_count * (1 - is_visible.mean()) / row_count).sqrt()
        precision_spectrum = eigenvalues + 0.02 + feature_count / row_count + missing_ridge
        whitening_spectrum = eigenvalues + 0.01 + 0.2 * feature_count / row_count + missing_ridge
        return cls(
            sorted_values=features.T.nan_to_num(torch.inf).contiguous().sort().values,
            precision=eigenvectors / precision_spectrum @ eigenvectors.T,
            whitening=eigenvectors * whitening_spectrum.rsqrt() @ eigenvectors.T,
        )

    @property
    def residual_variance(self) -> Tensor:
        """The variance [F] of each feature, given all the others."""
        return 1 / self.precision.diagonal()

    def transform(self, features: Tensor) -> Tensor:
        """Map standardized `features` [R, F] to the basis [R, F, P]. NaN cells are imputed linearly from their row."""
        is_missing = features.isnan()
        values = features.nan_to_num().clamp(-MAX_FEATURE_VALUE, MAX_FEATURE_VALUE)
        if is_missing.any():
            values = self._impute_values(values, is_missing)
        unclipped = torch.where(is_missing, values, features).T.contiguous()
        lower_ranks = torch.searchsorted(self.sorted_values, unclipped)
        upper_ranks = torch.searchsorted(self.sorted_values, unclipped, right=True)
        visible_counts = self.sorted_values.isfinite().sum(dim=1).clamp(min=1)
        ranks = (lower_ranks + upper_ranks).T / (2 * visible_counts)
        rank_cosines = torch.cos(ranks[..., None] * (torch.pi * torch.tensor(RANK_FREQUENCIES)))
        value_channels = torch.stack([values, values @ self.whitening, is_missing], dim=-1).float()
        return torch.cat([value_channels, rank_cosines], dim=-1)

    def _impute_values(self, values: Tensor, is_missing: Tensor) -> Tensor:
        """Fill in the Gaussian conditional mean, by conjugate gradients on each row's linear system."""
        residual = -(values @ self.precision) * is_missing
        direction = residual
        squared_norm = residual.square().sum(dim=1, keepdim=True)
        for _ in range(IMPUTATION_ITERATION_COUNT):
            curvature = direction @ self.precision * is_missing
            step_size = squared_norm / ((direction * curvature).sum(dim=1, keepdim=True) + 1e-30)
            values = values + step_size * direction
            residual = residual - step_size * curvature
            previous_squared_norm = squared_norm
            squared_norm = residual.square().sum(dim=1, keepdim=True)
            direction = residual + squared_norm / (previous_squared_norm + 1e-30) * direction
        return values.clamp(-MAX_FEATURE_VALUE, MAX_FEATURE_VALUE)
