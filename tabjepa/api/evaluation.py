"""Scoring a model on a suite of real datasets, and comparing or ranking scores files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from tabjepa.api.outputs import validate_output_file
from tabjepa.errors import InputError
from tabjepa.evaluation.openml_store import OpenmlStore, is_openml_suite
from tabjepa.evaluation.scores import (
    GENERATED_FOLDS,
    KEY_COLUMNS,
    compute_mean_scores,
    describe_protocol_mismatch,
    list_protocol_warnings,
    make_scores_frame,
    read_user_scores,
    write_scores,
)
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tabjepa.evaluation.suites import fetch_suite, validate_suite
from tabjepa.storage import Location
from tabjepa.study.validation import validate_settings
from tabjepa.tables.io.reader import read_records

if TYPE_CHECKING:
    from tabjepa.statistics.elo import Leaderboard
    from tabjepa.statistics.sign_test import ScoreComparison

NON_CSV_SUFFIXES = (".parquet", ".pq", ".xlsx", ".arff")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DownloadResult:
    """How many of a suite's datasets are in the OpenML cache at `cache_directory`."""

    cached_count: int
    dataset_count: int
    cache_directory: Location


@dataclass(frozen=True)
class ScoringResult:
    """A model's scores on a suite.

    Attributes:
        scores: The rows of the scores file, one for each dataset.
        means: The mean of each metric over the datasets that have it.
        errors: The cause for each dataset that was not scored, as `benchmark/dataset: cause`.
        generated_fold_count: The datasets for which the protocol tabarena had no OpenML folds, and generated its own.
    """

    scores: pd.DataFrame
    means: dict[str, float]
    errors: list[str]
    generated_fold_count: int


@dataclass(frozen=True)
class FileComparison:
    """The wins and losses of one scores file against another, with warnings about their protocols."""

    comparison: "ScoreComparison"
    warnings: list[str]


@dataclass(frozen=True)
class Ranking:
    """The Elo leaderboard of scores files by `metric`, with warnings about their protocols."""

    leaderboard: "Leaderboard"
    metric: str
    warnings: list[str]


def download_suite(suite: str) -> DownloadResult:
    """Download the datasets of an OpenML suite that the user's cache lacks."""
    if not is_openml_suite(suite):
        raise InputError(f"{suite!r} is not paper, tabarena, openml:ID,ID or openml-suite:ID")
    store = OpenmlStore.from_user_cache()
    cached_count = store.fetch_missing_datasets(suite)
    return DownloadResult(cached_count, len(store.list_datasets(suite)), store.root)


def score_model(
    model: str,
    output_file: Path,
    *,
    suite: str,
    protocol: str,
    max_row_count: int,
    max_feature_count: int,
    max_split_count: int | None,
    trust_code: bool,
) -> ScoringResult:
    """Score a model on each dataset of a suite, and write a scores file.

    Args:
        model: The address of a checkpoint, the name of a baseline, or a reference to an estimator.
        output_file: The CSV file to write.
        suite: The name or directory of the suite.
        protocol: The name of the scoring protocol.
        max_row_count: The limit on context rows.
        max_feature_count: The limit on features.
        max_split_count: The limit on splits of a dataset, or None for the protocol's default.
        trust_code: Allow a checkpoint to run its custom code.

    Raises:
        InputError: An argument is invalid, or no dataset could be scored.
    """
    settings = _make_protocol_settings(protocol, max_row_count, max_feature_count, max_split_count)
    validate_suite(suite)
    validate_output_file(output_file)
    if output_file.suffix.lower() in NON_CSV_SUFFIXES:
        raise InputError(f"--out {output_file}: scores are written as CSV")

    from tabjepa.evaluation.models import load_model
    from tabjepa.evaluation.protocols import score_dataset

    loaded_model = load_model(model, settings.protocol, trust_code=trust_code)
    datasets = fetch_suite(suite, with_folds=settings.protocol == "tabarena")
    rows = []
    for number, dataset in enumerate(datasets, start=1):
        row = score_dataset(loaded_model, dataset, settings)
        outcome = f"{row['score']:.3f}" if "score" in row else f"not scored: {row['error']}"
        logger.info("%d/%d %s/%s: %s", number, len(datasets), dataset.benchmark, dataset.name, outcome)
        rows.append(row)
    scores = make_scores_frame(rows)
    if scores["score"].isna().all():
        raise InputError(f"{model} could not score any dataset of {suite}: {rows[0]['error']}")
    write_scores(Location.from_address(output_file), scores)
    return ScoringResult(
        scores=scores,
        means=compute_mean_scores(scores),
        errors=[f"{row['benchmark']}/{row['dataset']}: {row['error']}" for row in rows if "error" in row],
        generated_fold_count=sum(GENERATED_FOLDS in row["limits"] for row in rows),
    )


def compare_score_files(file_a: Path, file_b: Path, metric: str) -> FileComparison:
    """Count the datasets on which `file_a` wins and loses against `file_b`, with the exact sign test."""
    from tabjepa.statistics.sign_test import compare_scores

    scores_by_file = {str(path): read_user_scores(path, metric) for path in (file_a, file_b)}
    comparison = compare_scores(scores_by_file[str(file_a)], scores_by_file[str(file_b)], metric)
    if not any(counts.dataset_count for counts in comparison.by_task.values()):
        raise InputError(
            f"{file_a} and {file_b} have no scored dataset in common. Rows are joined on benchmark, dataset and task."
        )
    return FileComparison(comparison, list_protocol_warnings(scores_by_file))


def rank_score_files(
    files: Sequence[Path], *, metric: str | None, anchor: str | None, allow_mixed_protocols: bool
) -> Ranking:
    """Rank models by Elo.

    Args:
        files: One scores file for each model. A model is named by the file's stem if the stems are unique.
        metric: The column to rank by. If None, `task_error` if every file has it, or else `score`.
        anchor: The model that gets 1000 points, or None to give them to the mean.
        allow_mixed_protocols: Warn instead of raising `InputError` if the files' protocols differ.
    """
    from tabjepa.statistics.elo import compute_leaderboard

    files = list(dict.fromkeys(files))
    has_unique_stems = len({file.stem for file in files}) == len(files)
    if metric is None:
        metric = "task_error" if all(_has_task_error_column(file) for file in files) else "score"
    scores_by_model = {file.stem if has_unique_stems else str(file): read_user_scores(file, metric) for file in files}
    mismatch = describe_protocol_mismatch(scores_by_model)
    if mismatch and not allow_mixed_protocols:
        raise InputError(f"The protocols differ: {mismatch}. Score all models under one protocol, or pass --mixed.")
    leaderboard = compute_leaderboard(scores_by_model, metric, anchor)
    return Ranking(leaderboard, metric, list_protocol_warnings(scores_by_model))


def _make_protocol_settings(
    protocol: str, max_row_count: int, max_feature_count: int, max_split_count: int | None
) -> ProtocolSettings:
    values = {"protocol": protocol, "rows": max_row_count, "features": max_feature_count}
    if max_split_count is not None:
        values["splits"] = max_split_count
    settings = validate_settings(ProtocolSettings, values)
    defaults = ProtocolSettings()
    if settings.protocol == "tabarena" and (settings.rows, settings.features) != (defaults.rows, defaults.features):
        raise InputError("The protocol tabarena scores full tables, so it accepts neither --rows nor --features")
    return settings


def _has_task_error_column(file: Path) -> bool:
    return file.exists() and "task_error" in read_records(file, tuple(KEY_COLUMNS))
