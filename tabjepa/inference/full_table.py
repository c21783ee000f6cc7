"""Prediction on a table of any length.

The network reads the rows around each query row, and a global kernel regression reads all rows. The two predictions
are blended.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from sklearn.utils import gen_batches

from tabjepa.inference.metric_learning import LearnedMetric
from tabjepa.inference.progress import track_progress
from tabjepa.inference.regions import RegionRouter
from tabjepa.inference.row_sampling import RowSampler
from tabjepa.inference.step_features import NO_STEP_FEATURES, StepFeatures
from tabjepa.inference.views import EnsembleBudget, find_varying_columns
from tabjepa.model.interface import TableNetwork
from tabjepa.tables.scaling import RobustLogScaler

MAX_SAMPLE_ROWS = 16_384
CHUNK_ROWS = 16_384
MIN_GLOBAL_MODEL_ROWS = 64
MAX_NEIGHBOR_SEARCH_COLUMNS = 128
# The contexts that do not fit in the cache are encoded again in each call.
MAX_CACHE_BYTES = 2**30
BASE_NETWORK_WEIGHT = 0.5


class LocalModel(Protocol):
    """The network with one set of context rows encoded."""

    @property
    def members_(self) -> list[Any]:
        """Each view of the context, paired with its encoding."""

    @property
    def context_bytes(self) -> int:
        """The memory that the encoded context holds."""

    def embed(self, features: np.ndarray) -> np.ndarray:
        """Return each row's embedding [rows, width]."""


@dataclass
class _Cache[Model]:
    """The values that can be computed again from a fitted model's rows."""

    region_models: dict[tuple[int, int], Model] = field(default_factory=dict)
    region_model_bytes: int = 0
    sample_model: Model | None = None
    points: np.ndarray | None = None
    float32_network: TableNetwork | None = None


