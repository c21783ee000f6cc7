"""Collective operations among the data-parallel workers of one run."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class DistributedContext:
    """One worker's view of its run.

    With several workers, torch's default process group must be initialized, and all ranks must call the collective
    methods in the same order. With one worker, those methods communicate nothing.

    Attributes:
        device: The device that this worker computes on.
        rank: This worker's index.
        world_size: The number of workers.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the worker that writes the run's files."""
        return self.rank == 0

    def get_shard_indices(self, count: int) -> range:
        """Return the indices of this worker's items among `count` items that the workers divide among them."""
        return range(self.rank, count, self.world_size)

    def add_up(self, tensor: Tensor) -> None:
        """Overwrite `tensor` in place on every rank with its sum over all ranks (an all-reduce).

        Custom loss terms call this in their `figures` method. `tensor` must be on `device`.
        """
        if self.world_size > 1:
            distributed.all_reduce(tensor)

    def all_reduce_scalar(self, value: float) -> float:
        """Return the sum of `value` over all ranks. With several workers, this waits for the device."""
        if self.world_size == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64, device=self.device)
        self.add_up(total)
        return float(total)

    def broadcast_from_rank_zero(self, tensor: Tensor) -> None:
        """Overwrite `tensor` in place on every rank with its value on rank 0."""
        if self.world_size > 1:
            distributed.broadcast(tensor, src=0)

    @torch.no_grad()
    def broadcast_module(self, module: nn.Module) -> None:
        """Overwrite all parameters and buffers of `module` in place, on every rank, with their values on rank 0."""
        if self.world_size == 1:
            return
        for tensor in (*module.parameters(), *module.buffers()):
            received = tensor.clone(memory_format=torch.contiguous_format)  # NCCL takes only contiguous tensors
            self.broadcast_from_rank_zero(received)
            if not torch.equal(tensor, received):  # a constant buffer may be an expanded view, which is not writable
                tensor.copy_(received)

    def broadcast_object[Value](self, value: Value) -> Value:
        """Return rank 0's `value`, which must be picklable, on every rank."""
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects, src=0)
        return objects[0]


def select_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype to compute in on `device`, for a `precision` of "fp32", "bf16" or "auto".

    "auto" selects bf16 only where the hardware supports it, since emulated bf16 is slower than fp32.
    """
    if precision != "auto":
        return torch.bfloat16 if precision == "bf16" else torch.float32
    if device.type == "cuda":
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if has_native_bf16 else torch.float32
