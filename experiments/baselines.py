"""LightGBM and xRFM with default settings and categorical features. They need `pip install lightgbm xrfm pytabkit`."""

from typing import Any

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder


def make_lightgbm(task: str) -> Pipeline:
    """Return a single-threaded LightGBM pipeline for `task`."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    estimator_class = LGBMRegressor if task == "regression" else LGBMClassifier
    return _make_encoding_pipeline("passthrough", estimator_class(n_jobs=1, verbose=-1, random_state=0))


def make_xrfm(task: str) -> Pipeline:
    """Return a single-threaded xRFM pipeline for `task`."""
    from pytabkit import XRFM_D_Classifier, XRFM_D_Regressor

    options = {"device": "cpu", "n_threads": 1, "random_state": 0}
    if task == "regression":
        estimator = XRFM_D_Regressor(**options)
    else:
        # Its early stopping would otherwise use accuracy, which is not the metric that it is scored on.
        estimator = XRFM_D_Classifier(val_metric_name="logloss", **options)
    return _make_encoding_pipeline(SimpleImputer(keep_empty_features=True), estimator)


def _make_encoding_pipeline(numeric_transformer: Any, estimator: Any) -> Pipeline:
    """Return a pipeline that passes `estimator` a frame whose non-numeric columns have the dtype `category`."""
    categorical_transformer = make_pipeline(
        OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-1),
        FunctionTransformer(_convert_codes_to_categories),
    )
    column_transformer = make_column_transformer(
        (numeric_transformer, make_column_selector(dtype_include="number")),
        (categorical_transformer, make_column_selector(dtype_exclude="number")),
    )
    column_transformer.set_output(transform="pandas")
    return make_pipeline(FunctionTransformer(_rename_columns_by_index), column_transformer, estimator)


def _convert_codes_to_categories(codes: pd.DataFrame) -> pd.DataFrame:
    return (codes + 1).astype(int).astype("category")


def _rename_columns_by_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace the column names, since LightGBM rejects some characters in them."""
    return frame.set_axis([f"x{index}" for index in range(frame.shape[1])], axis="columns")
