"""Compare the tuning of jobs/optimizers.yaml with a grid search that runs each of its trials to the end.

Usage: python -m experiments.tuning SUITE OUTPUT_DIRECTORY
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tabjepa.study.loading import load_study
from tests.support.outcomes import read_history
from tests.support.processes import REPOSITORY_ROOT, build_run_command

STUDY_FILE = "optimizers.yaml"
LEARNING_RATE_KEY = "optimizer.learning_rate"


def run_tuned_study(study_directory: Path, suite: str) -> None:
    scoring = f"scoring={{suite: {suite}, protocol: fair, rows: 256, features: 12, splits: 1}}"
    subprocess.run(build_run_command(STUDY_FILE, study_directory, scoring, local=True), check=True)


def run_grid_study(study_directory: Path, learning_rates: list[float], seed: int) -> None:
    """Train each arm at each of `learning_rates`, with the trials' `seed` and minimal scoring."""
    overrides = [
        f"seeds=[{seed}]",
        f"validation.seed={seed}",
        "search=null",
        "contrast=null",
        "scoring={rows: 16, test_rows: 8, features: 2, splits: 1, baselines: []}",
        f"grid.{LEARNING_RATE_KEY}={learning_rates}",
    ]
    command = build_run_command(STUDY_FILE, study_directory, *overrides, local=True)
    # A run that diverges fails the command, but is a valid result.
    subprocess.run(command, stdout=subprocess.DEVNULL, check=False)


def read_arm_records(study_directory: Path) -> dict[str, Any]:
    return json.loads((study_directory / "study.json").read_text())["arms"]


def report_arm(arm: str, tuned_directory: Path, grid_directory: Path, seed: int) -> None:
    """Print the FLOPs that tuning took, and how far its learning rate is from the grid's best."""
    mse_by_rate = {}
    grid_flops = 0
    for name, record in read_arm_records(grid_directory).items():
        if name.startswith(arm):
            last_validation = read_history(grid_directory / name / f"seed-{seed}")[-1]
            mse_by_rate[record["recipe"]["optimizer"]["learning_rate"]] = last_validation["value_mse"]
            grid_flops += last_validation["flops"]
    tuning_flops = sum(read_history(trial)[-1]["flops"] for trial in tuned_directory.glob(f"_tuning/{arm}.*/seed-*"))
    seed_errors = [read_history(run)[-1]["value_mse"] for run in tuned_directory.glob(f"{arm}/seed-*")]
    selected_rate = read_arm_records(tuned_directory)[arm]["winner"][LEARNING_RATE_KEY]
    best_rate = min(mse_by_rate, key=mse_by_rate.get)
    regret = mse_by_rate[selected_rate] - mse_by_rate[best_rate]
    print(f"{arm}: tuning took {tuning_flops / grid_flops:.1%} of the grid's FLOPs")
    print("  MSE by learning rate: " + ", ".join(f"{rate:g}: {mse:.4f}" for rate, mse in mse_by_rate.items()))
    print(f"  tuning selected {selected_rate:g}, whose MSE is {regret:.4f} above that of the best, {best_rate:g}")
    print(f"  the standard deviation between seeds is {np.std(seed_errors, ddof=1):.4f}")


def main(suite: str, output_directory: Path) -> None:
    tuned_directory = output_directory / "tuned"
    grid_directory = output_directory / "grid"
    run_tuned_study(tuned_directory, suite)
    search = load_study(REPOSITORY_ROOT / "jobs" / STUDY_FILE).searches["muon"]
    run_grid_study(grid_directory, [values[LEARNING_RATE_KEY] for values in search.trial_values], search.seed)
    for arm in read_arm_records(tuned_directory):
        report_arm(arm, tuned_directory, grid_directory, search.seed)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
