"""The undocumented parts of MLflow that tabjepa depends on. A failure here means that an MLflow release changed one."""

import contextlib
import json
import re
import shutil
import sqlite3
from pathlib import Path

import mlflow
from mlflow import MlflowClient

from tabjepa.tracking.mlflow_internals import ARTIFACT_COLUMNS, VIEW_TAG_PREFIX
from tests.support.helpers import run_cli
from tests.tracking.support import sync_directory


def read_printed_view(store, stdout):
    experiment_id, key = re.search(r"/#/experiments/(\d+)/runs\?viewStateShareKey=(\w+)", stdout).groups()
    experiment = MlflowClient(store.uri).get_experiment(experiment_id)
    return experiment_id, json.loads(experiment.tags[f"mlflow.sharedViewState.{key}"])


def list_json_keys(value):
    if isinstance(value, dict):
        return [*value, *list_json_keys(list(value.values()))]
    if isinstance(value, list):
        return [key for item in value for key in list_json_keys(item)]
    return []


def list_columns_containing(database_file, text):
    """Return each `(table, column)` of a SQLite database in which some value contains `text`."""
    matches = set()
    with contextlib.closing(sqlite3.connect(database_file)) as connection:
        for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            cursor = connection.execute(f'SELECT * FROM "{table}"')
            columns = [description[0] for description in cursor.description]
            for row in cursor:
                matches |= {(table, column) for column, value in zip(columns, row, strict=True) if text in str(value)}
    return matches


def test_printed_link_opens_a_view_of_the_runs_by_arm(store, study_copy):
    experiment_id, view = read_printed_view(store, sync_directory(study_copy, store, "view").stdout)

    runs = MlflowClient(store.uri).search_runs([experiment_id], view["searchFilter"])
    group_tag = view["groupBy"]["groupByKeys"][0]["groupByData"]
    assert sorted(run.data.tags[group_tag] for run in runs) == ["ds", "jepa"]
    assert all(chart["metricKey"] in run.data.metrics for chart in view["compareRunCharts"] for run in runs)


def test_ui_source_contains_every_name_in_the_view(store, study_copy):
    _, view = read_printed_view(store, sync_directory(study_copy, store, "view").stdout)

    missing_names = {VIEW_TAG_PREFIX, "viewStateShareKey", "compareRunsMode", *list_json_keys(view)}
    for script in Path(mlflow.__file__).parent.glob("server/js/build/static/js/*.js"):
        source = script.read_text(encoding="utf-8")
        missing_names = {name for name in missing_names if name not in source}
    assert missing_names == set()


def test_copied_study_directory_gets_its_own_artifact_root(study_copy, tmp_path):
    assert run_cli("sync", study_copy).exit_code == 0
    original_uri = (study_copy / "_mlflow").as_uri()
    assert list_columns_containing(study_copy / "mlflow.db", original_uri) == set(ARTIFACT_COLUMNS.items())
    second_copy = shutil.copytree(study_copy, tmp_path / "second-copy")
    shutil.rmtree(study_copy)

    assert run_cli("sync", second_copy).exit_code == 0

    assert not study_copy.exists()
    database_file = second_copy / "mlflow.db"
    assert list_columns_containing(database_file, original_uri) == set()
    assert list_columns_containing(database_file, (second_copy / "_mlflow").as_uri()) == set(ARTIFACT_COLUMNS.items())
