"""Measures of representation collapse, computed from running sums over embeddings."""

import math

import torch
from torch import Tensor
from torch.nn import functional


class EmbeddingStatistics:
    """Running sums from which the mean pairwise cosine and the effective rank of embeddings follow exactly.

    Attributes:
        sums: [D + 3, D] all the sums, in fp64. They are one tensor, so that workers combine them in one all-reduce.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        """Start with no embeddings. `width` is their number of dimensions, D."""
        self.sums = torch.zeros(width + 3, width, dtype=torch.float64, device=device)
        self._gram_matrix = self.sums[:width]
        self._direction_sum = self.sums[width]
        self._count = self.sums[width + 1, 0]
        self._self_cosine_sum = self.sums[width + 1, 1]  # less than the count if some embeddings are zero
        self._embedding_sum = self.sums[width + 2]

    def add_embeddings(self, embeddings: Tensor) -> None:
        """Add `embeddings` [N, D] to the sums."""
        embeddings = embeddings.double()
        directions = functional.normalize(embeddings, dim=1)
        self._gram_matrix += embeddings.T @ embeddings
        self._embedding_sum += embeddings.sum(dim=0)
        self._direction_sum += directions.sum(dim=0)
        self._count += len(embeddings)
        self._self_cosine_sum += directions.square().sum()

    def compute_mean_cosine(self) -> float:
        """Return the mean cosine similarity over all pairs of different embeddings. It is 1 after a collapse."""
        count = float(self._count)
        cosine_sum = float(self._direction_sum.square().sum()) - float(self._self_cosine_sum)
        return cosine_sum / max(count * (count - 1), 1)

    def compute_effective_rank(self, centered: bool = False) -> float:
        """Return the exponential of the entropy of the normalized singular values (RankMe; Garrido et al., 2023).

        Args:
            centered: Whether to subtract the mean embedding first.

        Returns:
            A number from 1, after a collapse, to D. It is NaN if an embedding was not finite.
        """
        gram_matrix = self._gram_matrix
        if not gram_matrix.isfinite().all():
            return math.nan
        if centered:
            gram_matrix = gram_matrix - torch.outer(self._embedding_sum, self._embedding_sum) / self._count
        singular_values = torch.linalg.eigvalsh(gram_matrix).clamp(min=0).sqrt()
        probabilities = singular_values / singular_values.sum().clamp(min=1e-30)
        return float(torch.special.entr(probabilities).sum().exp())
