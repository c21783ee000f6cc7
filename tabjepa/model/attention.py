"""Scaled dot-product attention on the plain path, in chunks that fit the limits of the device's kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# Fused CUDA kernels reject a batch above 65,535, and the flash backward pass overflows at 2^31 padded elements.
MAX_FUSED_BATCH_SIZE = 65_535
MAX_FUSED_ELEMENT_COUNT = 2**31 - 1
FUSED_LENGTH_MULTIPLE = 128
FUSED_WIDTH_MULTIPLE = 32
# The number of attention scores in one chunk of explicit matrix products.
MATMUL_CHUNK_SCORE_COUNT = 2**19
# With more scores than this in one call, the backward pass recomputes them.
MAX_STORED_SCORE_COUNT = 2**26
MIN_VECTORIZED_KEY_COUNT = 24
MASKED_SCORE = -1e30
# A CPU compiles and caches one bf16 kernel per shape, so the height of packed queries is rounded up to a multiple.
PACKED_HEIGHT_MULTIPLE = 16

AttentionKernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def compute_chunked_attention(
    query: Tensor, key: Tensor, value: Tensor, is_key: Tensor | None = None, use_matmul: bool = False
) -> Tensor:
    """Compute multi-head attention over N sequences.

    Args:
        query: The queries [N, heads, L, d], already scaled by 1/√d.
        key: The keys [N, heads, S, d].
        value: The values [N, heads, S, d].
        is_key: Booleans [N, S] or [N, L, S] for the keys that may be attended to. None is all keys.
        use_matmul: Whether a CPU uses explicit matrix products in every precision, as it does in bf16. They are
            faster on short sequences, and round differently.

    Returns:
        The outputs [N, heads, L, d]. A query with no key gets zeros.
    """
    kernel, chunk_size = _select_kernel(query, key, use_matmul)
    bias = None
    if is_key is not None:
        is_key = is_key[:, None, None] if is_key.dim() == 2 else is_key[:, None]
        has_key = is_key.any(dim=-1, keepdim=True)
        # A query with no key attends to all keys, and is zeroed afterward. With only masked scores, CUDA's kernels
        # would round its log-sum-exp and give NaN gradients. They also silently reject a bias that is not contiguous.
        bias = torch.where(is_key | ~has_key, 0.0, MASKED_SCORE).to(query.dtype).contiguous()
    if query.shape[0] <= chunk_size:
        output = kernel(query, key, value, bias)
    else:
        queries = query.split(chunk_size)
        biases = [None] * len(queries) if bias is None else bias.split(chunk_size)
        chunks = zip(queries, key.split(chunk_size), value.split(chunk_size), biases, strict=True)
        output = torch.cat([kernel(*chunk) for chunk in chunks])
    return output if is_key is None else output * has_key


def compute_fused_chunk_size(head_count: int, length: int, head_width: int) -> int:
    """Return the maximum number of sequences in one call of a fused kernel."""
    padded_size = head_count * _round_up(length, FUSED_LENGTH_MULTIPLE) * _round_up(head_width, FUSED_WIDTH_MULTIPLE)
    return max(1, min(MAX_FUSED_BATCH_SIZE, MAX_FUSED_ELEMENT_COUNT // padded_size))


def _select_kernel(query: Tensor, key: Tensor, use_matmul: bool) -> tuple[AttentionKernel, int]:
    """Return the kernel for the device and precision of `query`, and the number of sequences per call."""
    sequence_count, head_count, length, head_width = query.shape
    scores_per_sequence = head_count * length * key.shape[2]
    # On a CPU the fused kernel is slower in bf16 than in fp32, and explicit bf16 products are faster than both.
    if query.device.type == "cpu" and (use_matmul or query.dtype == torch.bfloat16):
        recompute = query.requires_grad and sequence_count * scores_per_sequence > MAX_STORED_SCORE_COUNT
        kernel = _attend_recomputed if recompute else _attend_by_matmul
        return kernel, max(1, MATMUL_CHUNK_SCORE_COUNT // scores_per_sequence)
    # No GPU has a fused kernel for fp64, so torch stores all scores of a call.
    if query.dtype == torch.float64 and not query.is_cpu:
        return _attend_fused, max(1, min(MAX_FUSED_BATCH_SIZE, MAX_STORED_SCORE_COUNT // scores_per_sequence))
    return _attend_fused, compute_fused_chunk_size(head_count, length, head_width)


def _attend_fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=1.0)


def _attend_by_matmul(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    scores = query @ key.mT
    if bias is not None:
        scores += bias
    if scores.shape[-1] >= MIN_VECTORIZED_KEY_COUNT:
        return scores.softmax(dim=-1) @ value
    # Softmax is vectorized along the last dimension, and few keys would leave most vector lanes empty.
    weights = scores.movedim(-1, 0).contiguous().softmax(dim=0)
    return weights.movedim(0, -1).contiguous() @ value


def _attend_recomputed(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    return checkpoint(_attend_by_matmul, query, key, value, bias, use_reentrant=False, preserve_rng_state=False)


class PackedQueries(NamedTuple):
    """The queried cells, moved to the top of their columns so that the last column attention can skip most others.

    Attributes:
        cell_indices: Flat indices [B, height, C] into [B, R, C]. Other cells pad the columns with fewer queries.
        query_indices: The queried cells, as flat indices [M] into [B, height, C].
    """

    cell_indices: Tensor
    query_indices: Tensor


def pack_by_column(query_indices: Tensor, shape: torch.Size) -> PackedQueries | None:
    """Pack the cells at `query_indices` [M], or return None if that would skip no row of `shape`, [B, R, C]."""
    table_count, row_count, column_count = shape
    is_query = torch.zeros(shape.numel(), dtype=torch.bool).index_fill_(0, query_indices, True).view(shape)
    query_counts = is_query.cumsum(dim=1)
    height = _round_up(max(1, int(query_counts.max())), PACKED_HEIGHT_MULTIPLE)
    if height >= row_count:
        return None
    top_rows = is_query.argsort(dim=1, descending=True, stable=True)[:, :height]
    table_indices = torch.arange(table_count)[:, None, None]
    column_indices = torch.arange(column_count)
    cell_indices = (table_indices * row_count + top_rows) * column_count + column_indices
    packed_indices = (table_indices * height + query_counts - 1) * column_count + column_indices
    return PackedQueries(cell_indices, packed_indices.flatten()[query_indices])


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
