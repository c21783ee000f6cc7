"""The base class of text embedders, and the embedders that learn from the training rows alone."""

from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from tabjepa.errors import InputError
from tabjepa.extras import require_extra
from tabjepa.text.strings import WORD_PATTERN, normalize_strings


class Embedder(TransformerMixin, BaseEstimator):
    """A transformer from text to features, which embeds each column separately and concatenates the results.

    Attributes:
        models_: The fitted model of each column, or None for a column that has nothing to learn from.
        columns_: The names of the columns seen in `fit`.
        n_features_in_: The number of those columns.
    """

    def __sklearn_tags__(self) -> Tags:
        """Declare support for strings, missing values and one-dimensional input."""
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.one_d_array = True
        return tags

    def validate_model(self) -> None:
        """Raise an `InputError` if a required library or model file is missing, without loading the model."""

    def get_version(self) -> str:
        """Return a string that identifies the pretrained weights, or "" if there are none."""
        return ""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit a model to each column.

        Args:
            X: A sequence of strings, or a table of them. Missing cells are treated as empty strings.
            y: Ignored.
        """
        self.validate_model()
        frame = _validate_text_table(X)
        self.models_ = [self._fit_column(normalize_strings(column)) for _, column in frame.items()]
        self.columns_ = list(frame)
        self.n_features_in_ = frame.shape[1]
        return self

    def transform(self, X: Any) -> Any:
        """Embed each row.

        Args:
            X: Text with the columns seen in `fit`. They are matched by name if possible, and otherwise by position.

        Returns:
            An array or a sparse matrix of shape [rows, features].
        """
        check_is_fitted(self)
        frame = _validate_text_table(X)
        if frame.shape[1] != self.n_features_in_:
            raise InputError(f"X has {frame.shape[1]} text columns, but fit saw {self.n_features_in_}")
        if set(frame) == set(self.columns_):
            frame = frame[self.columns_]
        embeddings = self._embed_columns(frame)
        if any(map(sparse.issparse, embeddings)):
            return sparse.hstack([sparse.csr_matrix(embedding) for embedding in embeddings], format="csr")
        return np.hstack(embeddings)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names `COLUMN_0`, `COLUMN_1` and so on for the features of each column."""
        column_names = self.columns_ if input_features is None else input_features
        embeddings = self._embed_columns(pd.DataFrame([[""] * self.n_features_in_]))
        feature_names = [
            f"{column_name}_{index}"
            for column_name, embedding in zip(column_names, embeddings, strict=True)
            for index in range(embedding.shape[1])
        ]
        return np.array(feature_names, dtype=object)

    def _embed_columns(self, frame: pd.DataFrame) -> list[Any]:
        embeddings = []
        for model, (_, column) in zip(self.models_, frame.items(), strict=True):
            if model is None:
                embeddings.append(np.zeros((len(frame), 1), np.float32))
            else:
                embeddings.append(self._embed_strings(model, normalize_strings(column)))
        return embeddings

    def _fit_column(self, strings: list[str]) -> Any:
        """Return the model of one column, or None if there is nothing to learn from."""
        raise NotImplementedError

    def _embed_strings(self, model: Any, strings: list[str]) -> Any:
        """Return the features [strings, features] under a result of `_fit_column`."""
        return model.transform(strings)


class PerColumnEmbedder(Embedder):
    """An adapter that fits a clone of a one-dimensional text vectorizer to each column.

    Args:
        vectorizer: A transformer of a list of strings, such as scikit-learn's `TfidfVectorizer`.
    """

    def __init__(self, vectorizer: Any) -> None:
        self.vectorizer = vectorizer

    def _fit_column(self, strings: list[str]) -> Any:
        return clone(self.vectorizer).fit(strings)


class NgramEmbedder(Embedder):
    """Embed text as the sparse TF-IDF of its most frequent n-grams.

    Args:
        characters: Whether to use n-grams of 3 to 5 characters within words, instead of 1 to 3 words.
        min_rows: The number of rows in which an n-gram must occur. AutoGluon's generator requires 30, which leaves
            a small table without features.
        max_features: The maximum number of n-grams for each column.

    Examples:
        >>> NgramEmbedder().fit_transform(["dry red", "sweet red", "dry white"]).shape
        (3, 2)
    """

    def __init__(self, characters: bool = False, min_rows: int = 2, max_features: int = 10_000) -> None:
        self.characters = characters
        self.min_rows = min_rows
        self.max_features = max_features

    def _fit_column(self, strings: list[str]) -> TfidfVectorizer | None:
        vectorizer = TfidfVectorizer(
            min_df=self.min_rows, max_features=self.max_features, sublinear_tf=True, dtype=np.float32
        )
        if self.characters:
            vectorizer.set_params(analyzer="char_wb", ngram_range=(3, 5))
        else:
            vectorizer.set_params(token_pattern=WORD_PATTERN, ngram_range=(1, 3))
        # An invalid parameter is a ValueError too, and must not be caught below.
        vectorizer._validate_params()
        try:
            return vectorizer.fit(strings)
        except ValueError:  # No n-gram occurs in `min_rows` rows.
            return None


class GapEmbedder(Embedder):
    """Embed text as its activations of topics of character n-grams, with skrub's `GapEncoder`.

    Args:
        n_components: The number of topics for each column, limited to the column's number of distinct strings.
        random_state: The seed of the topic model.

    Examples:
        >>> GapEmbedder(n_components=2).fit_transform(["dry red", "sweet red", "dry white"]).shape
        (3, 2)
    """

    def __init__(self, n_components: int = 30, random_state: Any = 0) -> None:
        self.n_components = n_components
        self.random_state = random_state

    def validate_model(self) -> None:
        """Raise an `InputError` if skrub is not installed."""
        require_extra("skrub", "the gap embedder")

    def _fit_column(self, strings: list[str]) -> Any:
        from skrub import GapEncoder

        distinct_count = len({text.lower() for text in strings if len(text) > 1})
        if distinct_count < 2:
            return None
        encoder = GapEncoder(n_components=min(self.n_components, distinct_count), random_state=self.random_state)
        return encoder.fit(pd.Series(strings, name="text"))

    def _embed_strings(self, model: Any, strings: list[str]) -> np.ndarray:
        return model.transform(pd.Series(strings, name="text")).to_numpy(np.float32)


def _validate_text_table(table: Any) -> pd.DataFrame:
    if isinstance(table, str):
        raise InputError("X is a single string; pass a list or a table of strings")
    frame = pd.DataFrame(table.to_pandas() if hasattr(table, "to_pandas") else table)
    if frame.empty:
        raise InputError(f"the table is empty: it has {len(frame)} rows and {frame.shape[1]} columns")
    return frame
