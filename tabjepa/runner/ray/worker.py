"""Train a run on a Ray worker: as a rank of a Ray Train worker group, or alone in the process of a Tune trial."""

import contextlib
import gc
import logging
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import ray.train
import torch
from ray.train.collective import broadcast_from_rank_zero

from tabjepa.devices import detect_gpus
from tabjepa.preflight.gpu_share import CUDA_CONTEXT_BYTES
from tabjepa.runner.ray.batch_provider import fetch_batch
from tabjepa.runner.ray.train import RunSpecification
from tabjepa.runner.training import train_run
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.early_stopping import ValidationMetrics

# Ray takes one report per poll, and blocks a loop that reports more often.
MIN_REPORT_INTERVAL_SECONDS = 5.0
# Equal to Ray's default for its own rendezvous. Torch's for NCCL is 10 minutes, which a compilation can exceed.
COLLECTIVE_TIMEOUT_SECONDS = 1_800
MIN_GPU_MEMORY_FRACTION = 0.001

ReportFunction = Callable[[dict[str, Any]], None]


class ValidationReporter:
    """Reports validation metrics to Ray, at most once in `MIN_REPORT_INTERVAL_SECONDS` of training."""

    def __init__(self, report: ReportFunction) -> None:
        """Use `report`, which is `ray.train.report` or `ray.tune.report`."""
        self._report = report
        self._last_report_seconds = 0.0

    def __call__(self, validation: ValidationMetrics) -> None:
        """Report `validation`, unless the previous report is too recent."""
        # A report is a barrier, so all ranks must use the same clock. The one in the validation is rank 0's.
        if validation["seconds"] - self._last_report_seconds >= MIN_REPORT_INTERVAL_SECONDS:
            self._last_report_seconds = validation["seconds"]
            self._report(dict(validation))


def train_in_worker_group(specification: RunSpecification) -> None:
    """Train a run as one rank of the current Ray Train worker group."""
    logging.getLogger("ray.train").setLevel(logging.WARNING)
    _train_on_device(specification, join_worker_group(specification.on_gpu), ray.train.report)


def train_in_trial_process(specification: RunSpecification, report: ReportFunction) -> None:
    """Train a run as its only worker in this process, and pass its validation metrics to `report`."""
    device = torch.device("cpu")
    if specification.on_gpu:
        device = torch.device("cuda", 0)
        _validate_assigned_gpu(device)
    _train_on_device(specification, DistributedContext(device), report)


def join_worker_group(on_gpu: bool) -> DistributedContext:
    """Select this Ray Train worker's device, and create the process group unless Ray Train has done so."""
    context = ray.train.get_context()
    device = torch.device("cpu")
    if on_gpu:
        from ray.train.torch import get_device  # takes seconds to import

        device = get_device()
        _validate_assigned_gpu(device)
        torch.cuda.set_device(device)
    distributed = DistributedContext(device, context.get_world_rank(), context.get_world_size())
    if distributed.world_size > 1 and not torch.distributed.is_initialized():
        store_path = broadcast_from_rank_zero(Path(tempfile.gettempdir(), f"tabjepa-rendezvous-{uuid.uuid4().hex}"))
        torch.distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store_path.as_uri(),
            timeout=timedelta(seconds=COLLECTIVE_TIMEOUT_SECONDS),
            rank=distributed.rank,
            world_size=distributed.world_size,
            device_id=device if on_gpu else None,
        )
    return distributed


def _train_on_device(specification: RunSpecification, distributed: DistributedContext, report: ReportFunction) -> None:
    run = specification.run
    executor = ThreadPoolExecutor(run.recipe.compute.prefetch + 1)
    batch_source = partial(executor.submit, fetch_batch, specification.batch_provider)  # type: ignore[call-arg]
    reporter = ValidationReporter(report)
    try:
        with _limit_gpu_memory(distributed, run.recipe.compute.gpu_share):
            train_run(run, specification.directory, specification.lease, batch_source, distributed, reporter)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def _limit_gpu_memory(distributed: DistributedContext, gpu_share: float) -> Iterator[None]:
    """Hold a single worker to its share of the GPU's memory, which Ray counts but does not enforce."""
    device = distributed.device
    if device.type != "cuda" or distributed.world_size > 1:
        yield
        return
    context_fraction = CUDA_CONTEXT_BYTES / torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(max(MIN_GPU_MEMORY_FRACTION, gpu_share - context_fraction), device)
    try:
        yield
    finally:  # the next run may reuse this process
        gc.collect()
        torch.cuda.empty_cache()


def _validate_assigned_gpu(device: torch.device) -> None:
    """Raise NoUsableGpuError if torch cannot run on `device`, which Ray has assigned to this worker."""
    detect_gpus().require_gpu(f"Ray assigned this run a GPU on node {ray.util.get_node_ip_address()}", device.index)
