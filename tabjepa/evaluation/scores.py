"""Scores files: CSV files with one row per dataset, whose column `score` is accuracy or R²."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tabjepa.errors import CorruptFileError, InputError
from tabjepa.evaluation.datasets import TASKS, deduplicate_entries
from tabjepa.evaluation.metrics import METRIC_BY_TASK, PROBABILITY_METRICS, SCORE_DECIMALS
from tabjepa.evaluation.published import load_published_scores
from tabjepa.storage import Location
from tabjepa.tables.io.reader import read_records
from tabjepa.tables.io.writer import format_csv, unescape_formula
from tabjepa.tables.parsing.column_format import parse_numeric_column

KEY_COLUMNS = ["benchmark", "dataset", "task"]
METRIC_COLUMNS = ["score", *PROBABILITY_METRICS]
PROTOCOL_COLUMNS = ["protocol", "limits"]  # Scores are comparable only where these are equal.
TABARENA_COLUMNS = ["task_error", "seconds"]
TEXT_COLUMNS = ["benchmark", "dataset", "openml_id", "task", "error", *PROTOCOL_COLUMNS]
COLUMNS = ["benchmark", "dataset", "openml_id", "task", "classes", *METRIC_COLUMNS, "error", *PROTOCOL_COLUMNS]

# The origin of the folds, as `limits` states it. Stored scores are matched by this text, so it must not change.
OPENML_FOLDS = "OpenML's"
GENERATED_FOLDS = "our own"

PUBLISHED_SCORES_PREFIX = "paper:"

ScoresRow = dict[str, Any]  # by column; a column without a value is absent


def average_metrics(split_metrics: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each metric over the splits that have it."""
    return pd.DataFrame(split_metrics).mean().round(SCORE_DECIMALS).to_dict()


def make_scores_frame(rows: Iterable[ScoresRow], leading_columns: tuple[str, ...] = ()) -> pd.DataFrame:
    """Arrange rows in the columns of a scores file, preceded by `leading_columns`."""
    scores = pd.DataFrame(rows)
    optional_columns = [column for column in TABARENA_COLUMNS if column in scores]
    dtypes = {"classes": "Int64", **dict.fromkeys(METRIC_COLUMNS, "float64")}
    return scores.reindex(columns=[*leading_columns, *COLUMNS, *optional_columns]).astype(dtypes)


def write_scores(file: Location, scores: pd.DataFrame) -> None:
    """Write a scores file, with text escaped so that no spreadsheet evaluates it as a formula."""
    file.write_bytes(format_csv(scores).encode())


def load_scores(file: Location) -> pd.DataFrame:
    """Load a file that `write_scores` wrote. For a file from a user, see `read_user_scores`.

    Raises:
        CorruptFileError: The file is truncated, or no longer has the format that was written.

    """
    content = file.read_bytes()
    if count_stored_rows(content) == 0:
        raise CorruptFileError(f"{file} is corrupt; delete it, and rerun the command that created it")
    scores = pd.read_csv(
        io.BytesIO(content),
        dtype=dict.fromkeys(TEXT_COLUMNS, str),
        keep_default_na=False,
        na_values={column: [""] for column in ("classes", *METRIC_COLUMNS, *TABARENA_COLUMNS)},
    )
    return _unescape_text_columns(scores)


def count_stored_rows(content: bytes) -> int:
    """Return the number of rows in a scores file, or 0 unless it is complete and in the format of `write_scores`."""
    text = content.decode("utf-8-sig", "replace")
    if not text.endswith("\n"):
        return 0
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    has_required_columns = {*KEY_COLUMNS, "score"} <= set(header)
    has_complete_rows = all(len(row) == len(header) for row in rows)
    return len(rows) if has_required_columns and has_complete_rows else 0


def read_user_scores(path: Path, metric: str = "score") -> pd.DataFrame:
    """Read and validate a user's scores file, which may have been edited in a spreadsheet.

    Args:
        path: The file, or `paper:MODEL` for published scores.
        metric: A numeric column, or `accuracy` or `r2` for the scores of one task.

    Returns:
        One row per dataset to which the metric applies, with the metric in the column `score`.

    Raises:
        InputError: The file lacks a column, or has an invalid number, an unknown task or a duplicate row.

    """
    metric = metric.lower()
    if metric in TEXT_COLUMNS:
        raise InputError(f"{metric!r} is a text column, not a metric")
    if str(path).startswith(PUBLISHED_SCORES_PREFIX) and not path.exists():
        scores = load_published_scores(str(path).removeprefix(PUBLISHED_SCORES_PREFIX))
    else:
        scores = _parse_user_file(path, metric)

    is_task_alias = metric in METRIC_BY_TASK.values() and metric not in scores
    column = "score" if is_task_alias else metric
    if column not in scores:
        raise InputError(f"{path} has no column {metric!r}; it has {', '.join(scores)}")
    is_unfetched = (scores["task"] == "") & scores[column].isna()
    invalid_rows = scores[~scores["task"].isin(TASKS) & ~is_unfetched]
    if len(invalid_rows):
        row = invalid_rows.iloc[0]
        raise InputError(f"{path}: the task of {row['dataset']!r} is {row['task']!r}, not {' or '.join(TASKS)}")

    keys = scores[KEY_COLUMNS].itertuples(index=False, name=None)
    openml_ids = scores["openml_id"].str.removesuffix(".0") if "openml_id" in scores else [""] * len(scores)
    kept_indices = deduplicate_entries(zip(keys, openml_ids, strict=True), path)
    return select_metric(scores.iloc[kept_indices], metric)


