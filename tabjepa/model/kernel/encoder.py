"""An encoder over cells that learns the kernel layers' basis functions, in time linear in the number of cells.

At T knots along each column's ranks, it measures how much the target changes. From that it gives each knot an embedding
and a warped rank. A cell interpolates both at its own rank, and its rank cosines use the warped rank, so two cells on
opposite sides of a threshold can be far apart. Untrained, it reproduces the fixed functions of `basis`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabjepa.model.context import Context
from tabjepa.model.kernel.basis import CHANNEL_COUNT, FIRST_RANK_CHANNEL, RANK_FREQUENCIES
from tabjepa.model.kernel.inputs import KernelCells
from tabjepa.model.kernel.regression import LabeledRows
from tabjepa.model.layers import apply_layer_norm, select_cells
from tabjepa.model.settings import ModelSettings

KNOT_COUNT = 33
KNOT_STATE_WIDTH = 32
# The numbers of knots on each side of a knot whose targets are compared.
WINDOW_SIZES = (1, 2, 4, 8, 32)
KNOT_STATISTIC_COUNT = 2 * len(WINDOW_SIZES) + 4
CELL_FEATURE_COUNT = 4
MAX_INTERVAL_LOGIT = 4
BASIS_CORRECTION_GAIN = 0.2


class CellEncoder(nn.Module):
    """The encoder of a network with `learned_features`.

    Attributes:
        notes: A convolution from the statistics of each knot to its state.
        others: Updates that state from pooled states of the column and of the table.
        along: A convolution of the states along the knots.
        knot: Maps a knot's state to its embedding.
        length: Maps a knot's state to the logit of the warped distance to the next knot.
        cell: Projects a feature cell's fixed basis functions and value.
        target: Projects a target cell's value or label.
        row: Projects the mean embedding of a row's features.
        mix: Updates a feature cell's embedding from that of its row.
        channels: Maps a feature cell's embedding to a correction of its basis functions.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        self.notes = nn.Conv1d(KNOT_STATISTIC_COUNT, KNOT_STATE_WIDTH, 3, padding=1)
        self.others = nn.Linear(3 * KNOT_STATE_WIDTH, KNOT_STATE_WIDTH)
        self.along = nn.Conv1d(KNOT_STATE_WIDTH, KNOT_STATE_WIDTH, 5, padding=2)
        self.knot = nn.Linear(KNOT_STATE_WIDTH, width)
        self.length = nn.Linear(KNOT_STATE_WIDTH, 1)
        self.cell = nn.Linear(CHANNEL_COUNT + CELL_FEATURE_COUNT, width)
        self.target = nn.Linear(settings.max_classes + CELL_FEATURE_COUNT, width)
        self.row = nn.Linear(width, width, bias=False)
        self.mix = nn.Linear(width, width)
        self.channels = nn.Linear(width, CHANNEL_COUNT, bias=False)
        for parameter in (*self.length.parameters(), self.channels.weight):
            nn.init.zeros_(parameter)

    def forward(
        self,
        cells: KernelCells,
        query_indices: Tensor | None = None,
        *,
        visible_only: bool = False,
        context: Context | None = None,
    ) -> Tensor:
        """Return the embeddings [B, R, C, D], or [M, D] for the cells at `query_indices`.

        No cell reads a hidden one, whatever `visible_only` is.
        """
        feature_embeddings, _ = self._encode_features(cells, context)
        is_labeled = ~(cells.hidden | cells.missing)[..., -1:]
        one_hot_labels = functional.one_hot(cells.labels, self.target.in_features - CELL_FEATURE_COUNT)
        one_hot_labels = one_hot_labels * is_labeled * (cells.classes > 0)[:, None, None]
        target_features = torch.cat([_compute_cell_features(cells)[:, :, -1], one_hot_labels], dim=-1)
        target_embeddings = self.target(target_features) + feature_embeddings.mean(dim=2)
        embeddings = torch.cat([feature_embeddings, target_embeddings[:, :, None]], dim=2)
        return select_cells(apply_layer_norm(embeddings), query_indices)

    def compute_basis(self, cells: KernelCells, context: Context | None = None) -> Tensor:
        """Return the learned basis functions [B, R, F, P], which replace `cells.basis`."""
        embeddings, warped_ranks = self._encode_features(cells, context)
        cosines = [torch.cos(torch.pi * frequency * warped_ranks) for frequency in RANK_FREQUENCIES]
        basis = torch.cat([cells.basis[..., :FIRST_RANK_CHANNEL], torch.stack(cosines, dim=-1)], dim=-1)
        return basis + BASIS_CORRECTION_GAIN * self.channels(embeddings)

    def _encode_features(self, cells: KernelCells, context: Context | None) -> tuple[Tensor, Tensor]:
        """Return each feature cell's embedding [B, R, F, D], and its warped rank [B, R, F] from 0 to 1."""
        cache = {} if context is None else context.stored
        if self not in cache:
            cache[self] = self._encode_knots(cells)
        knot_embeddings, knot_ranks = cache[self]
        lower_knots, fractions = _locate_knots(cells.basis)
        table_count, _, feature_count = lower_knots.shape
        column_indices = torch.arange(table_count * feature_count, device=lower_knots.device)
        lower_indices = lower_knots + KNOT_COUNT * column_indices.view(table_count, 1, feature_count)
        knot_values = torch.cat([knot_embeddings, knot_ranks[..., None]], dim=-1).flatten(0, 2)
        lower_values = functional.embedding(lower_indices, knot_values)
        upper_values = functional.embedding(lower_indices + 1, knot_values)
        interpolated = lower_values.lerp(upper_values, fractions[..., None])
        cell_features = torch.cat([cells.basis, _compute_cell_features(cells)[:, :, :-1]], dim=-1)
        x = interpolated[..., :-1] + self.cell(cell_features)
        x = x + self.mix(functional.gelu(x + self.row(x.mean(dim=2, keepdim=True))))
        return x, interpolated[..., -1]

    def _encode_knots(self, cells: KernelCells) -> tuple[Tensor, Tensor]:
        """Return each knot's embedding [B, F, T, D], and its warped rank [B, F, T] from 0 to 1."""
        statistics = _compute_knot_statistics(LabeledRows.from_cells(cells, cells.basis.dtype))
        leading_shape = statistics.shape[:2]
        state = functional.gelu(self.notes(statistics.flatten(0, 1).mT)).mT.unflatten(0, leading_shape)
        column_max = state.amax(dim=2, keepdim=True)
        column_mean = state.mean(dim=2, keepdim=True)
        table_max = column_max.amax(dim=1, keepdim=True).expand_as(column_max)
        state = state + self.others(torch.cat([column_mean, column_max, table_max], dim=-1))
        convolved = self.along(functional.gelu(state).flatten(0, 1).mT).mT.unflatten(0, leading_shape)
        state = apply_layer_norm(state + convolved)
        interval_logits = MAX_INTERVAL_LOGIT * torch.tanh(self.length(state)[..., :-1, 0] / MAX_INTERVAL_LOGIT)
        intervals = interval_logits.softmax(dim=-1)
        return self.knot(state), functional.pad(intervals.cumsum(dim=-1), (1, 0))


