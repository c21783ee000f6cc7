"""Turning any prior into batches: their shape and task, table reuse, missing cells, and the keys of all randomness.

A step's batch is derived from a base batch, which is what the prior generates and the cache stores. With
`prior.reuse: 1` each step has its own base batch. With more, a base batch is larger, and several steps subsample it.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tabjepa.components.loading import bind_component, describe_value, make_component_error
from tabjepa.prior.settings import PriorSettings, PriorSpec
from tabjepa.prior.table import MIN_MEAN_ROWS_PER_CLASS, BatchShape, Table, pack_tables, unpack_tables
from tabjepa.randomness import Purpose, Stream, sample_log_uniform

# A stream's name omits these keys at their defaults, so that caches which predate them remain valid.
LATER_KEYS = ("args", "sha256", "missing_rates", "shuffle_columns", "weight", "folder", "target", "mix", "reuse")
# A reused table is generated with these multiples of the rows and features of the batches that it serves.
REUSE_ROW_FACTOR = 2
REUSE_FEATURE_FACTOR = 1.25
MAX_FLOAT32 = np.finfo(np.float32).max


@dataclass(frozen=True)
class BatchKey:
    """Everything that a batch's tables depend on."""

    prior: PriorSettings
    stream: Stream
    step: int

    @property
    def reuse(self) -> int:
        """The number of steps per base batch. Validation never reuses tables, so `prior.reuse` does not change them."""
        return 1 if self.stream.held_out else self.prior.reuse

    @property
    def base_key(self) -> "BatchKey":
        """The key of this step's base batch. With a reuse of n, each base batch serves n steps, n + 1 apart."""
        cycle, offset = divmod(self.step, self.reuse)
        return replace(self, step=cycle + self.reuse - 1 - offset)


def get_stream_name(prior: PriorSettings, stream: Stream) -> str:
    """Return a directory name that is equal for two runs exactly when they train on the same tables."""
    default_keys = {key for key in LATER_KEYS if getattr(prior, key) == PriorSettings.model_fields[key].default}
    settings_json = prior.model_dump_json(exclude={"version", *default_keys})
    digest = hashlib.sha256(settings_json.encode()).hexdigest()[:12]
    prior_name = "own" if prior.is_custom else prior.name
    stream_type = "held-out" if stream.held_out else "seed"
    name = f"{prior_name}-v{prior.version}-{digest}-{stream_type}-{stream.seed}"
    return f"{name}-stage-{stream.stage}" if stream.stage else name


def draw_shape(key: BatchKey) -> BatchShape:
    """Return the shape of a step's batch. With `shapes: features_first`, its rows are subsampled afterward."""
    return _sample_shape(key.base_key)


def make_batch(key: BatchKey) -> list[Table]:
    """Generate the tables of a step."""
    base_tables = _generate_base_tables(key.base_key, range(key.prior.batch_size))
    return list(_derive_tables(key, base_tables).values())


def make_table(key: BatchKey, position: int) -> Table:
    """Return `make_batch(key)[position]`, without generating the other tables unless their widths affect it."""
    positions = range(key.prior.batch_size) if key.prior.shapes == "features_first" else [position]
    return _derive_tables(key, _generate_base_tables(key.base_key, positions))[position]


def make_packed_batch(base_key: BatchKey) -> bytes:
    """Generate and serialize a base batch, for `derive_batch`. Without reuse, it is already the step's final batch."""
    if base_key.reuse == 1:
        return pack_tables(make_batch(base_key))
    return pack_tables(list(_generate_base_tables(base_key, range(base_key.prior.batch_size)).values()))


def derive_batch(key: BatchKey, packed: bytes) -> list[Table]:
    """Return the tables of a step from `packed`, which is `make_packed_batch(key.base_key)`."""
    tables = unpack_tables(packed)
    return tables if key.reuse == 1 else list(_derive_tables(key, dict(enumerate(tables))).values())


