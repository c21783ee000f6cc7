"""Writing of tables as CSV, TSV or Parquet, with text protected from being evaluated as spreadsheet formulas."""

import io
import re
from pathlib import Path

import pandas as pd

from tabjepa.errors import InputError
from tabjepa.storage import Location

# A spreadsheet evaluates a cell that starts like this, unless an apostrophe precedes it. Signed numbers are harmless.
# Leading apostrophes match too, so that escaping is reversible.
FORMULA_PATTERN = re.compile(r"(?![+-][\d.]*\Z)'*[=+\-@\t\r]")
WRITABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", "")


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate. Return any other cell unchanged."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell[1:]) else cell


def format_csv(table: pd.DataFrame, separator: str = ",") -> str:
    """Format a table as delimited text, without its index, with unrounded numbers and escaped formulas."""
    escaped_table = table.copy()
    for index, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            escaped_table.isetitem(index, table.iloc[:, index].map(escape_formula))
    return escaped_table.rename(columns=escape_formula).to_csv(index=False, sep=separator, lineterminator="\n")


def validate_table_suffix(path: Path) -> None:
    """Raise an `InputError` if the suffix of `path` names a format that `write_table` does not write."""
    if path.suffix.lower() not in WRITABLE_SUFFIXES:
        raise InputError(f"cannot write {path}: name a .csv, .tsv or .parquet file")


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write a table atomically, as Parquet or TSV if the suffix of `path` says so, and otherwise as CSV."""
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        buffer = io.BytesIO()
        table.to_parquet(buffer, index=False)
        content = buffer.getvalue()
    else:
        content = format_csv(table, "\t" if suffix == ".tsv" else ",").encode()
    Location.from_address(path).write_bytes(content)
