"""The scripts in benchmarks/ and experiments/, most of which are too slow for a test to run."""

import importlib
import os
import subprocess
import sys

import pytest

from tests.support.processes import REPOSITORY_ROOT

SCRIPT_MODULES = [
    f"{package}.{file.stem}"
    for package in ("benchmarks", "experiments")
    for file in sorted((REPOSITORY_ROOT / package).glob("[!_]*.py"))
]
TEST_ONLY_VARIABLES = ("OMP_NUM_THREADS", "TRITON_INTERPRET")


@pytest.mark.parametrize("module_name", SCRIPT_MODULES)
def test_script_imports(module_name):
    importlib.import_module(module_name)


def test_gpu_benchmark_is_independent_of_test_environment():
    program = f"""
import os, sys
sys.modules.update(pytest=None, ray=None, mlflow=None)  # makes importing them fail
import benchmarks.gpu
assert not os.environ.keys() & {TEST_ONLY_VARIABLES}
"""
    environment = {name: value for name, value in os.environ.items() if name not in TEST_ONLY_VARIABLES}
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY_ROOT, env=environment, check=True)
