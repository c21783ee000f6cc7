"""Sync of a study directory to MLflow: a parent run for the study, and a child run for each of its runs.

What has been logged is read back from MLflow, so a sync can be interrupted and repeated without logging a step twice.
"""

import json
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from mlflow.entities import Metric, Param, RunTag

from tabjepa.evaluation.scores import compute_mean_scores, load_scores
from tabjepa.model.checkpoint_config import list_checkpoint_files
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.manifest import StudyManifest
from tabjepa.study.reconciliation import EXTENDABLE_LIMITS
from tabjepa.study.specification import EXECUTION_SECTIONS, Run
from tabjepa.study.status import RunStatus, read_run_status
from tabjepa.study.trees import flatten_tree
from tabjepa.tracking.client import MAX_KEY_LENGTH, PARENT_RUN_TAG, Experiment
from tabjepa.tracking.mlflow_internals import save_chart_view
from tabjepa.tracking.pyfunc import log_model
from tabjepa.tracking.store import TrackingStore
from tabjepa.training.run_directory import RunDirectory

STUDY_TAG = "tabjepa.study_id"
# The run's name. The parent run has no such tag.
RUN_TAG = "tabjepa.run"
# On the parent run: the directory's content digest at the last complete sync.
DIGEST_TAG = "tabjepa.stamp"
# On a child run: the revision that has been synced completely.
SYNCED_REVISION_TAG = "tabjepa.complete"
MODEL_URI_TAG = "model_uri"
MODEL_REVISION_TAG = "tabjepa.model_of"
# The revision of a run that was never extended. Existing stores contain this value.
FIRST_REVISION = "true"

MLFLOW_STATUS_BY_STATE = {
    "running": "RUNNING",
    "scoring": "RUNNING",
    "stopped": "KILLED",
    "done": "FINISHED",
    "failed": "FAILED",
}
# The parent run takes the first of these states that any of its runs has.
PARENT_STATE_PRECEDENCE = ("stopped", "failed", "done")
CHARTED_METRICS = ("value_mse", "suite/accuracy", "suite/r2")
MAX_METRIC_NAME_LENGTH = 200
MAX_FAILURE_TAG_LENGTH = 1000


@dataclass
class _ChildRun:
    """What MLflow holds of one run."""

    id: str
    mlflow_status: str
    logged_points: set[tuple[str, int]] = field(default_factory=set)  # (metric, step)
    uploaded_snapshot_steps: set[int] = field(default_factory=set)
    scored_snapshot_steps: set[int] = field(default_factory=set)
    synced_status: RunStatus | None = None

    def list_steps_awaiting_scores(self, run: Run) -> list[int]:
        """Return the steps of uploaded snapshots whose scores are expected and not yet logged."""
        steps = self.uploaded_snapshot_steps - self.scored_snapshot_steps
        return sorted(step for step in steps if step % run.recipe.checkpoints.score_every == 0)


