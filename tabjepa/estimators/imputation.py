"""A checkpoint as a scikit-learn imputer."""

import datetime
import numbers
from collections.abc import Hashable, Sequence
from decimal import Decimal
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from torch import Tensor

from tabjepa.errors import InputError
from tabjepa.estimators.base import CheckpointAddress, InContextEstimator, iterate_chunks
from tabjepa.inference.imputers import ColumnwiseImputer, Imputer, LatentImputer, MixedTypeImputer, ValueHeadImputer
from tabjepa.inference.in_context import EncodedContext
from tabjepa.inference.views import EnsembleBudget
from tabjepa.model.inputs import Cells
from tabjepa.tables.codecs import CategoricalCodec, Codec, DatetimeCodec, infer_codecs
from tabjepa.tables.parsing.temporal import ISO_8601
from tabjepa.tables.scaling import RobustLogScaler
from tabjepa.tables.validation import MAX_CLASSES, validate_table

METHODS = ("target", "cells", "latent")
MAX_ROUND_COUNT = 32
MAX_COLUMNS_PER_PASS = 512


class TabJEPAImputer(OneToOneFeatureMixin, TransformerMixin, InContextEstimator):
    """Imputes missing cells with values of their column's type, and leaves all other cells unchanged.

    A cell that cannot be parsed, such as a word among numbers, counts as missing.

    Args:
        checkpoint: A checkpoint directory, an `s3://` or `hf://` address, an MLflow URI, or the name of a shipped
            checkpoint. None is the newest shipped one.
        method: "target" predicts each incomplete column in turn, and is the slowest and most accurate. "cells" imputes
            all of a row's cells in one forward pass. "latent" decodes the predictor's latents, and needs a checkpoint
            that has a predictor. Categories are always imputed as by "target".
        rounds: For "latent", the number of rounds over which a row's missing cells are divided, up to 32. Each round
            attends to the latents of the earlier ones.
        n_estimators: The number of views of the table to average, up to 64, or "auto". Each view has its own order of
            columns and classes.
        max_rows: The maximum number of rows in one view, up to 8,192. None is the most that the checkpoint was
            pretrained on.
        max_features: The maximum number of features in one view, up to 512. None is the most that the checkpoint was
            pretrained on.
        categorical: The names, positions or boolean mask of the columns that hold categories, even if they look like
            numbers.
        device: "cpu", "cuda", or "auto" for a usable GPU if there is one. It is resolved in `fit`, and again on
            unpickling. A pickle holds CPU tensors, so it loads without a GPU.
        random_state: Seeds each view's rows, columns and order of classes.
        trust_code: Whether a checkpoint with a custom network or block may run the Python files that it holds.

    Attributes:
        n_features_in_: The number of columns in `fit`.
        feature_names_in_: Their names, if all are strings.

    Examples:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"legs": [2, 4] * 10, "animal": ["hen", "cow"] * 9 + ["hen", None]})
        >>> TabJEPAImputer().set_output(transform="pandas").fit_transform(table)["animal"].iloc[-1]
        'cow'
    """

    _codecs: dict[Hashable, Codec]
    _fallback_values: dict[Hashable, Any]
    _scaler: RobustLogScaler
    _context_rows: np.ndarray
    _imputer: Imputer

    def __init__(
        self,
        checkpoint: CheckpointAddress = None,
        *,
        method: Literal["target", "cells", "latent"] = "target",
        rounds: int = 1,
        n_estimators: int | Literal["auto"] = "auto",
        max_rows: int | None = None,
        max_features: int | None = None,
        categorical: Sequence[Hashable] | None = None,
        device: str = "auto",
        random_state: Any = 0,
        trust_code: bool = False,
    ) -> None:
        super().__init__(
            checkpoint,
            n_estimators=n_estimators,
            max_rows=max_rows,
            max_features=max_features,
            categorical=categorical,
            device=device,
            random_state=random_state,
            trust_code=trust_code,
        )
        self.method = method
        self.rounds = rounds

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the rows of `X` as the context of later imputations.

        Args:
            X: A pandas or polars table, an array, a sparse matrix or a list of rows [rows, columns].
            y: Ignored.

        Raises:
            InputError: If the data or a parameter is invalid, or the checkpoint cannot be loaded.
        """
        if self.method not in METHODS:
            raise InputError(f"method should be one of {', '.join(METHODS)}, not {self.method!r}")
        if not (isinstance(self.rounds, numbers.Integral) and 1 <= self.rounds <= MAX_ROUND_COUNT):
            raise InputError(f"rounds should be an integer from 1 to {MAX_ROUND_COUNT}, not {self.rounds!r}")
        frame = validate_table(X)
        categorical_columns = self._start_fit(frame)
        codecs = infer_codecs(frame, categorical_columns)
        if self.method == "latent" and self.network_.predictor is None:
            raise InputError("method is 'latent', but the checkpoint has no predictor; use one from a jepa arm")

        self._fallback_values = {name: frame[name].dropna().iloc[0] for name in codecs}
        self._codecs = {
            name: codec for name, codec in codecs.items() if np.isfinite(_encode_column(frame[name], codec)).any()
        }
        values = self._encode_table(frame)
        self._scaler = RobustLogScaler().fit(values)
        values = self._scaler.transform(values)
        budget = self._make_budget(*values.shape, class_count=2)
        self._context_rows = _sample_context_rows(values, budget)
        self._imputer = self._make_imputer(values, budget)
        return self

    def transform(self, X: Any) -> Any:
        """Return `X` with its missing cells imputed: as a pandas or polars table if it is one, or else as an array."""
        frame = self._validate_query_table(X)
        for name, codec in self._codecs.items():
            codec.encode_column(frame[name])  # Warns about cells that cannot be parsed.
        imputed = pd.concat([self._impute_chunk(chunk) for chunk in iterate_chunks(frame)])
        if isinstance(X, pd.DataFrame):
            return imputed
        if type(X).__module__.startswith("polars"):
            return _convert_to_polars(imputed, original=X)
        return imputed.infer_objects().to_numpy()

    def embed(self, X: Any) -> np.ndarray:
        """Return the mean of each row's cell embeddings, with the fitted rows as context [rows, width]."""
        frame = self._validate_query_table(X)
        context_rows = self._context_rows[:, :MAX_COLUMNS_PER_PASS]
        # The network expects a target column, so it gets one of zeros.
        encoded = EncodedContext(self.network_, context_rows, np.zeros(len(context_rows)), class_count=0)
        values = self._scaler.transform(self._encode_table(frame))[:, :MAX_COLUMNS_PER_PASS]
        values = np.pad(values, [(0, 0), (0, 1)])

        def compute_row_means(cells: Cells, _query_indices: Tensor) -> Tensor:
            return self.network_.latents(cells, context=encoded.context)[0, :, :-1].mean(dim=1)

        return encoded.map_hidden_cells(values, np.zeros(values.shape, dtype=bool), compute_row_means)

    def _make_imputer(self, values: np.ndarray, budget: EnsembleBudget) -> Imputer:
        is_categorical = np.array([isinstance(codec, CategoricalCodec) for codec in self._codecs.values()], dtype=bool)
        columnwise_imputer = ColumnwiseImputer(self.network_, values, is_categorical, budget)
        column_count = values.shape[1]
        if self.method == "target" or column_count < 2:
            return columnwise_imputer
        if column_count > MAX_COLUMNS_PER_PASS:
            raise InputError(f"method {self.method!r} takes up to {MAX_COLUMNS_PER_PASS} columns, not {column_count}")
        if self.method == "cells":
            return MixedTypeImputer(ValueHeadImputer(self.network_, self._context_rows), columnwise_imputer)
        latent_imputer = LatentImputer(self.network_, self._context_rows, self.rounds, budget.seed)
        return MixedTypeImputer(latent_imputer, columnwise_imputer)

    def _encode_table(self, frame: pd.DataFrame) -> np.ndarray:
        if not self._codecs:
            return np.zeros((len(frame), 1))
        return np.column_stack([_encode_column(frame[name], codec) for name, codec in self._codecs.items()])

    def _impute_chunk(self, frame: pd.DataFrame) -> pd.DataFrame:
        values = self._scaler.transform(self._encode_table(frame))
        is_incomplete = np.isnan(values).any(axis=1)
        if is_incomplete.any():
            values[is_incomplete] = self._imputer.impute_missing(values[is_incomplete])
        values_by_column = dict(zip(self._codecs, self._scaler.inverse_transform(values).T, strict=False))

        imputed = frame.copy()
        for name, column in frame.items():
            codec = self._codecs.get(name)
            is_missing = _find_missing_cells(column, codec)
            if not is_missing.any():
                continue
            if codec is None:
                # No value of this column repeated in `fit`, so it gets its first one, or 0 as in scikit-learn.
                replacements = [self._fallback_values.get(name, 0)] * is_missing.sum()
            else:
                replacements = _decode_values(values_by_column[name][is_missing], codec, column[~is_missing])
            imputed[name] = _replace_cells(column, is_missing, replacements)
        return imputed


