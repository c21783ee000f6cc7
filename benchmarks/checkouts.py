"""Extract an earlier commit, so that a benchmark can run it beside this checkout."""

import io
import subprocess
import tarfile
from pathlib import Path

from tests.support.processes import REPOSITORY_ROOT


def extract_commit(commit: str, output_directory: Path) -> Path:
    """Write the files of `commit` to `output_directory`, and return that directory."""
    content = subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY_ROOT)
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory
