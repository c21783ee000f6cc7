"""The replica's block: attention within a row, attention from every row to the context rows, then an MLP.

Shapes: B tables, R rows, C columns, D = `model.width`, H heads of width d, M selected cells, and N = R·B·C tokens.
Each `forward_tokens` computes its class's `forward` on the tuned GPU path, in the layout of `model.ops.layout`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabjepa.model.attention import compute_chunked_attention, pack_by_column
from tabjepa.model.block_stack import BlockStack
from tabjepa.model.context import Context
from tabjepa.model.layers import LayerNorm, Linear, apply_layer_norm, select_cells
from tabjepa.model.ops.attention import compute_attention
from tabjepa.model.ops.layout import KeyMasks
from tabjepa.model.rotary import apply_rotary_positions
from tabjepa.model.settings import ModelSettings

QUERY = slice(0, 1)
KEY_AND_VALUE = slice(1, 3)
QUERY_KEY_AND_VALUE = slice(0, 3)


class BlockOptions(NamedTuple):
    """The variants of a block.

    Attributes:
        rotary: Whether attention within a row uses rotary positions.
        pre_norm: Whether layer normalization precedes each sublayer, instead of following its residual connection.
    """

    rotary: bool
    pre_norm: bool


class _Attention(nn.Module):
    """The projections of multi-head attention."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.head_count = settings.heads
        self.query_scale = (settings.width // settings.heads) ** -0.5
        self.qkv = Linear(settings.width, 3 * settings.width, bias=True)
        self.out = Linear(settings.width, settings.width, bias=True)

    def project_heads(self, x: Tensor, selection: slice) -> tuple[Tensor, ...]:
        """Map `x` [..., D] to a `selection` of its scaled queries, keys and values, each [..., H, d]."""
        width = x.shape[-1]
        # Scaling the weights is cheaper than scaling the queries. A tensor made from a list would stall a GPU.
        scales = self.qkv.bias.new_ones(3, 1)
        scales[0].fill_(self.query_scale)
        weight = (self.qkv.weight.view(3, -1) * scales)[selection].view(-1, width)
        bias = (self.qkv.bias.view(3, -1) * scales)[selection].flatten()
        projected = functional.linear(x, weight.to(x.dtype), bias.to(x.dtype))
        return projected.unflatten(-1, (-1, self.head_count, width // self.head_count)).unbind(-3)


class RowAttention(_Attention):
    """Attention among the cells of each row."""

    def __init__(self, settings: ModelSettings, rotary: bool) -> None:
        super().__init__(settings)
        self.rotary = rotary

    def forward(self, x: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Map `x` [B, R, C, D] to the same shape. `attention_mask` [B·R, C, C] is true for each cell's keys."""
        projections = self.project_heads(x.flatten(0, 1), QUERY_KEY_AND_VALUE)
        query, key, value = (projection.transpose(1, 2) for projection in projections)
        if self.rotary:
            query = apply_rotary_positions(query)
            key = apply_rotary_positions(key)
        attended = compute_chunked_attention(query, key, value, attention_mask, use_matmul=True)
        return self.out(attended.transpose(1, 2).reshape(x.shape))

    def forward_tokens(self, tokens: Tensor, masks: KeyMasks) -> Tensor:
        """Map `tokens` [N, D] to the same shape."""
        qkv = self.qkv(tokens)
        return self.out(compute_attention(qkv, masks.row, self.head_count, "row", self.rotary, attends_to_self=True))


class ColumnAttention(_Attention):
    """Attention from each cell to the cells of its column in the context rows."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        nn.init.xavier_uniform_(self.qkv.weight)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.out.bias)

    def forward(
        self, x: Tensor, context_row_count: int | None, context: Context | None, query_indices: Tensor | None
    ) -> Tensor:
        """Map `x` [B, R, C, D] to the same shape, or to [M, D] for the flat `query_indices`.

        The keys are the first `context_row_count` rows, or those that `context` has cached from an earlier call.
        """
        if context is not None and self in context.stored:
            key, value = context.stored[self]
        else:
            key, value = map(_to_column_sequences, self.project_heads(x[:, :context_row_count], KEY_AND_VALUE))
            if context is not None:
                context.keep(self, key, value)
        # Packing reads a count on the host, which would stall a GPU and split a compiled block.
        if query_indices is not None and x.is_cpu and not torch.compiler.is_compiling():
            packed = pack_by_column(query_indices, x.shape[:3])
            if packed is not None:
                x = select_cells(x, packed.cell_indices)
                query_indices = packed.query_indices
        query = _to_column_sequences(*self.project_heads(x, QUERY))
        attended = compute_chunked_attention(query, key, value, use_matmul=True)
        cells = attended.unflatten(0, (len(x), -1)).permute(0, 3, 1, 2, 4).flatten(3)
        return self.out(select_cells(cells, query_indices))

    def forward_tokens(self, tokens: Tensor, masks: KeyMasks, token_indices: Tensor | None) -> Tensor:
        """Map `tokens` [N, D] to the same shape, or to [M, D] for `token_indices`."""
        attended = compute_attention(self.qkv(tokens), masks.column, self.head_count, "column")
        return self.out(select_cells(attended, token_indices))


def _to_column_sequences(cells: Tensor) -> Tensor:
    """Convert [B, R, C, H, d] to [B·C, H, R, d]."""
    return cells.permute(0, 2, 3, 1, 4).flatten(0, 1)


class Block(nn.Module):
    """Row attention, column attention and an MLP, each with a residual connection and layer normalization."""

    def __init__(self, settings: ModelSettings, options: BlockOptions) -> None:
        super().__init__()
        width = settings.width
        hidden_width = settings.mlp_ratio * width
        self.pre_norm = options.pre_norm
        self.row = RowAttention(settings, options.rotary)
        self.column = ColumnAttention(settings)
        self.mlp = nn.Sequential(
            Linear(width, hidden_width, bias=True), nn.GELU(), Linear(hidden_width, width, bias=True)
        )
        self.norms = nn.ModuleList(LayerNorm(width) for _ in range(3))

    def forward(
        self,
        x: Tensor,
        row_attention_mask: Tensor | None,
        context_row_count: int | None,
        context: Context | None,
        query_indices: Tensor | None,
        skipped_column_count: int,
    ) -> Tensor:
        """Apply the block to `x` [B, R, C, D]. `Stack.forward` describes the other arguments and the result."""
        return self._apply_sublayers(
            x,
            lambda x: self.row(x, row_attention_mask),
            lambda x: self.column(x, context_row_count, context, query_indices),
            query_indices,
            skipped_column_count,
        )

    def forward_tokens(self, tokens: Tensor, masks: KeyMasks, token_indices: Tensor | None) -> Tensor:
        """Map `tokens` [N, D] to the same shape, or to [M, D] for `token_indices`."""
        return self._apply_sublayers(
            tokens,
            lambda tokens: self.row.forward_tokens(tokens, masks),
            lambda tokens: self.column.forward_tokens(tokens, masks, token_indices),
            token_indices,
        )

    def _apply_sublayers(
        self,
        x: Tensor,
        attend_within_rows: Callable[[Tensor], Tensor],
        attend_within_columns: Callable[[Tensor], Tensor],
        query_indices: Tensor | None,
        skipped_column_count: int = 0,
    ) -> Tensor:
        if self.pre_norm:
            x = (x + attend_within_rows(self.norms[0](x)))[..., skipped_column_count:, :]
            x = select_cells(x, query_indices) + attend_within_columns(self.norms[1](x))
            return x + self.mlp(self.norms[2](x))
        x = self.norms[0]((x + attend_within_rows(x))[..., skipped_column_count:, :])
        x = self.norms[1](select_cells(x, query_indices) + attend_within_columns(x))
        return self.norms[2](x + self.mlp(x))


class Stack(BlockStack):
    """A sequence of blocks, with a final normalization if they are pre-norm."""

    def __init__(self, settings: ModelSettings, layer_count: int, options: BlockOptions) -> None:
        super().__init__(Block(settings, options) for _ in range(layer_count))
        self.pre_norm = options.pre_norm

    def forward(
        self,
        x: Tensor,
        is_row_key: Tensor | None,
        context_row_count: int | None,
        context: Context | None,
        query_indices: Tensor | None,
        skipped_column_count: int = 0,
    ) -> Tensor:
        """Apply all blocks.

        Args:
            x: The cells [B, R, C, D].
            is_row_key: Within its row, a cell attends to itself and to these cells, [B, R, C]. None is all cells.
            context_row_count: The number of leading rows that are keys within a column. None is all rows.
            context: The cache of the context rows' keys and values, in inference.
            query_indices: If not None, M flat indices into the output cells.
            skipped_column_count: The number of leading columns that are not part of the output.

        Returns:
            The cells [B, R, C - skipped_column_count, D], or [M, D].
        """
        if self.takes_tuned_path(x, context):
            x = self.run_tuned_path(
                Block.forward_tokens, x, is_row_key, None, context_row_count, query_indices, skipped_column_count
            )
        else:
            mask = None
            if is_row_key is not None:
                mask = is_row_key.flatten(0, 1)[:, None] | torch.eye(x.shape[2], dtype=torch.bool, device=x.device)
            for depth, block in enumerate(self.blocks, start=1):
                selection = (query_indices, skipped_column_count) if depth == len(self.blocks) else (None, 0)
                x = self.run_plain_block(Block.forward, block, x, mask, context_row_count, context, *selection)
        return apply_layer_norm(x) if self.pre_norm else x