def _compute_cell_features(cells: KernelCells) -> Tensor:
    """Return the features [B, R, C, CELL_FEATURE_COUNT] of each cell's value and state.

    The basis is computed once, for the masked table, so these are the only inputs that `cells.unmasked()` changes.
    """
    values = cells.values.masked_fill(cells.hidden, 0)
    features = [values, torch.sin(2 * values), cells.hidden.to(values.dtype), cells.missing.to(values.dtype)]
    return torch.stack(features, dim=-1)


def _locate_knots(basis: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of the knot below each cell's rank, and the cell's fraction of the distance to the next knot."""
    positions = basis[..., FIRST_RANK_CHANNEL].clamp(-1, 1).acos() * ((KNOT_COUNT - 1) / torch.pi)
    lower_knots = positions.floor().clamp(max=KNOT_COUNT - 2)
    return lower_knots.long(), positions - lower_knots


@torch.no_grad()
def _compute_knot_statistics(labeled: LabeledRows) -> Tensor:
    """Return statistics [B, F, T, KNOT_STATISTIC_COUNT] of the labeled rows, which ignore the order of classes."""
    basis = labeled.basis + labeled.basis_mean
    lower_knots, fractions = _locate_knots(basis)
    total_sum = labeled.targets.square().sum((1, 2), keepdim=True)
    targets = labeled.targets * (labeled.count / (total_sum + 1e-9)).sqrt()
    knots = torch.arange(KNOT_COUNT, device=lower_knots.device)
    nearest_knots = lower_knots + (fractions > 0.5)
    is_nearest = (nearest_knots[..., None] == knots) * labeled.is_valid[..., None]  # [B, N, F, T]
    # The moments of a row are 1, its target's squared norm, and its target.
    moments = torch.cat([labeled.is_valid, targets.square().sum(dim=-1, keepdim=True), targets], dim=-1)
    moment_sums = (is_nearest.flatten(2).mT @ moments).unflatten(1, (-1, KNOT_COUNT))
    cumulative_sums = functional.pad(moment_sums.cumsum(dim=2), (0, 0, 1, 0))

    statistics = []
    for window_size in WINDOW_SIZES:
        left_sums = cumulative_sums[:, :, 1:] - cumulative_sums[:, :, (knots + 1 - window_size).clamp(min=0)]
        right_sums = cumulative_sums[:, :, (knots + 1 + window_size).clamp(max=KNOT_COUNT)] - cumulative_sums[:, :, 1:]
        statistics += _compare_windows(left_sums, right_sums)

    knot_row_counts = moment_sums[..., :1]
    mean_values = (is_nearest * basis[..., :1]).sum(dim=1)[..., None] / knot_row_counts.clamp(min=1)
    labeled_count = labeled.count[..., None].expand_as(mean_values)
    centered_ranks = (knots / (KNOT_COUNT - 1) - 0.5)[:, None].to(mean_values.dtype).expand_as(mean_values)
    statistics += [
        (knot_row_counts * KNOT_COUNT / labeled_count).log1p(),
        mean_values / 2,
        (labeled_count / 200).log(),
        centered_ranks,
    ]
    return torch.cat(statistics, dim=-1)


def _compare_windows(left_sums: Tensor, right_sums: Tensor) -> list[Tensor]:
    """Return two-sample statistics of the change in the target's mean and in its squared norm, from sums of moments."""
    left_count = left_sums[..., :1]
    right_count = right_sums[..., :1]
    squared_change = (left_sums / left_count.clamp(min=1) - right_sums / right_count.clamp(min=1)).square()
    effective_count = left_count * right_count / (left_count + right_count).clamp(min=1)
    mean_statistic = effective_count * squared_change[..., 2:].sum(dim=-1, keepdim=True)
    norm_statistic = effective_count * squared_change[..., 1:2] / 2
    return [mean_statistic.log1p(), norm_statistic.log1p()]
