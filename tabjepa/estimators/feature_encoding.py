"""The numeric features of a caller's table, by encodings that are fitted on the training rows alone."""

from collections.abc import Collection, Hashable

import numpy as np
import pandas as pd
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import TargetEncoder

from tabjepa.tables.codecs import MAX_LOW_CARDINALITY, CategoricalCodec, Codec, DatetimeCodec, infer_codecs
from tabjepa.tables.parsing.cells import emit_reading_warning, format_examples
from tabjepa.text.reducers import encode_outcomes

SECONDS_PER_DAY = 86_400
DAYS_PER_MONTH = 30.436875
# The periods of a day, a week, a month and a year. Each gives features to a column that spans enough of them.
PERIODS_IN_DAYS = (1.0, 7.0, DAYS_PER_MONTH, 365.2425)
MIN_SPANNED_PERIODS = 1.25

TARGET_ENCODING_FOLD_COUNT = 5
TARGET_ENCODING_PRIOR_ROWS = 5.0
MAX_TARGET_ENCODED_CLASSES = 4
MAX_COLUMN_ORDERING_ROWS = 1_024
# Unseen levels are expected in a column in which at least this fraction of the training cells was unique.
IDENTIFIER_SINGLETON_FRACTION = 0.25


class FeatureEncoder:
    """Encodes each column as one feature, followed by a date's periodic features or a category's target encoding.

    Attributes:
        codecs: The codec of each column that has a value, in the order of the features.
        date_periods: For each date column, the periods in days that it has features for.
        target_encodings: For each column of high cardinality, each level's difference from the mean outcome
            [levels, outcomes]. Row 0 is for a missing value, and the last row is for a rare or unseen level.
    """

    def fit_transform(
        self,
        frame: pd.DataFrame,
        target: np.ndarray,
        is_classification: bool,
        categorical_columns: Collection[Hashable],
        codecs: dict[Hashable, Codec] | None = None,
    ) -> np.ndarray:
        """Fit the encodings, and return the training rows' features [rows, features].

        Args:
            frame: The training rows.
            target: Their class ids or target values [rows]. A row's own target never enters its features.
            is_classification: Whether `target` holds class ids.
            categorical_columns: The columns to encode as categories, whatever they hold. Ignored if `codecs` is given.
            codecs: The codec of each column, or None to infer them.
        """
        if codecs is None:
            codecs = infer_codecs(frame, categorical_columns)
        self.codecs = _sort_by_content(codecs, frame.iloc[:MAX_COLUMN_ORDERING_ROWS])
        self.date_periods: dict[Hashable, list[float]] = {}
        self.target_encodings: dict[Hashable, np.ndarray] = {}
        outcomes = encode_outcomes(target, is_classification, MAX_TARGET_ENCODED_CLASSES)
        blocks = []
        for name, codec in self.codecs.items():
            values = codec.encode_column(frame[name], suppress_warnings=True)
            blocks.append(values)
            if isinstance(codec, DatetimeCodec):
                span = np.fmax.reduce(values) - np.fmin.reduce(values)
                self.date_periods[name] = [period for period in PERIODS_IN_DAYS if span > MIN_SPANNED_PERIODS * period]
                blocks += _compute_periodic_features(codec.to_local_days(frame[name], values), self.date_periods[name])
            if isinstance(codec, CategoricalCodec) and len(codec.codes) > MAX_LOW_CARDINALITY:
                levels = to_level_indices(values)
                level_count = len(codec.codes) + 2
                self.target_encodings[name] = _fit_target_encoding(levels, outcomes, level_count)
                blocks.append(_cross_fit_target_encoding(levels, outcomes, level_count))
        return _stack_blocks(blocks, len(frame))

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the features of new rows [rows, features]."""
        blocks = []
        for name, codec in self.codecs.items():
            values = codec.encode_column(frame[name], suppress_warnings=True)
            blocks.append(values)
            if isinstance(codec, DatetimeCodec):
                blocks += _compute_periodic_features(codec.to_local_days(frame[name], values), self.date_periods[name])
            if name in self.target_encodings:
                blocks.append(self.target_encodings[name][to_level_indices(values)])
        return _stack_blocks(blocks, len(frame))

    def warn_about_unexpected_values(self, frame: pd.DataFrame) -> None:
        """Warn about cells that cannot be parsed, and about a column whose levels repeated but are now mostly new."""
        for name, codec in self.codecs.items():
            if not isinstance(codec, CategoricalCodec):
                codec.encode_column(frame[name])
            elif codec.singleton_fraction < IDENTIFIER_SINGLETON_FRACTION:
                _warn_about_unseen_levels(frame[name], codec)


def to_level_indices(codes: np.ndarray) -> np.ndarray:
    """Return the row of a target encoding for each of a `CategoricalCodec`'s codes, in which NaN is missing."""
    return np.nan_to_num(codes + 1).astype(int)


