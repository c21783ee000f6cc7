"""Train one run of a study. The code is the same in the local backend and on a Ray worker."""

import gc
import logging
from collections.abc import Callable
from typing import Any

from tabjepa.errors import InsufficientMemoryError
from tabjepa.model.checkpoint import load_checkpoint
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.lease import Lease
from tabjepa.study.provenance import PATH_FAILURE_KEY, record_start, update_last_start
from tabjepa.study.specification import Run
from tabjepa.training.data_loader import BatchSource
from tabjepa.training.distributed import DistributedContext, select_dtype
from tabjepa.training.early_stopping import ValidationMetrics
from tabjepa.training.oom_fallback import (
    apply_memory_settings,
    is_out_of_memory,
    read_oom_fallback,
    record_oom_fallback,
)
from tabjepa.training.recipe import Recipe
from tabjepa.training.run_directory import RunDirectory
from tabjepa.training.trainer import TrainerCallback, run_training

logger = logging.getLogger(__name__)


def train_run(
    run: Run,
    directory: StudyDirectory,
    lease: Lease,
    batch_source: BatchSource,
    distributed: DistributedContext,
    on_validation: Callable[[ValidationMetrics], None] | None = None,
) -> None:
    """Train `run` from its latest resume state until it stops.

    After running out of memory, a single worker continues from the resume state with settings that need less.

    Args:
        run: The run to train.
        directory: The directory that contains the run.
        lease: The driver's lease, which is checked before each write.
        batch_source: Returns a future of the packed batch for a key.
        distributed: This worker's device and rank.
        on_validation: Called on every rank after each validation that does not stop the run.

    Raises:
        InsufficientMemoryError: If no smaller setting is left, or if there are several workers. Those must be
            restarted together, since the other ranks are blocked in a collective operation.
        LeaseLostError: If the driver has exited or has been replaced.

    """
    run_directory = directory.get_run_directory(run)
    callback = _RunCallback(run_directory, lease, on_validation)
    checkpoint = directory.get_initial_checkpoint(run)
    while True:
        lease.require_held()
        recipe = distributed.broadcast_object(apply_memory_settings(run.recipe, distributed.device, run_directory))
        if distributed.is_rank_zero:
            record_start(run, run_directory, _describe_hardware(recipe, distributed))
        initial_network = None if checkpoint is None else load_checkpoint(checkpoint, trust_code=True)
        try:
            run_training(recipe, run.seed, run_directory, batch_source, distributed, callback, initial_network)
            return
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            lease.require_held()
            fallback = record_oom_fallback(
                run.recipe, recipe.compute, distributed.device, run_directory, distributed.world_size
            )
            logger.warning("%s ran out of memory, and continues with %s", run.name, fallback)
            if distributed.world_size > 1:
                raise InsufficientMemoryError(f"Out of memory. The next attempt uses {fallback}.") from error
        gc.collect()  # frees the tensors of the failed step


class RestartBudget:
    """Allows a run to restart after a fixed number of failures, not counting out-of-memory fallbacks.

    A failure is exempt only if it recorded a fallback that this budget has not seen. Each fallback is smaller than the
    previous one, down to one recomputed table, so the number of exempt restarts is finite.
    """

    def __init__(self, run_directory: RunDirectory, retries: int) -> None:
        """Allow the run in `run_directory` to restart after `retries` failures."""
        self._run_directory = run_directory
        self._remaining_retries = retries
        self._seen_fallbacks = [None, read_oom_fallback(run_directory)]

    def request_restart(self) -> bool:
        """Account for one failure, and return whether the run may restart."""
        fallback = read_oom_fallback(self._run_directory)
        if fallback not in self._seen_fallbacks:
            self._seen_fallbacks.append(fallback)
            return True
        self._remaining_retries -= 1
        return self._remaining_retries >= 0


class _RunCallback(TrainerCallback):
    """Checks the lease before each write, records which step implementation runs, and forwards validations."""

    def __init__(
        self, run_directory: RunDirectory, lease: Lease, on_validation: Callable[[ValidationMetrics], None] | None
    ) -> None:
        self._run_directory = run_directory
        self._lease = lease
        self._on_validation = on_validation

    def on_path_selected(self, is_tuned: bool, failure: str | None) -> None:
        self._lease.require_held()
        update_last_start(self._run_directory, {"tuned_path": is_tuned, PATH_FAILURE_KEY: failure})

    def on_validation(self, validation: ValidationMetrics) -> None:
        if self._on_validation is not None:
            self._on_validation(validation)

    def before_write(self) -> None:
        self._lease.require_held()


def _describe_hardware(recipe: Recipe, distributed: DistributedContext) -> dict[str, Any]:
    """Return the entries of run.json that describe how this start of a run is executed."""
    dtype = select_dtype(recipe.precision, distributed.device)
    return {
        "workers": distributed.world_size,
        "threads": recipe.compute.threads,
        "device": distributed.device.type,
        "precision": str(dtype).removeprefix("torch."),
        "micro_batch_cells": recipe.compute.micro_batch_cells,
        "recompute": recipe.compute.recompute,
    }
