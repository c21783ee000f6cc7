"""A custom block: row and column attention in parallel, then a gated MLP, with dropout."""

from torch import nn
from torch.nn import functional

from tabjepa.model.transformer.blocks import Attention


class ParallelBlock(nn.Module):
    """A transformer block. `settings` is the study's `model` section, and `dropout` comes from the block's `args`."""

    def __init__(self, settings, dropout=0.1):
        super().__init__()
        hidden_width = settings.mlp_ratio * settings.width
        self.row = Attention(settings, "row")
        self.column = Attention(settings, "column")
        self.expand = nn.Linear(settings.width, 2 * hidden_width)
        self.contract = nn.Linear(hidden_width, settings.width)
        self.norm = nn.LayerNorm(settings.width, elementwise_affine=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, is_key, context):
        """Map `x` [tables, rows, columns, width] to the same shape.

        Any layer that mixes rows needs `context`, which caches the training rows for later test rows.
        """
        normalized = self.norm(x)
        x = x + self.dropout(self.row(normalized, is_key) + self.column(normalized, is_key, context))
        gate, value = self.expand(self.norm(x)).chunk(2, dim=-1)
        return x + self.dropout(self.contract(functional.silu(gate) * value))
