"""Hyperparameter searches and grids."""

import itertools
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa.runner import watcher
from tabjepa.storage import Location
from tabjepa.study.lease import hold_lease
from tabjepa.study.loading import load_study
from tabjepa.study.search_space import SearchSpace
from tabjepa.study.tuning import compute_cost_in_runs, compute_round_sizes
from tests.support.helpers import (
    EXAMPLES_DIRECTORY,
    kill_at_write,
    read_all_files,
    run_cli,
    run_local_study,
    write_study_file,
)
from tests.support.outcomes import read_history, read_outcome

RATE_KEY = "optimizer.learning_rate"
LEARNING_RATES = [1e-9, 1e30, 0.02, 1e-5, 1e-3]
STOP_SETTINGS = {"every": 4, "max_steps": 14}
SEARCH_SETTINGS = {"search": {RATE_KEY: LEARNING_RATES}, "stop": STOP_SETTINGS}
ARMS = {"a": {}, "plain": {"search": None}}
TRIAL_SEED = "seed-1000000"


def read_json(file):
    return json.loads(file.read_text())


def read_arm_records(study_directory):
    return read_json(study_directory / "study.json")["arms"]


def read_distinct_states(study_directory):
    return {status["state"] for status in json.loads(run_cli("status", study_directory, "--json").stdout)}


@pytest.fixture(scope="module")
def tuned_study(tmp_path_factory):
    study_file = write_study_file(tmp_path_factory.mktemp("tuned"), ARMS, SEARCH_SETTINGS)
    result = run_cli("run", study_file, "--local", "--out", study_file.parent / "out")
    assert result.exit_code == 0, result.stderr
    return study_file.parent / "out"


def test_each_round_continues_best_trials(tuned_study):
    trial_directories = tuned_study.glob(f"_tuning/*/{TRIAL_SEED}")
    steps = {trial.parent.name: read_json(trial / "result.json")["steps"] for trial in trial_directories}
    assert sorted(steps.values()) == [1, 4, 7, 14, 14]
    assert steps["a.1"] == 1
    rounds = read_json(tuned_study / "_tuning/rounds.json")["a"]
    for earlier_round, later_round in itertools.pairwise(rounds):
        ranking = sorted(earlier_round, key=lambda trial: earlier_round[trial]["figure"] or np.inf)
        assert set(ranking[: len(later_round)]) == later_round.keys()
    assert not list(tuned_study.glob("_tuning/**/scores.csv"))
    assert "diverged" in (tuned_study / "_report/trials.csv").read_text()


def test_winner_trains_as_if_its_values_were_in_study_file(tuned_study, tmp_path):
    finalists = read_json(tuned_study / "_tuning/rounds.json")["a"][-1]
    last_validations = {
        LEARNING_RATES[int(trial)]: read_history(tuned_study / f"_tuning/a.{trial}/{TRIAL_SEED}")[-1]
        for trial in finalists
    }
    best_rate = min(last_validations, key=lambda rate: last_validations[rate]["value_mse"])
    arm_records = read_arm_records(tuned_study)
    assert arm_records["a"]["winner"] == {RATE_KEY: best_rate}
    assert arm_records["plain"]["winner"] is None

    assert run_local_study(write_study_file(tmp_path, {"a": {RATE_KEY: best_rate}}, stop=STOP_SETTINGS)).exit_code == 0
    assert read_outcome(tmp_path / "out/a/seed-0") == read_outcome(tuned_study / "a/seed-0")
    # Trials are validated on other tables than the study's runs.
    assert last_validations[best_rate]["constant_mse"] != read_history(tuned_study / "a/seed-0")[-1]["constant_mse"]
    assert ("at the edge" in (tuned_study / "report.html").read_text()) == (best_rate == 1e-9)


def test_plan_mentions_tuning_only_until_winner_is_stored(tuned_study, tmp_path):
    study_file = write_study_file(tmp_path, ARMS, SEARCH_SETTINGS)
    new_plan = run_cli("plan", study_file).stdout
    continued_plan = run_cli("plan", study_file, "--out", tuned_study).stdout
    for phrase in ("after tuning", "a is tuned first"):
        assert phrase in new_plan
        assert phrase not in continued_plan
    winner_file = write_study_file(tmp_path, {"a": read_arm_records(tuned_study)["a"]["winner"]}, stop=STOP_SETTINGS)
    assert load_study(winner_file).runs[0].fingerprint in continued_plan


