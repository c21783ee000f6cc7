"""The declared Python and library versions, and scripts/create-venv.sh with a restricted PATH."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
RUNNING_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
WORKING_PYTHON = f'exec "{sys.executable}" "$@"'
BROKEN_SHIM = 'echo "pyenv: command not found" >&2; exit 127'


def test_declared_versions_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    python_version = (ROOT / ".python-version").read_text().strip()
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    pins = dict(re.findall(r"^([\w-]+)==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    assert python_version in SpecifierSet(project["requires-python"])
    assert f"FROM python:{python_version}-" in dockerfile
    assert f"ARG TORCH_VERSION={pins['torch']}\n" in dockerfile
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            assert requirement.name == "tabjepa" or pins[requirement.name] in requirement.specifier, requirement


@pytest.fixture
def project_directory(tmp_path):
    """A project that requires the running Python version, with a `bin` that holds only the script's utilities."""
    (tmp_path / ".python-version").write_text(f"{RUNNING_VERSION}\n")
    (tmp_path / "bin").mkdir()
    for program in ("cat", "ls", "mkdir", "mktemp", "rm", "ln"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    return tmp_path


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_script(project_directory, **variables):
    environment = {"PATH": str(project_directory / "bin"), **variables}
    command = [ROOT / "scripts/create-venv.sh", "my venv"]
    return subprocess.run(command, cwd=project_directory, env=environment, capture_output=True, text=True)


def test_script_creates_an_environment_and_then_reuses_it(project_directory):
    interpreter = project_directory / f"bin/python{RUNNING_VERSION}"
    write_program(interpreter, WORKING_PYTHON)
    assert run_script(project_directory).returncode == 0
    assert (project_directory / "my venv/bin/pip").exists()
    interpreter.unlink()
    assert run_script(project_directory).returncode == 0


@pytest.mark.parametrize("installer", ["uv", "micromamba"])
def test_script_skips_broken_shims_and_uses_an_installer(project_directory, installer):
    """The installer provides an interpreter that records its `-m venv` call, which is faster than running it."""
    interpreter = project_directory / "installed-python"
    write_program(interpreter, f'[ "$1" = -m ] && echo "$*" && exit; {WORKING_PYTHON}')
    installer_bodies = {
        "uv": f'[ "$2" != find ] || echo "{interpreter}"',
        "micromamba": f'mkdir -p .python/bin; ln -s "{interpreter}" .python/bin/python',
    }
    write_program(project_directory / f"bin/python{RUNNING_VERSION}", BROKEN_SHIM)
    write_program(project_directory / "bin/python3", BROKEN_SHIM)
    write_program(project_directory / "bin" / installer, installer_bodies[installer])
    result = run_script(project_directory)
    assert result.returncode == 0, result.stderr
    assert result.stdout == "-m venv my venv\n"


def test_script_keeps_an_environment_of_another_version(project_directory):
    write_program(project_directory / f"bin/python{RUNNING_VERSION}", WORKING_PYTHON)
    write_program(project_directory / "my venv/bin/python", "echo 3.11")
    result = run_script(project_directory)
    assert result.returncode == 1
    assert f"my venv is not a working Python {RUNNING_VERSION} environment" in result.stderr
    assert [path.name for path in (project_directory / "my venv").rglob("*")] == ["bin", "python"]


@pytest.mark.parametrize(
    ("variables", "expected_error"), [({}, "cannot find or install"), ({"PYTHON": "python3"}, "PYTHON=python3 is not")]
)
def test_script_fails_with_only_another_version(project_directory, variables, expected_error):
    write_program(project_directory / "bin/python3", '[ "$1" = -c ] && echo 3.11')
    result = run_script(project_directory, **variables)
    assert result.returncode == 1
    assert expected_error in result.stderr
    assert not (project_directory / "my venv").exists()
