"""The choice of `compute.gpu_share`. Runs on one GPU take turns, so each gains only the time that the others idle."""

import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from tabjepa.training.flops import FlopCounter

# The GPU memory that a process holds in addition to torch's allocations.
CUDA_CONTEXT_BYTES = 6e8
MAX_RUNS_PER_GPU = 8
MEMORY_SAFETY_FACTOR = 1.2
MIN_UTILIZATION = 1e-9

# Without a GPU, the estimate assumes an H100 and a typical host that launches its kernels.
ASSUMED_GPU_BYTES = 80e9
ASSUMED_FLOPS_PER_SECOND = 2e14
ASSUMED_KERNEL_SECONDS = 2e-6
ASSUMED_LAUNCH_SECONDS = 1e-5


def propose_gpu_share(run_steps: Callable[[], object], device: torch.device, peak_bytes: float) -> float:
    """Return the `compute.gpu_share` that would keep a GPU busy.

    Args:
        run_steps: A function that takes a few training steps, and waits for them to finish.
        device: The device of those steps. On a CPU, the result is an estimate for an H100.
        peak_bytes: The peak memory use of one run.
    """
    if device.type == "cuda":
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory
        return compute_gpu_share(_measure_utilization(run_steps), peak_bytes, gpu_bytes)
    with FlopCounter() as counter:
        run_steps()
    busy_seconds = counter.flops / ASSUMED_FLOPS_PER_SECOND + counter.operation_count * ASSUMED_KERNEL_SECONDS
    launch_seconds = counter.operation_count * ASSUMED_LAUNCH_SECONDS
    return compute_gpu_share(busy_seconds / launch_seconds, peak_bytes, ASSUMED_GPU_BYTES)


def compute_gpu_share(utilization: float, peak_bytes: float, gpu_bytes: float) -> float:
    """Return the smallest share of a GPU at which the runs on it fit in both its idle time and its memory.

    Args:
        utilization: The fraction of the time in which one run keeps the GPU busy.
        peak_bytes: The peak memory use of one run.
        gpu_bytes: The GPU's memory.

    Returns:
        The reciprocal of a power of two, which Ray sums without rounding errors.
    """
    runs_by_time = 1 / max(utilization, MIN_UTILIZATION)
    runs_by_memory = gpu_bytes / (MEMORY_SAFETY_FACTOR * peak_bytes + CUDA_CONTEXT_BYTES)
    run_count = max(1, int(min(MAX_RUNS_PER_GPU, runs_by_time, runs_by_memory)))
    return 2.0 ** -(run_count.bit_length() - 1)


def _measure_utilization(run_steps: Callable[[], object]) -> float:
    """Return the fraction of the time in which a CUDA kernel runs."""
    # The profiler slows the host, so the total time is measured without it.
    start_time = time.perf_counter()
    run_steps()
    total_seconds = time.perf_counter() - start_time
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run_steps()
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    if not kernels:
        return 1.0
    kernel_seconds = sum(event.time_range.elapsed_us() for event in kernels) / 1e6
    return kernel_seconds / total_seconds