class StudySyncer:
    """Copies a study directory to MLflow incrementally.

    An instance caches what MLflow holds, so discard it after any error.

    Attributes:
        view_url: The URL of the study's learning curves by arm.
    """

    def __init__(self, store: TrackingStore, experiment_name: str, directory: StudyDirectory) -> None:
        """Find the study's runs in `store`, and create or reopen its parent run."""
        self._experiment = Experiment.get_or_create(store, experiment_name)
        self._client = self._experiment.client
        self._directory = directory
        self._manifest_bytes = directory.manifest_file.read_bytes()
        self._manifest = directory.read_manifest()
        self._pending_runs = self._manifest.runs
        self._children: dict[str, _ChildRun] = {}
        self._run_ids: dict[str | None, str] = {}  # by run name, and None for the parent
        self._synced_revisions: dict[str | None, str | None] = {}
        for mlflow_run in self._experiment.find_runs(STUDY_TAG, self._manifest.id):
            name = mlflow_run.data.tags.get(RUN_TAG)
            self._run_ids[name] = mlflow_run.info.run_id
            self._synced_revisions[name] = mlflow_run.data.tags.get(SYNCED_REVISION_TAG)
        self._parent_id = self._run_ids.get(None) or self._create_run(self._manifest.name, {})
        self._client.set_tag(self._parent_id, DIGEST_TAG, "")
        self._client.update_run(self._parent_id, "RUNNING")
        self.view_url = _save_study_view(store, self._experiment, self._manifest)

    def sync_runs(self, has_active_driver: bool) -> None:
        """Log the progress of each started run. Without an active driver, an unfinished run is marked as killed."""
        manifest_bytes = self._directory.manifest_file.read_bytes()
        if manifest_bytes != self._manifest_bytes:  # A tuning round began, or seeds were added.
            self._manifest_bytes = manifest_bytes
            self._manifest = self._directory.read_manifest()
            self._pending_runs = self._manifest.runs
        started_runs = self._directory.filter_started_runs(self._pending_runs)
        completed_names = {run.name for run in started_runs if self._sync_run(run, has_active_driver)}
        self._pending_runs = [run for run in self._pending_runs if run.name not in completed_names]

    def sync_study(self) -> None:
        """Sync the runs, the baselines and the report after training has ended, and close the parent run."""
        directory = self._directory
        content_digest = directory.compute_content_digest()
        self.sync_runs(has_active_driver=False)

        baseline_files = [directory.get_baseline_scores_file(name) for name in self._manifest.scoring.baselines]
        self._log_baseline_means(baseline_files)
        export_files = [entry.location for entry in directory.export_directory.list_files()]
        self._experiment.upload_files(self._parent_id, [directory.manifest_file, directory.report_file])
        self._experiment.upload_files(self._parent_id, baseline_files)
        self._experiment.upload_files(self._parent_id, export_files, "report")

        states = {read_run_status(run, directory, has_active_driver=False).state for run in self._manifest.runs}
        parent_state = next(state for state in PARENT_STATE_PRECEDENCE if state in states)
        self._client.set_terminated(self._parent_id, MLFLOW_STATUS_BY_STATE[parent_state])
        self._client.set_tag(self._parent_id, DIGEST_TAG, content_digest)

    def mark_interrupted(self) -> None:
        """Mark the parent run and every running child run as killed."""
        running_ids = [child.id for child in self._children.values() if child.mlflow_status == "RUNNING"]
        for run_id in [self._parent_id, *running_ids]:
            self._client.set_terminated(run_id, "KILLED")

    def _sync_run(self, run: Run, has_active_driver: bool) -> bool:
        """Sync one run, and return whether it is complete, so that it needs no further sync."""
        run_directory = self._directory.get_run_directory(run)
        # Read the revision before the status, in case the run is extended in between.
        revision = _read_revision(run_directory)
        if self._synced_revisions.get(run.name) == revision:
            return True
        status = read_run_status(run, self._directory, has_active_driver)
        has_started = status.state != "waiting" and run_directory.record_file.exists()
        if not has_started and status.state != "failed":
            return False

        child = self._children.get(run.name) or self._open_child_run(run, run_directory)
        has_changed = status != child.synced_status
        if has_changed:
            self._log_new_metrics(child, _read_validation_metrics(run_directory))
        if self._directory.is_scored:
            self._sync_snapshots(child, run, run_directory)
        if has_changed and status.state in ("done", "failed"):
            self._sync_final_outputs(child, run_directory, status)
        self._set_mlflow_status(child, MLFLOW_STATUS_BY_STATE[status.state])
        child.synced_status = status

        has_ended = status.state == "done" or (status.stop_reason == "divergence" and not has_active_driver)
        if not has_ended or child.list_steps_awaiting_scores(run):
            return False
        self._client.set_tag(child.id, SYNCED_REVISION_TAG, revision)
        self._synced_revisions[run.name] = revision
        del self._children[run.name]
        return True

    def _open_child_run(self, run: Run, run_directory: RunDirectory) -> _ChildRun:
        """Find or create the MLflow run of `run`, read which metrics it has, and log its settings."""
        if run.name not in self._run_ids:
            tags = {RUN_TAG: run.name, PARENT_RUN_TAG: self._parent_id, "arm": run.arm, "seed": str(run.seed)}
            self._run_ids[run.name] = self._create_run(run.name, tags)
        mlflow_run = self._client.get_run(self._run_ids[run.name])
        child = _ChildRun(mlflow_run.info.run_id, mlflow_run.info.status)
        for key in mlflow_run.data.metrics:
            child.logged_points |= {(key, metric.step) for metric in self._client.get_metric_history(child.id, key)}
        self._children[run.name] = child

        parameters = _make_parameters(run, self._manifest)
        new_parameters = [Param(key, value) for key, value in parameters.items() if key not in mlflow_run.data.params]
        # Parameters are immutable, so the current limits of an extended run are tags.
        limit_tags = [
            RunTag(f"stop.{limit}", _format_value(getattr(run.recipe.stop, limit))) for limit in EXTENDABLE_LIMITS
        ]
        self._client.log_batch(child.id, params=new_parameters, tags=limit_tags + _read_provenance_tags(run_directory))
        return child

    def _sync_snapshots(self, child: _ChildRun, run: Run, run_directory: RunDirectory) -> None:
        for step in run_directory.list_snapshot_steps(skip=child.uploaded_snapshot_steps):
            snapshot = run_directory.get_snapshot_directory(step)
            artifact_path = f"snapshots/{snapshot.name}"
            uploaded_paths = [file.path for file in self._client.list_artifacts(child.id, artifact_path)]
            if f"{artifact_path}/config.json" not in uploaded_paths:  # It is uploaded last.
                self._upload_checkpoint(child.id, snapshot, artifact_path)
            child.uploaded_snapshot_steps.add(step)
        for step in child.list_steps_awaiting_scores(run):
            scores_file = run_directory.get_snapshot_scores_file(step)
            if scores_file.exists():
                self._log_new_metrics(child, _make_suite_metrics(load_scores(scores_file), step))
                self._experiment.upload_files(child.id, [scores_file], f"snapshots/{scores_file.parent.name}")
                child.scored_snapshot_steps.add(step)

    def _sync_final_outputs(self, child: _ChildRun, run_directory: RunDirectory, status: RunStatus) -> None:
        if run_directory.scores_file.exists():
            self._log_new_metrics(child, _make_suite_metrics(load_scores(run_directory.scores_file), status.step))
        if self._directory.is_scored:
            if status.stop_reason is not None:
                for checkpoint in (run_directory.final_checkpoint, run_directory.best_checkpoint):
                    self._upload_checkpoint(child.id, checkpoint, checkpoint.name)
            if run_directory.final_checkpoint.exists():
                self._log_final_model(child, run_directory, status.step)
        output_files = [
            run_directory.record_file,
            run_directory.result_file,
            run_directory.scores_file,
            run_directory.metrics_file,
            run_directory.failure_file,
        ]
        self._experiment.upload_files(child.id, output_files)
        outcome_tags = [
            RunTag("stop_reason", status.stop_reason or ""),
            RunTag("failure", (status.cause or "")[:MAX_FAILURE_TAG_LENGTH]),
        ]
        self._client.log_batch(child.id, tags=outcome_tags + _read_provenance_tags(run_directory))

    def _log_final_model(self, child: _ChildRun, run_directory: RunDirectory, step: int) -> None:
        """Log the final checkpoint as a model, once for each revision of the run."""
        tags = self._client.get_run(child.id).data.tags
        revision = _read_revision(run_directory)
        if MODEL_URI_TAG in tags and tags.get(MODEL_REVISION_TAG, FIRST_REVISION) == revision:
            return
        model_uri = log_model(self._experiment, child.id, run_directory.final_checkpoint, step)
        self._client.log_batch(child.id, tags=[RunTag(MODEL_URI_TAG, model_uri), RunTag(MODEL_REVISION_TAG, revision)])

    def _log_baseline_means(self, scores_files: Iterable[Location]) -> None:
        logged_metrics = self._client.get_run(self._parent_id).data.metrics
        for scores_file in filter(Location.exists, scores_files):
            baseline_name = _sanitize_metric_name(scores_file.name.removesuffix(".csv"))
            for metric, mean in compute_mean_scores(load_scores(scores_file)).items():
                key = f"{baseline_name}/{metric}"
                if key not in logged_metrics:
                    self._client.log_metric(self._parent_id, key, mean)

    def _log_new_metrics(self, child: _ChildRun, metrics: Iterable[Metric]) -> None:
        metrics_by_point = {(metric.key, metric.step): metric for metric in metrics}
        new_metrics = [metric for point, metric in metrics_by_point.items() if point not in child.logged_points]
        if new_metrics:
            self._client.log_batch(child.id, metrics=new_metrics)
            child.logged_points.update(metrics_by_point)

    def _set_mlflow_status(self, child: _ChildRun, mlflow_status: str) -> None:
        if mlflow_status == child.mlflow_status:
            return
        if mlflow_status == "RUNNING":
            self._client.update_run(child.id, mlflow_status)
        else:
            self._client.set_terminated(child.id, mlflow_status)
        child.mlflow_status = mlflow_status

    def _upload_checkpoint(self, run_id: str, checkpoint: Location, artifact_path: str) -> None:
        for relative_path in list_checkpoint_files(checkpoint):
            artifact_directory = f"{artifact_path}/{relative_path}".rpartition("/")[0]
            self._experiment.upload_files(run_id, [checkpoint / relative_path], artifact_directory)

    def _create_run(self, name: str, tags: dict[str, str]) -> str:
        return self._experiment.create_run(name, {STUDY_TAG: self._manifest.id, "study": self._manifest.name, **tags})


