"""The selection of the rows and columns that each member of an ensemble reads."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata
from sklearn.feature_selection import f_classif, f_regression

from tabjepa.tables.scaling import RobustLogScaler

MAX_RANKING_ROWS = 4_096


@dataclass(frozen=True)
class EnsembleBudget:
    """The size of an ensemble and of its members' contexts. The default is one member that reads the full table.

    Attributes:
        member_count: The number of views to average.
        max_rows: The maximum number of rows in a view, or None for no limit.
        max_features: The maximum number of features in a view, or None for no limit.
        seed: Seeds the selection of rows and columns, and the order of classes.
    """

    member_count: int = 1
    max_rows: int | None = None
    max_features: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class View:
    """The part of a table that one member reads.

    Attributes:
        rows: The indices of its context rows.
        columns: The indices of its features, in the order in which the network gets them.
        scaler: The scaler that was fitted on those rows and columns.
    """

    rows: np.ndarray
    columns: np.ndarray
    scaler: RobustLogScaler

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Select and scale this view's columns. Without any, return a column of zeros, since a network needs one."""
        if not len(self.columns):
            return np.zeros((len(features), 1))
        return self.scaler.transform(features[:, self.columns])


def select_views(
    features: np.ndarray, target: np.ndarray, is_classification: bool, budget: EnsembleBudget
) -> list[View]:
    """Return a view of the table for each member of an ensemble.

    If the rows exceed the budget, members get consecutive blocks of the shuffled rows. If the features do, the first
    member gets the most relevant ones. Each later member gets the better half of those, and samples its other features
    from the next most relevant.
    """
    rng = np.random.default_rng(budget.seed)
    shuffled_rows = rng.permutation(len(target))
    candidate_columns = np.flatnonzero(find_varying_columns(features))
    max_rows = budget.max_rows or len(target)
    max_features = budget.max_features or len(candidate_columns)
    if len(candidate_columns) > max_features:
        sample = shuffled_rows[:MAX_RANKING_ROWS]
        relevance = _score_relevance(features[np.ix_(sample, candidate_columns)], target[sample], is_classification)
        candidate_columns = candidate_columns[np.argsort(-relevance)]

    views = []
    for member_index in range(budget.member_count):
        rows = np.arange(len(target))
        if len(rows) > max_rows:
            rows = np.roll(shuffled_rows, -member_index * max_rows)
            if is_classification:
                rows = _move_one_row_per_class_to_front(rows, target)
            rows = np.sort(rows[:max_rows])
        columns = candidate_columns[:max_features]
        if member_index > 0:
            best_columns, other_columns = np.split(candidate_columns[: 2 * max_features], [max_features // 2])
            columns = np.concatenate([best_columns, rng.permutation(other_columns)])
            columns = rng.permutation(columns[:max_features])
        views.append(View(rows, columns, RobustLogScaler().fit(features[np.ix_(rows, columns)])))
    return views


def find_varying_columns(features: np.ndarray) -> np.ndarray:
    """Return a mask [columns] of the columns whose rows differ, if only in being missing."""
    minimum = np.fmin.reduce(features)
    maximum = np.fmax.reduce(features)
    is_partly_missing = np.isfinite(maximum) & np.isnan(features).any(axis=0)
    return (maximum > minimum) | is_partly_missing


def _move_one_row_per_class_to_front(rows: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    _, first_indices = np.unique(class_ids[rows], return_index=True)
    return np.concatenate([rows[first_indices], np.delete(rows, first_indices)])


def _score_relevance(features: np.ndarray, target: np.ndarray, is_classification: bool) -> np.ndarray:
    """Return the F statistic of each column's ranks, or of their distance from the median if that is larger."""
    ranks = rankdata(features, axis=0, nan_policy="omit") / (np.isfinite(features).sum(axis=0) + 1)
    centered_ranks = np.nan_to_num(ranks - 0.5)
    f_test = f_classif if is_classification else f_regression
    if not is_classification:
        target = rankdata(target)
    with warnings.catch_warnings(action="ignore"):  # Some columns may be constant in the sample.
        monotonic_statistic, _ = f_test(centered_ranks, target)
        u_shape_statistic, _ = f_test(np.abs(centered_ranks), target)
        return np.nan_to_num(np.fmax(monotonic_statistic, u_shape_statistic))
