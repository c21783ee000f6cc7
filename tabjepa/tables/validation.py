"""Validation of the estimators' arguments `X`, `y` and `sample_weight`, given as NumPy, pandas, polars or lists.

Every function raises an `InputError` for invalid input. Some messages contain phrases that scikit-learn's estimator
checks require.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from tabjepa.errors import InputError
from tabjepa.tables.codecs import to_floats
from tabjepa.tables.column_names import find_columns
from tabjepa.tables.io.formats import FLOAT64_INTEGER_LIMIT
from tabjepa.tables.parsing.categories import compute_level_keys

MAX_CELLS = 2**29
MAX_COLUMNS = 10_000
MAX_CLASSES = 200
# With more distinct labels than this, the target is rejected without trying to merge equal labels of different types.
MAX_UNMERGED_LABELS = 4 * MAX_CLASSES


class EncodedLabels(NamedTuple):
    """A classification target.

    Attributes:
        classes: The distinct labels, sorted.
        class_ids: For each row, the index of its label in `classes`.
    """

    classes: np.ndarray
    class_ids: np.ndarray


def validate_table(table: Any) -> pd.DataFrame:
    """Convert a table to a dense DataFrame. The result can share the caller's memory, so it must not be modified."""
    if hasattr(table, "to_pandas"):
        table = _convert_to_pandas(table)
    if sparse.issparse(table) and table.ndim == 2:
        _validate_shape(table.shape)
        table = table.toarray()
    if not isinstance(table, pd.DataFrame):
        # Without dtype=object, one string in a list would convert all cells to strings.
        dtype = object if isinstance(table, list | tuple) else None
        table = pd.DataFrame(check_array(table, dtype=dtype, ensure_all_finite=False), copy=False)
    if table.empty:
        raise InputError(f"the table is empty: it has {len(table)} rows and {table.shape[1]} columns")
    _validate_shape(table.shape)
    if table.columns.has_duplicates:
        duplicate_name = table.columns[table.columns.duplicated()][0]
        raise InputError(f"the table has more than one column named {duplicate_name!r}")
    if any(isinstance(dtype, pd.SparseDtype) for dtype in table.dtypes):
        table = table.apply(lambda column: column.sparse.to_dense() if hasattr(column, "sparse") else column)
    return table


def align_columns(frame: pd.DataFrame, fitted_columns: pd.Index, estimator_name: str) -> pd.DataFrame:
    """Return the columns of `frame` that an estimator was fitted on, with their fitted names and order.

    Columns are matched by name, and additional ones are ignored. If either table has no names, they are matched by
    position.
    """
    is_unnamed = _has_default_names(fitted_columns) or _has_default_names(frame.columns)
    if is_unnamed and set(map(str, fitted_columns)) != set(map(str, frame.columns)):
        if frame.shape[1] != len(fitted_columns):
            raise InputError(
                f"X has {frame.shape[1]} features, but {estimator_name} is expecting {len(fitted_columns)} features "
                "as input"
            )
        return frame.set_axis(fitted_columns, axis=1)
    names = find_columns(list(fitted_columns), list(frame), "the table")
    return frame[names].set_axis(fitted_columns, axis=1)


def validate_regression_target(target: Any, row_count: int) -> np.ndarray:
    """Convert a target to `row_count` finite floats. Durations are converted to days."""
    values = to_floats(_validate_target(target, row_count))
    invalid_rows = np.flatnonzero(~np.isfinite(values))
    if len(invalid_rows):
        raise InputError(f"the target has infinity or NaN in row {invalid_rows[0]}")
    return values