def test_repeatedly_killed_search_has_identical_result(tuned_study, tmp_path):
    study_file = write_study_file(tmp_path, ARMS, SEARCH_SETTINGS)
    output_directory = tmp_path / "out"
    kill_points = [(2, "a.2"), (0, "rounds.json"), (1, "/a."), (0, "rounds.json"), (6, "/a."), (1, "out/study.json")]
    for write_count, path_substring in kill_points:
        with kill_at_write(write_count, path_substring):
            run_local_study(study_file)
        assert run_cli("status", output_directory).exit_code == 0
    assert run_local_study(study_file).exit_code == 0
    assert (output_directory / "_tuning/rounds.json").read_text() == (tuned_study / "_tuning/rounds.json").read_text()
    assert read_outcome(output_directory / "a/seed-0") == read_outcome(tuned_study / "a/seed-0")

    tuning_files = read_all_files(output_directory / "_tuning")
    assert run_local_study(study_file, "seeds=[0, 1]", "stop.max_steps=15").exit_code == 0
    assert read_all_files(output_directory / "_tuning") == tuning_files
    assert "add [1] to seeds" in run_local_study(study_file, "stop.max_steps=16").stderr
    changed_search = run_local_study(study_file, "stop.max_steps=15", f"search.{RATE_KEY}=[0.1, 0.2]")
    assert "a different search" in changed_search.stderr


def test_trials_show_as_running_while_study_has_driver(tmp_path, monkeypatch):
    study_file = write_study_file(tmp_path, ARMS, SEARCH_SETTINGS)
    tuning_directory = tmp_path / "out/_tuning"
    with kill_at_write(2, "a.2"):
        run_local_study(study_file)
    assert "stopped" in read_distinct_states(tuning_directory)
    with hold_lease(Location.from_address(tmp_path / "out/_leases")):
        assert read_distinct_states(tuning_directory) - {"done", "failed"} == {"running", "waiting"}
    monkeypatch.setattr(watcher, "POLL_INTERVAL_SECONDS", 0.005)
    last_round_progress = rf"a\.\d/{TRIAL_SEED}: \w+, step \d+/14"
    assert re.search(last_round_progress, run_local_study(study_file).stdout)


def test_custom_argument_and_later_stage_share_validation_and_boundary_is_reported(tmp_path):
    arms = {
        "first": {
            "prior.name": f"{EXAMPLES_DIRECTORY}/prior.py:table",
            "search.prior.args.rules": {"low": 1, "high": 9},
        },
        "second": {"init_from": "first", "search": {RATE_KEY: [1e-6, 1e-5, 1e-4]}},
    }
    result = run_local_study(write_study_file(tmp_path, arms, tuning={"trials": 3}))
    assert result.exit_code == 0, result.stderr
    # At learning rates this small the error changes linearly, so the best one is at an end of the range.
    assert re.search(f"at the edge of the search space.*second.*{RATE_KEY}", result.stderr)
    trial_records = read_arm_records(tmp_path / "out/_tuning")
    trial_arguments = [trial_records[f"first.{trial}"]["recipe"]["prior"]["args"] for trial in range(3)]
    assert trial_arguments == [{"rules": 1}, {"rules": 5}, {"rules": 9}]
    assert trial_records["first"]["recipe"]["prior"] == read_arm_records(tmp_path / "out")["first"]["recipe"]["prior"]
    assert len({read_history(trial)[-1]["constant_mse"] for trial in tmp_path.glob("out/_tuning/*/seed-*")}) == 1
    assert "validated on different tables" not in result.stderr


def test_search_fails_and_trains_no_arm_if_all_trials_diverge(tmp_path):
    result = run_local_study(write_study_file(tmp_path, {"a": {"search": {RATE_KEY: [1e30, 1e31]}}}))
    assert result.exit_code == 1
    assert "the arm a has no winner" in result.stderr
    assert not (tmp_path / "out/a").exists()


@given(trial_count=st.integers(2, 40), low=st.floats(1e-6, 1), ratio=st.floats(10, 1e4), choice_count=st.integers(1, 6))
def test_trials_span_each_range_and_balance_each_list(trial_count, low, ratio, choice_count):
    ranges = {key: {"low": low, "high": low * ratio, "log": True} for key in "ab"}
    trials = SearchSpace(trials=trial_count, ranges=ranges, lists={"c": list(range(choice_count))}).trial_values
    expected_values = np.geomspace(low, low * ratio, trial_count)
    for key in "ab":
        assert sorted(trial[key] for trial in trials) == pytest.approx(expected_values, rel=1e-3)
    assert np.ptp(np.bincount([trial["c"] for trial in trials], minlength=choice_count)) <= 1


@given(trial_count=st.integers(2, 40))
def test_search_cost_is_sum_of_budget_fractions_reached(trial_count):
    round_sizes = compute_round_sizes(trial_count)
    expected_cost = 0
    for rank in range(trial_count):
        missed_round_count = sum(rank >= size for size in round_sizes)
        expected_cost += 0.5**missed_round_count
    assert compute_cost_in_runs(trial_count) == expected_cost


@given(
    trial_count=st.integers(2, 24),
    list_sizes=st.lists(st.integers(2, 5), min_size=1, max_size=3),
    seed=st.integers(1, 99),
)
def test_lists_fill_budget_with_distinct_trials(trial_count, list_sizes, seed):
    lists = {str(index): list(range(size)) for index, size in enumerate(list_sizes)}
    trials = SearchSpace(trials=trial_count, seed=seed, ranges={}, lists=lists).trial_values
    assert len({repr(trial) for trial in trials}) == len(trials) == min(trial_count, np.prod(list_sizes))


