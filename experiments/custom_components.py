"""Run the example components as a user would, and check that a killed study resumes to identical results.

Usage: python -m experiments.custom_components

The study is submitted with `ray job submit` to two nodes, from a wheel and a directory outside the checkout.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tabjepa.telemetry import disable_telemetry
from tests.support.outcomes import read_last_step, read_outcome
from tests.support.processes import REPOSITORY_ROOT, find_processes_by_title, wait_until
from tests.support.servers import MlflowServer, RayCluster

WORKER_COUNT = 2
OVERRIDES = [
    f"workers={WORKER_COUNT}",
    "seeds=[0]",
    "stop={every: 10, max_steps: 100, patience: 99}",
    "validation.batches=2",
]
KILLED_RUN = "own-block/seed-0"  # its dropout makes resuming depend on the random state
KILL_STEP = 20
KILL_TIMEOUT_SECONDS = 900
JOB_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Deployment:
    """The servers, the installed wheel, and the copy of examples/ from which studies are submitted."""

    cluster: RayCluster
    mlflow: MlflowServer
    site_packages: Path
    working_directory: Path

    @property
    def executable(self) -> Path:
        """The wheel's `tabjepa` command."""
        return self.site_packages / "bin/tabjepa"

    def submit_study(self, study_directory: Path, *job_options: str) -> None:
        """Submit all.yaml as a Ray job. Its MLflow experiment has the name of `study_directory`."""
        overrides = [*OVERRIDES, f"tracking.uri={self.mlflow.uri}", f"tracking.experiment={study_directory.name}"]
        command = [str(self.executable), "run", "all.yaml", "--out", str(study_directory)]
        command += [f"--set={override}" for override in overrides]
        runtime_environment = json.dumps({"env_vars": {"PYTHONPATH": str(self.site_packages)}})
        options = ["--working-dir", str(self.working_directory), "--runtime-env-json", runtime_environment]
        job = self.cluster.run_job_command(
            "submit", *options, *job_options, "--", *command, timeout_seconds=JOB_TIMEOUT_SECONDS
        )
        assert job.returncode == 0, job.stdout + job.stderr

    def kill_driver_and_workers(self) -> None:
        """Send SIGKILL to the running study's driver and training workers."""
        title = f"{sys.executable} {self.executable}"
        drivers = [process for node in self.cluster.nodes for process in find_processes_by_title(node.pid, title)]
        assert drivers, f"no process is titled {title!r}"
        workers = [actor.process for actor in self.cluster.find_actors("RayTrainWorker")]
        for process in drivers + workers:
            process.kill()

    def fetch_metrics(self, experiment_name: str) -> dict[str, dict[str, float]]:
        """Return the latest metrics of each run of an MLflow experiment, by the run's name."""
        from mlflow import MlflowClient  # reads its telemetry settings on import, so after disable_telemetry

        client = MlflowClient(self.mlflow.uri)
        experiment = client.get_experiment_by_name(experiment_name)
        return {run.info.run_name: run.data.metrics for run in client.search_runs([experiment.experiment_id])}


def install_wheel(directory: Path) -> Path:
    """Build this checkout's wheel and install it without dependencies, and return the directory for PYTHONPATH."""
    source_directory = directory / "source"
    site_packages = directory / "site-packages"
    ignore = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    shutil.copytree(REPOSITORY_ROOT, source_directory, symlinks=True, ignore=ignore)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", directory, source_directory], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site_packages, *directory.glob("*.whl")], check=True)
    shutil.rmtree(source_directory)
    return site_packages


def run_interrupted_study(deployment: Deployment, study_directory: Path) -> None:
    """Submit the study, kill it during KILLED_RUN, and submit it again."""
    run_directory = study_directory / KILLED_RUN
    deployment.submit_study(study_directory, "--no-wait")
    wait_until(
        lambda: read_last_step(run_directory) >= KILL_STEP,
        f"step {KILL_STEP} of {KILLED_RUN}",
        timeout_seconds=KILL_TIMEOUT_SECONDS,
    )
    deployment.kill_driver_and_workers()
    print(f"Killed the driver and the workers after step {read_last_step(run_directory)} of {KILLED_RUN}.")
    assert not (run_directory / "result.json").exists(), f"{KILLED_RUN} finished before it was killed"
    deployment.submit_study(study_directory)


def check_results(deployment: Deployment, study_directory: Path, reference_directory: Path) -> None:
    """Check that each run equals the reference, that it ran from the wheel, and that MLflow has its metrics."""
    metrics_by_run = deployment.fetch_metrics(study_directory.name)
    for run_directory in sorted(study_directory.glob("*/seed-0")):
        name = f"{run_directory.parent.name}/seed-0"
        starts = json.loads((run_directory / "run.json").read_text())["starts"]
        is_identical = read_outcome(run_directory) == read_outcome(reference_directory / name)
        accuracy = metrics_by_run[name]["suite/accuracy"]
        print(f"{name:22} {len(starts)} start(s), identical: {is_identical}, accuracy: {accuracy:.3f}")
        assert is_identical
        # A wheel records no commit, whereas the checkout would.
        assert {(start["workers"], start["code"]["commit"]) for start in starts} == {(WORKER_COUNT, None)}
    assert "distance_loss" in metrics_by_run["own-loss/seed-0"]
    assert any("neighbours" in metric for metric in metrics_by_run["all"])


def main() -> None:
    disable_telemetry()
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        site_packages = install_wheel(directory)
        working_directory = shutil.copytree(REPOSITORY_ROOT / "examples", directory / "project")
        with MlflowServer(directory / "mlflow") as mlflow, RayCluster() as cluster:
            for _ in range(WORKER_COUNT):
                cluster.add_node(cpus=1)
            mlflow.wait_until_ready()
            deployment = Deployment(cluster, mlflow, site_packages, working_directory)
            deployment.submit_study(directory / "reference")
            run_interrupted_study(deployment, directory / "interrupted")
            check_results(deployment, directory / "interrupted", directory / "reference")


if __name__ == "__main__":
    main()
