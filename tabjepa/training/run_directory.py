"""The files of one run. Reading them does not import torch."""

import json
from collections.abc import Container, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from tabjepa.errors import CorruptFileError
from tabjepa.storage import Location
from tabjepa.training.early_stopping import StopReason

STEP_PREFIX = "step-"


def format_step_name(step: int) -> str:
    """Return the name of a snapshot or resume state, such as "step-000000250". Names sort in the order of steps."""
    return f"{STEP_PREFIX}{step:09d}"


def parse_step_name(name: str) -> int:
    """Return the step in a name from `format_step_name`, which may have a file extension."""
    return int(name.removeprefix(STEP_PREFIX).partition(".")[0])


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """How a run ended: the content of result.json.

    Attributes:
        steps: The number of completed steps.
        stop_reason: "collapse" if the final model is no better than the mean predictor, and otherwise `stopped_by`.
        stopped_by: What ended the run.
        cause: The value that was not finite, if the run diverged.
        value_mse: The model's mean squared error at the last validation. Like the other values of validations, it is
            None if the run diverged before its first one.
        constant_mse: The mean predictor's mean squared error at the last validation.
        best_step: The step of the validation with the lowest `metric`.
        best_value_mse: The model's mean squared error at `best_step`.
        metric: The name of the run's `stop.metric`.
        best: The value of `metric` at `best_step`.
        seconds: The training time, without the time spent waiting for tables.
        flops: The estimated floating-point operations. Like `metric` and `best`, it is None in older files.
    """

    steps: int
    stop_reason: StopReason
    stopped_by: StopReason
    cause: str | None = None
    value_mse: float | None = None
    constant_mse: float | None = None
    best_step: int | None = None
    best_value_mse: float | None = None
    metric: str | None = None
    best: float | None = None
    seconds: float
    flops: float | None = None

    @property
    def has_diverged(self) -> bool:
        """Whether the run ended on a value that is not finite, and so has no final checkpoint."""
        return self.stop_reason == "divergence"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, without those that the file that they were read from lacked."""
        values = asdict(self)
        if self.metric is None:
            del values["metric"], values["best"]
        if self.flops is None:
            del values["flops"]
        return values


@dataclass(frozen=True)
class RunDirectory:
    """The layout of one run's directory.

    Attributes:
        root: The directory, which is ARM/seed-N in a study.
    """

    root: Location

    @property
    def metrics_file(self) -> Location:
        """The history: one line of JSON for each validation."""
        return self.root / "metrics.jsonl"

    @property
    def result_file(self) -> Location:
        """The `TrainingResult`. It is written last, so its existence marks the end of training."""
        return self.root / "result.json"

    @property
    def previous_results_file(self) -> Location:
        """The results, by step, that the run had before its limits were raised."""
        return self.root / "endings.json"

    @property
    def record_file(self) -> Location:
        """The run's settings and fingerprint, and the code and hardware of each of its starts."""
        return self.root / "run.json"

    @property
    def failure_file(self) -> Location:
        """Why the latest submission could not train or score the run. The next submission tries again."""
        return self.root / "failure.txt"

    @property
    def oom_fallback_file(self) -> Location:
        """The compute settings that the run fell back to after it ran out of memory."""
        return self.root / "memory.json"

    @property
    def scores_file(self) -> Location:
        """The scores of the final checkpoint."""
        return self.root / "scores.csv"

    @property
    def final_checkpoint(self) -> Location:
        """The checkpoint at the last step."""
        return self.root / "final"

    @property
    def best_checkpoint(self) -> Location:
        """The checkpoint at the validation with the lowest `stop.metric`."""
        return self.root / "best"

    @property
    def resume_directory(self) -> Location:
        """The latest resume states."""
        return self.root / "resume"

    @property
    def snapshots_directory(self) -> Location:
        """The periodic checkpoints."""
        return self.root / "snapshots"

    def get_snapshot_directory(self, step: int) -> Location:
        """Return the location of the checkpoint at `step`."""
        return self.snapshots_directory / format_step_name(step)

    def get_snapshot_scores_file(self, step: int) -> Location:
        """Return the location of the scores of the checkpoint at `step`."""
        return self.get_snapshot_directory(step) / "scores.csv"

    def list_snapshot_steps(self, skip: Container[int] = ()) -> list[int]:
        """Return the steps of the complete snapshots in ascending order, without those in `skip`."""
        names = self.snapshots_directory.list_names()
        steps = [parse_step_name(name) for name in names if name.startswith(STEP_PREFIX)]
        return [
            step for step in steps if step not in skip and (self.get_snapshot_directory(step) / "config.json").exists()
        ]

    def list_previous_stop_steps(self) -> list[int]:
        """Return the steps, in ascending order, at which the run had ended before its limits were raised."""
        if not self.previous_results_file.exists():
            return []
        return sorted(map(int, self.previous_results_file.read_json()))

    def read_result(self) -> TrainingResult | None:
        """Return the result, or None if the run has not ended.

        Raises:
            CorruptFileError: If the file does not hold a result.
        """
        if not self.result_file.exists():
            return None
        stored = self.result_file.read_json()
        try:
            names = [field.name for field in fields(TrainingResult) if field.name in stored]
            return TrainingResult(**{name: stored[name] for name in names})
        except TypeError as error:
            raise CorruptFileError(f"{self.result_file} is corrupt: {error}") from None

    def write_result(self, result: TrainingResult) -> None:
        """Write the result, which marks the run as ended."""
        self.result_file.write_json(result.to_dict())

    def read_history(self) -> list[dict[str, float]]:
        """Return the metrics of each validation so far.

        Raises:
            CorruptFileError: If a line of the file is not valid JSON.
        """
        if not self.metrics_file.exists():
            return []
        try:
            return [json.loads(line) for line in self.metrics_file.read_bytes().splitlines()]
        except ValueError as error:
            raise CorruptFileError(f"{self.metrics_file} is corrupt: {error}") from None

    def write_history(self, history: Sequence[dict[str, float]]) -> None:
        """Replace the whole history, since an object store cannot append, and readers must never see a partial line."""
        lines = [json.dumps(validation, allow_nan=False) + "\n" for validation in history]
        self.metrics_file.write_bytes("".join(lines).encode())

    def read_result_and_history(self) -> tuple[TrainingResult | None, list[dict[str, float]]]:
        """Return the values of `read_result` and `read_history`, after checking that they agree.

        Raises:
            CorruptFileError: If either file is corrupt, or the history does not end at the result's last step.
        """
        result = self.read_result()
        history = self.read_history()
        last_validated_step = history[-1]["step"] if history else None
        if result is not None and not result.has_diverged and last_validated_step != result.steps:
            raise CorruptFileError(f"{self.metrics_file} is corrupt: it does not reach step {result.steps}")
        return result, history