class FullTableModel[Model: LocalModel](ABC):
    """The base of the classifier and the regressor. A pickle holds the rows, and no context that was encoded from them.

    Args:
        network: The network, as `prepare_for_inference` returns it.
        budget: The size of a context, and the number of views of a short table or of routers of a long one.
        uses_global_model: Whether to blend in the kernel regression. Fitting turns it off for too few rows.

    Attributes:
        features: The training rows after `_transform_features` [rows, features].
        target: The class ids or the transformed target [rows].
        sample: Up to `MAX_SAMPLE_ROWS` row indices in random order, drawn by weight.
        context_columns: The indices of the features that the network may read.
        routers: The partitions of the rows into regions, whose predictions are averaged.
        is_single_context: Whether all rows fit in one context, and none is dropped for its weight.
        is_routed: Whether the rows that were drawn exceed one context.
        network_weight: The weight of the network's prediction in the blend.
    """

    is_classification: ClassVar[bool]
    target: np.ndarray

    def __init__(self, network: TableNetwork, budget: EnsembleBudget, uses_global_model: bool) -> None:
        self.network = network
        self.budget = budget
        self.uses_global_model = uses_global_model
        self._cache: _Cache[Model] = _Cache()

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes without the cache."""
        return {name: value for name, value in vars(self).items() if name != "_cache"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the attributes with an empty cache."""
        vars(self).update(state, _cache=_Cache())

    @property
    def members_(self) -> list[Any]:
        """The views of one context: the full table if it fits, and otherwise a sample."""
        return list(self._get_sample_model().members_)

    def embed(self, features: np.ndarray) -> np.ndarray:
        """Return each row's embedding [rows, width]. All rows get the same context, so that they can be compared."""
        return self._get_sample_model().embed(self._transform_features(features)[:, self.context_columns])

    @abstractmethod
    def _fit_local_model(self, network: TableNetwork, budget: EnsembleBudget, rows: np.ndarray) -> Model:
        """Encode the training rows with these indices as a context."""

    def _fit_features(
        self, features: np.ndarray, sampler: RowSampler, get_outcomes: Callable[[np.ndarray], np.ndarray]
    ) -> list[np.ndarray]:
        """Sample the rows, and fit the scaler and the step features.

        Args:
            features: The training rows [rows, columns].
            sampler: Draws rows by their weights.
            get_outcomes: Maps row indices to those rows' outcomes [rows, outcomes].

        Returns:
            The indices of the rows that each router is to partition.
        """
        rng = np.random.default_rng(self.budget.seed)
        self.context_size = self.budget.max_rows or len(features)
        self.is_single_context = sampler.includes_all_rows and len(features) <= self.context_size
        router_count = 1 if self.is_single_context else self.budget.member_count
        router_rows = [sampler.sample_rows(rng) for _ in range(router_count)]
        self.is_routed = max(map(len, router_rows)) > self.context_size
        self.sample = rng.permutation(router_rows[0])[:MAX_SAMPLE_ROWS].astype(np.int32)

        self.varying_columns = np.flatnonzero(find_varying_columns(features))
        scaler_rows = np.sort(rng.permutation(len(features))[:MAX_SAMPLE_ROWS])
        self.scaler = RobustLogScaler().fit(features[np.ix_(scaler_rows, self.varying_columns)])
        self.uses_global_model &= len(self.sample) >= MIN_GLOBAL_MODEL_ROWS and len(self.varying_columns) > 0
        self.step_features = NO_STEP_FEATURES
        if self.uses_global_model:
            scaled_sample = self._transform_features(features[self.sample])
            self.step_features = StepFeatures.fit(scaled_sample, get_outcomes(self.sample))
        if self.budget.max_features:
            max_features = self.budget.max_features + len(self.step_features.thresholds)
            self.budget = replace(self.budget, max_features=max_features)
        self.features = self._transform_features(features)
        return router_rows

    def _fit_metric(self, sample_outcomes: np.ndarray) -> LearnedMetric:
        return LearnedMetric.fit(self.features[self.sample], sample_outcomes)

    def _fit_routers(self, router_rows: list[np.ndarray], metric: LearnedMetric | None) -> None:
        """Select the network's columns and its weight, and partition each of `router_rows` into regions."""
        self.metric = metric
        self.context_columns = np.arange(self.features.shape[1])
        if metric is not None and self.is_routed:
            ranked_columns = np.argsort(-metric.column_relevance, kind="stable")
            self.context_columns = np.sort(ranked_columns[: self.budget.max_features])
        self.network_weight = 1.0
        if metric is not None and self.uses_global_model:
            # The weight is lower where relevant columns do not fit in a context.
            importances = np.sort(np.square(metric.column_relevance))[::-1] + 1e-300
            context_importance = importances[: self.budget.max_features].sum()
            self.network_weight = BASE_NETWORK_WEIGHT * context_importance / importances.sum()

        features = self.features[:, self.context_columns]
        seeds = np.random.default_rng(self.budget.seed).integers(2**31, size=len(router_rows))
        self.routers = [
            RegionRouter(
                features,
                self.target,
                rows,
                is_classification=self.is_classification,
                context_size=self.context_size,
                is_randomized=router_index > 0,
                seed=int(seeds[router_index]),
            )
            for router_index, rows in enumerate(track_progress(router_rows, "partitioning the table into regions"))
        ]
        if self.is_single_context:
            self._get_region_model(router_index=0, region=0)

    def _transform_features(self, features: np.ndarray) -> np.ndarray:
        """Return the scaled varying columns, followed by the step features.

        A table without a varying column gets a column of zeros, since a network needs one.
        """
        feature_count = len(self.varying_columns) + len(self.step_features.thresholds)
        transformed = np.zeros((len(features), max(1, feature_count)))
        for rows in gen_batches(len(features), CHUNK_ROWS):
            scaled = self.scaler.transform(features[rows, self.varying_columns])
            transformed[rows, :feature_count] = np.hstack([scaled, self.step_features.transform(scaled)])
        return transformed

    def _average_over_routers(
        self, features: np.ndarray, predict: Callable[[Model, np.ndarray, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Predict each row in its region under each router, and return the average [rows, outputs].

        Args:
            features: The query rows after `_transform_features`.
            predict: Takes a region's model, the features of the query rows in that region, and those rows' indices.
        """
        features = features[:, self.context_columns]
        row_regions = [router.find_regions(features) for router in self.routers]
        occupied_regions = [
            (router_index, region)
            for router_index, regions in enumerate(row_regions)
            for region in np.unique(regions).tolist()
        ]
        total = None
        for router_index, region in track_progress(occupied_regions, "predicting by region"):
            rows = np.flatnonzero(row_regions[router_index] == region)
            predictions = predict(self._get_region_model(router_index, region), features[rows], rows)
            if total is None:
                total = np.zeros((len(features), predictions.shape[1]))
            total[rows] += predictions
        assert total is not None
        return total / len(self.routers)

    def _get_region_model(self, router_index: int, region: int) -> Model:
        cache = self._cache
        if (router_index, region) in cache.region_models:
            return cache.region_models[router_index, region]
        router = self.routers[router_index]
        rows = router.rows if router.tree is None else router.select_context_rows(region, self._get_points())
        budget = self.budget if self.is_single_context else replace(self.budget, member_count=1, seed=router.seed)
        network = self._get_float32_network() if self.is_routed else self.network
        model = self._fit_local_model(network, budget, rows)
        if not self.is_routed or cache.region_model_bytes < MAX_CACHE_BYTES:
            cache.region_models[router_index, region] = model
            cache.region_model_bytes += model.context_bytes
        return model

    def _get_sample_model(self) -> Model:
        if self.is_single_context:
            return self._get_region_model(router_index=0, region=0)
        if self._cache.sample_model is None:
            rows = np.sort(self.sample[: self.context_size])
            self._cache.sample_model = self._fit_local_model(self.network, replace(self.budget, member_count=1), rows)
        return self._cache.sample_model

    def _get_points(self) -> np.ndarray:
        """Return the training rows as the metric embeds them, in its longest columns only."""
        if self._cache.points is None:
            metric = self.metric
            assert metric is not None
            columns = np.argsort(-metric.column_lengths, kind="stable")[:MAX_NEIGHBOR_SEARCH_COLUMNS]
            chunks = (self.features[rows] for rows in gen_batches(len(self.features), CHUNK_ROWS))
            points = [metric.embed_positions(metric.compute_positions(chunk))[:, columns] for chunk in chunks]
            self._cache.points = np.concatenate(points)
        return self._cache.points

    def _get_float32_network(self) -> TableNetwork:
        """Return the network in its training precision, whose rounding matters less than the choice of a context."""
        if self._cache.float32_network is None:
            network = copy.deepcopy(self.network).float()
            network.compute_in(torch.float32)
            self._cache.float32_network = network
        return self._cache.float32_network
