"""Compare the time, memory and scores of `make quickstart` with their targets.

Usage: python -m benchmarks.quickstart OUTPUT_DIRECTORY
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

from tests.support.outcomes import read_metric_rows
from tests.support.processes import REPOSITORY_ROOT, measure_process_tree_memory

TARGET_METRICS = {"MSE / mean predictor's": 0.85, "accuracy": 0.88, "diabetes R²": 0.30}
TARGET_MINUTES = 12
TARGET_GIGABYTES = 6
TARGET_EFFECTIVE_RANK = 10
POLL_INTERVAL_SECONDS = 5


def read_run_metrics(run_directory: Path) -> dict[str, float]:
    """Return a run's value for each of TARGET_METRICS."""
    result = json.loads((run_directory / "result.json").read_text())
    scores = pd.read_csv(run_directory / "scores.csv", index_col="dataset")["score"]
    return {
        "MSE / mean predictor's": result["value_mse"] / result["constant_mse"],
        "accuracy": scores[["iris", "wine", "breast_cancer"]].mean(),
        "diabetes R²": scores["diabetes"],
    }


def run_quickstart(output_directory: Path) -> int:
    """Run `make quickstart`, and return the peak memory of its process tree in bytes."""
    peak_bytes = 0
    with subprocess.Popen(["make", "quickstart", f"OUT={output_directory}"], cwd=REPOSITORY_ROOT) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, measure_process_tree_memory(process.pid))
            time.sleep(POLL_INTERVAL_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    return peak_bytes


def main(output_directory: Path) -> None:
    if output_directory.exists():
        sys.exit(f"{output_directory} exists. Name a new directory, since a resumed study cannot be timed.")
    subprocess.run(["make", "install"], cwd=REPOSITORY_ROOT, check=True)
    start_time = time.monotonic()
    peak_bytes = run_quickstart(output_directory)
    minutes = (time.monotonic() - start_time) / 60
    print(f"\n{minutes:.1f} minutes (target {TARGET_MINUTES})")
    print(f"Peak memory: {peak_bytes / 1e9:.1f} GB (target {TARGET_GIGABYTES})")
    for arm in ("ds", "jepa"):
        run_directories = sorted(output_directory.glob(f"{arm}/seed-*"))
        metrics = pd.DataFrame.from_dict({run.name: read_run_metrics(run) for run in run_directories}, orient="index")
        metrics.loc["mean"] = metrics.mean()
        metrics.loc["target"] = TARGET_METRICS
        print(f"{arm}\n{metrics.round(3)}")
    min_rank = min(row["target_rank"] for run in output_directory.glob("jepa/seed-*") for row in read_metric_rows(run))
    print(f"jepa: minimum effective rank of the target embeddings {min_rank:.1f} (target {TARGET_EFFECTIVE_RANK})")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
