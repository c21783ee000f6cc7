"""Study directories in which one file at a time is deleted, truncated or reformatted, or which are moved."""

import json
import shutil
import subprocess
from unittest import mock

import pandas as pd
import pytest

from tests.support.helpers import EXAMPLES_DIRECTORY, kill_at_write, run_cli, run_local_study, write_study_file
from tests.support.outcomes import read_outcome
from tests.support.processes import TABJEPA_COMMAND

FILE_CORRUPTIONS = {
    "deleted": lambda file: file.unlink(),
    "emptied": lambda file: file.write_bytes(b""),
    "halved": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
}
LINE_CORRUPTIONS = {
    "last line removed": lambda file: file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-1])),
    "semicolons": lambda file: file.write_bytes(file.read_bytes().replace(b",", b";")),
}
ALL_CORRUPTIONS = FILE_CORRUPTIONS | LINE_CORRUPTIONS
LINE_FORMAT_SUFFIXES = (".csv", ".jsonl")


def skip_report_figures():
    """Return a context in which the report has no sections, which take longer to draw than the runs take to train."""
    return mock.patch("tabjepa.report.page.build_sections", return_value={})


def read_report(directory):
    """Return the verdict and warnings of `tabjepa report --json`, without the path of the report."""
    with skip_report_figures():
        report = json.loads(run_cli("report", directory, "--json").stdout)
    del report["report"]
    return report


def find_files(directory, *patterns):
    return [file.relative_to(directory) for pattern in patterns for file in directory.glob(pattern)]


def make_corrupt_copy(directory, relative_path, corruption, destination):
    shutil.copytree(directory, destination)
    ALL_CORRUPTIONS[corruption](destination / relative_path)
    return destination


@pytest.fixture(scope="module")
def two_stage_study_file(tmp_path_factory):
    """A study file with its finished directory `out` beside it."""
    arms = {"a": {"checkpoints": {"score_every": 4}}, "b": {"init_from": "a"}}
    study_file = write_study_file(tmp_path_factory.mktemp("stages"), arms, scoring={"baselines": ["linear"]})
    assert run_local_study(study_file).exit_code == 0
    return study_file


@pytest.fixture(scope="module")
def tuned_study_file(tmp_path_factory):
    """A study file with a search and a custom prior, and its finished and swept directory `out` beside it."""
    directory = tmp_path_factory.mktemp("tuned")
    shutil.copy(EXAMPLES_DIRECTORY / "prior.py", directory)
    arms = {"a": {"search": {"optimizer.learning_rate": [1e-6, 0.01, 1e-4]}}, "b": {"prior.name": "prior.py:table"}}
    study_file = write_study_file(directory, arms)
    assert run_local_study(study_file).exit_code == 0
    with skip_report_figures():
        assert run_cli("sweep", directory / "out").exit_code == 0
    return study_file


@pytest.mark.parametrize("corruption", ALL_CORRUPTIONS)
def test_corrupt_run_file_never_silently_changes_verdict_and_is_repaired(two_stage_study_file, tmp_path, corruption):
    original = two_stage_study_file.parent / "out"
    expected_report = read_report(original)
    paths = find_files(original, "a/**/*.*", "_baselines/*")
    assert len(paths) > 10
    if corruption in LINE_CORRUPTIONS:
        paths = [path for path in paths if path.suffix in LINE_FORMAT_SUFFIXES]

    for index, path in enumerate(paths):
        directory = make_corrupt_copy(original, path, corruption, tmp_path / str(index))
        assert "b/seed-0" in run_cli("status", directory).stdout, path
        report = read_report(directory)
        is_reported = report["unfinished"] or "Corrupt" in " ".join(report["warnings"])
        assert report["difference"] == expected_report["difference"] or is_reported, path

        assert run_local_study(two_stage_study_file, output_directory=directory).exit_code == 0, path
        assert read_report(directory) == expected_report, path
        if path.suffix in LINE_FORMAT_SUFFIXES or path.name == "result.json":
            assert read_outcome(directory / "a/seed-0") == read_outcome(original / "a/seed-0"), path


@pytest.mark.parametrize("corruption", FILE_CORRUPTIONS)
def test_corrupt_manifest_is_reported_and_blocks_submission(two_stage_study_file, tmp_path, corruption):
    directory = make_corrupt_copy(two_stage_study_file.parent / "out", "study.json", corruption, tmp_path / "out")
    assert "study.json" in run_cli("status", directory).stderr
    assert run_local_study(two_stage_study_file, output_directory=directory).exit_code == 2


