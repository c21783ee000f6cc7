"""Read the parts of a run's directory that must be identical when the run is reproduced."""

import json
from pathlib import Path

TIMING_KEYS = ("seconds", "steps_per_second", "waiting_share", "time")


def read_metric_rows(run_directory: Path) -> list[dict[str, float]]:
    """Return the rows of metrics.jsonl, or none before the first validation."""
    metrics_file = run_directory / "metrics.jsonl"
    if not metrics_file.exists():
        return []
    return [json.loads(line) for line in metrics_file.read_text().splitlines()]


def read_history(run_directory: Path) -> list[dict[str, float]]:
    """Return the rows of metrics.jsonl without their timings."""
    rows = read_metric_rows(run_directory)
    return [{name: value for name, value in row.items() if name not in TIMING_KEYS} for row in rows]


def read_last_step(run_directory: Path) -> int:
    """Return the step of the latest validation, or 0 before the first."""
    return int(max((row["step"] for row in read_metric_rows(run_directory)), default=0))


def read_outcome(run_directory: Path) -> dict[str, object]:
    """Return the bytes of the final and the best weights, and the history."""
    weights = {name: (run_directory / name / "model.safetensors").read_bytes() for name in ("final", "best")}
    return {**weights, "history": read_history(run_directory)}
