"""Run AutoGluon in a separate interpreter, because it cannot be installed on tabjepa's Python version.

The two processes exchange Parquet and NumPy files, which do not depend on the Python or library versions.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tabjepa.errors import InputError

TIME_LIMIT_SECONDS = 360
LABEL_COLUMN = "y"
SCRIPT_PATH = Path(__file__).with_name("autogluon_script.py")
# Locates the package without importing it, which takes seconds.
PROBE_CODE = "import importlib.util; print(importlib.util.find_spec('autogluon.tabular') is not None)"
INSTALL_HINT = (
    "name the python of an environment with: pip install 'autogluon.tabular[catboost,fastai,lightgbm,xgboost]'"
)


def resolve_interpreter(python: str | None) -> str:
    """Return the absolute path of `python`, a path or a command on PATH.

    Raises InputError if `python` is None, is not executable or has no `autogluon.tabular`.
    """
    if python is None:
        raise InputError(f"--model autogluon requires --autogluon-python; {INSTALL_HINT}")
    executable = shutil.which(os.path.expanduser(python))
    if executable is None:
        raise InputError(f"--autogluon-python {python} is not an executable file")
    # Symbolic links are kept, because a virtual environment's python is a link to an interpreter outside it.
    executable = os.path.abspath(executable)
    try:
        probe = _run_isolated(executable, "-c", PROBE_CODE)
    except OSError as error:
        raise InputError(f"--autogluon-python {python} cannot be run: {error.strerror}") from None
    if probe.stdout.split()[-1:] != ["True"]:
        raise InputError(f"--autogluon-python {python} has no autogluon.tabular; {INSTALL_HINT}")
    return executable


def predict_with_autogluon(
    python: str, task: str, train: pd.DataFrame | np.ndarray, target: np.ndarray, test: pd.DataFrame | np.ndarray
) -> np.ndarray:
    """Fit a `TabularPredictor` on `train` and `target` in the interpreter `python`, and predict the rows of `test`.

    For classification, `target` and the result hold class ids from 0.
    """
    problem_type = "regression"
    if task == "classification":
        problem_type = "binary" if target.max() == 1 else "multiclass"
    with tempfile.TemporaryDirectory(prefix="tabjepa-") as directory:
        train_path = Path(directory, "train.parquet")
        test_path = Path(directory, "test.parquet")
        predictions_path = Path(directory, "predictions.npy")
        _make_frame(train).assign(**{LABEL_COLUMN: target}).to_parquet(train_path, index=False)
        _make_frame(test).to_parquet(test_path, index=False)
        arguments = (train_path, test_path, predictions_path, LABEL_COLUMN, problem_type, str(TIME_LIMIT_SECONDS))
        result = _run_isolated(python, SCRIPT_PATH, *arguments)
        if result.returncode != 0:
            last_line = result.stderr.strip().rpartition("\n")[2]
            raise RuntimeError(f"AutoGluon exited with status {result.returncode}: {last_line}")
        return np.load(predictions_path, allow_pickle=False)


def _make_frame(features: pd.DataFrame | np.ndarray) -> pd.DataFrame:
    """Return a frame that Parquet can store: string column names other than LABEL_COLUMN, and one type per column."""
    frame = pd.DataFrame(features).add_prefix("x_")
    mixed_columns = [name for name in frame if pd.api.types.infer_dtype(frame[name]) in ("mixed", "mixed-integer")]
    return frame.astype(dict.fromkeys(mixed_columns, "str"))


def _run_isolated(python: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Run `python` with -I, so that it imports nothing from this process's PYTHONPATH or the script's directory."""
    command = [python, "-I", *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
