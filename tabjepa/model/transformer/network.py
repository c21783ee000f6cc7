"""The `transformer` network: an encoder over cells, and a value head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabjepa.model.bins import Bins, locate_queries
from tabjepa.model.context import Context
from tabjepa.model.inputs import Cells
from tabjepa.model.interface import TableNetwork
from tabjepa.model.layers import Linear, to_full_precision
from tabjepa.model.settings import ModelSettings
from tabjepa.model.transformer.blocks import Stack
from tabjepa.model.transformer.embedding import CellEmbedding

GROUP_POSITION_STD = 0.3
LABEL_READOUT_GAIN = 8


class Encoder(nn.Module):
    """A cell embedding followed by a stack of blocks.

    Attributes:
        group: The number of features that share one token.
        place: With groups, an embedding of each position within a group and of the target, [group + 1, D].
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.embedding = CellEmbedding(settings)
        self.stack = Stack(settings, settings.layers)
        self.dtype = torch.float32
        self.group = settings.group
        if settings.group > 1:
            self.place = nn.Parameter(GROUP_POSITION_STD * torch.randn(settings.group + 1, settings.width))

    def forward(
        self,
        cells: Cells,
        query_indices: Tensor | None = None,
        *,
        visible_only: bool = False,
        context: Context | None = None,
        hints: Tensor | None = None,
    ) -> Tensor:
        """Encode `cells`, as `TableNetwork.latents` describes. `hints` [B, R, D] are added to the target cells."""
        x = self.embedding(cells, self.dtype)
        if hints is not None:
            x[:, :, -1] += hints.to(x.dtype)
        if self.group == 1 or query_indices is None:
            is_key = ~cells.hidden if visible_only else None
            return self.stack(x, is_key, context, query_indices)
        # A cell's embedding is that of its group plus that of its position in the group.
        column_count = cells.values.shape[2]
        group_count = x.shape[2]
        column_indices = query_indices % column_count
        is_target = column_indices == column_count - 1
        group_indices = torch.where(is_target, group_count - 1, column_indices // self.group)
        token_indices = query_indices // column_count * group_count + group_indices
        positions = torch.where(is_target, self.group, column_indices % self.group)
        position_embeddings = functional.embedding(positions, self.place)
        return self.stack(x, None, context, token_indices) + position_embeddings.to(x.dtype)


class ValueHead(nn.Module, Bins):
    """An MLP from a cell's embedding to logits over bins, or over classes for an embedded class label."""

    def __init__(self, settings: ModelSettings, embedding: CellEmbedding) -> None:
        super().__init__()
        self.settings = settings
        self.expand = Linear(settings.width, 2 * settings.width, bias=True)
        self.out = Linear(2 * settings.width, settings.bins, bias=True)
        if settings.class_labels == "embedding":
            # It starts as the label embedding's transpose, so a label copied from similar rows is decoded from step 1.
            self.label = Linear(settings.width, settings.max_classes)
            with torch.no_grad():
                self.label.weight.copy_(LABEL_READOUT_GAIN / settings.width * embedding.label.weight.T)

    def forward(self, latents: Tensor, cells: Cells, query_indices: Tensor) -> Tensor:
        """Map the `latents` [M, D] of the cells at `query_indices` to logits [M, bins], in at least fp32."""
        logits = self.out(to_full_precision(functional.gelu(self.expand(latents))))
        if self.settings.class_labels == "value":
            return logits
        label_logits = self.label(to_full_precision(latents))
        label_logits = functional.pad(label_logits, (0, self.settings.bins - self.settings.max_classes))
        _, is_label = locate_queries(cells, query_indices)
        logits = torch.where(is_label[:, None], logits + label_logits, logits)
        return self.without_absent_classes(logits, cells, query_indices)


class Transformer(TableNetwork):
    """The default network. Its encoder caches the context rows, and computes its last block for queried cells only."""

    encoder: Encoder
    head: ValueHead

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.encoder = Encoder(settings)
        self.head = ValueHead(settings, self.encoder.embedding)

    def latents(
        self, cells: Cells, read: Tensor | None = None, *, encoder: nn.Module | None = None, **options: Any
    ) -> Tensor:
        """Encode `cells`. The encoder itself implements the options `context` and `visible_only`."""
        return (encoder or self.encoder)(cells, read, **options)

    def decode(self, latents: Tensor, cells: Cells, read: Tensor) -> Tensor:
        """Map `latents` [M, D] to logits [M, bins]."""
        return self.head(latents, cells, read)

    def compute_in(self, dtype: torch.dtype, *, recompute: bool = False, compiled: bool = False) -> None:
        """Configure the forward pass, and make the encoder embed cells in `dtype`."""
        super().compute_in(dtype, recompute=recompute, compiled=compiled)
        self.encoder.dtype = dtype
