"""Parsing of numbers with either decimal mark, thousands separators, currency symbols, percent signs and units."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tabjepa.errors import InputError
from tabjepa.tables.parsing.cells import emit_reading_warning, format_first_cell

# The evidence for a decimal mark is ".", "," or one of these two values.
NO_MARK = ""
AMBIGUOUS_MARK = "?"
# Returns the evidence from outside a column. It is a callable because it can scan the table, and is rarely needed.
DecimalMarkHint = Callable[[], str]

CURRENCY_SYMBOLS = "$€£¥₹₩₽₺₪฿"
# These three patterns match the output of `_normalize_numbers`.
NUMBER_PATTERN = r"[+-]?(?:[\d.,]*\d[.,]?(?:e[+-]?\d+)?|inf|infinity)"
DECIMAL_POINT_PATTERN = r"[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})?(?:\.\d*)?(?:e[+-]?\d+)?|inf|infinity)"
DECIMAL_COMMA_PATTERN = r"[+-]?(?:(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)?(?:,\d*)?(?:e[+-]?\d+)?|inf|infinity)"
# Spaces and apostrophes, which separate thousands under either decimal mark.
GROUP_SEPARATOR_PATTERN = "[ \u00a0\u202f'\u2019]"
# The groups are a currency prefix, the number and a unit suffix.
QUANTITY_PATTERN = r"^([A-Z]{1,2}\$|[A-Z]{3} |kr\.? |Rs\.? ?)? ?([-+]?[$€£]?\d(?:[\d.,]*\d)?) ?(\D{0,14})$"
FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
# The number of leading cells that a quick check inspects.
PROBE_CELL_COUNT = 20


def get_no_mark() -> str:
    """Return `NO_MARK`. This is the `DecimalMarkHint` of a column without context."""
    return NO_MARK


def match_numbers(cells: pd.Series) -> pd.Series:
    """Return a mask of the cells that are numbers with either decimal mark."""
    normalized = _normalize_numbers(cells)
    has_valid_marks = normalized.str.fullmatch(f"(?:{DECIMAL_POINT_PATTERN}|{DECIMAL_COMMA_PATTERN})")
    return normalized.str.fullmatch(NUMBER_PATTERN) & has_valid_marks


def parse_float_literals(cells: pd.Series) -> np.ndarray | None:
    """Parse the cells on the fast path, or return None unless each is empty or a float literal."""
    strings = pa.array(cells, pa.large_string())
    try:
        values = pc.if_else(pc.equal(strings, ""), None, strings).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return np.array(values, np.float64)


def parse_numbers(cells: pd.Series, decimal_mark: str) -> pd.Series:
    """Parse the cells as floats, with NaN for each that is not a number under `decimal_mark`.

    Percentages are divided by 100. Any `decimal_mark` other than "," means a point.
    """
    if decimal_mark == ",":
        pattern = DECIMAL_COMMA_PATTERN
        thousands_separator = "."
    else:
        values = parse_float_literals(cells)
        if values is not None:
            return pd.Series(values, cells.index)
        pattern = DECIMAL_POINT_PATTERN
        thousands_separator = ","
    normalized = _normalize_numbers(cells)
    valid = normalized.where(normalized.str.fullmatch(NUMBER_PATTERN) & normalized.str.fullmatch(pattern))
    numbers = valid.str.replace(thousands_separator, "").str.replace(",", ".").astype(np.float64)
    is_percentage = cells.str.contains("%", regex=False)
    return numbers.where(~is_percentage, numbers / 100)


def has_unambiguous_point(literals: pd.Series) -> bool:
    """Return whether one of the first float literals has a point that cannot be a thousands separator."""
    fractions = (literal.partition(".")[2] for literal in literals.iloc[:PROBE_CELL_COUNT].tolist())
    return any(len(fraction) not in (0, 3) for fraction in fractions)


def find_valid_decimal_marks(numbers: pd.Series) -> set[str]:
    """Return the decimal marks under which every cell is a valid number."""
    normalized = _normalize_numbers(numbers)
    patterns = {".": DECIMAL_POINT_PATTERN, ",": DECIMAL_COMMA_PATTERN}
    return {mark for mark, pattern in patterns.items() if normalized.str.fullmatch(pattern).all()}


def infer_table_decimal_mark(columns: Iterable[pd.Series]) -> str:
    """Infer a table's decimal mark from the numeric columns that are valid under only one mark.

    Returns:
        The mark, `NO_MARK` if there is no such column, or `AMBIGUOUS_MARK` if the columns disagree.
    """
    table_marks = set[str]()
    for cells in columns:
        marked_cells = cells[cells.str.contains("[.,]")].drop_duplicates()
        if marked_cells.empty or not match_numbers(marked_cells.iloc[:PROBE_CELL_COUNT]).all():
            continue
        column_marks = find_valid_decimal_marks(marked_cells)
        if len(column_marks) == 1:
            table_marks |= column_marks
    if len(table_marks) > 1:
        return AMBIGUOUS_MARK
    return table_marks.pop() if table_marks else NO_MARK


def infer_decimal_mark(numbers: pd.Series, column_label: str, get_mark_hint: DecimalMarkHint) -> str:
    """Infer the decimal mark of a column of numbers, or return `NO_MARK` if it has no point and no comma.

    Args:
        numbers: Cells that `match_numbers` accepts.
        column_label: Identifies the column in messages.
        get_mark_hint: Decides for a column that is valid under both marks, such as one that holds only 1.234.

    Raises:
        InputError: If the column mixes both marks, or is ambiguous and the hint does not decide.
    """
    marked_cells = numbers[numbers.str.contains("[.,]")]
    if marked_cells.empty:
        return NO_MARK
    valid_marks = find_valid_decimal_marks(marked_cells)
    if not valid_marks:
        normalized = _normalize_numbers(marked_cells)
        comma_example = format_first_cell(marked_cells[~normalized.str.fullmatch(DECIMAL_POINT_PATTERN)])
        point_example = format_first_cell(marked_cells[~normalized.str.fullmatch(DECIMAL_COMMA_PATTERN)])
        raise InputError(f"{column_label} mixes decimal marks: {comma_example}, {point_example}")
    if len(valid_marks) == 1:
        return valid_marks.pop()
    return _resolve_ambiguous_mark(marked_cells, column_label, get_mark_hint())


def find_symbols(numbers: pd.Series) -> set[str]:
    """Return the currency and percent symbols in the cells, and "" if a nonzero number has no symbol."""
    known_symbols = f"{CURRENCY_SYMBOLS}%"
    symbols = {symbol for symbol in known_symbols if numbers.str.contains(symbol, regex=False).any()}
    if numbers.str.fullmatch(f"[^{known_symbols}]*[1-9][^{known_symbols}]*").any():
        symbols.add("")
    return symbols


def split_units(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Split cells such as "12 kg" into numbers and lowercase singular units. Other cells give NaN in both."""
    groups = cells.str.extract(QUANTITY_PATTERN)
    prefixes, numbers, suffixes = (group for _, group in groups.items())
    units = (prefixes.fillna("") + suffixes).str.casefold().str.strip(" .")
    return numbers, units.str.replace(r"(\w\w)s$", r"\1", regex=True)


