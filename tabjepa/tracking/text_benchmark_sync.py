"""Sync of a text benchmark directory to MLflow: a parent run, and a child run for each completed pipeline."""

import json
import time

from mlflow.entities import Metric, Param

from tabjepa.textbench.directory import BenchmarkDirectory
from tabjepa.textbench.summary import PIPELINE_COLUMNS, compute_pipeline_means
from tabjepa.tracking.client import PARENT_RUN_TAG, Experiment
from tabjepa.tracking.store import TrackingStore

BENCHMARK_TAG = "tabjepa.text_benchmark_id"
PIPELINE_TAG = "tabjepa.pipeline"
# The parent run's value of PIPELINE_TAG.
PARENT_KEY = ""
SUMMARY_METRICS = ("mean", "std", "gain")


def sync_text_benchmark(store: TrackingStore, experiment_name: str, directory: BenchmarkDirectory) -> None:
    """Log the results that MLflow lacks. The sync is idempotent, so it can be interrupted and repeated."""
    experiment = Experiment.get_or_create(store, experiment_name)
    client = experiment.client
    manifest = directory.manifest_file.read_json()
    existing_runs = {
        run.data.tags.get(PIPELINE_TAG, PARENT_KEY): run.info
        for run in experiment.find_runs(BENCHMARK_TAG, manifest["id"])
    }

    def get_or_create_run(key: str, name: str, tags: dict[str, str]) -> str:
        if key in existing_runs:
            return str(existing_runs[key].run_id)
        return experiment.create_run(name, {**tags, BENCHMARK_TAG: manifest["id"], PIPELINE_TAG: key})

    parent_id = get_or_create_run(PARENT_KEY, f"text benchmark {directory.root.name}", {})
    client.log_batch(parent_id, params=[Param(name, str(value)) for name, value in manifest["settings"].items()])

    results = directory.read_results()
    fold_scores = results.groupby(PIPELINE_COLUMNS)["score"]
    means = compute_pipeline_means(results, manifest["settings"]["folds"]).dropna(subset="gain")
    timestamp_ms = int(time.time() * 1000)
    for row in means.to_dict("records"):
        pipeline = tuple(row[column] for column in PIPELINE_COLUMNS)
        key = json.dumps(pipeline)
        if key in existing_runs and existing_runs[key].status == "FINISHED":
            continue
        run_id = get_or_create_run(key, "/".join(filter(None, pipeline)), {PARENT_RUN_TAG: parent_id})
        if not client.get_run(run_id).data.metrics:
            metrics = [Metric(name, row[name], timestamp_ms, 0) for name in SUMMARY_METRICS]
            for fold, score in enumerate(fold_scores.get_group(pipeline)):
                metrics.append(Metric("score", score, timestamp_ms, fold))
            client.log_batch(run_id, metrics, [Param(column, row[column]) for column in PIPELINE_COLUMNS])
        client.set_terminated(run_id)

    csv_files = [directory.root / name for name in directory.root.list_names() if name.endswith(".csv")]
    experiment.upload_files(parent_id, csv_files)
    client.set_terminated(parent_id, "FAILED" if results["score"].isna().any() else "FINISHED")
