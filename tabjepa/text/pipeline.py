"""Construction of embedders and reducers by name, and the pipeline that applies one of each to text columns."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils import get_tags

from tabjepa.errors import InputError
from tabjepa.text.embedders import Embedder, GapEmbedder, NgramEmbedder, PerColumnEmbedder
from tabjepa.text.pretrained import FastTextEmbedder, SentenceEmbedder
from tabjepa.text.reducers import LassoReducer, PCAReducer, Reducer, RidgeReducer, ShapReducer, TTestReducer

PRETRAINED_EMBEDDERS: dict[str, Callable[..., Embedder]] = {"fasttext": FastTextEmbedder, "bert": SentenceEmbedder}
EMBEDDERS: dict[str, Callable[[], Embedder]] = {
    "ngram": NgramEmbedder,
    "chars": partial(NgramEmbedder, characters=True),
    "gap": GapEmbedder,
    **PRETRAINED_EMBEDDERS,
}
REDUCERS: dict[str, type[Reducer]] = {
    "ridge": RidgeReducer,
    "shap": ShapReducer,
    "pca": PCAReducer,
    "lasso": LassoReducer,
    "ttest": TTestReducer,
}
MIN_TEXT_FEATURES = 10
MAX_FIT_ROWS = 10_000
TRANSFORM_CHUNK_ROWS = 4_096


def make_embedder(choice: Any) -> Any:
    """Create an unfitted transformer of a table of strings.

    Args:
        choice: A key of `EMBEDDERS`, "fasttext:MODEL", "bert:MODEL", or a scikit-learn transformer of a table or a
            list of strings.

    Raises:
        InputError: If the name is unknown, or the embedder's library or model file is missing.
    """
    if hasattr(choice, "fit_transform"):
        return clone(choice) if get_tags(choice).input_tags.two_d_array else PerColumnEmbedder(choice)
    name, _, model_address = str(choice).partition(":")
    if name not in (PRETRAINED_EMBEDDERS if model_address else EMBEDDERS):
        raise InputError(
            f"there is no embedder {choice!r}; choose from {', '.join(EMBEDDERS)}, fasttext:MODEL and bert:MODEL"
        )
    embedder = PRETRAINED_EMBEDDERS[name](model_address) if model_address else EMBEDDERS[name]()
    embedder.validate_model()
    return embedder


def make_reducer(name: str, n_features: int = 1, task: str = "auto") -> Reducer:
    """Create the unfitted reducer `REDUCERS[name]`, or raise an `InputError` if there is none."""
    if not isinstance(name, str) or name not in REDUCERS:
        raise InputError(f"there is no reducer {name!r}; choose from {', '.join(REDUCERS)}")
    return REDUCERS[name](n_features, task)


def compute_text_budget(feature_budget: int, structured_feature_count: int) -> int:
    """Return the number of text features: what the structured features leave of the budget.

    If that is below `MIN_TEXT_FEATURES`, text exceeds the budget, so that it never displaces a structured feature.
    """
    return max(feature_budget - structured_feature_count, min(MIN_TEXT_FEATURES, feature_budget))


class TextPipeline:
    """An embedder followed by a reducer, with bounded memory use on long tables.

    Attributes:
        embedder: A result of `make_embedder`.
        reducer: A result of `make_reducer`.
        columns: The names of the text columns, which `fit_transform` sets.
    """

    def __init__(self, embedder: Any, reducer: Reducer) -> None:
        self.embedder = embedder
        self.reducer = reducer

    def fit_transform(self, text: pd.DataFrame, target: np.ndarray) -> np.ndarray:
        """Fit on a sample of up to `MAX_FIT_ROWS` rows, and return the features [rows, features] of all rows."""
        self.columns = list(text)
        is_sampled = np.random.default_rng(0).permutation(len(text)) < MAX_FIT_ROWS
        embeddings = self.embedder.fit_transform(text[is_sampled], target[is_sampled])
        sample_features = self.reducer.fit_transform(embeddings, target[is_sampled])
        features = np.empty((len(text), sample_features.shape[1]))
        features[is_sampled] = sample_features
        if not is_sampled.all():
            features[~is_sampled] = self.transform(text[~is_sampled])
        return features

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the features [rows, features] of the text columns of `frame`, which can have other columns too."""
        text = frame[self.columns]
        chunk_features = []
        for start in range(0, len(text), TRANSFORM_CHUNK_ROWS):
            embeddings = self.embedder.transform(text.iloc[start : start + TRANSFORM_CHUNK_ROWS])
            chunk_features.append(self.reducer.transform(embeddings))
        return np.concatenate(chunk_features)
