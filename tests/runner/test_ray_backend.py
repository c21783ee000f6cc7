"""The parts of the Ray backend that can be tested without starting Ray."""

import os
import pickle
from datetime import timedelta
from unittest import mock

import pytest
import ray.train
import torch
from ray.train.torch import TorchTrainer

from tabjepa.devices import GpuInventory
from tabjepa.errors import RunError
from tabjepa.runner import allocation
from tabjepa.runner.allocation import Allocation
from tabjepa.runner.backend import StudyContext
from tabjepa.runner.ray import cluster, tune, worker
from tabjepa.runner.ray.train import KILLED_FAILURE, WorkerError, identify_failure
from tabjepa.runner.scheduling import RunFailure
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.lease import Lease, LeaseLostError
from tabjepa.study.loading import load_study
from tests.support.helpers import SMOKE_STUDY, run_cli

OLD_DRIVER = "The NVIDIA driver on your system is too old"
RUN_CONFIG = {"run": "ds/seed-0"}


@pytest.fixture(autouse=True)
def _loopback_node():
    with mock.patch("ray.util.get_node_ip_address", return_value="127.0.0.1"):
        yield


@pytest.fixture
def tune_reports():
    reports = []
    with mock.patch("ray.tune.report", reports.append):
        yield reports


def make_experiment(path, *overrides, on_gpu=False, is_tuning=False):
    study = load_study(SMOKE_STUDY, overrides)
    directory = StudyDirectory(Location.from_address(path))
    context = StudyContext(study, directory, mock.Mock(), study.collect_resources())
    layout = Allocation(dict.fromkeys(study.arms, on_gpu), 1, 2, 0, 0)
    return tune.Experiment(context, directory.tuning_directory if is_tuning else directory, layout, mock.Mock())


def make_group_error(*worker_errors):
    return ray.train.WorkerGroupError("the workers' errors", dict(enumerate(worker_errors)))


@pytest.mark.parametrize(
    ("overrides", "is_tuning", "expected"),
    [
        ([], False, False),
        ([], True, True),
        (["cluster.reuse_processes=true"], False, True),
        (["cluster.reuse_processes=true", "workers=2"], False, False),
        (["workers=2"], True, False),
    ],
)
def test_only_single_worker_trials_and_opted_in_runs_bypass_ray_train(tmp_path, overrides, is_tuning, expected):
    experiment = make_experiment(tmp_path, *overrides, is_tuning=is_tuning)
    assert experiment.trains_in_trial_process == expected
    assert ("CPU" in experiment.get_trial_resources(RUN_CONFIG).required_resources) == expected


@pytest.mark.parametrize(("is_retryable", "expected_attempts"), [(True, 3), (False, 1)])
def test_stock_torch_trainer_is_retried_and_its_failure_reported(
    tmp_path, tune_reports, is_retryable, expected_attempts
):
    error = make_group_error(WorkerError(RunFailure("ValueError: bad input", "the traceback", is_retryable)))
    with (
        mock.patch("tabjepa.runner.ray.train.TuneReportCallback", ray.train.UserCallback),
        mock.patch.object(TorchTrainer, "fit", autospec=True, side_effect=error) as fit,
    ):
        tune.run_trial(RUN_CONFIG, make_experiment(tmp_path, "cluster.retries=2"))
    assert [type(call.args[0]) for call in fit.call_args_list] == [TorchTrainer] * expected_attempts
    assert tune_reports == [{"failure_summary": "ValueError: bad input", "failure_details": "the traceback"}]


def test_dead_worker_is_identified_by_type_and_not_by_message():
    failure = RunFailure("RuntimeError: a worker died unexpectedly")
    worker_error = pickle.loads(pickle.dumps(WorkerError(failure)))
    assert identify_failure(make_group_error(worker_error)) == failure
    assert identify_failure(make_group_error(worker_error, RuntimeError())).summary == KILLED_FAILURE.summary


def test_exception_in_reused_process_is_reported_and_raised_for_retry(tmp_path, tune_reports):
    experiment = make_experiment(tmp_path, "cluster.reuse_processes=true")
    with mock.patch.object(worker, "train_run", side_effect=ValueError("bad input")), pytest.raises(RunError):
        tune.run_trial(RUN_CONFIG, experiment)
    (report,) = tune_reports
    assert report["failure_summary"] == "ValueError: bad input"
    assert report["failure_details"].startswith("Traceback")


