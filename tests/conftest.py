import inspect
import os
import shutil
import subprocess
import sys
import uuid
from functools import cache

# Set before torch loads. On tables this small, threads spend their time waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

from tabjepa import storage
from tabjepa.storage import Location
from tabjepa.telemetry import disable_telemetry
from tests.support.helpers import SMOKE_STUDY, run_cli
from tests.support.processes import find_free_port, wait_until
from tests.support.servers import is_responding

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["TABJEPA_OPENML_SERVER"] = f"http://127.0.0.1:{find_free_port()}"  # a test that needs a server starts one
for variable in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(variable, None)
# Ray and MLflow read their telemetry switches on import, and nothing above imports either.
disable_telemetry()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def isolate_user_cache(tmp_path_factory):
    os.environ["TABJEPA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def finished_study(tmp_path_factory):
    """The directory of the smoke study, run with --local. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("finished") / "study"
    checkpoints = "checkpoints={snapshot_every: 10, score_every: 20}"
    result = run_cli("run", SMOKE_STUDY, "--out", directory, "--local", "--set", checkpoints)
    assert result.exit_code == 0, result.stderr
    return directory


@pytest.fixture
def study_copy(finished_study, tmp_path):
    """A copy of `finished_study` that the test may modify."""
    return shutil.copytree(finished_study, tmp_path / "study")


@pytest.fixture(scope="module")
def s3_bucket():
    """A bucket on a mock S3 server on the loopback interface."""
    import boto3  # slow to import, and few tests need it

    port = find_free_port()
    endpoint = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, pytest.MonkeyPatch.context() as patch:
        try:
            for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
                patch.setenv(name, uuid.uuid4().hex)
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            storage._get_s3_filesystem.cache_clear()
            wait_until(lambda: is_responding(endpoint), "the S3 server")
            boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="studies")
            yield Location.from_address("s3://studies")
        finally:
            server.kill()


@pytest.fixture(params=["disk", "s3"])
def storage_directory(request, tmp_path):
    """An empty directory, once on a local disk and once on S3."""
    if request.param == "disk":
        return Location.from_address(tmp_path)
    return request.getfixturevalue("s3_bucket") / uuid.uuid4().hex


@pytest.fixture
def _fast_interpreter(monkeypatch):
    """Skip the interpreter's scan of Triton's patched modules at each nested call, which is most of its time."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch_builtins = interpreter._patch_builtin
    is_builtin = interpreter.tl.core.is_builtin

    @cache
    def get_builtin_names(namespace):
        return [name for name, _ in inspect.getmembers(namespace, is_builtin)]

    def patch_if_needed(namespace, *arguments):
        if any(is_builtin(getattr(namespace, name)) for name in get_builtin_names(namespace)[-1:]):
            patch_builtins(namespace, *arguments)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_if_needed)
