"""The runner's contract with its backend and its listeners, and the events that the watcher publishes."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from tabjepa.runner import scoring, study_runner
from tabjepa.runner.local_backend import LocalBackend
from tabjepa.runner.study_runner import StudyRunner
from tabjepa.runner.watcher import RunWatcher, StudyListener
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.loading import load_study
from tabjepa.telemetry import LOOPBACK_VARIABLES, NO_TELEMETRY_VARIABLES
from tests.support.helpers import write_study_file

CHECK_ENVIRONMENT = """
import os, sys
before = dict(os.environ)
import tabjepa.runner.ray, tabjepa.telemetry
assert dict(os.environ) == before
from tabjepa.runner.study_runner import create_backend
assert not {"ray", "mlflow", "torch"} & sys.modules.keys()

def print_environment_on_ray_import(event, arguments):
    if event == "import" and arguments[0] == "ray":
        print(*(f"{name}={value}" for name, value in os.environ.items()), sep="\\n", flush=True)
        os._exit(0)

sys.addaudithook(print_environment_on_ray_import)
create_backend(local=False)
"""


class RecordingListener(StudyListener):
    def __init__(self):
        self.phases = []
        self.events = []

    def on_phase_start(self, directory):
        self.phases.append(("start", directory.root.name))

    def on_run_event(self, event):
        self.events.append(event)

    def on_phase_end(self, directory, error):
        self.phases.append(("end", directory.root.name, type(error).__name__))


def open_directory(path):
    return StudyDirectory(Location.from_address(path))


def test_study_is_reconciled_once_under_lease_and_publishes_both_phases(tmp_path):
    arms = {"a": {"search": {"optimizer.learning_rate": [0.01, 0.02]}}}
    study = load_study(write_study_file(tmp_path, arms))
    directory = open_directory(tmp_path / "out")
    listener = RecordingListener()
    lease_counts = []
    reconcile_study = study_runner.reconcile_study

    def count_leases_and_reconcile(*arguments):
        lease_counts.append(len(directory.lease_directory.list_files()))
        return reconcile_study(*arguments)

    with mock.patch.object(study_runner, "reconcile_study", count_leases_and_reconcile):
        outcome = StudyRunner(study, directory, LocalBackend(), [listener]).run_study()
    assert lease_counts == [1]
    assert not outcome.study.pending_searches
    assert outcome.scoring_errors == []
    assert listener.phases == [
        ("start", "_tuning"),
        ("end", "_tuning", "NoneType"),
        ("start", "out"),
        ("end", "out", "NoneType"),
    ]

    unused_backend = mock.Mock()
    StudyRunner(outcome.study, directory, unused_backend).run_study()
    assert unused_backend.method_calls == [mock.call.close()]


def test_interrupt_reaches_every_listener_and_releases_backend_and_lease(tmp_path):
    study = load_study(write_study_file(tmp_path, {"a": {}}))
    directory = open_directory(tmp_path / "out")
    backend = mock.Mock(**{"train_runs.side_effect": KeyboardInterrupt})
    listeners = [RecordingListener(), RecordingListener()]
    with pytest.raises(KeyboardInterrupt):
        StudyRunner(study, directory, backend, listeners).run_study()
    assert [listener.phases[-1] for listener in listeners] == [("end", "out", "KeyboardInterrupt")] * 2
    backend.close.assert_called_once()
    assert not directory.has_active_driver


def test_watcher_publishes_each_change_once_despite_failing_listener(study_copy):
    directory = open_directory(study_copy)
    scores_file = study_copy / "ds/seed-0/snapshots/step-000000020/scores.csv"
    scores = scores_file.read_bytes()
    scores_file.unlink()
    listener = RecordingListener()
    failing_listener = mock.Mock(**{"on_run_event.side_effect": ValueError})
    watcher = RunWatcher(directory, lambda: directory.read_manifest().runs, [failing_listener, listener])

    watcher.poll_runs()
    watcher.poll_runs()
    assert [(event.run.arm, event.previous_status, event.has_unscored_snapshots) for event in listener.events] == [
        ("ds", None, True),
        ("jepa", None, False),
    ]

    scores_file.write_bytes(scores)
    watcher.poll_runs()
    (event,) = listener.events[2:]
    assert (event.run.arm, event.snapshot_steps, event.scored_steps) == ("ds", (10, 20, 30), (20,))
    assert event.previous_status == listener.events[0].status


def test_environment_changes_after_tabjepa_is_imported_and_before_ray_is():
    expected_variables = NO_TELEMETRY_VARIABLES | LOOPBACK_VARIABLES
    environment = {name: value for name, value in os.environ.items() if name not in expected_variables}
    process = subprocess.run([sys.executable, "-c", CHECK_ENVIRONMENT], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert {f"{name}={value}" for name, value in expected_variables.items()} <= set(process.stdout.splitlines())


def test_transient_storage_error_at_end_of_run_delays_only_its_scoring(tmp_path, monkeypatch):
    errors = [OSError("the object store is unavailable")]
    list_checkpoint_jobs = scoring.list_checkpoint_jobs

    def fail_once(*arguments):
        if errors:
            raise errors.pop()
        return list_checkpoint_jobs(*arguments)

    monkeypatch.setattr(scoring, "list_checkpoint_jobs", fail_once)
    study = load_study(write_study_file(tmp_path, {"a": {}, "b": {}}))

    outcome = StudyRunner(study, open_directory(tmp_path / "out"), LocalBackend()).run_study()

    assert not errors
    assert not outcome.scoring_errors
    assert len(list(tmp_path.glob("out/*/seed-0/scores.csv"))) == 2
