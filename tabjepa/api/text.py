"""Tables with text: preparing TextTabBench, its benchmark and counterexamples, and auditing a table."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from tabjepa.api.outputs import validate_output_directory, validate_output_file
from tabjepa.errors import InputError
from tabjepa.estimators.prediction import select_labeled_rows
from tabjepa.evaluation.suites import fetch_suite
from tabjepa.model.checkpoint_config import pin_default_checkpoint
from tabjepa.report.tables import ReportTable
from tabjepa.storage import Location
from tabjepa.study.settings import TrackingSettings
from tabjepa.study.validation import validate_settings
from tabjepa.tables.column_names import resolve_column_selection
from tabjepa.tables.io.reader import read_table
from tabjepa.tables.io.writer import format_csv, validate_table_suffix, write_table
from tabjepa.telemetry import configure_ray_environment, disable_telemetry
from tabjepa.text.pipeline import make_embedder, make_reducer
from tabjepa.text.strings import is_free_text
from tabjepa.textbench.audit import audit_table, make_columns_table, make_findings_table
from tabjepa.textbench.autogluon_process import resolve_interpreter
from tabjepa.textbench.counterexamples import make_counterexamples_table, score_counterexamples, select_binary_tables
from tabjepa.textbench.datasets import NO_REDUCER, LabeledTable
from tabjepa.textbench.directory import BenchmarkDirectory
from tabjepa.textbench.grid import NO_TEXT, RAW_TEXT, BenchmarkJob, CellResult, GridSettings, plan_jobs
from tabjepa.textbench.kaggle import prepare_suite
from tabjepa.textbench.models import open_text_model
from tabjepa.textbench.summary import make_summary_tables
from tabjepa.tracking.store import get_tracking_uri, select_store

MLFLOW_EXPERIMENT = "tabjepa-text"
MIN_ROWS_PER_FOLD = 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkRequest:
    """The grid of a text benchmark: every combination of dataset, embedder, reducer, model and fold.

    Attributes:
        suite: The directory of the suite.
        datasets: The names of the datasets to use. If empty, all are used.
        embedders: The names of the embedders.
        reducers: The names of the reducers.
        models: The addresses or names of the models.
        fold_count: The folds of the cross-validation.
        max_row_count: The limit on rows of a dataset.
        max_feature_count: The limit on structured and text features together.
        autogluon_python: An interpreter that has AutoGluon, for the model "autogluon".
    """

    suite: str
    datasets: Sequence[str]
    embedders: Sequence[str]
    reducers: Sequence[str]
    models: Sequence[str]
    fold_count: int
    max_row_count: int
    max_feature_count: int
    autogluon_python: str | None = None


@dataclass(frozen=True)
class BenchmarkResult:
    """The outcome of a text benchmark.

    Attributes:
        tables: The summary tables.
        output_directory: Where the tables and each fold's score are saved as CSV files.
        failed_count: The cells of the grid that failed in this call.
        ui_instructions: How to open MLflow, or None if the benchmark ran locally or the sync failed.
    """

    tables: list[ReportTable]
    output_directory: Location
    failed_count: int
    ui_instructions: str | None


@dataclass(frozen=True)
class AuditResult:
    """The tables that describe a table's text columns and the audit's findings, and whether every rule passed."""

    tables: list[ReportTable]
    passed: bool


def prepare_text_suite(dataset_names: Sequence[str], raw_directory: Path | None, output_directory: Path) -> None:
    """Convert TextTabBench's raw files into a suite directory.

    Args:
        dataset_names: The datasets to prepare. If empty, all are prepared.
        raw_directory: The raw Kaggle files, or None to download them.
        output_directory: The suite directory to write.

    Raises:
        InputError: Some datasets failed. The others are in the suite.
    """
    validate_output_file(output_directory / "index.csv")
    failures = prepare_suite(dataset_names, raw_directory, output_directory)
    if failures:
        lines = [f"  {name}: {cause}" for name, cause in failures.items()]
        raise InputError("\n".join(["These datasets were not prepared:", *lines]))


def run_text_benchmark(
    request: BenchmarkRequest, output_directory: str, *, tracking_uri: str | None, local: bool
) -> BenchmarkResult:
    """Score the cells of the grid that `output_directory` lacks, and summarize all of its cells.

    Args:
        request: The grid.
        output_directory: A local path or an s3:// address.
        tracking_uri: The MLflow store. If None, MLFLOW_TRACKING_URI is used, or else SQLite in the directory.
        local: Run in this process, without Ray or MLflow.
    """
    settings = validate_settings(
        GridSettings,
        {"folds": request.fold_count, "rows": request.max_row_count, "features": request.max_feature_count},
    )
    directory = BenchmarkDirectory(Location.from_address(output_directory))
    validate_output_directory(directory.root)
    tracking_settings = TrackingSettings(uri=tracking_uri, experiment=MLFLOW_EXPERIMENT)
    get_tracking_uri(tracking_settings)

    autogluon_python = resolve_interpreter(request.autogluon_python) if "autogluon" in request.models else None
    addresses = {name: pin_default_checkpoint(name, directory.read_version(f"model {name}")) for name in request.models}
    versions = _get_component_versions(request, addresses, autogluon_python)
    tables = _load_tables(request, settings)
    versions |= {f"table {table.name}": table.digest for table in tables}

    with directory.acquire_lease(settings, versions):
        completed_cells = directory.read_completed_cells()
        jobs = plan_jobs(
            tables, request.embedders, request.reducers, request.models, settings, completed_cells, autogluon_python
        )
        failed_count = _run_jobs([replace(job, model_addresses=addresses) for job in jobs], directory, local)
        summary_tables = _write_summary_tables(directory, settings.folds)
        ui_instructions = None if local else _sync_benchmark(tracking_settings, directory)
    return BenchmarkResult(summary_tables, directory.root, failed_count, ui_instructions)


def run_counterexamples(
    suite: str,
    *,
    embedders: Sequence[str],
    reducer: str,
    model: str,
    output_file: Path | None,
    autogluon_python: str | None,
) -> ReportTable:
    """Leak the label into a text column of the suite's binary datasets, and score each embedder on recovering it.

    Returns:
        The mean scores. The individual scores are written to `output_file`, if there is one.
    """
    if output_file is not None:
        validate_output_file(output_file)
        validate_table_suffix(output_file)
    embedders = list(dict.fromkeys(embedders))
    for name in embedders:
        make_embedder(name)  # Raises for an unknown name.
    make_reducer(reducer)
    tables = select_binary_tables(fetch_suite(suite))
    scores = pd.DataFrame(score_counterexamples(tables, embedders, reducer, model, autogluon_python))
    if output_file is not None:
        write_table(output_file, scores)
    return make_counterexamples_table(scores)


def audit_table_file(
    table_file: Path, target: str, *, text_columns: Sequence[str] | None, task: str, embedder: str, checkpoint: str
) -> AuditResult:
    """Check that a table has free text, and that both its text and its other columns predict `target`.

    If `text_columns` is None, they are detected.
    """
    make_embedder(embedder)  # Raises for an unknown name.
    features, labels, task = select_labeled_rows(read_table(table_file, target, task), target, task)
    columns = resolve_column_selection(text_columns, list(features), "--text-column")
    if not columns:
        columns = [column for column in features if is_free_text(features[column])]
    findings = audit_table(features, labels, task, columns, checkpoint, embedder)
    tables = [make_columns_table(features, columns), make_findings_table(findings)]
    return AuditResult(tables, passed=all(finding.passed for finding in findings))


def _get_component_versions(
    request: BenchmarkRequest, model_addresses: dict[str, str], autogluon_python: str | None
) -> dict[str, str]:
    """Validate the embedders, reducers and models, and return the versions that must not change between calls."""
    versions = {}
    for name in sorted(set(request.embedders) - {NO_TEXT, RAW_TEXT}):
        versions[f"embedder {name}"] = make_embedder(name).get_version()
    for name in sorted(set(request.reducers) - {NO_REDUCER}):
        make_reducer(name)
    models = {name: open_text_model(address, autogluon_python) for name, address in model_addresses.items()}
    if RAW_TEXT in request.embedders and not any(model.accepts_raw_text for model in models.values()):
        raise InputError("--embedder raw needs a model that reads text: a checkpoint, autogluon or a custom estimator")
    return versions | {f"model {name}": model.version for name, model in models.items()}


def _load_tables(request: BenchmarkRequest, settings: GridSettings) -> list[LabeledTable]:
    datasets = fetch_suite(request.suite)
    names = [dataset.name for dataset in datasets]
    for name in request.datasets:
        if name not in names:
            raise InputError(f"The suite has no dataset {name!r}. It has {', '.join(names)}.")
    tables = []
    for dataset in datasets:
        if request.datasets and dataset.name not in request.datasets:
            continue
        if names.count(dataset.name) > 1:
            raise InputError(f"The suite has more than one dataset named {dataset.name!r}")
        table = LabeledTable.from_dataset(dataset, settings.rows)
        if not table.text_columns:
            raise InputError(f"{table.name} has no free text. Set its text_columns in index.csv, or pass --dataset.")
        if len(table.target) < MIN_ROWS_PER_FOLD * settings.folds:
            raise InputError(f"{table.name} has {len(table.target)} rows, too few for {settings.folds} folds")
        tables.append(table)
    return tables


def _run_jobs(jobs: list[BenchmarkJob], directory: BenchmarkDirectory, local: bool) -> int:
    """Save each cell's result as it arrives, and return the number of failed cells."""
    cell_count = sum(len(job.cells) for job in jobs)
    failed_count = 0
    for number, result in enumerate(_iterate_results(jobs, local), start=1):
        directory.write_result(result)
        if result.score is None:
            failed_count += 1
        cell_name = " ".join(filter(None, map(str, result.cell)))
        logger.info("%d/%d %s: %s", number, cell_count, cell_name, result.error or f"{result.score:.3f}")
    return failed_count


