"""The models that the text benchmark evaluates, behind one interface."""

import re
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, r2_score

from tabjepa.errors import InputError
from tabjepa.evaluation.models import load_model
from tabjepa.evaluation.scoring_settings import IMPORT_PATHS_PATTERN, SKLEARN_BASELINES
from tabjepa.model.checkpoint_config import read_checkpoint_config
from tabjepa.textbench.autogluon_process import predict_with_autogluon, resolve_interpreter
from tabjepa.textbench.datasets import FoldSplit, TrainTestPair

XGBOOST_IMPORT_PATHS = "xgboost:XGBClassifier,xgboost:XGBRegressor"
SCORING_PROTOCOL: Final = "fair"
# For each task, a function that creates an unfitted estimator.
EstimatorFactories = Mapping[str, Callable[[], Any]]


@dataclass(frozen=True)
class TextModel:
    """A model that is fitted anew on each fold.

    Attributes:
        fit_predict: Maps the task, the training features, the training target and the test features to predictions.
        accepts_raw_text: Whether the features can be a DataFrame with text columns.
        version: Identifies pretrained weights. Empty if there are none.
        accepts_text_columns: Whether `fit_predict` has the keyword parameter `text_columns`.
    """

    fit_predict: Callable[..., np.ndarray]
    accepts_raw_text: bool = False
    version: str = ""
    accepts_text_columns: bool = False

    def compute_score(self, split: FoldSplit, features: TrainTestPair) -> float:
        """Fit on the training rows of `split`, and return the accuracy or R² on its test rows."""
        task = split.table.task
        targets = split.targets
        options = {"text_columns": split.table.text_columns} if self.accepts_text_columns else {}
        with warnings.catch_warnings(action="ignore"):
            if task == "regression":
                predictions = self.fit_predict(task, features.train, targets.train, features.test, **options)
                return float(r2_score(targets.test, predictions))
            # A rare class can be absent from the training rows, and XGBoost requires consecutive class ids.
            classes, class_ids = np.unique(targets.train, return_inverse=True)
            predicted_ids = self.fit_predict(task, features.train, class_ids, features.test, **options)
            return float(accuracy_score(targets.test, classes[predicted_ids]))


def open_text_model(name: str, autogluon_python: str | None = None) -> TextModel:
    """Open a model by name.

    Args:
        name: "autogluon", "xgboost", a scikit-learn baseline, `module:Estimator` import paths, or a checkpoint.
        autogluon_python: The interpreter that runs the model "autogluon".

    Raises:
        InputError: If the model cannot be found.
    """
    if name == "autogluon":
        return TextModel(partial(predict_with_autogluon, resolve_interpreter(autogluon_python)), accepts_raw_text=True)
    if name == "xgboost":
        return TextModel(partial(_predict_with_estimator, _load_factories(XGBOOST_IMPORT_PATHS)))
    if name in SKLEARN_BASELINES:
        return TextModel(partial(_predict_with_estimator, _load_factories(name)))
    if re.fullmatch(IMPORT_PATHS_PATTERN, name):
        return TextModel(partial(_predict_with_imported_estimator, name, _load_factories(name)), accepts_raw_text=True)
    return TextModel(
        partial(_predict_with_checkpoint, name),
        accepts_raw_text=True,
        version=read_checkpoint_config(name).weights_sha256,
        accepts_text_columns=True,
    )


def _load_factories(name: str, impute: bool = True) -> EstimatorFactories:
    return load_model(name, SCORING_PROTOCOL, impute=impute).estimator_factories


def _predict_with_estimator(
    factories: EstimatorFactories, task: str, train: Any, target: np.ndarray, test: Any
) -> np.ndarray:
    if task not in factories:
        raise InputError(f"the model does not support {task}")
    estimator = factories[task]()
    return estimator.fit(train, target).predict(test)


def _predict_with_imported_estimator(
    import_paths: str, factories: EstimatorFactories, task: str, train: Any, target: np.ndarray, test: Any
) -> np.ndarray:
    if isinstance(train, pd.DataFrame):  # The imputer in front of the estimator cannot handle text.
        factories = _load_factories(import_paths, impute=False)
    return _predict_with_estimator(factories, task, train, target, test)


def _predict_with_checkpoint(
    address: str, task: str, train: Any, target: np.ndarray, test: Any, text_columns: list[Hashable]
) -> np.ndarray:
    from tabjepa.estimators.base import PARAMETER_LIMITS
    from tabjepa.estimators.classification import TabJEPAClassifier
    from tabjepa.estimators.regression import TabJEPARegressor

    estimator_class = TabJEPAClassifier if task == "classification" else TabJEPARegressor
    if isinstance(train, pd.DataFrame):
        estimator = estimator_class(address, text_columns=text_columns)
    else:
        # The features are already reduced to the benchmark's budget, so the estimator should use all of them.
        estimator = estimator_class(address, max_features=min(train.shape[1], PARAMETER_LIMITS["max_features"]))
    return estimator.fit(train, target).predict(test)
