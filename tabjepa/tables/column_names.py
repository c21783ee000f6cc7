"""Lookup of the columns that a user names."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np

from tabjepa.errors import InputError


def find_columns(names: Sequence[Hashable], columns: Sequence[Hashable], table_label: object) -> list[Hashable]:
    """Return the column that each name refers to.

    An exact match takes precedence. Otherwise letter case and surrounding whitespace are ignored.

    Args:
        names: The requested names.
        columns: The table's column names.
        table_label: Identifies the table in messages, such as its path.

    Raises:
        InputError: If a name matches no column, or several.
    """
    columns_by_normalized_name = defaultdict(list)
    for column in columns:
        columns_by_normalized_name[_normalize_name(column)].append(column)

    matched_columns = []
    unmatched_names = []
    for name in names:
        candidates = columns_by_normalized_name[_normalize_name(name)]
        if name in candidates:
            matched_columns.append(name)
        elif len(candidates) == 1:
            matched_columns.append(candidates[0])
        else:
            unmatched_names.append(str(name))
    if not unmatched_names:
        return matched_columns

    first_name, *other_names = unmatched_names
    nearest_name = "".join(get_close_matches(first_name, list(map(str, columns)), n=1, cutoff=0))
    others_note = f" (nor {len(other_names)} more, such as {other_names[0]!r})" if other_names else ""
    raise InputError(f"{table_label} has no column {first_name!r}{others_note}; the nearest is {nearest_name!r}")


def resolve_column_selection(selection: Any, columns: Sequence[Hashable], argument_name: str) -> list[Hashable]:
    """Return the distinct columns that an argument selects.

    Args:
        selection: None, a name or a position, an iterable of those, or one boolean for each column.
        columns: The table's column names.
        argument_name: Identifies the argument in messages.

    Raises:
        InputError: If a column is absent, or a boolean mask has the wrong length.
    """
    if selection is None:
        return []
    items: list[Any] = [selection] if isinstance(selection, str | Integral) else list(selection)
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != len(columns):
            raise InputError(f"{argument_name} has {len(items)} booleans for {len(columns)} columns")
        return list(itertools.compress(columns, items))
    columns_by_position = dict(enumerate(columns))
    names = [item if item in columns else columns_by_position.get(item, item) for item in items]
    return list(dict.fromkeys(find_columns(names, columns, f"{argument_name}: the table")))


def _normalize_name(name: Hashable) -> str:
    return str(name).strip().casefold()
