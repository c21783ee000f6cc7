"""Reducers, which map an embedder's many dense or sparse features to at most `n_features`."""

import numbers
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.feature_selection import r_regression
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from tabjepa.errors import InputError

MAX_OUTCOME_COUNT = 16
# With task="auto", a numeric target with more distinct values than this is a regression.
MAX_AUTO_CLASS_COUNT = 20

LASSO_MAX_HALVINGS = 6
LASSO_MIN_INITIAL_PENALTY = 1e-12
SHAP_BOOSTER_PARAMETERS = {"max_depth": 4, "eta": 0.2, "max_bin": 32, "colsample_bytree": 0.3}
SHAP_BOOSTING_ROUNDS = 50
SHAP_SAMPLE_ROWS = 256
SHAP_CHUNK_ROWS = 32
# Relative to the variance of the first component.
PCA_MIN_RELATIVE_VARIANCE = 1e-9
RIDGE_FOLD_COUNT = 5
# Relative to the total variance of the features.
RIDGE_RELATIVE_PENALTIES = (0.25, 1.0, 4.0)


def encode_outcomes(target: np.ndarray, is_classification: bool, max_outcome_count: int) -> np.ndarray:
    """Encode a target as bounded regression outcomes, with shape [rows, outcomes].

    A regression target gives one outcome, its percentile rank. A classification target gives an indicator for each of
    its `max_outcome_count` most frequent classes, or a single indicator if it is binary.
    """
    if not is_classification:
        return pd.Series(target).rank(pct=True).to_numpy()[:, None]
    class_ids, _ = pd.factorize(target, sort=target.dtype != object)
    class_sizes = np.bincount(class_ids)
    outcome_count = min(max_outcome_count, 1 if len(class_sizes) <= 2 else len(class_sizes))
    largest_classes = np.argsort(-class_sizes, kind="stable")[:outcome_count]
    return (class_ids[:, None] == largest_classes).astype(np.float64)


def to_dense(features: Any) -> np.ndarray:
    """Convert a sparse matrix or an array-like to an array."""
    return features.toarray() if sparse.issparse(features) else np.asarray(features)


class Reducer(TransformerMixin, BaseEstimator):
    """A transformer to at most `n_features` features. If no feature is informative, it outputs one column of zeros.

    A subclass either selects features by implementing `_compute_importances`, or projects them by overriding
    `_fit_features` and `_reduce_features`.

    Attributes:
        columns_: The indices of the input features that are used.
    """

    columns_: np.ndarray

    def __init__(self, n_features: int = 300, task: str = "auto", random_state: int = 0) -> None:
        self.n_features = n_features
        self.task = task
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        """Declare support for sparse input, and that a target is required."""
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the reduction.

        Args:
            X: An array or a sparse matrix of shape [rows, features].
            y: The target, with shape [rows]. Only `PCAReducer` accepts None.
        """
        if not isinstance(self.n_features, numbers.Integral) or self.n_features < 1:
            raise InputError(f"n_features must be a positive integer, not {self.n_features!r}")
        if self.task not in ("auto", "classification", "regression"):
            raise InputError(f"task must be 'auto', 'classification' or 'regression', not {self.task!r}")
        if y is None:
            features = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
            target = np.zeros(features.shape[0])
        else:
            features, target = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)

        feature_ranges = to_dense(features.max(axis=0) - features.min(axis=0)).ravel()
        self.columns_ = np.flatnonzero(feature_ranges > 0)
        if len(self.columns_):
            # Convergence warnings do not matter: an approximate solution ranks features as well as an exact one.
            with warnings.catch_warnings(action="ignore"):
                outcomes = encode_outcomes(target, self._is_classification(target), MAX_OUTCOME_COUNT)
                self._fit_features(features[:, self.columns_], outcomes)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Reduce an array or a sparse matrix [rows, features] to an array with at most `n_features` columns."""
        check_is_fitted(self)
        features = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        if not len(self.columns_):
            return np.zeros((features.shape[0], 1))
        return self._reduce_features(features[:, self.columns_])

    def _is_classification(self, target: np.ndarray) -> bool:
        if self.task != "auto":
            return self.task == "classification"
        return target.dtype.kind not in "iuf" or len(np.unique(target)) <= MAX_AUTO_CLASS_COUNT

    def _fit_features(self, features: Any, outcomes: np.ndarray) -> None:
        """Fit to the non-constant features, by narrowing `columns_` to the most important ones."""
        importances = self._compute_importances(features, outcomes)
        top_indices = np.argsort(-importances, kind="stable")[: self.n_features]
        is_informative = importances[top_indices] > 0
        selected_indices = top_indices[is_informative]
        self.columns_ = self.columns_[selected_indices]

    def _compute_importances(self, features: Any, outcomes: np.ndarray) -> np.ndarray:
        """Return a nonnegative importance for each feature, which is 0 if the feature is uninformative."""
        raise NotImplementedError

    def _reduce_features(self, features: Any) -> np.ndarray:
        """Compute the output from the input features in `columns_`."""
        return to_dense(features)


