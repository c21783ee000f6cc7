"""Rotary position embedding (Su et al., 2021), on adjacent pairs of channels."""

import torch
from torch import Tensor

ROTARY_BASE = 10_000


def compute_rotary_angles(length: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the angles [length, width / 2], in radians, of each position and pair of channels."""
    frequencies = ROTARY_BASE ** (-torch.arange(0, width, 2, device=device, dtype=dtype) / width)
    return torch.outer(torch.arange(length, device=device, dtype=dtype), frequencies)


def apply_rotary_positions(sequences: Tensor) -> Tensor:
    """Rotate each pair of channels of `sequences` [..., length, width] by its position's angle."""
    length, width = sequences.shape[-2:]
    angles = compute_rotary_angles(length, width, sequences.device, torch.promote_types(sequences.dtype, torch.float32))
    cos = angles.cos()
    sin = angles.sin()
    zero = torch.zeros_like(angles)
    factors = torch.stack([cos, cos, -sin, zero, zero, sin]).view(3, 2, -1).mT.flatten(1).to(sequences.dtype)
    same_factor, next_factor, previous_factor = factors
    # On a CPU, shifting whole sequences by one channel is several times faster than striding, with the same result.
    flat = sequences.flatten(-2)
    rotated = flat * same_factor + flat.roll(-1, -1) * next_factor + flat.roll(1, -1) * previous_factor
    return rotated.unflatten(-1, (length, width))
