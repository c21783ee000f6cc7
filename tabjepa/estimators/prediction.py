"""A table of predictions from a labeled and an unlabeled table, for `tabjepa predict` and MLflow models."""

import logging
from collections.abc import Hashable
from typing import Any, NamedTuple

import pandas as pd

from tabjepa.errors import InputError
from tabjepa.tables.column_names import find_columns
from tabjepa.tables.target import infer_task, normalize_labels

TASKS = ("classification", "regression")

logger = logging.getLogger(__name__)


class LabeledTable(NamedTuple):
    """The rows of a table that have a target, and the task: "classification" or "regression"."""

    features: pd.DataFrame
    target: pd.Series
    task: str


def select_labeled_rows(table: pd.DataFrame, target: Hashable, task: str) -> LabeledTable:
    """Split the rows that have a value in the column `target` into features and target.

    Args:
        table: The training table.
        target: The name of the target column, in any letter case.
        task: "classification", "regression", or "auto" to infer it from the target.

    Raises:
        InputError: If the column does not exist, or cannot be the target of the task.
    """
    if task not in ("auto", *TASKS):
        raise InputError(f"the task should be auto, classification or regression, not {task!r}")
    (target,) = find_columns([target], list(table), "the training table")
    labeled_rows = table[table[target].notna()]
    features = labeled_rows.drop(columns=[target])
    column = labeled_rows[target]
    if features.empty:
        raise InputError(f"the training table needs rows with a value of {target!r}, and another column")
    if pd.api.types.is_datetime64_any_dtype(column) and task != "classification":
        raise InputError(
            f"the target {target!r} holds dates; predict a number of days, or set the task to classification"
        )
    if task == "auto":
        task = infer_task(column)
    unlabeled_count = len(table) - len(labeled_rows)
    if unlabeled_count and column.nunique() == 1:
        raise InputError(f"{target!r} is {column.iloc[0]!r} or missing; an empty cell, ?, NA or null is never a label")
    omission = f", leaving out {unlabeled_count} without a target" if unlabeled_count else ""
    logger.info("%s of %r from %d rows%s", task, target, len(labeled_rows), omission)
    return LabeledTable(features, normalize_labels(column) if task == "classification" else column, task)


def predict_table(
    train: pd.DataFrame, test: pd.DataFrame, target: Hashable, task: str = "auto", coverage: float = 0.8, **options: Any
) -> pd.DataFrame:
    """Fit an estimator on `train`, and predict `test`.

    Args:
        train: The training table. Rows without a target are left out.
        test: The rows to predict, with at least the feature columns of `train`.
        target: The name of the target column.
        task: "classification", "regression", or "auto" to infer it from the target.
        coverage: The probability of a regression's prediction interval.
        **options: The parameters of the estimator.

    Returns:
        A row for each row of `test`: `prediction`, then `p_LABEL` for each class, or `lower` and `upper`.
    """
    if not 0 < coverage < 1:
        raise InputError(f"coverage should be between 0 and 1, not {coverage!r}")
    labeled = select_labeled_rows(train, target, task)
    find_columns(list(labeled.features), list(test), "the test table")
    # These import torch, which is slow, so invalid input is rejected first.
    from tabjepa.estimators.classification import TabJEPAClassifier
    from tabjepa.estimators.regression import TabJEPARegressor

    if labeled.task == "classification":
        classifier = TabJEPAClassifier(**options).fit(labeled.features, labeled.target)
        _log_column_types(classifier)
        probabilities = classifier.predict_proba(test)
        columns = {"prediction": classifier.classes_[probabilities.argmax(axis=1)]}
        columns |= {f"p_{label}": column for label, column in zip(classifier.classes_, probabilities.T, strict=True)}
        return pd.DataFrame(columns, test.index)

    regressor = TabJEPARegressor(**options).fit(labeled.features, labeled.target)
    _log_column_types(regressor)
    lower, upper = regressor.predict_interval(test, coverage).T
    predictions = pd.DataFrame({"prediction": regressor.predict(test), "lower": lower, "upper": upper}, test.index)
    if labeled.target.dtype.kind == "m":
        return predictions.apply(lambda days: pd.to_timedelta(days, unit="D").dt.round("ms"))
    return predictions


def _log_column_types(estimator: Any) -> None:
    names_by_type: dict[str, list[str]] = {}
    for name, type_name in estimator.column_types_.items():
        names_by_type.setdefault(type_name, []).append(str(name))
    for type_name, names in names_by_type.items():
        logger.info("read as %s: %s", type_name, ", ".join(names))
    if estimator.text_columns_:
        encoding = "not embedded"
        if estimator.text_reducer_:
            encoding = f"{estimator.text_embedder_} and {estimator.text_reducer_}"
        logger.info("free text (%s): %s", encoding, ", ".join(map(str, estimator.text_columns_)))
