"""Runs that share a GPU."""

import pytest

from tabjepa.errors import InputError
from tabjepa.preflight.gpu_share import compute_gpu_share
from tabjepa.study.loading import load_study
from tests.support.helpers import make_tiny_recipe, run_cli


@pytest.mark.parametrize(
    ("utilization", "peak_gigabytes", "expected_share"),
    [(0.9, 1, 1), (0.3, 1, 0.5), (0.2, 1, 0.25), (0.01, 1, 0.125), (0.01, 30, 0.5), (2, 99, 1)],
)
def test_gpu_share_is_bounded_by_idle_time_and_memory(utilization, peak_gigabytes, expected_share):
    assert compute_gpu_share(utilization, peak_gigabytes * 1e9, gpu_bytes=80e9) == expected_share


def test_multiple_workers_require_full_gpus():
    with pytest.raises(InputError, match="2 workers need a full GPU each"):
        load_study("smoke", ["compute.gpu_share=0.5", "workers=2"])


def test_plan_shows_gpu_share():
    assert "0.5 of a GPU" in run_cli("plan", "smoke", "--set=compute.gpu_share=0.5").stdout


@pytest.mark.parametrize(("gpu_share", "expected_cell_count"), [(1, 5 * 65_536), (0.5, 2 * 65_536), (0.1, 65_536)])
def test_automatic_micro_batch_size_grows_with_gpu_share(gpu_share, expected_cell_count):
    compute = make_tiny_recipe(compute={"micro_batch_cells": "auto", "gpu_share": gpu_share}).compute
    assert compute.resolve_micro_batch_cells(85e9) == expected_cell_count
