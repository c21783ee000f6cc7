"""Only an unavailable store is reported as an outage."""

import contextlib
import json
import sqlite3
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tabjepa.tracking.client import Experiment
from tabjepa.tracking.failures import TrackingError, TrackingOutageError, translate_errors
from tabjepa.tracking.store import TrackingStore
from tests.support.helpers import run_cli
from tests.support.processes import find_free_port


@contextlib.contextmanager
def serve_response(status, body):
    """Yield a store on the loopback interface that answers every request with this response."""

    class ResponseHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), ResponseHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield TrackingStore(f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def capture_translated_error(store, operation):
    with pytest.raises(TrackingError) as raised, translate_errors(store):
        operation()
    return raised.value


@pytest.mark.parametrize(
    ("status", "body", "is_outage"),
    [
        (500, json.dumps({"error_code": "INTERNAL_ERROR"}), True),
        (502, "Bad Gateway", True),
        (503, "Service Unavailable", True),
        (400, json.dumps({"error_code": "INVALID_PARAMETER_VALUE"}), False),
        (403, "Invalid Host header", False),
    ],
)
def test_http_status_decides_whether_error_is_an_outage(status, body, is_outage):
    with serve_response(status, body) as store:
        error = capture_translated_error(store, lambda: Experiment.get_or_create(store, "any"))
    assert isinstance(error, TrackingOutageError) == is_outage
    assert ("Traceback" in str(error)) == (status == 400)


def test_internal_error_with_healthy_server_is_not_an_outage():
    def raise_client_error():
        raise MlflowException("an error of the client")

    with serve_response(200, json.dumps({"experiment": {"experiment_id": "0", "name": "Default"}})) as store:
        error = capture_translated_error(store, raise_client_error)
    assert not isinstance(error, TrackingOutageError)


def test_metric_that_mlflow_rejects_is_not_an_outage(store):
    experiment = Experiment.get_or_create(store, "rejected")
    run_id = experiment.create_run("run", {})
    error = capture_translated_error(store, lambda: experiment.client.log_metric(run_id, "invalid@key", 1.0))
    assert not isinstance(error, TrackingOutageError)
    assert "invalid@key" in str(error)


def test_locked_database_is_an_outage_and_invalid_sql_is_not(store, tmp_path):
    with (
        contextlib.closing(sqlite3.connect(tmp_path / "locked.db")) as writer,
        contextlib.closing(sqlite3.connect(tmp_path / "locked.db", timeout=0)) as reader,
    ):
        invalid_sql_error = capture_translated_error(store, lambda: reader.execute("SELECT * FROM renamed_table"))
        writer.execute("BEGIN EXCLUSIVE")
        lock_error = capture_translated_error(store, lambda: reader.execute("SELECT * FROM sqlite_master"))
    assert isinstance(lock_error, TrackingOutageError)
    assert not isinstance(invalid_sql_error, TrackingOutageError)


def test_sync_reports_outage_without_password(study_copy):
    result = run_cli("sync", study_copy, "--uri", f"http://me:hunter2@127.0.0.1:{find_free_port()}")
    assert result.exit_code == 1
    assert "Cannot write to MLflow" in result.stderr
    assert "which is unavailable" in result.stderr
    assert "hunter2" not in result.stderr
    assert "Traceback" not in result.stderr


def test_sync_reports_bug_with_traceback_and_without_password(study_copy, monkeypatch):
    def raise_key_error(store, name):
        raise KeyError(store.uri)

    monkeypatch.setattr(Experiment, "get_or_create", raise_key_error)
    result = run_cli("sync", study_copy, "--uri", f"http://me:hunter2@127.0.0.1:{find_free_port()}")
    assert result.exit_code == 1
    assert "in raise_key_error" in result.stderr
    assert "unavailable" not in result.stderr
    assert "hunter2" not in result.stderr


def test_sync_names_deleted_experiment(store, study_copy):
    MlflowClient(store.uri).delete_experiment(Experiment.get_or_create(store, "deleted").id)
    result = run_cli("sync", study_copy, "--uri", store.uri, "--experiment", "deleted")
    assert result.exit_code == 1
    assert "the experiment 'deleted' was deleted" in result.stderr
    assert "unavailable" not in result.stderr
    assert "Traceback" not in result.stderr
