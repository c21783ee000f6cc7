"""Equality of category levels and class labels across types and formats.

Each cell maps to a string key, and cells with equal keys are one level. The integer 1234, the float 1234.0 and the
string "01234" can be the same level, but two different strings never become one through their numeric value.
"""

import datetime
import numbers
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

DECIMAL_PATTERN = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)")
# Strings of up to this length can be case-sensitive codes, such as "a" and "A", or "Mg" and "mg".
MAX_CODE_LENGTH = 2
CASE_INSENSITIVE_SHORT_WORDS = {"y", "n", "no", "t", "f", "m", "w", "ja", "si", "sí", "ok", "on", "up"}
# The precision of the default decimal context, in digits. `Decimal.normalize` rounds longer numbers.
DECIMAL_PRECISION = 28
# Integers from this magnitude on are formatted in scientific notation.
MAX_FORMATTED_INTEGER = 1e30


def factorize_cells(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Factorize a column of any dtype, including one with unhashable cells.

    Returns:
        The index of each row's value, or -1 where it is missing, and the distinct values.
    """
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "O":
        column = column.astype(object)
    if column.dtype == object and pd.api.types.infer_dtype(column) == "mixed":
        column = column.map(lambda cell: cell if pd.api.types.is_hashable(cell) else str(cell))
    indices, values = pd.factorize(column)
    value_dtype = getattr(values.dtype, "categories", values).dtype
    if getattr(value_dtype, "name", "").lower() == "float32":
        # The shortest decimal representation makes float32(1.1) equal to float64(1.1).
        return indices, [float(str(np.float32(value))) for value in values]
    return indices, list(values)


def format_cell(cell: Any) -> str:
    """Format a value as text that does not depend on its type, so that 2 and 2.0 both give "2"."""
    if isinstance(cell, bool | np.bool_):
        return str(bool(cell))
    if isinstance(cell, numbers.Real | Decimal):
        return _format_number(cell)
    if isinstance(cell, np.datetime64):
        return str(pd.Timestamp(cell)).removesuffix(" 00:00:00")
    if isinstance(cell, datetime.date):
        return str(cell).removesuffix(" 00:00:00")
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    return unicodedata.normalize("NFC", text)


def normalize_key(key: str) -> str:
    """Reduce a key to what a round trip through a spreadsheet preserves, so that 01234, 1234.0 and 1234 are equal."""
    key = key.casefold()
    if not DECIMAL_PATTERN.fullmatch(key):
        return {"false": "0", "true": "1"}.get(key, key)
    if len(key) >= DECIMAL_PRECISION:
        return key
    return f"{Decimal(key).normalize() + 0:f}"  # Adding 0 turns -0 into 0.


def compute_level_keys(cells: list[Any], exact: bool = False) -> list[str]:
    """Return a key for each cell, equal for the cells that are one level.

    Args:
        cells: Distinct non-missing values of any types.
        exact: Whether whitespace and letter case always distinguish levels. Otherwise whitespace is collapsed, and
            letter case is ignored unless the strings look like case-sensitive codes.
    """
    keys = [format_cell(cell) for cell in cells]
    if not exact:
        keys = [" ".join(key.split()) for key in keys]
        if not _is_case_sensitive(keys):
            keys = [key.casefold() for key in keys]
    if all(isinstance(cell, str) for cell in cells):
        return keys
    # A value of another type joins the string that has the same normalized form, if there is exactly one.
    string_keys = {key for key, cell in zip(keys, cells, strict=True) if isinstance(cell, str)}
    keys_by_normalized_form = index_by_normalized_form(string_keys)
    return [key if key in string_keys else keys_by_normalized_form.get(normalize_key(key), key) for key in keys]


def index_by_normalized_form(keys: Iterable[str]) -> dict[str, str]:
    """Map normalized forms to keys, omitting each form that several keys share."""
    groups = defaultdict(list)
    for key in keys:
        groups[normalize_key(key)].append(key)
    return {normalized_form: group[0] for normalized_form, group in groups.items() if len(group) == 1}


def get_natural_sort_key(key: str) -> tuple[bool, float, str]:
    """Return a sort key that orders numbers by value, followed by other strings in code point order."""
    if DECIMAL_PATTERN.fullmatch(key):
        return False, float(key), key
    return True, 0.0, key


def _format_number(number: Any) -> str:
    is_integer = abs(number) < MAX_FORMATTED_INTEGER and number == int(number)
    return str(int(number)) if is_integer else repr(float(number))


def _is_case_sensitive(keys: Iterable[str]) -> bool:
    """Return whether keys that differ only in letter case are distinct codes, rather than variants of one word."""
    groups = defaultdict(set)
    for key in keys:
        groups[key.casefold()].add(key)
    for folded_key, variants in groups.items():
        if len(variants) == 1:
            continue
        if len(folded_key) <= MAX_CODE_LENGTH and folded_key not in CASE_INSENSITIVE_SHORT_WORDS:
            return True
        if sum(map(_has_irregular_case, variants)) > 1:
            return True
    return False


def _has_irregular_case(text: str) -> bool:
    return text not in (text.lower(), text.upper(), text.title(), text.capitalize())
