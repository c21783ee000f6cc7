"""Background sync of a running study to MLflow, which never blocks or fails training."""

import contextlib
import logging
import threading
import time

from tabjepa.study.directory import StudyDirectory
from tabjepa.study.settings import TrackingSettings
from tabjepa.tracking.failures import TrackingError, TrackingOutageError, translate_errors
from tabjepa.tracking.store import TrackingStore
from tabjepa.tracking.study_sync import StudySyncer, get_view_url_if_synced

RETRY_INTERVAL_SECONDS = 3.0
FINAL_RETRY_INTERVAL_SECONDS = 1.0
ABORT_TIMEOUT_SECONDS = 1.0

logger = logging.getLogger(__name__)


class Tracker:
    """Syncs a study directory to MLflow on a thread of its own, since an MLflow call can hang.

    Call `start_sync`, then `request_sync` whenever a run changes, and then `finish_sync` or `abort_sync`.

    Attributes:
        store: The tracking store.
        view_url: The URL of the study's learning curves, or None until MLflow has been reached.
        error: Why the latest sync failed, or None if it succeeded.
    """

    def __init__(self, store: TrackingStore, settings: TrackingSettings, directory: StudyDirectory) -> None:
        """Prepare to sync `directory`, which may be a study's tuning directory."""
        self.store = store
        self.view_url: str | None = None
        self.error: TrackingError | None = None
        self._settings = settings
        self._directory = directory
        self._syncer: StudySyncer | None = None
        self._sync_requested = threading.Event()
        self._final_deadline: float | None = None
        self._is_aborted = False
        self._thread = threading.Thread(target=self._run_sync_loop, name="mlflow-sync", daemon=True)

    @property
    def is_in_outage(self) -> bool:
        """Whether the latest sync failed because the store is unavailable."""
        return isinstance(self.error, TrackingOutageError)

    def start_sync(self) -> None:
        """Start the thread, which syncs once immediately."""
        self._thread.start()

    def request_sync(self) -> None:
        """Ask for a sync without blocking. Requests that arrive during a sync are merged into one."""
        self._sync_requested.set()

    def finish_sync(self) -> None:
        """Wait for the final sync, which is retried during an outage for `tracking.final_wait` seconds."""
        self._final_deadline = time.monotonic() + self._settings.final_wait
        self.request_sync()
        self._thread.join()

    def abort_sync(self) -> None:
        """Stop syncing, and mark the running runs as killed if MLflow answers promptly."""
        self._is_aborted = True
        self.request_sync()
        self._thread.join(timeout=ABORT_TIMEOUT_SECONDS)

    def _run_sync_loop(self) -> None:
        while True:
            self._sync_requested.clear()
            if self._is_aborted:
                self._mark_interrupted()
                return
            if self._final_deadline is not None:
                self._run_final_sync(self._final_deadline)
                return
            self._try_sync(is_final=False)
            self._sync_requested.wait(None if self.error is None else RETRY_INTERVAL_SECONDS)

    def _run_final_sync(self, deadline: float) -> None:
        self._try_sync(is_final=True)
        while self.is_in_outage and time.monotonic() < deadline:
            time.sleep(FINAL_RETRY_INTERVAL_SECONDS)
            self._try_sync(is_final=True)

    def _try_sync(self, is_final: bool) -> None:
        """Sync, and log a failure unless the previous sync failed in the same way."""
        try:
            with translate_errors(self.store):
                self._sync_directory(is_final)
        except TrackingError as error:
            if type(error) is not type(self.error):
                logger.log(logging.WARNING if isinstance(error, TrackingOutageError) else logging.ERROR, "%s", error)
            self._syncer = None
            self.error = error
        else:
            if self.error is not None:
                logger.info("MLflow has caught up")
            self.error = None

    def _sync_directory(self, is_final: bool) -> None:
        try:
            syncer = self._syncer or self._create_syncer_if_needed(is_final)
            if syncer is None:
                return
            if is_final:
                syncer.sync_study()
            else:
                syncer.sync_runs(has_active_driver=True)
        except FileNotFoundError:
            if is_final:
                raise
            self._syncer = None  # Training removed a file during the sync.
            self._sync_requested.wait(RETRY_INTERVAL_SECONDS)
            self.request_sync()

    def _create_syncer_if_needed(self, is_final: bool) -> StudySyncer | None:
        """Return a new syncer, or None if MLflow is up to date."""
        synced_view_url = get_view_url_if_synced(self.store, self._settings.experiment, self._directory)
        if synced_view_url is not None:
            self.view_url = synced_view_url
            return None
        self._syncer = StudySyncer(self.store, self._settings.experiment, self._directory)
        if self.view_url is None and not is_final and self._directory.is_scored and self.store.is_server:
            logger.info("Live learning curves by arm: %s", self._syncer.view_url)
        self.view_url = self._syncer.view_url
        return self._syncer

    def _mark_interrupted(self) -> None:
        if self._syncer is not None:
            # The next sync corrects the statuses if this fails.
            with contextlib.suppress(TrackingError), translate_errors(self.store):
                self._syncer.mark_interrupted()