def get_view_url_if_synced(store: TrackingStore, experiment_name: str, directory: StudyDirectory) -> str | None:
    """Return the URL of the study's view if `directory` is unchanged since its last complete sync, or else None.

    This takes one search, whereas a `StudySyncer` lists every run.
    """
    experiment = Experiment.get_or_create(store, experiment_name)
    if not any(experiment.find_runs(DIGEST_TAG, directory.compute_content_digest())):
        return None
    return _save_study_view(store, experiment, directory.read_manifest())


def _save_study_view(store: TrackingStore, experiment: Experiment, manifest: StudyManifest) -> str:
    """Save a view of the learning curves with one line for each arm, and return its URL."""
    stop_metrics = [manifest.arms[arm].recipe.stop.metric for arm in manifest.active_arms]
    metrics = dict.fromkeys([*stop_metrics, *CHARTED_METRICS])
    # The parent run is excluded, since it has no `arm` tag.
    run_filter = f"tags.`{STUDY_TAG}` = '{manifest.id}' and tags.arm LIKE '%'"
    return store.ui_url + save_chart_view(experiment.client, experiment.id, manifest.id, run_filter, "arm", metrics)


def _read_revision(run_directory: RunDirectory) -> str:
    """Return a label that changes each time the run is extended."""
    previous_stop_steps = run_directory.list_previous_stop_steps()
    return f"after step {previous_stop_steps[-1]}" if previous_stop_steps else FIRST_REVISION


