"""Inference of what a column of text contains: numbers, dates, durations, or else categories.

An ambiguous column raises an `InputError`, and every lossy decision emits a `ReadingWarning`. Unless stated otherwise,
`cells` is a Series of stripped strings in which "" is missing, and `column_label` identifies the column in messages.
"""

import datetime
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from tabjepa.errors import InputError
from tabjepa.tables.parsing import numeric, temporal
from tabjepa.tables.parsing.categories import factorize_cells, format_cell
from tabjepa.tables.parsing.cells import (
    MISSING_TOKENS,
    SPREADSHEET_ERROR_PATTERN,
    emit_reading_warning,
    format_examples,
    format_first_cell,
    match_missing,
)
from tabjepa.tables.parsing.numeric import AMBIGUOUS_MARK, NO_MARK, DecimalMarkHint, get_no_mark

ValueType = Literal["number", "date", "duration"]
# In the order in which the types are tried.
MATCHERS: dict[ValueType, Callable[[pd.Series], pd.Series]] = {
    "number": numeric.match_numbers,
    "date": temporal.match_dates,
    "duration": temporal.match_durations,
}
PLACEHOLDER_PATTERN = (
    r"unknown|unk|tb[acd]|missing|none|n\.?[/.]?[adv]\.?|k\.a\.|not .*|no data|pending|error|-+|\.+|\?+|\*+"
)
# A short string that starts like a number or a date.
VALUE_LIKE_PATTERN = r"(?i:[$€£]?\d|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -]\d).{0,20}"
# Up to this many distinct values can be the levels of a category.
MAX_LEVEL_COUNT = 12
# Up to this many distinct words among many values are taken to stand for missing values.
MAX_MISSING_WORD_COUNT = 5
DOMINANT_FRACTION = 0.9
# float64 represents every integer of up to this many digits.
MAX_EXACT_DIGITS = 15
# The approximate number of distinct cells on which a type is tried before the full column is matched.
TYPE_SAMPLE_SIZE = 200
# A two-digit year that is parsed as this year or later probably belongs to the previous century.
MIN_SUSPICIOUS_YEAR = 2040


@dataclass(frozen=True)
class ColumnFormat:
    """The type of a column's values, and how they are written.

    Attributes:
        value_type: The type that the cells are parsed as.
        notation: The decimal mark of numbers, the format of dates, or the leading unit of durations. Empty if unknown.
        unit: The unit that accompanies the numbers, such as "kg" or "%".
        is_explicit: Whether the user specified the notation, in which case inference does not override it.
    """

    value_type: ValueType
    notation: str = ""
    unit: str = ""
    is_explicit: bool = False

    def parse_cells(self, cells: pd.Series, column_label: str, suppress_warnings: bool = False) -> pd.Series:
        """Parse the cells as floats, timestamps or timedeltas. An invalid cell becomes missing, with a warning."""
        if self.value_type == "number" and self.notation != ",":
            literal_values = numeric.parse_float_literals(cells)
            if literal_values is not None:
                return pd.Series(literal_values, cells.index)

        indices, uniques = pd.factorize(cells, use_na_sentinel=False)
        distinct_cells = pd.Series(uniques, dtype=cells.dtype).fillna("")
        values = self._parse_distinct_cells(distinct_cells)
        if not suppress_warnings:
            self._warn_of_two_digit_years(distinct_cells, values, column_label)
            is_invalid = values.isna() & ~match_missing(distinct_cells)
            invalid_cells = cells[is_invalid.to_numpy()[indices]]
            _warn_of_invalid_cells(invalid_cells, self.value_type, column_label)
        return values.take(indices).set_axis(cells.index)

    def _parse_distinct_cells(self, cells: pd.Series) -> pd.Series:
        if self.value_type == "number":
            return numeric.parse_numbers(_strip_unit(cells, self.unit), self.notation)
        if self.value_type == "date":
            # pandas would parse the words "now" and "today".
            return temporal.parse_dates(cells.where(cells.str.contains(r"\d")), self.notation)
        return temporal.parse_durations(cells, self.notation)

    def _warn_of_two_digit_years(self, cells: pd.Series, values: pd.Series, column_label: str) -> None:
        if self.value_type != "date" or "%y" not in self.notation:
            return
        suspicious_cells = cells[values.dt.year >= MIN_SUSPICIOUS_YEAR]
        if len(suspicious_cells):
            emit_reading_warning(
                f"{column_label} has two-digit years, such as {suspicious_cells.iloc[0]!r}; "
                "00 to 68 are read as 2000 to 2068"
            )


