"""Detection of the rows of totals, subtotals and averages that spreadsheets mix with their data.

A label alone is not sufficient evidence, because a brand can be called Total and a rating Average.
"""

import re

import numpy as np
import pandas as pd

from tabjepa.tables.parsing.numeric import (
    find_valid_decimal_marks,
    has_unambiguous_point,
    match_numbers,
    parse_float_literals,
    parse_numbers,
)

TOTAL_WORDS = "totals?|totale|totaal|sum|summe|suma|somme|gesamt|gesamtergebnis|итого|合计|合計"
TOTAL_PATTERN = rf"(?:grand |sub-? ?)?(?:{TOTAL_WORDS})(?:[ :].{{0,30}})?|.{{1,30}} total|all"
STATISTIC_PATTERN = r"(?:average|avg|mean|median|count|min|max|minimum|maximum|mittelwert|moyenne|promedio):?"
LABEL_PATTERN = re.compile(f"{TOTAL_PATTERN}|{STATISTIC_PATTERN}")
# The labels that are unlikely to be data, unlike "Max" or "Total Recall".
STRONG_LABEL_PATTERN = re.compile(rf"(?:grand )?(?:{TOTAL_WORDS}|average|mean|mittelwert|moyenne|promedio):?")

# Labels are searched for in the first row and in this many final rows.
TAIL_ROW_COUNT = 6
MAX_CHECKED_COLUMNS = 200
LABEL_COLUMN_SAMPLE_SIZE = 100
DECIMAL_MARK_SAMPLE_SIZE = 200
MIN_TOTAL_TERMS = 5
MIN_SUBTOTAL_TERMS = 2
# These tolerances allow for the rounding that a spreadsheet displays.
TOTAL_RELATIVE_TOLERANCE = 1e-3
MEAN_TOLERANCE_STDS = 0.02


def find_summary_rows(cells: pd.DataFrame, verified_only: bool = False) -> pd.Index:
    """Return the sorted index of the rows that summarize other rows.

    Args:
        cells: Text cells with a default index.
        verified_only: Whether a row needs both a label and a matching sum. Otherwise a matching sum in the last row
            suffices, and so does a label with circumstantial evidence.
    """
    label_columns = _find_label_columns(cells)
    labeled_rows = list(label_columns)
    data = cells.drop(labeled_rows).iloc[:, :MAX_CHECKED_COLUMNS] if labeled_rows else cells

    summary_rows: list[int] = []
    for row, label_column in label_columns.items():
        row_cells = cells.loc[row]
        label = row_cells[label_column]
        has_strong_label = STRONG_LABEL_PATTERN.fullmatch(label.lower()) is not None or row - 1 in summary_rows
        may_be_unverified = has_strong_label and row > 0 and not verified_only
        if _has_any_total(row_cells, data) or (
            may_be_unverified and _differs_from_data(row_cells, label, cells[label_column].drop(labeled_rows), data)
        ):
            summary_rows.append(row)

    may_have_unlabeled_total = not summary_rows and not verified_only and len(cells) > MIN_TOTAL_TERMS
    if may_have_unlabeled_total and _has_only_totals(cells.iloc[-1], cells.iloc[:-1]):
        summary_rows.append(cells.index[-1])

    remaining_cells = cells.drop(summary_rows) if summary_rows else cells
    summary_rows += _find_subtotal_rows(remaining_cells, first_row=cells.index[0])

    # A grand total matches the sum only after the subtotals are removed.
    grand_total_rows = [
        row
        for row in labeled_rows
        if row not in summary_rows and _has_any_total(cells.loc[row], data.drop(summary_rows, errors="ignore"))
    ]
    return pd.Index(sorted(summary_rows + grand_total_rows))


def is_total(total: float, values: np.ndarray, min_term_count: int = MIN_TOTAL_TERMS) -> bool:
    """Return whether `total` is the sum of `values`, and is too large to be an ordinary value among them.

    Args:
        total: The candidate.
        values: The terms. Zeros and non-finite values are ignored.
        min_term_count: With fewer terms, the result is False.
    """
    terms = values[np.isfinite(values) & (values != 0)]
    if len(terms) < min_term_count:
        return False
    min_ratio = 1 + min_term_count / 4 if min_term_count > MIN_SUBTOTAL_TERMS else 1
    with np.errstate(over="ignore", invalid="ignore"):
        is_outlier = abs(total) > min_ratio * np.abs(terms).max()
        return bool(is_outlier and abs(total - terms.sum()) <= TOTAL_RELATIVE_TOLERANCE * abs(total))


