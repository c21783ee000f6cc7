"""A checkpoint as a scikit-learn classifier."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import compute_class_weight

from tabjepa.errors import InputError
from tabjepa.estimators.base import CheckpointAddress
from tabjepa.estimators.supervised import SupervisedEstimator
from tabjepa.tables.validation import encode_labels, validate_sample_weight, validate_table


class TabJEPAClassifier(ClassifierMixin, SupervisedEstimator):
    """Predicts labels of any type from a table with columns of any types.

    `fit` changes no weight of the network. It keeps the rows, which the network reads as context when it predicts.

    Args:
        checkpoint: A checkpoint directory, an `s3://` or `hf://` address, an MLflow URI, or the name of a shipped
            checkpoint. None is the newest shipped one.
        n_estimators: The number of views of the table to average, up to 64, or "auto". Each view has its own order of
            columns and classes, and in a long table its own tree to select contexts. "auto" uses 2 for a long table.
        max_rows: The maximum number of rows in one view, up to 8,192. None is the most that the checkpoint was
            pretrained on.
        max_features: The maximum number of features in one view, up to 512. None is the most that the checkpoint was
            pretrained on.
        categorical: The names, positions or boolean mask of the columns that hold categories, even if they look like
            numbers.
        text: The embedder of free text: "ngram", "chars", "gap", "fasttext", "bert", "fasttext:MODEL", "bert:MODEL" or
            a scikit-learn transformer. None embeds nothing. "auto" quickly selects "ngram", "chars" or None, and a
            list is cross-validated.
        text_reducer: "ridge", "shap", "pca", "lasso" or "ttest". None is "ridge", or the best of them if `text` is a
            list.
        text_columns: The names or positions of the columns of free text. None detects them by their words.
        device: "cpu", "cuda", or "auto" for a usable GPU if there is one. It is resolved in `fit`, and again on
            unpickling. A pickle holds CPU tensors, so it loads without a GPU.
        random_state: Seeds each view's rows, columns and order of classes.
        trust_code: Whether a checkpoint with a custom network or block may run the Python files that it holds.
        overview: Whether to blend in one kernel regression over all rows. "auto" does for networks with kernel layers.
        class_weight: A weight for each label, or "balanced" to give all classes the same total weight.

    Attributes:
        classes_: The labels, as they were given.
        column_types_: How each column was read: "number", "time", "date", "category", "text" or "empty".
        text_columns_: The columns of free text.
        text_embedder_: The embedder that was used, or None.
        text_reducer_: The name of the reducer that was used, or None.
        text_trials_: The text options that were compared, best first.
        n_features_in_: The number of columns in `fit`.
        feature_names_in_: Their names, if all are strings.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> TabJEPAClassifier().fit(X[1::2], y[1::2]).predict(X[[0, 50, 100]])
        array([0, 1, 2])
    """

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
        class_weight: Literal["balanced"] | Mapping[Any, float] | None = None,
    ) -> None:
        super().__init__(
            checkpoint,
            n_estimators=n_estimators,
            max_rows=max_rows,
            max_features=max_features,
            categorical=categorical,
            text=text,
            text_reducer=text_reducer,
            text_columns=text_columns,
            device=device,
            random_state=random_state,
            trust_code=trust_code,
            overview=overview,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Encode the training rows as the network's context.

        Args:
            X: A pandas or polars table, an array, a sparse matrix or a list of rows [rows, columns].
            y: The labels [rows].
            sample_weight: The non-negative weight of each row [rows]. A row of weight 0 is left out.

        Raises:
            InputError: If the data or a parameter is invalid, or the checkpoint cannot be loaded.
        """
        frame = validate_table(X)
        classes, class_ids = encode_labels(y, len(frame))
        weights = validate_sample_weight(sample_weight, len(frame))
        class_weights = self._compute_class_weights(classes, class_ids, weights)
        weights = validate_sample_weight(weights * (class_weights[class_ids] > 0), len(frame))
        self._fit_table(frame, class_ids, weights, class_weights)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the class probabilities [rows, classes], in the order of `classes_`."""
        frame = self._validate_query_table(X)
        probabilities = np.zeros((len(frame), len(self.classes_)))
        # The ensemble lacks any class of weight 0.
        probabilities[:, self.ensemble_.classes_] = self._map_features(frame, self.ensemble_.predict_proba)
        duplicates = self._find_duplicates(frame)
        probabilities[duplicates.rows] *= 1 - duplicates.confidence
        probabilities[duplicates.rows, duplicates.targets] += duplicates.confidence
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most probable label [rows]."""
        class_ids = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_ids]

    def _compute_class_weights(self, classes: np.ndarray, class_ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.class_weight is None:
            return np.ones(len(classes))
        if isinstance(self.class_weight, Mapping):
            return _look_up_class_weights(self.class_weight, classes)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            return _compute_balanced_class_weights(class_ids, weights, len(classes))
        raise InputError(
            f"class_weight should be None, 'balanced' or a weight for each label, not {self.class_weight!r}"
        )


def _compute_balanced_class_weights(class_ids: np.ndarray, weights: np.ndarray, class_count: int) -> np.ndarray:
    """Return the weights [classes] that equalize the classes' totals, with 0 for a class whose rows all weigh 0."""
    is_weighted = weights > 0
    weighted_classes = np.unique(class_ids[is_weighted])
    class_weights = np.zeros(class_count)
    class_weights[weighted_classes] = compute_class_weight(
        "balanced", classes=weighted_classes, y=class_ids[is_weighted], sample_weight=weights[is_weighted]
    )
    return class_weights


def _look_up_class_weights(weight_by_label: Mapping[Any, float], classes: np.ndarray) -> np.ndarray:
    """Return each class's weight, or 1. Unlike `compute_class_weight`, accept labels that cannot be sorted."""
    unknown_labels = [label for label in weight_by_label if label not in list(classes)]
    # A fold of a cross-validation may lack a class, so an unknown label is an error only if a class has no weight.
    if unknown_labels and any(label not in weight_by_label for label in classes):
        raise InputError(f"class_weight names {unknown_labels[0]!r}, which is not among the labels")
    class_weights = np.array([weight_by_label.get(label, 1) for label in classes], dtype=float)
    if not (np.isfinite(class_weights) & (class_weights >= 0)).all():
        raise InputError(f"class_weight should hold finite, non-negative numbers, not {weight_by_label!r}")
    return class_weights