@pytest.mark.parametrize("corruption", FILE_CORRUPTIONS)
def test_corrupt_trials_sweeps_or_custom_code_leave_verdict_unchanged(tuned_study_file, tmp_path, corruption):
    original = tuned_study_file.parent / "out"
    expected_difference = read_report(original)["difference"]
    paths = find_files(original, "_tuning/*.json", "_tuning/a.1/*/*.*", "_code/*/*", "_sweeps/*.json", "_sweeps/a/*")
    assert len(paths) >= 9

    for index, path in enumerate(paths):
        directory = make_corrupt_copy(original, path, corruption, tmp_path / str(index))
        report = read_report(directory)
        assert report["difference"] == expected_difference, path
        is_read_by_report = path.suffix in (".py", ".csv") or path.name in ("rounds.json", "settings.json")
        if is_read_by_report and corruption != "deleted":
            warnings = " ".join(report["warnings"])
            assert path.name in warnings or "_sweeps" in warnings, path

        assert run_local_study(tuned_study_file, output_directory=directory).exit_code == 0, path
        if path.suffix == ".py":
            assert (directory / path).read_bytes() == (original / path).read_bytes()


@pytest.mark.parametrize("corruption", FILE_CORRUPTIONS)
def test_corruption_during_search_gives_same_rounds_or_names_remedy(tuned_study_file, tmp_path, corruption):
    expected_rounds = (tuned_study_file.parent / "out/_tuning/rounds.json").read_text()
    interrupted = tmp_path / "interrupted"
    with kill_at_write(4, "result.json"):  # This is in the last trial of the last round.
        run_local_study(tuned_study_file, output_directory=interrupted)
    paths = find_files(interrupted, "_tuning/*.json", "_tuning/*/*/result.json", "_tuning/*/*/final/config.json")

    for index, path in enumerate(paths):
        directory = make_corrupt_copy(interrupted, path, corruption, tmp_path / str(index))
        result = run_local_study(tuned_study_file, "arms.b=false", output_directory=directory)
        if result.exit_code:
            assert f"Remove {directory}/_tuning to restart the search" in result.stderr, path
            shutil.rmtree(directory / "_tuning")
            assert run_local_study(tuned_study_file, "arms.b=false", output_directory=directory).exit_code == 0
        assert (directory / "_tuning/rounds.json").read_text() == expected_rounds, path


def test_moved_directory_keeps_mlflow_artifacts_inside_itself(tmp_path):
    study_file = write_study_file(tmp_path, {"a": {}})
    with skip_report_figures():
        run_local_study(study_file, output_directory=tmp_path / "old")
        # This needs another process, since a process caches the locations of its MLflow runs.
        subprocess.run([*TABJEPA_COMMAND, "sync", tmp_path / "old"], check=True)
        (tmp_path / "old").rename(tmp_path / "new")
        run_local_study(study_file, "seeds=[0, 1]", output_directory=tmp_path / "new")
        assert run_cli("sync", tmp_path / "new").exit_code == 0
    assert not (tmp_path / "old").exists()
    assert len(list(tmp_path.glob("new/_mlflow/**/final/config.json"))) >= 2


def test_non_ascii_names_work_in_directory_report_and_mlflow(tmp_path):
    parent_directory = tmp_path / "実験 №1"
    parent_directory.mkdir()
    study_file = write_study_file(parent_directory, {"基準": {}, "नया-तरीका": {"model.layers": 1}}, name="Größe")
    directory = parent_directory / "вывод"

    result = run_cli("run", study_file, "--local", "--out", directory)

    assert result.exit_code == 0, result.stderr
    assert "Glyph" not in result.stderr
    assert (directory / "नया-तरीका/seed-0/scores.csv").exists()
    assert "基準" in (directory / "report.html").read_text()
    assert run_cli("sync", directory).exit_code == 0
    assert "differ by more than" in run_cli("plan", study_file, "--set=arms.é={}", "--set=arms.e\u0301={}").stderr


def test_report_is_rebuilt_only_after_file_changes(two_stage_study_file, tmp_path):
    directory = shutil.copytree(two_stage_study_file.parent / "out", tmp_path / "out")
    first_output = run_local_study(two_stage_study_file, output_directory=directory).stdout
    with mock.patch("tabjepa.report.results.ReportData.from_directory", side_effect=AssertionError):
        assert run_local_study(two_stage_study_file, output_directory=directory).stdout == first_output

    scores_file = directory / "a/seed-0/scores.csv"
    scores = pd.read_csv(scores_file)
    scores.assign(score=scores["score"] - 0.5).to_csv(scores_file, index=False)
    assert run_local_study(two_stage_study_file, output_directory=directory).stdout != first_output

    (directory / "report.html").unlink()
    assert run_local_study(two_stage_study_file, output_directory=directory).exit_code == 0
    assert (directory / "report.html").exists()
