"""Watch a study's directory from one thread, and publish the changes of its runs to listeners."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from tabjepa.errors import InputError
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.specification import Run, RunId
from tabjepa.study.status import RunStatus, read_run_status

POLL_INTERVAL_SECONDS = 2.0
STOP_TIMEOUT_SECONDS = 5.0
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunEvent:
    """The state of a run, published when the run is first seen and whenever its state changes.

    Attributes:
        run: The run.
        status: Its current status.
        previous_status: The status in its previous event, or None in its first.
        snapshot_steps: The steps of its complete snapshots, in ascending order.
        scored_steps: The steps of the snapshots that have scores, in ascending order.

    """

    run: Run
    status: RunStatus
    previous_status: RunStatus | None
    snapshot_steps: tuple[int, ...] = ()
    scored_steps: tuple[int, ...] = ()

    @property
    def has_unscored_snapshots(self) -> bool:
        """Whether a snapshot at a multiple of `checkpoints.score_every` has no scores yet."""
        interval = self.run.recipe.checkpoints.score_every
        return any(step % interval == 0 for step in set(self.snapshot_steps) - set(self.scored_steps))


class StudyListener:
    """Receives a study's events while the runner holds the lease. Each hook does nothing by default.

    A study has up to two phases: its tuning trials, in `StudyDirectory.tuning_directory`, and then its runs.
    """

    def on_phase_start(self, directory: StudyDirectory) -> None:
        """Handle the start of the phase whose runs are in `directory`."""

    def on_run_event(self, event: RunEvent) -> None:
        """Handle a change of a run. It is called on the watcher's thread, so it must not block.

        The last changes of a phase may not be published. Read the final state in `on_phase_end`.
        """

    def on_phase_end(self, directory: StudyDirectory, error: BaseException | None) -> None:
        """Handle the end of a phase. `error` is the exception that ended it, such as KeyboardInterrupt, if any."""


class RunWatcher:
    """A context manager that polls the runs of one directory, and publishes a `RunEvent` for each change.

    Events come from the directory, not from the workers, so they include the work of earlier submissions.
    """

    def __init__(
        self, directory: StudyDirectory, list_runs: Callable[[], Sequence[Run]], listeners: Sequence[StudyListener]
    ) -> None:
        """Prepare the thread without starting it.

        Args:
            directory: The directory that contains the runs.
            list_runs: Returns the runs to watch. It is called at each poll, since trials and seeds can be added.
            listeners: The receivers of the events, in order.

        """
        self._directory = directory
        self._list_runs = list_runs
        self._listeners = listeners
        self._last_events: dict[RunId, RunEvent] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped, name="run-watcher", daemon=True)

    def __enter__(self) -> Self:
        """Start polling."""
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        """Stop polling. A read from unresponsive storage is abandoned, and its event is not published."""
        self._stopped.set()
        self._thread.join(STOP_TIMEOUT_SECONDS)

    def poll_runs(self) -> None:
        """Read each run that may have changed, and publish the changes."""
        runs = self._list_runs()
        started_ids = {run.id for run in self._directory.filter_started_runs(runs)}
        for run in runs:
            previous = self._last_events.get(run.id)
            if previous is not None and (run.id not in started_ids or self._is_final(previous)):
                continue
            event = self._read_event(run, previous)
            if self._stopped.is_set():
                return
            if previous is None or event != replace(previous, previous_status=previous.status):
                self._last_events[run.id] = event
                self._publish_event(event)

    def _poll_until_stopped(self) -> None:
        is_failing = False
        while not self._stopped.is_set():
            try:
                self.poll_runs()
                is_failing = False
            except (OSError, InputError) as error:
                if not is_failing:
                    logger.warning("Cannot read the runs in %s, and will retry: %s", self._directory.root, error)
                is_failing = True
            self._stopped.wait(POLL_INTERVAL_SECONDS)

    def _is_final(self, event: RunEvent) -> bool:
        # A finished tuning trial is not final, because the next round may extend it.
        return self._directory.is_scored and event.status.state == "done" and not event.has_unscored_snapshots

    def _read_event(self, run: Run, previous: RunEvent | None) -> RunEvent:
        status = read_run_status(run, self._directory, has_active_driver=True)
        run_directory = self._directory.get_run_directory(run)
        snapshot_steps = set(previous.snapshot_steps if previous else ())
        scored_steps = set(previous.scored_steps if previous else ())
        if self._directory.is_scored and status.state != "waiting":
            snapshot_steps.update(run_directory.list_snapshot_steps(skip=snapshot_steps))
        for step in snapshot_steps - scored_steps:
            if step % run.recipe.checkpoints.score_every == 0 and run_directory.get_snapshot_scores_file(step).exists():
                scored_steps.add(step)
        return RunEvent(
            run=run,
            status=status,
            previous_status=previous.status if previous else None,
            snapshot_steps=tuple(sorted(snapshot_steps)),
            scored_steps=tuple(sorted(scored_steps)),
        )

    def _publish_event(self, event: RunEvent) -> None:
        for listener in self._listeners:
            try:
                listener.on_run_event(event)
            except Exception:  # one listener must not deprive the others of events
                logger.exception("%s failed on an event of %s", type(listener).__name__, event.run.name)