def infer_format(
    cells: pd.Series, column_label: str, get_mark_hint: DecimalMarkHint = get_no_mark
) -> ColumnFormat | None:
    """Infer the format of a column, or return None if it holds categories or free text.

    Raises:
        InputError: If the column's notation is ambiguous or inconsistent.
    """
    literal_values = numeric.parse_float_literals(cells)
    if literal_values is not None and not (np.abs(literal_values) >= 10.0**MAX_EXACT_DIGITS).any():
        if numeric.has_unambiguous_point(cells):
            return ColumnFormat("number", ".")
        return ColumnFormat("number", numeric.infer_decimal_mark(cells, column_label, get_mark_hint))
    return _infer_format_by_matching(cells[cells != ""], column_label, get_mark_hint)


def adapt_format(
    known_format: ColumnFormat, cells: pd.Series, column_label: str, get_mark_hint: DecimalMarkHint = get_no_mark
) -> ColumnFormat:
    """Infer the format of new cells of a column whose format is known.

    The new cells keep the type and the unit. They can have another notation, but an ambiguous one is the known one.

    Raises:
        InputError: If the cells contain no value of the known type, but text other than placeholders.
    """

    def get_inherited_mark() -> str:
        return get_mark_hint() or known_format.notation

    value_type = known_format.value_type
    distinct_cells = _strip_unit(cells[cells != ""].drop_duplicates(), known_format.unit)
    distinct_cells = distinct_cells[~match_missing(distinct_cells)]
    is_match = MATCHERS[value_type](distinct_cells)
    if is_match.any():
        new_format = _infer_notation(
            value_type, distinct_cells[is_match], column_label, get_inherited_mark, known_format.notation
        )
        if new_format is not None:
            if (new_format.unit == "%") != (known_format.unit == "%"):
                emit_reading_warning(
                    f"{column_label} has percent signs in only one of the training data and the new data; "
                    "5% is read as 0.05"
                )
            return ColumnFormat(value_type, new_format.notation, known_format.unit)
    elif _match_placeholders(distinct_cells).all():
        return known_format
    if known_format.parse_cells(distinct_cells, column_label, suppress_warnings=True).notna().any():
        return known_format
    invalid_cell = distinct_cells[~_match_placeholders(distinct_cells)].iloc[0]
    raise InputError(f"{column_label} has {invalid_cell!r:.80}, which is not a {value_type}")


def parse_column(cells: pd.Series, path: Path) -> pd.Series:
    """Parse a column of the file `path` in its inferred format, without evidence from other columns."""
    column_label = describe_column(path, cells)
    column_format = infer_format(cells, column_label)
    if column_format is None:
        return mask_missing_text(cells, column_label)
    return column_format.parse_cells(cells, column_label)


def parse_numeric_column(cells: pd.Series, path: Path, separator: str) -> pd.Series:
    """Parse a column that must be numeric, of the file `path` with the field separator `separator`.

    Raises:
        InputError: If a cell is neither a number nor missing, or if the decimal mark is ambiguous.
    """
    column_label = describe_column(path, cells)
    present_cells = cells[~match_missing(cells)]
    invalid_cells = present_cells[~numeric.match_numbers(present_cells)]
    if len(invalid_cells):
        raise InputError(f"{column_label}, {format_first_cell(invalid_cells)} is not a number")
    decimal_mark = numeric.infer_decimal_mark(present_cells, column_label, lambda: infer_mark_from_separator(separator))
    return ColumnFormat("number", decimal_mark).parse_cells(cells, column_label)


def mask_missing_text(cells: pd.Series, column_label: str) -> pd.Series:
    """Replace missing-value tokens and spreadsheet errors in a text column with NA, and warn of the errors."""
    is_missing = cells.str.lower().isin(MISSING_TOKENS)
    if not cells.str.contains("^[#E]").any():  # Much faster than matching the full pattern.
        return cells.mask(is_missing)
    is_error = cells.str.fullmatch(f"(?:{SPREADSHEET_ERROR_PATTERN})", na=False)
    _warn_of_invalid_cells(cells[is_error & ~is_missing], "value", column_label)
    return cells.mask(is_missing | is_error)


