"""The base class of the estimators: it loads the checkpoint, sizes the ensemble, and records the training columns."""

import math
import numbers
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted

from tabjepa.errors import InputError
from tabjepa.estimators.serialization import pack_state, unpack_state
from tabjepa.inference.in_context import prepare_for_inference
from tabjepa.inference.views import EnsembleBudget
from tabjepa.model.checkpoint import load_checkpoint
from tabjepa.model.checkpoint_config import locate_checkpoint, read_checkpoint_config
from tabjepa.tables.column_names import resolve_column_selection
from tabjepa.tables.validation import align_columns, validate_table

type CheckpointAddress = str | os.PathLike[str] | None

PARAMETER_LIMITS = {"n_estimators": 64, "max_rows": 8_192, "max_features": 512}
# The bounds on n_estimators="auto". The minimum applies if views differ in their columns, or column order matters.
MIN_AUTO_MEMBER_COUNT = 4
MAX_AUTO_MEMBER_COUNT = 8
CHUNK_ROWS = 4_096


class InContextEstimator(BaseEstimator):
    """The parameters and the fitting steps that all estimators share. Each subclass documents its parameters."""

    def __init__(
        self,
        checkpoint: CheckpointAddress = None,
        *,
        n_estimators: int | Literal["auto"] = "auto",
        max_rows: int | None = None,
        max_features: int | None = None,
        categorical: Sequence[Hashable] | None = None,
        device: str = "auto",
        random_state: Any = 0,
        trust_code: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.n_estimators = n_estimators
        self.max_rows = max_rows
        self.max_features = max_features
        self.categorical = categorical
        self.device = device
        self.random_state = random_state
        self.trust_code = trust_code

    def __getstate__(self) -> dict[str, Any]:
        """Return a versioned state with settings and CPU tensors. This estimator stays on its device."""
        return pack_state(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore `state` on the device that the `device` parameter selects here, or else on the CPU."""
        super().__setstate__(unpack_state(state, type(self)))

    def __sklearn_tags__(self) -> Tags:
        """Declare that missing values, strings and sparse matrices are accepted."""
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        """Return whether the last call of `fit` completed."""
        return hasattr(self, "ensemble_") or hasattr(self, "_imputer")

    def _start_fit(self, frame: pd.DataFrame) -> list[Hashable]:
        """Validate the parameters, load the checkpoint and record the columns. Return those named in `categorical`."""
        for name in ("ensemble_", "_imputer", "feature_names_in_"):
            self.__dict__.pop(name, None)
        self._validate_limits()
        categorical_columns = resolve_column_selection(self.categorical, list(frame), "categorical")

        directory = locate_checkpoint("default" if self.checkpoint is None else self.checkpoint)
        self.network_ = prepare_for_inference(load_checkpoint(directory, self.trust_code), self.device)
        prior = read_checkpoint_config(directory).prior
        self._checkpoint_directory = str(directory)
        self._default_max_rows = min(max(prior.rows), PARAMETER_LIMITS["max_rows"])
        self._default_max_features = min(max(prior.features), PARAMETER_LIMITS["max_features"])

        self._columns = frame.columns
        self.n_features_in_ = frame.shape[1]
        if all(isinstance(name, str) for name in frame):
            self.feature_names_in_ = np.array(frame.columns, dtype=object)
        return categorical_columns

    def _validate_limits(self) -> None:
        for name, limit in PARAMETER_LIMITS.items():
            value = getattr(self, name)
            default = "auto" if name == "n_estimators" else None
            is_in_range = isinstance(value, numbers.Integral) and 1 <= int(value) <= limit
            if value != default and not is_in_range:
                raise InputError(f"{name} should be {default!r} or an integer from 1 to {limit:,}, not {value!r}")

    def _make_budget(self, row_count: int, feature_count: int, class_count: int) -> EnsembleBudget:
        """Return the ensemble for a table of this size. A context has room for at least one row of each class."""
        max_rows = max(self.max_rows or self._default_max_rows, class_count)
        max_features = self.max_features or self._default_max_features
        member_count = self.n_estimators
        if member_count == "auto":
            are_views_equivalent = self.network_.ignores_order and feature_count <= max_features
            min_member_count = 1 if are_views_equivalent else MIN_AUTO_MEMBER_COUNT
            member_count = max(min_member_count, min(MAX_AUTO_MEMBER_COUNT, math.ceil(row_count / max_rows)))
        seed = check_random_state(self.random_state).randint(2**31)
        return EnsembleBudget(member_count, max_rows, max_features, seed)

    def _validate_query_table(self, table: Any) -> pd.DataFrame:
        """Return `table` as a DataFrame with the training columns, in their order."""
        check_is_fitted(self)
        return align_columns(validate_table(table), self._columns, type(self).__name__)


def iterate_chunks(frame: pd.DataFrame, row_count: int = CHUNK_ROWS) -> Iterator[pd.DataFrame]:
    """Yield consecutive parts of `frame` of at most `row_count` rows."""
    for rows in gen_batches(len(frame), row_count):
        yield frame.iloc[rows]
