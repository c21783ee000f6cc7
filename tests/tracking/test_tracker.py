import shutil
import socket
import time
from unittest import mock

import pytest

from tabjepa.api.studies import open_study_directory
from tabjepa.api.tracking import TrackingListener
from tabjepa.study.settings import TrackingSettings
from tabjepa.tracking import tracker as tracker_module
from tabjepa.tracking.client import Experiment
from tabjepa.tracking.store import TrackingStore
from tabjepa.tracking.study_sync import StudySyncer
from tabjepa.tracking.tracker import Tracker
from tests.support.helpers import make_tiny_recipe, train_in_directory
from tests.support.processes import wait_until
from tests.tracking.support import get_runs_by_name

LONG_FINAL_WAIT_SECONDS = 60


@pytest.fixture
def log_messages(monkeypatch):
    """The messages of the tracker and its listener. `caplog` misses them once the CLI has configured logging."""
    messages = []
    for name in ("tabjepa.tracking.tracker", "tabjepa.api.tracking"):
        monkeypatch.setattr(f"{name}.logger.handle", lambda record: messages.append(record.getMessage()))
    return messages


@pytest.fixture
def unfinished_study(study_copy):
    (study_copy / "ds/seed-0/result.json").unlink()
    (study_copy / "ds/seed-0/scores.csv").unlink()
    return study_copy


def start_tracker(store, study_directory, **settings):
    tracker = Tracker(store, TrackingSettings(**settings), open_study_directory(study_directory))
    tracker.start_sync()
    return tracker


def wait_for_status(store, experiment, run_name, status):
    def has_status():
        run = get_runs_by_name(store, experiment).get(run_name)
        return run is not None and run.info.status == status

    wait_until(has_status, f"{run_name} to be {status}")


def run_tracked_phase(study_directory, **settings):
    directory = open_study_directory(study_directory)
    listener = TrackingListener(TrackingSettings(**settings), directory)
    listener.on_phase_start(directory)
    listener.on_phase_end(directory, None)
    return listener


def test_training_continues_while_server_hangs(study_copy):
    with socket.create_server(("127.0.0.1", 0)) as server:
        tracker = start_tracker(TrackingStore(f"http://127.0.0.1:{server.getsockname()[1]}"), study_copy, final_wait=0)
        connection, _ = server.accept()
        with connection:
            tracker.request_sync()
            assert train_in_directory(study_copy / "concurrent", make_tiny_recipe()).steps == 12
    tracker.finish_sync()
    assert tracker.is_in_outage


def test_request_syncs_changes_before_study_ends(store, unfinished_study, finished_study):
    Experiment.get_or_create(store, "live")  # Two threads must not create the store's schema at once.
    tracker = start_tracker(store, unfinished_study, experiment="live")
    wait_for_status(store, "live", "jepa/seed-0", "FINISHED")
    assert get_runs_by_name(store, "live")["ds/seed-0"].info.status == "RUNNING"

    for name in ("scores.csv", "result.json"):
        shutil.copy(finished_study / "ds/seed-0" / name, unfinished_study / "ds/seed-0")
    tracker.request_sync()

    wait_for_status(store, "live", "ds/seed-0", "FINISHED")
    assert get_runs_by_name(store, "live")["smoke"].info.status == "RUNNING"
    tracker.finish_sync()
    assert tracker.error is None
    assert get_runs_by_name(store, "live")["smoke"].info.status == "FINISHED"


def test_abort_marks_running_runs_as_killed(store, unfinished_study):
    Experiment.get_or_create(store, "aborted")
    tracker = start_tracker(store, unfinished_study, experiment="aborted")
    wait_for_status(store, "aborted", "jepa/seed-0", "FINISHED")

    tracker.abort_sync()

    wait_for_status(store, "aborted", "ds/seed-0", "KILLED")
    assert get_runs_by_name(store, "aborted")["smoke"].info.status == "KILLED"


def test_outage_is_retried_without_a_request(store, study_copy, monkeypatch, log_messages):
    monkeypatch.setattr(tracker_module, "RETRY_INTERVAL_SECONDS", 0.01)
    experiment = Experiment.get_or_create(store, "recovered")
    outcomes = [ConnectionRefusedError(), ConnectionRefusedError(), experiment, experiment]
    with mock.patch.object(Experiment, "get_or_create", side_effect=outcomes):
        tracker = start_tracker(store, study_copy, experiment="recovered")
        wait_for_status(store, "recovered", "jepa/seed-0", "FINISHED")
        tracker.finish_sync()
    assert tracker.error is None
    assert sum("unavailable" in message for message in log_messages) == 1


def test_unchanged_directory_is_not_synced_again(store, study_copy):
    first_links = run_tracked_phase(study_copy, uri=store.uri, experiment="unchanged").links
    with mock.patch.object(StudySyncer, "__init__", side_effect=AssertionError):
        second_links = run_tracked_phase(study_copy, uri=store.uri, experiment="unchanged").links
    assert first_links is not None
    assert second_links == first_links


def test_outage_at_end_prints_sync_command(store, study_copy, log_messages):
    with mock.patch.object(Experiment, "get_or_create", side_effect=ConnectionRefusedError()):
        listener = run_tracked_phase(study_copy, uri=store.uri, final_wait=0)
    assert listener.links is None
    assert "MLflow is behind" in log_messages[-1]
    assert f"tabjepa sync {study_copy} --uri {store.uri} --experiment tabjepa" in log_messages[-1]


def test_bug_is_logged_once_and_not_waited_for(store, study_copy, log_messages):
    start_time = time.monotonic()
    with mock.patch.object(Experiment, "get_or_create", side_effect=KeyError("missing")):
        listener = run_tracked_phase(study_copy, uri=store.uri, final_wait=LONG_FINAL_WAIT_SECONDS)
    assert time.monotonic() - start_time < LONG_FINAL_WAIT_SECONDS
    assert listener.links is None
    assert sum("Traceback" in message and "KeyError: 'missing'" in message for message in log_messages) == 1
    assert not any("is behind" in message or "unavailable" in message for message in log_messages)
