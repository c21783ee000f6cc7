"""The estimates of `tabjepa plan`, against a study that has run."""

import json

import pytest

from tests.support.helpers import run_cli, run_local_study, write_study_file


def test_plan_measures_flops_and_estimates_seed_count_from_pilot(tmp_path):
    arms = {"a": {}, "b": {"model.layers": 1}}
    file = write_study_file(tmp_path, arms, seeds=[0, 1], stop={"every": 20, "max_steps": 20})
    study_directory = tmp_path / "out"
    assert run_local_study(file).exit_code == 0

    result = run_cli("plan", file, "--measure", "--out", study_directory, "--set=arms.b=false")
    assert result.exit_code == 0, result.stderr
    (row,) = [line.split() for line in result.stdout.partition("Measured")[2].splitlines() if line.startswith("a ")]
    actual_flops = json.loads((study_directory / "a/seed-0/result.json").read_text())["flops"]
    assert float(row[3]) == pytest.approx(actual_flops, rel=0.15)
    assert "To find a difference of 0.005 in score between b and a" in result.stdout

    result = run_cli("plan", file, "--out", study_directory, "--difference", 9)
    assert "about 3 seeds, so 1 more" in result.stdout