class TTestReducer(Reducer):
    """Select the features with the largest t statistic, of a class against the rest or of a slope on the target.

    Args:
        n_features: The maximum number of features to select.
        task: "classification", "regression" or "auto", which is a regression for numbers with over 20 distinct values.
        random_state: Unused, because the selection is deterministic.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> TTestReducer(n_features=2).fit_transform(*load_wine(return_X_y=True)).shape
        (178, 2)
    """

    def _compute_importances(self, features: Any, outcomes: np.ndarray) -> np.ndarray:
        # |t| increases with the absolute correlation, which stays finite if a feature separates the classes exactly.
        correlations = np.abs([r_regression(features, outcome) for outcome in outcomes.T])
        return np.nan_to_num(correlations, posinf=0).max(axis=0)


class LassoReducer(Reducer):
    """Select the features with the largest Lasso coefficients, halving the penalty until enough are nonzero.

    Args:
        n_features: The maximum number of features to select.
        task: "classification", "regression" or "auto", which is a regression for numbers with over 20 distinct values.
        random_state: Unused, because the selection is deterministic.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> LassoReducer(n_features=2).fit_transform(*load_wine(return_X_y=True)).shape
        (178, 2)
    """

    def _compute_importances(self, features: Any, outcomes: np.ndarray) -> np.ndarray:
        features = StandardScaler(with_mean=not sparse.issparse(features)).fit_transform(features)
        centered_outcomes = outcomes - outcomes.mean(axis=0)
        # The smallest penalty at which all coefficients are zero.
        max_penalty = np.abs(features.T @ centered_outcomes).max() / len(outcomes)
        penalty = max(max_penalty, LASSO_MIN_INITIAL_PENALTY)
        lasso = Lasso(warm_start=True, tol=1e-2, max_iter=200)
        for _ in range(LASSO_MAX_HALVINGS):
            penalty /= 2
            lasso.set_params(alpha=penalty).fit(features, outcomes)
            coefficients = np.atleast_2d(lasso.coef_)
            importances = np.abs(coefficients).sum(axis=0)
            if np.count_nonzero(importances) >= self.n_features:
                break
        return importances


class ShapReducer(Reducer):
    """Select the features with the largest mean absolute SHAP value in a small XGBoost model.

    Args:
        n_features: The maximum number of features to select.
        task: "classification", "regression" or "auto", which is a regression for numbers with over 20 distinct values.
        random_state: The seed of the model, and of the sample of rows that is explained.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> ShapReducer(n_features=2).fit_transform(*load_wine(return_X_y=True)).shape
        (178, 2)
    """

    def _compute_importances(self, features: Any, outcomes: np.ndarray) -> np.ndarray:
        import xgboost

        parameters = {**SHAP_BOOSTER_PARAMETERS, "seed": self.random_state}
        booster = xgboost.train(parameters, xgboost.DMatrix(features, outcomes), SHAP_BOOSTING_ROUNDS)
        sample_rows = np.random.default_rng(self.random_state).permutation(len(outcomes))[:SHAP_SAMPLE_ROWS]
        # The last contribution is the bias term.
        contribution_count = features.shape[1] + 1
        totals = np.zeros(contribution_count, np.float32)
        for start in range(0, len(sample_rows), SHAP_CHUNK_ROWS):
            chunk = features[sample_rows[start : start + SHAP_CHUNK_ROWS]]
            contributions = booster.predict(xgboost.DMatrix(chunk), pred_contribs=True)
            totals += np.abs(contributions.reshape(-1, contribution_count)).sum(axis=0)
        return totals[:-1]


