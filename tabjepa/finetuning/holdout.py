"""The rows that fine-tuning holds out, and the test on them of whether it has lowered the loss."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tabjepa.errors import InputError
from tabjepa.estimators.classification import TabJEPAClassifier
from tabjepa.estimators.prediction import select_labeled_rows
from tabjepa.estimators.regression import TabJEPARegressor
from tabjepa.storage import Location
from tabjepa.tables.validation import encode_labels, validate_regression_target

HELD_OUT_FRACTION = 0.25
MAX_HELD_OUT_ROWS = 4_096
MIN_DISTINCT_ROWS = 64
MIN_PROBABILITY = 1e-7
# A reduction of the loss is significant if it exceeds this many standard errors.
CRITICAL_Z_SCORE = 2


@dataclass(frozen=True)
class LossReduction:
    """The fraction by which the held-out log loss or squared error fell, averaged over the tables.

    Attributes:
        mean: The estimate. It is negative if the loss rose.
        standard_error: The standard error of the estimate.
    """

    mean: float
    standard_error: float

    @property
    def is_significant(self) -> bool:
        """Whether the loss fell by more than `CRITICAL_Z_SCORE` standard errors."""
        return self.mean > CRITICAL_Z_SCORE * self.standard_error


@dataclass(frozen=True)
class HoldoutSplit:
    """A table's labeled rows, divided into training rows and held-out rows.

    Attributes:
        features: The features of all the rows.
        target: The class ids or target values [rows].
        row_hashes: A hash of each row's features [rows].
        is_held_out: Whether each row is held out [rows].
        is_classification: Whether `target` holds class ids.
    """

    features: pd.DataFrame
    target: np.ndarray
    row_hashes: np.ndarray
    is_held_out: np.ndarray
    is_classification: bool

    def compute_held_out_losses(self, checkpoint: Location) -> np.ndarray:
        """Return each held-out row's log loss or squared error, with the training rows as the context."""
        training_data = (self.features[~self.is_held_out], self.target[~self.is_held_out])
        features = self.features[self.is_held_out]
        target = self.target[self.is_held_out]
        if not self.is_classification:
            regressor = TabJEPARegressor(str(checkpoint), text=None, trust_code=True).fit(*training_data)
            return np.square(regressor.predict(features) - target)
        classifier = TabJEPAClassifier(str(checkpoint), text=None, trust_code=True).fit(*training_data)
        is_true_class = classifier.classes_ == target[:, None]
        true_class_probabilities = (classifier.predict_proba(features) * is_true_class).sum(axis=1)
        return -np.log(true_class_probabilities.clip(min=MIN_PROBABILITY))


def split_tables(tables: Mapping[str, pd.DataFrame], target: Hashable, task: str, seed: int) -> list[HoldoutSplit]:
    """Hold out `HELD_OUT_FRACTION` of each table's distinct rows.

    All duplicates of a row, in any of the tables, are on the same side. Otherwise memorization would lower the loss.

    Args:
        tables: The tables, by the names that errors use for them.
        target: The name of the target column in every table.
        task: "classification", "regression", or "auto" to infer it for each table.
        seed: Seeds the selection of the held-out rows.

    Raises:
        InputError: If a table has too few distinct rows, or its target is constant.
    """
    rng = np.random.default_rng(seed)
    is_held_out_by_hash: dict[int, bool] = {}
    splits = []
    for name, table in tables.items():
        labeled = select_labeled_rows(table, target, task)
        is_classification = labeled.task == "classification"
        if is_classification:
            _, target_values = encode_labels(labeled.target, len(labeled.target))
        else:
            target_values = validate_regression_target(labeled.target, len(labeled.target))

        row_hashes = _hash_rows(labeled.features)
        distinct_hashes = pd.unique(row_hashes).tolist()
        held_out_count = min(MAX_HELD_OUT_ROWS, round(HELD_OUT_FRACTION * len(distinct_hashes)))
        for row_hash, rank in zip(distinct_hashes, rng.permutation(len(distinct_hashes)).tolist(), strict=True):
            is_held_out_by_hash.setdefault(row_hash, rank < held_out_count)
        is_held_out = np.array([is_held_out_by_hash[row_hash] for row_hash in row_hashes.tolist()])

        target_varies = len(np.unique(target_values[~is_held_out])) > 1
        if len(distinct_hashes) < MIN_DISTINCT_ROWS or not target_varies or not is_held_out.any():
            raise InputError(
                f"{name} needs {MIN_DISTINCT_ROWS} different rows with a value of {target!r}, which must vary"
            )
        splits.append(HoldoutSplit(labeled.features, target_values, row_hashes, is_held_out, is_classification))
    return splits


def measure_loss_reduction(splits: Sequence[HoldoutSplit], original: Location, finetuned: Location) -> LossReduction:
    """Return the held-out loss reduction as a fraction of `original`'s loss, averaged over `splits`.

    The standard error treats a row's duplicates as one observation.
    """
    table_means = []
    contributions = []
    for split in splits:
        original_losses = split.compute_held_out_losses(original)
        reductions = (original_losses - split.compute_held_out_losses(finetuned)) / max(original_losses.mean(), 1e-300)
        table_means.append(reductions.mean())
        deviations = (reductions - reductions.mean()) / len(reductions) / len(splits)
        contributions.append(pd.Series(deviations, index=split.row_hashes[split.is_held_out]))
    contribution_by_hash = pd.concat(contributions).groupby(level=0).sum()
    standard_error = np.sqrt(len(contribution_by_hash) * contribution_by_hash.var())
    return LossReduction(float(np.mean(table_means)), float(standard_error))


def _hash_rows(features: pd.DataFrame) -> np.ndarray:
    """Return a hash of each row that depends on neither the order of the columns nor their numeric dtypes."""
    float_dtypes = dict.fromkeys(features.select_dtypes("number"), float)
    normalized = features[sorted(features, key=str)].astype(float_dtypes)
    return pd.util.hash_pandas_object(normalized, index=False).to_numpy()
