"""Classification of sync failures, so that only an unavailable store is reported as an outage."""

import contextlib
import sqlite3
import traceback
from collections.abc import Iterator
from http import HTTPStatus

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from tabjepa.errors import RunError, TabJEPAError
from tabjepa.tracking.store import TrackingStore

MAX_CAUSE_LENGTH = 300
OVERLOAD_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
ACCESS_DENIED_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class TrackingError(RunError):
    """Syncing to MLflow failed. The output directory is unaffected."""


class TrackingOutageError(TrackingError):
    """MLflow or the storage is unavailable, so a later sync can succeed."""


@contextlib.contextmanager
def translate_errors(store: TrackingStore) -> Iterator[None]:
    """Convert any exception in the block into a `TrackingError` whose message does not contain the store's password.

    Raises:
        TrackingOutageError: The store is unavailable.
        TrackingError: Any other failure. The message of an unexpected one includes the traceback.
    """
    try:
        yield
    except Exception as error:
        prefix = f"Cannot write to MLflow at {store.redacted_uri}"
        cause = " ".join(store.redact_password(str(error)).split())[:MAX_CAUSE_LENGTH]
        if _is_outage(error, store):
            raise TrackingOutageError(f"{prefix}, which is unavailable: {cause}") from None
        if isinstance(error, TabJEPAError) or _is_access_denied(error):
            raise TrackingError(f"{prefix}: {cause}") from None
        details = store.redact_password(traceback.format_exc()).rstrip()
        raise TrackingError(f"{prefix} because of an unexpected error, which may be a bug:\n{details}") from None


def _is_outage(error: BaseException, store: TrackingStore) -> bool:
    """Judge by the root cause, since MLflow wraps network errors, database errors and bugs in one class."""
    root_cause = error
    while (cause := _get_cause(root_cause)) is not None:
        if isinstance(root_cause, OSError):
            break  # Below an error of `requests` are those of urllib3, which share no base class with it.
        root_cause = cause
    if isinstance(root_cause, sqlite3.OperationalError):
        # The generic code means an invalid statement. The others mean a locked, full or unreadable database.
        return root_cause.sqlite_errorcode != sqlite3.SQLITE_ERROR
    if isinstance(root_cause, MlflowException):
        status = root_cause.get_http_status_code()
        if status == HTTPStatus.INTERNAL_SERVER_ERROR:
            # MLflow also gives this status to a proxy's 502, and by default to the errors of its own client.
            return store.is_server and not _is_server_healthy(store)
        return status in OVERLOAD_STATUSES
    if isinstance(root_cause, OSError):
        response = getattr(root_cause, "response", None)  # A failed artifact upload has one.
        if response is not None:
            return response.status_code in OVERLOAD_STATUSES or response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR
        return not isinstance(root_cause, FileNotFoundError | ValueError)
    # Each database driver has a class of this name for a lost connection (PEP 249).
    return any(base.__name__ == "OperationalError" for base in type(root_cause).__mro__)


def _is_server_healthy(store: TrackingStore) -> bool:
    try:
        MlflowClient(store.uri).get_experiment_by_name("Default")
    except MlflowException:
        return False
    return True


def _get_cause(error: BaseException) -> BaseException | None:
    """Return the exception that `error` wraps. Only MLflow wraps implicitly; elsewhere a context is incidental."""
    return error.__cause__ or (error.__context__ if isinstance(error, MlflowException) else None)


def _is_access_denied(error: Exception) -> bool:
    return isinstance(error, MlflowException) and error.get_http_status_code() in ACCESS_DENIED_STATUSES
