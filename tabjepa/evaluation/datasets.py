"""A real dataset of a suite, and the validation of its target."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tabjepa.errors import InputError
from tabjepa.tables.ordinal import encode_column, encode_frame
from tabjepa.tables.target import normalize_labels

TASKS = ("classification", "regression")
MIN_ROW_COUNT = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """A dataset that is read on demand.

    Attributes:
        benchmark: The name of the benchmark that lists it.
        name: Its name in that benchmark.
        openml_id: Its OpenML id, or an empty string.
        task: One of `TASKS`. It is empty only for an OpenML dataset that could not be fetched.
        read_table: Returns the features and the target column, as stored.
        text_columns: The features that the suite declares to be free text.
        read_folds: Returns OpenML's test fold of each row, of shape [repeats, rows], or None if there are none.

    """

    benchmark: str
    name: str
    openml_id: str
    task: str
    read_table: Callable[[], tuple[pd.DataFrame, pd.Series]]
    text_columns: tuple[str, ...] = ()
    read_folds: Callable[[], np.ndarray | None] = lambda: None

    def load_labeled_frame(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the features and the target of the rows that have a target. Classes become ids that start at 0.

        Raises:
            InputError: The dataset cannot be read, is too small, or has a target that does not fit its task.

        """
        features, target_column = self.read_table()
        target = self._encode_target(target_column)
        is_labeled = ~np.isnan(target)
        features = features[is_labeled]
        target = target[is_labeled]
        distinct_values, class_ids = np.unique(target, return_inverse=True)
        if len(target) < MIN_ROW_COUNT or len(distinct_values) < 2 or features.empty:
            raise InputError(
                f"{self.name} needs a feature, and {MIN_ROW_COUNT} rows with a target that is not constant"
            )
        if self.task != "classification":
            return features, target
        if len(distinct_values) > len(target) / 2:
            raise InputError(
                f"{self.name} has {len(distinct_values)} classes in {len(target)} rows; is it a regression?"
            )
        return features, class_ids

    def load_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `load_labeled_frame` with numeric features, in which categories are ordinal codes."""
        features, target = self.load_labeled_frame()
        return encode_frame(features), target

    def _encode_target(self, column: pd.Series) -> np.ndarray:
        if self.task == "regression":
            is_timedelta = column.dtype.kind == "m"
            if not (pd.api.types.is_numeric_dtype(column) or is_timedelta):
                raise InputError(f"{self.name}: the target {column.name!r} of a regression must hold numbers")
        elif pd.api.types.is_integer_dtype(column):
            column = column.astype("category")  # As floats, long ids would become equal.
        elif pd.api.types.infer_dtype(column) == "string":
            normalize_labels(column.dropna())  # Only for its warning about variants that are merged into one label.
        return encode_column(column)


def deduplicate_entries(entries: Iterable[tuple[tuple[str, ...], str]], source: object) -> list[int]:
    """Select one entry per key. As in the paper, the higher OpenML id wins where a benchmark lists a name twice.

    Args:
        entries: The key, which is compared ignoring case, and the OpenML id of each entry.
        source: The suite or file that lists the entries, for messages.

    Returns:
        The indices of the entries to keep, in ascending order.

    Raises:
        InputError: Two entries have the same key, and do not have different numeric ids.

    """
    kept_ids: dict[tuple[str, ...], str] = {}
    kept_indices: dict[tuple[str, ...], int] = {}
    for index, (key, openml_id) in enumerate(entries):
        normalized_key = tuple(field.casefold() for field in key)
        if normalized_key in kept_ids:
            ids = {kept_ids[normalized_key], openml_id}
            if len(ids) < 2 or not all(map(str.isdecimal, ids)):
                raise InputError(f"{source} has more than one row for {', '.join(key)}")
            higher_id = max(ids, key=int)
            logger.warning("%s lists %s twice; keeping OpenML id %s", source, ", ".join(key), higher_id)
            if higher_id != openml_id:
                continue
        kept_ids[normalized_key] = openml_id
        kept_indices[normalized_key] = index
    return sorted(kept_indices.values())
