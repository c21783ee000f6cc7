"""Reading a directory of table files for the `tables` prior."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tabjepa.errors import InputError
from tabjepa.prior.real_tables import CLASS_TARGET, MIN_ROW_COUNT, NO_TARGET, NUMERIC_TARGET, RealTable, register_tables
from tabjepa.prior.table import MIN_MEAN_ROWS_PER_CLASS
from tabjepa.tables.column_names import find_columns
from tabjepa.tables.fingerprint import TableFingerprint
from tabjepa.tables.io.formats import SPREADSHEET_SUFFIXES
from tabjepa.tables.io.reader import read_records, read_table
from tabjepa.tables.ordinal import encode_frame
from tabjepa.tables.scaling import RobustLogScaler

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".arff", *SPREADSHEET_SUFFIXES)
# The names of hidden files, and of Excel's lock files.
IGNORED_PREFIXES = (".", "~$")
MAX_CELL_COUNT = 2**26
# Unless its task is given, a numeric column with at most this many distinct values holds classes.
MAX_NUMERIC_CLASS_COUNT = 10


class _TableFile(NamedTuple):
    path: Path
    target: str | None
    task: str | None


# Every arm of a study names the directory. The key is its files and their modification times.
_digest_cache: dict[object, str] = {}


def register_table_directory(directory: Path, target: str | None) -> str:
    """Read and register the tables in `directory`, and return their digest.

    Args:
        directory: The directory. If it has an `index.csv`, that lists the files, their targets and their tasks.
        target: The target column of each file if there is no index. None allows any suitable column.

    Raises:
        InputError: If there is no table, a file is unreadable or has no usable target, or the tables are too large.
    """
    files = _list_table_files(directory, target)
    cache_key = tuple((file, file.path.is_file() and file.path.stat().st_mtime_ns) for file in files)
    if cache_key not in _digest_cache:
        _digest_cache[cache_key] = _register_table_files(files)
    return _digest_cache[cache_key]


def make_real_table(values: np.ndarray, roles: list[int]) -> RealTable:
    """Scale `values` [rows, columns] robustly, so that they fit float32, and pair them with each column's role."""
    scaled = RobustLogScaler().fit_transform(values)
    return RealTable(np.ascontiguousarray(scaled, np.float32), np.array(roles, np.int8))


def _list_table_files(directory: Path, target: str | None) -> list[_TableFile]:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    index_file = directory / "index.csv"
    if index_file.is_file():
        records = read_records(index_file, ("file", "task", "target")).to_dict("records")
        files = [
            _TableFile(directory / record["file"].replace("\\", "/"), record["target"], record["task"].lower())
            for record in records
        ]
    else:
        paths = [path for path in sorted(directory.iterdir()) if path.suffix.lower() in TABLE_SUFFIXES]
        files = [_TableFile(path, target, None) for path in paths if not path.name.startswith(IGNORED_PREFIXES)]
    if not files:
        raise InputError(f"{directory} has no table file: no name ends in {', '.join(TABLE_SUFFIXES)}")
    return files


def _register_table_files(files: list[_TableFile]) -> str:
    tables: list[RealTable] = []
    fingerprints = {}
    for file in files:
        frame = read_table(file.path, file.target, file.task or "auto")
        if frame.size + sum(table.values.size for table in tables) > MAX_CELL_COUNT:
            raise InputError(f"with {file.path}, the tables exceed the limit of {MAX_CELL_COUNT:,} cells")
        tables.append(_encode_table(frame, file))
        fingerprints[str(file.path)] = TableFingerprint.from_frame(frame)
    return register_tables(tables, fingerprints)


def _encode_table(frame: pd.DataFrame, file: _TableFile) -> RealTable:
    target = find_columns([file.target], list(frame), file.path)[0] if file.target else None
    if file.task not in (None, "classification", "regression"):
        raise InputError(f"the task of {file.path} is {file.task!r}, not classification or regression")
    roles = [
        _infer_role(column, file.task) if not target or name == target else NO_TARGET for name, column in frame.items()
    ]
    if len(roles) < 2 or set(roles) == {NO_TARGET}:
        raise InputError(
            f"{file.path} needs a feature, and a target with at least {MIN_ROW_COUNT} numbers or repeated labels"
        )
    return make_real_table(encode_frame(frame), roles)


def _infer_role(column: pd.Series, task: str | None) -> int:
    distinct_count = column.nunique()
    if column.count() < MIN_ROW_COUNT or distinct_count < 2:
        return NO_TARGET
    is_continuous = task == "regression" or (task is None and distinct_count > MAX_NUMERIC_CLASS_COUNT)
    if is_continuous and pd.api.types.is_numeric_dtype(column):
        return NUMERIC_TARGET
    has_repeated_labels = distinct_count <= column.count() / MIN_MEAN_ROWS_PER_CLASS
    return CLASS_TARGET if task != "regression" and has_repeated_labels else NO_TARGET
