"""The uncompressed study directory, which holds resume states of format 1."""

import json
import shutil

import pytest

from tests.released.observations import observe_study, read_metrics
from tests.released.support import FIXTURE_DIRECTORY, UNCOMPRESSED_STUDY_DIRECTORY, assert_matches, read_expected
from tests.support.helpers import run_local_study

TOLERANCE = 1e-4


def run_released_study(output_directory, *overrides):
    return run_local_study(FIXTURE_DIRECTORY / "study.yaml", *overrides, output_directory=output_directory)


def test_study_resumes_to_recorded_outcome(tmp_path):
    output_directory = shutil.copytree(UNCOMPRESSED_STUDY_DIRECTORY, tmp_path / "out")

    result = run_released_study(output_directory)

    assert result.exit_code == 0, result.stderr
    assert_matches(observe_study(output_directory), read_expected("708e0a1")["uncompressed_study"], TOLERANCE)
    for arm in ("ds", "jepa", "kernel", "probe"):
        # A run that was trained again from its first step would have a new time in its first validation.
        stored_validation = read_metrics(UNCOMPRESSED_STUDY_DIRECTORY / arm / "seed-0")[0]
        assert read_metrics(output_directory / arm / "seed-0")[0]["time"] == stored_validation["time"]
    for warning in (
        "tabjepa has changed since this study started",
        "validated on different tables",
        "The probe probe was created when",
    ):
        assert warning in result.stderr
        assert warning in (output_directory / "report.html").read_text()


@pytest.mark.parametrize(("is_stored", "expected_metric"), [(True, "value_mse"), (False, "target_column_value_mse")])
def test_new_seed_keeps_stop_metric_of_stored_arm(tmp_path, is_stored, expected_metric):
    """The default of `stop.metric` for this arm has changed since the directory was written."""
    output_directory = tmp_path / "out"
    if is_stored:
        shutil.copytree(UNCOMPRESSED_STUDY_DIRECTORY, output_directory)

    result = run_released_study(output_directory, "seeds=[1]", "arms.ds=false", "arms.jepa=false", "arms.probe=false")

    assert result.exit_code == 0, result.stderr
    run_result = json.loads((output_directory / "kernel/seed-1/result.json").read_text())
    assert run_result["metric"] == expected_metric
    if is_stored:
        stored_result = json.loads((UNCOMPRESSED_STUDY_DIRECTORY / "kernel/seed-0/result.json").read_text())
        assert run_result["constant_mse"] == pytest.approx(stored_result["constant_mse"])
