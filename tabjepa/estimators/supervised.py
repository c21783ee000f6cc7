"""The base class of the classifier and the regressor, which encodes a caller's table, including its text."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier

from tabjepa.errors import InputError
from tabjepa.estimators.base import CheckpointAddress, InContextEstimator, iterate_chunks
from tabjepa.estimators.duplicates import NO_MATCHES, DuplicateMatches, TrainingRows, select_training_rows
from tabjepa.estimators.feature_encoding import FeatureEncoder
from tabjepa.estimators.text_selection import (
    MIN_VALIDATION_ROWS,
    TextTrial,
    cross_validate_text_options,
    screen_embedders,
)
from tabjepa.inference.full_table_classifier import FullTableClassifier
from tabjepa.inference.full_table_regressor import FullTableRegressor
from tabjepa.inference.views import EnsembleBudget, find_varying_columns
from tabjepa.tables.codecs import CategoricalCodec, Codec, DatetimeCodec, infer_codecs
from tabjepa.tables.column_names import resolve_column_selection
from tabjepa.text.pipeline import REDUCERS, TextPipeline, compute_text_budget, make_embedder, make_reducer
from tabjepa.text.strings import is_free_text

# The embedders that need neither a download nor an extra.
AUTO_EMBEDDERS = ("ngram", "chars")
# What n_estimators="auto" means for a table that exceeds one context, and for a shorter one with unequal weights.
AUTO_ROUTER_COUNT = 2
AUTO_WEIGHTED_SAMPLE_COUNT = 4
# Query rows are predicted in large blocks, since each block may have every context of a long table encoded again.
MAX_BLOCK_CELLS = 2**24
ROW_OVERHEAD_CELLS = 16


class TextChoice(NamedTuple):
    """The embedder and the name of the reducer to fit. Both are None for no text features."""

    embedder: Any
    reducer: str | None


class SupervisedEstimator(InContextEstimator):
    """The parameters and the steps that the classifier and the regressor share."""

    ensemble_: Any

    def __init__(
        self,
        checkpoint: CheckpointAddress = None,
        *,
        n_estimators: int | Literal["auto"] = "auto",
        max_rows: int | None = None,
        max_features: int | None = None,
        categorical: Sequence[Hashable] | None = None,
        text: Any = "ngram",
        text_reducer: str | None = None,
        text_columns: Sequence[Hashable] | None = None,
        device: str = "auto",
        random_state: Any = 0,
        trust_code: bool = False,
        overview: Literal["auto"] | bool = "auto",
    ) -> None:
        super().__init__(
            checkpoint,
            n_estimators=n_estimators,
            max_rows=max_rows,
            max_features=max_features,
            categorical=categorical,
            device=device,
            random_state=random_state,
            trust_code=trust_code,
        )
        self.text = text
        self.text_reducer = text_reducer
        self.text_columns = text_columns
        self.overview = overview

    def embed(self, X: Any) -> np.ndarray:
        """Return the vector from which the network predicts each row's target [rows, the network's width]."""
        frame = self._validate_query_table(X)
        return self._map_features(frame, self.ensemble_.embed)

    @property
    def _task(self) -> str:
        return "classification" if is_classifier(self) else "regression"

    def _fit_table(
        self, frame: pd.DataFrame, target: np.ndarray, weights: np.ndarray, class_weights: np.ndarray | None = None
    ) -> None:
        """Fit the encoders and `ensemble_`.

        Args:
            frame: The caller's table.
            target: The class ids or target values [rows].
            weights: The sample weights [rows].
            class_weights: A classifier's weight for each class [classes].
        """
        categorical_columns = self._start_fit(frame)
        if self.overview not in ("auto", True, False):
            raise InputError(f"overview should be 'auto', True or False, not {self.overview!r}")
        codecs = self._infer_column_types(frame, categorical_columns)

        selection = self._select_rows(frame, codecs, target, weights)
        self._duplicate_index = selection.duplicate_index
        if not np.array_equal(selection.rows, np.arange(len(frame))):
            frame = frame.iloc[selection.rows]
            target = target[selection.rows]
            for name, codec in codecs.items():
                if isinstance(codec, CategoricalCodec):
                    codecs[name] = CategoricalCodec.from_column(frame[name])

        class_count = 0 if class_weights is None else len(class_weights)
        features, budget = self._fit_encoders(frame, target, categorical_columns, codecs, class_count)
        if self.n_estimators == "auto" and len(frame) > (budget.max_rows or 0):
            budget = replace(budget, member_count=AUTO_ROUTER_COUNT)
        elif self.n_estimators == "auto" and np.ptp(selection.weights) > 0:
            budget = replace(budget, member_count=AUTO_WEIGHTED_SAMPLE_COUNT)

        weights = selection.weights if class_weights is None else selection.weights * class_weights[target]
        uses_global_model = self.network_.takes_overview if self.overview == "auto" else bool(self.overview)
        model_class = FullTableClassifier if is_classifier(self) else FullTableRegressor
        self.ensemble_ = model_class(self.network_, budget, uses_global_model).fit(features, target, weights)

    def _infer_column_types(self, frame: pd.DataFrame, categorical_columns: list[Hashable]) -> dict[Hashable, Codec]:
        """Set `text_columns_` and `column_types_`, and return the codec of each column that has a value."""
        self.text_columns_ = resolve_column_selection(self.text_columns, list(frame), "text_columns")
        # Text that repeats, such as a brand, is encoded as a category as well.
        codecs = infer_codecs(frame, categorical_columns + self.text_columns_)
        if self.text_columns is None:
            self.text_columns_ = [
                name
                for name, codec in codecs.items()
                if isinstance(codec, CategoricalCodec) and name not in categorical_columns and is_free_text(frame[name])
            ]
        self.column_types_ = {
            name: "text" if name in self.text_columns_ else _get_type_name(codecs.get(name)) for name in frame
        }
        return codecs

    def _select_rows(
        self, frame: pd.DataFrame, codecs: dict[Hashable, Codec], target: np.ndarray, weights: np.ndarray
    ) -> TrainingRows:
        """Select the training rows. Duplicates may differ in an identifier, unless that is free text."""
        compared_codecs = {
            name: codec for name, codec in codecs.items() if name in self.text_columns_ or not _is_identifier(codec)
        }
        return select_training_rows(frame, compared_codecs, target, weights)

    def _fit_encoders(
        self,
        frame: pd.DataFrame,
        target: np.ndarray,
        categorical_columns: list[Hashable],
        codecs: dict[Hashable, Codec],
        class_count: int,
    ) -> tuple[np.ndarray, EnsembleBudget]:
        """Return the structured features followed by any text features, and a budget that has room for both."""
        self.encoder_ = FeatureEncoder()
        self._text_pipeline: TextPipeline | None = None
        features = self.encoder_.fit_transform(frame, target, is_classifier(self), categorical_columns, codecs)
        self.text_embedder_, self.text_reducer_ = self._select_text_options(
            frame, features, target, categorical_columns
        )
        structured_count = int(find_varying_columns(features).sum())
        budget = self._make_budget(len(frame), structured_count, class_count)
        if self.text_reducer_ is None:
            return features, budget

        max_features = budget.max_features or 0
        reducer = make_reducer(self.text_reducer_, compute_text_budget(max_features, structured_count), self._task)
        self._text_pipeline = TextPipeline(make_embedder(self.text_embedder_), reducer)
        text_features = self._text_pipeline.fit_transform(frame[self.text_columns_], target)
        budget = replace(budget, max_features=min(max_features, structured_count) + text_features.shape[1])
        return np.hstack([features, text_features]), budget

    def _select_text_options(
        self, frame: pd.DataFrame, structured_features: np.ndarray, target: np.ndarray, categorical: list[Hashable]
    ) -> TextChoice:
        """Return what `text` and `text_reducer` name, or the best of what they allow. Set `text_trials_`."""
        self.text_trials_: list[TextTrial] = []
        embedders = self._list_embedders()
        reducers = list(REDUCERS) if self.text_reducer is None else [self.text_reducer]
        # An invalid name is rejected even if the table has no text.
        for embedder in embedders:
            make_embedder(embedder)
        make_reducer(reducers[0])
        if not (embedders and self.text_columns_):
            return TextChoice(None, None)

        can_validate = len(frame) >= MIN_VALIDATION_ROWS
        if can_validate and self.text == "auto":
            text = frame[self.text_columns_]
            self.text_trials_ = screen_embedders(structured_features, text, target, self._task, embedders)
            best_embedder = self.text_trials_[0].embedder
            return TextChoice(best_embedder, None if best_embedder is None else reducers[0])
        if can_validate and isinstance(self.text, list | tuple):
            estimator = clone(self).set_params(
                checkpoint=self._checkpoint_directory,
                n_estimators=1,
                categorical=categorical,
                text_columns=self.text_columns_,
            )
            self.text_trials_ = cross_validate_text_options(estimator, frame, target, embedders, reducers)
            return TextChoice(self.text_trials_[0].embedder, self.text_trials_[0].reducer)
        return TextChoice(embedders[0], reducers[0])

    def _list_embedders(self) -> Sequence[Any]:
        if isinstance(self.text, list | tuple):
            if not self.text:
                raise InputError("text is an empty list; name an embedder, or give None")
            return self.text
        if self.text is None or self.text == "none":
            return []
        return AUTO_EMBEDDERS if self.text == "auto" else [self.text]

    def _map_features(self, frame: pd.DataFrame, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply `function` to the features of each block of query rows, and concatenate its outputs."""
        self.encoder_.warn_about_unexpected_values(frame)
        block_row_count = max(1, MAX_BLOCK_CELLS // (frame.shape[1] + ROW_OVERHEAD_CELLS))
        outputs = []
        for block in iterate_chunks(frame, block_row_count):
            features = np.vstack([self._encode_rows(chunk) for chunk in iterate_chunks(block)])
            outputs.append(function(features))
        return np.concatenate(outputs)

    def _encode_rows(self, frame: pd.DataFrame) -> np.ndarray:
        features = self.encoder_.transform(frame)
        if self._text_pipeline is None:
            return features
        return np.hstack([features, self._text_pipeline.transform(frame)])

    def _find_duplicates(self, frame: pd.DataFrame) -> DuplicateMatches:
        return NO_MATCHES if self._duplicate_index is None else self._duplicate_index.find_matches(frame)


def _is_identifier(codec: Codec) -> bool:
    return isinstance(codec, CategoricalCodec) and codec.singleton_fraction == 1


def _get_type_name(codec: Codec | None) -> str:
    if codec is None:
        return "empty"
    if isinstance(codec, CategoricalCodec):
        return "category"
    if isinstance(codec, DatetimeCodec):
        return "date"
    return "time" if codec.is_duration else "number"