def _encode_column(column: pd.Series, codec: Codec) -> np.ndarray:
    """Encode a column, with NaN for the code that rare levels share, since that cannot be imputed."""
    values = codec.encode_column(column, suppress_warnings=True)
    if isinstance(codec, CategoricalCodec):
        return np.where(values < min(len(codec.codes), MAX_CLASSES), values, np.nan)
    return values


def _find_missing_cells(column: pd.Series, codec: Codec | None) -> np.ndarray:
    """Return a mask of the missing cells, including those that cannot be parsed as numbers or dates."""
    if codec is None or isinstance(codec, CategoricalCodec):
        return column.isna().to_numpy()
    return np.isnan(codec.encode_column(column, suppress_warnings=True))


def _sample_context_rows(values: np.ndarray, budget: EnsembleBudget) -> np.ndarray:
    """Return as many random rows as one context holds, among them one with a value in each column."""
    shuffled = np.random.default_rng(budget.seed).permutation(values)
    required_rows = np.unique((~np.isnan(shuffled)).argmax(axis=0))
    reordered = np.concatenate([shuffled[required_rows], np.delete(shuffled, required_rows, axis=0)])
    return reordered[: max(budget.max_rows or 0, len(required_rows))]


def _decode_values(values: np.ndarray, codec: Codec, observed_cells: pd.Series) -> Any:
    """Decode imputed values to the type of `observed_cells`, and to a format that can be parsed together with them."""
    if isinstance(codec, CategoricalCodec):
        return codec.decode_values(values.round())
    decoded = codec.decode_values(values)
    if observed_cells.empty or observed_cells.dtype.kind != "O":
        return decoded
    example = observed_cells.iloc[0]
    is_string = isinstance(example, str)
    if isinstance(codec, DatetimeCodec):
        return decoded.strftime(codec.date_format) if is_string and codec.date_format != ISO_8601 else decoded
    if codec.is_duration and isinstance(example, datetime.time | str):
        strings = [_format_clock_time(duration) for duration in decoded]
        return strings if is_string else [datetime.time.fromisoformat(string) for string in strings]
    if isinstance(example, Decimal):
        return [Decimal(number).quantize(example) for number in decoded]
    if is_string and codec.column_format is not None:
        is_percentage = codec.column_format.unit == "%"
        strings = [f"{100 * number:.4f}%" if is_percentage else f"{number:#.12g}" for number in decoded]
        return [string.replace(".", codec.column_format.notation or ".") for string in strings]
    return decoded


