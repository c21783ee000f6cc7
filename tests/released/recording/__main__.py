"""`python -m tests.released.recording COMMIT` writes `tests/released/COMMIT/{stored.tar.xz,expected.json}`."""

import argparse
import io
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parents[1]
REPOSITORY = FIXTURE_DIRECTORY.parents[1]
# Pickles and MLflow store absolute paths, so everything is recorded under one that names no user or machine.
NEUTRAL_DIRECTORY = Path("/tmp/tabjepa-release")
STORED_DIRECTORY = NEUTRAL_DIRECTORY / "stored"
# The report is rendered from the other files, and is larger than all of them.
DERIVED_FILE_NAMES = {"report.html", "_report", "__pycache__"}
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(NEUTRAL_DIRECTORY), str(REPOSITORY)]),
    "TABJEPA_CACHE": str(NEUTRAL_DIRECTORY / "cache"),
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "DO_NOT_TRACK": "true",
}


def extract_release(commit: str) -> None:
    command = ["git", "-C", str(REPOSITORY), "archive", commit, "tabjepa", "jobs"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(NEUTRAL_DIRECTORY, filter="data")


def validate_anonymous(directory: Path) -> None:
    """Raise if a file below `directory` contains a local path, the host name as a JSON value, or a package index."""
    local_texts = [f"{REPOSITORY}/", sys.prefix, sys.base_prefix + "/", f"{Path.home()}/", f'"{platform.node()}"']
    pattern = re.compile("|".join(map(re.escape, [*local_texts, "index-url", "site-packages"])).encode())
    for path in directory.rglob("*"):
        match = pattern.search(path.read_bytes()) if path.is_file() else None
        if match:
            raise RuntimeError(f"{path} contains {match.group().decode()}")


def normalize_member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if Path(member.name).name in DERIVED_FILE_NAMES:
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def run_recorder(module_name: str, commit: str, output_path: Path) -> None:
    """Run a module of this package with the release on its path, and copy the JSON file that it writes."""
    environment = os.environ | ENVIRONMENT
    environment.pop("MLFLOW_TRACKING_URI", None)
    recorded_path = NEUTRAL_DIRECTORY / output_path.name
    command = [sys.executable, "-m", f"tests.released.recording.{module_name}", commit, str(recorded_path)]
    subprocess.run(command, cwd=STORED_DIRECTORY, env=environment, check=True)
    validate_anonymous(STORED_DIRECTORY)
    output_path.parent.mkdir(exist_ok=True)
    shutil.copyfile(recorded_path, output_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--public-surface", action="store_true", help="write only COMMIT/public-surface.json")
    arguments = parser.parse_args()
    output_directory = FIXTURE_DIRECTORY / arguments.commit
    NEUTRAL_DIRECTORY.mkdir()
    try:
        extract_release(arguments.commit)
        STORED_DIRECTORY.mkdir()
        if arguments.public_surface:
            run_recorder("public_surface", arguments.commit, output_directory / "public-surface.json")
            return
        run_recorder("releases", arguments.commit, output_directory / "expected.json")
        # One solid archive with a large dictionary stores the shipped weights once for all pickles that hold them.
        with tarfile.open(output_directory / "stored.tar.xz", "w:xz", preset=9) as archive:
            archive.add(STORED_DIRECTORY, ".", filter=normalize_member)
    finally:
        shutil.rmtree(NEUTRAL_DIRECTORY)


if __name__ == "__main__":
    main()
