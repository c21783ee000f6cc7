"""The cells of one file, and their conversion to typed columns."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from tabjepa.errors import InputError
from tabjepa.tables.column_names import find_columns
from tabjepa.tables.io.delimited import NO_SEPARATOR
from tabjepa.tables.io.formats import SPREADSHEET_SUFFIXES
from tabjepa.tables.io.summary_rows import find_summary_rows
from tabjepa.tables.parsing.cells import emit_reading_warning, format_examples, format_first_cell
from tabjepa.tables.parsing.column_format import (
    ColumnFormat,
    adapt_format,
    describe_column,
    has_zero_padded_codes,
    infer_format,
    infer_mark_from_separator,
    mask_missing_text,
    to_text_cells,
)
from tabjepa.tables.parsing.numeric import NO_MARK, infer_table_decimal_mark, match_numbers
from tabjepa.tables.parsing.temporal import ISO_8601, parse_utc_offsets
from tabjepa.tables.target import MAX_INFERRED_CLASS_COUNT, infer_task

# A format of None leaves a column as text.
ColumnFormats = dict[Hashable, ColumnFormat | None]

# The values of `predict --type`.
FORMATS_BY_TYPE_NAME = {
    "number": ColumnFormat("number"),
    "decimal-point": ColumnFormat("number", ".", is_explicit=True),
    "decimal-comma": ColumnFormat("number", ",", is_explicit=True),
    "date": ColumnFormat("date", ISO_8601),
    "day-first": ColumnFormat("date", "%d/%m/%Y", is_explicit=True),
    "month-first": ColumnFormat("date", "%m/%d/%Y", is_explicit=True),
    "time": ColumnFormat("duration"),
    "category": None,
    "text": None,
}
TYPE_NAMES_BY_DTYPE_KIND = {"i": "number", "u": "number", "f": "number", "M": "date", "m": "time"}
# The part of a table that is inspected for a missing header.
HEADER_CHECK_ROW_COUNT = 1_000
HEADER_CHECK_COLUMN_COUNT = 50


@dataclass(frozen=True)
class RawTable:
    """The content of a table file before type inference.

    Attributes:
        path: The file.
        cells: Stripped strings for delimited text and spreadsheets. Typed columns for Parquet and ARFF.
        separator: The field separator, or None if the file format has its own types.
    """

    path: Path
    cells: pd.DataFrame
    separator: str | None = None

    @property
    def is_text(self) -> bool:
        """Whether every cell is a string, because the file format has no types."""
        return self.separator is not None

    def find_columns(self, names: Sequence[Hashable]) -> list[Hashable]:
        """Return the file's column name for each of `names`, ignoring letter case and surrounding whitespace.

        Raises:
            InputError: If a column is absent. The message says so if the likely cause is a missing header.
        """
        try:
            return find_columns(names, list(self.cells), self.path)
        except InputError:
            if not self.is_text or not is_header_missing(self.cells):
                raise
            first_row = format_examples(pd.Series(self.cells.columns))
            raise InputError(
                f"{self.path} has no header: its first row is data ({first_row}). Add a row of column names"
            ) from None

    def drop_summary_rows(self, trailing_only: bool = False) -> Self:
        """Return the table without its rows of totals and averages, and warn of them.

        Args:
            trailing_only: Whether to drop only verified summary rows at the end of the table, so that all other rows
                keep their positions.
        """
        if not self.is_text:
            return self
        summary_rows = find_summary_rows(self.cells)
        if summary_rows.empty:
            return self
        dropped_rows = summary_rows
        if trailing_only:
            verified_rows = find_summary_rows(self.cells, verified_only=True)
            trailing_rows = np.arange(len(self.cells) - len(verified_rows), len(self.cells))
            dropped_rows = verified_rows[verified_rows == trailing_rows]
        self._warn_of_summary_rows(dropped_rows, "dropped")
        self._warn_of_summary_rows(summary_rows.difference(dropped_rows), "predicted like any other row")
        return replace(self, cells=self.cells.drop(dropped_rows))

    def infer_formats(self, types: Mapping[str, str], target: str | None = None, task: str = "auto") -> ColumnFormats:
        """Return the format of each column that needs parsing: the text columns, and those in `types`.

        Args:
            types: A key of `FORMATS_BY_TYPE_NAME` for each column whose type the user specified.
            target: The name of the target column, whose class labels must stay as they are written.
            task: "classification", "regression" or "auto".
        """
        for type_name in types.values():
            if type_name not in FORMATS_BY_TYPE_NAME:
                raise InputError(f"unknown column type {type_name!r}; choose from {', '.join(FORMATS_BY_TYPE_NAME)}")
        type_names = dict(zip(self.find_columns(list(types)), types.values(), strict=True))
        target_names = self.find_columns([target]) if target else []
        formats: ColumnFormats = {}
        for name, column in self.cells.items():
            if name in type_names:
                formats[name] = self._complete_requested_format(column, FORMATS_BY_TYPE_NAME[type_names[name]])
            elif name in target_names and (self.is_text or pd.api.types.infer_dtype(column) == "string"):
                formats[name] = self._infer_target_format(self._to_text(column), task)
            elif self.is_text:
                formats[name] = infer_format(column, describe_column(self.path, column), self._get_mark_hint)
        return formats

    def parse_columns(self, formats: ColumnFormats, keep_utc_offsets: bool = False) -> pd.DataFrame:
        """Return the table with the columns in `formats` parsed.

        Args:
            formats: The result of `infer_formats`.
            keep_utc_offsets: Whether dates with UTC offsets stay text, instead of being converted to UTC.
        """
        if not formats:
            return self.cells
        columns = {
            name: self._parse_column(column, formats[name], keep_utc_offsets) if name in formats else column
            for name, column in self.cells.items()
        }
        return pd.DataFrame(columns).reset_index(drop=True)

    def parse_test_column(
        self, name: Hashable, train_column: pd.Series, train_format: ColumnFormat | None, train_table: "RawTable"
    ) -> pd.Series:
        """Parse a column as the type that it has in the training file.

        Args:
            name: The column's name in this table.
            train_column: The parsed training column.
            train_format: The format of the training column, or None if it is text or needed no parsing.
            train_table: The training file.
        """
        column = self.cells[name]
        if not self.is_text and (train_format is None or column.dtype.kind != "O"):
            return column
        if train_column.isna().all():  # The estimators ignore such a column.
            return column
        if train_format is None:
            train_format = FORMATS_BY_TYPE_NAME[TYPE_NAMES_BY_DTYPE_KIND.get(train_column.dtype.kind, "text")]
        if train_format is None:
            # A training file with types can have a level, such as "NA", that would otherwise be read as missing.
            is_known_level = column.isin(train_column.dropna()) & (column != "")
            return mask_missing_text(column, describe_column(self.path, column)).mask(is_known_level, column)
        if train_format.is_explicit:
            column_format = self._complete_requested_format(column, train_format)
        else:
            column_format = self._adapt_train_format(column, train_format, train_table)
        return self._parse_column(column, column_format, keep_utc_offsets=True)

    def _adapt_train_format(
        self, column: pd.Series, train_format: ColumnFormat, train_table: "RawTable"
    ) -> ColumnFormat:
        train_mark = NO_MARK
        if train_format.value_type == "number":
            # A file with another separator was probably saved by another program, or in another locale.
            if self.separator in (train_table.separator, NO_SEPARATOR):
                train_mark = train_format.notation or train_table._get_mark_hint()
            train_format = replace(train_format, notation=NO_MARK)

        def get_mark_hint() -> str:
            return self._observed_mark or train_mark or self._get_mark_hint()

        return adapt_format(train_format, self._to_text(column), describe_column(self.path, column), get_mark_hint)

    def _complete_requested_format(self, column: pd.Series, requested: ColumnFormat | None) -> ColumnFormat | None:
        """Infer the part of the notation that the user's type name leaves open."""
        if requested is None or (requested.value_type == "number" and requested.notation):
            return requested
        column_label = describe_column(self.path, column)
        inferred = adapt_format(requested, self._to_text(column), column_label, self._get_mark_hint)
        if requested.is_explicit and {requested.notation[:2], inferred.notation[:2]} == {"%d", "%m"}:
            raise InputError(
                f"{column_label} has dates that can only be read as {inferred.notation}, which contradicts its --type"
            )
        return replace(inferred, is_explicit=requested.is_explicit)

    def _infer_target_format(self, cells: pd.Series, task: str) -> ColumnFormat | None:
        """Infer the target's format. Class labels stay text, unless they are numbers that survive a round trip."""
        if task == "classification" or (task != "regression" and has_zero_padded_codes(cells)):
            return None
        column_label = describe_column(self.path, cells)
        column_format = infer_format(cells, column_label, self._get_mark_hint)
        if task == "regression" and column_format is None and match_numbers(cells).any():
            return self._complete_requested_format(cells, FORMATS_BY_TYPE_NAME["number"])
        if task == "regression" or column_format is None or column_format.value_type != "number":
            return column_format

        values = column_format.parse_cells(cells, column_label, suppress_warnings=True).dropna()
        labels = cells[values.index].str.removesuffix(".0")
        would_merge_labels = values.nunique() < labels.nunique() <= min(MAX_INFERRED_CLASS_COUNT, len(values) // 2)
        would_change_labels = infer_task(values) == "classification" and not labels.str.fullmatch(r"-?\d+").all()
        return None if would_merge_labels or would_change_labels else column_format

    def _parse_column(self, column: pd.Series, column_format: ColumnFormat | None, keep_utc_offsets: bool) -> pd.Series:
        column_label = describe_column(self.path, column)
        if column_format is None:
            return mask_missing_text(column, column_label) if self.is_text else column
        cells = self._to_text(column)
        values = column_format.parse_cells(cells, column_label)
        if keep_utc_offsets and column_format.value_type == "date" and not np.isnan(parse_utc_offsets(cells)).all():
            # No dtype stores an offset for each cell, and the estimators can parse text.
            return cells.where(values.notna())
        return values

    def _to_text(self, column: pd.Series) -> pd.Series:
        return column if self.is_text else to_text_cells(column).set_axis(column.index)

    def _get_mark_hint(self) -> str:
        return self._observed_mark or infer_mark_from_separator(self.separator or "")

    @cached_property
    def _observed_mark(self) -> str:
        """The decimal mark that the table's unambiguous columns use."""
        if not self.is_text:
            return NO_MARK
        mark = infer_table_decimal_mark(column for _, column in self.cells.items())
        # The numeric cells of a spreadsheet were converted to text with points, whatever mark its text cells use.
        if self.path.suffix.lower() in SPREADSHEET_SUFFIXES and mark != ".":
            return NO_MARK
        return mark

    def _warn_of_summary_rows(self, rows: pd.Index, treatment: str) -> None:
        if rows.empty:
            return
        example = format_first_cell(self.cells.loc[rows[:1]].agg(str(self.separator).join, axis=1))
        emit_reading_warning(
            f"{self.path} has {len(rows)} row(s) of totals or averages, which are {treatment}, such as {example}"
        )


def is_header_missing(cells: pd.DataFrame) -> bool:
    """Return whether the column names look like data: numbers above numbers, or words that recur in their columns."""
    head = cells.iloc[:HEADER_CHECK_ROW_COUNT, :HEADER_CHECK_COLUMN_COUNT]
    is_numeric_column = np.array([match_numbers(column).mean() > 0.5 for _, column in head.items()])
    if is_numeric_column.any():
        names = pd.Series(head.columns, dtype=object).astype(str)[is_numeric_column]
        return bool(match_numbers(names).all() and not _are_consecutive_integers(names))
    equals_name = head == head.columns
    has_repeated_header = equals_name.all(axis=1).any()
    return bool(equals_name.any().mean() > 0.5 and not has_repeated_header)


def _are_consecutive_integers(names: pd.Series) -> bool:
    """Return whether the names number their columns, as pandas' default names do."""
    return len(names) > 1 and names.str.fullmatch(r"\d+").all() and (names.map(float).diff().iloc[1:] == 1).all()
