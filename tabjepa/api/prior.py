"""Sampling synthetic tables from a prior."""

import io
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tabjepa.api.outputs import validate_output_file
from tabjepa.components.loading import wrap_component_errors
from tabjepa.components.spec import resolve_components
from tabjepa.errors import InputError
from tabjepa.prior.sampling import BatchKey, make_batch, make_table
from tabjepa.prior.settings import PriorSettings
from tabjepa.prior.table import Table
from tabjepa.randomness import Stream
from tabjepa.storage import Location
from tabjepa.study.validation import validate_settings

# 1 GiB of float32 values.
MAX_CELL_COUNT = 2**28
IMAGE_FORMATS = ("png", "svg", "pdf")


@dataclass(frozen=True)
class SamplingResult:
    """The number of tables that were generated, and the CPU time that it took."""

    table_count: int
    cpu_seconds: float


def sample_prior(
    prior: str, output_file: Path, *, seed: int, step_count: int, row_count: int | None, feature_count: int | None
) -> SamplingResult:
    """Generate the batches of a run's first steps, and save them.

    Args:
        prior: The name of a built-in prior, or `FILE.py:OBJECT`.
        output_file: A PNG, SVG or PDF file gets a gallery. Any other gets an NPZ archive of the arrays
            `step-N/table-M/values` and `step-N/table-M/classes`.
        seed: The run's seed.
        step_count: The number of batches.
        row_count: The rows of every table, or None for the prior's default range.
        feature_count: The features of every table, or None for the prior's default range.
    """
    settings = _make_prior_settings(prior, row_count, feature_count)
    table_count = step_count * settings.batch_size
    max_table_cells = min(settings.max_cells, settings.rows[1] * (settings.features[1] + 1))
    if table_count * max_table_cells > MAX_CELL_COUNT:
        raise InputError(
            f"{step_count} steps can have {table_count * max_table_cells:,} cells, "
            f"and the limit is {MAX_CELL_COUNT:,} (1 GiB)"
        )
    validate_output_file(output_file)

    with wrap_component_errors(settings):
        make_table(BatchKey(settings, Stream(0), 0), 0)  # This keeps the prior's imports out of the timing.
        start_time = time.process_time()
        batches = [make_batch(BatchKey(settings, Stream(seed), step)) for step in range(1, step_count + 1)]
    cpu_seconds = time.process_time() - start_time

    file_format = output_file.suffix.lower().removeprefix(".")
    content = _render_gallery(batches, file_format) if file_format in IMAGE_FORMATS else _serialize_batches(batches)
    Location.from_address(output_file).write_bytes(content)
    return SamplingResult(table_count, cpu_seconds)


def _make_prior_settings(prior: str, row_count: int | None, feature_count: int | None) -> PriorSettings:
    defaults = PriorSettings()
    row_range = defaults.rows if row_count is None else (row_count, row_count)
    feature_range = defaults.features if feature_count is None else (feature_count, feature_count)
    # A requested shape takes precedence over the cell budget.
    max_cells = max(defaults.max_cells, row_range[1] * (feature_range[0] + 1))
    values = {"name": prior, "rows": row_range, "features": feature_range, "max_cells": max_cells}
    return resolve_components(validate_settings(PriorSettings, values))


def _render_gallery(batches: list[list[Table]], file_format: str) -> bytes:
    from tabjepa.report.prior_gallery import draw_gallery

    buffer = io.BytesIO()
    draw_gallery([table for batch in batches for table in batch]).savefig(buffer, format=file_format)
    return buffer.getvalue()


def _serialize_batches(batches: list[list[Table]]) -> bytes:
    arrays: dict[str, Any] = {}
    for step, batch in enumerate(batches, start=1):
        for index, table in enumerate(batch):
            arrays[f"step-{step}/table-{index}/values"] = table.values
            arrays[f"step-{step}/table-{index}/classes"] = table.class_count
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()
