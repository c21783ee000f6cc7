"""The choice of a query row's context in a long table.

A decision tree partitions the table into regions. A region's context is its own rows and the rows nearest to them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from tabjepa.inference.metric_learning import compute_distances

# The maximum fraction of a context that a region's own rows take.
MAX_REGION_FRACTION = 0.7
MAX_LANDMARK_COUNT = 128
CANDIDATES_PER_NEIGHBOR = 32
# The fraction of the features that a randomized tree considers at each split.
RANDOMIZED_FEATURE_FRACTION = 0.5


@dataclass(frozen=True)
class RegionTree:
    """The splits of a fitted decision tree, as arrays with one entry for each node. A leaf has negative children.

    Unlike a scikit-learn tree, it can be unpickled under any later version of scikit-learn.
    """

    left_children: np.ndarray
    right_children: np.ndarray
    feature_indices: np.ndarray
    thresholds: np.ndarray
    sends_missing_left: np.ndarray

    @classmethod
    def from_estimator(cls, estimator: DecisionTreeClassifier | DecisionTreeRegressor) -> Self:
        """Copy the splits of a fitted scikit-learn tree."""
        tree = estimator.tree_
        arrays = (tree.children_left, tree.children_right, tree.feature, tree.threshold, tree.missing_go_to_left)
        return cls(*(array.copy() for array in arrays))

    def find_leaves(self, features: np.ndarray) -> np.ndarray:
        """Return the index of the leaf node of each row of `features` [rows, columns], in which NaN is missing."""
        nodes = np.zeros(len(features), dtype=np.intp)
        rows = np.flatnonzero(self.left_children[nodes] >= 0)
        while len(rows):
            parents = nodes[rows]
            values = features[rows, self.feature_indices[parents]].astype(np.float32)  # The tree was fitted in float32.
            goes_left = np.where(np.isnan(values), self.sends_missing_left[parents], values <= self.thresholds[parents])
            nodes[rows] = np.where(goes_left, self.left_children[parents], self.right_children[parents])
            rows = rows[self.left_children[nodes[rows]] >= 0]
        return nodes


class RegionRouter:
    """A partition of some of a table's rows into regions. If those rows fit in one context, there is one region.

    Args:
        features: The table's features [rows, columns].
        target: The table's class ids or target values [rows].
        rows: The indices of the rows to partition.
        is_classification: Whether `target` holds class ids.
        context_size: The number of rows in a context.
        is_randomized: Whether each split considers a random subset of the features, so that several trees differ.
        seed: Seeds the tree, and the sampling of a region that is too large.

    Attributes:
        tree: The partition, or None if there is one region.
        row_regions: The region of each of `rows`.
    """

    def __init__(
        self,
        features: np.ndarray,
        target: np.ndarray,
        rows: np.ndarray,
        *,
        is_classification: bool,
        context_size: int,
        is_randomized: bool,
        seed: int,
    ) -> None:
        self.rows = rows.astype(np.int32)
        self.context_size = context_size
        self.seed = seed
        self.max_region_size = context_size
        self.tree: RegionTree | None = None
        if len(rows) > context_size:
            self.max_region_size = max(1, int(MAX_REGION_FRACTION * context_size))
            tree_class = DecisionTreeClassifier if is_classification else DecisionTreeRegressor
            estimator = tree_class(
                min_samples_leaf=max(1, self.max_region_size // 3),
                min_samples_split=self.max_region_size + 1,
                max_features=RANDOMIZED_FEATURE_FRACTION if is_randomized else None,
                random_state=seed,
            )
            self.tree = RegionTree.from_estimator(estimator.fit(features[rows], target[rows]))
        self.row_regions = self.find_regions(features)[rows].astype(np.int32)

    def find_regions(self, features: np.ndarray) -> np.ndarray:
        """Return the region of each row [rows]."""
        if self.tree is None:
            return np.zeros(len(features), dtype=int)
        return self.tree.find_leaves(features)

    def select_context_rows(self, region: int, points: np.ndarray) -> np.ndarray:
        """Return the ascending row indices of a region's context. A region that no split could shrink is sampled.

        Args:
            region: A value that `find_regions` returns.
            points: All rows of the table, as `LearnedMetric` embeds them [rows, dimensions].
        """
        is_inside = self.row_regions == region
        rng = np.random.default_rng([self.seed, region])
        inside_rows = rng.permutation(self.rows[is_inside])[: self.max_region_size]
        neighbor_count = self.context_size - len(inside_rows)
        centroid = points[inside_rows].mean(axis=0, keepdims=True)
        landmarks = points[inside_rows[:MAX_LANDMARK_COUNT]]
        candidates = _select_nearest(self.rows[~is_inside], points, centroid, CANDIDATES_PER_NEIGHBOR * neighbor_count)
        neighbors = _select_nearest(candidates, points, landmarks, neighbor_count)
        return np.sort(np.concatenate([inside_rows, neighbors]))


def _select_nearest(rows: np.ndarray, points: np.ndarray, landmarks: np.ndarray, row_count: int) -> np.ndarray:
    """Return the `row_count` of `rows` whose points are nearest to any of `landmarks`."""
    if len(rows) <= row_count:
        return rows
    distances = compute_distances(points[rows], landmarks).min(axis=1)
    return rows[np.argpartition(distances, row_count)[:row_count]]
