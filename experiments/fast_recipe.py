"""Compare `fast` with `ds` and the baselines at equal training time.

Usage: python -m experiments.fast_recipe SUITE OUTPUT_DIRECTORY

It trains the runs of jobs/fast.yaml that OUTPUT_DIRECTORY lacks: `ds` alone for 15 minutes, then three seeds of `fast`
concurrently for 15 more. Sharing the machine is a disadvantage for `fast`, in both its score and its time.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from experiments.suite_splits import compute_split_means, format_split_means
from experiments.untrained import save_untrained_checkpoint
from tabjepa.storage import Location
from tabjepa.training.run_directory import RunDirectory
from tests.support.processes import TABJEPA_COMMAND, build_run_command

SEEDS = [0, 1, 2]
TARGET_TIME_FRACTION = 0.25


@dataclass(frozen=True)
class Scorer:
    """Scores models on a suite, and caches their score files under `output_directory`."""

    suite_directory: Path
    output_directory: Path

    def score_model(self, model: str | Path | Location, label: str) -> Path:
        """Return the score file of `model`, a baseline or a checkpoint. It is computed once for each `label`."""
        score_file = self.output_directory / "_suite" / f"{label}.csv"
        if not score_file.exists():
            options = ["--protocol=fair", "--rows=256", "--features=12", f"--suite={self.suite_directory}"]
            command = [*TABJEPA_COMMAND, "score", str(model), *options, f"--out={score_file}"]
            subprocess.run(command, check=True, capture_output=True)
        return score_file

    def compute_test_means(self, model: str | Path | Location, label: str) -> dict[str, float]:
        """Return each metric's mean over the suite's `test` split."""
        return compute_split_means([self.score_model(model, label)], self.suite_directory)["test"]


def train_run(output_directory: Path, arm: str, seed: int) -> Path:
    """Train one run as a separate study, and return the run's directory."""
    study_directory = output_directory / f"{arm}-{seed}"
    other_arm = "ds" if arm == "fast" else "fast"
    overrides = [f"arms.{other_arm}=false", f"seeds=[{seed}]", "scoring.baselines=[]"]
    command = build_run_command("fast.yaml", study_directory, *overrides, local=True)
    subprocess.run(command, check=True, capture_output=True)
    return study_directory / arm / f"seed-{seed}"


def read_result(run_directory: Path) -> dict[str, Any]:
    return json.loads((run_directory / "result.json").read_text())


def report_time_to_match(scorer: Scorer, ds_run: Path, fast_run: Path) -> None:
    """Print the first snapshot of `fast_run` whose test metrics all reach the final ones of `ds_run`."""
    ds_means = scorer.compute_test_means(ds_run / "final", "ds")
    ds_seconds = read_result(ds_run)["seconds"]
    run_directory = RunDirectory(Location.from_address(fast_run))
    for validation in run_directory.read_history():
        step = int(validation["step"])
        means = scorer.compute_test_means(run_directory.get_snapshot_directory(step), f"step-{step}")
        if all(means[metric] >= ds_mean for metric, ds_mean in ds_means.items()):
            print(
                f"fast reaches the final test scores of ds by step {step}, after {validation['seconds']:.0f} s: "
                f"{validation['seconds'] / ds_seconds:.3f} of the time of ds (target {TARGET_TIME_FRACTION})"
            )
            return
    print("fast never reaches the final test scores of ds")


def main(suite_directory: Path, output_directory: Path) -> None:
    ds_run = train_run(output_directory, "ds", seed=0)
    with ThreadPoolExecutor(len(SEEDS)) as executor:
        fast_runs = list(executor.map(partial(train_run, output_directory, "fast"), SEEDS))
    untrained_checkpoint = save_untrained_checkpoint(fast_runs[0] / "final", output_directory)
    scorer = Scorer(suite_directory, output_directory)
    score_files_by_model = {
        "linear": [scorer.score_model("linear", "linear")],
        "histgb": [scorer.score_model("histgb", "histgb")],
        "ds": [scorer.score_model(ds_run / "final", "ds")],
        "fast, untrained": [scorer.score_model(untrained_checkpoint, "untrained")],
        "fast": [scorer.score_model(run / "final", f"fast-{run.name}") for run in fast_runs],
    }
    for name, score_files in score_files_by_model.items():
        print(f"{name:16} {format_split_means(score_files, suite_directory)}", flush=True)
    for run in (ds_run, *fast_runs):
        result = read_result(run)
        print(f"{run.parent.name}/{run.name}: {result['steps']} steps in {result['seconds']:.0f} s")
    report_time_to_match(scorer, ds_run, fast_runs[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())
