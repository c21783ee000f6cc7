"""Run a real Ray cluster and a real MLflow server on loopback, for the tests and the fault benchmark."""

import os
import secrets
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from tabjepa.telemetry import LOOPBACK_VARIABLES, NO_TELEMETRY_VARIABLES, disable_cloud_metadata_probes
from tests.support.processes import (
    REPOSITORY_ROOT,
    find_free_port,
    find_processes_by_title,
    kill_process_tree,
    wait_until,
)

RAY_EXECUTABLE = str(Path(sys.executable).with_name("ray"))
NODE_SCRIPT = str(Path(__file__).with_name("ray_node.py"))
OBJECT_STORE_BYTES = 2**28


class ActorProcess(NamedTuple):
    """The process of a Ray actor, and that of the node on which it runs."""

    node: subprocess.Popen[bytes]
    process: psutil.Process


def build_isolated_environment(home_directory: Path) -> dict[str, str]:
    """Return an environment with a new HOME, in which Ray and MLflow contact nothing beyond loopback."""
    home_directory.mkdir(parents=True, exist_ok=True)
    disable_cloud_metadata_probes(home_directory)
    environment = os.environ | NO_TELEMETRY_VARIABLES | LOOPBACK_VARIABLES
    environment.pop("RAY_ADDRESS", None)
    environment.pop("MLFLOW_TRACKING_URI", None)
    environment["HOME"] = str(home_directory)
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return environment


def is_responding(url: str) -> bool:
    """Return whether a GET request to `url` succeeds."""
    try:
        with urllib.request.urlopen(url, timeout=2):
            return True
    except OSError:
        return False


class RayCluster:
    """A context manager for a head without CPUs, with token authentication, and the nodes that are added to it."""

    def __init__(self) -> None:
        """Choose the ports, the token and the directory, without starting anything."""
        # The paths of Ray's sockets must be short.
        self._temp_directory = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        self._port = find_free_port()
        self._dashboard_port = find_free_port()
        self.directory = Path(self._temp_directory.name)
        self.address = f"127.0.0.1:{self._port}"
        self.environment = build_isolated_environment(self.directory / "home")
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.nodes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        """Start the head."""
        options = [
            "--head",
            "--block",
            "--disable-usage-stats",
            "--node-ip-address=127.0.0.1",
            f"--port={self._port}",
            f"--dashboard-port={self._dashboard_port}",
            f"--ray-client-server-port={find_free_port()}",
            "--dashboard-agent-listen-port=0",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--num-cpus=0",
            f"--object-store-memory={OBJECT_STORE_BYTES}",
            f"--temp-dir={self.directory}",
        ]
        try:
            self._start_node([RAY_EXECUTABLE, "start", *options])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception_info: object) -> None:
        """Kill all nodes."""
        for node in self.nodes:
            kill_process_tree(node.pid)
            node.wait()
        self._temp_directory.cleanup()

    @property
    def driver_environment(self) -> dict[str, str]:
        """The environment in which `tabjepa run` joins this cluster."""
        return self.environment | {"RAY_ADDRESS": self.address}

    def add_node(self, cpus: int, gpus: int = 0) -> None:
        """Start a node that declares these resources."""
        node_directory = self.directory / str(len(self.nodes))
        self._start_node([sys.executable, NODE_SCRIPT, self.address, str(cpus), str(gpus), str(node_directory)])

    def run_job_command(
        self, subcommand: str, *arguments: str, timeout_seconds: float = 400
    ) -> subprocess.CompletedProcess[str]:
        """Run `ray job SUBCOMMAND` against this cluster, from the repository's root."""
        address = f"--address=http://127.0.0.1:{self._dashboard_port}"
        command = [RAY_EXECUTABLE, "job", subcommand, address, *arguments]
        return subprocess.run(
            command, env=self.environment, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=timeout_seconds
        )

    def find_actors(self, class_name: str) -> list[ActorProcess]:
        """Return the live actors whose class name starts with `class_name`."""
        return [
            ActorProcess(node, process)
            for node in self.nodes
            for process in find_processes_by_title(node.pid, f"ray::{class_name}")
        ]

    def _start_node(self, command: list[str]) -> None:
        log_file = self.directory / f"node-{len(self.nodes)}.log"
        environment = self.environment | {"PYTHONUNBUFFERED": "1"}
        with log_file.open("wb") as log:
            node = subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=environment, stdout=log, stderr=log)
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log_file.read_text() or node.poll() is not None, "a Ray node")
        if node.poll() is not None:
            raise RuntimeError(log_file.read_text())


class MlflowServer:
    """A context manager for an MLflow server, which can be killed and restarted with the same port and database."""

    def __init__(self, directory: Path) -> None:
        """Choose the port of a server that keeps its files in `directory`."""
        self.directory = directory
        self.port = find_free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        """Start the server."""
        self.start_process()
        return self

    def __exit__(self, *exception_info: object) -> None:
        """Kill the server."""
        self.kill_process()

    def start_process(self) -> None:
        """Start the server's process, without waiting for it to respond."""
        environment = build_isolated_environment(self.directory) | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        options = [
            "--workers=1",
            "--host=127.0.0.1",
            f"--port={self.port}",
            f"--backend-store-uri=sqlite:///{self.directory}/mlflow.db",
        ]
        command = [sys.executable, "-m", "mlflow", "server", *options]
        with (self.directory / "server.log").open("ab") as log:
            self.process = subprocess.Popen(command, env=environment, cwd=self.directory, stdout=log, stderr=log)

    def wait_until_ready(self) -> None:
        """Block until the server responds."""
        wait_until(lambda: is_responding(f"{self.uri}/health"), "the MLflow server", interval_seconds=0.3)

    def kill_process(self) -> None:
        """Kill the server, if it is running."""
        if self.process.poll() is None:
            kill_process_tree(self.process.pid)
            self.process.wait()
