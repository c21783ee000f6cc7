"""Measure what data loading costs the training thread at the paper's batch size, with a simulated GPU step.

The simulated step launches as many tiny operations as a step of `ds` does, so it competes for the GIL in the same way.

Usage: python -m benchmarks.data_loader
"""

import statistics
import tempfile
import time
from concurrent.futures import Future
from typing import NamedTuple
from unittest import mock

import torch

from tabjepa.prior.sampling import BatchKey, derive_batch, make_packed_batch
from tabjepa.storage import Location
from tabjepa.study.loading import load_study
from tabjepa.training import data_loader, trainer
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.flops import FlopEstimator
from tabjepa.training.learner import Learner
from tabjepa.training.recipe import Recipe
from tabjepa.training.run_directory import RunDirectory

STEP_COUNT = 200
WARM_UP_STEP_COUNT = 10
IDLE_REPEAT_COUNT = 50
# The number of operations that a step of `ds` launches, and the time that this takes.
OPERATION_COUNT = 3_800
LAUNCH_SECONDS = 0.043
SINGLE_PROCESS = DistributedContext(torch.device("cpu"))


class StepTiming(NamedTuple):
    """When a simulated step started, by `time.perf_counter`, and how long it took."""

    start_time: float
    seconds: float


def simulate_step(weight: torch.Tensor) -> StepTiming:
    """Run OPERATION_COUNT matrix-vector products with `weight`."""
    start_time = time.perf_counter()
    bias = torch.zeros(1)
    for _ in range(OPERATION_COUNT):
        torch.addmv(bias, weight, weight[0])
    return StepTiming(start_time, time.perf_counter() - start_time)


def calibrate_weight() -> torch.Tensor:
    """Return the weight with which a simulated step takes closest to LAUNCH_SECONDS."""
    candidates = [torch.zeros(1, 2**exponent) for exponent in range(8, 18)]
    return min(candidates, key=lambda weight: abs(simulate_step(weight).seconds - LAUNCH_SECONDS))


def measure_preparation_seconds(recipe: Recipe, packed_batches: dict[BatchKey, bytes]) -> float:
    """Return the mean time to unpack and mask a step's tables on this thread."""
    start_time = time.perf_counter()
    for key, packed_batch in packed_batches.items():
        data_loader.prepare_step(derive_batch(key, packed_batch), recipe, key.stream, key.step, SINGLE_PROCESS)
    return (time.perf_counter() - start_time) / len(packed_batches)


def run_simulated_training(
    recipe: Recipe, packed_batches: dict[BatchKey, bytes], weight: torch.Tensor
) -> list[StepTiming]:
    """Run the real trainer and the data loader of a GPU around simulated steps, without validation or checkpoints."""
    timings = []

    def request_batch(key: BatchKey) -> Future[bytes]:
        future: Future[bytes] = Future()
        future.set_result(packed_batches[key])
        return future

    # Plain functions, since a mock's bookkeeping would add to the measured time.
    def accumulate_gradient(*_: object) -> None:
        timings.append(simulate_step(weight))

    def apply_gradient(*_: object) -> torch.Tensor:
        return torch.zeros(2)  # the loss and the gradient's norm

    with (
        tempfile.TemporaryDirectory() as temp_directory,
        mock.patch.object(data_loader, "_should_use_processes", return_value=True),
        mock.patch.multiple(Learner, accumulate_gradient=accumulate_gradient, apply_gradient=apply_gradient),
        mock.patch.object(FlopEstimator, "should_count", lambda _, step, size_features: step == 1),
        mock.patch.object(trainer, "Validator"),
        mock.patch.object(trainer.Trainer, "validate_model"),
        mock.patch.object(trainer.Trainer, "save_checkpoints"),
        mock.patch.object(trainer.Trainer, "_finish_run"),
    ):
        run_directory = RunDirectory(Location.from_address(temp_directory))
        trainer.run_training(recipe, 0, run_directory, request_batch, SINGLE_PROCESS)
    return timings


def main() -> None:
    overrides = [
        "prior.name=scm",
        "compute={threads: 1, micro_batch_cells: 327680}",
        f"stop={{every: {STEP_COUNT + 1}, max_steps: {STEP_COUNT}}}",
    ]
    recipe = load_study("paper", overrides).arms["ds"]
    keys = [BatchKey(recipe.prior, recipe.make_stream(0), step) for step in range(1, STEP_COUNT + 1)]
    packed_batches = {key: make_packed_batch(key) for key in keys}
    torch.set_num_threads(1)
    weight = calibrate_weight()
    idle_seconds = statistics.mean(simulate_step(weight).seconds for _ in range(IDLE_REPEAT_COUNT))
    preparation_seconds = measure_preparation_seconds(recipe, packed_batches)

    *timings, last_timing = run_simulated_training(recipe, packed_batches, weight)[WARM_UP_STEP_COUNT:]
    launch_seconds = statistics.mean(timing.seconds for timing in timings)
    period_seconds = (last_timing.start_time - timings[0].start_time) / len(timings)
    print(f"Preparing a step takes {1000 * preparation_seconds:.1f} ms.")
    print(f"The trainer spends {1000 * (period_seconds - launch_seconds):.2f} ms between steps.")
    print(f"Launches take {1000 * launch_seconds:.0f} ms with the data loader, {1000 * idle_seconds:.0f} ms without.")


if __name__ == "__main__":
    main()
