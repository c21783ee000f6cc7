"""The text benchmark's AutoGluon subprocess, run in real virtual environments with a fake `autogluon` package."""

import os
import subprocess
import sysconfig
import venv

import numpy as np
import pandas as pd
import pytest

from tabjepa.textbench.autogluon_process import predict_with_autogluon
from tests.support.helpers import read_all_files, run_cli
from tests.support.processes import REPOSITORY_ROOT, TABJEPA_COMMAND

FAKE_AUTOGLUON = '''
import importlib.util

assert importlib.util.find_spec("tabjepa") is None, "tabjepa must not be importable"


class TabularPredictor:
    """Predicts the label of the first training row that has the same value in the last feature column."""

    def __init__(self, label, problem_type, path, verbosity):
        self.label = label
        self.problem_type = problem_type

    def fit(self, train, time_limit):
        labels = train.pop(self.label)
        if labels.nunique() == 1:
            raise ValueError("the label is constant")
        classification_type = "binary" if labels.nunique() == 2 else "multiclass"
        assert self.problem_type == ("regression" if labels.dtype.kind == "f" else classification_type)
        self.labels_by_value = labels.groupby(train.iloc[:, -1]).first()

    def predict(self, test):
        return test.iloc[:, -1].map(self.labels_by_value)
'''


def create_environment(directory, has_autogluon):
    """Create a virtual environment that shares this one's libraries except tabjepa, and return its interpreter."""
    venv.create(directory, symlinks=True)
    site_packages = next(directory.glob("lib/python*/site-packages"))
    if has_autogluon:
        (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        (site_packages / "autogluon").mkdir()
        (site_packages / "autogluon/tabular.py").write_text(FAKE_AUTOGLUON)
    return directory / "bin/python"


@pytest.fixture
def autogluon_python(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    return create_environment(tmp_path / "autogluon environment", has_autogluon=True)


@pytest.fixture
def benchmark_command(tmp_path):
    """Benchmark a table whose label depends only on its text column."""
    suite_directory = tmp_path / "suite"
    suite_directory.mkdir()
    labels = np.arange(40) % 2
    reviews = np.array(["a bad film", "a good film"])[labels]
    pd.DataFrame({"size": np.arange(40) // 20, "review": reviews, "label": labels}).to_csv(
        suite_directory / "reviews.csv", index=False
    )
    (suite_directory / "index.csv").write_text(
        "name,file,task,target,text_columns\nreviews,reviews.csv,classification,label,review\n"
    )
    options = ["--folds=2", "--embedder=raw", "--model=autogluon"]
    return ["text", "benchmark", f"--suite={suite_directory}", f"--out={tmp_path / 'out'}", *options]


@pytest.mark.parametrize("options", [["--local"], pytest.param([], marks=pytest.mark.ray)], ids=["local", "ray"])
def test_benchmark_runs_autogluon_and_resumes(benchmark_command, autogluon_python, tmp_path, options):
    relative_path = os.path.relpath(autogluon_python, tmp_path)
    command = [*TABJEPA_COMMAND, *benchmark_command, *options, f"--autogluon-python={relative_path}"]
    subprocess.run(command, cwd=tmp_path, check=True)
    scores = pd.read_csv(tmp_path / "out/scores.csv").groupby("embedder")["score"]
    assert scores.min()["raw"] == 1
    assert scores.max()["none"] < 0.8

    cell_files = read_all_files(tmp_path / "out/cells")
    result = run_cli(*benchmark_command, "--local", f"--autogluon-python={autogluon_python}")
    assert result.exit_code == 0, result.stderr
    assert read_all_files(tmp_path / "out/cells") == cell_files


@pytest.mark.parametrize(("task", "target"), [("regression", [0.5, 1.5, 9.0]), ("classification", [2, 0, 1])])
def test_predictions_survive_mixed_types_and_a_column_named_like_the_label(autogluon_python, task, target):
    train = pd.DataFrame({0: [1.0, np.nan, 3.0], "y": [7, "seven", 7.5]}, index=[5, 3, 8])
    predictions = predict_with_autogluon(str(autogluon_python), task, train, np.array(target), train.iloc[::-1])
    assert predictions.tolist() == target[::-1]


def test_failed_fit_reports_the_subprocess_error(autogluon_python):
    with pytest.raises(RuntimeError, match="status 1: ValueError: the label is constant"):
        predict_with_autogluon(str(autogluon_python), "regression", np.eye(3), np.zeros(3), np.eye(3))


@pytest.mark.parametrize("command_name", ["benchmark", "counterexamples"])
@pytest.mark.parametrize(
    ("interpreter", "expected_error"),
    [
        (None, "requires --autogluon-python"),
        ("missing", "is not an executable file"),
        ("not-a-program", "cannot be run"),
        ("empty/bin/python", "has no autogluon.tabular"),
    ],
)
def test_unusable_interpreter_is_rejected_before_any_output(
    benchmark_command, tmp_path, command_name, interpreter, expected_error
):
    create_environment(tmp_path / "empty", has_autogluon=False)
    (tmp_path / "not-a-program").touch(mode=0o755)
    command = benchmark_command if command_name == "benchmark" else ["text", "counterexamples", "--model=autogluon"]
    options = [f"--autogluon-python={tmp_path / interpreter}"] if interpreter else []
    result = run_cli(*command, *options)
    assert result.exit_code == 2
    assert expected_error in result.stderr
    assert not (tmp_path / "out").exists()
