"""Indicator features for the thresholds at which the target jumps, which smooth kernels would blur."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats
from sklearn.tree import DecisionTreeRegressor

MAX_STEP_COUNT = 24
MAX_OUTCOME_COUNT = 16
MAX_COLUMNS_PER_SPLIT = 128
MIN_NEIGHBOR_ROWS = 4
MAX_NEIGHBOR_ROWS = 12
# Between the nearest rows on either side of a threshold, the outcome must change by this fraction of the difference
# between the two sides' means, and significantly at this level.
MIN_JUMP_FRACTION = 0.6
SIGNIFICANCE_LEVEL = 2e-5


@dataclass(frozen=True)
class StepFeatures:
    """Thresholds of a table's columns, each of which becomes an additional feature.

    Attributes:
        columns: The index of each threshold's column [steps].
        thresholds: The thresholds [steps].
    """

    columns: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, outcomes: np.ndarray) -> Self:
        """Find the thresholds of `features` [rows, columns] at which `outcomes` [rows, outcomes] jump.

        A decision tree proposes them. It splits a slope as readily as a jump, so each split is then tested on the
        rows next to it.
        """
        outcome_indices = np.argsort(-outcomes.var(axis=0), kind="stable")[:MAX_OUTCOME_COUNT]
        outcomes = outcomes[:, outcome_indices]
        outcomes = (outcomes - outcomes.mean(axis=0)) / (outcomes.std() or 1)
        estimator = DecisionTreeRegressor(
            max_leaf_nodes=MAX_STEP_COUNT + 1,
            min_samples_leaf=MIN_NEIGHBOR_ROWS,
            max_features=min(MAX_COLUMNS_PER_SPLIT, features.shape[1]),
            random_state=0,
        ).fit(features, outcomes)
        tree = estimator.tree_
        node_membership = estimator.decision_path(features).tocsc()

        steps: list[tuple[int, float]] = []
        for node in np.flatnonzero(tree.feature >= 0):
            column = tree.feature[node]
            rows, _ = node_membership[:, [node]].nonzero()
            rows = rows[np.argsort(features[rows, column], kind="stable")]
            rows = rows[~np.isnan(features[rows, column])]
            values = features[rows, column]
            split_index = np.searchsorted(values, tree.threshold[node], "right")
            if len(np.unique(values)) > 2 and _is_jump(outcomes[rows[:split_index]], outcomes[rows[split_index:]]):
                steps.append((column, (values[split_index - 1] + values[split_index]) / 2))
        unique_steps = dict.fromkeys(steps)
        columns = np.array([column for column, _ in unique_steps], dtype=int)
        thresholds = np.array([threshold for _, threshold in unique_steps])
        return cls(columns, thresholds)

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return the indicators [rows, steps]: -1 below a threshold, 1 above it, and 0 for a missing cell."""
        return np.nan_to_num(np.sign(features[:, self.columns] - self.thresholds))


NO_STEP_FEATURES = StepFeatures(np.zeros(0, dtype=int), np.zeros(0))


def _is_jump(below: np.ndarray, above: np.ndarray) -> bool:
    """Test for a discontinuity between the outcomes of the sorted rows below and above a threshold."""
    # With more than an eighth of the rows on each side, a slope would pass.
    neighbor_count = min(MAX_NEIGHBOR_ROWS, len(below), len(above), (len(below) + len(above)) // 8)
    if neighbor_count < MIN_NEIGHBOR_ROWS:
        return False
    difference = above.mean(axis=0) - below.mean(axis=0)
    projected_below = below[-neighbor_count:] @ difference
    projected_above = above[:neighbor_count] @ difference
    jump = projected_above.mean() - projected_below.mean()
    standard_error = np.sqrt((projected_below.var(ddof=1) + projected_above.var(ddof=1)) / neighbor_count)
    is_large = jump > MIN_JUMP_FRACTION * difference @ difference
    return bool(is_large and jump > stats.t.isf(SIGNIFICANCE_LEVEL, 2 * neighbor_count - 2) * standard_error)
