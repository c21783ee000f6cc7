"""A custom network in the style of nanoTabPFN, built from torch's standard layers and not optimized for speed.

Shapes: B tables of R rows and C columns, with the target last. M cells are hidden, and D is the width.
"""

import torch
from torch import nn

from tabjepa import TableNetwork


class Nano(TableNetwork):
    """A network only has to set `encoder` and `head`."""

    def __init__(self, settings):
        super().__init__(settings)
        self.encoder = Encoder(settings)
        # Maps the embeddings of the hidden cells [M, D] to logits over bins or classes [M, bins].
        self.head = build_mlp(settings.width, settings.mlp_ratio * settings.width, settings.bins)


class Encoder(nn.Module):
    """Embeds each cell, and applies the layers."""

    def __init__(self, settings):
        super().__init__()
        self.value_embedding = nn.Linear(2, settings.width)
        self.label_embedding = nn.Embedding(settings.max_classes, settings.width)
        self.column_embedding = nn.Linear(settings.code_width, settings.width)
        self.layers = nn.ModuleList(Layer(settings) for _ in range(settings.layers))

    def forward(self, cells):
        """Return the embedding of each cell, [B, R, C, D]."""
        # A cell is its standardized value, which is 0 if it is hidden or missing, and a flag for that case.
        is_absent = cells.hidden | cells.missing  # [B, R, C]
        x = self.value_embedding(torch.stack([cells.values, is_absent.float()], dim=-1))  # [B, R, C, D]

        # A visible class label is a learned vector instead.
        is_label = ~is_absent[:, :, -1] & (cells.classes[:, None] > 0)  # [B, R]
        target = torch.where(is_label[..., None], self.label_embedding(cells.labels), x[:, :, -1])  # [B, R, D]
        x = torch.cat([x[:, :, :-1], target[:, :, None]], dim=2)

        # Columns have no order, so each is identified by a random code.
        x = x + self.column_embedding(cells.codes)[:, None]  # [B, C, code_width] -> [B, 1, C, D]

        for layer in self.layers:
            x = layer(x, cells.context_rows)
        return x  # [B, R, C, D]


class Layer(nn.Module):
    """Attention within rows, attention within columns, then an MLP, each followed by a normalization."""

    def __init__(self, settings):
        super().__init__()
        self.within_row = nn.MultiheadAttention(settings.width, settings.heads, batch_first=True)
        self.within_column = nn.MultiheadAttention(settings.width, settings.heads, batch_first=True)
        self.mlp = build_mlp(settings.width, settings.mlp_ratio * settings.width, settings.width)
        self.norms = nn.ModuleList(nn.LayerNorm(settings.width) for _ in range(3))

    def forward(self, x, context_rows):
        """Map `x` [B, R, C, D] to the same shape."""
        table_count, row_count, column_count, _ = x.shape

        # Each cell attends to the other cells of its row.
        rows = x.flatten(0, 1)  # [B·R, C, D]
        rows = self.norms[0](rows + self.within_row(rows, rows, rows, need_weights=False)[0])

        # Each cell attends to its column in the context rows, so that test rows never affect each other.
        columns = rows.unflatten(0, (table_count, row_count)).transpose(1, 2).flatten(0, 1)  # [B·C, R, D]
        keys = columns[:, :context_rows]  # None is all rows
        columns = self.norms[1](columns + self.within_column(columns, keys, keys, need_weights=False)[0])

        x = columns.unflatten(0, (table_count, column_count)).transpose(1, 2)
        return self.norms[2](x + self.mlp(x))


def build_mlp(input_width, hidden_width, output_width):
    """Build an MLP with one hidden layer."""
    return nn.Sequential(nn.Linear(input_width, hidden_width), nn.GELU(), nn.Linear(hidden_width, output_width))
