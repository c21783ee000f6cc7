"""A custom mask policy: hide the target and some features of a few rows, like test rows with missing values."""


def gappy_rows(rng, missing, rows=0.3, features=0.2):
    """Return booleans [rows, columns] that are True for the cells to hide.

    Args:
        rng: The NumPy generator that all randomness must come from.
        missing: Booleans [rows, columns] for the table's missing cells, with the target last.
        rows: The fraction of rows that have hidden cells.
        features: The fraction of such a row's features that are hidden.
    """
    hidden = rng.random(missing.shape) < features
    hidden[:, -1] = True
    is_query_row = rng.random((len(missing), 1)) < rows
    return hidden & is_query_row
