"""Out-of-memory fallbacks of runs with several workers, and the restarts that they need."""

import pytest
import torch

from tabjepa.runner.training import RestartBudget
from tabjepa.storage import Location
from tabjepa.training.oom_fallback import apply_memory_settings, record_oom_fallback
from tabjepa.training.run_directory import RunDirectory
from tests.support.helpers import make_tiny_recipe

CPU = torch.device("cpu")


@pytest.fixture
def run_directory(tmp_path):
    return RunDirectory(Location.from_address(tmp_path / "run"))


def record_fallback(recipe, run_directory, worker_count):
    """Record the next fallback, as a worker that ran out of memory does, and return its settings."""
    failed_settings = apply_memory_settings(recipe, CPU, run_directory).compute
    record_oom_fallback(recipe, failed_settings, CPU, run_directory, worker_count)
    compute = apply_memory_settings(recipe, CPU, run_directory).compute
    return compute.micro_batch_cells, compute.recompute


@pytest.mark.parametrize(
    ("worker_count", "expected"),
    [
        (1, [(480, False), (240, False), (120, False), (120, True)]),
        (3, [(180, False), (120, False), (120, True)]),
        (8, [(120, True)]),
    ],
)
def test_fallbacks_start_from_largest_shard(run_directory, worker_count, expected):
    recipe = make_tiny_recipe(prior={"batch_size": 8})  # a table has at most 120 cells
    assert [record_fallback(recipe, run_directory, worker_count) for _ in expected] == expected
    with pytest.raises(MemoryError, match=r"Out of memory with compute\.micro_batch_cells=120"):
        record_fallback(recipe, run_directory, worker_count)


def test_only_new_fallbacks_are_exempt_from_retries(run_directory):
    recipe = make_tiny_recipe(prior={"batch_size": 64})
    record_fallback(recipe, run_directory, 2)
    budget = RestartBudget(run_directory, retries=2)
    assert budget.request_restart()
    for _ in range(5):
        record_fallback(recipe, run_directory, 2)
        assert budget.request_restart()
    run_directory.oom_fallback_file.write_bytes(b"corrupt")
    assert budget.request_restart()
    record_fallback(recipe, run_directory, 2)
    assert not budget.request_restart()
