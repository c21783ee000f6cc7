"""Stateless ordinal encoding of a complete table. To encode new rows like training rows, use `codecs` instead."""

import numpy as np
import pandas as pd

from tabjepa.tables.parsing.categories import DECIMAL_PATTERN, compute_level_keys, factorize_cells, get_natural_sort_key


def encode_column(column: pd.Series) -> np.ndarray:
    """Encode a column as float64, with NaN for missing and infinite values.

    Numbers are unchanged. Dates become days since the earliest date, and durations become days. A categorical column
    becomes its codes, and any other value becomes its rank among the column's levels.
    """
    if pd.api.types.is_datetime64_any_dtype(column):
        column = (column - column.min()) / pd.Timedelta(days=1)
    elif column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    elif isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.codes.where(column.notna())
    elif not pd.api.types.is_numeric_dtype(column):
        column = _rank_levels(column)
    values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def encode_frame(frame: pd.DataFrame) -> np.ndarray:
    """Apply `encode_column` to each column, and return an array of shape [rows, columns]."""
    return np.column_stack([encode_column(column) for _, column in frame.items()])


def _rank_levels(column: pd.Series) -> pd.Series:
    """Rank the levels by value if all are numbers, and otherwise as strings."""
    indices, values = factorize_cells(column)
    keys = compute_level_keys(values)
    are_numbers = all(map(DECIMAL_PATTERN.fullmatch, keys))
    sorted_keys = sorted(set(keys), key=get_natural_sort_key if are_numbers else None)
    ranks_by_key = {key: rank for rank, key in enumerate(sorted_keys)}
    # The index of a missing value is -1, which selects the final NaN.
    ranks = np.array([*(ranks_by_key[key] for key in keys), np.nan])
    return pd.Series(ranks[indices])
