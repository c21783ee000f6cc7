"""The transformer's input embeddings. No information about a hidden cell's value passes through them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabjepa.model.inputs import Cells
from tabjepa.model.layers import Linear
from tabjepa.model.settings import ModelSettings

# A cell's features are its value, whether it is hidden and whether it is missing, then its value's Fourier features.
PLAIN_FEATURE_COUNT = 3
FOURIER_FREQUENCIES = (1.0, 2.0, 4.0)
CELL_FEATURE_COUNT = PLAIN_FEATURE_COUNT + 2 * len(FOURIER_FREQUENCIES)
# The Fourier features' weights start small, so that a cell's embedding is at first nearly linear in its value.
FOURIER_INIT_GAIN = 0.1


class ColumnEmbedding(nn.Module):
    """Embeds each column's random code, and for the target column whether it holds classes or numbers."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.code = _build_projection(settings.code_width, settings.width, std=0.15 * settings.code_width**-0.5)
        self.target = _build_projection(2, settings.width, std=0.3)

    def forward(self, cells: Cells) -> Tensor:
        """Return the column embeddings [B, 1, C, D]."""
        feature_count = cells.codes.shape[1] - 1
        task = functional.one_hot((cells.classes > 0).long(), 2).float()
        task_embeddings = functional.pad(self.target(task)[:, None], (0, 0, feature_count, 0))
        return (self.code(cells.codes) + task_embeddings)[:, None]


class CellEmbedding(nn.Module):
    """Embeds each cell's value or class label, its column, and optionally a summary of its row."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        width = settings.width
        self.cell = _build_projection(CELL_FEATURE_COUNT, width, std=0.6)
        with torch.no_grad():
            self.cell.weight[:, PLAIN_FEATURE_COUNT:] *= FOURIER_INIT_GAIN
        self.column = ColumnEmbedding(settings)
        if settings.group > 1:
            self.group = _build_projection(settings.group * CELL_FEATURE_COUNT, width, std=0.6 * settings.group**-0.5)
            with torch.no_grad():
                self.group.weight.unflatten(1, (settings.group, -1))[..., PLAIN_FEATURE_COUNT:] *= FOURIER_INIT_GAIN
        if settings.class_labels == "embedding":
            self.label = _build_projection(settings.max_classes, width, std=0.7)
        if settings.row_summary:
            self.row = _build_projection(settings.code_width, width, std=0.9 * settings.code_width**-0.5)
            self.row_target = _build_projection(1 + settings.max_classes, width, std=0.15)

    def forward(self, cells: Cells, dtype: torch.dtype) -> Tensor:
        """Return the embeddings [B, R, C, D] in `dtype`. Each `settings.group` adjacent features share one column."""
        embeds_labels = self.settings.class_labels == "embedding"
        is_visible = ~(cells.hidden | cells.missing)
        has_label = is_visible[..., -1] & (cells.classes > 0)[:, None] & embeds_labels
        one_hot_labels = functional.one_hot(cells.labels, self.settings.max_classes) * has_label[..., None].float()
        has_numeric_target = is_visible[..., -1] & ~has_label
        has_value = torch.cat([is_visible[..., :-1], has_numeric_target[..., None]], dim=-1)
        values = cells.with_guesses(torch.where(has_value, cells.values, 0.0))

        fourier_features = [
            sinusoid(values * frequency) * has_value
            for frequency in FOURIER_FREQUENCIES
            for sinusoid in (torch.sin, torch.cos)
        ]
        cell_features = torch.stack([values, cells.hidden.float(), cells.missing.float(), *fourier_features], dim=-1)
        x = self._project_cells(cell_features.to(dtype), self.column(cells).to(dtype))
        if embeds_labels:
            x[:, :, -1] += self.label(one_hot_labels).to(dtype)
        if self.settings.row_summary:
            # With the row's content in each of its cells, the first column attention can find similar rows.
            visible_counts = is_visible[..., :-1].sum(dim=-1, keepdim=True).clamp(min=1)
            row_features = values[..., :-1] @ cells.codes[:, :-1] * visible_counts.rsqrt()
            row_targets = torch.cat([values[..., -1:], one_hot_labels], dim=-1)
            row_summaries = self.row(row_features) + self.row_target(row_targets)
            x = x + row_summaries.to(dtype)[:, :, None]
        return x

    def _project_cells(self, cell_features: Tensor, column_embeddings: Tensor) -> Tensor:
        group_size = self.settings.group
        if group_size == 1:
            return self.cell(cell_features) + column_embeddings
        feature_count = cell_features.shape[2] - 1
        padded = functional.pad(cell_features[:, :, :-1], (0, 0, 0, -feature_count % group_size))
        group_features = padded.unflatten(2, (-1, group_size)).flatten(3)
        group_embeddings = self.group(group_features) + column_embeddings[:, :, :-1:group_size]
        target_embeddings = self.cell(cell_features[:, :, -1:]) + column_embeddings[:, :, -1:]
        return torch.cat([group_embeddings, target_embeddings], dim=2)


def _build_projection(input_width: int, output_width: int, std: float) -> Linear:
    """Build a linear layer with orthogonal weights whose entries have the standard deviation `std`."""
    layer = Linear(input_width, output_width)
    nn.init.orthogonal_(layer.weight, gain=std * max(input_width, output_width) ** 0.5)
    return layer
