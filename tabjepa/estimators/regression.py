"""A checkpoint as a scikit-learn regressor."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from tabjepa.errors import InputError
from tabjepa.estimators.supervised import SupervisedEstimator
from tabjepa.tables.io.summary_rows import is_total
from tabjepa.tables.parsing.cells import emit_reading_warning
from tabjepa.tables.validation import validate_regression_target, validate_sample_weight, validate_table


class TabJEPARegressor(RegressorMixin, SupervisedEstimator):
    """Predicts a number's mean and quantiles from a table with columns of any types.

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

    Attributes:
        column_types_: How each column was read: "number", "time", "date", "category", "text" or "empty".
        text_columns_: The columns of free text.
        text_embedder_: The embedder that was used, or None.
        text_reducer_: The name of the reducer that was used, or None.
        text_trials_: The text options that were compared, best first.
        n_features_in_: The number of columns in `fit`.
        feature_names_in_: Their names, if all are strings.

    Examples:
        >>> model = TabJEPARegressor().fit([[x] for x in range(40)], [3 * x for x in range(40)])
        >>> model.predict([[20.33]]).round()
        array([61.])
        >>> model.predict_interval([[20.33]], coverage=0.8).shape
        (1, 2)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Encode the training rows as the network's context.

        Args:
            X: A pandas or polars table, an array, a sparse matrix or a list of rows [rows, columns].
            y: The target values [rows]. A row whose target is the total of all others is left out, with a warning.
            sample_weight: The non-negative weight of each row [rows]. A row of weight 0 is left out.

        Raises:
            InputError: If the data or a parameter is invalid, or the checkpoint cannot be loaded.
        """
        frame = validate_table(X)
        target = validate_regression_target(y, len(frame))
        weights = validate_sample_weight(sample_weight, len(frame))
        largest_row = np.abs(target).argmax()
        if is_total(target[largest_row], np.delete(target, largest_row)):
            emit_reading_warning(
                f"row {largest_row + 1} is left out, since its target, {target[largest_row]:g}, "
                "is the total of the others"
            )
            weights[largest_row] = 0
        self._fit_table(frame, target, weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's predicted mean [rows]."""
        frame = self._validate_query_table(X)
        means = self._map_features(frame, self.ensemble_.predict)
        rows, targets, confidence = self._find_duplicates(frame)
        means[rows] = targets + (1 - confidence) * (means[rows] - targets)
        return means

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9)) -> np.ndarray:
        """Return each row's quantiles [rows, quantiles].

        The first call calibrates the intervals' widths on held-out training rows, which takes up to five more fits.

        Args:
            X: The rows to predict.
            quantiles: The levels, each strictly between 0 and 1.
        """
        levels = np.atleast_1d(np.asarray(quantiles, dtype=np.float64))
        if levels.ndim != 1 or not ((levels > 0) & (levels < 1)).all():
            raise InputError(f"quantiles should be a list of numbers between 0 and 1, not {quantiles!r}")
        frame = self._validate_query_table(X)
        values = self._map_features(frame, lambda features: self.ensemble_.predict_quantiles(features, levels))
        # A duplicate's target takes the central `confidence` of the probability. The quantiles in either tail stay the
        # model's, but on their side of that target.
        rows, targets, confidence = self._find_duplicates(frame)
        lower_bounds = np.where(levels < (1 - confidence) / 2, -np.inf, targets[:, None])
        upper_bounds = np.where(levels > (1 + confidence) / 2, np.inf, targets[:, None])
        values[rows] = values[rows].clip(lower_bounds, upper_bounds)
        return values

    def predict_interval(self, X: Any, coverage: float = 0.8) -> np.ndarray:
        """Return the bounds [rows, 2] of the central interval that should contain the target with this probability."""
        if not 0 < coverage < 1:
            raise InputError(f"coverage should be between 0 and 1, not {coverage!r}")
        return self.predict_quantiles(X, [(1 - coverage) / 2, (1 + coverage) / 2])
