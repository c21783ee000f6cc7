"""Parsing of dates, clock times and durations. A clock time is treated as the duration since midnight."""

import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from tabjepa.errors import InputError
from tabjepa.tables.parsing.cells import emit_reading_warning, format_first_cell

ISO_8601 = "ISO8601"
DATE_FORMATS = (
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d/%m/%y",
    "%m/%d/%y",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%b %d, %Y",
    "%B %d, %Y",
)
# Any of these can follow a date, and they can vary within a column.
TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p", "%H:%M:%S.%f")
MONTH_FORMATS = ("%Y-%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y")
# The approximate number of cells from which candidate formats are derived.
FORMAT_SAMPLE_SIZE = 8

DAY_PATTERN = r"\d{1,4}(?:-\d\d?-|/\d\d?/|\.\d\d?\.|[-/. ]+[A-Za-z]{3,9}[-/., ]+)\d|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
DATE_PATTERN = rf"(?:[A-Za-z]{{3,9}},? )?(?:{DAY_PATTERN}).{{0,32}}"
MONTH_PATTERN = r"(?:19|20)\d\d-[01]\d|(?:[01]?\d/|[A-Za-z]{3,9}[ -])(?:19|20)\d\d"
# The groups are the sign, the hours and the minutes.
UTC_OFFSET_PATTERN = r"\d:\d\d(?:\.\d+)? ?(?:Z|UTC|GMT|([+-])(\d\d):?(\d\d)?)"
# The groups are the sign, up to three fields, the fraction of a second, and "a" or "p".
CLOCK_PATTERN = r"(-?)(\d{1,6}):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?(?:" + "[ \u00a0\u202f]" + r"?([ap])\.?m\.?)?"
TIME_QUANTITY_PATTERN = r"\d+(?:\.\d+)? ?(?:days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)"
TIMEDELTA_PATTERN = "|".join(
    [
        r"-?\d+ days?,? \+?\d+:\d\d:\d\d(?:\.\d+)?",  # pandas: "1 days 02:30:00"
        r"p(?:\d+d)?t(?:\d+(?:\.\d+)?[hms])+|p\d+d",  # ISO 8601: "P1DT2H30M"
        rf"{TIME_QUANTITY_PATTERN}(?: ?{TIME_QUANTITY_PATTERN})*",  # units: "1d 2h 30min"
    ]
)
SECONDS_PER_UNIT = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
# A timedelta with nanosecond resolution overflows just above this.
MAX_DURATION_SECONDS = 9e9
# The possible units of the first field in a two-field duration such as "12:30".
HOURS = "hours"
MINUTES = "minutes"


def match_dates(cells: pd.Series) -> pd.Series:
    """Return a mask of the cells that have the shape of a date or a month. They can still be invalid dates."""
    return cells.str.fullmatch(f"(?:{DATE_PATTERN}|{MONTH_PATTERN})")


