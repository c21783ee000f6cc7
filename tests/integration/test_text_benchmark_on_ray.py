"""The text benchmark as Ray tasks, synchronized to MLflow."""

import subprocess

import pandas as pd
import pytest
from mlflow import MlflowClient

from tests.support.helpers import run_cli
from tests.support.processes import TABJEPA_COMMAND
from tests.textbench.helpers import make_benchmark_command, write_review_suite


@pytest.mark.ray
def test_benchmark_runs_on_ray_and_logs_each_pipeline_once(tmp_path):
    options = ["--embedder=ngram", "--reducer=ridge", "--model=linear"]
    command = make_benchmark_command(write_review_suite(tmp_path), *options)
    subprocess.run([*TABJEPA_COMMAND, *command], check=True)
    assert run_cli(*command).exit_code == 0

    client = MlflowClient(f"sqlite:///{tmp_path}/out/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("tabjepa-text").experiment_id])
    assert len(runs) == 5
    run_id = next(run.info.run_id for run in runs if run.info.run_name == "sums/linear/ngram/ridge")
    logged_scores = [metric.value for metric in client.get_metric_history(run_id, "score")]
    scores = pd.read_csv(tmp_path / "out/scores.csv").query("dataset == 'sums' and embedder == 'ngram'")
    assert logged_scores == pytest.approx(list(scores["score"]))
