"""The MLflow store and the models that an earlier release logged."""

import mlflow.pyfunc
import pandas as pd
import pytest
from mlflow import MlflowClient

from tests.released.observations import to_json_value
from tests.released.support import assert_matches, read_expected
from tests.support.helpers import run_cli

TOLERANCE = 1e-4
EXPECTED = read_expected("02389b7")["mlflow_models"]


@pytest.mark.parametrize("index", range(len(EXPECTED["predictions"])))
def test_model_predicts_as_recorded(get_stored_directory, index):
    stored_directory = get_stored_directory("02389b7")
    path = list(EXPECTED["predictions"])[index]
    table = pd.read_parquet(stored_directory / "mlflow-input.parquet")

    predictions = mlflow.pyfunc.load_model(stored_directory / path).predict(table, EXPECTED["params"])

    assert_matches(to_json_value(predictions), EXPECTED["predictions"][path], TOLERANCE)


def test_sync_continues_stored_runs(enter_stored_copy, tmp_path):
    enter_stored_copy("02389b7")
    client = MlflowClient(f"sqlite:///{tmp_path}/02389b7/custom/mlflow.db")
    experiment_ids = [experiment.experiment_id for experiment in client.search_experiments()]
    stored_runs = {run.info.run_name: run.info.run_id for run in client.search_runs(experiment_ids)}
    stored_run_count = len(client.search_runs(experiment_ids))

    result = run_cli("sync", "custom")

    assert result.exit_code == 0, result.stderr
    assert len(client.search_runs(experiment_ids)) == stored_run_count
    history = client.get_metric_history(stored_runs["components/seed-0"], "value_mse")
    assert [metric.step for metric in history] == [2, 4, 6]
