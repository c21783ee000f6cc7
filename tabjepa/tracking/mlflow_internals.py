"""The two dependencies on undocumented parts of MLflow: where it keeps artifact URIs, and its UI's saved views.

The rest of the package uses only MLflow's public API. tests/tracking/test_mlflow_internals.py checks this module
against the installed version.
"""

import contextlib
import json
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from tabjepa.tracking.store import ARTIFACT_DIRECTORY_NAME

# The column of each table that holds an absolute artifact URI.
ARTIFACT_COLUMNS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}
LOCK_TIMEOUT_SECONDS = 30
VIEW_TAG_PREFIX = "mlflow.sharedViewState."
CHART_SECTION_ID = "comparison"


def relocate_artifacts(database_file: Path, artifact_uri: str) -> None:
    """Point the artifact URIs in a SQLite store at `artifact_uri`.

    MLflow stores absolute URIs and has no API to change them, so a study directory that was moved or copied would
    keep writing artifacts to its previous location.
    """
    _clear_artifact_uri_cache()
    if not database_file.exists():
        return
    with contextlib.closing(sqlite3.connect(database_file, timeout=LOCK_TIMEOUT_SECONDS)) as connection, connection:
        has_schema = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'logged_models'").fetchall()
        if not has_schema:
            return
        rows = connection.execute(
            "SELECT artifact_location FROM experiments WHERE artifact_location LIKE ?",
            (f"file:%/{ARTIFACT_DIRECTORY_NAME}",),
        )
        for previous_uri in {uri for (uri,) in rows} - {artifact_uri}:
            for table, column in ARTIFACT_COLUMNS.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = ? || substr({column}, ?) WHERE instr({column}, ?) = 1",
                    (artifact_uri, len(previous_uri) + 1, previous_uri),
                )


def save_chart_view(
    client: MlflowClient, experiment_id: str, view_id: str, run_filter: str, group_tag: str, metrics: Iterable[str]
) -> str:
    """Save a view of line charts, in the format that the UI's Share button writes.

    Args:
        client: A client of the store.
        experiment_id: The experiment that holds the view.
        view_id: The view's key. An earlier view with this key is replaced.
        run_filter: An MLflow search filter that selects the runs.
        group_tag: The tag by which runs are grouped. Each group is one line, averaged over its runs.
        metrics: One chart is drawn for each.

    Returns:
        The view's URL, relative to that of the UI.
    """
    section = {"uuid": CHART_SECTION_ID, "name": "Arms compared", "display": True, "isReordered": True, "columns": 1}
    view = {
        "searchFilter": run_filter,
        "runsHiddenMode": "SHOW_ALL",
        "groupBy": {"aggregateFunction": "average", "groupByKeys": [{"mode": "tag", "groupByData": group_tag}]},
        "useGroupedValuesInCharts": True,
        "isAccordionReordered": True,
        "compareRunSections": [section],
        "compareRunCharts": [_make_line_chart(metric) for metric in metrics],
    }
    client.set_experiment_tag(experiment_id, VIEW_TAG_PREFIX + view_id, json.dumps(view))
    return f"/#/experiments/{experiment_id}/runs?viewStateShareKey={view_id}&compareRunsMode=CHART"


def _clear_artifact_uri_cache() -> None:
    """Clear the process's cache of artifact URIs, whose keys are run IDs that a copy of a store also has."""
    # Syncing must keep working with an MLflow release that has no such cache.
    with contextlib.suppress(ImportError):
        from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

        _artifact_repos_cache.clear()


def _make_line_chart(metric: str) -> dict[str, Any]:
    return {
        "uuid": f"{CHART_SECTION_ID}-{metric}",
        "type": "LINE",
        "metricKey": metric,
        "metricSectionId": CHART_SECTION_ID,
        "xAxisKey": "step",
        "scaleType": "linear",
        "lineSmoothness": 0,
        "displayPoints": True,
    }
