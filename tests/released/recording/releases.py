"""What is recorded of each release. Runs with that release's package on the path, in the directory to be archived."""

import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tabjepa
from tests.released.observations import observe_checkpoint
from tests.released.recording import directories, estimators, tables

FIXTURE_DIRECTORY = Path(__file__).parents[1]
LIBRARIES = ("torch", "numpy", "pandas", "scikit-learn", "pydantic", "mlflow")


def record_2b7498c() -> dict[str, Any]:
    """Study directory 1 and `scm` tables 1."""
    return {"studies": {"quickstart-based": directories.record_quickstart_based_study()}}


def record_708e0a1() -> dict[str, Any]:
    """Checkpoint 1, resume state 1, study directory 2, text benchmark directory 1, and the first pickles."""
    tables.write_text_suite(Path("text-suite"))
    estimators.train_checkpoints()
    return {
        "text_benchmark": directories.record_text_benchmark(),
        "checkpoints": estimators.record_checkpoints(),
        "pickles": estimators.record_pickles(estimators.list_common_cases(shipped_row_count=20)),
        "uncompressed_study": directories.record_uncompressed_study(FIXTURE_DIRECTORY),
        "uncompressed_checkpoint": observe_checkpoint(FIXTURE_DIRECTORY / "checkpoint"),
        "shipped_checkpoints": {"default-1": observe_checkpoint("default")},
    }


def record_02389b7() -> dict[str, Any]:
    """Resume state 2, custom code, tuning, extensions, MLflow models, and the second pickles."""
    cases = estimators.list_common_cases(shipped_row_count=80) | estimators.list_later_cases()
    estimators.train_checkpoints()
    studies = {"custom": directories.record_custom_study(), "tuning": directories.record_tuning_study()}
    pickles = estimators.record_pickles(cases)
    pickles |= estimators.record_resaved_pickle(FIXTURE_DIRECTORY / "708e0a1" / "stored.tar.xz", "transformer")
    return {
        "studies": studies,
        "pickles": pickles,
        "mlflow_models": estimators.record_mlflow_models(),
        "shipped_checkpoints": {"default-2": observe_checkpoint("default-2")},
    }


RECORDERS = {"2b7498c": record_2b7498c, "708e0a1": record_708e0a1, "02389b7": record_02389b7}


def main() -> None:
    """Takes the commit, and the path of the JSON file to write."""
    commit = sys.argv[1]
    if not Path(tabjepa.__file__).is_relative_to(Path.cwd().parent):
        raise RuntimeError(f"{tabjepa.__file__} was imported, which is not the copy of {commit}")
    shutil.copytree(FIXTURE_DIRECTORY / "inputs", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    tables.write_suite(Path("suite"))
    versions = {"python": sys.version.split()[0]} | {name: version(name) for name in LIBRARIES}
    expected = {"versions": versions} | RECORDERS[commit]()
    Path(sys.argv[2]).write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
