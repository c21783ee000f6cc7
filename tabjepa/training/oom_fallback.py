"""Reducing a run's memory use after an out-of-memory error.

The reduced settings are stored in the run's `memory.json`, so that a resumed run uses them too.
"""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch

from tabjepa.errors import InputError, InsufficientMemoryError
from tabjepa.training.recipe import ComputeSettings, Recipe
from tabjepa.training.run_directory import RunDirectory

# torch's CPU allocator, CUDA and cuBLAS report a lack of memory only in the message of a plain RuntimeError.
OOM_MESSAGE_FRAGMENTS = (
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
)


@dataclass(frozen=True)
class OomFallback:
    """The settings that a run fell back on.

    Attributes:
        requested: The memory settings and the device type that ran out of memory. It applies only while they are
            unchanged.
        micro_batch_cells: The value that replaces `compute.micro_batch_cells`.
        recompute: The value that replaces `compute.recompute`.
    """

    requested: dict[str, Any]
    micro_batch_cells: int
    recompute: bool

    @property
    def compute_overrides(self) -> dict[str, Any]:
        """The replaced fields of `ComputeSettings`."""
        return {"micro_batch_cells": self.micro_batch_cells, "recompute": self.recompute}


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a lack of memory, on the host or on a GPU."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(fragment in str(error) for fragment in OOM_MESSAGE_FRAGMENTS)


def apply_memory_settings(recipe: Recipe, device: torch.device, run_directory: RunDirectory | None = None) -> Recipe:
    """Return `recipe` with `compute.micro_batch_cells` resolved for `device`, and with the run's stored fallback."""
    gpu_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    overrides = {"micro_batch_cells": recipe.compute.resolve_micro_batch_cells(gpu_bytes)}
    fallback = None if run_directory is None else read_oom_fallback(run_directory)
    if fallback is not None and fallback.requested == _describe_request(recipe, device):
        overrides = fallback.compute_overrides
    return recipe.model_copy(update={"compute": recipe.compute.model_copy(update=overrides)})


def read_oom_fallback(run_directory: RunDirectory) -> OomFallback | None:
    """Return the run's stored fallback, or None if its `memory.json` is missing or corrupt."""
    file = run_directory.oom_fallback_file
    with contextlib.suppress(InputError, FileNotFoundError):
        # Another node may have just written it, and NFS caches a failed lookup for up to a minute.
        if file.name in run_directory.root.list_names():
            content = file.read_json()
            return OomFallback(content["asked"], **content["used"])
    return None


def record_oom_fallback(
    recipe: Recipe,
    failed_settings: ComputeSettings,
    device: torch.device,
    run_directory: RunDirectory,
    worker_count: int,
) -> str:
    """Store the next fallback: half the micro-batch, down to one table of the largest size, and then recomputation.

    Halving starts from the largest shard of a batch, so all ranks record the same fallback.

    Args:
        recipe: The requested recipe.
        failed_settings: The settings in use when the run ran out of memory.
        device: The run's device.
        run_directory: Where to store the fallback.
        worker_count: The number of workers among which a batch is sharded.

    Returns:
        The new settings, as text for a message.

    Raises:
        InsufficientMemoryError: No smaller setting is left.
    """
    prior = recipe.prior
    max_table_cells = min(prior.max_cells, prior.rows[1] * (prior.features[1] + 1))
    shard_table_count = math.ceil(prior.batch_size / worker_count)
    failed_cells = min(failed_settings.resolve_micro_batch_cells(), shard_table_count * max_table_cells)
    request = _describe_request(recipe, device)
    if failed_cells > max_table_cells:
        fallback = OomFallback(request, max(failed_cells // 2, max_table_cells), failed_settings.recompute)
    elif not failed_settings.recompute:
        fallback = OomFallback(request, failed_cells, recompute=True)
    else:
        raise InsufficientMemoryError(
            f"Out of memory with compute.micro_batch_cells={failed_cells} and compute.recompute=true, on tables of up "
            f"to {max_table_cells} cells. Reduce prior.max_cells ({prior.max_cells}) or the model's size, raise "
            "compute.gpu_share, or reduce cluster.concurrent_runs"
        )
    run_directory.oom_fallback_file.write_json({"asked": fallback.requested, "used": fallback.compute_overrides})
    return ", ".join(f"compute.{key}={str(value).lower()}" for key, value in fallback.compute_overrides.items())


def _describe_request(recipe: Recipe, device: torch.device) -> dict[str, Any]:
    return recipe.compute.model_dump(include={"gpu_share", "micro_batch_cells", "recompute"}) | {"on": device.type}