def test_trial_on_unusable_gpu_reports_node_and_cause_without_retry(tmp_path, tune_reports):
    experiment = make_experiment(tmp_path, "cluster.reuse_processes=true", on_gpu=True)
    with mock.patch.object(worker, "detect_gpus", return_value=GpuInventory(skip_reasons=(OLD_DRIVER,))):
        tune.run_trial(RUN_CONFIG, experiment)
    (report,) = tune_reports
    assert "node 127.0.0.1" in report["failure_summary"]
    assert OLD_DRIVER in report["failure_summary"]


@pytest.mark.parametrize(
    ("report", "expected"),
    [({"failure_summary": "a", "failure_details": "b"}, RunFailure("a", "b")), ({"step": 4}, KILLED_FAILURE)],
)
def test_searcher_passes_reported_failure_or_process_death_to_scheduler(report, expected):
    scheduler = mock.Mock(is_finished=False)
    searcher = tune.SchedulerSearcher(scheduler, lease=mock.Mock(), batch_provider=mock.Mock())
    searcher.suggest("trial")
    searcher.on_trial_result("trial", report)
    searcher.on_trial_complete("trial", error=True)
    scheduler.finish_run.assert_called_once_with(scheduler.start_next_run.return_value, expected)


def test_searcher_aborts_without_recording_after_lease_is_lost(tmp_path):
    scheduler = mock.Mock(is_finished=False)
    lost_lease = Lease(Location.from_address(tmp_path / "missing.json"))
    searcher = tune.SchedulerSearcher(scheduler, lost_lease, batch_provider=mock.Mock())
    searcher.suggest("trial")
    with pytest.raises(LeaseLostError):
        searcher.on_trial_complete("trial", error=True)
    assert isinstance(searcher.error, LeaseLostError)
    scheduler.finish_run.assert_not_called()


def test_validation_reports_are_complete_and_rate_limited():
    validations = [{"step": step, "seconds": 2.0 * step, "value_mse": 1 / step} for step in range(1, 8)]
    reports = []
    reporter = worker.ValidationReporter(reports.append)
    for validation in validations:
        reporter(validation)
    assert reports == [validations[2], validations[5]]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_process_group_gets_timeout_and_device_id(on_gpu):
    gpu = torch.device("cuda", 1)
    context = mock.Mock(get_world_rank=lambda: 1, get_world_size=lambda: 2)
    with (
        mock.patch("ray.train.get_context", return_value=context),
        mock.patch("ray.train.torch.get_device", return_value=gpu),
        mock.patch("torch.cuda.set_device"),
        mock.patch.object(worker, "detect_gpus", return_value=GpuInventory((0, 1))),
        mock.patch.object(worker, "broadcast_from_rank_zero", side_effect=lambda path: path),
        mock.patch("torch.distributed.init_process_group") as init_process_group,
    ):
        worker.join_worker_group(on_gpu)
    assert init_process_group.call_args.kwargs["timeout"] == timedelta(minutes=30)
    assert init_process_group.call_args.kwargs["device_id"] == (gpu if on_gpu else None)


@pytest.mark.parametrize(
    ("usable_indices", "visible_devices", "expected"),
    [
        ((), None, (0, None, False)),
        ((0,), None, (1, None, True)),
        ((1,), None, (1, "1", True)),
        ((0, 2), "4,5,7", (2, "4,7", True)),
    ],
)
def test_private_ray_gets_only_usable_gpus(monkeypatch, usable_indices, visible_devices, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    for module in (allocation, cluster):
        monkeypatch.setattr(module, "detect_gpus", lambda: GpuInventory(usable_indices))
    original_environment = dict(os.environ)
    with mock.patch("ray.init") as init, cluster.connect_for_study(load_study(SMOKE_STUDY, ["compute.device=auto"])):
        options = init.call_args.kwargs
        assert (options["num_gpus"], os.getenv("CUDA_VISIBLE_DEVICES"), options["include_dashboard"]) == expected
    assert dict(os.environ) == original_environment


def test_private_ray_start_is_retried_and_error_suggests_local(tmp_path):
    timeout_error = Exception("The current node timed out during startup.")
    with mock.patch("ray.init", side_effect=timeout_error), mock.patch.dict(os.environ):
        result = run_cli("run", SMOKE_STUDY, "--out", tmp_path / "out")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert ["retrying" in line for line in result.stderr.splitlines()] == [True, True, False]
    assert "timed out during startup" in result.stderr
    assert "--local" in result.stderr
