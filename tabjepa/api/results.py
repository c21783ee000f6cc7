"""The results of a study as DataFrames, and the comparison of two of its arms."""

import contextlib
import logging
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
import safetensors

from tabjepa.errors import CorruptFileError
from tabjepa.evaluation.scores import melt_scores
from tabjepa.model.checkpoint_config import WEIGHTS_FILE_NAME
from tabjepa.report.results import ReportData
from tabjepa.report.study_warnings import list_warnings
from tabjepa.statistics.seed_comparison import SeedComparison
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory

RUN_DTYPES = {
    "arm": "str",
    "seed": "int64",
    "state": "str",
    "steps": "int64",
    "stop_reason": "str",
    "parameter_count": "Int64",
    "flops": "float64",
    "seconds": "float64",
}
METRIC_DTYPES = {"arm": "str", "seed": "int64", "step": "int64", "metric": "str", "value": "float64"}
DATASET_SCORE_DTYPES = {"benchmark": "str", "dataset": "str", "task": "str", "metric": "str", "value": "float64"}
SCORE_DTYPES = {"arm": "str", "seed": "int64", "step": "int64", **DATASET_SCORE_DTYPES}
BASELINE_SCORE_DTYPES = {"baseline": "str", **DATASET_SCORE_DTYPES}

logger = logging.getLogger(__name__)


class StudyResults:
    """The contents of a study directory at the time of `load_results`. All values are unrounded.

    Attributes:
        runs: One row for each run: `arm`, `seed`, `state`, `steps`, `stop_reason`, `parameter_count`, `flops` and
            `seconds`. The costs exclude earlier stages, and are missing until training has ended. `parameter_count`
            is the number of values in the arm's final checkpoint.
        metrics: The learning curves, one row for each metric of each validation: `arm`, `seed`, `step`, `metric` and
            `value`.
        scores: The scores of snapshots and final checkpoints on real datasets: `arm`, `seed`, `step`, `benchmark`,
            `dataset`, `task`, `metric` and `value`. Merge with `runs` on `step == steps` to keep only the final ones.
            A dataset that a checkpoint could not score has no row.
        baseline_scores: The scores of the baselines: `baseline`, `benchmark`, `dataset`, `task`, `metric` and `value`.
    """

    def __init__(self, directory: StudyDirectory) -> None:
        """Read `directory`. Use `load_results` instead of calling this."""
        directory.read_manifest()  # Raises if the directory holds no study.
        self._root = directory.root
        self._data = ReportData.from_directory(directory, directory.has_active_driver)
        if self._data.corrupt_files:
            logger.warning("The results omit these corrupt files: %s", ", ".join(self._data.corrupt_files))
        self.runs = _make_frame(_read_run_rows(self._data, directory), RUN_DTYPES)
        self.metrics = _make_frame(_read_metric_rows(self._data, directory), METRIC_DTYPES)
        self.scores = _concat_frames(_iterate_checkpoint_scores(self._data), SCORE_DTYPES)
        baseline_frames = [melt_scores(scores).assign(baseline=name) for name, scores in self._data.baselines.items()]
        self.baseline_scores = _concat_frames(baseline_frames, BASELINE_SCORE_DTYPES)

    def __repr__(self) -> str:
        """Show the directory and the number of finished runs."""
        done_count = (self.runs["state"] == "done").sum()
        return f"<StudyResults of {self._root}: {done_count} of {len(self.runs)} runs done>"

    @property
    def verdict(self) -> str:
        """The study's conclusion, as its report states it."""
        return self._data.verdict

    @property
    def warnings(self) -> list[str]:
        """The report's reasons to doubt the verdict, such as runs that stopped before converging."""
        return list_warnings(self._data)

    def compare(self, a: str, b: str, metric: str = "score") -> SeedComparison:
        """Test whether arm `a` differs from arm `b`, by the verdict's paired test over seeds.

        The p-value is not corrected for multiple comparisons. If you try several arms or metrics, correct it yourself,
        or rely on `verdict`, which does.

        Args:
            a: The name of an arm.
            b: The name of another arm.
            metric: "score" (accuracy or R², by task), "accuracy", "r2", "auroc", "log_loss" or "calibration_error".

        Returns:
            An object with `difference` (a - b), its 95% `interval`, `p_value` and `winner`. With fewer than 3 seeds,
            `interval` and `p_value` are None. `winner` is None unless the difference is significant.

        Raises:
            InputError: An arm or the metric is unknown, or `a` equals `b`.
        """
        return self._data.compare_arm_pair(a, b, metric)


def load_results(study_directory: str | os.PathLike[str]) -> StudyResults:
    """Read the results of a study, finished or not. This writes nothing, and runs none of the study's custom code.

    Args:
        study_directory: A local path or an s3:// address.

    Raises:
        InputError: The directory holds no study.
    """
    return StudyResults(StudyDirectory(Location.from_address(study_directory)))


def _read_run_rows(data: ReportData, directory: StudyDirectory) -> Iterator[dict[str, Any]]:
    parameter_counts = _read_parameter_counts(data, directory)
    for run, status in zip(data.manifest.runs, data.statuses, strict=True):
        result = directory.get_run_directory(run).read_result() if status.stop_reason else None
        yield {
            "arm": run.arm,
            "seed": run.seed,
            "state": status.state,
            "steps": status.step,
            "stop_reason": status.stop_reason,
            "parameter_count": parameter_counts.get(run.arm),
            "flops": result.flops if result else None,
            "seconds": result.seconds if result else None,
        }


def _read_parameter_counts(data: ReportData, directory: StudyDirectory) -> dict[str, int]:
    """Count each arm's parameters in a checkpoint file, since building the network could run custom code."""
    counts: dict[str, int] = {}
    for run in data.manifest.runs:
        if run.arm in counts:
            continue
        weights_file = directory.get_run_directory(run).final_checkpoint / WEIGHTS_FILE_NAME
        with contextlib.suppress(FileNotFoundError, safetensors.SafetensorError):
            tensors = safetensors.deserialize(weights_file.read_bytes())
            counts[run.arm] = sum(math.prod(tensor["shape"]) for _, tensor in tensors)
    return counts


def _read_metric_rows(data: ReportData, directory: StudyDirectory) -> Iterator[dict[str, Any]]:
    for run in data.manifest.runs:
        try:
            history = directory.get_run_directory(run).read_history()
        except CorruptFileError:
            continue
        for row in history:
            for metric, value in row.items():
                if metric not in ("step", "time"):
                    yield {"arm": run.arm, "seed": run.seed, "step": row["step"], "metric": metric, "value": value}


def _iterate_checkpoint_scores(data: ReportData) -> Iterator[pd.DataFrame]:
    for run, status in zip(data.manifest.runs, data.statuses, strict=True):
        scores_by_step = {step: by_arm.get(run.arm, {}).get(run.seed) for step, by_arm in data.snapshots.items()}
        final_scores = data.scores.get(run.arm, {}).get(run.seed)
        if final_scores is not None:
            scores_by_step[status.step] = final_scores  # This replaces a snapshot of the last step.
        for step, scores in sorted(scores_by_step.items()):
            if scores is not None:
                yield melt_scores(scores).assign(arm=run.arm, seed=run.seed, step=step)


def _make_frame(rows: Iterable[dict[str, Any]], dtypes: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=list(dtypes)).astype(dtypes)


def _concat_frames(frames: Iterable[pd.DataFrame], dtypes: dict[str, str]) -> pd.DataFrame:
    aligned_frames = [frame[list(dtypes)].astype(dtypes) for frame in frames]
    return pd.concat([_make_frame([], dtypes), *aligned_frames], ignore_index=True)
