"""The transformer block: attention within a row, attention within a column, then an MLP."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabjepa.components.loading import bind_component, get_signature
from tabjepa.model.attention import compute_chunked_attention, pack_by_column
from tabjepa.model.block_stack import BlockStack
from tabjepa.model.context import Context
from tabjepa.model.layers import Linear, apply_layer_norm, enable_autocast, select_cells
from tabjepa.model.ops.attention import compute_attention
from tabjepa.model.ops.layout import KeyMasks
from tabjepa.model.settings import ModelSettings

SIMILARITY_INIT_GAIN = 0.5


class Attention(nn.Module):
    """Multi-head self-attention among the cells of each row, or among those of each column.

    Args:
        settings: The network's settings, of which it reads `width`, `heads` and `similarity_init`.
        within: "row" or "column".
    """

    def __init__(self, settings: ModelSettings, within: Literal["row", "column"]) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.within = within
        self.qkv = Linear(width, 3 * width)
        self.out = Linear(width, width)
        # Scaling the query weights is cheaper than scaling the queries.
        scale = torch.ones(3 * width, 1)
        scale[:width] = (width // settings.heads) ** -0.5
        self.scale: Tensor
        self.register_buffer("scale", scale, persistent=False)
        if settings.similarity_init:
            self._initialize_as_similarity()

    @torch.no_grad()
    def _initialize_as_similarity(self) -> None:
        """Initialize the weights so that a cell copies from the cells it attends to: in a column, from similar ones."""
        query_weight, key_weight, value_weight = self.qkv.weight.chunk(3)
        if self.within == "column":
            key_weight.copy_(nn.init.orthogonal_(query_weight))
        self.out.weight.copy_(SIMILARITY_INIT_GAIN * nn.init.orthogonal_(value_weight).T)

    def forward(
        self, x: Tensor, is_key: Tensor | None, context: Context | None = None, read: Tensor | None = None
    ) -> Tensor:
        """Compute the attention output, without normalization or a residual connection.

        Args:
            x: The cell embeddings [B, R, C, D].
            is_key: Booleans [B, R, C] for the cells that may be attended to. None is all cells.
            context: The cache of the training rows' keys and values. Pass it to attention within a column only.
            read: The flat indices [M] into [B, R, C] of the cells whose outputs to return. None is all cells.

        Returns:
            The outputs [M, D], or [B, R, C, D] if `read` is None.
        """
        weight = (self.qkv.weight * self.scale).to(x.dtype)
        # Packing reads a count on the host, which would stall a GPU and split a compiled block.
        packed = None
        if read is not None and self.within == "column" and x.is_cpu and not torch.compiler.is_compiling():
            packed = pack_by_column(read, x.shape[:3])
        if packed is None:
            query, key, value = self._project_sequences(x, weight)
        else:
            query_weight, key_value_weight = weight.tensor_split([x.shape[-1]])
            (query,) = self._project_sequences(select_cells(x, packed.cell_indices), query_weight)
            key, value = self._project_sequences(x, key_value_weight)
            read = packed.query_indices
        if is_key is not None:
            is_key = self._transpose_if_column(is_key).flatten(0, 1)
        if context is not None:
            key, value, is_key = context.keep(self, key, value, is_key)
        output = compute_chunked_attention(query, key, value, is_key)
        output = output.unflatten(0, (len(x), -1)).transpose(2, 3)  # [B, sequences, L, heads, d]
        return self.out(select_cells(self._transpose_if_column(output).flatten(3), read))

    def forward_tokens(self, tokens: Tensor, masks: KeyMasks, token_indices: Tensor | None = None) -> Tensor:
        """Compute `forward` on the tuned path: map `tokens` [N, D] to [N, D], or to [M, D] for `token_indices`."""
        is_key = masks.row if self.within == "row" else masks.column
        output = compute_attention(self.qkv(tokens), is_key, self.heads, self.within)
        return self.out(select_cells(output, token_indices))

    def _project_sequences(self, x: Tensor, weight: Tensor) -> list[Tensor]:
        """Return each projection in `weight` as [B·sequences, heads, L, d]. A sequence is a row or a column."""
        projections = functional.linear(x, weight).unflatten(-1, (-1, self.heads, x.shape[-1] // self.heads))
        projections = self._transpose_if_column(projections)
        return [projection.transpose(2, 3).contiguous().flatten(0, 1) for projection in projections.unbind(3)]

    def _transpose_if_column(self, cells: Tensor) -> Tensor:
        """Convert [B, R, C, ...] to [B, sequences, L, ...], or back."""
        return cells.transpose(1, 2) if self.within == "column" else cells


class Block(nn.Module):
    """The built-in block, `standard`. Each of its three sublayers is pre-normalized and has a residual connection."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.row = Attention(settings, "row")
        self.column = Attention(settings, "column")
        self.expand = Linear(settings.width, settings.mlp_ratio * settings.width)
        self.contract = Linear(settings.mlp_ratio * settings.width, settings.width)

    def forward(self, x: Tensor, is_key: Tensor | None, context: Context | None, read: Tensor | None = None) -> Tensor:
        """Map `x` [B, R, C, D] to the same shape, or to [M, D] for the cells at `read`. See `Attention.forward`."""
        return self._apply_sublayers(
            x, lambda x: self.row(x, is_key), lambda x: self.column(x, is_key, context, read), read
        )

    def forward_tokens(self, tokens: Tensor, masks: KeyMasks, token_indices: Tensor | None) -> Tensor:
        """Compute `forward` on the tuned path: map `tokens` [N, D] to [N, D], or to [M, D] for `token_indices`."""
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
    ) -> Tensor:
        x = x + attend_within_rows(apply_layer_norm(x))
        x = select_cells(x, query_indices) + attend_within_columns(apply_layer_norm(x))
        return x + self.contract(functional.gelu(self.expand(apply_layer_norm(x))))


def _run_custom_block(
    block: nn.Module, x: Tensor, is_key: Tensor | None, context: Context | None, query_indices: Tensor | None
) -> Tensor:
    """Call a custom block, which always gets a context, may use torch's standard layers, and need not take `read`."""
    context = context or Context()
    with enable_autocast(x.device, x.dtype):
        if "read" in get_signature(block.forward).parameters:
            return block(x, is_key, context, query_indices).to(x.dtype)
        return select_cells(block(x, is_key, context), query_indices).to(x.dtype)


class Stack(BlockStack):
    """A sequence of `layer_count` blocks of the class `settings.block`, followed by a layer normalization."""

    def __init__(self, settings: ModelSettings, layer_count: int) -> None:
        super().__init__(bind_component(settings.block)(settings) for _ in range(layer_count))
        self.has_custom_blocks = settings.block.is_custom

    def forward(
        self,
        x: Tensor,
        is_key: Tensor | None = None,
        context: Context | None = None,
        query_indices: Tensor | None = None,
    ) -> Tensor:
        """Map `x` [B, R, C, D] to the same shape, or to [M, D] for the cells at the flat `query_indices`."""
        if self.takes_tuned_path(x, context):
            return apply_layer_norm(self.run_tuned_path(Block.forward_tokens, x, is_key, is_key, None, query_indices))
        forward: Callable[..., Tensor] = _run_custom_block if self.has_custom_blocks else Block.forward
        for depth, block in enumerate(self.blocks, start=1):
            selection = query_indices if depth == len(self.blocks) else None
            x = self.run_plain_block(forward, block, x, is_key, context, selection)
        return apply_layer_norm(x)
