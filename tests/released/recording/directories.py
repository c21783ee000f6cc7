"""Records study and text benchmark directories.

Each function leaves an unfinished directory in the working directory, finishes a copy of it with the same release, and
returns the command that does so together with the outcome.
"""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tests.released.observations import observe_study, observe_text_benchmark
from tests.released.recording.commands import run_command


def finish_copy(command: list[str], observe: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """Run `command` in a copy of the working directory, and observe the directory that its `--out` names."""
    with TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(Path.cwd(), Path(scratch, "copy"))):
        run_command(*command)
        return {"command": command, "outcome": observe(Path(command[command.index("--out") + 1]))}


def make_run_command(study_name: str, *overrides: str) -> list[str]:
    return ["run", f"{study_name}.yaml", "--local", "--out", study_name, *(f"--set={text}" for text in overrides)]


def record_quickstart_based_study() -> dict[str, Any]:
    """The arm `ds` is finished and `jepa` has one resume state."""
    command = make_run_command("quickstart-based")
    run_command(*command, interrupt_before="jepa/seed-0/resume/", skip_count=1)
    return finish_copy(command, observe_study)


def record_custom_study() -> dict[str, Any]:
    """Tuned, trained for 4 steps and synchronized to MLflow, then interrupted during an extension to 8 steps."""
    run_command(*make_run_command("custom"))
    run_command("sync", "custom")
    command = make_run_command("custom", "stop.max_steps=8")
    run_command(*command, interrupt_before="components/seed-0/resume/", skip_count=1)
    return finish_copy(command, observe_study)


def record_tuning_study() -> dict[str, Any]:
    """Interrupted in the last round of its search."""
    command = make_run_command("tuning")
    run_command(*command, interrupt_before="resume/step-000000008")
    return finish_copy(command, observe_study)


def record_text_benchmark() -> dict[str, Any]:
    """Interrupted after 5 of its 8 cells."""
    command = ["text", "benchmark", "--local", "--suite", "text-suite", "--out", "text-benchmark", "--folds", "2"]
    command += ["--embedder", "ngram", "--reducer", "ridge", "--model", "default", "--model", "linear"]
    run_command(*command, interrupt_before="/cells/", skip_count=5)
    return finish_copy(command, observe_text_benchmark)


def record_uncompressed_study(fixture_directory: Path) -> dict[str, Any]:
    """Return the outcome of the unfinished study directory `folder`, which is stored outside the archives."""
    with TemporaryDirectory() as scratch:
        study_directory = shutil.copytree(fixture_directory / "folder", Path(scratch, "folder"))
        run_command("run", fixture_directory / "study.yaml", "--local", "--out", study_directory)
        return observe_study(study_directory)
