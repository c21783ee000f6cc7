"""Run the text benchmark's jobs as Ray tasks. Each carries its table and returns its scores."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from joblib import cpu_count
from ray.exceptions import RayError

from tabjepa.runner.ray.cluster import connect_for_tasks
from tabjepa.telemetry import get_cluster_address
from tabjepa.textbench.grid import BenchmarkJob, CellResult


def run_jobs_on_ray(jobs: Sequence[BenchmarkJob]) -> Iterator[CellResult]:
    """Yield the results of `jobs` in order of completion. If a task fails, each cell of its job gets the error."""
    pending_jobs = deque(jobs)
    running_jobs: dict[Any, BenchmarkJob] = {}
    with connect_for_tasks():
        while pending_jobs or running_jobs:
            max_task_count = _count_task_slots()
            while pending_jobs and len(running_jobs) < max_task_count:
                job = pending_jobs.popleft()
                running_jobs[_run_job.remote(job)] = job
            (result_ref,), _ = ray.wait(list(running_jobs))
            job = running_jobs.pop(result_ref)
            try:
                yield from ray.get(result_ref)
            except RayError as error:
                yield from (CellResult.from_exception(cell, job.split.table.task, error) for cell in job.cells)


@ray.remote(num_cpus=1)
def _run_job(job: BenchmarkJob) -> list[CellResult]:
    return list(job.run_cells())


def _count_task_slots() -> float:
    if get_cluster_address() is None:
        return cpu_count()
    # One task more than fits tells an autoscaler to add a node.
    return ray.cluster_resources().get("CPU", 0) + 1