class PCAReducer(Reducer):
    """Project the features onto their leading principal components, ignoring the target.

    Args:
        n_features: The maximum number of components.
        task: Has no effect on the components.
        random_state: The seed of the solver.

    Attributes:
        pca_: The fitted `sklearn.decomposition.PCA`.
        kept_: A mask of the components that are output.

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> PCAReducer(n_features=2).fit_transform(*load_wine(return_X_y=True)).shape
        (178, 2)
    """

    def __sklearn_tags__(self) -> Tags:
        """Declare that the target is optional."""
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags

    def _fit_features(self, features: Any, outcomes: np.ndarray) -> None:
        component_count = min(self.n_features, *features.shape)
        if component_count == min(features.shape):  # The sparse solver cannot compute all components.
            features = to_dense(features)
        self.pca_ = PCA(component_count, random_state=self.random_state).fit(features)
        # After standardization, a component of rounding errors would look like any other.
        variances = self.pca_.explained_variance_
        self.kept_ = variances >= PCA_MIN_RELATIVE_VARIANCE * variances[0]

    def _reduce_features(self, features: Any) -> np.ndarray:
        return self.pca_.transform(features)[:, self.kept_]


class RidgeReducer(Reducer):
    """Reduce the features to a ridge regression's estimate of the target's rank, or of each class indicator.

    `fit_transform` returns out-of-fold estimates, so that no row's own target leaks into its features.

    Args:
        n_features: The maximum number of classes to estimate.
        task: "classification", "regression" or "auto", which is a regression for numbers with over 20 distinct values.
        random_state: The seed of the assignment of rows to folds.

    Attributes:
        ridge_: The `sklearn.linear_model.Ridge` fitted on all rows, with the penalty that cross-validation chose.
        held_out_: The out-of-fold estimates of the training rows, with shape [rows, outcomes].

    Examples:
        >>> from sklearn.datasets import load_wine
        >>> RidgeReducer(n_features=2).fit_transform(*load_wine(return_X_y=True)).shape
        (178, 2)
    """

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit to `X` and `y`, and return the out-of-fold estimates of their rows."""
        self.fit(X, y)
        return self.held_out_ if len(self.columns_) else self.transform(X)

    def _fit_features(self, features: Any, outcomes: np.ndarray) -> None:
        outcomes = outcomes[:, : self.n_features]
        fold_ids = np.random.default_rng(self.random_state).permutation(len(outcomes)) % RIDGE_FOLD_COUNT
        total_variance = StandardScaler(with_mean=False).fit(features).var_.sum()
        penalties = [relative_penalty * total_variance for relative_penalty in RIDGE_RELATIVE_PENALTIES]
        candidates = [_predict_out_of_fold(features, outcomes, penalty, fold_ids) for penalty in penalties]
        squared_errors = [np.square(estimates - outcomes).sum() for estimates in candidates]
        best_index = int(np.argmin(squared_errors))
        self.held_out_ = candidates[best_index]
        self.ridge_ = _fit_ridge(features, outcomes, penalties[best_index])

    def _reduce_features(self, features: Any) -> np.ndarray:
        return _predict_outcomes(self.ridge_, features)


def _predict_out_of_fold(features: Any, outcomes: np.ndarray, penalty: float, fold_ids: np.ndarray) -> np.ndarray:
    estimates = np.zeros_like(outcomes)
    for train_rows, test_rows in PredefinedSplit(fold_ids).split():
        ridge = _fit_ridge(features[train_rows], outcomes[train_rows], penalty)
        estimates[test_rows] = _predict_outcomes(ridge, features[test_rows])
    return estimates


def _fit_ridge(features: Any, outcomes: np.ndarray, penalty: float) -> Ridge:
    # The outcomes are centered, because the mean of the training folds would leak the mean of the held-out fold.
    return Ridge(penalty, tol=1e-3).fit(features, outcomes - outcomes.mean(axis=0))


def _predict_outcomes(ridge: Ridge, features: Any) -> np.ndarray:
    return ridge.predict(features).reshape(features.shape[0], -1)
