"""The attention kernels against the plain path: on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tabjepa.model.attention import compute_chunked_attention
from tabjepa.model.ops import attention, layout
from tabjepa.model.rotary import apply_rotary_positions
from tests.support.helpers import KERNEL_DEVICE

pytestmark = pytest.mark.usefixtures("_fast_interpreter")


def compute_reference(qkv, is_key, head_count, within, rotary, attends_to_self):
    """Map qkv [B, R, C, 3D] and is_key [B, R or K, C] to [B, R, C, D], with the plain path's operations."""
    if within == "column":
        qkv = qkv.transpose(1, 2)
        is_key = is_key.transpose(1, 2)
    key_count = is_key.shape[2]
    query, key, value = qkv.flatten(0, 1).unflatten(-1, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
    if rotary:
        query = apply_rotary_positions(query)
        key = apply_rotary_positions(key)
    is_key = is_key.flatten(0, 1)
    if attends_to_self:
        is_key = is_key[:, None] | torch.eye(key_count, dtype=torch.bool, device=qkv.device)
    output = compute_chunked_attention(
        query * query.shape[-1] ** -0.5, key[:, :, :key_count], value[:, :, :key_count], is_key
    )
    output = output.transpose(1, 2).flatten(2).unflatten(0, qkv.shape[:2])
    return output.transpose(1, 2) if within == "column" else output


def compute_with_kernels(qkv, is_key, head_count, within, rotary, attends_to_self):
    mask = getattr(layout.KeyMasks.from_cells(is_key, is_key), within)
    output = attention.compute_attention(layout.to_tokens(qkv), mask, head_count, within, rotary, attends_to_self)
    return layout.to_cells(output, torch.Size([*qkv.shape[:3], -1]))


def assert_matches_reference(shape, key_row_count, key_fraction, head_width, options, dtype=torch.float32, scale=1):
    """Compare the output and the gradient, for random cells of `shape`, [B, R, C]."""
    generator = torch.Generator().manual_seed(sum(shape))
    width = options[0] * head_width
    qkv = (scale * torch.randn(*shape, 3 * width, generator=generator)).to(KERNEL_DEVICE, dtype)
    grad_output = torch.randn(*shape, width, generator=generator).to(KERNEL_DEVICE, dtype)
    is_key = (torch.rand(shape, generator=generator) < key_fraction)[:, :key_row_count].to(KERNEL_DEVICE)
    results = []
    for function, input_dtype in ((compute_reference, torch.float64), (compute_with_kernels, dtype)):
        inputs = qkv.to(input_dtype).clone().requires_grad_()
        output = function(inputs, is_key, *options)
        results.append([output, *torch.autograd.grad(output, inputs, grad_output.to(input_dtype))])
    tolerance = 1e-5 * scale**2 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


KEY_FRACTIONS = st.sampled_from([0, 0.1, 0.7, 1])
HEADS = st.sampled_from([(1, 32), (2, 6), (1, 24)])


@settings(max_examples=12)
@given(st.integers(1, 2), st.integers(1, 70), KEY_FRACTIONS, HEADS, st.booleans())
@example(1, 131, 0.7, (1, 32), True)
def test_row_attention_matches_reference(table_count, column_count, key_fraction, heads, is_replica):
    options = (heads[0], "row", is_replica, is_replica)
    assert_matches_reference((table_count, 2, column_count), None, key_fraction, heads[1], options)


@settings(max_examples=12)
@given(st.integers(1, 2), st.integers(2, 150), st.floats(0, 1), KEY_FRACTIONS, HEADS)
@example(1, 200, 0.4, 0.7, (1, 32))
def test_column_attention_matches_reference(table_count, row_count, context_fraction, key_fraction, heads):
    options = (heads[0], "column", False, False)
    key_row_count = max(1, round(context_fraction * row_count))
    assert_matches_reference((table_count, row_count, 2), key_row_count, key_fraction, heads[1], options)


def test_large_scores_do_not_overflow():
    assert_matches_reference((1, 2, 40), None, 0.5, 32, (1, "row", True, True), scale=12)


def test_half_precision_is_within_its_rounding():
    # The interpreter multiplies with NumPy, which has no bf16.
    dtype = torch.bfloat16 if KERNEL_DEVICE.type == "cuda" else torch.float16
    assert_matches_reference((1, 2, 40), None, 0.5, 32, (1, "row", True, True), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("within", ["row", "column"])
@pytest.mark.parametrize(("shape", "head_width"), [((4, 613, 75), 32), ((2, 300, 260), 64), ((2, 150, 20), 128)])
def test_full_size_batches_match_reference_in_bf16(within, shape, head_width):
    is_row = within == "row"
    options = (256 // head_width, within, is_row, is_row)
    assert_matches_reference(shape, None if is_row else 131, 0.8, head_width, options, torch.bfloat16)
