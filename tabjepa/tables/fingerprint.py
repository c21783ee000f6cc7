"""Detection of tables that hold the same data, regardless of file format, column names, and row and column order."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

MIN_SHARED_COLUMN_FRACTION = 0.8
MIN_SHARED_ROW_FRACTION = 0.2
MIN_SHARED_ROW_COUNT = 8
# Numbers are compared at a precision that survives a text file or float32.
MANTISSA_BITS = 14
MISSING_VALUE_SENTINEL = np.pi


@dataclass(frozen=True)
class TableFingerprint:
    """The hashes of a table's cells. Their sum over a row or a column is a hash that ignores order.

    Attributes:
        cell_hashes: A uint64 array of shape [rows, columns].
    """

    cell_hashes: np.ndarray

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Hash the cells of `frame`."""
        column_hashes = [pd.util.hash_array(_normalize_values(column)) for _, column in frame.items()]
        return cls(np.column_stack(column_hashes))

    def contains_table(self, other: "TableFingerprint") -> bool:
        """Return whether this table has most of the columns of `other`, or many of its rows.

        For rows to match, this table can have up to two additional columns, such as an id and the target.
        """
        return self._contains_columns(other) or self._contains_rows(other)

    def _contains_columns(self, other: "TableFingerprint") -> bool:
        is_shared = np.isin(other.cell_hashes.sum(axis=0), self.cell_hashes.sum(axis=0))
        return bool(is_shared.mean() >= MIN_SHARED_COLUMN_FRACTION)

    def _contains_rows(self, other: "TableFingerprint") -> bool:
        extra_column_count = self.cell_hashes.shape[1] - other.cell_hashes.shape[1]
        if extra_column_count not in (0, 1, 2):
            return False
        # Hash each row without each possible choice of extra columns. Of two, one must be the first or the last.
        row_hashes = self.cell_hashes.sum(axis=1, keepdims=True)
        if extra_column_count == 2:
            row_hashes = row_hashes - self.cell_hashes[:, [0, -1]]
        if extra_column_count >= 1:
            row_hashes = row_hashes[..., None] - self.cell_hashes[:, None]

        shared_count = np.isin(other.cell_hashes.sum(axis=1), row_hashes).sum()
        # Rows of a few small codes also match in unrelated tables. Shuffling each column estimates how often.
        shuffled_hashes = np.random.default_rng(0).permuted(other.cell_hashes, axis=0)
        chance_count = np.isin(shuffled_hashes.sum(axis=1), row_hashes).sum()
        row_count = min(len(other.cell_hashes), len(self.cell_hashes))
        required_count = max(MIN_SHARED_ROW_COUNT, MIN_SHARED_ROW_FRACTION * row_count)
        return bool(shared_count >= required_count + 2 * chance_count)


def _normalize_values(column: pd.Series) -> np.ndarray:
    """Round numbers to `MANTISSA_BITS`, and case-fold text."""
    if not pd.api.types.is_numeric_dtype(column):
        strings = column.astype("string")
        numbers = pd.to_numeric(strings, errors="coerce")
        if numbers.count() < column.count():
            return strings.str.casefold().fillna("").to_numpy(object)
        column = numbers
    mantissas, exponents = np.frexp(column.to_numpy(np.float64, na_value=np.nan))
    rounded = np.ldexp(np.round(mantissas * 2**MANTISSA_BITS), exponents)
    return np.nan_to_num(rounded, nan=MISSING_VALUE_SENTINEL) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
