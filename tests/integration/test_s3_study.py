"""Studies whose directory is on a mock S3 server."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tabjepa.telemetry import NO_TELEMETRY_VARIABLES
from tests.support.helpers import SMOKE_STUDY, run_cli
from tests.support.outcomes import read_outcome
from tests.support.processes import build_run_command

LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def build_tracer_command(trace_file):
    """Return the prefix of a command that logs its connections to `trace_file`, or [] if strace cannot run here."""
    command = ["strace", "--follow-forks", "--seccomp-bpf", "-qq", "--trace=connect,bind", "--signal=none"]
    command += ["-o", trace_file]
    is_usable = shutil.which("strace") and subprocess.run([*command, "true"], capture_output=True).returncode == 0
    return command if is_usable else []


@pytest.mark.usefixtures("s3_bucket")
def test_missing_bucket_is_input_error():
    result = run_cli("run", SMOKE_STUDY, "--out", "s3://no-such-bucket/study", "--local")
    assert result.exit_code == 2
    assert "s3://no-such-bucket/study" in result.stderr


@pytest.mark.ray
def test_private_ray_study_on_s3_matches_local_run_and_stays_on_loopback(s3_bucket, finished_study, tmp_path):
    study_directory = s3_bucket / "on-ray"
    trace_file = tmp_path / "trace"
    tracer_command = build_tracer_command(trace_file)
    command = build_run_command("smoke.yaml", str(study_directory), "arms.ds=false", "cluster.reuse_processes=true")
    # Under CI or PYTEST_CURRENT_TEST, MLflow would turn its telemetry off by itself.
    removed_variables = ("CI", "TABJEPA_CACHE", "PYTEST_CURRENT_TEST", *NO_TELEMETRY_VARIABLES)
    environment = {name: value for name, value in os.environ.items() if name not in removed_variables}
    environment["HOME"] = str(tmp_path)
    process = subprocess.run([*tracer_command, *command], env=environment, capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr

    final_weights = (study_directory / "jepa/seed-0/final/model.safetensors").read_bytes()
    assert final_weights == read_outcome(finished_study / "jepa/seed-0")["final"]
    assert json.loads(run_cli("status", study_directory, "--json").stdout)[0]["state"] == "done"
    assert b"jepa vs linear" in (study_directory / "report.html").read_bytes()
    assert "mlflow server" in process.stdout
    assert len(list(tmp_path.glob(".cache/tabjepa/*/_mlflow/*/artifacts/final/model.safetensors"))) == 1
    if not tracer_command:
        pytest.skip("the study is correct, but its connections were not checked, since strace is unavailable")
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace_file.read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= LOOPBACK_ADDRESSES
