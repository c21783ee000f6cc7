"""Unfinished study directories of earlier releases continue to the outcomes that those releases reached."""

import json
from pathlib import Path

import pytest

from tests.released.observations import observe_study, read_metrics
from tests.released.support import assert_matches, read_expected
from tests.support.helpers import run_cli, run_local_study

TOLERANCE = 1e-4


def read_validation_times(study_directory):
    """The wall-clock time of each validation, by run and step. A run that is trained again gets new ones."""
    return {
        (str(path.parent), row["step"]): row["time"]
        for path in study_directory.rglob("metrics.jsonl")
        for row in read_metrics(path.parent)
    }


@pytest.mark.parametrize(
    ("commit", "name", "overrides"),
    [
        ("2b7498c", "quickstart-based", ["prior.version=1"]),
        ("02389b7", "custom", ["stop.max_steps=8"]),
        ("02389b7", "tuning", []),
    ],
)
def test_study_resumes_to_recorded_outcome(enter_stored_copy, commit, name, overrides):
    enter_stored_copy(commit)
    expected = read_expected(commit)["studies"][name]
    stored_times = read_validation_times(Path(name))

    result = run_local_study(f"{name}.yaml", *overrides, output_directory=name)

    assert result.exit_code == 0, result.stderr
    assert_matches(observe_study(Path(name)), expected["outcome"], TOLERANCE)
    assert stored_times.items() < read_validation_times(Path(name)).items()
    assert (Path(name) / "report.html").exists()


def test_status_reads_interrupted_study(enter_stored_copy):
    enter_stored_copy("02389b7")

    result = run_cli("status", "custom", "--json")

    assert result.exit_code == 0, result.stderr
    steps = {run["run"]: run["step"] for run in json.loads(result.stdout)}
    assert steps == {"tuned/seed-0": 8, "components/seed-0": 6, "network/seed-0": 4, "replica/seed-0": 4}
