"""Codecs, which convert a column to one float per row and back. Missing values are NaN.

A codec is inferred from the training rows, and then encodes new rows consistently, whatever their dtype. Pickled
estimators contain codecs, so renaming a field requires a migration.
"""

import datetime
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from tabjepa.errors import InputError
from tabjepa.tables.parsing.categories import (
    DECIMAL_PATTERN,
    compute_level_keys,
    factorize_cells,
    format_cell,
    get_natural_sort_key,
    index_by_normalized_form,
    normalize_key,
)
from tabjepa.tables.parsing.cells import SPREADSHEET_ERROR_PATTERN
from tabjepa.tables.parsing.column_format import ColumnFormat, adapt_format, infer_format, to_text_cells
from tabjepa.tables.parsing.numeric import DecimalMarkHint, get_no_mark, infer_table_decimal_mark
from tabjepa.tables.parsing.temporal import ISO_8601, parse_utc_offsets

# In seconds resolution, because nanoseconds would overflow for dates outside the years 1677 to 2262.
EPOCH = pd.Timestamp(0, unit="s")
ONE_DAY = pd.Timedelta(1, unit="D").as_unit("s")
HOURS_PER_DAY = 24
SECONDS_PER_DAY = 86_400
# The categorical columns of the pretraining tables have up to about this many levels.
MAX_LOW_CARDINALITY = 12


@dataclass(frozen=True)
class NumericCodec:
    """A codec for numbers, durations and clock times.

    Attributes:
        is_duration: Whether the values are durations or clock times, which are encoded in days.
        column_format: The format of the training cells, or None if they needed no parsing.
    """

    is_duration: bool = False
    column_format: ColumnFormat | None = None

    def encode_column(self, column: pd.Series, suppress_warnings: bool = False) -> np.ndarray:
        """Return the values as floats. An invalid cell among valid ones becomes NaN, with a warning."""
        column_format = self.column_format or ColumnFormat("duration" if self.is_duration else "number")
        return to_floats(column, column_format, suppress_warnings)

    def decode_values(self, values: np.ndarray) -> Any:
        """Return the values unchanged, or for durations as timedeltas rounded to seconds."""
        return pd.to_timedelta(values, unit="D").round("s") if self.is_duration else values


@dataclass(frozen=True)
class DatetimeCodec:
    """A codec for timestamps, which are encoded as days since 1970.

    If the training column has a time zone or UTC offsets, the days are in UTC. Otherwise they are in local time.

    Attributes:
        timezone: The time zone of the training column's dtype, or None.
        resolution: "D" or "s", to which decoded timestamps are rounded.
        date_format: The format of the training cells, if they were text.
        utc_offsets: The UTC offsets in hours that the training cells specified, the most frequent first.
    """

    timezone: Any
    resolution: str
    date_format: str = ISO_8601
    utc_offsets: tuple[float, ...] = ()

    def encode_column(self, column: pd.Series, suppress_warnings: bool = False) -> np.ndarray:
        """Return the days since 1970. A cell without a UTC offset is in the local time of the training column."""
        days = to_epoch_days(column, self.date_format, suppress_warnings)
        offsets = _extract_utc_offsets(column)
        if self.timezone is None and not self.utc_offsets:
            return days + np.nan_to_num(offsets) / HOURS_PER_DAY
        return np.where(np.isnan(offsets), days - self._compute_default_offsets(days) / HOURS_PER_DAY, days)

    def to_local_days(self, column: pd.Series, days: np.ndarray) -> np.ndarray:
        """Convert `days`, the result of `encode_column(column)`, to local time."""
        default_offsets = self._compute_default_offsets(days)
        if not self.utc_offsets:
            return days + default_offsets / HOURS_PER_DAY
        # A cell's offset is local if it is within an hour (daylight saving time) of a training offset. Otherwise the
        # timestamps were exported in another zone. UTC is the usual one, so an offset of 0 must match exactly.
        offsets = _extract_utc_offsets(column)
        tolerance_hours = np.where(offsets == 0, 0, 1)
        distances = np.abs(offsets[:, None] - np.array(self.utc_offsets))
        is_local = (distances <= tolerance_hours[:, None]).any(axis=1)
        return days + np.where(is_local, offsets, default_offsets) / HOURS_PER_DAY

    def decode_values(self, values: np.ndarray) -> Any:
        """Return timestamps in the time zone of the training column, or at its most frequent UTC offset."""
        timestamps = pd.to_datetime(np.round(values * SECONDS_PER_DAY), unit="s").round(self.resolution)
        timezone = self.timezone
        if timezone is None and self.utc_offsets:
            timezone = datetime.timezone(datetime.timedelta(hours=self.utc_offsets[0]))
        return timestamps if timezone is None else timestamps.tz_localize("UTC").tz_convert(timezone)

    def _compute_default_offsets(self, days: np.ndarray) -> np.ndarray | float:
        """Return the UTC offset in hours that the training column implies for each of `days`."""
        if self.timezone is not None:
            return _extract_utc_offsets(pd.Series(self.decode_values(days)))
        return self.utc_offsets[0] if self.utc_offsets else 0.0


