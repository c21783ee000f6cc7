"""Studies and probes on the private Ray that tabjepa starts when it is given no cluster."""

import json
import subprocess
import sys

import pytest

from tests.support.helpers import SMOKE_STUDY, write_study_file
from tests.support.outcomes import read_metric_rows
from tests.support.servers import build_isolated_environment

pytestmark = pytest.mark.ray
TIMEOUT_SECONDS = 600
LOSS_TERMS = """
import torch, torch.distributed

class CustomError(Exception):
    pass

def fail_on_several_tables(batch):
    if torch.distributed.is_initialized() and torch.is_grad_enabled() and len(batch.cells.values) > 1:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return batch.predictions.square()

def raise_custom_error(batch):
    raise CustomError("the term is broken")
"""
RUN_AND_PRINT_TUNE_RESULTS = """
import json, sys
from tabjepa.runner.study_runner import StudyRunner, create_backend
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.loading import load_study

backend = create_backend(local=False)
from tabjepa.runner.ray.tune import SchedulerSearcher

handle_result = SchedulerSearcher.on_trial_result

def print_and_handle_result(searcher, trial_id, result):
    print(json.dumps(result, default=str))
    handle_result(searcher, trial_id, result)

SchedulerSearcher.on_trial_result = print_and_handle_result
StudyRunner(load_study(sys.argv[1]), StudyDirectory(Location.from_address(sys.argv[2])), backend).run_study()
"""
PLAN_ON_NODE_WITH_DECLARED_GPU = """
import sys
from tabjepa import InputError
from tabjepa.runner.ray.cluster import connect_for_tasks, wait_for_allocation
from tabjepa.study.loading import load_study

with connect_for_tasks(gpu_indices=[0]):
    print(wait_for_allocation(load_study(sys.argv[1], ["compute.device=auto"])).on_gpu)
with connect_for_tasks(gpu_indices=[0]):  # a notebook starts Ray again in the same process
    try:
        wait_for_allocation(load_study(sys.argv[1], ["compute.device=cuda", "cluster.wait_for_nodes=0"]))
    except InputError as error:
        print(error)
"""


def run_script(script, *arguments, environment):
    command = [sys.executable, "-c", script, *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def two_worker_study(tmp_path_factory):
    """Run an arm that runs out of memory and one that raises, without retries. Return the output and Tune's results."""
    directory = tmp_path_factory.mktemp("two_workers")
    (directory / "terms.py").write_text(LOSS_TERMS)
    arms = {
        "large": {"objective": {"terms": {"custom": {"name": "terms.py:fail_on_several_tables", "weight": 1}}}},
        "broken": {"objective": {"terms": {"custom": {"name": "terms.py:raise_custom_error", "weight": 1}}}},
    }
    study_file = write_study_file(
        directory,
        arms,
        workers=2,
        cluster={"retries": 0},
        compute={"device": "cpu"},
        prior={"batch_size": 4, "rows": [24, 24], "features": [4, 4]},
    )
    environment = build_isolated_environment(directory / "home")
    process = run_script(RUN_AND_PRINT_TUNE_RESULTS, study_file, directory / "out", environment=environment)
    tune_results = [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]
    return directory / "out", tune_results


def test_two_workers_restart_after_out_of_memory_with_zero_retries(two_worker_study):
    output_directory, _ = two_worker_study
    starts = json.loads((output_directory / "large/seed-0/run.json").read_text())["starts"]
    assert [start["micro_batch_cells"] for start in starts] == [65_536, 120]
    assert (output_directory / "large/seed-0/scores.csv").exists()


def test_tune_receives_validation_metrics(two_worker_study):
    output_directory, tune_results = two_worker_study
    last_validation = read_metric_rows(output_directory / "large/seed-0")[-1]
    assert any(last_validation.items() <= result.items() for result in tune_results)


def test_exception_in_worker_is_recorded_with_its_traceback(two_worker_study):
    output_directory, _ = two_worker_study
    summary, _, details = (output_directory / "broken/seed-0/failure.txt").read_text().partition("\n")
    assert "the term is broken" in summary
    assert "Traceback" in details


def test_gpu_that_ray_reports_and_torch_cannot_use_is_not_planned(tmp_path):
    # The invalid ID hides any real GPU from CUDA, while Ray counts it as one device.
    environment = build_isolated_environment(tmp_path) | {"CUDA_VISIBLE_DEVICES": "-1"}
    process = run_script(PLAN_ON_NODE_WITH_DECLARED_GPU, SMOKE_STUDY, environment=environment)
    assert "{'ds': False, 'jepa': False}" in process.stdout, process.stderr
    assert "Unusable GPUs: " in process.stdout
    assert "Skipping a GPU of node 127.0.0.1: " in process.stderr
