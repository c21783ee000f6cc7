"""Missing-value tokens and message formatting, which all parsers share."""

import warnings

import pandas as pd

from tabjepa.errors import ReadingWarning

# Lowercase tokens that mean a missing value in a column of any type.
MISSING_TOKENS = ["", "?", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "\\n"]
# Dashes are missing only in numeric and temporal columns. In a text column they can be labels, as in "+" and "-".
DASHES = ["-", "\u2013", "\u2014"]
# Error values of Excel and LibreOffice in any locale (#DIV/0!, #NAME?, #WERT!, #NV, Err:502), and the "####" that they
# display in a column that is too narrow.
SPREADSHEET_ERROR_PATTERN = r"#[¡¿]?[A-ZÀ-ÞА-Я/0.]{3,12}[!?]|#N[/.]?[ADBV]|#{4,}|Err:\d{3}"
MAX_EXAMPLE_COUNT = 5


def match_missing(cells: pd.Series) -> pd.Series:
    """Return a mask of the cells that mean a missing value in a numeric or temporal column."""
    return cells.str.lower().isin([*MISSING_TOKENS, *DASHES])


def format_first_cell(cells: pd.Series) -> str:
    """Format the one-based row number and the value of the first cell for a message."""
    return f"row {cells.index[0] + 1}: {cells.iloc[0]!r:.80}"


def format_examples(cells: pd.Series) -> str:
    """Format up to `MAX_EXAMPLE_COUNT` distinct values for a message."""
    distinct_cells = cells.drop_duplicates()
    examples = ", ".join(f"{cell!r:.40}" for cell in distinct_cells.iloc[:MAX_EXAMPLE_COUNT])
    return f"{examples} and more" if len(distinct_cells) > MAX_EXAMPLE_COUNT else examples


def emit_reading_warning(message: str) -> None:
    """Emit a `ReadingWarning` that is attributed to the caller."""
    warnings.warn(message, ReadingWarning, stacklevel=2)
