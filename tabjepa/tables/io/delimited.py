"""Splitting of delimited text into cells, with detection of the separator and of title rows above the header."""

import contextlib
import csv
import io
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from tabjepa.errors import InputError
from tabjepa.tables.parsing.cells import emit_reading_warning
from tabjepa.tables.parsing.numeric import match_numbers

SEPARATORS = ",;\t|"
# The separator of a single-column file: a control character that does not occur in text.
NO_SEPARATOR = "\x1f"
# The layout is detected from at most this many leading lines and characters.
MAX_HEAD_LINES = 200
MAX_HEAD_CHARACTERS = 2**22
BLOCK_BYTES = 2**24
MAX_FIELD_CHARACTERS = 2**31 - 1


@dataclass(frozen=True)
class Layout:
    """The structure of a delimited text file.

    Attributes:
        separator: The field separator, or `NO_SEPARATOR` for a single-column file.
        header: The column names, with "" for an unnamed column.
        header_line_count: The number of lines up to and including the header.
        consistency: The fraction of the inspected rows that are the header, or follow it and have as many fields.
    """

    separator: str
    header: list[str]
    header_line_count: int
    consistency: float


def detect_layout(path: Path, text: str, separators: str, single_column: Hashable | None) -> Layout:
    """Detect the separator and the header of a file.

    Args:
        path: Identifies the file in messages.
        text: The content of the file.
        separators: The candidate separators.
        single_column: If a line consists of this name, it is the header of a single-column file.

    Raises:
        InputError: If no line can be the header.
    """
    head_lines = list(itertools.islice(io.StringIO(text[:MAX_HEAD_CHARACTERS]), MAX_HEAD_LINES))
    if single_column is not None:
        name = str(single_column)
        for line_number, line in enumerate(head_lines, start=1):
            if line.strip().strip('"').casefold() == name.casefold():
                return Layout(NO_SEPARATOR, [name], line_number, consistency=1.0)

    candidates = [_fit_layout(head_lines, separator) for separator in separators]
    layouts = [layout for layout in candidates if layout is not None]
    if not layouts:
        expected = "a header" if single_column is None else f"the header {single_column!r}, or a header"
        raise InputError(f"{path} has no header: expected {expected} of two or more columns separated by , ; | or tabs")
    return max(layouts, key=lambda layout: (layout.consistency, len(layout.header)))


def split_cells(path: Path, text: str, layout: Layout) -> pd.DataFrame:
    """Return the stripped cells below the header, in columns named "1", "2" and so on.

    Raises:
        InputError: If a row has the wrong number of fields or an unbalanced quote.
    """
    names = [str(number) for number in range(1, len(layout.header) + 1)]
    body = "".join(text.split("\n", layout.header_line_count)[layout.header_line_count :])
    # In a single-column file, an empty line is a row with a missing value.
    keep_empty_lines = len(names) == 1 and bool(body.strip())
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO((body.rstrip("\n") + "\n").encode(errors="replace")),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=True,
                ignore_empty_lines=not keep_empty_lines,
                invalid_row_handler=lambda row: "error" if row.text.strip(f" \t{layout.separator}") else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        _validate_rows(path, body, layout)  # Its errors name the line, which Arrow's do not.
        raise InputError(f"{path}, counting rows below the header: {error}") from None
    columns = {name: table[name].to_pandas() for name in names}
    has_multiline_cell = '"' in body and any(cells.str.contains("\n", regex=False).any() for cells in columns.values())
    if has_multiline_cell:
        _validate_rows(path, body, layout)
    return pd.DataFrame({name: cells.str.strip() for name, cells in columns.items()})


def _fit_layout(head_lines: list[str], separator: str) -> Layout | None:
    """Return the layout under `separator`, or None if no row can be a header of two or more columns."""
    reader = csv.reader(head_lines, delimiter=separator, skipinitialspace=True)
    rows = []
    line_numbers = []
    # If a field exceeds the size limit of the csv module, the rows before it decide.
    with contextlib.suppress(csv.Error):
        for fields in reader:
            row = [field.strip() for field in fields]
            if any(row):
                rows.append(row)
                line_numbers.append(reader.line_num)

    width_counts = Counter(len(row) for row in rows if len(row) > 1)
    if not width_counts:
        return None
    modal_width = max(width_counts, key=lambda width: (width_counts[width], width))
    width_tolerance = 1 if modal_width > 3 else 0
    # Spreadsheets pad a title to the table's width, but leave most of its cells empty.
    max_nonempty_count = max(_count_nonempty(row) for row in rows if len(row) == modal_width)
    min_name_count = max(2, max_nonempty_count - 1)
    for index, row in enumerate(rows):
        if abs(len(row) - modal_width) <= width_tolerance and _count_nonempty(row) >= min_name_count:
            consistent_row_count = sum(len(later_row) == len(row) for later_row in rows[index:])
            return Layout(separator, row, line_numbers[index], consistent_row_count / len(rows))
    return None


def _count_nonempty(row: list[str]) -> int:
    return sum(map(bool, row))


def _validate_rows(path: Path, body: str, layout: Layout) -> None:
    """Raise for a row with the wrong number of fields, or an unbalanced quote that merges several rows into one."""
    lines = io.StringIO(body).readlines()
    column_count = len(layout.header)
    suspicious_line_labels = []
    start_index = 0
    with _raise_field_size_limit():
        reader = csv.reader(lines, delimiter=layout.separator)
        for fields in reader:
            row_lines = lines[start_index : reader.line_num]
            line_label = f"{path}, line {layout.header_line_count + start_index + 1}"
            start_index = reader.line_num
            is_multiline = len(row_lines) > 1
            ends_inside_quote = bool(fields) and fields[-1].endswith("\n")
            if (is_multiline or ends_inside_quote) and _has_unbalanced_quote(row_lines, layout):
                raise InputError(
                    f"{line_label} opens a quote that extends to line {layout.header_line_count + reader.line_num}, so "
                    f"the row boundaries are ambiguous: {row_lines[0].strip()!r:.80}. "
                    'Enclose the cell in quotes, and write a quote within it as ""'
                )
            if is_multiline and column_count > 1 and _are_complete_rows(row_lines, layout):
                suspicious_line_labels.append(line_label)
            if len(fields) != column_count and any(map(str.strip, fields)):
                raise InputError(
                    f"{line_label}: Expected {column_count} columns, got {len(fields)}: {row_lines[0].strip()!r:.80}"
                )
    if suspicious_line_labels:
        emit_reading_warning(
            f"{suspicious_line_labels[0]} opens a quote over lines that each look like a row. "
            "They are read as one row; check the file"
        )


@contextlib.contextmanager
def _raise_field_size_limit() -> Iterator[None]:
    """Temporarily raise the process-wide field size limit of the csv module."""
    previous_limit = csv.field_size_limit(MAX_FIELD_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _has_unbalanced_quote(lines: list[str], layout: Layout) -> bool:
    """Return whether the lines of one record are invalid CSV, or are complete rows that share a numeric column."""
    try:
        next(csv.reader(lines, delimiter=layout.separator, strict=True))
    except csv.Error:
        return True
    if not _are_complete_rows(lines, layout):
        return False
    rows = pd.DataFrame([line.strip().split(layout.separator) for line in lines]).astype(str)
    return any(match_numbers(column).all() for _, column in rows.items())


def _are_complete_rows(lines: list[str], layout: Layout) -> bool:
    return all(line.count(layout.separator) == len(layout.header) - 1 for line in lines)
