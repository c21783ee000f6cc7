"""Time a training step of `replica` on one GPU: the tuned path, the plain path, and stock modules in bf16 and fp32.

Usage: python -m benchmarks.gpu [KEY=VALUE...]

The arguments are overrides of the study. It needs none of pytest, Ray and MLflow.
"""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from tabjepa.prior.process_pool import PriorProcessPool
from tabjepa.study.loading import load_study
from tabjepa.training.data_loader import BatchSource, PreparedStep, iterate_batches
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.learner import Learner
from tabjepa.training.oom_fallback import apply_memory_settings
from tabjepa.training.recipe import Recipe
from tabjepa.training.tuned_path import enable_tuned_path
from tests.support.stock_replica import build_stock_learner

SINGLE_GPU = DistributedContext(torch.device("cuda"))
ARMS = ("ds", "jepa")
STEP_NUMBERS = range(10_001, 10_065)  # past the warm-up of the masks
WARM_UP_STEP_COUNT = 16
GRADIENT_STEP_COUNT = 4


def measure_startup_seconds(recipe: Recipe) -> float:
    """Return the time of the check at a run's start, which compiles the tuned path."""
    start_time = time.perf_counter()
    if enable_tuned_path(Learner(recipe, 0, SINGLE_GPU)) is not None:
        print("The check failed, so a run would not take the tuned path that is timed below.", flush=True)
    return time.perf_counter() - start_time


def measure_compilation(recipe: Recipe, cache_directory: str) -> list[float]:
    """Return the startup seconds in a new process with an empty cache, and then in another with that cache."""
    environment = {"TORCHINDUCTOR_CACHE_DIR": cache_directory, "TRITON_CACHE_DIR": f"{cache_directory}/triton"}
    seconds = []
    for _ in range(2):
        with ProcessPoolExecutor(1, env=environment) as executor:
            seconds.append(executor.submit(measure_startup_seconds, recipe).result())
    return seconds


def build_learners(recipe: Recipe) -> dict[str, Learner]:
    """Return a learner for each variant, all with the same initial weights. The first is the reference."""
    fp32_recipe = recipe.model_copy(update={"precision": "fp32"})
    bf16_recipe = recipe.model_copy(update={"precision": "bf16"})
    learners = {
        "stock fp32": build_stock_learner(fp32_recipe, SINGLE_GPU),
        "stock bf16": build_stock_learner(bf16_recipe, SINGLE_GPU),
        "plain bf16": Learner(bf16_recipe, 0, SINGLE_GPU),
        "tuned bf16": Learner(bf16_recipe, 0, SINGLE_GPU),
    }
    learners["tuned bf16"].set_tuned_path(True)
    return learners


def measure_gradient_errors(learners: dict[str, Learner], steps: list[PreparedStep]) -> dict[str, float]:
    """Return each learner's largest relative error over `steps`, against the first learner's gradient."""
    errors: dict[str, list[torch.Tensor]] = {name: [] for name in learners}
    expected = next(iter(learners.values())).gradient
    for step in steps:
        for name, learner in learners.items():
            learner.accumulate_gradient(step.batches)
            errors[name].append((learner.gradient - expected).norm() / expected.norm())
    return {name: float(torch.stack(values).max()) for name, values in errors.items()}  # NaN propagates


def measure_step_milliseconds(learner: Learner, steps: Iterable[PreparedStep]) -> float:
    """Return the mean wall-clock time of a step, including any wait for `steps`."""
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    metrics = [learner.train_step(step.batches) for step in steps]
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start_time
    for step_metrics in metrics:
        learner.read_metrics(step_metrics)  # raises if a loss or a gradient is not finite
    return 1000 * seconds / len(metrics)


def report_arm(arm: str, recipe: Recipe, source: BatchSource) -> None:
    """Print each variant's step time, gradient error and peak memory."""
    generate_steps = partial(iterate_batches, source, recipe, recipe.make_stream(0), STEP_NUMBERS, SINGLE_GPU)
    steps = list(generate_steps())
    cell_count = sum(batch.cells.values.numel() for step in steps for batch in step.batches) / len(steps)
    learners = build_learners(recipe)
    errors = measure_gradient_errors(learners, steps[:GRADIENT_STEP_COUNT])
    print(f"\n{arm}: {len(steps)} steps of {cell_count:,.0f} cells on average")
    print("variant        preloaded   vs. stock bf16   with data generation  gradient error  peak memory")
    preloaded_milliseconds = {}
    memory_bytes = {}
    for name, learner in learners.items():
        measure_step_milliseconds(learner, steps[:WARM_UP_STEP_COUNT])
        torch.cuda.reset_peak_memory_stats()
        preloaded_milliseconds[name] = measure_step_milliseconds(learner, steps[WARM_UP_STEP_COUNT:])
        memory_bytes[name] = torch.cuda.max_memory_allocated()
    for name, learner in learners.items():
        print(
            f"{name} {preloaded_milliseconds[name]:10.1f} ms "
            f"{preloaded_milliseconds['stock bf16'] / preloaded_milliseconds[name]:15.2f}x "
            f"{measure_step_milliseconds(learner, generate_steps()):19.1f} ms "
            f"{errors[name]:15.2%} {memory_bytes[name] / 1e9:9.1f} GB",
            flush=True,
        )


def main(overrides: list[str]) -> None:
    if not torch.cuda.is_available():
        sys.exit("No CUDA GPU is available")
    start_time = time.perf_counter()
    study = load_study("replica", overrides)
    recipes = {arm: apply_memory_settings(study.arms[arm], SINGLE_GPU.device) for arm in ARMS}
    process_count = max(1, cpu_count() - 1 - recipes["ds"].compute.threads)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {process_count} processes for the prior")
    with contextlib.ExitStack() as stack:
        cache_directory = stack.enter_context(tempfile.TemporaryDirectory())
        # The graphs of `jepa` include those of `ds`.
        cold_seconds, cached_seconds = measure_compilation(recipes["jepa"], cache_directory)
        print(f"Compiling and checking jepa: {cold_seconds:.0f} s cold, {cached_seconds:.0f} s cached", flush=True)
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache_directory, TRITON_CACHE_DIR=f"{cache_directory}/triton")
        prior_pool = stack.enter_context(contextlib.closing(PriorProcessPool(process_count)))
        request_executor = stack.enter_context(ThreadPoolExecutor(process_count))
        for arm, recipe in recipes.items():
            report_arm(arm, recipe, partial(request_executor.submit, prior_pool.generate_batch))
    print(f"\nThe benchmark took {(time.perf_counter() - start_time) / 60:.1f} minutes")


if __name__ == "__main__":
    main(sys.argv[1:])
