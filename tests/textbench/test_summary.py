"""The summary tables of a text benchmark, computed from hand-written results."""

import io

import numpy as np
import pandas as pd
import pytest

from tabjepa.textbench.summary import PIPELINE_COLUMNS, make_summary_tables

FOLD_SCORES = {
    ("beer", "linear", "none", ""): [0.5, 0.5],
    ("beer", "linear", "raw", ""): [0.55, 0.55],
    ("beer", "linear", "ngram", "pca"): [2 / 3, 5 / 7],
    ("beer", "linear", "bert", "pca"): [0.7, 0.7],
    # Only ngram was run with this reducer, so it does not count for the wins.
    ("beer", "linear", "ngram", "shap"): [0.9, 0.9],
    ("wine", "linear", "ngram", "pca"): [0.8, np.nan],
}


def summarize_scores(fold_scores):
    rows = [
        (*pipeline, score, "ValueError: too few rows" if np.isnan(score) else "")
        for pipeline, scores in fold_scores.items()
        for score in scores
    ]
    return make_summary_tables(pd.DataFrame(rows, columns=[*PIPELINE_COLUMNS, "score", "error"]), fold_count=2)


def read_csv(table):
    return pd.read_csv(io.StringIO(table.to_csv()))


def test_csv_is_unrounded_and_text_is_rounded():
    table = summarize_scores(FOLD_SCORES)["pipelines"]
    csv = read_csv(table)
    assert list(csv) == [*PIPELINE_COLUMNS, "with text", "with text sd", "without", "without sd", "gain"]
    row = csv.set_index(["embedder", "reducer"]).loc["ngram", "pca"]
    assert row["with text"] == pytest.approx(29 / 42, abs=1e-15)
    assert row["gain"] == pytest.approx(29 / 42 - 0.5, abs=1e-15)
    rows = table.to_text().rows
    assert ["beer", "linear", "ngram", "pca", "0.690 ± 0.034", "0.500 ± 0.000", "+0.190"] in rows
    assert ["beer", "linear", "raw", "-", "0.550 ± 0.000", "0.500 ± 0.000", "+0.050"] in rows


def test_wins_compare_embedders_on_shared_reducers():
    wins = read_csv(summarize_scores(FOLD_SCORES)["wins"])
    assert wins.to_dict("list") == {"embedder": ["bert", "ngram"], "linear": [1, 0], "any model": [1, 0]}


def test_pipeline_with_failed_fold_is_listed_and_not_averaged():
    tables = summarize_scores(FOLD_SCORES)
    assert read_csv(tables["failed"])[["dataset", "cause"]].to_numpy().tolist() == [
        ["wine", "ValueError: too few rows"]
    ]
    assert read_csv(tables["best"])[["dataset", "reducer"]].to_numpy().tolist() == [["beer", "shap"]]


def test_tables_without_text_pipelines_are_empty():
    tables = summarize_scores({("beer", "linear", "none", ""): [0.5, 0.5]})
    assert all(read_csv(table).empty for table in tables.values())
    assert list(read_csv(tables["wins"])) == ["embedder", "any model"]
