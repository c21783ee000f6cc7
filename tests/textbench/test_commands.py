"""The commands `tabjepa text benchmark`, `counterexamples` and `audit`, run in this process."""

import numpy as np
import pandas as pd
import pytest

from tests.support.helpers import read_all_files, run_cli
from tests.text.reviews import TRAIN_LABELS, TRAIN_TABLE
from tests.textbench.helpers import make_benchmark_command, write_review_suite


@pytest.fixture
def suite_directory(tmp_path):
    return write_review_suite(tmp_path)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def test_benchmark_measures_gain_and_runs_only_missing_cells(suite_directory, output_directory):
    command = make_benchmark_command(suite_directory, "--local", "--embedder=ngram")
    assert run_cli(*command).exit_code == 0
    initial_cells = read_all_files(output_directory / "cells")
    assert len(initial_cells) == 16

    result = run_cli(*command, "--embedder=chars", "--embedder=raw")

    assert result.exit_code == 0
    assert result.stderr.count("\n") == 12  # One line for each new cell.
    assert initial_cells.items() < read_all_files(output_directory / "cells").items()
    pipelines = pd.read_csv(output_directory / "pipelines.csv").set_index(["dataset", "model", "embedder"])
    assert (pipelines["gain"] > 0.3).all()
    scores = pd.read_csv(output_directory / "scores.csv")
    fold_scores = scores.query("dataset == 'sums' and model == 'xgboost' and embedder == 'ngram'")["score"]
    summary = pipelines.loc[("sums", "xgboost", "ngram"), ["with text", "with text sd"]]
    assert list(summary) == pytest.approx([fold_scores.mean(), fold_scores.std()], abs=1e-12)
    assert pd.read_csv(output_directory / "wins.csv")["any model"].sum() >= 2

    assert "use the same settings" in run_cli(*command, "--rows=50").stderr
    TRAIN_TABLE.assign(label=1 - TRAIN_LABELS).to_csv(suite_directory / "text.csv", index=False)
    assert "the table labels has changed" in run_cli(*command).stderr


def test_checkpoint_with_raw_table_uses_text_columns_of_index(suite_directory, output_directory):
    # Without spaces, the reviews look like codes and would not be detected as text.
    table = TRAIN_TABLE.assign(label=TRAIN_LABELS, review=TRAIN_TABLE["review"].str.replace(" ", "/"))
    table.to_csv(suite_directory / "text.csv", index=False)
    options = ["--local", "--embedder=raw", "--model=default", "--dataset=labels"]
    assert run_cli(*make_benchmark_command(suite_directory, *options)).exit_code == 0
    assert pd.read_csv(output_directory / "scores.csv").query("embedder == 'raw'")["score"].min() > 0.9


@pytest.mark.parametrize("max_value_count", [2**28, 100])
def test_unreduced_embeddings_exceed_budget_up_to_size_limit(
    suite_directory, output_directory, monkeypatch, max_value_count
):
    monkeypatch.setattr("tabjepa.textbench.datasets.MAX_UNREDUCED_VALUES", max_value_count)
    word_ids = np.random.default_rng(0).integers(12, size=600)
    table = pd.DataFrame({"review": [f"word{word_id}" for word_id in word_ids], "size": 1.0, "label": word_ids % 2})
    table.to_csv(suite_directory / "text.csv", index=False)
    options = "--local --dataset=labels --embedder=ngram --reducer=none --reducer=ttest --model=xgboost --features=2"

    result = run_cli(*make_benchmark_command(suite_directory, *options.split()))

    scores = pd.read_csv(output_directory / "scores.csv").groupby("reducer")["score"].mean()
    assert scores["ttest"] < 0.8
    if max_value_count == 100:
        assert result.exit_code == 1
        assert "7,200 values; the limit is 100" in pd.read_csv(output_directory / "failed.csv")["cause"][0]
    else:
        assert result.exit_code == 0
        assert scores["none"] == 1


def test_failed_cells_are_listed_and_other_cells_continue(suite_directory, output_directory):
    options = ["--local", "--embedder=ngram", "--reducer=ttest", "--model=sklearn.svm:SVC"]
    assert run_cli(*make_benchmark_command(suite_directory, *options)).exit_code == 1
    causes = set(pd.read_csv(output_directory / "failed.csv")["cause"])
    assert causes == {"InputError: the model does not support regression"}
    assert list(pd.read_csv(output_directory / "best.csv")["dataset"]) == ["labels"]


@pytest.mark.parametrize(
    ("option", "expected_error"),
    [
        ("--embedder=glove", "no embedder"),
        ("--reducer=umap", "no reducer"),
        ("--model=xgbost", "not a checkpoint"),
        ("--dataset=beer", "has labels, sums"),
        ("--folds=1", "folds"),
    ],
)
def test_benchmark_rejects_invalid_option_before_writing(suite_directory, output_directory, option, expected_error):
    result = run_cli(*make_benchmark_command(suite_directory, option))
    assert result.exit_code == 2
    assert expected_error in result.stderr
    assert not output_directory.exists()


def test_ngrams_find_every_leak_except_unseen_synonyms(tmp_path):
    scores_path = tmp_path / "scores.csv"
    result = run_cli("text", "counterexamples", "--embedder=ngram", "--model=linear", "--out", scores_path)
    assert result.exit_code == 0, result.stderr
    scores = pd.read_csv(scores_path).set_index("table")
    assert len(scores) == 5
    assert scores["complete leak"].min() > 0.97
    assert scores.loc["diabetes", "unseen synonyms"] < 0.85 < scores.loc["diabetes", "among conflicting words"]


@pytest.mark.parametrize(
    ("columns", "expected_exit_code", "expected_results"),
    [
        ({"y": TRAIN_LABELS + TRAIN_TABLE["size"] / 2}, 0, ["passes", "passes", "passes"]),
        ({"y": TRAIN_LABELS}, 1, ["passes", "passes", "fails"]),
        ({"y": TRAIN_TABLE["size"] ** 3}, 1, ["passes", "fails", "passes"]),
        ({"y": TRAIN_LABELS, "review": [f"A-{label}" for label in TRAIN_LABELS]}, 1, ["fails", "fails", "passes"]),
    ],
    ids=["both signals", "text signal", "structured signal", "short codes"],
)
def test_audit_requires_free_text_and_both_signals(tmp_path, columns, expected_exit_code, expected_results):
    TRAIN_TABLE.assign(**columns).to_csv(tmp_path / "table.csv", index=False)
    result = run_cli("text", "audit", tmp_path / "table.csv", "--target", "y")
    assert result.exit_code == expected_exit_code
    assert [word for word in result.stdout.split() if word in ("passes", "fails")] == expected_results
