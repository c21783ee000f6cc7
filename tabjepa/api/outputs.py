"""Validation of output paths, before any work is spent on the output."""

import os
from pathlib import Path

from tabjepa.errors import InputError
from tabjepa.storage import Location


def validate_output_file(path: Path) -> None:
    """Raise `InputError` unless a file can be created at `path`."""
    if path.is_dir():
        raise InputError(f"--out {path} is a directory, but should be a file")
    nearest_ancestor = next(parent for parent in path.absolute().parents if parent.exists())
    if not nearest_ancestor.is_dir() or not os.access(nearest_ancestor, os.W_OK):
        raise InputError(f"Cannot write {path}: {nearest_ancestor} is not a writable directory")


def validate_output_directory(directory: Location) -> None:
    """Raise `InputError` if `directory` is inside the temporary working directory of a Ray job."""
    is_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if is_ray_job and not directory.is_remote and "working_dir_files" in Path(directory.path).parts:
        raise InputError(
            f"--out is inside the job's uploaded working directory ({directory}), which Ray deletes and other nodes "
            "cannot read. Use an absolute path on shared storage, or an s3:// address."
        )
