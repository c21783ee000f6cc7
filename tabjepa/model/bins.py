"""The meaning of a head's logits: a distribution over bins of a standardized value, or over classes."""

import numpy as np
import torch
from torch import Tensor

from tabjepa.model.inputs import Cells, to_bins
from tabjepa.model.settings import ModelSettings

MIN_BIN_MASS = 1e-300


def compute_bin_centers(settings: ModelSettings, device: torch.device) -> Tensor:
    """Return the standardized value at the center of each bin, [bins]."""
    bin_width = 2 * settings.support / settings.bins
    return (torch.arange(settings.bins, device=device) + 0.5) * bin_width - settings.support


def locate_queries(cells: Cells, query_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return each queried cell's table index [M], and booleans [M] for the cells that hold a class label."""
    _, row_count, column_count = cells.values.shape
    table_indices = query_indices // (row_count * column_count)
    is_target = query_indices % column_count == column_count - 1
    return table_indices, is_target & (cells.classes[table_indices] > 0)


class Bins:
    """Converts between cells and a head's logits.

    `settings.bins` bins of equal width cover the standardized values within ±`settings.support`. With
    `class_labels: embedding`, the first logits of a class label are its classes instead. To change these meanings,
    return a subclass from `TableNetwork.bins`.

    In every method, `logits` is [M, bins], and `read` holds the M flat indices into [B, R, C] of their cells.

    Attributes:
        settings: The network's settings.
    """

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings

    def without_absent_classes(self, logits: Tensor, cells: Cells, read: Tensor) -> Tensor:
        """Return `logits` with -inf at the outputs of an embedded class label beyond its table's classes."""
        if self.settings.class_labels == "value":
            return logits
        table_indices, is_label = locate_queries(cells, read)
        is_absent = torch.arange(self.settings.bins, device=read.device) >= cells.classes[table_indices, None]
        return logits.masked_fill(is_absent & is_label[:, None], -torch.inf)

    def true_bins(self, cells: Cells, read: Tensor) -> Tensor:
        """Return the index [M] of each cell's correct logit, which is the target of the cross-entropy."""
        table_indices, is_label = locate_queries(cells, read)
        labels = cells.labels.flatten()[read // cells.values.shape[2]]
        value_bins = to_bins(cells.values.flatten()[read], self.settings)
        return torch.where(is_label, cells.class_bins[table_indices, labels], value_bins)

    def true_values(self, cells: Cells, read: Tensor, limit: float | None = None) -> Tensor:
        """Return the cells' standardized values [M], clamped to ±`limit`, which defaults to the support."""
        limit = limit or self.settings.support
        return cells.values.flatten()[read].clamp(-limit, limit)

    def point_prediction(self, logits: Tensor, cells: Cells, read: Tensor, limit: float | None = None) -> Tensor:
        """Return the mean [M] of each predicted distribution, as a standardized value.

        A class counts as its standardized id. Bin centers and class values are first clamped to ±`limit`, which
        defaults to the support.
        """
        limit = limit or self.settings.support
        probabilities = logits.softmax(dim=-1)
        bin_centers = compute_bin_centers(self.settings, logits.device).to(logits.dtype)
        value_mean = probabilities @ bin_centers.clamp(-limit, limit)
        if self.settings.class_labels == "value":
            return value_mean
        table_indices, is_label = locate_queries(cells, read)
        class_values = cells.class_values[table_indices].clamp(-limit, limit)
        class_mean = (probabilities[:, : self.settings.max_classes] * class_values).sum(dim=-1)
        return torch.where(is_label, class_mean, value_mean)

    def class_probabilities(self, logits: Tensor, cells: Cells, classes: int) -> Tensor:
        """Return fp64 probabilities [M, classes] for target cells of `cells`, which is a single table."""
        return logits[:, cells.class_bins[0, :classes]].double().softmax(dim=-1)

    def quantiles(self, logits: Tensor, levels: np.ndarray) -> Tensor:
        """Return the standardized fp64 quantiles [M, L] at `levels` [L], with a uniform density within each bin."""
        settings = self.settings
        masses = logits.double().softmax(dim=-1)
        cumulative_masses = masses.cumsum(dim=-1)
        requested_masses = torch.tensor(levels, device=masses.device).repeat(len(masses), 1)
        bin_indices = torch.searchsorted(cumulative_masses, requested_masses).clamp(max=settings.bins - 1)
        excess_masses = cumulative_masses.gather(1, bin_indices) - requested_masses
        excess_fractions = excess_masses / masses.gather(1, bin_indices).clamp(min=MIN_BIN_MASS)
        bin_width = 2 * settings.support / settings.bins
        return (bin_indices + 1 - excess_fractions.clamp(0, 1)) * bin_width - settings.support
