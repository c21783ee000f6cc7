"""Training rows whose features are equal.

If such rows have different targets, they coincide by chance, and each is an independent observation. If they never do,
they are duplicates, as after a join. Each is then read once, with its count as its weight, because repeated noise would
look like signal.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from tabjepa.tables.codecs import CategoricalCodec, Codec

# A table with fewer distinct rows, and with conflicting or discrete targets, is a frequency table.
MIN_DISTINCT_ROWS = 30
MAX_DISCRETE_TARGET_VALUES = 10
MAX_EXPANDED_ROWS = 4_096
# Equal rows are duplicates if their targets conflict at most at this fraction of the rate among any two rows.
MAX_CONFLICT_RATIO = 0.1
MIN_DUPLICATES_FOR_LOOKUP = 40
# A join leaves a column equal in over this fraction of the rows that repeat a target.
MIN_JOIN_AGREEMENT = 0.98
HASH_MULTIPLIER = np.uint64(1_000_003)


class DuplicateMatches(NamedTuple):
    """The query rows that equal a training row.

    Attributes:
        rows: Their indices [matches].
        targets: The class ids or target values of those training rows [matches].
        confidence: The probability that a matching row has that target.
    """

    rows: np.ndarray
    targets: np.ndarray
    confidence: float


NO_MATCHES = DuplicateMatches(np.zeros(0, dtype=int), np.zeros(0, dtype=int), 0.0)


@dataclass(frozen=True)
class DuplicateIndex:
    """The targets of a table with many duplicates. A query row that equals a training row is taken for another one.

    Attributes:
        codecs: The codec of each column that identifies a row.
        targets: The target of each training row, indexed by the row's hash.
        confidence: The estimated probability that two equal rows have the same target.
    """

    codecs: Mapping[Hashable, Codec]
    targets: pd.Series
    confidence: float

    def find_matches(self, frame: pd.DataFrame) -> DuplicateMatches:
        """Return the rows of `frame` that equal a training row."""
        indices = self.targets.index.get_indexer(hash_rows(frame, self.codecs))
        rows = np.flatnonzero(indices >= 0)
        return DuplicateMatches(rows, self.targets.to_numpy()[indices[rows]], self.confidence)


class TrainingRows(NamedTuple):
    """The rows to fit on.

    Attributes:
        rows: Their indices in the caller's table. An index occurs several times where its weight is a count.
        weights: Their positive weights.
        duplicate_index: The lookup for query rows, if the table has many duplicates.
    """

    rows: np.ndarray
    weights: np.ndarray
    duplicate_index: DuplicateIndex | None = None


def select_training_rows(
    frame: pd.DataFrame, codecs: Mapping[Hashable, Codec], target: np.ndarray, weights: np.ndarray
) -> TrainingRows:
    """Drop the rows of weight 0, merge duplicates, and expand the counts of a frequency table.

    Args:
        frame: The caller's table.
        codecs: The codec of each column in which duplicates would be equal.
        target: The class ids or target values [rows].
        weights: The sample weights [rows].
    """
    rows = np.flatnonzero(weights)
    codecs = _select_identifying_columns(frame, codecs, target)
    table = pd.DataFrame({"hash": hash_rows(frame, codecs), "target": target, "weight": weights}).iloc[rows]
    targets_by_hash = table.groupby("hash", sort=False)["target"]
    weights_by_example = table.groupby(["hash", "target"], sort=False)["weight"]
    has_conflict = targets_by_hash.transform("nunique").to_numpy() > 1

    is_discrete = has_conflict.any() or table["target"].nunique() <= MAX_DISCRETE_TARGET_VALUES
    if (targets_by_hash.ngroups < MIN_DISTINCT_ROWS and is_discrete) or has_conflict.mean() > 0.5:
        return _expand_frequency_table(table)

    repeat_count = len(rows) - targets_by_hash.ngroups
    conflict_count = weights_by_example.ngroups - targets_by_hash.ngroups
    chance_conflict_rate = 1 - np.square(table["target"].value_counts(normalize=True)).sum()
    repeated_hash_count = (targets_by_hash.size() > 1).sum()
    if repeat_count == 0 or conflict_count > MAX_CONFLICT_RATIO * chance_conflict_rate * repeated_hash_count:
        return TrainingRows(rows, weights[rows])

    is_first = ~table.duplicated(["hash", "target"]).to_numpy()
    duplicate_index = None
    if repeat_count >= MIN_DUPLICATES_FOR_LOOKUP:
        targets = table[is_first & ~has_conflict].set_index("hash")["target"]
        duplicate_index = DuplicateIndex(codecs, targets, confidence=1 - (conflict_count + 1) / (repeat_count + 2))
    merged_weights = np.where(has_conflict, weights[rows], weights_by_example.transform("sum"))
    is_kept = is_first | has_conflict
    return TrainingRows(rows[is_kept], merged_weights[is_kept], duplicate_index)


def hash_rows(frame: pd.DataFrame, codecs: Mapping[Hashable, Codec]) -> np.ndarray:
    """Return a hash of each row's values in the columns of `codecs` [rows], whichever dtypes those have."""
    row_hashes = np.zeros(len(frame), dtype=np.uint64)
    for name, codec in codecs.items():
        if isinstance(codec, CategoricalCodec):
            key_indices, keys = codec.factorize_column(frame[name])
            cell_hashes = pd.util.hash_array(np.array([key or "" for key in keys], dtype=object))[key_indices]
        else:
            # Adding 0.0 turns -0.0 into 0.0.
            cell_hashes = pd.util.hash_array(codec.encode_column(frame[name], suppress_warnings=True) + 0.0)
        row_hashes = row_hashes * HASH_MULTIPLIER + cell_hashes
    return row_hashes