def infer_date_format(cells: pd.Series, column_label: str, preferred_format: str = "") -> str | None:
    """Infer the date format of a column, or return None if it does not hold dates.

    Args:
        cells: Distinct cells that `match_dates` accepts.
        column_label: Identifies the column in messages.
        preferred_format: Its first directive, such as %d, decides between formats that fit equally well.

    Raises:
        InputError: If the column mixes formats, or if the order of day and month is ambiguous.
    """
    if cells.str.fullmatch(MONTH_PATTERN).all():
        return next((candidate for candidate in MONTH_FORMATS if parse_dates(cells, candidate).notna().all()), None)
    if cells.iloc[0][4:5] == "-" and parse_dates(cells, ISO_8601).notna().all():
        return ISO_8601

    sample = cells.iloc[:: max(1, len(cells) // FORMAT_SAMPLE_SIZE)]
    candidates = _find_known_formats(sample) or _guess_formats(sample.iloc[-1])
    dates_by_format = {candidate: parse_dates(cells, candidate) for candidate in candidates}
    max_parsed_count = max((dates.count() for dates in dates_by_format.values()), default=0)
    if max_parsed_count == 0:
        return None
    best_formats = [candidate for candidate, dates in dates_by_format.items() if dates.count() == max_parsed_count]

    unparsed_cells = cells[dates_by_format[best_formats[0]].isna()]
    parsed_cells = cells.drop(unparsed_cells.index)
    if len(unparsed_cells) and _find_known_formats(unparsed_cells):
        example = format_first_cell(unparsed_cells)
        raise InputError(f"{column_label}, {example} is not a date in the format of {parsed_cells.iloc[0]!r}")
    # A few invalid dates are missing values. Many mean that the column holds something else, such as version numbers.
    if len(unparsed_cells) > len(cells) / 5:
        return None

    best_formats = [candidate for candidate in best_formats if candidate[:2] == preferred_format[:2]] or best_formats
    dates = dates_by_format[best_formats[0]].drop(unparsed_cells.index)
    alternative_dates = dates_by_format[best_formats[-1]].drop(unparsed_cells.index)
    ambiguous_cells = parsed_cells[dates != alternative_dates]
    if len(ambiguous_cells):
        raise InputError(
            f"{column_label}, {format_first_cell(ambiguous_cells)} may be day or month first. Write dates as "
            "YYYY-MM-DD, or pass `predict` --type COLUMN=day-first or month-first"
        )
    return best_formats[0]


def parse_dates(cells: pd.Series, date_format: str) -> pd.Series:
    """Parse the cells as naive timestamps, with NaT for invalid ones. Cells with a UTC offset are converted to UTC."""
    if date_format == ISO_8601:
        cells = cells.str.replace(" (?:UTC|GMT)$", "", regex=True)
    dates = _parse_as_utc(cells, date_format)
    if date_format in DATE_FORMATS:
        for time_format in TIME_FORMATS:
            is_unparsed = dates.isna() & cells.str.contains(":", na=False)
            if is_unparsed.any():
                dates_with_time = _parse_as_utc(cells[is_unparsed], f"{date_format} {time_format}")
                dates = dates.dt.as_unit("us").mask(is_unparsed, dates_with_time)
    return dates.dt.tz_localize(None)


def parse_utc_offsets(cells: pd.Series) -> np.ndarray:
    """Return the UTC offset of each cell in hours, or NaN if it has none."""
    offsets = np.full(len(cells), np.nan)
    has_offset = cells.str.fullmatch(f".*{UTC_OFFSET_PATTERN}", na=False).to_numpy()
    if has_offset.any():
        groups = cells[has_offset].str.extract(f"{UTC_OFFSET_PATTERN}$").fillna("0")
        signs, hours, minutes = (group for _, group in groups.items())
        offsets[has_offset] = np.where(signs == "-", -1, 1) * (hours.astype(float) + minutes.astype(float) / 60)
    return offsets


def match_durations(cells: pd.Series) -> pd.Series:
    """Return a mask of the cells that are clock times or durations."""
    cells = cells.str.lower()
    is_timedelta = cells.str.fullmatch(f"(?:{TIMEDELTA_PATTERN})")
    # Some cell must have an unambiguous unit: "5m" alone can be meters, and "5d" or "5s" can be a code.
    has_time_unit = cells[is_timedelta].str.contains(r"[ht:]|day|min|sec|m ?\d|^p").any()
    return cells.str.fullmatch(CLOCK_PATTERN) | (is_timedelta & has_time_unit)


def infer_leading_unit(cells: pd.Series, column_label: str, preferred_unit: str = "") -> str:
    """Infer whether a two-field duration such as "12:30" starts with `HOURS` or with `MINUTES`.

    The choice affects the order of values only if the column also has three-field durations.

    Args:
        cells: Cells that `match_durations` accepts.
        column_label: Identifies the column in messages.
        preferred_unit: The unit of the training data, which takes precedence.

    Raises:
        InputError: If the column has both forms and the unit is ambiguous.
    """
    short_cells = cells[cells.str.fullmatch(r"-?\d+:\d\d")]
    long_cells = cells[cells.str.fullmatch(r"-?\d+:\d\d:.*")]
    if short_cells.empty or long_cells.empty:
        has_fractional_seconds = cells.str.fullmatch(r"\d+:\d\d[.,]\d+").any()
        return preferred_unit or (MINUTES if has_fractional_seconds else HOURS)

    short_example = f"{column_label}, {format_first_cell(short_cells)}"
    long_example = repr(long_cells.iloc[0])
    max_short_field = _find_max_leading_field(short_cells)
    if max_short_field >= 24 > _find_max_leading_field(long_cells):  # Race times, such as 59:30 and 1:02:03.
        if preferred_unit == HOURS:
            emit_reading_warning(
                f"{short_example} is read as H:MM, as in the training data, although {long_example} suggests M:SS"
            )
        return preferred_unit or MINUTES
    if preferred_unit or long_cells.str.match(r"\d\d").all() or max_short_field >= 60:
        return preferred_unit or HOURS
    raise InputError(f"{short_example} may be H:MM or M:SS, because the column also has {long_example}; write H:MM:SS")


def parse_durations(cells: pd.Series, leading_unit: str) -> pd.Series:
    """Parse the cells as timedeltas, with NaT for invalid ones. See `infer_leading_unit` for `leading_unit`."""
    cells = cells.str.lower()
    seconds = _parse_clock_seconds(cells, leading_unit)
    timedelta_cells = cells[seconds.isna() & cells.str.fullmatch(f"(?:{TIMEDELTA_PATTERN})")]
    if len(timedelta_cells):
        seconds = seconds.fillna(_parse_timedelta_seconds(timedelta_cells))
    seconds = seconds.where(seconds.abs() < MAX_DURATION_SECONDS)
    return pd.to_timedelta(seconds, unit="s").dt.as_unit("us")


def _find_known_formats(cells: pd.Series) -> list[str]:
    """Return the known date formats that parse at least one cell."""
    return [candidate for candidate in (ISO_8601, *DATE_FORMATS) if parse_dates(cells, candidate).notna().any()]


def _guess_formats(cell: str) -> list[str]:
    """Return pandas' day-first and month-first guesses, except year-day-month and formats without a four-digit year."""
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(cell, dayfirst=is_day_first) for is_day_first in (True, False)]
    return [guess for guess in guesses if guess and "%Y" in guess and not guess.startswith(("%Y-%d", "%Y/%d"))]


def _parse_as_utc(cells: pd.Series, datetime_format: str) -> pd.Series:
    return pd.to_datetime(cells, format=datetime_format, errors="coerce", utc=True)


def _find_max_leading_field(cells: pd.Series) -> int:
    return cells.str.partition(":")[0].astype(int).max()


def _parse_clock_seconds(cells: pd.Series, leading_unit: str) -> pd.Series:
    """Return the seconds of each cell that matches `CLOCK_PATTERN`, and NaN for the others."""
    groups = cells.str.extract(f"^{CLOCK_PATTERN}$")
    sign, *fields, fraction, meridiem = (group for _, group in groups.items())
    first_field, second_field, third_field = (field.astype(float) for field in fields)
    starts_with_minutes = third_field.isna() & meridiem.isna() & (fraction.notna() | (leading_unit == MINUTES))
    hours = first_field.where(meridiem.isna(), first_field % 12 + 12 * (meridiem == "p"))
    seconds = 3600 * hours + 60 * second_field + third_field.fillna(0)
    seconds = seconds.mask(starts_with_minutes, 60 * first_field + second_field)
    seconds += fraction.str.replace(",", ".").astype(float).fillna(0)
    return seconds.where(sign != "-", -seconds)


def _parse_timedelta_seconds(cells: pd.Series) -> pd.Series:
    """Return the seconds of cells that match `TIMEDELTA_PATTERN`."""
    cells = cells.str.replace(r"(\d+):(\d\d):([\d.]+)", r"\1h\2m\3s", regex=True)
    terms = cells.str.extractall(r"(-?[\d.]+) ?([dhms])")
    term_seconds = terms[0].astype(float) * terms[1].map(SECONDS_PER_UNIT).astype(float)
    return term_seconds.groupby(level=0).sum()
