"""Syncing a study to MLflow, while it runs or afterwards."""

import logging
import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tabjepa.runner.watcher import RunEvent, StudyListener
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.lease import hold_lease
from tabjepa.study.settings import TrackingSettings
from tabjepa.study.validation import validate_settings
from tabjepa.telemetry import disable_telemetry
from tabjepa.tracking.store import TrackingStore, select_store

if TYPE_CHECKING:
    from tabjepa.tracking.tracker import Tracker

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackingLinks:
    """Where to see a study in MLflow.

    Attributes:
        ui_instructions: The address of the server, or the shell command that starts one.
        view_url: The URL of the learning curves by arm.
    """

    ui_instructions: str
    view_url: str


class TrackingListener(StudyListener):
    """Syncs each phase of a running study to MLflow.

    Attributes:
        links: None until the final sync of the study's runs has succeeded.
    """

    def __init__(self, settings: TrackingSettings, study_directory: StudyDirectory) -> None:
        """Prepare to sync `study_directory` and its tuning trials to the store that `settings` select."""
        self.links: TrackingLinks | None = None
        self._settings = settings
        self._study_directory = study_directory
        self._tracker: Tracker | None = None

    def on_phase_start(self, directory: StudyDirectory) -> None:
        """Start syncing `directory` in the background."""
        disable_telemetry()
        from tabjepa.tracking.tracker import Tracker

        self._tracker = Tracker(_select_study_store(self._settings, self._study_directory), self._settings, directory)
        self._tracker.start_sync()

    def on_run_event(self, event: RunEvent) -> None:
        """Request a sync."""
        if self._tracker is not None:
            self._tracker.request_sync()

    def on_phase_end(self, directory: StudyDirectory, error: BaseException | None) -> None:
        """Wait for the final sync, unless the phase failed or was interrupted."""
        tracker = self._tracker
        self._tracker = None
        if tracker is None:
            return
        if error is not None:
            tracker.abort_sync()
            return
        tracker.finish_sync()
        if tracker.is_in_outage:
            logger.warning("MLflow is behind, but no results are lost. To catch up: %s", self._format_sync_command())
        elif tracker.error is not None:
            logger.error("The MLflow sync failed, but no results are lost. To retry: %s", self._format_sync_command())
        elif directory.is_scored:
            self.links = TrackingLinks(tracker.store.ui_instructions, str(tracker.view_url))

    def _format_sync_command(self) -> str:
        command = ["tabjepa", "sync", str(self._study_directory.root)]
        if self._settings.uri:
            command += ["--uri", TrackingStore(self._settings.uri).redacted_uri]
        return shlex.join([*command, "--experiment", self._settings.experiment])


def sync_study(study_directory: str, uri: str | None, experiment: str) -> TrackingLinks:
    """Log to MLflow whatever it lacks of a study and its tuning trials.

    Args:
        study_directory: A local path or an s3:// address.
        uri: The tracking URI. If None, MLFLOW_TRACKING_URI is used, or else a SQLite database in the directory.
        experiment: The name of the MLflow experiment.

    Raises:
        InputError: An argument is invalid, or the study is running.
        TrackingError: The sync failed.
    """
    directory = StudyDirectory(Location.from_address(study_directory))
    settings = validate_settings(TrackingSettings, {"uri": uri, "experiment": experiment})
    store = _select_study_store(settings, directory)

    disable_telemetry()
    from tabjepa.tracking.failures import translate_errors
    from tabjepa.tracking.study_sync import StudySyncer

    with hold_lease(directory.lease_directory), translate_errors(store):
        syncer = StudySyncer(store, settings.experiment, directory)
        syncer.sync_study()
        if directory.tuning_directory.manifest_file.exists():
            StudySyncer(store, settings.experiment, directory.tuning_directory).sync_study()
    return TrackingLinks(store.ui_instructions, syncer.view_url)


def _select_study_store(settings: TrackingSettings, directory: StudyDirectory) -> TrackingStore:
    return select_store(settings, directory.root, directory.read_manifest().id)
