"""The verdict of real studies: added seeds, diverged and dropped arms, budgets and baselines."""

import json
import shutil
from unittest import mock

import pandas as pd

from tests.support.helpers import kill_at_write, run_cli, run_local_study, write_study_file

FROZEN_ARM = {"optimizer": {"learning_rate": 1e-9}}
DIVERGING_ARM = {"optimizer": {"learning_rate": 1e30}}


def read_verdict(study_directory):
    with mock.patch("tabjepa.report.page.build_sections", return_value={}):  # Rendering the figures is slow.
        return json.loads(run_cli("report", study_directory, "--json").stdout)


def read_scores_files(study_directory):
    return {
        path.relative_to(study_directory): path.read_bytes() for path in study_directory.glob("*/seed-*/scores.csv")
    }


def test_seeds_are_added_until_equivalence_also_after_kill(tmp_path):
    file = write_study_file(tmp_path, {"a": {}, "b": {}}, verdict={"smallest_difference": 0.01, "most_seeds": 9})

    uninterrupted = run_local_study(file, output_directory=tmp_path / "uninterrupted")
    with kill_at_write(7, "scores.csv"):
        run_local_study(file)
    resumed = run_local_study(file)

    assert "b and a are equivalent within ±0.01" in uninterrupted.stdout
    assert "6 seeds, 5 datasets" in uninterrupted.stdout
    assert "adding seeds" in uninterrupted.stderr
    assert resumed.exit_code == 0
    assert read_scores_files(tmp_path / "out") == read_scores_files(tmp_path / "uninterrupted")
    assert len(read_scores_files(tmp_path / "out")) == 12
    assert "adding seeds" not in run_local_study(file).stderr


def test_seeds_stop_at_limit_and_continue_when_it_is_raised(tmp_path):
    file = write_study_file(tmp_path, {"a": {}, "b": {}}, verdict={"most_seeds": 3})

    first = run_local_study(file)
    second = run_local_study(file, "verdict.most_seeds=4")

    assert "No significant difference between b and a" in first.stdout
    assert "3 seeds, 5 datasets" in first.stdout
    assert "4 seeds, 5 datasets" in second.stdout
    verdict = read_verdict(tmp_path / "out")
    assert (verdict["outcome"], verdict["suite"], verdict["protocol"]) == ("cannot tell", "builtin", "paper")
    assert verdict["budget"] == {"a": "4 steps", "b": "4 steps"}
    assert "Suite builtin, protocol paper (16 rows" in verdict["verdict"]


def test_arm_that_always_diverges_loses_before_seed_limit(tmp_path):
    arms = {"stable": {"model": {"kernels": ["gaussian"]}}, "unstable": DIVERGING_ARM}
    scoring = {"rows": 64, "test_rows": 32, "features": 4}

    result = run_local_study(write_study_file(tmp_path, arms, scoring=scoring, verdict={"most_seeds": 12}))

    verdict = read_verdict(tmp_path / "out")
    assert verdict["winner"] == "stable"
    assert verdict["diverged"]["unstable"] == list(range(verdict["seeds"]))
    assert verdict["seeds"] < 12
    assert f"unstable diverged at {verdict['seeds']} seeds" in result.stdout


def test_dropped_arm_leaves_verdict_and_can_return(tmp_path):
    file = write_study_file(tmp_path, {"a": {}, "b": FROZEN_ARM, "c": {}}, contrast={"a": "c", "b": "a"})
    run_local_study(file)
    original_scores = read_scores_files(tmp_path / "out")

    run_local_study(file, "arms.c=false", "contrast=null")
    verdict = read_verdict(tmp_path / "out")
    assert verdict["arms"] == ["a", "b"]
    assert (verdict["a"], verdict["b"]) == ("b", "a")
    assert verdict["other_contrasts"] == []

    run_local_study(file)
    assert read_verdict(tmp_path / "out")["a"] == "c"
    assert read_scores_files(tmp_path / "out") == original_scores


def test_later_contrast_is_ignored_once_earlier_one_applies_again(tmp_path):
    for arms, compared_arm, is_ignored in (("ab", "b", False), ("ac", "c", False), ("abc", "c", True)):
        file = write_study_file(tmp_path, {arm: {} for arm in arms}, contrast={"a": compared_arm, "b": "a"})

        assert ("contrast is ignored" in run_local_study(file).stderr) == is_ignored


def test_shared_time_budget_does_not_hide_different_step_limits(tmp_path):
    file = write_study_file(tmp_path, {"a": {}, "b": {"stop.max_steps": 6}})

    result = run_local_study(file, "stop.max_seconds=3600")

    assert "3,600 seconds or 4 steps for a; 3,600 seconds or 6 steps for b" in result.stderr


def test_checkpoint_baseline_is_scored_from_copy_in_study_directory(tmp_path, finished_study):
    checkpoint = shutil.copytree(finished_study / "ds/seed-0/final", tmp_path / "mine")
    scoring = {"baselines": ["default", {"name": str(checkpoint), "label": "mine"}], "rows": 32, "test_rows": 512}
    run_cli("score", checkpoint, "--rows", 32, "--features", 2, "--splits", 1, "--out", tmp_path / "expected.csv")

    result = run_local_study(write_study_file(tmp_path, {"a": {}}, scoring=scoring))
    shutil.rmtree(checkpoint)

    assert "default (baseline)" in result.stdout
    (scores_file,) = (tmp_path / "out/_baselines").glob("mine*.csv")
    assert list(pd.read_csv(scores_file)["score"]) == list(pd.read_csv(tmp_path / "expected.csv")["score"])
    assert "mine (baseline)" in run_cli("report", tmp_path / "out").stdout