def _parse_user_file(path: Path, metric: str) -> pd.DataFrame:
    """Parse only the numeric columns that a comparison uses, so that the others may hold anything."""
    records = read_records(path, tuple(KEY_COLUMNS))
    scores = _unescape_text_columns(records)
    metric_column = metric if metric in records else "score"
    for column in {"classes", "seconds", metric_column} & set(records):
        scores[column] = parse_numeric_column(records[column], path, records.attrs["separator"])
    scores["task"] = scores["task"].str.lower()
    return scores


def _unescape_text_columns(scores: pd.DataFrame) -> pd.DataFrame:
    columns = {column: scores[column].map(unescape_formula) for column in TEXT_COLUMNS if column in scores}
    return scores.assign(**columns)


def make_join_index(scores: pd.DataFrame) -> pd.MultiIndex:
    """Return the case-folded benchmark, dataset and task of each row, on which scores files are joined."""
    return pd.MultiIndex.from_arrays([scores[column].str.casefold().rename(None) for column in KEY_COLUMNS])


def select_metric(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the rows of the task to which `metric` applies, with that metric in the column `score`."""
    if metric == "r2":
        scores = scores[scores["task"] != "classification"]
    elif metric == "accuracy" or metric in PROBABILITY_METRICS:
        scores = scores[scores["task"] != "regression"]
    return scores.assign(score=scores[metric]) if metric in scores else scores


def melt_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Convert scores to the long format, without missing values.

    Returns:
        The columns `benchmark`, `dataset`, `task`, `metric` and `value`. `score` is named `accuracy` or `r2`.

    """
    metrics = [column for column in (*METRIC_COLUMNS, *TABARENA_COLUMNS) if column in scores]
    long_scores = scores.melt(KEY_COLUMNS, metrics, var_name="metric").dropna(subset="value", ignore_index=True)
    task_metrics = long_scores["task"].map(METRIC_BY_TASK)
    return long_scores.assign(metric=long_scores["metric"].mask(long_scores["metric"] == "score", task_metrics))


def compute_mean_scores(scores: pd.DataFrame) -> dict[str, float]:
    """Average `accuracy`, `r2` and each probability metric over the datasets that have it. Omit those that none has."""
    means = {metric: scores["score"][scores["task"] == task].mean() for task, metric in METRIC_BY_TASK.items()}
    for metric in PROBABILITY_METRICS:
        if metric in scores and pd.api.types.is_numeric_dtype(scores[metric]):
            means[metric] = scores[metric].mean()
    return {metric: float(mean) for metric, mean in means.items() if pd.notna(mean)}


def describe_protocol_mismatch(scores_by_name: Mapping[str, pd.DataFrame]) -> str | None:
    """Describe the first case of two files that scored a dataset under different protocols, or return None."""
    protocols = pd.concat({name: _format_protocols(scores) for name, scores in scores_by_name.items()}, axis=1)
    for _, row in protocols.where(protocols != "").iterrows():
        distinct = row.dropna().drop_duplicates()
        if len(distinct) > 1:
            first, second = distinct.index[:2]
            return f"{first} was scored under {distinct[first]}, but {second} under {distinct[second]}"
    return None


def list_protocol_warnings(scores_by_name: Mapping[str, pd.DataFrame]) -> list[str]:
    """Return warnings about files whose protocols differ or are not recorded."""
    warnings = [
        f"{name} does not record its protocol; check that it matches the other files."
        for name, scores in scores_by_name.items()
        if (_format_protocols(scores) == "").any()
    ]
    mismatch = describe_protocol_mismatch(scores_by_name)
    if mismatch:
        warnings.append(f"The protocols differ, which by itself can change the winner: {mismatch}.")
    return warnings


def _format_protocols(scores: pd.DataFrame) -> pd.Series:
    """Return "PROTOCOL (LIMITS)" for each scored dataset by join index, or "" where the file records neither."""
    columns = scores.reindex(columns=PROTOCOL_COLUMNS).astype("string").fillna("")
    protocols = columns["protocol"].str.lower()
    limits = columns["limits"].str.lower()
    descriptions = protocols.where(limits == "", protocols + " (" + limits + ")")
    return descriptions.set_axis(make_join_index(scores))[scores["score"].notna().to_numpy()]