@dataclass(frozen=True)
class CategoricalCodec:
    """A codec for categories. `tabjepa.tables.parsing.categories` defines which cells are the same level.

    Attributes:
        codes: The code of each level's key, counting from 0.
        levels: A training cell for each code.
        unknown_code: The code of every level that is not in `codes`. It can be NaN.
        singleton_fraction: The fraction of the training cells whose level occurs only once.
    """

    codes: dict[str, int]
    levels: np.ndarray
    unknown_code: float
    singleton_fraction: float = 0.0

    @classmethod
    def from_column(cls, column: pd.Series) -> Self:
        """Assign codes to the levels of a training column.

        An ordered categorical keeps its order, and up to `MAX_LOW_CARDINALITY` levels are sorted naturally. More levels
        are sorted by frequency, so that the code is informative, and those that occur once are treated as unknown.
        """
        indices, values = factorize_cells(column)
        distinct_cells = pd.DataFrame(
            {
                "key": pd.Series(compute_level_keys(values), dtype=object),
                "cell": pd.Series(values, dtype=object),
                "count": np.bincount(indices[indices >= 0], minlength=len(values)),
            }
        )
        groups = distinct_cells[~_match_blank_cells(values)].groupby("key")
        counts = groups["count"].sum()
        cells_by_key = groups["cell"].first()

        keys = sorted(counts.index, key=get_natural_sort_key)
        unknown_code = np.nan
        if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
            keys.sort(key=lambda key: column.dtype.categories.get_indexer([cells_by_key[key]])[0])
        elif len(keys) > MAX_LOW_CARDINALITY:
            sorted_counts = counts[keys].sort_values(ascending=False, kind="stable")
            keys = list(sorted_counts.index[sorted_counts > 1])
            unknown_code = len(keys)
        codes = {key: code for code, key in enumerate(keys)}
        singleton_fraction = (counts == 1).sum() / max(1, counts.sum())
        return cls(codes, cells_by_key[keys].to_numpy(), unknown_code, float(singleton_fraction))

    def encode_column(self, column: pd.Series, suppress_warnings: bool = False) -> np.ndarray:
        """Return the code of each cell. `suppress_warnings` has no effect, because every cell is valid."""
        indices, keys = self.factorize_column(column)
        codes = [np.nan if key is None else self.codes.get(key, self.unknown_code) for key in keys]
        return np.array(codes, float)[indices]

    def factorize_column(self, column: pd.Series) -> tuple[np.ndarray, list[str | None]]:
        """Find the level of each cell.

        Returns:
            `indices` and `keys`, such that `keys[indices[row]]` is the row's key, or None if the cell is missing. The
            key of an unknown level is not in `codes`.
        """
        indices, values = factorize_cells(column)
        keys = [
            None if is_blank else self._find_key(value)
            for value, is_blank in zip(values, _match_blank_cells(values), strict=True)
        ]
        return indices, [*keys, None]  # The index of a missing value is -1.

    def decode_values(self, values: np.ndarray) -> Any:
        """Return the level of each code. All codes must be those of known levels."""
        return self.levels[values.astype(int)]

    def _find_key(self, cell: Any) -> str:
        key = " ".join(format_cell(cell).split())
        if key in self.codes:
            return key
        normalized_form = normalize_key(key)
        # A decimal string is a code, so "1.10" must not match "1.1".
        if isinstance(cell, str) and DECIMAL_PATTERN.fullmatch(key) and "." in normalized_form:
            return key
        return self._keys_by_normalized_form.get(normalized_form, key)

    @cached_property
    def _keys_by_normalized_form(self) -> dict[str, str]:
        return index_by_normalized_form(self.codes)


Codec = NumericCodec | DatetimeCodec | CategoricalCodec


def infer_codecs(frame: pd.DataFrame, categorical: Collection[Hashable]) -> dict[Hashable, Codec]:
    """Infer a codec for each column that has at least one value.

    Args:
        frame: The training rows.
        categorical: The names of the columns to treat as categories, whatever they contain.
    """

    @cache
    def get_mark_hint() -> str:
        string_columns = (column for _, column in frame.items() if pd.api.types.infer_dtype(column) == "string")
        return infer_table_decimal_mark(map(to_text_cells, string_columns))

    return {
        name: infer_codec(column, name in categorical, get_mark_hint)
        for name, column in frame.items()
        if column.notna().any()
    }


