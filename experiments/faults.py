"""Inject one fault after another into a two-worker study, and check that each run equals a fault-free run.

Usage: python -m experiments.faults [FAULT...]

The fault `fill_disk` mounts a small tmpfs, which requires root.
"""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tabjepa.storage import TEMPORARY_SUFFIX
from tabjepa.telemetry import disable_telemetry
from tests.support.outcomes import read_history, read_last_step, read_outcome
from tests.support.processes import build_run_command, kill_process_tree, wait_until
from tests.support.servers import ActorProcess, MlflowServer, RayCluster

STEP_COUNT = 240
FAULT_STEP = 40
WORKER_COUNT = 2
OVERRIDES = (
    "arms.ds=false",
    f"workers={WORKER_COUNT}",
    f"stop.max_steps={STEP_COUNT}",
    "stop.every=20",
    "stop.patience=99",
    "checkpoints.resume_every=7",
    "scoring.baselines=[]",
)
WORKER_CLASS_NAME = "RayTrainWorker"
TEMPORARY_FILE_PATTERN = f"*{TEMPORARY_SUFFIX}"
DRIVER_TIMEOUT_SECONDS = 400
LOG_TAIL_CHARACTERS = 3_000
TRUNCATED_SIZE_BYTES = 100_000


class StudyHarness:
    """Submits one study to a cluster, and checks its progress.

    Attributes:
        driver: The process of the latest submission.
        cleanups: Callbacks that run when the scenario ends.
    """

    driver: subprocess.Popen[bytes]

    def __init__(self, name: str, study_directory: Path, cluster: RayCluster, mlflow: MlflowServer) -> None:
        self.name = name
        self.study_directory = study_directory
        self.cluster = cluster
        self.mlflow = mlflow
        self.run_directory = study_directory / "jepa/seed-0"
        self.log_file = study_directory.with_suffix(".log")
        self.submission_count = 0
        self.cleanups = contextlib.ExitStack()
        tracking = (f"tracking.uri={mlflow.uri}", f"tracking.experiment={name}", "tracking.final_wait=5")
        self.command = build_run_command("smoke.yaml", study_directory, *OVERRIDES, *tracking)

    def submit_study(self) -> None:
        """Start a driver, without waiting for it."""
        self.submission_count += 1
        with self.log_file.open("ab") as log:
            self.driver = subprocess.Popen(self.command, env=self.cluster.driver_environment, stdout=log, stderr=log)
        self.cleanups.callback(self.driver.kill)

    def start_training(self) -> None:
        """Submit the study, and wait until its run has passed FAULT_STEP."""
        self.submit_study()
        wait_until(
            lambda: read_last_step(self.run_directory) >= FAULT_STEP or self.driver.poll() is not None,
            f"step {FAULT_STEP}",
        )
        is_running = read_last_step(self.run_directory) < STEP_COUNT and self.driver.poll() is None
        self.assert_true(is_running, "the study ended before the fault")

    def resume_study(self) -> None:
        """Submit the interrupted study again, and wait until it succeeds."""
        self.assert_true(not (self.run_directory / "result.json").exists(), "the fault did not stop the study")
        self.submit_study()
        self.wait_for_exit_code(0)

    def wait_for_exit_code(self, expected: int) -> None:
        """Wait for the driver to exit, and check its exit code."""
        exit_code = self.driver.wait(timeout=DRIVER_TIMEOUT_SECONDS)
        self.assert_true(exit_code == expected, f"expected exit code {expected}, got {exit_code}")

    def find_actor(self, class_name: str) -> ActorProcess:
        """Return a live actor whose class name starts with `class_name`."""
        actors = self.cluster.find_actors(class_name)
        self.assert_true(bool(actors), f"found no actor of class {class_name}")
        return actors[0]

    def fetch_tracked_history(self) -> list[tuple[int, float]]:
        """Return the step and `value_mse` of each validation that MLflow has stored."""
        from mlflow import MlflowClient  # reads its telemetry settings on import, so after disable_telemetry

        client = MlflowClient(self.mlflow.uri)
        experiment = client.get_experiment_by_name(self.name)
        if experiment is None:
            return []
        runs = client.search_runs([experiment.experiment_id], "tags.arm = 'jepa'")
        metrics = [metric for run in runs for metric in client.get_metric_history(run.info.run_id, "value_mse")]
        return sorted((metric.step, metric.value) for metric in metrics)

    def assert_logged(self, pattern: str) -> None:
        """Check that the output of the drivers matches the regular expression `pattern`."""
        is_logged = re.search(pattern, self.log_file.read_text()) is not None
        self.assert_true(is_logged, f"the log does not match {pattern!r}")

    def assert_true(self, condition: bool, message: str) -> None:
        """Raise an AssertionError with `message` and the end of the log, unless `condition` is true."""
        if not condition:
            raise AssertionError(f"{self.name}: {message}\n{self.log_file.read_text()[-LOG_TAIL_CHARACTERS:]}")