def _read_validation_metrics(run_directory: RunDirectory) -> Iterator[Metric]:
    for row in run_directory.read_history():
        step = int(row.pop("step"))
        timestamp_ms = int(row.pop("time") * 1000)
        for key, value in row.items():
            yield Metric(key, value, timestamp_ms, step)


def _read_provenance_tags(run_directory: RunDirectory) -> list[RunTag]:
    """Return the code, libraries and hardware of the latest start. They are tags, since a resume can change them."""
    if not run_directory.record_file.exists():
        return []
    latest_start = run_directory.record_file.read_json()["starts"][-1]
    return [RunTag(key, _format_value(value)) for key, value in flatten_tree(latest_start).items() if key != "time"]


def _make_parameters(run: Run, manifest: StudyManifest) -> dict[str, str]:
    settings = flatten_tree(run.recipe.model_dump(mode="json", exclude=EXECUTION_SECTIONS))
    settings |= flatten_tree(manifest.scoring.model_dump(mode="json", exclude={"baselines"}), "scoring.")
    settings |= {"arm": run.arm, "seed": run.seed, "fingerprint": run.fingerprint}
    # The keys of a component's `args` can contain any character.
    return {re.sub(r"[^\w.-]", "_", key)[:MAX_KEY_LENGTH]: _format_value(value) for key, value in settings.items()}


def _make_suite_metrics(scores: pd.DataFrame, step: int) -> list[Metric]:
    values = {f"suite/{metric}": mean for metric, mean in compute_mean_scores(scores).items()}
    for row in scores.dropna(subset="score").itertuples():
        dataset_name = _sanitize_metric_name(f"{row.benchmark}-{row.dataset}")
        values[f"suite_{row.task}/{dataset_name}"] = row.score
    timestamp_ms = int(time.time() * 1000)
    return [Metric(key, value, timestamp_ms, step) for key, value in values.items()]


def _sanitize_metric_name(name: str) -> str:
    """Replace the characters that MLflow rejects in a metric key."""
    sanitized = re.sub(r"[^\w-]", "_", name)[:MAX_METRIC_NAME_LENGTH]
    if name.isascii() or sanitized == name:
        return sanitized
    # MLflow rejects the vowel signs of many scripts, which can be the only difference between two names.
    return f"{sanitized}-{zlib.crc32(name.encode()):08x}"


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
