"""Measure the cost of many tiny runs on a private Ray cluster, with MLflow and `cluster.reuse_processes`.

Usage:
    python -m benchmarks.many_runs start COMMIT        the fixed cost of a run
    python -m benchmarks.many_runs all OUT             1,000 runs in one submission, and the driver's memory
    python -m benchmarks.many_runs again OUT COMMIT    resubmitting that finished study

COMMIT is an earlier commit, which is timed too. OUT is the study's directory.
"""

import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.checkouts import extract_commit
from tests.support.processes import REPOSITORY_ROOT, TABJEPA_COMMAND

SEED_COUNT = 500
RUN_COUNT = 2 * SEED_COUNT  # the study has two arms
FIXED_COST_SEED_COUNT = 4
WINDOW_RUN_COUNT = 20
POLL_INTERVAL_SECONDS = 2
OVERRIDES = ("stop.max_steps=10", "scoring.rows=32", "scoring.features=4", "validation.batches=1")
RESULT_PATTERN = "*/seed-*/result.json"


class DriverSample(NamedTuple):
    """The time at which a run's result was first seen, and the driver's resident memory then."""

    timestamp: float
    memory_bytes: int


def build_command(checkout: Path, study_directory: Path, seed_count: int, *options: str) -> list[str]:
    """Return the `tabjepa run` command, whose working directory must be `checkout`."""
    overrides = [f"seeds={list(range(seed_count))}", *OVERRIDES]
    # A commit without this setting always reuses processes.
    if "reuse_processes" in (checkout / "tabjepa/study/settings.py").read_text():
        overrides.append("cluster.reuse_processes=true")
    set_options = [f"--set={override}" for override in overrides]
    return [*TABJEPA_COMMAND, "run", "jobs/smoke.yaml", "--out", str(study_directory), *set_options, *options]


def run_study(checkout: Path, study_directory: Path, seed_count: int, *options: str) -> float:
    """Run the study with the code in `checkout`, and return the seconds that it took."""
    command = build_command(checkout, study_directory, seed_count, *options)
    start_time = time.monotonic()
    subprocess.run(command, cwd=checkout, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start_time


def measure_fixed_costs(checkout: Path) -> list[float]:
    """Return the seconds between the results of consecutive runs, minus the training time of the second."""
    with tempfile.TemporaryDirectory() as temp_directory:
        study_directory = Path(temp_directory, "study")
        run_study(checkout, study_directory, FIXED_COST_SEED_COUNT, "--set=cluster.concurrent_runs=1")
        result_files = sorted(study_directory.glob(RESULT_PATTERN), key=lambda file: file.stat().st_mtime)
        return [
            file.stat().st_mtime - previous_file.stat().st_mtime - json.loads(file.read_text())["seconds"]
            for previous_file, file in itertools.pairwise(result_files)
        ]


def report_fixed_cost(commit: str) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        checkouts = {commit: extract_commit(commit, Path(temp_directory)), "current": REPOSITORY_ROOT}
        for name, checkout in checkouts.items():
            costs = measure_fixed_costs(checkout)
            print(f"{name}: {statistics.median(costs):.2f} s/run ({min(costs):.2f} to {max(costs):.2f})", flush=True)


def report_large_submission(study_directory: Path) -> None:
    start_time = time.monotonic()
    samples: list[DriverSample] = []  # one for each finished run
    command = build_command(REPOSITORY_ROOT, study_directory, SEED_COUNT)
    with psutil.Popen(command, cwd=REPOSITORY_ROOT, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            finished_count = len(list(study_directory.glob(RESULT_PATTERN)))
            sample = DriverSample(time.monotonic(), driver.memory_info().rss)
            samples += [sample] * (finished_count - len(samples))
            time.sleep(POLL_INTERVAL_SECONDS)
    minutes = (time.monotonic() - start_time) / 60
    scored_count = len(list(study_directory.glob("*/seed-*/scores.csv")))
    print(f"Exit code {driver.returncode}, {scored_count} runs scored in {minutes:.1f} minutes")
    for last_run in (2 * WINDOW_RUN_COUNT, RUN_COUNT // 2, RUN_COUNT):
        window_start = samples[last_run - 1 - WINDOW_RUN_COUNT]
        window_end = samples[last_run - 1]
        run_seconds = (window_end.timestamp - window_start.timestamp) / WINDOW_RUN_COUNT
        print(
            f"Runs {last_run - WINDOW_RUN_COUNT + 1}-{last_run}: {run_seconds:.1f} s/run, "
            f"driver memory {window_end.memory_bytes / 1e6:.0f} MB"
        )


def report_resubmission(study_directory: Path, commit: str) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        baseline_checkout = extract_commit(commit, Path(temp_directory, "checkout"))
        study_copy = shutil.copytree(study_directory, Path(temp_directory, "copy"))
        # An earlier commit may not read this study.json, so the copy gets one that the commit wrote for the same arms.
        template_directory = Path(temp_directory, "template")
        run_study(baseline_checkout, template_directory, 1, "--local")
        manifest = json.loads((template_directory / "study.json").read_text())
        manifest["id"] = json.loads((study_directory / "study.json").read_text())["id"]
        (study_copy / "study.json").write_text(json.dumps(manifest))
        baseline_seconds = run_study(baseline_checkout, study_copy, SEED_COUNT)
        seconds = run_study(REPOSITORY_ROOT, study_directory, SEED_COUNT)
    print(f"{commit}: {baseline_seconds:.1f} s; current: {seconds:.1f} s; ratio {seconds / baseline_seconds:.2f}")


def main(arguments: list[str]) -> None:
    match arguments:
        case ["start", commit]:
            report_fixed_cost(commit)
        case ["all", study_directory]:
            report_large_submission(Path(study_directory).absolute())
        case ["again", study_directory, commit]:
            report_resubmission(Path(study_directory).absolute(), commit)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
