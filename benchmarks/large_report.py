"""Time the report of 30 arms by 34 seeds, which are noisy copies of one run of a finished `smoke` study.

Usage: python -m benchmarks.large_report STUDY_DIRECTORY OUTPUT_DIRECTORY
"""

import copy
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.processes import TABJEPA_COMMAND

GAIN_PER_ARM = 0.001
RUN_NOISE_STD = 0.005
DATASET_NOISE_STD = 0.01


def copy_run_with_gain(source: Path, destination: Path, gain: float, rng: np.random.Generator) -> None:
    """Copy a run without its weights, and improve its scores and its validation error by about `gain`."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("*.safetensors", "snapshots"))
    scores = pd.read_csv(destination / "scores.csv")
    scores["score"] += gain + rng.normal(0, DATASET_NOISE_STD, len(scores))
    scores.to_csv(destination / "scores.csv", index=False)
    history = pd.read_json(destination / "metrics.jsonl", lines=True)
    history["value_mse"] -= gain * np.arange(1, len(history) + 1)
    history.to_json(destination / "metrics.jsonl", orient="records", lines=True)


def write_large_study(study_directory: Path, output_directory: Path, arm_count: int = 30, seed_count: int = 34) -> Path:
    """Write a study whose runs derive from `ds/seed-0` of `study_directory`, and return `output_directory`."""
    rng = np.random.default_rng(0)
    manifest = json.loads((study_directory / "study.json").read_text())
    template_arm = manifest["arms"]["ds"] | {"seeds": list(range(seed_count))}
    manifest["arms"] = {}
    shutil.copytree(study_directory / "_baselines", output_directory / "_baselines")
    for arm_index in range(arm_count):
        name = f"synthetic-{arm_index}"
        arm = copy.deepcopy(template_arm)
        arm["recipe"]["optimizer"]["learning_rate"] = (arm_index + 1) / 1000
        manifest["arms"][name] = arm
        for seed in range(seed_count):
            gain = GAIN_PER_ARM * arm_index + rng.normal(0, RUN_NOISE_STD)
            copy_run_with_gain(study_directory / "ds/seed-0", output_directory / name / f"seed-{seed}", gain, rng)
    (output_directory / "study.json").write_text(json.dumps(manifest))
    return output_directory


def main(study_directory: Path, output_directory: Path) -> None:
    write_large_study(study_directory, output_directory)
    start_time = time.perf_counter()
    subprocess.run([*TABJEPA_COMMAND, "report", output_directory], check=True)
    seconds = time.perf_counter() - start_time
    report_bytes = (output_directory / "report.html").stat().st_size
    print(f"{seconds:.0f} s, {report_bytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
