"""The `replica` protocol: the encoding and the splits of the code that the paper's authors published.

It selects the same rows as that code, so its scores are comparable with the published ones dataset by dataset.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split

from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tabjepa.tables.ordinal import encode_column

# A numeric target with at most this many distinct values is scored as a classification.
MAX_NUMERIC_CLASS_COUNT = 10


def encode_dataset(dataset: Dataset) -> tuple[np.ndarray, np.ndarray, str]:
    """Encode a dataset as the authors do.

    Categories and classes are numbered in order of appearance. A missing category is -1, and any other missing value
    is the column's median.

    Returns:
        The features [rows, features], the target [rows], and the task, which can differ from `dataset.task`.

    """
    frame, target = dataset.load_labeled_frame()
    features = np.column_stack([_encode_feature(column) for _, column in frame.items()])
    features = SimpleImputer(strategy="median", keep_empty_features=True).fit_transform(features)
    if dataset.task == "regression" and len(np.unique(target)) > MAX_NUMERIC_CLASS_COUNT:
        return features, target, "regression"
    class_ids, _ = pd.factorize(target)
    return features, class_ids, "classification"


def _encode_feature(column: pd.Series) -> np.ndarray:
    is_date_or_duration = column.dtype.kind in "mM"
    if pd.api.types.is_numeric_dtype(column) or is_date_or_duration:
        return encode_column(column)
    codes, _ = pd.factorize(column)
    return codes.astype(float)


def iterate_halves(
    target: np.ndarray, task: str, protocol: ProtocolSettings, is_in_context: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the train and test row indices of each split. Only an in-context model's train rows are subsampled."""
    can_stratify = task == "classification" and np.bincount(target).min() > 1
    for seed in range(protocol.splits):
        train_indices, test_indices = train_test_split(
            np.arange(len(target)), test_size=0.5, random_state=seed, stratify=target if can_stratify else None
        )
        if is_in_context:
            train_indices = _subsample_indices(train_indices, protocol.rows, seed=0)
        yield train_indices, _subsample_indices(test_indices, protocol.test_rows, seed)


def _subsample_indices(indices: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    if len(indices) <= max_count:
        return indices
    return np.random.default_rng(seed).choice(indices, max_count, replace=False)
