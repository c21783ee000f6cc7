"""A suite's dataset with its text columns, and the features of one cross-validation fold."""

import hashlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from tabjepa.errors import InputError
from tabjepa.estimators.feature_encoding import FeatureEncoder
from tabjepa.evaluation.datasets import Dataset
from tabjepa.tables.column_names import find_columns
from tabjepa.text.pipeline import compute_text_budget, make_embedder, make_reducer
from tabjepa.text.reducers import to_dense
from tabjepa.text.strings import is_free_text

# In place of a reducer's name: the model gets all of the embedder's features, regardless of the feature budget.
NO_REDUCER = "none"
MAX_UNREDUCED_VALUES = 2**28


class TrainTestPair(NamedTuple):
    """The training part and the test part of a DataFrame, an array or a sparse matrix."""

    train: Any
    test: Any


@dataclass(frozen=True)
class LabeledTable:
    """A sample of a dataset, in random row order.

    Attributes:
        name: The dataset's name.
        task: "classification" or "regression".
        frame: The features, including the text columns.
        target: Class ids or regression values, with shape [rows].
        text_columns: The names of the free-text columns.
    """

    name: str
    task: str
    frame: pd.DataFrame
    target: np.ndarray
    text_columns: list[Hashable]

    @classmethod
    def from_dataset(cls, dataset: Dataset, max_row_count: int) -> Self:
        """Sample up to `max_row_count` rows. If the suite names no text columns, they are detected."""
        frame, target = dataset.load_labeled_frame()
        text_columns = find_columns(dataset.text_columns, list(frame), f"text_columns: {dataset.name}")
        if not text_columns:
            text_columns = [name for name in frame if is_free_text(frame[name])]
        rows = np.random.default_rng(0).permutation(len(target))[:max_row_count]
        return cls(dataset.name, dataset.task, frame.iloc[rows].reset_index(drop=True), target[rows], text_columns)

    @property
    def digest(self) -> str:
        """The SHA-256 of the content. Benchmark directories store it, so its definition must not change."""
        content = self.frame.to_csv() + repr([self.task, self.text_columns, self.target.tolist()])
        return hashlib.sha256(content.encode(errors="replace")).hexdigest()

    def iterate_folds(self, fold_count: int) -> Iterator["FoldSplit"]:
        """Yield the cross-validation folds, stratified by class for a classification.

        Benchmark directories store scores by fold number, so the assignment must not change. That excludes
        scikit-learn's splitters, which assign other rows.
        """
        if self.task == "classification":
            row_order = np.argsort(self.target, kind="stable")
        else:
            row_order = np.arange(len(self.target))
        fold_ids = np.argsort(row_order) % fold_count
        for fold in range(fold_count):
            yield FoldSplit(self, np.flatnonzero(fold_ids != fold), np.flatnonzero(fold_ids == fold))


@dataclass(frozen=True)
class FoldSplit:
    """One fold of a table. Every encoder, embedder and reducer is fitted on its training rows alone.

    Attributes:
        table: The full table.
        train_rows: The indices of the training rows.
        test_rows: The indices of the test rows.
    """

    table: LabeledTable
    train_rows: np.ndarray
    test_rows: np.ndarray

    @property
    def frames(self) -> TrainTestPair:
        """The unencoded features."""
        return TrainTestPair(self.table.frame.iloc[self.train_rows], self.table.frame.iloc[self.test_rows])

    @property
    def targets(self) -> TrainTestPair:
        """The target values."""
        return TrainTestPair(self.table.target[self.train_rows], self.table.target[self.test_rows])

    @cached_property
    def structured_features(self) -> TrainTestPair:
        """The columns other than text, encoded as the estimators encode them, with NaN in place of infinities."""
        train_frame, test_frame = (frame.drop(columns=self.table.text_columns) for frame in self.frames)
        is_classification = self.table.task == "classification"
        encoder = FeatureEncoder()
        train = encoder.fit_transform(train_frame, self.targets.train, is_classification, ())
        test = encoder.transform(test_frame)
        return TrainTestPair(np.where(np.isinf(train), np.nan, train), np.where(np.isinf(test), np.nan, test))

    def embed_text(self, embedder_name: str) -> TrainTestPair:
        """Return the embeddings of the text columns."""
        train_text, test_text = (frame[self.table.text_columns] for frame in self.frames)
        embedder = make_embedder(embedder_name)
        return TrainTestPair(embedder.fit_transform(train_text), embedder.transform(test_text))

    def combine_features(self, embeddings: TrainTestPair, reducer_name: str, feature_budget: int) -> TrainTestPair:
        """Return the structured features followed by the reduced embeddings.

        Args:
            embeddings: A result of `embed_text`.
            reducer_name: The name of a reducer, or `NO_REDUCER`.
            feature_budget: The total number of features, as in `compute_text_budget`.

        Raises:
            InputError: If unreduced embeddings would have more than `MAX_UNREDUCED_VALUES` values.
        """
        structured = self.structured_features
        if reducer_name == NO_REDUCER:
            value_count = (len(structured.train) + len(structured.test)) * embeddings.train.shape[1]
            if value_count > MAX_UNREDUCED_VALUES:
                raise InputError(
                    f"the unreduced embeddings have {value_count:,} values; the limit is {MAX_UNREDUCED_VALUES:,}"
                )
            train_text = to_dense(embeddings.train)
            test_text = to_dense(embeddings.test)
        else:
            text_budget = compute_text_budget(feature_budget, structured.train.shape[1])
            reducer = make_reducer(reducer_name, text_budget, self.table.task)
            train_text = reducer.fit_transform(embeddings.train, self.targets.train)
            test_text = reducer.transform(embeddings.test)
        return TrainTestPair(np.hstack([structured.train, train_text]), np.hstack([structured.test, test_text]))
