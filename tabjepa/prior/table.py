"""A training table, and the serialization of a batch of them."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

MIN_MEAN_ROWS_PER_CLASS = 4


def takes_limits[Prior: Callable[..., object]](prior: Prior) -> Prior:
    """Mark a prior whose `features` and `classes` arguments are upper limits rather than exact numbers.

    Such a prior draws its own number of classes, up to `classes`, and may return fewer than `features` columns.
    """
    prior.takes_limits = True  # type: ignore[attr-defined]
    return prior


@dataclass(frozen=True)
class BatchShape:
    """The size and task that all tables of a batch share. `feature_count` excludes the target."""

    row_count: int
    feature_count: int
    is_classification: bool


@dataclass(frozen=True)
class Table:
    """One training table.

    Attributes:
        values: float32 [rows, features + 1], with the target last and NaN in missing cells.
        class_count: The target holds class ids below this, or numbers if it is 0.
    """

    values: np.ndarray
    class_count: int


def pack_tables(tables: list[Table]) -> bytes:
    """Serialize `tables` as an .npz file.

    Its array `values` has the tables side by side, since their widths may differ, and pads short ones with zeros. Its
    array `layout` has each table's column count and class count, and also its row count if any table is padded.
    """
    max_row_count = max(len(table.values) for table in tables)
    total_column_count = sum(table.values.shape[1] for table in tables)
    values = np.zeros((max_row_count, total_column_count), tables[0].values.dtype)
    start = 0
    for table in tables:
        row_count, column_count = table.values.shape
        values[:row_count, start : start + column_count] = table.values
        start += column_count
    layout = np.array([(table.values.shape[1], table.class_count, len(table.values)) for table in tables])
    is_padded = layout[:, 2].min() < max_row_count
    buffer = io.BytesIO()
    np.savez(buffer, values=values, layout=layout if is_padded else layout[:, :2].copy())
    return buffer.getvalue()


def unpack_tables(packed: bytes) -> list[Table]:
    """Deserialize the result of `pack_tables`."""
    with np.load(io.BytesIO(packed), allow_pickle=False) as arrays:
        values = arrays["values"]
        layout = arrays["layout"].tolist()
    tables = []
    start = 0
    for column_count, class_count, *stored_row_count in layout:
        row_count = stored_row_count[0] if stored_row_count else len(values)
        tables.append(Table(np.ascontiguousarray(values[:row_count, start : start + column_count]), class_count))
        start += column_count
    return tables
