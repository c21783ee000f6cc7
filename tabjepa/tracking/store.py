"""Selection of the MLflow tracking store. This module does not import MLflow."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from tabjepa.errors import InputError
from tabjepa.storage import Location, get_user_cache_directory
from tabjepa.study.settings import TrackingSettings
from tabjepa.telemetry import NO_TELEMETRY_VARIABLES

SERVER_SCHEMES = ("http", "https")
DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
DATABASE_FILE_NAME = "mlflow.db"
ARTIFACT_DIRECTORY_NAME = "_mlflow"
LOCAL_UI_URL = "http://127.0.0.1:5000"


@dataclass(frozen=True)
class TrackingStore:
    """An MLflow server or database.

    Attributes:
        uri: The tracking URI, which may contain a password. Show `redacted_uri` instead.
        artifact_uri: The artifact root of a new experiment, or None for a server, which chooses its own.
        directory: The local directory of the artifacts and of the default SQLite database, or None for a server.
    """

    uri: str
    artifact_uri: str | None = None
    directory: Path | None = None

    @property
    def is_server(self) -> bool:
        """Whether the store is a tracking server rather than a database."""
        return urlsplit(self.uri).scheme in SERVER_SCHEMES

    @property
    def redacted_uri(self) -> str:
        """The tracking URI without its password."""
        return self.redact_password(self.uri)

    @property
    def ui_url(self) -> str:
        """The URL of the MLflow UI. For a database it answers once the command in `ui_instructions` runs."""
        if not self.is_server:
            return LOCAL_UI_URL
        parts = urlsplit(self.uri)
        host = parts.netloc.rpartition("@")[2]
        return parts._replace(netloc=host).geturl().rstrip("/")

    @property
    def ui_instructions(self) -> str:
        """The address of the server, or the shell command that serves the database."""
        if self.is_server:
            return self.redacted_uri
        variables = [f"{name}={value}" for name, value in NO_TELEMETRY_VARIABLES.items() if name.startswith("MLFLOW")]
        command = [sys.executable, "-m", "mlflow", "server", "--workers", "1", "--backend-store-uri", self.redacted_uri]
        return " ".join([*variables, shlex.join(command)])

    def redact_password(self, text: str) -> str:
        """Return `text` with the store's password masked in every URL."""
        password = urlsplit(self.uri).password
        return text.replace(f":{password}@", ":***@") if password else text


def get_tracking_uri(settings: TrackingSettings) -> str | None:
    """Return `tracking.uri`, or else MLFLOW_TRACKING_URI, or None if neither is set.

    Raises:
        InputError: The URI names neither a server nor a database.
    """
    uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return None
    scheme = urlsplit(uri).scheme.partition("+")[0]
    if scheme not in SERVER_SCHEMES + DATABASE_SCHEMES:
        source = "tracking.uri" if settings.uri else "MLFLOW_TRACKING_URI"
        raise InputError(
            f"{source} should be an http:// or https:// URL or a database URI, not {TrackingStore(uri).redacted_uri!r}"
        )
    return uri


def select_store(settings: TrackingSettings, output_directory: Location, output_id: str) -> TrackingStore:
    """Return the configured store, or else a SQLite database in `output_directory`.

    Args:
        settings: The tracking settings.
        output_directory: The directory of a study or a text benchmark.
        output_id: Its unique ID, which names a directory in the user's cache if `output_directory` is remote.
    """
    uri = get_tracking_uri(settings)
    if uri and urlsplit(uri).scheme in SERVER_SCHEMES:
        return TrackingStore(uri)
    # SQLite needs a local file. The cached copy is disposable, since `tabjepa sync` rebuilds it.
    location = get_user_cache_directory() / output_id if output_directory.is_remote else output_directory
    directory = Path(location.path)
    default_uri = "sqlite:///" + quote(str(directory / DATABASE_FILE_NAME), safe="/ ")
    return TrackingStore(uri or default_uri, (directory / ARTIFACT_DIRECTORY_NAME).as_uri(), directory)