def _sample_shape(base_key: BatchKey) -> BatchShape:
    prior = base_key.prior
    rng = base_key.stream.make_generator(Purpose.SHAPE, base_key.step)
    min_row_count, max_row_count = prior.rows
    min_feature_count, max_feature_count = prior.features

    def sample_size(sizes: np.ndarray) -> int:
        probabilities = None if prior.shapes == "uniform" else 1 / sizes / (1 / sizes).sum()
        return int(rng.choice(sizes, p=probabilities))

    if prior.shapes == "features_first":
        row_count = max_row_count
        feature_count = int(rng.integers(min_feature_count, max_feature_count, endpoint=True))
    else:
        row_count = sample_size(np.arange(min_row_count, max_row_count + 1, prior.row_multiple))
        max_feature_count = min(max_feature_count, prior.max_cells // row_count - 1)
        column_count = sample_size(np.arange(min_feature_count, max_feature_count + 1) + 1)
        feature_count = column_count - 1
    return BatchShape(row_count, feature_count, is_classification=bool(rng.random() < prior.classification_share))


def _generate_base_tables(base_key: BatchKey, positions: Sequence[int]) -> dict[int, Table]:
    prior = base_key.prior
    shape = _sample_shape(base_key)
    samplers = [_bind_prior(source, prior) for source in prior.sources]
    max_classes = min(prior.max_classes, shape.row_count // MIN_MEAN_ROWS_PER_CLASS) if shape.is_classification else 0
    if base_key.reuse > 1:
        # With `features_first`, the shape has the maximum number of rows already.
        row_factor = 1 if prior.shapes == "features_first" else REUSE_ROW_FACTOR
        feature_count = math.ceil(shape.feature_count * REUSE_FEATURE_FACTOR)
        shape = replace(shape, row_count=shape.row_count * row_factor, feature_count=feature_count)
    # The number of BLAS threads can change rounding.
    with _get_thread_pools().limit(limits=1, user_api="blas"):
        return {position: _generate_table(base_key, position, samplers, shape, max_classes) for position in positions}


def _bind_prior(source: PriorSpec, prior: PriorSettings) -> partial[Any]:
    if source.is_custom:
        return bind_component(source)
    return bind_component(source, version=source.version, sha256=source.sha256, max_classes=prior.max_classes)


def _generate_table(
    key: BatchKey, position: int, samplers: list[partial[Any]], shape: BatchShape, max_classes: int
) -> Table:
    """Call one of `samplers`, which are those of `key.prior.sources`, and validate and convert its output."""

    def make_generator(purpose: Purpose) -> np.random.Generator:
        return key.stream.make_generator(purpose, key.step, position)

    source_index = 0
    if key.prior.mix:
        weights = np.array([source.weight for source in key.prior.sources])
        source_index = make_generator(Purpose.SOURCE).choice(len(samplers), p=weights / weights.sum())
    sampler = samplers[source_index]
    source = key.prior.sources[source_index]
    takes_limits = getattr(sampler.func, "takes_limits", False)
    class_count = max_classes
    if max_classes and not takes_limits:
        class_count = int(make_generator(Purpose.CLASSES).integers(2, max_classes, endpoint=True))

    arguments = f"(rows={shape.row_count}, features={shape.feature_count}, classes={class_count})"
    try:
        output = sampler(make_generator(Purpose.TABLE), shape.row_count, shape.feature_count, class_count)
    except Exception as error:
        error.add_note(arguments)
        raise
    if isinstance(output, Table) and not source.is_custom:  # an episode of a real table
        return output
    problem = _find_output_problem(output, shape, class_count, takes_limits)
    if problem is not None:
        raise make_component_error(source, f"{problem} {arguments}")

    features, target = output
    present_class_count = 0
    if shape.is_classification:
        present_classes, target = np.unique(target, return_inverse=True)
        present_class_count = len(present_classes)
    return Table(np.column_stack([features, target]).astype(np.float32, order="C"), present_class_count)


def _find_output_problem(output: Any, shape: BatchShape, class_count: int, takes_limits: bool) -> str | None:
    """Describe how a prior's `output` violates the interface, or return None if it is valid."""
    if not (isinstance(output, tuple | list) and len(output) == 2):
        return f"returned {describe_value(output)}, but should return the pair X, y"
    features, target = map(np.asarray, output)
    valid_widths = range(1, shape.feature_count + 1) if takes_limits else [shape.feature_count]
    if features.ndim != 2 or len(features) != shape.row_count or features.shape[1] not in valid_widths:
        return f"returned X of shape {list(features.shape)}, but its shape should be [rows, features]"
    if target.shape != (shape.row_count,):
        return f"returned y of shape {list(target.shape)}, but its shape should be [rows]"
    for name, values in (("X", features), ("y", target)):
        if values.dtype.kind not in "biuf":
            return f"returned {name} of type {values.dtype}, but it should hold numbers"
        if not np.abs(values).max() <= MAX_FLOAT32:
            return f"returned NaN or an infinity in {name}; for missing values, set prior.missing_share"
    if class_count:
        invalid_ids = target[(target < 0) | (target >= class_count) | (target % 1 != 0)]
        if len(invalid_ids):
            return f"returned {invalid_ids[0]} in y, but class ids should be integers from 0 to {class_count - 1}"
    return None


def _derive_tables(key: BatchKey, tables: dict[int, Table]) -> dict[int, Table]:
    """Convert base `tables`, by their position in the batch, to those of the step."""
    if key.reuse > 1:
        shape = draw_shape(key)
        tables = {position: _subsample_table(key, position, table, shape) for position, table in tables.items()}
    if key.prior.shapes == "features_first":
        tables = _crop_to_common_shape(key, tables)
    return {position: _finalize_table(key, position, table) for position, table in tables.items()}


def _subsample_table(key: BatchKey, position: int, table: Table, shape: BatchShape) -> Table:
    rng = key.stream.make_generator(Purpose.REUSE, key.step, position)
    row_count, column_count = table.values.shape
    row_indices = rng.permutation(row_count)[: shape.row_count]
    feature_indices = rng.permutation(column_count - 1)[: shape.feature_count]
    return Table(table.values[np.ix_(row_indices, np.r_[feature_indices, -1])], table.class_count)


def _crop_to_common_shape(key: BatchKey, tables: dict[int, Table]) -> dict[int, Table]:
    """Crop `tables` to the narrowest one's width, and to a log-uniform number of random rows within `max_cells`."""
    prior = key.prior
    rng = key.stream.make_generator(Purpose.ROWS, key.step)
    column_count = min(table.values.shape[1] for table in tables.values())
    available_row_count = min(len(table.values) for table in tables.values())
    row_count = min(round(sample_log_uniform(rng, *prior.rows)), prior.max_cells // column_count)
    row_count -= row_count % prior.row_multiple
    selection = np.ix_(rng.permutation(available_row_count)[:row_count], np.r_[: column_count - 1, -1])
    return {position: Table(table.values[selection], table.class_count) for position, table in tables.items()}


def _finalize_table(key: BatchKey, position: int, table: Table) -> Table:
    """Add missing cells in place, and apply `shuffle_columns`, after which class ids are plain values."""
    rng = key.stream.make_generator(Purpose.MISSING, key.step, position)
    _add_missing_cells(rng, table.values[:, :-1], key.prior)
    if key.prior.shuffle_columns:
        return Table(np.ascontiguousarray(rng.permutation(table.values, axis=1)), class_count=0)
    return table


def _add_missing_cells(rng: np.random.Generator, features: np.ndarray, prior: PriorSettings) -> None:
    if rng.random() >= prior.missing_share:
        return
    row_count, column_count = features.shape
    if prior.missing_rates == "per_table":
        features[rng.random(features.shape) < prior.max_missing_rate * rng.random()] = np.nan
        return
    rates = prior.max_missing_rate * rng.random(column_count)
    is_affected = rng.random(column_count) < rng.random()
    is_missing = rng.random(features.shape, dtype=np.float32) < rates * is_affected
    # Every column keeps a value, and at least one cell is missing.
    complete_row, incomplete_row = rng.choice(row_count, 2, replace=False)
    is_missing[complete_row] = False
    is_missing[incomplete_row, rng.integers(column_count)] = True
    features[is_missing] = np.nan


@cache
def _get_thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
