"""Suites of real datasets: those that scikit-learn bundles, a directory with an `index.csv`, or OpenML's."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tabjepa.errors import InputError
from tabjepa.evaluation.datasets import TASKS, Dataset, deduplicate_entries
from tabjepa.evaluation.openml_store import OpenmlStore, is_openml_suite
from tabjepa.tables.column_names import find_columns
from tabjepa.tables.io.reader import read_records, read_table

BUILTIN_TASKS = {
    "iris": "classification",
    "wine": "classification",
    "breast_cancer": "classification",
    "digits": "classification",
    "diabetes": "regression",
}


class _IndexEntry(NamedTuple):
    dataset: Dataset
    file: Path
    target_column: str


def load_suite(suite: str, store: OpenmlStore | None = None) -> list[Dataset]:
    """List the datasets of a suite, without reading or downloading them.

    Args:
        suite: `builtin`, `paper`, `tabarena`, `openml:ID,ID`, `openml-suite:ID`, or a directory with an `index.csv`.
        store: The store of OpenML datasets. The default is in the user's cache.

    Raises:
        InputError: The suite is unknown, or its index has an invalid row or names a file that does not exist.

    """
    if suite == "builtin":
        return [
            Dataset("builtin", name, "", task, partial(_read_builtin_dataset, name))
            for name, task in BUILTIN_TASKS.items()
        ]
    if is_openml_suite(suite):
        datasets = (store or OpenmlStore.from_user_cache()).list_datasets(suite)
    else:
        datasets = [entry.dataset for entry in _read_index(suite)]
    entries = [((dataset.benchmark, dataset.name, dataset.task), dataset.openml_id) for dataset in datasets]
    return [datasets[index] for index in deduplicate_entries(entries, f"the suite {suite}")]


def fetch_suite(suite: str, with_folds: bool = False) -> list[Dataset]:
    """Download what the user's cache lacks of a suite, with OpenML's folds if `with_folds`, and list its datasets."""
    if is_openml_suite(suite):
        OpenmlStore.from_user_cache().fetch_missing_datasets(suite, with_folds)
    return load_suite(suite)


def validate_suite(suite: str) -> None:
    """Raise InputError for an invalid suite, as far as that can be determined without network access."""
    if not is_openml_suite(suite):
        load_suite(suite)


def compute_suite_digest(suite: str) -> str | None:
    """Return the SHA-256 of a suite directory's index and files, or None for other suites, which are immutable."""
    if suite == "builtin" or is_openml_suite(suite):
        return None
    entries = []
    for dataset, file, target_column in _read_index(suite):
        with file.open("rb") as content:
            file_digest = hashlib.file_digest(content, "sha256").hexdigest()
        entries.append((dataset.benchmark, dataset.name, dataset.task, target_column, file_digest))
    return hashlib.sha256(repr(sorted(entries)).encode()).hexdigest()


def _read_index(suite: str) -> Iterator[_IndexEntry]:
    directory = Path(suite).expanduser()
    index_file = directory / "index.csv"
    if not index_file.is_file():
        raise InputError(
            f"the suite {suite!r} is not builtin, paper, tabarena, openml:ID,ID, openml-suite:ID or a directory with "
            "an index.csv"
        )
    for row in read_records(index_file, ("name", "file", "task", "target")).to_dict("records"):
        name = row["name"]
        task = row["task"].lower()
        file = directory / row["file"].replace("\\", "/")
        if not name:
            raise InputError(f"{index_file}: the row of {row['file']!r} has no name")
        if task not in TASKS:
            raise InputError(f"{index_file}: the task of {name!r} is {row['task']!r}, not {' or '.join(TASKS)}")
        if not file.is_file():
            raise InputError(f"{index_file}: the file of {name!r} does not exist: {file}")
        text_columns = [column.strip() for column in row.get("text_columns", "").split("|")]
        dataset = Dataset(
            benchmark=row.get("benchmark") or directory.resolve().name,
            name=name,
            openml_id=row.get("openml_id", "").removesuffix(".0"),
            task=task,
            read_table=partial(_read_dataset_file, file, row["target"], task),
            text_columns=tuple(filter(None, text_columns)),
        )
        yield _IndexEntry(dataset, file, row["target"])


def _read_builtin_dataset(name: str) -> tuple[pd.DataFrame, pd.Series]:
    from sklearn import datasets  # Slow to import, and not needed to validate a study.

    return getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)


def _read_dataset_file(file: Path, target: str, task: str) -> tuple[pd.DataFrame, pd.Series]:
    frame = read_table(file, target, task)
    (target_column,) = find_columns([target], list(frame), file)
    return frame.drop(columns=[target_column]), frame[target_column]