def encode_labels(target: Any, row_count: int) -> EncodedLabels:
    """Encode `row_count` class labels. Equal labels of different types, such as 1 and "1", are one class."""
    column = _validate_target(target, row_count)
    if pd.api.types.is_float_dtype(column):
        check_classification_targets(validate_regression_target(column, row_count))
    label_ids, labels = pd.factorize(column)
    if len(labels) <= MAX_UNMERGED_LABELS:
        label_ids, labels = _merge_equal_labels(label_ids, labels)
    if len(labels) > MAX_CLASSES:
        raise InputError(f"the target has {len(labels)} classes, and the limit is {MAX_CLASSES}; is it a regression?")
    classes = np.asarray(pd.Index(list(labels), tupleize_cols=False))
    try:
        order = np.argsort(classes)
    except TypeError:  # Labels of different types are not comparable.
        order = np.argsort([repr(label) for label in classes])
    return EncodedLabels(classes[order], np.argsort(order)[label_ids])


def validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    """Convert None, a scalar or a sequence to `row_count` finite, nonnegative weights that are not all zero."""
    if sample_weight is None:
        return np.ones(row_count)
    if isinstance(sample_weight, int | float):
        weights = np.full(row_count, sample_weight, float)
    else:
        weights = np.array(sample_weight, float)
    if weights.shape != (row_count,):
        raise InputError(f"sample_weight has the shape {weights.shape}, but the table has {row_count} rows")
    invalid_rows = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(invalid_rows):
        row = invalid_rows[0]
        raise InputError(f"sample_weight is {weights[row]} in row {row}; it must be finite and nonnegative")
    if not weights.any():
        raise InputError("sample_weight is zero in every row; at least one weight must be positive")
    return weights


def _convert_to_pandas(table: Any) -> Any:
    """Call `to_pandas`, and restore the long integers that it rounds to floats in columns with missing values."""
    frame = table.to_pandas()
    if not isinstance(frame, pd.DataFrame):
        return frame
    for name, column in frame.select_dtypes(float).items():
        may_be_rounded = column.abs().max() >= FLOAT64_INTEGER_LIMIT
        if may_be_rounded and hasattr(table[name], "to_list") and table[name].dtype.is_integer():
            frame[name] = pd.array(table[name].to_list())
    return frame


def _validate_shape(shape: tuple[int, int]) -> None:
    row_count, column_count = shape
    if row_count * column_count > MAX_CELLS or column_count > MAX_COLUMNS:
        raise InputError(
            f"the table has the shape {shape}; the limits are {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        )


def _has_default_names(columns: pd.Index) -> bool:
    return list(columns) == list(range(len(columns)))


def _merge_equal_labels(label_ids: np.ndarray, labels: pd.Index) -> tuple[np.ndarray, pd.Index]:
    """Merge the labels that have the same level key into the most frequent of them, and renumber `label_ids`."""
    frequency_order = np.argsort(-np.bincount(label_ids), kind="stable")
    sorted_labels = labels[frequency_order]
    keys = np.array(compute_level_keys(list(sorted_labels), exact=True), object)
    merged_ids, _ = pd.factorize(keys)
    _, first_indices = np.unique(merged_ids, return_index=True)
    frequency_ranks = np.argsort(frequency_order)
    return merged_ids[frequency_ranks][label_ids], sorted_labels[first_indices]


def _validate_target(target: Any, row_count: int) -> pd.Series:
    """Convert a target to a Series of `row_count` values without missing ones."""
    if target is None:
        raise InputError("this estimator requires y to be passed, but the target y is None")
    if hasattr(target, "to_pandas"):
        target = target.to_pandas()
    if isinstance(target, pd.DataFrame) and target.shape[1] == 1:
        target = target.iloc[:, 0]
    if isinstance(target, pd.api.extensions.ExtensionArray):
        target = pd.Series(target)
    if not isinstance(target, pd.Series):
        array = np.array(target, dtype=object) if isinstance(target, list | tuple) else target
        target = pd.Series(column_or_1d(array, warn=True)).infer_objects()
    if len(target) != row_count:
        raise InputError(
            f"the table has {row_count} rows and the target has {len(target)}: inconsistent numbers of samples"
        )
    if target.isna().any():
        raise InputError(f"the target is missing (NaN) in row {target.isna().argmax()}; drop such rows")
    return target.rename("target")
