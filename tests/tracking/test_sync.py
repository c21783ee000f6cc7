import json
import shutil

import mlflow
import numpy as np
import pandas as pd
from mlflow import MlflowClient
from sklearn.datasets import load_diabetes

from tabjepa import TabJEPARegressor
from tabjepa.tracking.store import TrackingStore
from tests.support.helpers import run_local_study, write_study_file
from tests.support.outcomes import read_metric_rows
from tests.tracking.support import get_runs_by_name, list_logged_steps, sync_directory


def test_logged_model_predicts_like_its_checkpoint(store, study_copy, monkeypatch):
    sync_directory(study_copy, store, "models")
    run = get_runs_by_name(store, "models")["ds/seed-0"]
    table = load_diabetes(as_frame=True).frame
    train = table[:50]
    train_features = train.drop(columns="target")
    test_features = table[50:60].drop(columns="target")

    def predict_with_checkpoint(address):
        return TabJEPARegressor(address).fit(train_features, train["target"]).predict(test_features)

    expected = predict_with_checkpoint(study_copy / "ds/seed-0/final")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    model = mlflow.pyfunc.load_model(run.data.tags["model_uri"])

    np.testing.assert_allclose(model.predict(pd.concat([train, test_features]))["prediction"], expected)
    for uri in (run.data.tags["model_uri"], f"runs:/{run.info.run_id}/final"):
        np.testing.assert_array_equal(predict_with_checkpoint(uri), expected)


def test_sync_creates_parent_and_children_with_the_same_keys_in_every_arm(store, study_copy):
    sync_directory(study_copy, store, "hierarchy")
    sync_directory(study_copy, store, "hierarchy")

    runs = get_runs_by_name(store, "hierarchy")
    statuses = {name: run.info.status for name, run in runs.items()}
    assert statuses == dict.fromkeys(["smoke", "ds/seed-0", "jepa/seed-0"], "FINISHED")
    ds = runs["ds/seed-0"].data
    jepa = runs["jepa/seed-0"].data
    assert jepa.tags["mlflow.parentRunId"] == runs["smoke"].info.run_id
    assert (jepa.tags["arm"], jepa.tags["seed"]) == ("jepa", "0")
    assert ds.params.keys() == jepa.params.keys()
    assert (ds.params["objective.latent_weight"], jepa.params["objective.latent_weight"]) == ("0.0", "1.0")
    assert {"value_mse", "suite/accuracy", "suite_classification/builtin-iris"} <= ds.metrics.keys()
    assert ds.metrics.keys() < jepa.metrics.keys()
    assert jepa.metrics["target_rank"] == read_metric_rows(study_copy / "jepa/seed-0")[-1]["target_rank"]
    assert list_logged_steps(store, runs["ds/seed-0"], "value_mse") == [10, 20, 30]
    assert list_logged_steps(store, runs["ds/seed-0"], "suite/r2") == [20, 30]
    assert list_logged_steps(store, runs["smoke"], "linear/accuracy") == [0]
    artifacts = MlflowClient(store.uri).list_artifacts(runs["ds/seed-0"].info.run_id)
    assert {"final", "best", "snapshots", "scores.csv", "run.json"} <= {file.path for file in artifacts}


def test_resumed_run_continues_its_mlflow_run_without_duplicate_steps(store, study_copy, finished_study):
    run_directory = study_copy / "ds/seed-0"
    (run_directory / "result.json").unlink()
    (run_directory / "scores.csv").unlink()
    # The first attempt took these steps at other times and speeds, and was then rolled back.
    first_attempt = [row | {"time": 1, "seconds": 2} for row in read_metric_rows(run_directory)[:2]]
    (run_directory / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in first_attempt))
    sync_directory(study_copy, store, "resumed")
    before = get_runs_by_name(store, "resumed")["ds/seed-0"]

    shutil.copytree(finished_study, study_copy, dirs_exist_ok=True)
    sync_directory(study_copy, store, "resumed")

    after = get_runs_by_name(store, "resumed")["ds/seed-0"]
    assert (before.info.status, after.info.status) == ("KILLED", "FINISHED")
    assert after.info.run_id == before.info.run_id
    assert list_logged_steps(store, after, "value_mse") == [10, 20, 30]
    assert list_logged_steps(store, after, "seconds") == [10, 20, 30]


def test_extended_run_gets_new_steps_scores_limit_and_model(store, tmp_path):
    study_file = write_study_file(tmp_path, {"a": {}})
    model_uris = set()
    for max_steps in (3, 6):
        assert run_local_study(study_file, f"stop.max_steps={max_steps}").exit_code == 0
        for _ in range(2):
            sync_directory(tmp_path / "out", store, "extended")
            run = get_runs_by_name(store, "extended")["a/seed-0"]
            model_uris.add(run.data.tags["model_uri"])

    assert list_logged_steps(store, run, "value_mse") == [2, 3, 4, 6]
    assert list_logged_steps(store, run, "suite/accuracy") == [3, 6]
    assert run.data.tags["stop.max_steps"] == "6"
    assert run.info.status == "FINISHED"
    assert len(model_uris) == 2


def test_ui_url_omits_credentials():
    assert TrackingStore("https://me:secret@host/mlflow/").ui_url == "https://host/mlflow"
