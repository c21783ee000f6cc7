"""An MLflow client that fails fast, and helpers to find and upload to its runs."""

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mlflow import MlflowClient
from mlflow.entities import Run

from tabjepa.errors import InputError
from tabjepa.storage import Location
from tabjepa.tracking.mlflow_internals import relocate_artifacts
from tabjepa.tracking.store import DATABASE_FILE_NAME, TrackingStore

CLIENT_VARIABLES = {
    # The client's own retries would block each call for four minutes when the server is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
PARENT_RUN_TAG = "mlflow.parentRunId"
# MLflow's limit for keys and run names.
MAX_KEY_LENGTH = 250
SEARCH_PAGE_SIZE = 100


def configure_client() -> None:
    """Disable MLflow's retries and console output, except where the environment configures them."""
    for name, value in CLIENT_VARIABLES.items():
        os.environ.setdefault(name, value)
    for logger_name in ("mlflow", "alembic"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)


@dataclass(frozen=True)
class Experiment:
    """An MLflow experiment, with a client of its store."""

    client: MlflowClient
    id: str

    @classmethod
    def get_or_create(cls, store: TrackingStore, name: str) -> Self:
        """Connect to `store`, and return its experiment of this name.

        Raises:
            InputError: The experiment has been deleted.
        """
        configure_client()
        if store.directory is not None:
            store.directory.mkdir(parents=True, exist_ok=True)
            relocate_artifacts(store.directory / DATABASE_FILE_NAME, str(store.artifact_uri))
        client = MlflowClient(store.uri)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            return cls(client, str(client.create_experiment(name, store.artifact_uri, EXPERIMENT_TAGS)))
        if experiment.lifecycle_stage != "active":
            raise InputError(f"the experiment {name!r} was deleted. Restore it, or choose another name.")
        return cls(client, str(experiment.experiment_id))

    def find_runs(self, tag: str, value: str) -> Iterator[Run]:
        """Yield the runs whose `tag` equals `value`, which is not escaped: pass an ID or a digest, never user input."""
        query = f"tags.`{tag}` = '{value}'"
        page_token = None
        while True:
            page = self.client.search_runs([self.id], query, max_results=SEARCH_PAGE_SIZE, page_token=page_token)
            yield from page
            page_token = page.token
            if not page_token:
                return

    def create_run(self, name: str, tags: dict[str, str]) -> str:
        """Create a run, and return its ID."""
        return str(self.client.create_run(self.id, tags=tags, run_name=name[:MAX_KEY_LENGTH]).info.run_id)

    def upload_files(self, run_id: str, files: Iterable[Location], artifact_path: str | None = None) -> None:
        """Upload those of `files` that exist to the run's artifact directory `artifact_path`."""
        for file in filter(Location.exists, files):
            if not file.is_remote:
                self.client.log_artifact(run_id, file.path, artifact_path)
                continue
            with tempfile.TemporaryDirectory() as temporary_directory:
                local_copy = Path(temporary_directory, file.name)
                local_copy.write_bytes(file.read_bytes())
                self.client.log_artifact(run_id, str(local_copy), artifact_path)