Scenario = Callable[[StudyHarness], None]


class ScenarioResult(NamedTuple):
    """The weights and history of a scenario's run, and the number of submissions that it took."""

    outcome: dict[str, object]
    submission_count: int


def run_without_fault(harness: StudyHarness) -> None:
    harness.start_training()
    node_pids = {worker.node.pid for worker in harness.cluster.find_actors(WORKER_CLASS_NAME)}
    harness.assert_true(len(node_pids) == WORKER_COUNT, f"the workers run on {len(node_pids)} node(s)")
    harness.wait_for_exit_code(0)


def kill_worker(harness: StudyHarness) -> None:
    harness.start_training()
    harness.find_actor(WORKER_CLASS_NAME).process.kill()
    harness.wait_for_exit_code(0)


def kill_prior_actor(harness: StudyHarness) -> None:
    harness.start_training()
    harness.find_actor("PriorActor").process.kill()
    harness.wait_for_exit_code(0)
    harness.assert_logged(r"Prior actors: 1 restart\(s\)")


def freeze_prior_actor(harness: StudyHarness) -> None:
    harness.start_training()
    harness.find_actor("PriorActor").process.suspend()
    harness.wait_for_exit_code(0)
    harness.assert_logged(r"[1-9]\d* slow request")


def kill_batch_provider(harness: StudyHarness) -> None:
    harness.start_training()
    harness.find_actor("BatchProviderActor").process.kill()
    harness.wait_for_exit_code(0)


def kill_trial(harness: StudyHarness) -> None:
    harness.start_training()
    harness.find_actor("ImplicitFunc").process.kill()  # Tune's wrapper of a function trainable
    harness.wait_for_exit_code(0)


def kill_node(harness: StudyHarness) -> None:
    harness.start_training()
    kill_process_tree(harness.find_actor(WORKER_CLASS_NAME).node.pid)
    harness.cluster.add_node(cpus=1)
    harness.wait_for_exit_code(0)


def kill_driver(harness: StudyHarness) -> None:
    harness.start_training()
    harness.driver.kill()
    harness.resume_study()


def kill_driver_in_mid_checkpoint(harness: StudyHarness) -> None:
    harness.start_training()
    workers = [actor.process for actor in harness.cluster.find_actors(WORKER_CLASS_NAME)]

    def is_writing() -> bool:
        return any((harness.run_directory / "resume").glob(TEMPORARY_FILE_PATTERN))

    def suspend_during_write() -> bool:
        if not is_writing():
            return False
        for worker in workers:
            worker.suspend()
        time.sleep(0.05)  # the signal is asynchronous, so the write may still complete
        if is_writing():
            return True
        for worker in workers:
            worker.resume()
        return False

    wait_until(suspend_during_write, "a partially written resume state", timeout_seconds=60, interval_seconds=0.0005)
    for process in (harness.driver, *workers):
        process.kill()
    harness.resume_study()
    temporary_files = list(harness.study_directory.rglob(TEMPORARY_FILE_PATTERN))
    harness.assert_true(not temporary_files, f"temporary files remain: {temporary_files}")


def interrupt_driver(harness: StudyHarness) -> None:
    harness.start_training()
    harness.driver.send_signal(signal.SIGINT)
    harness.wait_for_exit_code(128 + signal.SIGINT)
    harness.resume_study()


def stop_job(harness: StudyHarness) -> None:
    options = ["--no-wait", f"--submission-id={harness.name}"]
    submission = harness.cluster.run_job_command("submit", *options, "--", *harness.command)
    harness.log_file.write_text(submission.stdout + submission.stderr)
    harness.submission_count += 1
    wait_until(lambda: read_last_step(harness.run_directory) > 0, "the first validation")
    stop = harness.cluster.run_job_command("stop", harness.name)
    harness.assert_true(stop.returncode == 0, f"ray job stop failed: {stop.stderr}")
    harness.resume_study()


