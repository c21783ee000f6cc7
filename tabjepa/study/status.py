"""The status of a run, which is read from the study directory alone."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tabjepa.errors import InputError
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.specification import Run, RunId
from tabjepa.training.early_stopping import ValidationMetrics, count_remaining_patience
from tabjepa.training.run_directory import RunDirectory

RunState = Literal["waiting", "running", "stopped", "scoring", "done", "failed"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunStatus:
    """The progress of one run. The fields are the keys of `tabjepa status --json`.

    Metrics are None before the first validation.

    Attributes:
        run: The string form of the run's identity, `ARM/seed-N`.
        state: The run's state. `stopped` means unfinished, with no active driver.
        step: The step of the result, or else of the latest validation.
        max_steps: The step limit.
        best_value_mse: The lowest validation `value_mse` so far.
        constant_mse: The mean predictor's MSE at the latest validation.
        patience_left: The number of validations without improvement after which the run stops.
        steps_per_second: The mean speed, without the time spent waiting for tables.
        waiting_share: The fraction of the time between the last two validations that was spent waiting for tables.
        stop_reason: Why the run ended, if it has.
        cause: Why the run failed, if it has.
        metric: The metric by which the run is stopped and ranked.
        best: The lowest value of `metric` so far.
        constant: The mean predictor's value of `metric`, if that is an MSE.
    """

    run: str
    state: RunState
    step: int
    max_steps: int
    best_value_mse: float | None
    constant_mse: float | None
    patience_left: int
    steps_per_second: float | None
    waiting_share: float | None
    stop_reason: str | None
    cause: str | None
    metric: str = "value_mse"
    best: float | None = None
    constant: float | None = None

    @property
    def run_id(self) -> RunId:
        """The run's identity."""
        return RunId.from_name(self.run)

    @property
    def has_diverged(self) -> bool:
        """Whether the run ended with a loss or gradient that was not finite."""
        return self.stop_reason == "divergence"


def read_run_status(run: Run, directory: StudyDirectory, has_active_driver: bool) -> RunStatus:
    """Return the status of `run`. A run whose result or history is corrupt is reported as failed."""
    run_directory = directory.get_run_directory(run)
    file_names = set(run_directory.root.list_names())
    result = None
    history: Sequence[ValidationMetrics] = []
    cause = None
    if file_names:
        try:
            result, history = run_directory.read_result_and_history()
        except InputError as error:
            cause = f"{error}. Run the study again to repair it"
    if result is not None and result.has_diverged:
        cause = f"diverged after step {result.steps}: {result.cause}"
    elif cause is None and run_directory.failure_file.name in file_names:
        cause = run_directory.failure_file.read_bytes().decode().partition("\n")[0]

    state: RunState
    if cause is not None:
        state = "failed"
    elif result is not None and (run_directory.scores_file.name in file_names or not directory.is_scored):
        state = "done"
    elif not has_active_driver:
        state = "stopped"
    elif result is not None:
        state = "scoring"
    elif run_directory.record_file.name in file_names:
        state = "running"
    else:
        state = "waiting"

    latest = history[-1] if history else {}
    stop = run.recipe.stop
    return RunStatus(
        run=run.name,
        state=state,
        step=result.steps if result else int(latest.get("step", 0)),
        max_steps=stop.last_step,
        best_value_mse=min((row["value_mse"] for row in history), default=None),
        constant_mse=latest.get("constant_mse"),
        patience_left=count_remaining_patience(history, stop),
        steps_per_second=latest["step"] / latest["seconds"] if latest.get("seconds") else None,
        waiting_share=latest.get("waiting_share"),
        stop_reason=result.stop_reason if result else None,
        cause=cause,
        metric=stop.metric,
        best=min((row[stop.metric] for row in history), default=None),
        constant=latest.get(f"{stop.task_prefix}constant_mse") if stop.metric.endswith("value_mse") else None,
    )


def record_failure(run_directory: RunDirectory, summary: str, details: str = "") -> None:
    """Log a run's failure, and store it until the next submission. `summary` becomes the `cause` of its status."""
    summary = " ".join(summary.split())
    logger.error("%s failed: %s", run_directory.root, summary)
    # The cause may be a full disk.
    with contextlib.suppress(OSError):
        run_directory.failure_file.write_bytes(f"{summary}\n\n{details}".encode())
