"""The built-in baselines, and the cache of their scores.

Each `make_*` function has the interface of a custom baseline: it returns an unfitted scikit-learn estimator for `task`,
and passes the baseline's `args` on to it.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
import sklearn
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import tabjepa
from tabjepa.errors import InputError
from tabjepa.extras import require_extra
from tabjepa.storage import get_user_cache_directory
from tabjepa.tables.ordinal import encode_column


def make_linear(task: str, protocol: str, **args: Any) -> Pipeline:
    """Return logistic or ridge regression with mean imputation. The paper's protocols do not standardize features."""
    if task == "classification":
        defaults = {"max_iter": 2000 if protocol == "replica" else 1000}
        estimator = LogisticRegression(**(defaults | args))
    else:
        estimator = Ridge(**args)
    return add_mean_imputer(estimator, standardize=protocol in ("fair", "tabarena"))


def make_histgb(task: str, protocol: str, **args: Any) -> BaseEstimator:
    """Return scikit-learn's histogram gradient boosting."""
    # By default it stops early on large datasets, using a stratified split that fails on a class with one row. Only
    # the protocol of the paper's authors keeps that default.
    defaults = {"random_state": 0, "early_stopping": "auto" if protocol == "replica" else False}
    estimator_class = HistGradientBoostingClassifier if task == "classification" else HistGradientBoostingRegressor
    return estimator_class(**(defaults | args))


def make_catboost(task: str, protocol: str, **args: Any) -> BaseEstimator:
    """Return CatBoost with its default hyperparameters."""
    require_extra("catboost", "the baseline catboost", "catboost")
    estimator_class = _CatBoostClassifier if task == "classification" else _CatBoostRegressor
    return estimator_class(args)


def add_mean_imputer(estimator: Any, standardize: bool = False) -> Pipeline:
    """Return a pipeline that imputes missing values, optionally standardizes the features, and ends in `estimator`."""
    steps = [SimpleImputer(keep_empty_features=True)]
    if standardize:
        steps.append(StandardScaler())
    return make_pipeline(*steps, estimator)


class _CatBoostEstimator(BaseEstimator):
    """A wrapper that tells CatBoost which columns of a data frame are categorical."""

    def __init__(self, args: dict[str, Any]) -> None:
        self.args = args

    def fit(self, features: Any, target: np.ndarray) -> Self:
        import catboost

        model_class = catboost.CatBoostClassifier if is_classifier(self) else catboost.CatBoostRegressor
        defaults = {"verbose": False, "allow_writing_files": False}
        frame = _to_catboost_frame(features)
        categorical_columns = list(frame.select_dtypes(object))
        self.model_ = model_class(**(defaults | self.args)).fit(frame, target, cat_features=categorical_columns)
        return self

    def predict(self, features: Any) -> np.ndarray:
        return self.model_.predict(_to_catboost_frame(features)).ravel()


class _CatBoostClassifier(ClassifierMixin, _CatBoostEstimator):
    def predict_proba(self, features: Any) -> np.ndarray:
        return self.model_.predict_proba(_to_catboost_frame(features))


class _CatBoostRegressor(RegressorMixin, _CatBoostEstimator):
    pass


def _to_catboost_frame(features: Any) -> pd.DataFrame:
    columns = [_to_catboost_column(column) for _, column in pd.DataFrame(features).items()]
    return pd.concat(columns, axis=1, ignore_index=True)


def _to_catboost_column(column: pd.Series) -> pd.Series:
    """Convert numbers, dates and durations to floats, and anything else to strings without missing values."""
    if pd.api.types.is_datetime64_any_dtype(column):
        return (column - pd.Timestamp(0, tz=column.dt.tz)).dt.total_seconds()
    if pd.api.types.is_numeric_dtype(column) or column.dtype.kind == "m":
        return pd.Series(encode_column(column), column.index)
    return column.astype("string").fillna("").astype(object)


def load_or_compute_metrics(
    key: object, arrays: tuple[np.ndarray, ...], compute_metrics: Callable[[], dict[str, float]]
) -> dict[str, float]:
    """Return a baseline's metrics from the user's cache, or compute and store them. An unusable cache is ignored.

    Args:
        key: A JSON value that identifies the baseline and the protocol.
        arrays: The dataset. Its content and the versions of tabjepa and scikit-learn complete the cache key.
        compute_metrics: Called on a cache miss.

    """
    shapes = [array.shape for array in arrays]
    digest = hashlib.sha256(json.dumps([key, shapes, tabjepa.__version__, sklearn.__version__]).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    cache_file = get_user_cache_directory() / "baselines" / f"{digest.hexdigest()}.json"
    with contextlib.suppress(OSError, InputError):
        return cache_file.read_json()
    metrics = compute_metrics()
    with contextlib.suppress(OSError):
        cache_file.write_json(metrics, durable=False)
    return metrics
