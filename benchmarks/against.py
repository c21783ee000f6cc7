"""Time a training step of this checkout against that of an earlier commit, alternating between them on one thread.

Usage: python -m benchmarks.against COMMIT
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.checkouts import extract_commit
from tests.support.processes import REPOSITORY_ROOT

WORKER_SCRIPT = Path(__file__).with_name("against_worker.py")
STUDY_ARMS = [("smoke", "ds"), ("quickstart", "ds"), ("quickstart", "jepa"), ("fast", "fast")]
ROUND_COUNT = 31  # the first is a warm-up
STEPS_PER_ROUND = 4


class RoundResult(NamedTuple):
    """The mean time of a round's steps, and the SHA-256 of the weights after them."""

    step_seconds: float
    weights_digest: str


def start_worker(checkout: Path, study: str, arm: str) -> subprocess.Popen[str]:
    """Start a process that trains `arm` with the code in `checkout`."""
    command = [sys.executable, "-P", WORKER_SCRIPT, study, arm, str(STEPS_PER_ROUND)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    )


def run_round(worker: subprocess.Popen[str]) -> RoundResult:
    """Make `worker` take STEPS_PER_ROUND steps, and wait for its result."""
    worker.stdin.write("\n")
    line = worker.stdout.readline()
    if not line:
        sys.exit(f"A worker exited with code {worker.wait()}")
    step_seconds, weights_digest = line.split()
    return RoundResult(float(step_seconds), weights_digest)


def compare_arm(baseline_checkout: Path, study: str, arm: str) -> None:
    """Print the ratio of the two checkouts' step times, and whether they reach identical weights."""
    baseline_results = []
    current_results = []
    with (
        start_worker(baseline_checkout, study, arm) as baseline_worker,
        start_worker(REPOSITORY_ROOT, study, arm) as current_worker,
    ):
        order = [(current_worker, current_results), (baseline_worker, baseline_results)]
        for _ in range(ROUND_COUNT):
            for worker, results in order:
                results.append(run_round(worker))
            order.reverse()
    pairs = zip(baseline_results[1:], current_results[1:], strict=True)
    ratios = [current.step_seconds / baseline.step_seconds for baseline, current in pairs]
    lower_quartile, median, upper_quartile = statistics.quantiles(ratios)
    milliseconds = 1000 * statistics.median(result.step_seconds for result in current_results)
    is_identical = baseline_results[-1].weights_digest == current_results[-1].weights_digest
    print(
        f"{study} {arm}: {milliseconds:.0f} ms, {median:.3f} of the baseline's time "
        f"(quartiles {lower_quartile:.3f}-{upper_quartile:.3f}); "
        f"{'identical' if is_identical else 'different'} weights after {ROUND_COUNT * STEPS_PER_ROUND} steps",
        flush=True,
    )


def main(commit: str) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        baseline_checkout = extract_commit(commit, Path(temp_directory))
        for study, arm in STUDY_ARMS:
            compare_arm(baseline_checkout, study, arm)


if __name__ == "__main__":
    main(sys.argv[1])
