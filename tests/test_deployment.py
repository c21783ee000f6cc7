"""The files in docker/ and cluster/. Startup scripts run against stubs, so no server is started."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
import tomllib
from importlib import metadata
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

from tabjepa.telemetry import NO_TELEMETRY_VARIABLES
from tests.support.processes import REPOSITORY_ROOT

DOCKER_DIRECTORY = REPOSITORY_ROOT / "docker"
CLUSTER_DIRECTORY = REPOSITORY_ROOT / "cluster"
SCRIPTS_DIRECTORY = DOCKER_DIRECTORY / "scripts"
SECRETS = {name: f"secret-{name}" for name in ("RAY_AUTH_TOKEN", "POSTGRES_PASSWORD", "S3_ACCESS_KEY", "S3_SECRET_KEY")}
SERVER_SECRETS = {
    name: f"secret-{name}"
    for name in ("RAY_AUTH_TOKEN", "POSTGRES_PASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
}
PRINT_INVOCATION = 'printf "%s\\n" "$@" --environment--; env'


class Shell:
    """Runs commands with an empty HOME, a minimal environment, and a directory of stubs first on PATH."""

    def __init__(self, home):
        self.home = home
        (home / "bin").mkdir()
        self.environment = {"HOME": str(home), "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    def add_stub(self, name, body):
        file = self.home / "bin" / name
        file.write_text(f"#!/bin/sh\n{body}\n")
        file.chmod(0o755)

    def run_command(self, *command, **variables):
        environment = self.environment | variables
        return subprocess.run(command, env=environment, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=30)

    def capture_invocation(self, program, *command, **variables):
        """Return the arguments and the environment that `command` passes to `program`."""
        self.add_stub(program, PRINT_INVOCATION)
        result = self.run_command(*command, **SERVER_SECRETS, **variables)
        assert result.returncode == 0, result.stderr
        arguments, _, environment = result.stdout.partition("--environment--\n")
        return arguments.splitlines(), dict(line.split("=", 1) for line in environment.splitlines())


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def load_yaml(file):
    return yaml.safe_load(file.read_text())


def test_scripts_are_executable_and_pass_shellcheck():
    scripts = [
        *DOCKER_DIRECTORY.rglob("*.sh"),
        CLUSTER_DIRECTORY / "slurm.sbatch",
        *REPOSITORY_ROOT.glob("scripts/*.sh"),
        REPOSITORY_ROOT / ".ci/run",
    ]
    assert [script for script in scripts if not os.access(script, os.X_OK)] == []
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    result = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_secrets_are_random_private_and_never_replaced(shell):
    files = [shell.home / "first", shell.home / "second file"]
    for file in files:
        assert shell.run_command(DOCKER_DIRECTORY / "make-env.sh", file).returncode == 0
        assert file.stat().st_mode & 0o777 == 0o600
    first_secrets, second_secrets = (dict(line.split("=") for line in file.read_text().split()) for file in files)
    assert first_secrets.keys() == SECRETS.keys()
    values = {*first_secrets.values(), *second_secrets.values()}
    assert len(values) == 2 * len(SECRETS)
    assert all(re.fullmatch("[0-9a-f]{40}", value) for value in values)

    original_content = files[0].read_text()
    assert shell.run_command(DOCKER_DIRECTORY / "make-env.sh", files[0]).returncode == 1
    assert files[0].read_text() == original_content


def test_compose_has_no_default_secrets():
    secret_values = [
        value
        for service in load_yaml(DOCKER_DIRECTORY / "compose.yaml")["services"].values()
        for name, value in service["environment"].items()
        if re.search("TOKEN|PASSWORD|KEY", name)
    ]
    required = [re.fullmatch(r"\$\{(\w+):\?[^}]*\}", value) for value in secret_values]
    assert all(required), secret_values
    assert {match[1] for match in required} == SECRETS.keys()


@pytest.fixture
def compose(shell):
    for program in (["docker", "compose"], ["docker-compose"]):
        version = shell.run_command(*program, "version", "--short").stdout if shutil.which(program[0]) else ""
        if version and not version.startswith("1."):
            break
    else:
        pytest.skip("needs Docker Compose 2 or later, but no engine")

    def render_config(*files, **variables):
        options = [option for file in files for option in ("--file", DOCKER_DIRECTORY / file)]
        return shell.run_command(
            *program, "--env-file", os.devnull, *options, "config", "--format", "json", **variables
        )

    return render_config


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_rejects_missing_secret(compose, missing):
    result = compose("compose.yaml", **{name: value for name, value in SECRETS.items() if name != missing})
    assert result.returncode != 0
    assert missing in result.stderr


def test_compose_publishes_on_loopback_and_uses_shared_scripts(compose):
    result = compose("compose.yaml", "compose.gpu.yaml", **SECRETS, DEVICE="cpu", TORCH_INDEX_URL="cpu-wheels")
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    ports = {(name, port.get("host_ip")) for name, service in services.items() for port in service.get("ports", [])}
    assert ports == {(name, "127.0.0.1") for name in ("ray-head", "mlflow", "object-store")}
    for service in services.values():
        assert (SCRIPTS_DIRECTORY / Path((service.get("entrypoint") or service["command"])[0]).name).is_file()
        assert "network_mode" not in service

    gpu = services["ray-gpu-worker"]
    cpu = services["ray-worker"]
    assert gpu["build"]["args"] == {"DEVICE": "cuda", "TORCH_INDEX_URL": ""}
    assert cpu["build"]["args"] == {"DEVICE": "cpu", "TORCH_INDEX_URL": "cpu-wheels"}
    assert gpu["environment"] == cpu["environment"]
    assert cpu["environment"].items() <= services["ray-head"]["environment"].items()


def test_image_disables_telemetry_and_does_not_run_as_root():
    lines = (DOCKER_DIRECTORY / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    steps = [shlex.split(line) for line in lines if line and not line.startswith("#")]
    variables = dict(word.split("=", 1) for step in steps if step[0] == "ENV" for word in step[1:])
    assert NO_TELEMETRY_VARIABLES.items() <= variables.items()
    assert any(f"{variables['HOME']}/ray_bootstrap_config.yaml" in step for step in steps)
    assert [step[1] for step in steps if step[0] == "USER"] == ["1000:1000"]

    included_paths = [
        REPOSITORY_ROOT / line[1:]
        for line in (REPOSITORY_ROOT / ".dockerignore").read_text().splitlines()
        if line.startswith("!")
    ]
    for source in (REPOSITORY_ROOT / source for step in steps if step[0] == "COPY" for source in step[1:-1]):
        assert source.exists()
        assert any(source.is_relative_to(path) for path in included_paths), source
    assert not any((DOCKER_DIRECTORY / ".env").is_relative_to(path) for path in included_paths)


@pytest.mark.parametrize(
    ("device", "index", "installed", "expected_error"),
    [
        ("cuda", "", "cuda", None),
        ("cpu", "an index", "cpu", None),
        ("cpu", "", "cpu", "TORCH_INDEX_URL"),
        ("cpu", "an index", "cuda", "a cuda build"),
        ("tpu", "", "cpu", "cpu or cuda"),
    ],
)
def test_image_installs_requested_torch_build(shell, device, index, installed, expected_error):
    shell.add_stub("pip", 'printf "%s\\n" "$@"')
    shell.add_stub("python", f"echo {installed}")
    result = shell.run_command(
        SCRIPTS_DIRECTORY / "install-libraries.sh", DEVICE=device, TORCH_INDEX_URL=index, TORCH_VERSION="2.16.0"
    )
    if expected_error:
        assert result.returncode != 0
        assert expected_error in result.stderr
    else:
        assert result.returncode == 0, result.stderr
        assert ("--index-url\nan index\n" in result.stdout) == bool(index)
        assert "torch==2.16.0" in result.stdout


def test_head_disables_telemetry_and_requires_token(shell):
    arguments, environment = shell.capture_invocation(
        "ray", SCRIPTS_DIRECTORY / "start-ray.sh", "head", "--temp-dir=/a b"
    )
    assert {"--head", "--dashboard-host=127.0.0.1", "--temp-dir=/a b"} <= set(arguments)
    expected = NO_TELEMETRY_VARIABLES | {"RAY_AUTH_MODE": "token", "AWS_EC2_METADATA_DISABLED": "true"}
    assert expected.items() <= environment.items()
    assert load_yaml(shell.home / "ray_bootstrap_config.yaml") == {}


def test_head_keeps_existing_bootstrap_file(shell):
    (shell.home / "ray_bootstrap_config.yaml").write_text("cluster_name: mine\n")
    shell.capture_invocation("ray", SCRIPTS_DIRECTORY / "start-ray.sh", "head")
    assert load_yaml(shell.home / "ray_bootstrap_config.yaml") == {"cluster_name": "mine"}


def test_worker_waits_for_head(shell):
    with socket.socket() as head:
        head.bind(("127.0.0.1", 0))
        port = str(head.getsockname()[1])
        shell.add_stub("ray", "true")
        early_result = shell.run_command(
            SCRIPTS_DIRECTORY / "start-ray.sh", "worker", **SERVER_SECRETS, RAY_PORT=port, RAY_WAIT_SECONDS="0"
        )
        head.listen()
        arguments, environment = shell.capture_invocation(
            "ray", SCRIPTS_DIRECTORY / "start-ray.sh", "worker", RAY_PORT=port
        )
    assert (early_result.returncode, early_result.stderr) == (1, f"no Ray head answers at 127.0.0.1:{port}\n")
    assert f"--address=127.0.0.1:{port}" in arguments
    assert NO_TELEMETRY_VARIABLES.items() <= environment.items()


def test_mlflow_disables_telemetry_and_hides_password(shell):
    arguments, environment = shell.capture_invocation("mlflow", SCRIPTS_DIRECTORY / "start-mlflow.sh")
    assert arguments[arguments.index("--host") + 1] == "127.0.0.1"
    assert NO_TELEMETRY_VARIABLES.items() <= environment.items()
    assert environment["PGPASSWORD"] == SERVER_SECRETS["POSTGRES_PASSWORD"]
    assert "secret-" not in " ".join(arguments)


def test_only_s3_gateway_listens_beyond_loopback(shell):
    shell.add_stub("wget", "true")
    arguments, _ = shell.capture_invocation(
        "weed", SCRIPTS_DIRECTORY / "start-object-store.sh", shell.home / "data", LISTEN_HOST="any"
    )
    assert {"-master.telemetry=false", "-ip.bind=127.0.0.1", "-s3.ip.bind=any"} <= set(arguments)


@pytest.mark.parametrize(
    ("script", "missing"),
    [
        ("start-ray.sh", "RAY_AUTH_TOKEN"),
        ("start-postgres.sh", "POSTGRES_PASSWORD"),
        ("start-mlflow.sh", "POSTGRES_PASSWORD"),
        ("start-object-store.sh", "AWS_ACCESS_KEY_ID"),
        ("start-object-store.sh", "AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_servers_reject_empty_secret(shell, script, missing):
    for program in ("ray", "initdb", "postgres", "mlflow", "weed", "wget"):
        shell.add_stub(program, "echo started")
    argument = "head" if script == "start-ray.sh" else shell.home / "data"
    result = shell.run_command(SCRIPTS_DIRECTORY / script, argument, **SERVER_SECRETS | {missing: ""})
    assert result.returncode != 0
    assert missing in result.stderr
    assert result.stdout == ""


def test_launcher_matches_ray_schema_and_disables_telemetry():
    launcher = load_yaml(CLUSTER_DIRECTORY / "launcher.yaml")
    schema = metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(launcher, json.loads(schema.read_text()))
    assert launcher["auth_mode"] == "token"
    for role in ("head", "worker"):
        (start,) = [command for command in launcher[f"{role}_start_ray_commands"] if "ray start" in command]
        assert start.startswith("/opt/tabjepa/docker/scripts/quiet.sh ray start")


def test_rayjob_uses_token_and_required_ray_version():
    job = load_yaml(CLUSTER_DIRECTORY / "rayjob.yaml")
    cluster = job["spec"]["rayClusterSpec"]
    assert (job["apiVersion"], cluster["authOptions"]) == ("ray.io/v1", {"mode": "token"})
    dependencies = map(
        Requirement, tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    assert cluster["rayVersion"] in next(
        dependency.specifier for dependency in dependencies if dependency.name == "ray"
    )
    assert (REPOSITORY_ROOT / Path(shlex.split(job["spec"]["entrypoint"])[2]).relative_to("/opt/tabjepa")).is_file()

    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    containers = [group["template"]["spec"]["containers"][0] for group in groups]
    assert all(container["envFrom"] == [{"secretRef": {"name": "tabjepa"}}] for container in containers)
    images = {
        ("nvidia.com/gpu" in container["resources"]["limits"], container["image"].split(":")[-1])
        for container in containers
    }
    assert images == {(True, "cuda"), (False, "cpu")}


@pytest.fixture
def slurm(shell):
    """Simulate two Slurm nodes whose steps sleep until they are killed. Calls are logged to files in HOME."""
    shell.environment |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]"}
    shell.add_stub("scontrol", 'if [ "$1" = show ]; then printf "n1\\nn2\\n"; else echo "$*" >> "$HOME/events"; fi')
    shell.add_stub("srun", 'echo "$$ $RAY_AUTH_TOKEN $*" >> "$HOME/steps"; exec sleep 20')
    return shell


def test_slurm_starts_each_node_and_forwards_arguments_and_exit_code(slurm):
    slurm.add_stub(
        "python", 'until [ "$(wc -l < "$HOME/steps")" = 2 ]; do sleep 0.05; done; printf "%s\\n" "$@"; exit 2'
    )
    arguments = ["a study.yaml", "--out", "$(echo no); *"]
    result = slurm.run_command(CLUSTER_DIRECTORY / "slurm.sbatch", *arguments)
    assert result.returncode == 2
    assert result.stdout.splitlines()[-5:] == ["tabjepa", "run", *arguments]
    assert "--nodes\n2\n" in result.stdout

    steps = [line.split(" ", 2) for line in (slurm.home / "steps").read_text().splitlines()]
    roles = {re.search(r"--nodelist=(\w+).*start-ray.sh (\w+)", command).groups() for _, _, command in steps}
    assert roles == {("n1", "head"), ("n2", "worker")}
    (token,) = {token for _, token, _ in steps}
    assert len(token) == 64
    assert token not in result.stdout + result.stderr + "".join(command for _, _, command in steps)
    for pid, _, _ in steps:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


LOOP_UNTIL_SIGTERM = """trap 'echo stopped >> "$HOME/events"; exit 1' TERM; : > "$HOME/events"
for _ in $(seq 200); do sleep 0.1; done"""


def test_slurm_stops_study_and_requeues_near_time_limit(slurm):
    slurm.add_stub("python", LOOP_UNTIL_SIGTERM)
    with subprocess.Popen(
        [CLUSTER_DIRECTORY / "slurm.sbatch", "study.yaml"], env=slurm.environment, cwd=REPOSITORY_ROOT
    ) as job:
        while not (slurm.home / "events").exists() and job.poll() is None:
            time.sleep(0.05)
        job.send_signal(signal.SIGUSR1)
    assert (slurm.home / "events").read_text() == "stopped\nrequeue 7\n"


def test_slurm_job_fails_when_node_exits(slurm):
    slurm.add_stub("python", LOOP_UNTIL_SIGTERM)
    slurm.add_stub("srun", 'case "$*" in *n2*) exit 1 ;; esac; exec sleep 20')
    result = slurm.run_command(CLUSTER_DIRECTORY / "slurm.sbatch", "study.yaml")
    assert result.returncode == 1
    assert "Ray ended on n2" in result.stderr