def test_grid_expands_to_one_arm_per_combination(tmp_path):
    arms = {"a": {"grid": {"model.layers": [1, 2], RATE_KEY: ["1e-3", 0.01]}}, "b": {}}
    recipes = load_study(write_study_file(tmp_path, arms)).arms
    assert {arm: (recipe.model.layers, recipe.optimizer.learning_rate) for arm, recipe in recipes.items()} == {
        "a-1-0_001": (1, 0.001),
        "a-1-0_01": (1, 0.01),
        "a-2-0_001": (2, 0.001),
        "a-2-0_01": (2, 0.01),
        "b": (2, 0.003),
    }


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("search.optimizer.rate=[1, 2]", "unknown key 'optimizer.rate'"),
        ("search.model.heads=[2, 3]", "not a multiple of heads"),
        ("search.model.heads=2", "should be a list, or a range"),
        ("search.stop.max_steps=[5, 9]", "cannot be searched"),
        (f"search.{RATE_KEY}={{low: 0, high: 1, log: true}}", "above 0 on a log scale"),
        (f"grid.{RATE_KEY}={{low: 1, high: 2}}", "should be a list of values"),
        ("search=5", "should be a list, or a range"),
    ],
)
def test_invalid_search_space_is_rejected_with_cause(tmp_path, override, cause):
    result = run_cli("plan", write_study_file(tmp_path, {"a": {}}), "--set", override)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_trial_recipe_equals_recipe_with_explicit_values(tmp_path):
    table_directories = [tmp_path / "x", tmp_path / "y"]
    for seed, directory in enumerate(table_directories):
        directory.mkdir()
        values = np.random.default_rng(seed).normal(size=(99, 3))
        pd.DataFrame(values).add_prefix("c").to_csv(directory / "t.csv")
    table_paths = [str(directory) for directory in table_directories]
    muon = {"name": "muon", "args": {"momentum": 0.5}}
    arms = {
        "first": {"model.predictor_layers": 1, "objective.latent_weight": 1},
        "real": {"prior.name": "tables", "search.prior.folder": table_paths},
        "real-y": {"prior": {"name": "tables", "folder": table_paths[1]}},
        "stage": {"init_from": "first", "search.objective.latent_weight": [0, 1]},
        "stage-1": {"init_from": "first", "objective.latent_weight": 1},
        "decay": {"optimizer": muon, "search.optimizer.name": ["adamw", "muon"]},
        "decay-muon": {"optimizer": dict(muon)},
    }
    study = load_study(write_study_file(tmp_path, arms))
    for searched_arm, explicit_arm in (("real", "real-y"), ("stage", "stage-1"), ("decay", "decay-muon")):
        trial_values = study.searches[searched_arm].trial_values[1]
        assert study.get_trial_recipe(searched_arm, trial_values) == study.arms[explicit_arm]

    assert run_local_study(write_study_file(tmp_path, {"real": arms["real"]})).exit_code == 0
    assert len(list(tmp_path.glob("out/_real/*"))) == 2

    leaking_study = write_study_file(tmp_path, {"real": arms["real"]}, scoring={"suite": table_paths[1]})
    (tmp_path / "y/index.csv").write_text("name,file,target,task\nt,t.csv,c0,regression\n")
    assert "which the study is scored on" in run_cli("plan", leaking_study).stderr


def test_arm_that_sets_key_is_excluded_from_study_level_search_and_grid(tmp_path):
    arms = {"free": {}, "fixed": {RATE_KEY: 0.5, "model.layers": 3}, "gridded": {"grid": {RATE_KEY: [0.25]}}}
    study = load_study(write_study_file(tmp_path, arms, search={RATE_KEY: [0.1, 0.2]}, grid={"model.layers": [1]}))
    learning_rates = {arm: recipe.optimizer.learning_rate for arm, recipe in study.arms.items()}
    assert learning_rates == {"free-1": 0.1, "fixed": 0.5, "gridded-1-0_25": 0.25}
    assert list(study.searches) == ["free-1"]

    study_file = write_study_file(tmp_path, {"a": {}}, search={RATE_KEY: [0.1, 0.2]}, grid={RATE_KEY: [0.3]})
    assert "in both the grid and the search" in run_cli("plan", study_file).stderr
    study_file = write_study_file(tmp_path, {"gridded": arms["gridded"], "b": {}}, contrast={"a": "gridded", "b": "b"})
    assert "contrast names the arm gridded" in run_cli("plan", study_file).stderr


def test_unequal_budgets_are_reported_and_renamed_study_can_tune_new_arm(tuned_study, tmp_path):
    output_directory = shutil.copytree(tuned_study, tmp_path / "out")
    study_file = write_study_file(tmp_path, ARMS | {"b": {"stop.max_steps": 4}}, SEARCH_SETTINGS, name="renamed")
    result = run_local_study(study_file, f"arms.b.search.{RATE_KEY}=[0.01, 0.02]", output_directory=output_directory)
    assert result.exit_code == 0, result.stderr
    assert "14 steps for a, plain; 4 steps for b" in result.stderr
    assert "Only a, b had a hyperparameter search" in result.stderr