def infer_codec(column: pd.Series, is_categorical: bool = False, get_mark_hint: DecimalMarkHint = get_no_mark) -> Codec:
    """Infer the codec of a training column from its dtype or, if it holds text or other objects, from its content.

    Args:
        column: The training cells.
        is_categorical: Whether to treat the cells as categories, whatever they contain.
        get_mark_hint: Returns the decimal mark of the table's other columns.
    """
    if is_categorical or pd.api.types.infer_dtype(column) in ("categorical", "boolean"):
        return CategoricalCodec.from_column(column)
    if pd.api.types.is_numeric_dtype(column) or _is_timedelta(column):
        return NumericCodec(is_duration=_is_timedelta(column))
    if pd.api.types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype):
        return _fit_datetime_codec(column, ISO_8601)

    cells = to_text_cells(column)
    column_format = infer_format(cells, _describe_column(column), get_mark_hint)
    if column_format is None:
        return CategoricalCodec.from_column(column)
    column_format.parse_cells(cells, _describe_column(column))  # Warns of invalid cells.
    if column_format.value_type == "date":
        return _fit_datetime_codec(column, column_format.notation)
    if column_format.value_type == "number" and not column_format.notation and get_mark_hint() in (".", ","):
        # New rows can have a mark or a separator although the training rows have none.
        column_format = replace(column_format, notation=get_mark_hint())
    return NumericCodec(is_duration=column_format.value_type == "duration", column_format=column_format)


def to_floats(
    column: pd.Series, column_format: ColumnFormat | None = None, suppress_warnings: bool = False
) -> np.ndarray:
    """Convert numbers, durations or their text to float64. Durations and clock times are converted to days.

    Args:
        column: The cells, in any dtype.
        column_format: The format of the training cells. With None it is inferred, and any invalid cell is an error.
        suppress_warnings: Whether to omit the warning that invalid cells are read as missing.

    Raises:
        InputError: If the column is not of the expected type.
    """
    column_label = _describe_column(column)
    if pd.api.types.is_complex_dtype(column):
        raise InputError(f"{column_label}: Complex data not supported")
    if pd.api.types.is_numeric_dtype(column) or _is_timedelta(column):
        if column_format and column.count() and _is_timedelta(column) != (column_format.value_type == "duration"):
            value = column.dropna().iloc[0]
            raise InputError(f"{column_label} has {value}, which is not a {column_format.value_type}")
    else:
        expected_format = column_format or infer_format(to_text_cells(column), column_label)
        if expected_format is None or expected_format.value_type == "date":
            expected_format = ColumnFormat("number")
        column = _parse_objects(column, expected_format, suppress_warnings, strict=column_format is None)
    if _is_timedelta(column):
        column = column / ONE_DAY
    return column.to_numpy(dtype=np.float64, na_value=np.nan)


def to_epoch_days(column: pd.Series, date_format: str = ISO_8601, suppress_warnings: bool = False) -> np.ndarray:
    """Convert timestamps, periods or their text to days since 1970, in UTC for cells that have a time zone."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if not pd.api.types.is_datetime64_any_dtype(column):
        column = _parse_objects(column, ColumnFormat("date", date_format), suppress_warnings)
    timestamps = pd.to_datetime(column, utc=True).dt.tz_localize(None)
    return ((timestamps - EPOCH) / ONE_DAY).to_numpy(dtype=np.float64, na_value=np.nan)


def _parse_objects(
    column: pd.Series, expected_format: ColumnFormat, suppress_warnings: bool, strict: bool = False
) -> pd.Series:
    """Parse the text form of arbitrary objects. With `strict`, an invalid cell raises an `InputError`."""
    cells = to_text_cells(column)
    column_label = _describe_column(column)
    if expected_format.value_type == "number" and column.dtype == object:
        cells = cells.replace({"True": "1", "False": "0"})
    column_format = adapt_format(expected_format, cells, column_label)
    values = column_format.parse_cells(cells, column_label, suppress_warnings or strict)
    if strict:
        invalid_cells = cells[values.isna() & (cells != "")]
        if len(invalid_cells):
            value_type = expected_format.value_type
            raise InputError(f"{column_label} has {invalid_cells.iloc[0]!r:.80}, which is not a {value_type}")
    return values


def _fit_datetime_codec(column: pd.Series, date_format: str) -> DatetimeCodec:
    timezone = getattr(column.dtype, "tz", None)
    days = to_epoch_days(column, date_format, suppress_warnings=True)
    resolution = "s" if np.nansum(days % 1) else "D"
    utc_offsets = () if timezone else tuple(pd.Series(_extract_utc_offsets(column)).value_counts().index)
    return DatetimeCodec(timezone, resolution, date_format, utc_offsets)


def _extract_utc_offsets(column: pd.Series) -> np.ndarray:
    """Return the UTC offset of each cell in hours, or NaN if it has none."""
    if getattr(column.dtype, "tz", None) is not None:
        offsets = column.dt.tz_localize(None) - column.dt.tz_convert(None)
        return (offsets / pd.Timedelta(hours=1)).to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind == "M":
        return np.full(len(column), np.nan)
    return parse_utc_offsets(to_text_cells(column))


def _match_blank_cells(cells: list[Any]) -> np.ndarray:
    """Return a mask of the strings that are empty, whitespace or spreadsheet errors."""
    strings = pd.Series([cell.strip() if isinstance(cell, str) else "value" for cell in cells], dtype=object)
    return strings.astype(str).str.fullmatch(f"(?:|{SPREADSHEET_ERROR_PATTERN})").to_numpy(bool)


def _is_timedelta(column: pd.Series) -> bool:
    return column.dtype.kind == "m"


def _describe_column(column: pd.Series) -> str:
    return f"the column {column.name!r}"
