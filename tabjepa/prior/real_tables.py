"""The `tables` prior, which samples episodes from real tables: some rows and columns of one of them.

Settings name a set of tables by its digest. The tables themselves are in a registry of the process that uses them.
"""

import hashlib
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tabjepa.errors import InputError
from tabjepa.prior.table import Table, takes_limits
from tabjepa.storage import Location

MIN_ROW_COUNT = 16
# The role that a column can have as an episode's target. These numbers are stored, and are part of digests.
NUMERIC_TARGET = 0
CLASS_TARGET = 1
NO_TARGET = 2


@dataclass(frozen=True)
class RealTable:
    """A real table, encoded as numbers.

    Attributes:
        values: float32 [rows, columns], with NaN in missing cells.
        roles: NUMERIC_TARGET, CLASS_TARGET or NO_TARGET for each column.
    """

    values: np.ndarray
    roles: np.ndarray


@dataclass
class RealTableSet:
    """What this process knows of one set of real tables.

    Attributes:
        tables: The tables, or an empty list until they are read from `file`.
        file: The copy that every node can read, once it has been published.
        fingerprints: The `TableFingerprint` of each source file, in the process that read those files.
    """

    tables: list[RealTable] = field(default_factory=list)
    file: Location | None = None
    fingerprints: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PublishedTables:
    """The resource that tells another process which `file` holds the tables with the digest `sha256`."""

    sha256: str
    file: Location

    def register_in_process(self) -> None:
        """Record the file's location in this process. The file is read when an episode first needs it."""
        get_table_set(self.sha256).file = self.file


_table_sets: dict[str, RealTableSet] = {}


def get_table_set(sha256: str) -> RealTableSet:
    """Return this process's registry entry for the digest `sha256`, which is empty if the digest is new."""
    return _table_sets.setdefault(sha256, RealTableSet())


def register_tables(tables: list[RealTable], fingerprints: Mapping[str, Any] | None = None) -> str:
    """Add `tables` to this process's registry, and return the digest by which settings name them."""
    digest = hashlib.sha256()
    for table in tables:
        digest.update(repr(table.values.shape).encode() + table.values.tobytes() + table.roles.tobytes())
    sha256 = digest.hexdigest()
    _table_sets[sha256] = RealTableSet(tables, fingerprints=fingerprints or {})
    return sha256


def publish_tables(sha256: str, store: Location) -> None:
    """Write the registered tables to the directory `store`, which every node can read, unless it has them."""
    table_set = get_table_set(sha256)
    table_set.file = store / f"{sha256[:16]}.npz"
    if table_set.tables and not table_set.file.exists():
        buffer = io.BytesIO()
        np.savez(buffer, *(array for table in table_set.tables for array in (table.values, table.roles)))
        table_set.file.write_bytes(buffer.getvalue())


def get_published_tables(sha256: str) -> PublishedTables | None:
    """Return the location of the tables with the digest `sha256`, or None if they have not been published."""
    file = get_table_set(sha256).file
    return None if file is None else PublishedTables(sha256, file)


def _load_tables(sha256: str) -> list[RealTable]:
    table_set = get_table_set(sha256)
    if not table_set.tables:
        if table_set.file is None:
            raise InputError(f"the real tables with the digest {sha256} are not registered in this process")
        with np.load(io.BytesIO(table_set.file.read_bytes()), allow_pickle=False) as stored:
            arrays = list(stored.values())
        table_set.tables = list(map(RealTable, arrays[::2], arrays[1::2]))
    return table_set.tables


@takes_limits
def sample_episode(
    rng: np.random.Generator, rows: int, features: int, classes: int, sha256: str, max_classes: int
) -> Table:
    """Sample distinct rows, some features and a target from one real table.

    Args:
        rng: The source of all randomness.
        rows: The maximum number of rows.
        features: The maximum number of features.
        classes: 0 to prefer a numeric target, and otherwise a class target. A table that lacks the preferred type
            gives the other.
        sha256: The digest of the set of tables.
        max_classes: The maximum number of classes. Rows of further classes are excluded.
    """
    tables = _load_tables(sha256)
    table = tables[rng.integers(len(tables))]
    is_candidate = table.roles == (CLASS_TARGET if classes else NUMERIC_TARGET)
    if not is_candidate.any():
        is_candidate = table.roles != NO_TARGET
    target_index = rng.choice(np.flatnonzero(is_candidate))
    target = table.values[:, target_index]
    is_classification = table.roles[target_index] == CLASS_TARGET
    is_eligible = _select_class_rows(rng, target, max_classes) if is_classification else ~np.isnan(target)
    row_indices = rng.choice(np.flatnonzero(is_eligible), min(rows, int(is_eligible.sum())), replace=False)
    feature_indices = rng.permutation(np.delete(np.arange(len(table.roles)), target_index))[:features]
    values = table.values[np.ix_(row_indices, [*feature_indices, target_index])]
    if not is_classification:
        return Table(values, 0)
    present_classes, class_ids = np.unique(values[:, -1], return_inverse=True)
    values[:, -1] = rng.permutation(len(present_classes))[class_ids]
    return Table(values, len(present_classes))


def _select_class_rows(rng: np.random.Generator, labels: np.ndarray, max_classes: int) -> np.ndarray:
    """Return booleans for the rows of `max_classes` random classes, or of the most frequent if those are too few."""
    classes, counts = np.unique(labels[~np.isnan(labels)], return_counts=True)
    is_selected = np.isin(labels, rng.permutation(classes)[:max_classes])
    if is_selected.sum() >= MIN_ROW_COUNT:
        return is_selected
    most_frequent = np.argsort(-counts, kind="stable")[:max_classes]
    return np.isin(labels, classes[most_frequent])
