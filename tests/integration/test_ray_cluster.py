"""Studies on a real Ray cluster of a head and two one-CPU nodes, with a real MLflow server."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mlflow import MlflowClient

from tabjepa.model.checkpoint import load_checkpoint
from tabjepa.telemetry import NO_TELEMETRY_VARIABLES
from tests.support.helpers import (
    EXAMPLES_DIRECTORY,
    SMOKE_STUDY,
    kill_at_write,
    run_cli,
    run_local_study,
    write_study_file,
)
from tests.support.outcomes import read_history, read_last_step, read_outcome
from tests.support.processes import build_run_command, wait_until
from tests.support.servers import MlflowServer, RayCluster

pytestmark = pytest.mark.ray
SINGLE_FP32_ARM = (
    "arms.ds=false",
    "precision=fp32",
    "stop.patience=999",
    "scoring.baselines=[]",
    "validation.batches=1",
)
# For tests that are not about Ray Train, whose processes take many seconds to start.
REUSE_PROCESSES = "cluster.reuse_processes=true"
PRINT_TASK_ENVIRONMENT = """
import json, os, ray
from tabjepa.runner.ray.cluster import connect_for_tasks

@ray.remote
def get_environment():
    return dict(os.environ), ray.get_runtime_context().runtime_env["env_vars"]

with connect_for_tasks():
    environment, job_variables = ray.get(get_environment.remote())
print(json.dumps([environment.get("CUDA_VISIBLE_DEVICES"), job_variables]))
"""
FREEZE_ONLY_PRIOR_ACTOR = """
import os, signal, ray
from tabjepa.components.spec import collect_resources
from tabjepa.prior.sampling import BatchKey, make_packed_batch
from tabjepa.prior.settings import PriorSettings
from tabjepa.randomness import Stream
from tabjepa.runner.ray import prior_actors
from tabjepa.runner.ray.cluster import connect_for_tasks

key = BatchKey(PriorSettings(name="scm", batch_size=1, rows=(16, 16), features=(2, 2)), Stream(0), 1)
with connect_for_tasks():
    pool = prior_actors.PriorActorPool(1, 0, collect_resources(key), needs_tabicl=False)
    actor = pool.generate_batch(key).actor
    os.kill(ray.get(actor.__ray_call__.remote(lambda self: os.getpid())), signal.SIGSTOP)
    prior_actors.MIN_HANG_SECONDS = 2
    assert pool.generate_batch(key).read_batch() == make_packed_batch(key)
    assert pool.restart_count >= 1
