"""The provenance of a run, `run.json`: its settings, and the code, libraries and hardware of each of its starts."""

import contextlib
import hashlib
import platform
import subprocess
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import tabjepa
from tabjepa.errors import InputError
from tabjepa.study.specification import Run
from tabjepa.training.run_directory import RunDirectory

RECORDED_LIBRARIES = (
    "torch",
    "numpy",
    "scikit-learn",
    "schedulefree",
    "tabicl",
    "safetensors",
    "pandas",
    "ray",
    "mlflow",
)
PATH_FAILURE_KEY = "tuned_path_failure"


@dataclass(frozen=True)
class SourceVersion:
    """The version of tabjepa's own code.

    Attributes:
        version: The package's version number.
        commit: The output of `git describe`, or None outside a checkout.
        source_sha256: The digest of the package's Python files. Unlike a commit, it also identifies code that was
            uploaded, installed or edited.
    """

    version: str
    commit: str | None
    source_sha256: str


@dataclass(frozen=True)
class RunStart:
    """What the report needs to know of one start or restart of a run.

    Attributes:
        source_sha256: The digest of tabjepa's source at that start.
        tuned_path_failure: Why the run could not use the tuned GPU path, if it tried and failed.
    """

    source_sha256: str
    tuned_path_failure: str | None = None


def record_start(run: Run, run_directory: RunDirectory, hardware: Mapping[str, Any]) -> None:
    """Append a start to the run's `run.json`. `hardware` holds JSON values that describe its workers and device."""
    record_file = run_directory.record_file
    previous_starts = record_file.read_json()["starts"] if record_file.exists() else []
    start = {
        "time": time.time(),
        "host": platform.node(),
        **hardware,
        "code": asdict(get_source_version()),
        "libraries": get_library_versions(),
    }
    record_file.write_json(
        {
            "arm": run.arm,
            "seed": run.seed,
            "fingerprint": run.fingerprint,
            "settings": run.recipe.model_dump(mode="json"),
            "starts": [*previous_starts, start],
        }
    )


def update_last_start(run_directory: RunDirectory, values: Mapping[str, Any]) -> None:
    """Add `values`, which were unknown when the run started, to the record of that start."""
    record = run_directory.record_file.read_json()
    record["starts"][-1].update(values)
    run_directory.record_file.write_json(record)


def read_starts(run_directory: RunDirectory) -> list[RunStart]:
    """Return each start of a run, or an empty list if its `run.json` is missing or corrupt."""
    try:
        starts = run_directory.record_file.read_json()["starts"]
    except (InputError, FileNotFoundError):
        return []
    return [RunStart(start["code"]["source_sha256"], start.get(PATH_FAILURE_KEY)) for start in starts]


def get_source_digests(starts: Iterable[RunStart]) -> set[str]:
    """Return the distinct digests of tabjepa's source at `starts`."""
    return {start.source_sha256 for start in starts}


@cache
def get_source_version() -> SourceVersion:
    """Return the version of the code that this process runs."""
    package_directory = Path(tabjepa.__file__).parent
    digest = hashlib.sha256()
    for file in sorted(package_directory.rglob("*.py")):
        digest.update(file.read_bytes())
    commit = None
    if (package_directory.parent / ".git").exists():
        command = ["git", "-C", str(package_directory), "describe", "--always", "--dirty", "--abbrev=12"]
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return SourceVersion(tabjepa.__version__, commit, digest.hexdigest())


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed `RECORDED_LIBRARIES`, by name."""
    versions = {"python": platform.python_version()}
    for name in RECORDED_LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