def _warn_about_unseen_levels(column: pd.Series, codec: CategoricalCodec) -> None:
    key_indices, keys = codec.factorize_column(column)
    cells = pd.Series(np.array(keys, dtype=object)[key_indices]).dropna()
    unseen_cells = cells[~cells.isin(codec.codes)]
    if len(unseen_cells) > len(cells) / 2:
        emit_reading_warning(
            f"{len(unseen_cells)} of {len(cells)} cells of the column {column.name!r} were not seen in training, such "
            f"as {format_examples(unseen_cells)}, so they carry no information. "
            f"Its training values were {format_examples(pd.Series(codec.levels).map(str))}"
        )


def _compute_periodic_features(days: np.ndarray, periods: list[float]) -> list[np.ndarray]:
    """Return each date's phase in days for each period. A calendar month gives the days from its start and its end."""
    seconds = np.round(days * SECONDS_PER_DAY)  # Without rounding, midnight could fall on either day.
    features = [
        seconds % (SECONDS_PER_DAY * period) / SECONDS_PER_DAY for period in periods if period != DAYS_PER_MONTH
    ]
    if DAYS_PER_MONTH in periods:
        dates = pd.to_datetime(seconds, unit="s")
        features += [dates.day.to_numpy(float), (dates.days_in_month - dates.day).to_numpy(float)]
    return features


def _sort_by_content(codecs: dict[Hashable, Codec], frame: pd.DataFrame) -> dict[Hashable, Codec]:
    """Sort the columns by their cells' ranks, so that their order, names and units do not affect predictions."""

    def compute_sort_key(name: Hashable) -> bytes:
        _, ranks = np.unique(codecs[name].encode_column(frame[name], suppress_warnings=True), return_inverse=True)
        return ranks.astype(">u2").tobytes()

    return {name: codecs[name] for name in sorted(codecs, key=compute_sort_key)}


def _fit_target_encoding(levels: np.ndarray, outcomes: np.ndarray, level_count: int) -> np.ndarray:
    """Return each level's difference from the mean outcome, shrunk where it has few rows [levels, outcomes]."""
    encoder = TargetEncoder([np.arange(level_count)], target_type="continuous", smooth=TARGET_ENCODING_PRIOR_ROWS)
    encodings = []
    for outcome in outcomes.T:
        encoder.fit(levels[:, None], outcome)
        encodings.append(encoder.encodings_[0] - encoder.target_mean_)
    return np.column_stack(encodings)


def _cross_fit_target_encoding(levels: np.ndarray, outcomes: np.ndarray, level_count: int) -> np.ndarray:
    """Return each training row's encoding from the other folds [rows, outcomes].

    `TargetEncoder.fit_transform` would not subtract the other folds' mean, which is negatively correlated with the
    held-out fold's outcomes.
    """
    folds = PredefinedSplit(np.random.default_rng(0).permutation(len(levels)) % TARGET_ENCODING_FOLD_COUNT)
    encoded = np.zeros_like(outcomes)
    for training_rows, held_out_rows in folds.split():
        encoding = _fit_target_encoding(levels[training_rows], outcomes[training_rows], level_count)
        held_out_levels = levels[held_out_rows]
        encoded[held_out_rows] = encoding[held_out_levels]
    return encoded


def _stack_blocks(blocks: list[np.ndarray], row_count: int) -> np.ndarray:
    """Join arrays [rows] or [rows, n] side by side, in column-major order. Without any, return a column of zeros."""
    if not blocks:
        return np.zeros((row_count, 1))
    return np.vstack([block.T for block in blocks]).T
