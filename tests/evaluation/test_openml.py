"""The real `openml` client, against a mock server on loopback."""

import threading

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from experiments.suite import OPENML_IDS_BY_SPLIT, write_suite
from tabjepa.evaluation.suites import load_suite
from tests.evaluation.openml_server import (
    ANNEAL_ID,
    BUSY_ID,
    CLASSIFICATION_ID,
    CREDIT_ID,
    IRIS,
    REGRESSION_ID,
    SERVER_ERROR_ID,
    TEST_FOLDS,
    TRUNCATED_ID,
    UNKNOWN_ID,
    UNPARSABLE_ARFF,
    UNRESPONSIVE_ID,
    MockOpenmlServer,
)
from tests.support.helpers import SMOKE_STUDY, run_cli
from tests.support.processes import find_free_port


@pytest.fixture
def server(monkeypatch, tmp_path):
    with MockOpenmlServer() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setenv("TABJEPA_OPENML_SERVER", f"{server.base_url}/api/v1/xml")
        monkeypatch.setenv("TABJEPA_CACHE", str(tmp_path / "cache"))
        yield server
        server.is_closing.set()
        server.shutdown()


def format_suite(*openml_ids):
    return f"openml:{','.join(map(str, openml_ids))}"


def test_failed_downloads_are_reported_and_retried(server, tmp_path, monkeypatch):
    monkeypatch.setenv("TABJEPA_OPENML_TIMEOUT", "4")
    expected_errors = {
        UNKNOWN_ID: "Unknown dataset",
        TRUNCATED_ID: "Checksum",
        SERVER_ERROR_ID: "500",
        UNRESPONSIVE_ID: "timed out",
    }
    suite = format_suite(CLASSIFICATION_ID, REGRESSION_ID, *expected_errors)
    file = tmp_path / "scores.csv"

    assert run_cli("score", "linear", "--suite", suite, "--out", file).exit_code == 0

    scores = pd.read_csv(file).set_index("openml_id")
    assert scores["task"].dropna().to_dict() == {CLASSIFICATION_ID: "classification", REGRESSION_ID: "regression"}
    assert scores["score"].dropna().min() > 0.9
    for openml_id, expected_error in expected_errors.items():
        assert expected_error in scores.loc[openml_id, "error"]
    assert "Unknown dataset" in run_cli("compare", file, file).stdout

    # A second fetch requests only what failed.
    server.truncates_file = False
    server.requested_paths.clear()
    assert "2 of 2" in run_cli("fetch", format_suite(CLASSIFICATION_ID, TRUNCATED_ID)).stdout
    assert all(path.endswith(f"/{TRUNCATED_ID}") for path in server.requested_paths)

    # Scoring a fetched dataset needs no request.
    server.requested_paths.clear()
    assert run_cli("score", "linear", "--suite", format_suite(CLASSIFICATION_ID), "--out", file).exit_code == 0
    assert not server.requested_paths

    # Other suites that list the dataset report the stored cause.
    paper_datasets = load_suite("paper")
    assert len(paper_datasets) == 147
    unknown_dataset = next(dataset for dataset in paper_datasets if dataset.openml_id == str(UNKNOWN_ID))
    with pytest.raises(ValueError, match="Unknown dataset"):
        unknown_dataset.load_arrays()


def test_busy_server_is_retried_and_unparsable_arff_falls_back_to_parquet(server, tmp_path):
    suite = format_suite(CLASSIFICATION_ID, BUSY_ID, *UNPARSABLE_ARFF)

    assert run_cli("score", "linear", "--suite", suite, "--out", tmp_path / "scores.csv").exit_code == 0

    scores = pd.read_csv(tmp_path / "scores.csv")
    assert scores["error"].isna().all(), list(scores["error"])
    assert scores["score"].min() > 0.9
    parquet_paths = {path for path in server.requested_paths if path.endswith(".pq")}
    assert parquet_paths == {f"/bucket/dataset_{openml_id}.pq" for openml_id in UNPARSABLE_ARFF}


def test_study_keeps_copy_of_suite_and_reports_missing_datasets(server, tmp_path, monkeypatch):
    command = ["run", SMOKE_STUDY, "--local", "--out", tmp_path / "out", "--set", "scoring.suite=openml-suite:9"]
    assert run_cli(*command, "--set", "arms.jepa=false").exit_code == 0
    monkeypatch.setenv("TABJEPA_CACHE", str(tmp_path / "another machine"))
    server.requested_paths.clear()

    assert run_cli(*command).exit_code == 0

    assert not server.requested_paths
    assert pd.read_csv(tmp_path / "out/jepa/seed-0/scores.csv")["score"].count() == 1
    assert "Unknown dataset" in (tmp_path / "out/report.html").read_text()


def test_benchmark_suite_is_rebuilt_with_names_and_tasks_of_paper(server, tmp_path):
    benchmark_ids = {str(openml_id) for ids in OPENML_IDS_BY_SPLIT.values() for openml_id in ids}
    assert len(benchmark_ids & {dataset.openml_id for dataset in load_suite("paper")}) == 82

    write_suite(tmp_path / "suite", {"tune": [ANNEAL_ID], "test": [CREDIT_ID]})

    index = pd.read_csv(tmp_path / "suite/index.csv").set_index("openml_id")
    assert list(index.loc[ANNEAL_ID, ["name", "task", "split"]]) == ["anneal", "classification", "tune"]
    assert [dataset.load_arrays()[0].shape for dataset in load_suite(str(tmp_path / "suite"))] == [(150, 4)] * 2


def test_fetch_gives_up_on_unreachable_server(monkeypatch, tmp_path):
    monkeypatch.setenv("TABJEPA_OPENML_SERVER", f"http://127.0.0.1:{find_free_port()}/api/v1/xml")
    monkeypatch.setenv("TABJEPA_CACHE", str(tmp_path))

    result = run_cli("fetch", "paper")

    assert result.exit_code == 2
    assert "no dataset of paper could be fetched: ConnectionError" in result.stderr
    assert result.stderr.count("not fetched") == 1


@pytest.mark.parametrize("study", ["paper", "replica", "seeds"])
def test_study_with_unavailable_suite_fails_before_training(study, tmp_path):
    result = run_cli("run", study, "--out", tmp_path / "out")

    assert result.exit_code == 2
    assert "no dataset of paper could be fetched" in result.stderr
    assert "--set scoring.suite" in result.stderr
    assert not (tmp_path / "out").exists()


def test_tabarena_protocol_uses_openml_folds_where_available(server, tmp_path):
    features = IRIS.drop(columns="species")
    labels = IRIS["species"]
    expected_errors = []
    for repeat, fold in np.ndindex(2, 3):
        is_test = TEST_FOLDS[repeat] == fold
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(features[~is_test], labels[~is_test])
        expected_errors.append(log_loss(labels[is_test], model.predict_proba(features[is_test])))
    suite = format_suite(ANNEAL_ID, CREDIT_ID)

    result = run_cli("score", "linear", "--suite", suite, "--protocol", "tabarena", "--out", tmp_path / "scores.csv")

    scores = pd.read_csv(tmp_path / "scores.csv").set_index("openml_id")
    assert list(scores["limits"]) == ["whole tables, 6 of OpenML's folds", "whole tables, 30 of our own folds"]
    assert "TabArena result: 1 " in result.stdout
    assert scores.loc[ANNEAL_ID, "task_error"] == pytest.approx(np.mean(expected_errors), rel=1e-3)