def _resolve_ambiguous_mark(marked_cells: pd.Series, column_label: str, hint: str) -> str:
    """Choose the decimal mark of cells that are valid under both."""
    has_comma = marked_cells.str.contains(",").any()
    # Locales that write these currency symbols before the number use a decimal point.
    if hint != "," and marked_cells.str.match(r"\(?-?[$£¥₹]").all():
        return "."
    if hint == NO_MARK and not has_comma and not marked_cells.str.contains("€").any():
        return "."
    example = format_first_cell(marked_cells)
    if hint in (NO_MARK, AMBIGUOUS_MARK):
        raise InputError(
            f"{column_label}, {example} may have a decimal mark or a thousands separator. Save it with a decimal "
            "point and no separators, or pass `predict` --type COLUMN=decimal-point or decimal-comma"
        )
    if hint == "," and not has_comma:
        emit_reading_warning(
            f"{column_label}, {example} is read with a thousands separator, because other numbers have decimal commas"
        )
    return hint


def _normalize_numbers(cells: pd.Series) -> pd.Series:
    """Reduce each number to a leading sign, digits, points, commas and an exponent."""
    if cells.str.contains("[\uff01-\uff5e]").any():
        cells = cells.str.translate(FULL_WIDTH_TO_ASCII)
    cells = cells.str.lower().str.replace("\u2212", "-")
    # Accounting formats write -5 as "(5)" or "5-".
    cells = cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    symbol_pattern = f"^([+-]?)[{CURRENCY_SYMBOLS}][ \u00a0]?|[ \u00a0]?[{CURRENCY_SYMBOLS}%]$"
    cells = cells.str.replace(symbol_pattern, r"\1", regex=True)
    cells = cells.str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
    # Matches cannot overlap, so one pass removes only every second separator.
    for _ in range(2):
        cells = cells.str.replace(rf"(\d){GROUP_SEPARATOR_PATTERN}(\d{{3}})", r"\1\2", regex=True)
    return cells
