"""Measure the peak memory of one CPU step of each arm of jobs/paper.yaml, on the largest table.

Usage: python -m benchmarks.memory [KEY=VALUE...]
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from benchmarks.resources import get_peak_gigabytes
from benchmarks.step import SINGLE_PROCESS, make_micro_batches
from tabjepa.study.loading import load_study
from tabjepa.training.distributed import select_dtype
from tabjepa.training.learner import Learner
from tabjepa.training.recipe import Recipe

LARGEST_TABLE_OVERRIDE = "prior={name: scm, batch_size: 1, rows: [1024, 1024], features: [63, 63]}"
TARGET_GIGABYTES = 12


class StepCost(NamedTuple):
    """The time to build a learner and take one step, and the peak memory of the process."""

    seconds: float
    peak_gigabytes: float


def measure_step(recipe: Recipe) -> StepCost:
    start_time = time.perf_counter()
    Learner(recipe, 0, SINGLE_PROCESS).train_step(make_micro_batches(recipe))
    return StepCost(time.perf_counter() - start_time, get_peak_gigabytes())


def main(overrides: list[str]) -> None:
    study = load_study("paper", [LARGEST_TABLE_OVERRIDE, *overrides])
    # Peak memory is per process, so each arm needs a new one.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        for arm, recipe in study.arms.items():
            cost = executor.submit(measure_step, recipe).result()
            dtype = select_dtype(recipe.precision, SINGLE_PROCESS.device)
            print(
                f"{arm}, {dtype}: {recipe.prior.rows[1]:,} x {recipe.prior.features[1] + 1} cells "
                f"in {cost.seconds:.0f} s and {cost.peak_gigabytes:.1f} GB (target {TARGET_GIGABYTES})",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
