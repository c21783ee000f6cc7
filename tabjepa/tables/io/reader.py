"""The entry points for reading table files: CSV, TSV, spreadsheets, Parquet and ARFF.

Every function raises an `InputError` for a file that is unreadable or ambiguous, and emits a `ReadingWarning` for each
decision that the user should check.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tabjepa.errors import InputError
from tabjepa.tables.io import formats
from tabjepa.tables.io.delimited import NO_SEPARATOR, SEPARATORS, detect_layout, split_cells
from tabjepa.tables.io.raw_table import RawTable, is_header_missing
from tabjepa.tables.parsing.cells import emit_reading_warning

MAX_FILE_BYTES = 2**30


class TrainTestTables(NamedTuple):
    """A training file and a test file, parsed consistently.

    Attributes:
        train: The training table, including the target.
        test_features: The training table's feature columns, with one row for each row of the test file.
        test_passthrough: The requested columns of the test file, unparsed, with the same rows.
    """

    train: pd.DataFrame
    test_features: pd.DataFrame
    test_passthrough: pd.DataFrame


@dataclass(frozen=True)
class _TextCells:
    cells: pd.DataFrame
    separator: str
    dropped_empty_row_count: int


def read_table(path: Path, target: str | None = None, task: str = "auto") -> pd.DataFrame:
    """Read a file into columns of numbers, dates, durations or text, with NA for missing values.

    Title rows, empty rows, and rows of totals or averages are dropped.

    Args:
        path: The file. Its suffix selects the format, and the default is delimited text.
        target: The name of the target column, whose class labels stay as they are written.
        task: "classification", "regression" or "auto". It affects only how the target is parsed.
    """
    raw_table = _read_raw_table(path).drop_summary_rows()
    return raw_table.parse_columns(raw_table.infer_formats({}, target, task))


def read_train_test(
    train_path: Path,
    test_path: Path,
    target: str,
    task: str = "auto",
    types: Mapping[str, str] | None = None,
    keep: Sequence[str] = (),
) -> TrainTestTables:
    """Read a training file and a test file.

    A few test rows may not reveal a column's type, so each test column is parsed as it was in the training file.

    Args:
        train_path: The file with the features and the target.
        test_path: The file with the features. Its rows keep their positions, so empty ones between them are kept.
        target: The name of the target column.
        task: "classification", "regression" or "auto". It affects only how the target is parsed.
        types: The type name, as in `predict --type`, of each column whose type is not to be inferred.
        keep: The columns of the test file to return unparsed, such as ids.
    """
    raw_train = _read_raw_table(train_path).drop_summary_rows()
    train_formats = raw_train.infer_formats(types or {}, target, task)
    (target_name,) = raw_train.find_columns([target])
    train = raw_train.parse_columns(train_formats, keep_utc_offsets=True)
    feature_names = [name for name in raw_train.cells if name != target_name]

    single_column = feature_names[0] if len(feature_names) == 1 else None
    raw_test = _read_raw_table(test_path, single_column, keep_empty_rows=True).drop_summary_rows(trailing_only=True)
    test_columns = {
        name: raw_test.parse_test_column(test_name, train[name], train_formats.get(name), raw_train)
        for name, test_name in zip(feature_names, raw_test.find_columns(feature_names), strict=True)
    }
    passthrough_names = list(dict.fromkeys(raw_test.find_columns(keep)))
    return TrainTestTables(train, pd.DataFrame(test_columns, raw_test.cells.index), raw_test.cells[passthrough_names])


def read_records(path: Path, required: tuple[str, ...]) -> pd.DataFrame:
    """Read a file whose schema tabjepa defines, such as a suite's index, without parsing its cells.

    Args:
        path: A delimited text file or a spreadsheet.
        required: The columns that the file must have.

    Returns:
        Stripped strings under column names in snake case. `attrs["separator"]` is the file's field separator.
    """
    text_cells = _read_text_cells(path)
    frame = text_cells.cells
    frame.columns = ["_".join(name.lower().replace("-", " ").split()) for name in frame]
    _validate_unique_names(path, frame)
    absent_names = [name for name in required if name not in frame]
    if absent_names:
        raise InputError(f"{path} lacks the column(s) {', '.join(absent_names)}; it has {', '.join(frame)}")
    frame.attrs["separator"] = text_cells.separator
    return frame


def _read_raw_table(path: Path, single_column: Hashable | None = None, keep_empty_rows: bool = False) -> RawTable:
    _validate_file(path)
    suffix = path.suffix.lower()
    if suffix == ".arff":
        return RawTable(path, formats.read_arff(path))
    if suffix in formats.PARQUET_SUFFIXES:
        return RawTable(path, formats.read_parquet(path))
    text_cells = _read_text_cells(path, single_column, keep_empty_rows)
    if keep_empty_rows:
        _warn_of_empty_rows(path, text_cells)
    return RawTable(path, text_cells.cells, text_cells.separator)


def _read_text_cells(path: Path, single_column: Hashable | None = None, keep_empty_rows: bool = False) -> _TextCells:
    """Read every cell as a stripped string, without title rows, empty rows and unnamed columns.

    Args:
        path: A delimited text file or a spreadsheet.
        single_column: The header by which to recognize a single-column file, in which all empty rows are kept.
        keep_empty_rows: Whether to keep the empty rows that a nonempty row follows.
    """
    _validate_file(path)
    if path.suffix.lower() in formats.SPREADSHEET_SUFFIXES:
        text = formats.convert_spreadsheet_to_csv(path)
        layout = detect_layout(path, text, ",", single_column)
    else:
        text = formats.read_text(path)
        layout = detect_layout(path, text, SEPARATORS, single_column)
    cells = split_cells(path, text, layout)
    is_single_column = layout.separator == NO_SEPARATOR
    is_nonempty = cells != ""

    is_named_column = pd.Series([bool(name) for name in layout.header], index=cells.columns)
    # An unnamed first column is the row index that pandas and R write.
    has_unnamed_values = (~is_named_column & is_nonempty.any()).iloc[1:]
    if has_unnamed_values.any():
        column_number = has_unnamed_values.index[has_unnamed_values][-1]
        raise InputError(f"{path}: column {column_number} has values but no name in the header")

    is_kept_row = is_nonempty.any(axis=1) | is_single_column
    if keep_empty_rows:
        is_kept_row |= is_kept_row[::-1].cummax()
    cells = cells.loc[is_kept_row, is_named_column].set_axis([name for name in layout.header if name], axis=1)
    _validate_unique_names(path, cells)
    if not is_single_column:
        cells = _drop_repeated_headers(cells)
    if cells.empty:
        raise InputError(f"{path} has a header but no rows")
    return _TextCells(cells.reset_index(drop=True), layout.separator, int((~is_kept_row).sum()))


def _drop_repeated_headers(cells: pd.DataFrame) -> pd.DataFrame:
    """Drop the copies of the header that concatenated files contain."""
    if not (cells.iloc[:, 0] == cells.columns[0]).any() or is_header_missing(cells):
        return cells
    return cells[(cells != cells.columns).any(axis=1)]


def _warn_of_empty_rows(path: Path, text_cells: _TextCells) -> None:
    empty_rows = text_cells.cells.index[(text_cells.cells == "").all(axis=1)]
    if len(empty_rows):
        emit_reading_warning(
            f"{path} has {len(empty_rows)} empty row(s), from row {empty_rows[0] + 1}. "
            "Each gets a prediction, so that the output rows align with the input rows"
        )
    if text_cells.dropped_empty_row_count:
        emit_reading_warning(
            f"{path} has {text_cells.dropped_empty_row_count} row(s) of empty cells below its data, "
            "which get no prediction"
        )


def _validate_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB for a table file")


def _validate_unique_names(path: Path, cells: pd.DataFrame) -> None:
    duplicate_names = [name for name, count in Counter(cells.columns).items() if count > 1]
    if not duplicate_names:
        return
    problem = f"has more than one column named {duplicate_names[0]!r}"
    if is_header_missing(cells):
        raise InputError(f"{path} probably has no header: its first row {problem}")
    raise InputError(f"{path} {problem}")
