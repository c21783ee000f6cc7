"""The activation layout of the tuned path, and the compilation of blocks that use it.

Cells [B, R, C, D] become tokens [R·B·C, D], with rows outermost. Each row is then a run of consecutive tokens, and
each column has a constant stride, so neither attention needs a copy. A compiled block sees only the token count and
the shapes of two masks, so one graph serves tables of all shapes.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# The compiler chooses its kernels for this many tokens, whatever the size of the first batch.
TYPICAL_TOKEN_COUNT = 65_536
# A single index would be compiled as a special case, so indices are padded to a multiple of this.
INDEX_COUNT_MULTIPLE = 64
COMPILER_OPTIONS = {
    # In strict mode, this fusion of the normalizations' backward pass compiles a second graph for small batches.
    "triton.mix_order_reduction_non_strict_mode": True,
    # Timing kernels on the first batch would tune them for that batch, and make rounding differ between runs.
    "deterministic": True,
    "triton.autotune_pointwise": False,
}


class KeyMasks(NamedTuple):
    """The cells that may be attended to.

    Attributes:
        row: Booleans [R·B, C].
        column: Booleans [B·C, K]. Only the first K rows can be keys within a column.
    """

    row: Tensor
    column: Tensor

    @classmethod
    def from_cells(cls, is_row_key: Tensor, is_column_key: Tensor) -> "KeyMasks":
        """Lay out `is_row_key` [B, R, C] and `is_column_key` [B, K, C]."""
        return cls(_flatten_dynamic(is_row_key.transpose(0, 1)), _flatten_dynamic(is_column_key.transpose(1, 2)))


def _flatten_dynamic(mask: Tensor) -> Tensor:
    # A clone, because the compiler would also specialize on the shape of a view's base.
    flat = mask.flatten(0, 1).clone(memory_format=torch.contiguous_format)
    torch._dynamo.mark_dynamic(flat, [0, 1])
    return flat


def to_tokens(cells: Tensor) -> Tensor:
    """Convert `cells` [B, R, C, D] to tokens [R·B·C, D]."""
    return cells.transpose(0, 1).flatten(0, 2).contiguous()


def to_cells(tokens: Tensor, shape: torch.Size) -> Tensor:
    """View `tokens` [R·B·C, D] as cells of `shape`, [B, R, C, D]."""
    table_count, row_count, column_count, width = shape
    return tokens.view(row_count, table_count, column_count, width).transpose(0, 1)


def to_token_indices(cell_indices: Tensor, shape: torch.Size, skipped_column_count: int) -> Tensor:
    """Convert flat indices into [B, R, C - skipped_column_count] to token indices, and pad them with zeros."""
    token_count = shape[:3].numel()
    positions = to_cells(torch.arange(token_count, device=cell_indices.device), torch.Size([*shape[:3], 1]))
    indices = positions[:, :, skipped_column_count:].flatten().index_select(0, cell_indices.flatten())
    padded = functional.pad(indices, (0, INDEX_COUNT_MULTIPLE - len(indices) % INDEX_COUNT_MULTIPLE))
    torch._dynamo.mark_dynamic(padded, 0, hint_override=TYPICAL_TOKEN_COUNT // 4)
    return padded


def mark_token_count_dynamic(tokens: Tensor) -> Tensor:
    """Return `tokens` [N, D], marked so that the compiler does not specialize on N."""
    torch._dynamo.mark_dynamic(tokens, 0, hint_override=TYPICAL_TOKEN_COUNT)
    return tokens


@cache
def compile_token_block(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile `forward` once for all blocks of its class, and for all sizes that are marked as dynamic."""
    return torch.compile(forward, fullgraph=True, dynamic=False, options=dict(COMPILER_OPTIONS))
