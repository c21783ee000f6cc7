"""Runs that run out of memory."""

import json
import subprocess
import sys

import torch

from tabjepa.training.learner import Learner
from tests.support.helpers import run_local_study, write_study_file
from tests.support.outcomes import read_outcome

# Limits the address space to what the process has after a small study, plus 500 MB.
MEMORY_LIMITED_PROGRAM = """
import resource
import sys
from pathlib import Path

import psutil

from tests.support.helpers import run_local_study

study_file = Path(sys.argv[1])
run_local_study(study_file, "prior.batch_size=1", output_directory=study_file.parent / "warmup")
limit_bytes = psutil.Process().memory_info().vms + 5 * 10**8
resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
sys.exit(run_local_study(study_file).exit_code)
"""


def read_memory_settings(run_directory):
    """Return `micro_batch_cells` and `recompute` at each start of a run."""
    starts = json.loads((run_directory / "run.json").read_text())["starts"]
    return [(start["micro_batch_cells"], start["recompute"]) for start in starts]


def simulate_memory_limit(monkeypatch, max_cell_count, first_step=0):
    """Make every micro-batch of more than `max_cell_count` cells run out of memory, from `first_step` on."""
    accumulate_gradient = Learner.accumulate_gradient

    def accumulate_within_limit(learner, batches):
        cell_count = max(batch.cells.values.numel() for batch in batches)
        if learner.step_count >= first_step and cell_count > max_cell_count:
            raise torch.OutOfMemoryError("CUDA out of memory")
        accumulate_gradient(learner, batches)

    monkeypatch.setattr(Learner, "accumulate_gradient", accumulate_within_limit)


def test_run_continues_with_smaller_micro_batches_after_real_allocation_failure(tmp_path):
    study_file = write_study_file(
        tmp_path,
        {"a": {}},
        prior={"batch_size": 32, "rows": [64, 64], "features": [15, 15]},
        model={"width": 128, "layers": 3},
        stop={"every": 1, "max_steps": 1},
        validation={"batches": 1},
    )

    process = subprocess.run([sys.executable, "-c", MEMORY_LIMITED_PROGRAM, study_file], capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    cell_counts = [cell_count for cell_count, _ in read_memory_settings(tmp_path / "out/a/seed-0")]
    assert cell_counts[0] == 65_536
    assert cell_counts[-1] < 32 * 64 * 16


def test_extended_run_reuses_stored_fallback(tmp_path, monkeypatch):
    study_file = write_study_file(tmp_path, {"a": {}})
    run_directory = tmp_path / "out/a/seed-0"
    simulate_memory_limit(monkeypatch, 130)

    assert "compute.micro_batch_cells=120" in run_local_study(study_file).stderr
    assert run_local_study(study_file, "stop.max_steps=6").exit_code == 0

    assert read_memory_settings(run_directory) == [(65_536, False), (180, False), (120, False), (120, False)]
    explicit_directory = tmp_path / "explicit"
    run_local_study(
        study_file, "stop.max_steps=6", "compute.micro_batch_cells=120", output_directory=explicit_directory
    )
    assert read_outcome(run_directory) == read_outcome(explicit_directory / "a/seed-0")


def test_run_without_remaining_fallback_fails_with_remedy_and_other_runs_continue(tmp_path, monkeypatch):
    simulate_memory_limit(monkeypatch, 130, first_step=2)

    result = run_local_study(write_study_file(tmp_path, {"wide": {"prior.features": [9, 9]}, "b": {}}))

    assert result.exit_code == 1
    assert "Out of memory with compute.micro_batch_cells=240 and compute.recompute=true" in result.stderr
    assert "Reduce prior.max_cells" in result.stderr
    assert read_memory_settings(tmp_path / "out/wide/seed-0")[-1] == (240, True)
    assert (tmp_path / "out/b/seed-0/scores.csv").exists()