def _expand_frequency_table(table: pd.DataFrame) -> TrainingRows:
    """Repeat each row as often as its weight says, if all weights are integers."""
    if (table["weight"] == 1).all() and not table["hash"].duplicated().any():
        return TrainingRows(table.index.to_numpy(), np.ones(len(table)))
    # After sorting, counts give the same context as repeated rows do.
    table = table.sort_values(["hash", "target"])
    rows = table.index.to_numpy()
    weights = table["weight"].to_numpy()
    if (weights % 1).any():
        return TrainingRows(rows, weights)
    weight_per_repeat = max(1, weights.sum() / max(len(rows), MAX_EXPANDED_ROWS))
    repeat_counts = np.ceil(weights / weight_per_repeat).astype(int)
    return TrainingRows(np.repeat(rows, repeat_counts), np.repeat(weights / repeat_counts, repeat_counts))


def _select_identifying_columns(
    frame: pd.DataFrame, codecs: Mapping[Hashable, Codec], target: np.ndarray
) -> dict[Hashable, Codec]:
    """Return `codecs` without the columns in which a join has made duplicates differ, such as a line number.

    A join shows where the rows that share a value of a continuous target also agree in a column of high cardinality.
    """
    _, first_rows, group_ids = np.unique(target, return_index=True, return_inverse=True)
    repeating_rows = np.setdiff1d(np.arange(len(target)), first_rows)
    is_continuous = target.dtype.kind == "f" and len(first_rows) > 2 * MAX_DISCRETE_TARGET_VALUES
    if not is_continuous or len(repeating_rows) < len(target) / 4:
        return dict(codecs)
    original_rows = first_rows[group_ids[repeating_rows]]
    agreeing_codecs = {}
    is_join = False
    for name, codec in codecs.items():
        hashes = hash_rows(frame, {name: codec})
        if (hashes[repeating_rows] == hashes[original_rows]).mean() > MIN_JOIN_AGREEMENT:
            agreeing_codecs[name] = codec
            is_join |= len(np.unique(hashes)) > len(first_rows) / 2
    return agreeing_codecs if is_join else dict(codecs)
