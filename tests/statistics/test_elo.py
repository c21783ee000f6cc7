"""Elo ratings, and `tabjepa leaderboard`."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tabjepa.statistics.elo import compute_leaderboard, fit_elo_ratings
from tests.support.helpers import run_cli


def make_scores(values, **columns):
    names = [f"table {index}" for index in range(len(values))]
    return pd.DataFrame({"benchmark": "b", "dataset": names, "task": "regression", "score": values, **columns})


def write_scores_files(directory, **scores_by_model):
    for model, scores in scores_by_model.items():
        scores.to_csv(directory / f"{model}.csv", index=False)
    return [directory / f"{model}.csv" for model in scores_by_model]


def compute_ratings(scores_by_model):
    standings = compute_leaderboard(scores_by_model, "score").standings
    return {standing.model: (standing.elo, *standing.interval) for standing in standings}


@pytest.mark.filterwarnings("error")
def test_odds_of_ten_to_one_are_400_points():
    ranks = np.array([[1, 2]] * 10 + [[2, 1]])

    first, second = fit_elo_ratings(ranks, np.full(11, 1000))

    assert first - second == pytest.approx(400, abs=0.2)


@settings(max_examples=3)
@given(seed=st.integers(0, 99))
def test_ratings_are_invariant_to_order_and_dataset_scale(seed):
    rng = np.random.default_rng(seed)
    values = dict(zip("abc", rng.normal(size=(3, 12)), strict=True))
    scales = np.exp(rng.normal(0, 3, 12))

    expected = compute_ratings({model: make_scores(values[model]) for model in "abc"})
    actual = compute_ratings({model: make_scores(values[model] * scales)[::-1] for model in "cba"})

    for model in "abc":
        assert actual[model] == pytest.approx(expected[model], abs=0.5)


def test_leaderboard_ranks_by_task_error(tmp_path):
    errors = np.arange(1.0, 21)
    files = write_scores_files(
        tmp_path,
        poor=make_scores(np.ones(20), task_error=errors + 2, seconds=1.0),
        good=make_scores(np.zeros(20), task_error=errors + 3 * (errors > 18), seconds=errors),
        incomplete=make_scores(np.ones(20), task_error=np.where(errors > 1, errors + 1, np.nan)),
    )

    result = json.loads(run_cli("leaderboard", *files, "--anchor", "poor", "--json").stdout)

    assert [standing["model"] for standing in result["standings"]] == ["good", "incomplete", "poor"]
    good, incomplete, poor = result["standings"]
    assert result["tables"] == 19
    assert result["left_out"] == {"b/table 0": "incomplete"}
    assert poor["elo"] == 1000
    assert good["mean_rank"] == pytest.approx(23 / 19)
    assert good["seconds"] == 11
    assert incomplete["seconds"] is None
    assert 1000 < good["interval"][0] < good["elo"] < good["interval"][1]
    assert "TabArena" not in run_cli("leaderboard", *files).stdout
    assert "2 to 100 scores files" in run_cli("leaderboard", files[0]).stderr


@pytest.mark.parametrize(("dataset_count", "is_significant"), [(1, False), (3, False), (20, True)])
def test_winning_every_dataset_is_significant_only_with_many(dataset_count, is_significant):
    seconds = {"fast": make_scores(np.zeros(dataset_count)), "slow": make_scores(np.ones(dataset_count))}

    first, _ = compute_leaderboard(seconds, "seconds", anchor="slow").standings

    assert first.model == "fast"
    assert (first.interval[0] > 1000.5) == is_significant
