"""Schedule-free AdamW with an optional step in one GPU kernel."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from schedulefree import AdamWScheduleFree
from torch import Tensor

from tabjepa.model.inputs import send_to_device

CHUNK_SIZE = 2_048


class FusedAdamWScheduleFree(AdamWScheduleFree):
    """The same update and the same state as its base class.

    Attributes:
        fused: Whether a step is one Triton kernel for all parameters, instead of ten passes over them.
    """

    fused = False

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update the parameters. The base class takes the first step, which creates the state."""
        (group,) = self.param_groups
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not self.fused or closure is not None or not all(self.state[parameter] for parameter in parameters):
            return super().step(closure)
        tensors = [(p, p.grad, self.state[p]["z"], self.state[p]["exp_avg_sq"]) for p in parameters]
        if not all(t.is_contiguous() and t.dtype == torch.float32 for operands in tensors for t in operands):
            return super().step()
        # Without parameters, the base class only advances its schedule and its averaging weights.
        all_parameters = group["params"]
        group["params"] = []
        try:
            super().step()
        finally:
            group["params"] = all_parameters
        _launch_update(tensors, group)
        return None


def _launch_update(tensors: Sequence[tuple[Tensor, ...]], group: dict[str, Any]) -> None:
    """Apply the update of step `group["k"]` to each parameter's (weights, gradient, z, second moment)."""
    from tabjepa.training.optimizers.schedulefree_kernel import update_chunks  # CPU builds of torch lack Triton

    rows = tuple((*map(Tensor.data_ptr, operands), operands[0].numel()) for operands in tensors)
    chunks = _split_into_chunks(rows, tensors[0][0].device)
    beta1, beta2 = group["betas"]
    weight = group["k"] ** group["r"] * group["lr_max"] ** group["weight_lr_power"]
    average_weight = weight / group["weight_sum"] if group["weight_sum"] else 0
    scalars = (
        group["scheduled_lr"], beta1, beta2, 1 - beta2, 1 - beta2 ** group["k"], group["eps"], group["weight_decay"],
        average_weight,
    )  # fmt: skip
    update_chunks[(len(chunks),)](chunks, *map(float, scalars), CHUNK_SIZE, enable_fp_fusion=True)


@lru_cache(maxsize=4)
def _split_into_chunks(rows: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Split rows of four addresses and an element count into such rows [chunks, 5] of at most CHUNK_SIZE elements."""
    chunks = [
        [*(address + start * torch.float32.itemsize for address in addresses), min(CHUNK_SIZE, count - start)]
        for *addresses, count in rows
        for start in range(0, count, CHUNK_SIZE)
    ]
    return send_to_device(torch.tensor(chunks, dtype=torch.int64), device)
