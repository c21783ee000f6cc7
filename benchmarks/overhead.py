"""Compare the steady-state speed under Ray and MLflow with that of `--local`, and count the batches generated.

Usage: python -m benchmarks.overhead
"""

import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import harmonic_mean

from tests.support.outcomes import read_metric_rows, read_outcome
from tests.support.processes import build_run_command

STEP_COUNT = 600
VALIDATION_INTERVAL_STEPS = 100
VALIDATION_BATCH_COUNT = 4
TARGET_SPEED_RATIO = 0.9
ARMS = ("ds", "narrow", "shallow")
# A shared machine's speed drifts by more than the overhead, so the backends alternate in an order that cancels a trend.
BACKEND_ORDER = ("local", "ray", "ray", "local") * 2
OVERRIDES = (
    f"stop.max_steps={STEP_COUNT}",
    f"stop.every={VALIDATION_INTERVAL_STEPS}",
    "stop.patience=99",
    f"validation.batches={VALIDATION_BATCH_COUNT}",
    "checkpoints.score_every=99999",
    # The added arms only have to request the same tables as `ds`.
    "arms.jepa=false",
    "arms.narrow.model.width=16",
    "arms.shallow.model.layers=1",
    "cluster.concurrent_runs=1",  # as with --local
    "scoring={baselines: [], splits: 1, rows: 64, features: 4}",
)
CACHE_LOG_PATTERN = r"(\d+) batches generated for (\d+) requests"


def read_steps_per_second(run_directory: Path) -> float:
    """Return the speed between the first and the last validation, which includes all overhead except startup."""
    timestamps = [row["time"] for row in read_metric_rows(run_directory)]
    return (STEP_COUNT - VALIDATION_INTERVAL_STEPS) / (timestamps[-1] - timestamps[0])


def format_speeds(speeds: list[float]) -> str:
    return f"{harmonic_mean(speeds):.1f} steps/s ({min(speeds):.1f}-{max(speeds):.1f})"


def main() -> None:
    speeds = defaultdict(list)
    outcomes = defaultdict(list)
    for backend in BACKEND_ORDER:
        with tempfile.TemporaryDirectory() as study_directory:
            command = build_run_command("small.yaml", study_directory, *OVERRIDES, local=backend == "local")
            log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
            for arm in ARMS:
                run_directory = Path(study_directory, arm, "seed-0")
                speeds[arm, backend].append(read_steps_per_second(run_directory))
                outcomes[arm].append(read_outcome(run_directory))
        if backend == "ray":
            generated_count, request_count = re.findall(CACHE_LOG_PATTERN, log)[0]
            distinct_count = STEP_COUNT + VALIDATION_BATCH_COUNT
            print(f"Batches: {request_count} requested, {distinct_count} distinct, {generated_count} generated")
    for arm in ARMS:
        local_speeds = speeds[arm, "local"]
        ray_speeds = speeds[arm, "ray"]
        speed_ratio = harmonic_mean(ray_speeds) / harmonic_mean(local_speeds)
        is_identical = all(outcome == outcomes[arm][0] for outcome in outcomes[arm])
        print(
            f"{arm}: {format_speeds(local_speeds)} with --local, {format_speeds(ray_speeds)} under Ray and MLflow: "
            f"{speed_ratio:.0%} (target {TARGET_SPEED_RATIO:.0%}); "
            f"the weights are {'identical' if is_identical else 'DIFFERENT'}"
        )


if __name__ == "__main__":
    main()
