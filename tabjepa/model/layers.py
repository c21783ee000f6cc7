"""Layers that store fp32 weights and compute in the precision of their input."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

# A CPU compiles and caches one bf16 kernel per shape, and the number of hidden cells differs at every step.
ROW_COUNT_MULTIPLE = 128


class Linear(nn.Linear):
    """A linear layer that casts its weights to the dtype of its input. It has no bias by default."""

    def __init__(self, input_width: int, output_width: int, bias: bool = False) -> None:
        super().__init__(input_width, output_width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [..., input_width] to [..., output_width]."""
        weight = self.weight.to(x.dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if x.dim() == 2 and x.is_cpu and x.dtype == torch.bfloat16:
            padded = functional.pad(x, (0, 0, 0, -len(x) % ROW_COUNT_MULTIPLE))
            return functional.linear(padded, weight, bias)[: len(x)]
        return functional.linear(x, weight, bias)


class LayerNorm(nn.LayerNorm):
    """A layer normalization that casts its gain and shift to the dtype of its input."""

    def forward(self, x: Tensor) -> Tensor:
        """Normalize the last dimension of `x`."""
        return functional.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype))


def to_full_precision(x: Tensor) -> Tensor:
    """Cast `x` to fp32, unless it is fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def apply_layer_norm(x: Tensor) -> Tensor:
    """Normalize the last dimension of `x`, without a gain or shift, which the next linear layer would absorb."""
    return functional.layer_norm(x, x.shape[-1:])


def select_cells(x: Tensor, indices: Tensor | None) -> Tensor:
    """Return the vectors [*indices.shape, D] of `x` [..., D] at the flat `indices`, or `x` if those are None."""
    if indices is None:
        return x
    return x.flatten(0, -2).index_select(0, indices.flatten()).unflatten(0, indices.shape)


def enable_autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Return a context manager in which torch's standard layers compute in bf16, if that is `dtype`."""
    return torch.autocast(device.type, dtype) if dtype == torch.bfloat16 else nullcontext()
