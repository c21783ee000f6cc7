"""The sign test, and `tabjepa compare`."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tabjepa.evaluation.published import load_published_scores
from tabjepa.statistics.sign_test import compute_sign_test_p_value
from tests.support.helpers import run_cli

HEADER = "benchmark,dataset,openml_id,task,classes,score\n"


def write_scores_file(path, tasks, scores):
    rows = [f"b,d{index},,{task},2,{score}\n" for index, (task, score) in enumerate(zip(tasks, scores, strict=True))]
    path.write_text(HEADER + "".join(rows))
    return path


def compare_as_json(*arguments):
    return json.loads(run_cli("compare", *arguments, "--json").stdout)


def get_counts(entry):
    return entry["wins"], entry["losses"], entry["ties"]


@given(wins=st.integers(0, 120), losses=st.integers(0, 120))
@example(wins=0, losses=0)
def test_p_value_is_exact_binomial_probability(wins, losses):
    total = wins + losses
    extreme_counts = [count for count in range(total + 1) if abs(2 * count - total) >= abs(wins - losses)]
    expected = sum(math.comb(total, count) for count in extreme_counts) / 2**total

    assert compute_sign_test_p_value(wins, losses) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("wins", "losses", "expected"), [(32, 70, 0.00021), (8, 24, 0.007), (29, 63, 0.00051)])
def test_p_values_match_paper(wins, losses, expected):
    assert round(compute_sign_test_p_value(wins, losses), 5) == expected


def test_published_scores_reproduce_counts_of_paper():
    result = compare_as_json("paper:jepa", "paper:ds")

    assert len(load_published_scores("ds")) == 147
    assert get_counts(result["classification"]) == (32, 69, 14)
    assert get_counts(result["regression"]) == (7, 23, 2)
    distinct = result["one_per_name"]["classification"]
    assert (distinct["wins"], distinct["losses"], round(distinct["p"], 5)) == (29, 63, 0.00051)
    for strata in (result["by_classes"], result["by_benchmark"]["classification"]):
        assert tuple(np.sum([get_counts(entry) for entry in strata.values()], axis=0)) == (32, 69, 14)


def test_infinite_score_counts_and_keeps_json_valid(tmp_path):
    a = write_scores_file(tmp_path / "a.csv", ["regression"] * 2, ["-inf", 0.5])
    b = write_scores_file(tmp_path / "b.csv", ["regression"] * 2, [0.1, 0.3])

    entry = compare_as_json(a, b)["regression"]

    assert (entry["wins"], entry["losses"], entry["mean_a"]) == (1, 1, None)


def test_compare_reads_spreadsheet_export_and_lists_excluded_datasets(tmp_path):
    tasks = ["classification"] * 5 + ["regression"] * 2
    a = write_scores_file(tmp_path / "a.csv", tasks, [0.9, 0.9, 0.9, 0.5, 0.7, 0.1, ""])
    b = write_scores_file(tmp_path / "b.csv", tasks, [0.8, 0.8, 0.8, 0.6, 0.7, 0.2, 0.3])
    header, *rows = b.read_text().upper().replace(",", ";").replace(".", ",").splitlines()
    b.write_text("\r\n".join(["Scores of B", header, *reversed(rows), ";;;;;"]))

    result = compare_as_json(a, b)

    expected = {"wins": 3, "losses": 1, "ties": 1, "p": 0.625, "mean_a": 0.78, "mean_b": 0.74}
    assert result["classification"] == pytest.approx(expected)
    assert get_counts(result["regression"]) == (0, 1, 0)
    assert result["regression"]["p"] == 1
    assert result["left_out"] == ["b/d6"]
    assert "3:1" in run_cli("compare", a, b).stdout


def test_lower_log_loss_wins(tmp_path):
    for name, log_loss in (("a", 0.2), ("b", 0.4)):
        row = {"benchmark": "b", "dataset": "d", "task": "classification", "score": 0.5, "log_loss": log_loss}
        pd.DataFrame([row]).to_csv(tmp_path / name, index=False)

    assert compare_as_json(tmp_path / "a", tmp_path / "b", "--metric", "log_loss")["classification"]["wins"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "b,d0,,regression,,1\nb,d0,,regression,,2\n", "more than one row for b, d0"),
        (HEADER + "b,d0,,regression,,good\n", "'good' is not a number"),
        (HEADER + "b,other,,regression,,1\n", "no scored dataset in common"),
        ("dataset,score\nd0,1\n", "lacks the column(s) benchmark, task"),
    ],
)
def test_compare_rejects_invalid_file(tmp_path, content, message):
    valid_file = write_scores_file(tmp_path / "a.csv", ["regression"], [1])
    (tmp_path / "b.csv").write_text(content)

    result = run_cli("compare", valid_file, tmp_path / "b.csv")

    assert result.exit_code == 2
    assert message in result.stderr
