"""Splitting a dataset and scoring a model on it, under one of four protocols.

- `paper` follows section 4.1 of the paper exactly: its F-test for feature selection sees the test labels, and
  baselines are fitted on the whole training half.
- `fair` selects features on the training rows, and gives every model the same rows.
- `replica` is `paper` with the encoding, splits and baselines of the authors' code. See `replica`.
- `tabarena` cross-validates on whole datasets. See `cross_validation`.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.feature_selection import f_classif, f_regression
from sklearn.impute import SimpleImputer
from sklearn.metrics import r2_score

from tabjepa.errors import InputError
from tabjepa.evaluation import replica
from tabjepa.evaluation.baselines import load_or_compute_metrics
from tabjepa.evaluation.cross_validation import cross_validate
from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.metrics import evaluate_classifier
from tabjepa.evaluation.models import ScoringModel
from tabjepa.evaluation.scores import ScoresRow, average_metrics
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tabjepa.randomness import Purpose, Stream


@dataclass(frozen=True)
class SplitIndices:
    """The rows and features of one train-test split.

    Attributes:
        train: The indices of the training rows, which are an in-context model's context.
        test: The indices of the test rows.
        columns: The indices of the selected features.

    """

    train: np.ndarray
    test: np.ndarray
    columns: np.ndarray


@dataclass(frozen=True)
class SplitData:
    """The arrays on which one estimator is fitted and scored.

    Attributes:
        train_features: Shape [train rows, features].
        train_target: Shape [train rows].
        test_features: Shape [test rows, features].
        test_target: Shape [test rows].
        split_index: The position of this split among the dataset's splits, which seeds any perturbation.

    """

    train_features: np.ndarray
    train_target: np.ndarray
    test_features: np.ndarray
    test_target: np.ndarray
    split_index: int

    @classmethod
    def from_indices(cls, features: np.ndarray, target: np.ndarray, split: SplitIndices, split_index: int) -> Self:
        """Select the rows and columns of `split` from a dataset's `features` and `target`."""
        return cls(
            train_features=features[np.ix_(split.train, split.columns)],
            train_target=target[split.train],
            test_features=features[np.ix_(split.test, split.columns)],
            test_target=target[split.test],
            split_index=split_index,
        )


SplitTransform = Callable[[SplitData], SplitData]


def score_dataset(model: ScoringModel, dataset: Dataset, protocol: ProtocolSettings) -> ScoresRow:
    """Score `model` on `dataset`.

    Returns:
        A row of a scores file. If the dataset cannot be loaded or scored, it has no `score`, and the cause in `error`.

    """
    return score_variants(model, dataset, protocol, [None])[0]


def score_variants(
    model: ScoringModel, dataset: Dataset, protocol: ProtocolSettings, transforms: Sequence[SplitTransform | None]
) -> list[ScoresRow]:
    """Score `model` on several variants of `dataset`, all with the same splits.

    Args:
        model: The model to score.
        dataset: The dataset.
        protocol: The protocol and its limits. `tabarena` ignores the transforms.
        transforms: For each variant, a function to apply to each split, or None for the original data.

    Returns:
        For each variant, a row as from `score_dataset`.

    """
    row: ScoresRow = {
        "benchmark": dataset.benchmark,
        "dataset": dataset.name,
        "openml_id": dataset.openml_id,
        "task": dataset.task,
        "protocol": protocol.protocol,
        "limits": protocol.limits,
    }
    try:
        scorer = _DatasetScorer(model, dataset, protocol)
    except InputError as error:
        return [row | {"error": str(error)} for _ in transforms]
    row["task"] = scorer.task
    row["classes"] = scorer.class_count
    return [row | scorer.score_variant(transform) for transform in transforms]


def iterate_splits(
    features: np.ndarray, target: np.ndarray, task: str, protocol: ProtocolSettings, is_in_context: bool
) -> Iterator[SplitIndices]:
    """Yield the splits of a dataset under the protocol `paper`, `fair` or `replica`.

    Args:
        features: Shape [rows, features].
        target: Shape [rows].
        task: "classification" or "regression".
        protocol: The protocol and its limits.
        is_in_context: Whether the model is a checkpoint, for which every protocol limits the training rows.

    """
    if protocol.protocol == "fair":
        for train, test in _iterate_random_halves(len(target), protocol, limit_train_rows=True):
            yield SplitIndices(train, test, select_features(features[train], target[train], task, protocol.features))
        return

    columns = select_features(features, target, task, protocol.features)
    if protocol.protocol == "replica":
        halves = replica.iterate_halves(target, task, protocol, is_in_context)
    else:
        halves = _iterate_random_halves(len(target), protocol, limit_train_rows=is_in_context)
    for train, test in halves:
        yield SplitIndices(train, test, columns)


