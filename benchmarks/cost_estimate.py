"""Compare the estimates of `plan --measure` with the time and memory of `run --local`, for three studies.

Usage: python -m benchmarks.cost_estimate
"""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks.resources import MAXRSS_UNIT_BYTES
from tabjepa.preflight.cost import estimate_cost
from tabjepa.study.loading import load_study
from tests.support.processes import REPOSITORY_ROOT, build_run_command

OVERRIDES_BY_STUDY = {
    "small.yaml": ["stop={max_steps: 400, patience: 99}"],
    "fast.yaml": ["arms.ds=false", "stop.max_steps=400"],
    "replica.yaml": [
        "arms={jepa: false, predictor-read: false}",
        "stop.max_steps=40",
        "compute.threads=1",
        "prior={name: scm, rows: [32, 128], features: [1, 12]}",
        "scoring={suite: builtin, rows: 64, features: 8}",
    ],
}


class StudyCost(NamedTuple):
    """The total time of a study's training and scoring, and its peak resident memory."""

    seconds: float
    peak_bytes: int


def estimate_study_cost(study_file: str, overrides: list[str]) -> StudyCost:
    study = load_study(REPOSITORY_ROOT / "jobs" / study_file, overrides)
    estimates = [estimate_cost(run, study.settings.scoring) for run in study.runs]
    return StudyCost(
        seconds=sum(estimate.training_seconds + estimate.scoring_seconds for estimate in estimates),
        peak_bytes=max(estimate.peak_bytes for estimate in estimates),
    )


def measure_study_cost(study_file: str, overrides: list[str]) -> StudyCost:
    with tempfile.TemporaryDirectory() as study_directory:
        command = build_run_command(study_file, study_directory, *overrides, local=True)
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if wait_status:
        sys.exit(f"{study_file} failed with exit code {os.waitstatus_to_exitcode(wait_status)}")
    return StudyCost(seconds, usage.ru_maxrss * MAXRSS_UNIT_BYTES)


def main() -> None:
    for study_file, study_overrides in OVERRIDES_BY_STUDY.items():
        overrides = [*study_overrides, "scoring.baselines=[]"]
        estimated = estimate_study_cost(study_file, overrides)
        measured = measure_study_cost(study_file, overrides)
        print(
            f"{study_file}: {estimated.seconds:.0f} s estimated, {measured.seconds:.0f} s measured "
            f"({estimated.seconds / measured.seconds - 1:+.0%})\n"
            f"  {estimated.peak_bytes / 1e9:.2f} GB estimated, {measured.peak_bytes / 1e9:.2f} GB measured "
            f"({estimated.peak_bytes / measured.peak_bytes - 1:+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