def _format_clock_time(duration: pd.Timedelta) -> str:
    minutes, seconds = divmod(duration.to_pytimedelta().total_seconds(), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02.0f}:{minutes:02.0f}:{seconds:02.0f}"


def _replace_cells(column: pd.Series, is_replaced: np.ndarray, replacements: Any) -> pd.Series:
    """Return `column` with some cells replaced, in its own dtype if that can hold them."""
    if pd.api.types.is_integer_dtype(column) and pd.api.types.is_float_dtype(np.asarray(replacements)):
        replacements = np.round(replacements)
    cells = column.astype(object).to_numpy(copy=True)
    cells[is_replaced] = pd.Series(replacements, dtype=object).to_numpy()
    merged = pd.Series(cells, column.index, dtype=object)
    if isinstance(column.dtype, pd.CategoricalDtype) and not merged.isin(column.dtype.categories).all():
        return merged.astype("category")
    try:
        return merged.astype(column.dtype)
    except (TypeError, ValueError):  # The dtype of a column without any value is arbitrary.
        return merged.infer_objects()


def _convert_to_polars(frame: pd.DataFrame, original: Any) -> Any:
    """Restore the dtypes that pandas has changed: integers with nulls became floats, and dates became timestamps."""
    dtypes = {name: original.schema[name] for name in frame if name in original.schema}
    decimal_counts = {name: 0 for name, dtype in dtypes.items() if dtype.is_integer()}
    changed_dtypes = {name: dtype for name, dtype in dtypes.items() if dtype.is_integer() or dtype.is_temporal()}
    return type(original)(frame.round(decimal_counts)).cast(changed_dtypes)