def _iterate_random_halves(
    row_count: int, protocol: ProtocolSettings, limit_train_rows: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    # scikit-learn's ShuffleSplit would draw other rows, and make new scores incomparable with stored ones.
    for split_index in range(protocol.splits):
        permutation = Stream(0).make_generator(Purpose.SPLIT, split_index).permutation(row_count)
        train_indices, test_indices = np.array_split(permutation, 2)
        if limit_train_rows:
            train_indices = train_indices[: protocol.rows]
        yield train_indices, test_indices[: protocol.test_rows]


def select_features(features: np.ndarray, target: np.ndarray, task: str, max_count: int) -> np.ndarray:
    """Return the sorted indices of the `max_count` features with the highest F statistic against `target`."""
    if features.shape[1] <= max_count:
        return np.arange(features.shape[1])
    imputed_features = SimpleImputer(keep_empty_features=True).fit_transform(features)
    run_f_test = f_classif if task == "classification" else f_regression
    with warnings.catch_warnings(action="ignore"):  # about constant columns
        f_statistics, _ = run_f_test(imputed_features, target)
    # SelectKBest breaks ties in favor of later columns, which would change stored scores.
    ranking = np.argsort(-np.nan_to_num(f_statistics), kind="stable")
    return np.sort(ranking[:max_count])


class _DatasetScorer:
    """Loads a dataset once, and scores one model on variants of it."""

    def __init__(self, model: ScoringModel, dataset: Dataset, protocol: ProtocolSettings) -> None:
        self.model = model
        self.dataset = dataset
        self.protocol = protocol
        self.task = dataset.task
        self.features: Any
        if protocol.protocol == "replica":
            self.features, self.target, self.task = replica.encode_dataset(dataset)
        elif protocol.protocol == "tabarena":
            self.features, self.target = dataset.load_labeled_frame()
        else:
            self.features, self.target = dataset.load_arrays()
        self.class_count = int(self.target.max()) + 1 if self.task == "classification" else None

    @cached_property
    def splits(self) -> list[SplitIndices]:
        return list(iterate_splits(self.features, self.target, self.task, self.protocol, self.model.is_in_context))

    def score_variant(self, transform: SplitTransform | None) -> dict[str, Any]:
        """Return the metrics of one variant, or the cause of a failure as `error`."""
        if self.task not in self.model.estimator_factories:
            return {"error": f"the model does not support {self.task}"}
        try:
            # Warnings are inherent in the protocols: the paper's unscaled linear models are often unconverged or
            # ill-conditioned, and a class can have fewer rows than there are folds.
            with warnings.catch_warnings(action="ignore"):
                return self._compute_metrics(transform)
        except self.model.dataset_errors as error:
            return {"error": " ".join(str(error).split()) or type(error).__name__}

    def _compute_metrics(self, transform: SplitTransform | None) -> dict[str, Any]:
        if self.protocol.protocol == "tabarena":
            return cross_validate(self.model, self.dataset, self.features, self.target, self.protocol.splits)
        if transform is not None or self.model.cache_name is None:
            return self._score_splits(transform)
        protocol_values = self.protocol.model_dump(include=set(ProtocolSettings.model_fields))
        cache_key = [self.model.cache_name, self.task, protocol_values]
        return load_or_compute_metrics(cache_key, (self.features, self.target), self._score_splits)

    def _score_splits(self, transform: SplitTransform | None = None) -> dict[str, float]:
        split_indices = range(len(self.splits))
        return average_metrics([self._score_split(self._prepare_split(index, transform)) for index in split_indices])

    def _prepare_split(self, split_index: int, transform: SplitTransform | None) -> SplitData:
        split = self.splits[split_index]
        if transform is None:
            return SplitData.from_indices(self.features, self.target, split, split_index)
        # Features are selected after the transform, or the selection would use rows and labels that the model lacks.
        full_split = replace(split, columns=np.arange(self.features.shape[1]))
        data = transform(SplitData.from_indices(self.features, self.target, full_split, split_index))
        columns = select_features(data.train_features, data.train_target, self.task, self.protocol.features)
        return replace(
            data, train_features=data.train_features[:, columns], test_features=data.test_features[:, columns]
        )

    def _score_split(self, data: SplitData) -> dict[str, float]:
        make_estimator = self.model.estimator_factories[self.task]
        if self.class_count is None:
            predictions = make_estimator().fit(data.train_features, data.train_target).predict(data.test_features)
            return {"score": float(r2_score(data.test_target, predictions))}
        return evaluate_classifier(
            make_estimator,
            data.train_features,
            data.train_target,
            data.test_features,
            data.test_target,
            self.class_count,
        )