def _iterate_results(jobs: list[BenchmarkJob], local: bool) -> Iterator[CellResult]:
    if local or not jobs:
        return (result for job in jobs for result in job.run_cells())
    configure_ray_environment()
    from tabjepa.runner.ray.text_benchmark import run_jobs_on_ray

    return run_jobs_on_ray(jobs)


def _write_summary_tables(directory: BenchmarkDirectory, fold_count: int) -> list[ReportTable]:
    results = directory.read_results()
    tables = make_summary_tables(results, fold_count)
    (directory.root / "scores.csv").write_bytes(format_csv(results).encode())
    for name, table in tables.items():
        (directory.root / f"{name}.csv").write_bytes(table.to_csv().encode())
    return list(tables.values())


def _sync_benchmark(settings: TrackingSettings, directory: BenchmarkDirectory) -> str | None:
    """Return how to open MLflow, or None after logging a failure, which leaves the directory's results intact."""
    disable_telemetry()
    from tabjepa.tracking.failures import TrackingError, TrackingOutageError, translate_errors
    from tabjepa.tracking.text_benchmark_sync import sync_text_benchmark

    store = select_store(settings, directory.root, directory.manifest_file.read_json()["id"])
    try:
        with translate_errors(store):
            sync_text_benchmark(store, settings.experiment, directory)
    except TrackingOutageError as error:
        logger.warning("MLflow is behind. Run the same command to catch up. %s", error)
    except TrackingError as error:
        logger.error("%s", error)
    else:
        return store.ui_instructions
    return None
