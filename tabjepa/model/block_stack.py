"""A sequence of blocks, and the ways to run it: the plain path, compiled or not, and the tuned GPU path."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tabjepa.model.context import Context
from tabjepa.model.ops import layout

# Each combination of architecture, gradient mode and selected cells is one graph, and a process may train many arms.
MAX_GRAPH_COUNT = 256
# The kernels address the queries, keys and values of a batch with 32-bit offsets.
MAX_TUNED_ELEMENT_COUNT = (2**31 - 1) // 3


class BlockStack(nn.Module):
    """The base of each family's stack of blocks.

    Attributes:
        recompute: Whether the backward pass runs each block again, instead of storing its activations.
        compiled: Whether the plain path is compiled.
        tuned: Whether to take the tuned path where it applies.
    """

    recompute = False
    compiled = False
    tuned = False

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def is_tunable(self) -> bool:
        """Return whether the blocks have no custom layer and no hook, which the tuned path would skip or confuse."""
        return all(map(_is_unmodified, self.blocks.modules()))

    def takes_tuned_path(self, x: Tensor, context: Context | None) -> bool:
        """Return whether cells `x` [B, R, C, D] take the tuned path, which has no cache for a `context`."""
        return self.tuned and context is None and x.numel() <= MAX_TUNED_ELEMENT_COUNT and self.is_tunable()

    def run_plain_block(self, forward: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Call a block's `forward`, whose first argument is the block."""
        return self._run_block(_compile_plain_block(forward) if self.compiled else forward, *arguments)

    def run_tuned_path(
        self,
        forward_tokens: Callable[..., Tensor],
        x: Tensor,
        is_row_key: Tensor | None,
        is_column_key: Tensor | None,
        context_row_count: int | None,
        query_indices: Tensor | None,
        skipped_column_count: int = 0,
    ) -> Tensor:
        """Run all blocks in the token layout.

        Args:
            forward_tokens: The function `(block, tokens, masks, token_indices)` of the blocks' class.
            x: The cells [B, R, C, D].
            is_row_key: The keys [B, R, C] of attention within a row. None is all cells.
            is_column_key: The same for attention within a column.
            context_row_count: If not None, only this many rows from the top are keys within a column.
            query_indices: If not None, M flat indices into the output cells. The last MLP skips all other cells.
            skipped_column_count: The number of leading columns that are not part of the output.

        Returns:
            The cells [B, R, C - skipped_column_count, D], or [M, D].
        """
        all_cells = torch.ones(x.shape[:3], dtype=torch.bool, device=x.device)
        is_row_key = all_cells if is_row_key is None else is_row_key
        is_column_key = all_cells if is_column_key is None else is_column_key
        masks = layout.KeyMasks.from_cells(is_row_key, is_column_key[:, :context_row_count])
        token_indices = (
            None if query_indices is None else layout.to_token_indices(query_indices, x.shape, skipped_column_count)
        )
        forward = layout.compile_token_block(forward_tokens)
        tokens = layout.to_tokens(x)
        for depth, block in enumerate(self.blocks, start=1):
            selection = token_indices if depth == len(self.blocks) else None
            tokens = self._run_block(forward, block, layout.mark_token_count_dynamic(tokens), masks, selection)
        if query_indices is None:
            return layout.to_cells(tokens, x.shape)[:, :, skipped_column_count:].contiguous()
        return tokens[: query_indices.numel()].unflatten(0, query_indices.shape)

    def _run_block(self, forward: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.tuned or self.compiled:
            _configure_compiler()
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False)
        return forward(*arguments)


def _configure_compiler() -> None:
    """Set torch's options for the current thread. They are per thread, and Tune starts a thread for each trial."""
    torch._dynamo.config.recompile_limit = MAX_GRAPH_COUNT
    # A loss term with its own count takes a second backward pass, so the first must not overwrite saved activations.
    torch._functorch.config.donated_buffer = False


@cache
def _compile_plain_block(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(forward, dynamic=True)


def find_tunable_stacks(module: nn.Module) -> list[BlockStack]:
    """Return the stacks within `module` that can take the tuned path."""
    return [stack for stack in module.modules() if isinstance(stack, BlockStack) and stack.is_tunable()]


def _is_unmodified(layer: nn.Module) -> bool:
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return type(layer).__module__.startswith(("tabjepa.model.", "torch.nn.modules.")) and not has_hooks
