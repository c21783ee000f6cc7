"""Scores files, and the protocol that they record."""

import json

import pandas as pd
import pytest

from tabjepa.evaluation.scores import make_scores_frame, melt_scores
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tests.support.helpers import run_cli


@pytest.fixture
def mixed_files(tmp_path):
    """The scores of one model under two protocols."""
    files = {protocol: tmp_path / f"{protocol}.csv" for protocol in ("paper", "fair")}
    for protocol, file in files.items():
        run_cli("score", "linear", "--protocol", protocol, "--rows", 32, "--features", 3, "--splits", 1, "--out", file)
    return files


def test_limits_have_text_of_stored_scores():
    assert ProtocolSettings().limits == "1024 rows, 64 features, 512 test rows, 3 split(s)"
    assert ProtocolSettings(protocol="tabarena").limits == "whole tables, up to 30 fold(s)"


def test_compare_warns_about_different_or_missing_protocols(mixed_files):
    paper_file, fair_file = mixed_files.values()

    assert "The protocols differ" in run_cli("compare", paper_file, fair_file).stderr
    assert json.loads(run_cli("compare", fair_file, fair_file, "--json").stdout)["warnings"] == []

    pd.read_csv(paper_file).drop(columns=["protocol", "limits"]).to_csv(paper_file, index=False)
    assert "does not record its protocol" in run_cli("compare", paper_file, fair_file).stderr


@pytest.mark.parametrize(("options", "exit_code"), [([], 2), (["--mixed"], 0)])
def test_leaderboard_accepts_different_protocols_only_with_flag(mixed_files, options, exit_code):
    result = run_cli("leaderboard", *mixed_files.values(), *options)

    assert result.exit_code == exit_code
    assert "under paper (32 rows" in result.stderr
    assert "under fair (32 rows" in result.stderr


def test_long_format_names_score_by_task_and_omits_missing_values():
    scores = make_scores_frame(
        [
            {"benchmark": "b", "dataset": "iris", "task": "classification", "score": 0.9, "auroc": 0.95},
            {"benchmark": "b", "dataset": "diabetes", "task": "regression", "score": 0.4},
            {"benchmark": "b", "dataset": "unfetched", "task": "", "error": "not fetched"},
        ]
    )

    assert melt_scores(scores).to_numpy().tolist() == [
        ["b", "iris", "classification", "accuracy", 0.9],
        ["b", "diabetes", "regression", "r2", 0.4],
        ["b", "iris", "classification", "auroc", 0.95],
    ]