def kill_mlflow(harness: StudyHarness) -> None:
    harness.start_training()
    wait_until(harness.fetch_tracked_history, "the first metrics in MLflow", interval_seconds=0.2)
    harness.mlflow.kill_process()
    harness.wait_for_exit_code(0)
    harness.assert_logged("MLflow is behind")
    harness.mlflow.start_process()
    harness.mlflow.wait_until_ready()
    harness.submit_study()
    harness.wait_for_exit_code(0)


def truncate_resume_state(harness: StudyHarness) -> None:
    harness.start_training()
    harness.driver.kill()
    wait_until(lambda: not harness.cluster.find_actors(WORKER_CLASS_NAME), "the workers to exit")
    latest_file = max((harness.run_directory / "resume").glob("*.safetensors"))
    latest_file.write_bytes(latest_file.read_bytes()[:TRUNCATED_SIZE_BYTES])
    harness.resume_study()


def fill_disk(harness: StudyHarness) -> None:
    mount_point = harness.study_directory
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", mount_point], check=True)
    harness.cleanups.callback(subprocess.run, ["umount", "--lazy", mount_point], check=True)
    harness.start_training()
    padding_file = mount_point / "padding"
    with contextlib.suppress(OSError), padding_file.open("wb", buffering=0) as padding:
        while True:
            padding.write(bytes(4096))
    harness.wait_for_exit_code(1)
    harness.assert_logged("No space left on device")
    padding_file.unlink()
    harness.resume_study()


FAULTS: dict[str, Scenario] = {
    "kill_worker": kill_worker,
    "kill_prior_actor": kill_prior_actor,
    "freeze_prior_actor": freeze_prior_actor,
    "kill_supply_actor": kill_batch_provider,
    "kill_trial": kill_trial,
    "kill_node": kill_node,
    "kill_driver": kill_driver,
    "kill_driver_in_mid_checkpoint": kill_driver_in_mid_checkpoint,
    "interrupt_driver": interrupt_driver,
    "stop_job": stop_job,
    "kill_mlflow": kill_mlflow,
    "truncate_resume_state": truncate_resume_state,
    "fill_disk": fill_disk,
}


def run_scenario(scenario: Scenario, directory: Path, cluster: RayCluster, mlflow: MlflowServer) -> ScenarioResult:
    """Run `scenario` on a new study under `directory`, and check that MLflow ends up with the run's history."""
    name = scenario.__name__
    harness = StudyHarness(name, directory / name, cluster, mlflow)
    with harness.cleanups:
        scenario(harness)
        stored_history = [(row["step"], row["value_mse"]) for row in read_history(harness.run_directory)]
        is_synced = harness.fetch_tracked_history() == stored_history
        harness.assert_true(is_synced, "MLflow's history differs from metrics.jsonl")
        return ScenarioResult(read_outcome(harness.run_directory), harness.submission_count)


def main(fault_names: list[str]) -> None:
    disable_telemetry()
    for name in fault_names:
        if name not in FAULTS:
            sys.exit(f"Unknown fault {name!r}. Choose from: {', '.join(FAULTS)}")
    failure_count = 0
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        MlflowServer(Path(temp_directory, "mlflow")) as mlflow,
        RayCluster() as cluster,
    ):
        for _ in range(WORKER_COUNT):
            cluster.add_node(cpus=1)
        mlflow.wait_until_ready()
        expected = run_scenario(run_without_fault, Path(temp_directory), cluster, mlflow).outcome
        for name in fault_names or FAULTS:
            start_time = time.monotonic()
            try:
                result = run_scenario(FAULTS[name], Path(temp_directory), cluster, mlflow)
            except (AssertionError, TimeoutError, subprocess.SubprocessError) as error:
                is_identical = False
                status = f"FAILED: {error}"
            else:
                is_identical = result.outcome == expected
                status = f"{'identical' if is_identical else 'DIFFERENT'} after {result.submission_count} submission(s)"
            if not is_identical:
                failure_count += 1
            print(f"{name}: {status} ({time.monotonic() - start_time:.0f} s)", flush=True)
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