"""


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    with MlflowServer(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(mlflow_server):
    with RayCluster() as cluster:
        cluster.add_node(cpus=1)
        cluster.add_node(cpus=1)
        mlflow_server.wait_until_ready()
        yield cluster


@pytest.fixture
def start_driver(cluster, mlflow_server):
    """Return a function that starts the smoke study on the cluster. Its process is killed after the test."""
    drivers = []

    def start_process(output_directory, *overrides):
        command = build_run_command("smoke.yaml", output_directory, *overrides, f"tracking.uri={mlflow_server.uri}")
        driver = subprocess.Popen(command, env=cluster.driver_environment, stderr=subprocess.PIPE, text=True)
        drivers.append(driver)
        return driver

    yield start_process
    for driver in drivers:
        driver.kill()
        driver.communicate()


def format_overrides(overrides):
    return [f"--set={override}" for override in overrides]


def run_smoke_locally(output_directory, *overrides):
    """Run the smoke study with --local, and return the directory of its jepa run."""
    result = run_cli("run", SMOKE_STUDY, "--out", output_directory, "--local", *format_overrides(overrides))
    assert result.exit_code == 0, result.stderr
    return output_directory / "jepa/seed-0"


def search_mlflow_runs(client, experiment_name, filter_string=""):
    experiment_id = client.get_experiment_by_name(experiment_name).experiment_id
    return client.search_runs([experiment_id], filter_string)


def read_starts(run_directory):
    return json.loads((run_directory / "run.json").read_text())["starts"]


def assert_histories_close(actual, expected, tolerance):
    assert [row["step"] for row in actual] == [row["step"] for row in expected]
    for name in ("train_value_loss", "train_latent_loss", "value_mse", "latent_loss"):
        assert [row[name] for row in actual] == pytest.approx([row[name] for row in expected], abs=tolerance)


def test_submitted_study_matches_local_in_mlflow_and_diverging_arm_fails_alone(
    cluster, mlflow_server, finished_study, tmp_path
):
    overrides = [
        f"tracking.uri={mlflow_server.uri}",
        "tracking.experiment=submitted",
        "arms.wild.optimizer.learning_rate=1e30",
        "checkpoints.score_every=20",
        REUSE_PROCESSES,
    ]
    command = ["tabjepa", "run", "jobs/smoke.yaml", "--out", str(tmp_path), *format_overrides(overrides)]
    job = cluster.run_job_command("submit", "--working-dir", ".", "--", *command)
    assert job.returncode == 1
    assert "1 of 3 runs failed: wild/seed-0" in job.stdout, job.stdout + job.stderr
    assert "(32 batches generated" in job.stdout

    client = MlflowClient(mlflow_server.uri)
    runs = {run.info.run_name: run for run in search_mlflow_runs(client, "submitted")}
    statuses = {name: run.info.status for name, run in runs.items()}
    assert statuses == {"smoke": "FAILED", "ds/seed-0": "FINISHED", "jepa/seed-0": "FINISHED", "wild/seed-0": "FAILED"}
    assert runs["wild/seed-0"].data.tags["stop_reason"] == "divergence"
    for name in ("ds/seed-0", "jepa/seed-0"):
        run_id = runs[name].info.run_id
        expected = read_outcome(finished_study / name)
        assert read_outcome(tmp_path / name) == expected
        tracked_history = [(metric.step, metric.value) for metric in client.get_metric_history(run_id, "value_mse")]
        assert tracked_history == [(row["step"], row["value_mse"]) for row in expected["history"]]
        assert sorted(metric.step for metric in client.get_metric_history(run_id, "suite/accuracy")) == [20, 30]
        weights_file = Path(client.download_artifacts(run_id, "final/model.safetensors", tmp_path))
        assert weights_file.read_bytes() == expected["final"]


def test_job_requires_token_and_persistent_output_directory(cluster, monkeypatch):
    command = ["submit", "--working-dir", ".", "--", "tabjepa", "run", "jobs/smoke.yaml", "--out", "runs/lost"]
    assert "uploaded working directory" in cluster.run_job_command(*command).stdout
    monkeypatch.setitem(cluster.environment, "RAY_AUTH_TOKEN", "0" * 32)
    rejected_job = cluster.run_job_command(*command)
    assert rejected_job.returncode != 0
    assert "token" in rejected_job.stderr.lower()


def test_study_that_cannot_fit_is_rejected_before_any_write(start_driver, tmp_path):
    driver = start_driver(tmp_path / "out", "workers=3")
    _, log = driver.communicate(timeout=120)
    assert "the cluster has room for 2" in log
    assert (driver.returncode, list(tmp_path.iterdir())) == (2, [])


def test_two_workers_on_two_nodes_match_one_worker_and_resume_on_one(cluster, start_driver, tmp_path):
    overrides = (*SINGLE_FP32_ARM, "stop.max_steps=90", "stop.every=1")
    run_directory = tmp_path / "ray/jepa/seed-0"
    driver = start_driver(tmp_path / "ray", *overrides, "workers=2")
    wait_until(lambda: read_last_step(run_directory) >= 10, "step 10")
    assert len({actor.node.pid for actor in cluster.find_actors("RayTrainWorker")}) == 2
    wait_until(lambda: read_last_step(run_directory) >= 50, "step 50")
    driver.send_signal(signal.SIGTERM)
    assert driver.wait(timeout=60) == 130

    two_worker_history = read_history(run_directory)
    expected = read_history(run_smoke_locally(tmp_path / "local", *overrides))
    assert_histories_close(two_worker_history[:50], expected[:50], 1e-4)
    assert len(two_worker_history) < 90

    run_smoke_locally(tmp_path / "ray", *overrides)
    assert read_history(run_directory)[:50] == two_worker_history[:50]
    assert_histories_close(read_history(run_directory), expected, 1e-4)
    assert [start["workers"] for start in read_starts(run_directory)] == [2, 1]


def test_run_survives_dead_and_frozen_prior_actors_and_corrupt_cache(cluster, start_driver, tmp_path):
    overrides = (
        *SINGLE_FP32_ARM,
        "stop.max_steps=120",
        "cluster.prior_actors=3",
        "cluster.concurrent_runs=1",
        "prior.reuse=2",
        "arms.later.like=jepa",
        REUSE_PROCESSES,
    )
    run_directory = tmp_path / "ray/jepa/seed-0"
    driver = start_driver(tmp_path / "ray", *overrides)
    wait_until(lambda: read_last_step(run_directory) >= 20, "step 20")
    killed_actor, frozen_actor, _ = cluster.find_actors("PriorActor")
    killed_actor.process.kill()
    frozen_actor.process.suspend()
    for file in (tmp_path / "ray/_tables").rglob("*.npz"):
        file.write_bytes(b"")  # the second arm reads these
    wait_until(lambda: read_last_step(run_directory) >= 100, "training without two actors", timeout_seconds=60)
    _, log = driver.communicate(timeout=200)
    assert driver.returncode == 0, log
    assert "Prior actors: 1 restart(s)" in log
    expected = read_outcome(run_smoke_locally(tmp_path / "local", *overrides, "arms.later=false"))
    assert read_outcome(run_directory) == read_outcome(tmp_path / "ray/later/seed-0") == expected


def test_hung_prior_actor_is_restarted(cluster):
    command = [sys.executable, "-c", FREEZE_ONLY_PRIOR_ACTOR]
    process = subprocess.run(command, env=cluster.driver_environment, capture_output=True, text=True, timeout=180)
    assert process.returncode == 0, process.stderr


def test_single_worker_run_with_custom_components_survives_dead_ray_train_worker(cluster, mlflow_server, tmp_path):
    working_directory = shutil.copytree(EXAMPLES_DIRECTORY, tmp_path / "project")
    custom_arm = {
        "prior": {"name": "prior.py:table"},
        "masking": {"policies": ["mask.py:gappy_rows"]},
        "objective": {"terms": {"distance": "loss.py:distance"}},
        "optimizer": {"name": "optimizer.py:Signum"},
        "model": {"block": "block.py:ParallelBlock"},
    }
    study_file = write_study_file(
        working_directory,
        {"custom": custom_arm},
        stop={"every": 10, "max_steps": 200},
        tracking={"uri": mlflow_server.uri, "experiment": "custom"},
        scoring={"baselines": ["baseline.py:neighbours"]},
    )
    assert run_local_study(study_file, output_directory=tmp_path / "local").exit_code == 0

    run_directory = tmp_path / "ray/custom/seed-0"
    command = ["tabjepa", "run", study_file.name, "--out", str(tmp_path / "ray")]
    with ThreadPoolExecutor() as executor:
        job = executor.submit(
            cluster.run_job_command, "submit", "--working-dir", str(working_directory), "--", *command
        )
        wait_until(lambda: read_last_step(run_directory) >= 10 or job.done(), "step 10")
        (worker,) = cluster.find_actors("RayTrainWorker")
        worker.process.kill()
    assert job.result().returncode == 0, job.result().stdout
    assert len(read_starts(run_directory)) == 2
    assert read_outcome(run_directory) == read_outcome(tmp_path / "local/custom/seed-0")

    client = MlflowClient(mlflow_server.uri)
    (tracked_run,) = search_mlflow_runs(client, "custom", "tags.arm = 'custom'")
    assert {"distance_loss", "suite/accuracy"} <= tracked_run.data.metrics.keys()
    load_checkpoint(client.download_artifacts(tracked_run.info.run_id, "final", tmp_path), trust_code=True)


def test_killed_search_resumes_on_ray_with_local_winner_and_trials_in_mlflow(cluster, mlflow_server, tmp_path):
    learning_rates = [1e-6, 0.01, 1e-4]
    study_file = write_study_file(
        tmp_path,
        {"a": {}},
        search={"optimizer.learning_rate": learning_rates},
        tracking={"uri": mlflow_server.uri, "experiment": "tuned"},
        stop={"every": 5, "max_steps": 14},
    )
    assert run_local_study(study_file, output_directory=tmp_path / "local").exit_code == 0
    with kill_at_write(2, "result.json"):  # in the last trial of the first round
        run_local_study(study_file, output_directory=tmp_path / "ray")
    command = build_run_command(study_file, tmp_path / "ray", REUSE_PROCESSES)
    process = subprocess.run(command, env=cluster.driver_environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    expected_rounds = (tmp_path / "local/_tuning/rounds.json").read_text()
    assert (tmp_path / "ray/_tuning/rounds.json").read_text() == expected_rounds
    assert read_outcome(tmp_path / "ray/a/seed-0") == read_outcome(tmp_path / "local/a/seed-0")

    client = MlflowClient(mlflow_server.uri)
    runs = {run.data.tags["arm"]: run for run in search_mlflow_runs(client, "tuned") if "arm" in run.data.tags}
    last_steps = {arm: client.get_metric_history(run.info.run_id, "value_mse")[-1].step for arm, run in runs.items()}
    last_round = json.loads(expected_rounds)["a"][-1]
    assert last_steps == {"a": 14} | {f"a.{trial}": 14 if trial in last_round else 7 for trial in "012"}
    best_trial = int(min(last_round, key=lambda trial: last_round[trial]["figure"]))
    assert float(runs["a"].data.params["optimizer.learning_rate"]) == learning_rates[best_trial]


def test_task_has_telemetry_disabled_and_sees_no_unreserved_gpu(cluster):
    command = [sys.executable, "-c", PRINT_TASK_ENVIRONMENT]
    process = subprocess.run(command, env=cluster.driver_environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    visible_devices, job_variables = json.loads(process.stdout)
    assert visible_devices == ""
    assert NO_TELEMETRY_VARIABLES.items() <= job_variables.items()


def test_finished_study_needs_no_cluster(study_copy, mlflow_server):
    overrides = ("checkpoints={snapshot_every: 10, score_every: 20}", f"tracking.uri={mlflow_server.uri}")
    environment = os.environ | {"RAY_ADDRESS": "http://127.0.0.1:1"}  # an input error, if it is used
    command = build_run_command("smoke.yaml", study_copy, *overrides)
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Report: " in process.stdout


# Last, because its resource request stays pending in Ray for a while.
def test_study_requests_declared_gpu_node_and_logs_that_it_waits(start_driver, tmp_path):
    overrides = ("arms.jepa=false", "scoring.baselines=[]", "cluster.nodes=[{cpus: 8, gpus: 1}]")
    driver = start_driver(tmp_path, *overrides, "compute.gpu_share=0.25")
    timeout = threading.Timer(120, driver.kill)
    timeout.start()
    message = next((line for line in driver.stderr if "Waiting for resources" in line), "")
    timeout.cancel()
    assert "a worker with 1 CPU(s) and 0.25 GPU(s); the cluster has 3 node(s) with 2 CPUs and 0 GPUs" in message