def _find_label_columns(cells: pd.DataFrame) -> dict[int, str]:
    """Map each of the first and final rows that has a summary label to the first column that holds one."""
    tail_rows = range(max(0, len(cells) - TAIL_ROW_COUNT), len(cells))
    candidates = cells.iloc[sorted({0, *tail_rows})]
    label_columns: dict[int, str] = {}
    for row, row_cells in zip(candidates.index, candidates.to_numpy(), strict=True):
        for name, cell in zip(candidates.columns, row_cells, strict=True):
            if LABEL_PATTERN.fullmatch(cell.lower()):
                label_columns.setdefault(row, name)
    return label_columns


def _differs_from_data(row_cells: pd.Series, label: str, label_column_data: pd.Series, data: pd.DataFrame) -> bool:
    """Return whether a labeled row has circumstantial evidence of being a summary of `data`."""
    if len(data) <= 2 or (label_column_data == label).any():
        return False
    is_empty_in_full_column = ((row_cells[data.columns] == "") & (data != "").all()).any()
    is_label_among_numbers = match_numbers(label_column_data.iloc[:LABEL_COLUMN_SAMPLE_SIZE]).all()
    return is_empty_in_full_column or is_label_among_numbers or _has_only_means(row_cells, data)


def _find_subtotal_rows(cells: pd.DataFrame, first_row: int) -> list[int]:
    """Return the rows with a total label in the first column that sum the rows since the previous such row."""
    labeled_rows = cells.index[cells.iloc[:, 0].str.lower().str.fullmatch(f"(?:{TOTAL_PATTERN})")]
    if len(labeled_rows) >= len(cells) / (MIN_SUBTOTAL_TERMS + 1):
        return []
    subtotal_rows = []
    group_start = first_row
    for row in labeled_rows:
        if not _has_any_total(cells.loc[row], cells.loc[group_start : row - 1], MIN_SUBTOTAL_TERMS):
            break
        subtotal_rows.append(row)
        group_start = row + 1
    return subtotal_rows


def _has_any_total(row_cells: pd.Series, data: pd.DataFrame, min_term_count: int = MIN_TOTAL_TERMS) -> bool:
    """Return whether any number in the row is the total of its column in `data`."""
    numbers = _select_numbers(row_cells, data)
    return any(is_total(*_parse_with_column(cell, data[name]), min_term_count) for name, cell in numbers.items())


def _has_only_totals(row_cells: pd.Series, data: pd.DataFrame) -> bool:
    """Return whether every nonempty cell in the row is the total of its column in `data`, and there is one."""
    numbers = _select_numbers(row_cells, data)
    if numbers.empty or len(numbers) < (row_cells != "").sum():
        return False
    return all(is_total(*_parse_with_column(cell, data[name])) for name, cell in numbers.items())


def _has_only_means(row_cells: pd.Series, data: pd.DataFrame) -> bool:
    """Return whether every number in the row is the mean of its column in `data`, and there is one."""
    numbers = _select_numbers(row_cells, data)
    return not numbers.empty and all(_is_mean(*_parse_with_column(cell, data[name])) for name, cell in numbers.items())


def _is_mean(mean: float, values: np.ndarray) -> bool:
    series = pd.Series(values)
    return abs(mean - series.mean()) <= MEAN_TOLERANCE_STDS * series.std()


def _select_numbers(row_cells: pd.Series, data: pd.DataFrame) -> pd.Series:
    """Return the row's cells that are numbers, among the columns of `data`."""
    cells = row_cells[data.columns].astype(str)
    return cells[match_numbers(cells)]


def _parse_with_column(cell: str, column: pd.Series) -> tuple[float, np.ndarray]:
    """Parse a cell and a column with the same decimal mark, preferring the point where both marks are valid."""
    cells = pd.concat([pd.Series([cell], dtype=column.dtype), column], ignore_index=True)
    sample = cells.iloc[:DECIMAL_MARK_SAMPLE_SIZE]
    are_literals = parse_float_literals(sample) is not None and has_unambiguous_point(sample)
    is_point_valid = are_literals or "." in find_valid_decimal_marks(sample[match_numbers(sample)])
    values = parse_numbers(cells, "." if is_point_valid else ",").to_numpy()
    return values[0], values[1:]