def to_text_cells(column: pd.Series) -> pd.Series:
    """Convert a column of any objects to stripped strings with a default index, in which "" is missing."""
    if pd.api.types.infer_dtype(column) != "string":
        indices, values = factorize_cells(column)
        # The index of a missing value is -1, which selects the final "".
        strings = np.array([*map(_format_value, values), ""], object)
        column = pd.Series(strings[indices], name=column.name)
    return column.astype(object).fillna("").astype(str).str.strip().reset_index(drop=True)


def describe_column(path: Path, column: pd.Series) -> str:
    """Return the label that identifies a column of the file `path` in messages."""
    return f"{path}, column {column.name!r}"


def infer_mark_from_separator(separator: str) -> str:
    """Return what a field separator says of the decimal mark: files with semicolons often have decimal commas."""
    return AMBIGUOUS_MARK if separator == ";" else NO_MARK


def has_zero_padded_codes(cells: pd.Series) -> bool:
    """Return whether the cells are digit strings such as "01" and "007", which parsing as numbers would change."""
    present_cells = cells[~cells.str.lower().isin(MISSING_TOKENS)]
    return bool(present_cells.str.fullmatch(r"\d+").all() and present_cells.str.match(r"0\d").any())


def _infer_format_by_matching(
    nonempty_cells: pd.Series, column_label: str, get_mark_hint: DecimalMarkHint
) -> ColumnFormat | None:
    """Try each value type in turn, and warn if a column that resembles one of them is left as categories."""
    distinct_cells = nonempty_cells.drop_duplicates()
    is_missing = match_missing(distinct_cells) | distinct_cells.str.fullmatch(SPREADSHEET_ERROR_PATTERN)
    distinct_cells = distinct_cells[~is_missing]
    if distinct_cells.empty:
        return ColumnFormat("number")
    sample = distinct_cells.iloc[:: max(1, len(distinct_cells) // TYPE_SAMPLE_SIZE)]
    if not sample.str.contains(r"\d|(?i:inf)").any():
        return None

    rejection_reason = None
    for value_type, match_values in MATCHERS.items():
        unit = _infer_unit(sample) if value_type == "number" else ""
        if not match_values(_strip_unit(sample, unit)).any():
            continue
        unitless_cells = _strip_unit(distinct_cells, unit)
        is_match = match_values(unitless_cells)
        matches = _TypeMatches(nonempty_cells, values=distinct_cells[is_match], words=distinct_cells[~is_match])
        if value_type == "number" and matches.are_long_ids:
            return None
        if matches.are_words_missing_values:
            column_format = _infer_notation(value_type, unitless_cells[is_match], column_label, get_mark_hint)
            if column_format is not None:
                return replace(column_format, unit=unit or column_format.unit)
        elif matches.are_values_frequent:
            rejection_reason = f"it has {format_examples(matches.words)} among its {value_type}s"

    if rejection_reason is None and _looks_like_unknown_format(nonempty_cells, distinct_cells, sample):
        rejection_reason = f"{format_examples(sample)} match no known format of numbers, dates or times"
    if rejection_reason is not None:
        emit_reading_warning(f"{column_label} is read as categories, because {rejection_reason}")
    return None


@dataclass(frozen=True)
class _TypeMatches:
    """The distinct cells of a column, divided by whether they match one value type.

    Attributes:
        cells: The column's nonempty cells, with repetitions.
        values: The distinct cells that match.
        words: The distinct cells that do not match.
    """

    cells: pd.Series
    values: pd.Series
    words: pd.Series

    @property
    def are_long_ids(self) -> bool:
        """Whether most values are integers so long that distinct ones could become the same float."""
        return self.values.str.fullmatch(rf"\d{{{MAX_EXACT_DIGITS + 1},}}").mean() > 0.5

    @property
    def are_words_missing_values(self) -> bool:
        """Whether the words stand for missing values.

        Otherwise they are levels beside a few numbers, as in "2", "4" and "more", or codes of which some lack a letter.
        """
        if self.words.empty or _match_placeholders(self.words).all():
            return True
        value_cell_count, present_cell_count = self._count_cells()
        are_measurements = len(self.values) > MAX_LEVEL_COUNT or len(self.values) > max(2, value_cell_count / 2)
        has_few_words = self.words.str.lower().nunique() <= min(MAX_MISSING_WORD_COUNT, len(self.values) / 2)
        are_values_dominant = value_cell_count >= DOMINANT_FRACTION * present_cell_count
        return are_measurements and (has_few_words or are_values_dominant)

    @property
    def are_values_frequent(self) -> bool:
        """Whether there are so many values that the user probably expects the column to have their type."""
        value_cell_count, present_cell_count = self._count_cells()
        return (
            value_cell_count >= present_cell_count / 2
            or len(self.values) > len(self.words)
            or (len(self.values) > MAX_LEVEL_COUNT and value_cell_count > present_cell_count / 5)
        )

    def _count_cells(self) -> tuple[int, int]:
        """Return the number of cells that are values, and the number that are values or words."""
        value_cell_count = int(self.cells.isin(self.values).sum())
        return value_cell_count, value_cell_count + int(self.cells.isin(self.words).sum())


def _looks_like_unknown_format(nonempty_cells: pd.Series, distinct_cells: pd.Series, sample: pd.Series) -> bool:
    """Return whether the cells rarely repeat, and nearly all of them start like a number or a date."""
    is_high_cardinality = len(distinct_cells) > max(MAX_LEVEL_COUNT, len(nonempty_cells) / 4)
    return is_high_cardinality and sample.str.fullmatch(VALUE_LIKE_PATTERN).mean() > DOMINANT_FRACTION


def _infer_notation(
    value_type: ValueType,
    cells: pd.Series,
    column_label: str,
    get_mark_hint: DecimalMarkHint,
    preferred_notation: str = "",
) -> ColumnFormat | None:
    """Infer the format of cells that all match `value_type`, or return None if they only resemble dates."""
    if value_type == "date":
        date_format = temporal.infer_date_format(cells, column_label, preferred_notation)
        return None if date_format is None else ColumnFormat("date", date_format)
    if value_type == "duration":
        return ColumnFormat("duration", temporal.infer_leading_unit(cells, column_label, preferred_notation))
    symbols = numeric.find_symbols(cells)
    if len(symbols - {""}) > 1 or {"", "%"} <= symbols:
        symbol_names = " and ".join(symbol or "no symbol" for symbol in sorted(symbols))
        emit_reading_warning(f"{column_label} mixes numbers with {symbol_names}; check their scale")
    decimal_mark = numeric.infer_decimal_mark(cells, column_label, get_mark_hint)
    return ColumnFormat("number", decimal_mark, unit="%" if "%" in symbols else "")


def _infer_unit(distinct_cells: pd.Series) -> str:
    """Return the unit, such as "kg" or "usd", that most of many cells have, or "". Time units are left to durations."""
    if temporal.match_durations(distinct_cells).all():
        return ""
    if len(distinct_cells) <= MAX_LEVEL_COUNT or numeric.match_numbers(distinct_cells).mean() > 0.5:
        return ""
    _, units = numeric.split_units(distinct_cells)
    unit_counts = units.value_counts()
    has_majority = len(unit_counts) > 0 and unit_counts.iloc[0] > len(distinct_cells) / 2
    return str(unit_counts.index[0]) if has_majority else ""


def _strip_unit(cells: pd.Series, unit: str) -> pd.Series:
    if unit in ("", "%"):  # `parse_numbers` needs the percent signs.
        return cells
    numbers, units = numeric.split_units(cells)
    return cells.mask(units == unit, numbers)


def _match_placeholders(cells: pd.Series) -> pd.Series:
    is_placeholder = cells.str.lower().str.fullmatch(f"(?:{PLACEHOLDER_PATTERN})")
    return is_placeholder | cells.str.fullmatch(f"(?:{SPREADSHEET_ERROR_PATTERN})")


def _warn_of_invalid_cells(invalid_cells: pd.Series, expected_type: str, column_label: str) -> None:
    if len(invalid_cells):
        emit_reading_warning(
            f"{column_label} has {format_examples(invalid_cells)} in place of a {expected_type}; "
            f"{len(invalid_cells)} cell(s) are read as missing"
        )


def _format_value(value: object) -> str:
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    return format_cell(value)
