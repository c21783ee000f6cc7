"""Reading back what a sync has logged."""

from mlflow import MlflowClient

from tests.support.helpers import run_cli


def sync_directory(study_directory, store, experiment):
    result = run_cli("sync", study_directory, "--uri", store.uri, "--experiment", experiment)
    assert result.exit_code == 0, result.stderr
    return result


def get_runs_by_name(store, experiment_name):
    client = MlflowClient(store.uri)
    experiment = client.get_experiment_by_name(experiment_name)
    runs = client.search_runs([experiment.experiment_id]) if experiment else []
    return {run.info.run_name: run for run in runs}


def list_logged_steps(store, run, key):
    return sorted(metric.step for metric in MlflowClient(store.uri).get_metric_history(run.info.run_id, key))
