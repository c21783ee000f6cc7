"""Prediction on a numeric table, averaged over views of it. Both scoring and the estimators use these classes."""

import math
from collections.abc import Callable
from typing import Self

import numpy as np

from tabjepa.inference.in_context import EncodedContext
from tabjepa.inference.views import EnsembleBudget, View, select_views
from tabjepa.model.interface import TableNetwork

SINGLE_FULL_VIEW = EnsembleBudget()


def compute_target_unit(target: np.ndarray) -> float:
    """Return the power of two that divides `target` down to magnitudes below 2.

    That division is exact, and keeps the squares of huge or tiny targets in the range of a float.
    """
    _, exponent = np.frexp(np.abs(target).max())
    return np.ldexp(0.5, exponent)


class InContextRegressor:
    """Averages a network's regressions over views of a table.

    Args:
        network: The network, as `prepare_for_inference` returns it.
        budget: The number and size of the views.
        widen_support: Whether to rescale the target where the network's bins would not reach its most extreme value.

    Attributes:
        members_: Each view, with its encoded context.
        target_unit_: The factor by which the target is divided before it is encoded.
    """

    def __init__(
        self, network: TableNetwork, budget: EnsembleBudget = SINGLE_FULL_VIEW, widen_support: bool = False
    ) -> None:
        self.network = network
        self.budget = budget
        self.widen_support = widen_support

    @property
    def bin_width(self) -> float:
        """The width of the network's bins, in the units of the target."""
        settings = self.network.settings
        _, context = self.members_[0]
        return float(self.target_unit_ * context.target_std * 2 * settings.support / settings.bins)

    @property
    def context_bytes(self) -> int:
        """The memory that the encoded contexts hold."""
        return sum(encoded.context.bytes_held() for _, encoded in self.members_)

    def fit(self, features: np.ndarray, target: np.ndarray) -> Self:
        """Encode each view of `features` [rows, columns], in which NaN is missing, and `target` [rows]."""
        self.target_unit_ = compute_target_unit(target)
        self.members_: list[tuple[View, EncodedContext]] = []
        for view in select_views(features, target, is_classification=False, budget=self.budget):
            view_features = view.transform(features[view.rows])
            view_target = target[view.rows] / self.target_unit_
            context = EncodedContext(self.network, view_features, view_target, 0, self.widen_support)
            self.members_.append((view, context))
        return self

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return each row's predicted mean [rows]."""
        return self._average_members(features, EncodedContext.predict)

    def predict_quantiles(self, features: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return each row's quantiles at `levels` [rows, levels]."""
        return self.predict_mean_and_quantiles(features, levels)[:, 1:]

    def predict_mean_and_quantiles(self, features: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return each row's mean and its quantiles at `levels` [rows, 1 + levels]."""
        return self._average_members(features, lambda context, rows: context.predict_mean_and_quantiles(rows, levels))

    def embed(self, features: np.ndarray) -> np.ndarray:
        """Return each row's embedding in the first view [rows, width]."""
        view, context = self.members_[0]
        return context.embed(view.transform(features))

    def _average_members(
        self, features: np.ndarray, predict: Callable[[EncodedContext, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        predictions = np.array([predict(context, view.transform(features)) for view, context in self.members_])
        # Averaging the differences from one member is exact when all members agree.
        differences = predictions - predictions[0]
        return self.target_unit_ * (predictions[0] + differences.mean(axis=0))


class InContextClassifier:
    """Averages a network's class probabilities over views of a table.

    If there are more classes than the network has outputs, they are predicted in groups, each against all the rest.

    Args:
        network: The network, as `prepare_for_inference` returns it.
        budget: The number and size of the views.

    Attributes:
        classes_: The sorted labels.
        members_: Each view, with the class ids and the encoded context of each of its groups of classes.
    """

    def __init__(self, network: TableNetwork, budget: EnsembleBudget = SINGLE_FULL_VIEW) -> None:
        self.network = network
        self.budget = budget

    @property
    def context_bytes(self) -> int:
        """The memory that the encoded contexts hold."""
        return sum(encoded.context.bytes_held() for _, groups in self.members_ for _, encoded in groups)

    def fit(self, features: np.ndarray, labels: np.ndarray) -> Self:
        """Encode each view of `features` [rows, columns], in which NaN is missing, and `labels` [rows]."""
        self.classes_, class_ids = np.unique(labels, return_inverse=True)
        class_count = len(self.classes_)
        output_count = self.network.settings.max_classes
        group_count = 1 if class_count <= output_count else math.ceil(class_count / (output_count - 1))
        rng = np.random.default_rng(self.budget.seed)
        views = select_views(features, class_ids, is_classification=True, budget=self.budget)
        self.members_: list[tuple[View, list[tuple[np.ndarray, EncodedContext]]]] = []
        for member_index, view in enumerate(views):
            class_order = rng.permutation(class_count) if member_index > 0 else np.arange(class_count)
            view_features = view.transform(features[view.rows])
            groups = [
                (group, self._encode_class_group(view_features, class_ids[view.rows], group))
                for group in np.array_split(class_order, group_count)
            ]
            self.members_.append((view, groups))
        return self

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        """Return the class probabilities [rows, classes], in the order of `classes_`."""
        totals = np.zeros((len(features), len(self.classes_)))
        for view, groups in self.members_:
            view_features = view.transform(features)
            for group, context in groups:
                totals[:, group] += context.predict(view_features)[:, : len(group)]
        return totals / totals.sum(axis=1, keepdims=True)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return each row's most probable label [rows]."""
        return self.classes_[self.predict_proba(features).argmax(axis=1)]

    def embed(self, features: np.ndarray) -> np.ndarray:
        """Return each row's embedding in the first view, averaged over the groups of classes [rows, width]."""
        view, groups = self.members_[0]
        view_features = view.transform(features)
        return np.mean([context.embed(view_features) for _, context in groups], axis=0)

    def _encode_class_group(self, features: np.ndarray, class_ids: np.ndarray, group: np.ndarray) -> EncodedContext:
        """Encode a context with one output for each class of `group`, and a last one for all other classes."""
        output_by_class = np.full(len(self.classes_), len(group))
        output_by_class[group] = np.arange(len(group))
        return EncodedContext(self.network, features, output_by_class[class_ids], output_by_class.max() + 1)
