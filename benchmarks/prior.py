"""Measure the tables per CPU-second of both versions of `scm`, and of `graph` with and without reuse.

Usage: python -m benchmarks.prior [SUITE OUTPUT_DIRECTORY]

With arguments, it also trains on each prior for the same number of steps, and scores the results on SUITE.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from joblib import cpu_count

from experiments.suite_splits import format_split_means
from tabjepa.prior.sampling import BatchKey, derive_batch, make_packed_batch
from tabjepa.prior.settings import PriorSettings
from tabjepa.randomness import Stream
from tests.support.processes import build_run_command

TABLE_SHAPES = [(128, 10), (1024, 64)]  # rows and features
PRIORS: dict[str, dict[str, Any]] = {
    "scm": {"name": "scm"},
    "scm-1": {"name": "scm", "version": 1},
    "graph": {"name": "graph"},
    "graph-8": {"name": "graph", "reuse": 8},
    "graph-24": {"name": "graph", "reuse": 24},
}
BASE_BATCH_COUNT = 6
STEP_COUNT = 500
SEEDS = [0, 1, 2]


def measure_tables_per_second(settings: dict[str, Any], row_count: int, feature_count: int) -> float:
    """Time the generation of a few base batches, and of every batch that derives from them."""
    prior = PriorSettings(
        **settings,
        rows=(row_count, row_count),
        features=(feature_count, feature_count),
        max_cells=row_count * (feature_count + 1),
    )
    stream = Stream(0)
    make_packed_batch(BatchKey(prior.model_copy(update={"batch_size": 1}), stream, 0))  # triggers the lazy imports
    keys = [BatchKey(prior, stream, step) for step in range(prior.reuse * (2 * prior.reuse + BASE_BATCH_COUNT))]
    table_count = 0
    start_time = time.process_time()
    for index in range(BASE_BATCH_COUNT):
        base_key = BatchKey(prior, stream, prior.reuse + index)
        base_batch = make_packed_batch(base_key)
        table_count += sum(len(derive_batch(key, base_batch)) for key in keys if key.base_key == base_key)
    return table_count / (time.process_time() - start_time)


def compare_scores(suite_directory: Path, output_directory: Path) -> None:
    """Train the arm `ds` of `small` on each prior, and print its scores."""
    overrides = [
        "arms.ds=false",
        "arms.jepa=false",
        *(f"arms.{name}.prior={json.dumps(settings)}" for name, settings in PRIORS.items()),
        f"seeds={SEEDS}",
        f"stop={{max_steps: {STEP_COUNT}, patience: 99}}",
        "validation.batches=2",
        "checkpoints.score_every=99999",
        f"cluster.prior_actors={cpu_count()}",  # the trainer mostly waits for `graph`, so it needs no core
        f"scoring={{suite: {suite_directory}, protocol: fair, rows: 256, features: 12, baselines: []}}",
    ]
    command = build_run_command("small.yaml", output_directory, *overrides, local=True)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    for name in PRIORS:
        score_files = [output_directory / name / f"seed-{seed}/scores.csv" for seed in SEEDS]
        print(f"ds after {STEP_COUNT} steps on {name}: {format_split_means(score_files, suite_directory)}")
        for file in score_files:
            print(f"  {file.parent.name}: {format_split_means([file], suite_directory)}")


def main(directories: list[Path]) -> None:
    for row_count, feature_count in TABLE_SHAPES:
        rates = [
            f"{name} {measure_tables_per_second(settings, row_count, feature_count):.1f}"
            for name, settings in PRIORS.items()
        ]
        print(f"{row_count} x {feature_count}, tables per CPU-second: {', '.join(rates)}", flush=True)
    if directories:
        compare_scores(*directories)


if __name__ == "__main__":
    main([Path(argument).absolute() for argument in sys.argv[1:]])
