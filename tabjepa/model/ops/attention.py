"""Attention along rows or columns as a differentiable PyTorch operator, which `torch.compile` treats as opaque."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op

from tabjepa.model.rotary import compute_rotary_angles

MIN_TILE = 16  # of each dimension of a matrix product in Triton


class LaunchSettings(NamedTuple):
    """The positions that a program owns, the positions of each iteration of its loop, and Triton's options."""

    TILE: int
    LOOP_TILE: int
    num_warps: int
    num_stages: int


def choose_launch_settings(length: int, head_bytes: int) -> LaunchSettings:
    """Return small tiles for a short sequence, which would leave large ones empty, and for wide heads, to fit them."""
    if length <= 16:
        return LaunchSettings(16, 16, 1, 1)
    if length <= 128 or head_bytes > 128:
        return LaunchSettings(32, 32, 2, 1)
    return LaunchSettings(64, 64, 4, 3)


@cache
def _get_rotary_tables(length: int, head_width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    angles = compute_rotary_angles(length, head_width, device, torch.float32)
    return angles.cos(), angles.sin()


def _round_up_to_tile(size: int) -> int:
    return max(MIN_TILE, 1 << (size - 1).bit_length())


def _launch_kernel(
    kernel_name: str,
    tensors: tuple[Tensor, ...],
    qkv: Tensor,
    is_key: Tensor,
    head_count: int,
    within: str,
    rotary: bool,
    attends_to_self: bool,
) -> None:
    """Launch a kernel of `attention_kernels` with its own leading `tensors`, then the arguments that all share."""
    from tabjepa.model.ops import attention_kernels  # CPU builds of torch come without Triton

    sequence_count, key_count = is_key.shape
    length = qkv.shape[0] // sequence_count
    head_width = qkv.shape[1] // (3 * head_count)
    tile_width = _round_up_to_tile(head_width)
    strides = (length, 1) if within == "row" else (1, sequence_count)
    tables = _get_rotary_tables(_round_up_to_tile(length), head_width, qkv.device) if rotary else (None, None)
    settings = choose_launch_settings(length, tile_width * qkv.itemsize)
    program_count = sequence_count * head_count * -(-length // settings.TILE)
    getattr(attention_kernels, kernel_name)[(program_count,)](
        *tensors, qkv.contiguous(), is_key.contiguous(), *tables, length, key_count, *strides, head_width**-0.5,
        head_count, head_width, tile_width, attends_to_self, enable_fp_fusion=True, **settings._asdict(),
    )  # fmt: skip


def _allocate_outputs(qkv: Tensor, is_key: Tensor, head_count: int, *_: Any) -> tuple[Tensor, Tensor]:
    token_count, qkv_width = qkv.shape
    return qkv.new_empty(token_count, qkv_width // 3), qkv.new_empty(token_count * head_count, dtype=torch.float32)


@custom_op("tabjepa::attention", mutates_args=())
def _compute_attention(
    qkv: Tensor, is_key: Tensor, head_count: int, within: str, rotary: bool, attends_to_self: bool
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_outputs(qkv, is_key, head_count)
    _launch_kernel("compute_output", outputs, qkv, is_key, head_count, within, rotary, attends_to_self)
    return outputs


@custom_op("tabjepa::attention_backward", mutates_args=())
def _compute_attention_gradient(
    grad_output: Tensor,
    output: Tensor,
    log_normalizer: Tensor,
    qkv: Tensor,
    is_key: Tensor,
    head_count: int,
    within: str,
    rotary: bool,
    attends_to_self: bool,
) -> Tensor:
    grad_qkv = qkv.new_empty(qkv.shape)
    tensors = (grad_qkv, torch.empty_like(log_normalizer), grad_output.contiguous(), log_normalizer)
    inputs = (qkv, is_key, head_count, within, rotary, attends_to_self)
    _launch_kernel("compute_query_gradient", (*tensors, output), *inputs)
    _launch_kernel("compute_key_value_gradients", tensors, *inputs)
    return grad_qkv


def _allocate_gradient(grad_output: Tensor, output: Tensor, log_normalizer: Tensor, qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, is_key, *ctx.options = inputs
    ctx.save_for_backward(*output, qkv, is_key)
    ctx.mark_non_differentiable(output[1])


def _run_backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _compute_attention_gradient(grad_output, *ctx.saved_tensors, *ctx.options), None, None, None, None, None


_compute_attention.register_fake(_allocate_outputs)
_compute_attention_gradient.register_fake(_allocate_gradient)
_compute_attention.register_autograd(_run_backward, setup_context=_save_for_backward)


def compute_attention(
    qkv: Tensor, is_key: Tensor, head_count: int, within: str, rotary: bool = False, attends_to_self: bool = False
) -> Tensor:
    """Compute multi-head attention within each row or within each column, in the layout of `ops.layout`.

    Args:
        qkv: Each token's unscaled query, key and value, [N, 3·D].
        is_key: The mask of `KeyMasks` for `within`. A query with no key gets zeros.
        head_count: The number of heads, which divides D.
        within: "row" or "column".
        rotary: Whether to apply rotary positions to queries and keys.
        attends_to_self: Whether each cell is its own key, whatever `is_key` says. `is_key` must then cover all cells.

    Returns:
        The concatenated outputs of the heads, [N, D].
    """
    return _compute_attention(qkv, is_key, head_count, within, rotary, attends_to_self)[0]
