"""The built-in mask policies. A study's policy NAME is the function `mask_NAME`.

Like a custom policy, each takes a table's generator `rng` and its missing cells `missing`, as booleans [rows, columns]
with the target in the last column. It returns booleans of that shape, which are True for the cells to hide.

The `query_` policies are those of the paper's code. They are meant for use with `masking.context_share`, under which a
policy sees only the query rows.
"""

import math

import numpy as np
from numpy.random import Generator

# A column block or a rectangle leaves at least a fifth of the rows visible.
MAX_BLOCK_HEIGHT_FRACTION = 0.8


def mask_cells(rng: Generator, missing: np.ndarray, share: float) -> np.ndarray:
    """Hide each cell independently, with probability `share`."""
    return rng.random(missing.shape, dtype=np.float32) < share


def mask_target(rng: Generator, missing: np.ndarray, target_share: tuple[float, float]) -> np.ndarray:
    """Hide the target in a fraction of the rows, which is drawn uniformly from the range `target_share`."""
    row_count = len(missing)
    shuffled_rows = rng.permutation(row_count)
    hidden_count = round(rng.uniform(*target_share) * row_count)
    hidden = np.zeros_like(missing)
    hidden[shuffled_rows[:hidden_count], -1] = True
    return hidden


def mask_columns(rng: Generator, missing: np.ndarray, share: float) -> np.ndarray:
    """Hide the fraction `share` of the cells, as consecutive rows of as few random columns as possible."""
    width = _compute_min_block_width(missing, share)
    columns = rng.permutation(missing.shape[1])[:width]
    return _mask_block(rng, missing, share, columns)


def mask_rectangles(rng: Generator, missing: np.ndarray, share: float) -> np.ndarray:
    """Hide the fraction `share` of the cells, as consecutive rows of a random number of adjacent columns."""
    column_count = missing.shape[1]
    min_width = _compute_min_block_width(missing, share)
    width = rng.integers(min_width, max(min_width, column_count - 1), endpoint=True)
    # Wrapping around hides the target, which is last, as often as any other column.
    columns = (rng.integers(column_count) + np.arange(width)) % column_count
    return _mask_block(rng, missing, share, columns)


def mask_query_cells(
    rng: Generator, missing: np.ndarray, batch_rng: Generator, rates: tuple[float, float] = (0.15, 0.5)
) -> np.ndarray:
    """Hide cells independently, and at least one in each row, at a rate from `rates` that the whole batch shares."""
    rate = batch_rng.uniform(*rates)
    hidden = (rng.random(missing.shape) < rate) & ~missing
    unmasked_rows = np.flatnonzero(~hidden.any(axis=1))
    priorities = rng.random(missing.shape) - missing  # missing cells come last
    hidden[unmasked_rows, priorities[unmasked_rows].argmax(axis=1)] = True
    return hidden


def mask_query_column(rng: Generator, missing: np.ndarray) -> np.ndarray:
    """Hide one random column."""
    row_count, column_count = missing.shape
    is_hidden_column = rng.permutation(column_count) == 0
    return np.tile(is_hidden_column, (row_count, 1))


def mask_query_columns(rng: Generator, missing: np.ndarray) -> np.ndarray:
    """Hide a random number of random columns: at least one, and never all."""
    row_count, column_count = missing.shape
    column_ranks = rng.permutation(column_count)
    hidden_count = rng.integers(1, column_count)
    return np.tile(column_ranks < hidden_count, (row_count, 1))


def mask_query_blocks(rng: Generator, missing: np.ndarray) -> np.ndarray:
    """Hide the columns that `mask_query_columns` selects, in a random half of the rows."""
    row_count = len(missing)
    hidden = mask_query_columns(rng, missing)
    is_hidden_row = rng.permutation(row_count) < max(1, row_count // 2)
    return hidden & is_hidden_row[:, None]


def _compute_min_block_width(missing: np.ndarray, cell_fraction: float) -> int:
    """Return the fewest columns in which a block of the maximum height covers `cell_fraction` of the table."""
    row_count, column_count = missing.shape
    width = math.ceil(cell_fraction * row_count * column_count / (MAX_BLOCK_HEIGHT_FRACTION * row_count))
    return min(width, column_count)


def _mask_block(rng: Generator, missing: np.ndarray, cell_fraction: float, columns: np.ndarray) -> np.ndarray:
    """Hide a random range of rows in `columns`, which covers `cell_fraction` of the table if the height allows it."""
    row_count, column_count = missing.shape
    height = round(cell_fraction * row_count * column_count / len(columns))
    height = min(height, int(MAX_BLOCK_HEIGHT_FRACTION * row_count))
    first_row = rng.integers(row_count - height, endpoint=True)
    hidden = np.zeros_like(missing)
    hidden[first_row : first_row + height, columns] = True
    return hidden
