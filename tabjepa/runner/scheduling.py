"""Decide which run trains next. A backend takes runs from a scheduler whenever it has capacity."""

import traceback
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from tabjepa.devices import NoUsableGpuError
from tabjepa.model.checkpoint_config import CONFIG_FILE_NAME
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.inputs import get_required_streams
from tabjepa.study.lease import LeaseLostError
from tabjepa.study.specification import Run, RunId
from tabjepa.study.status import record_failure
from tabjepa.study.tuning import SuccessiveHalving


@dataclass(frozen=True)
class RunFailure:
    """The reason why an attempt to train a run failed, in a form that any process can unpickle.

    Attributes:
        summary: The cause, as `tabjepa status` shows it.
        details: The traceback, if there is one.
        is_retryable: Whether another attempt could succeed.

    """

    summary: str
    details: str = ""
    is_retryable: bool = True

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Describe an exception that training raised."""
        return cls(
            summary=f"{type(error).__name__}: {error}",
            details="".join(traceback.format_exception(error)),
            # A retry would get the same GPU, or the same lease.
            is_retryable=not isinstance(error, NoUsableGpuError | LeaseLostError),
        )


MISSING_RESULT_FAILURE = RunFailure("Training ended without writing result.json.")


class RunScheduler(ABC):
    """A queue of runs that grows as runs end. It is not thread-safe.

    Attributes:
        directory: The directory that contains the runs.

    """

    def __init__(self, directory: StudyDirectory) -> None:
        """Create an empty queue for runs in `directory`."""
        self.directory = directory
        self._ready_runs: deque[Run] = deque()
        self._running_ids: set[RunId] = set()
        self._streams_by_run: dict[RunId, set[str]] = {}

    @property
    def is_finished(self) -> bool:
        """Whether no run is training and none can start."""
        return not self._ready_runs and not self._running_ids

    @property
    def required_streams(self) -> set[str]:
        """The streams of batches that unfinished runs read. The batch cache evicts other streams first."""
        return set().union(*self._streams_by_run.values())

    def start_next_run(self) -> Run | None:
        """Mark the next run as running and return it, or return None if no run can start yet."""
        if not self._ready_runs:
            return None
        run = self._ready_runs.popleft()
        self._running_ids.add(run.id)
        return run

    def finish_run(self, run: Run, failure: RunFailure | None = None) -> None:
        """Mark `run` as ended, and schedule the runs that were waiting for it.

        Args:
            run: A run that `start_next_run` returned.
            failure: Why the last attempt failed. It is recorded unless the run has written its result.

        """
        self._running_ids.remove(run.id)
        del self._streams_by_run[run.id]
        run_directory = self.directory.get_run_directory(run)
        # The directory is listed, because NFS caches a failed lookup for up to a minute.
        has_result = run_directory.result_file.name in run_directory.root.list_names()
        if not has_result:
            failure = failure or MISSING_RESULT_FAILURE
            record_failure(run_directory, failure.summary, failure.details)
        self._schedule_successors(run, has_result)

    def _require_streams(self, run: Run) -> None:
        self._streams_by_run[run.id] = get_required_streams([run])

    @abstractmethod
    def _schedule_successors(self, run: Run, has_result: bool) -> None:
        """Queue the runs that can start now that `run` has ended."""


class DependencyScheduler(RunScheduler):
    """Schedules a study's runs in order. A probe or a later stage waits only for the run that it starts from."""

    def __init__(self, directory: StudyDirectory, runs: Sequence[Run], on_run_end: Callable[[Run], None]) -> None:
        """Schedule those of `runs` that have no result.

        Args:
            directory: The study's directory.
            runs: The study's runs, in the order in which they should start.
            on_run_end: Called with each run that has been trained, whether or not it succeeded.

        """
        super().__init__(directory)
        self._on_run_end = on_run_end
        self._children: dict[RunId, list[Run]] = defaultdict(list)
        pending_runs = {run.id: run for run in runs if not directory.get_run_directory(run).result_file.exists()}
        independent_runs = []
        for run in pending_runs.values():
            self._require_streams(run)
            if run.parent is not None and run.parent.id in pending_runs:
                self._children[run.parent.id].append(run)
            else:
                independent_runs.append(run)
        self._release_runs(independent_runs)

    def _schedule_successors(self, run: Run, has_result: bool) -> None:
        self._release_runs(self._children.pop(run.id, []))
        self._on_run_end(run)

    def _release_runs(self, runs: Sequence[Run]) -> None:
        """Put `runs` first in the queue, or fail them and their descendants if their initial checkpoint is missing."""
        startable_runs = []
        for run in runs:
            checkpoint = self.directory.get_initial_checkpoint(run)
            if checkpoint is None or (checkpoint / CONFIG_FILE_NAME).exists():
                startable_runs.append(run)
                continue
            summary = f"There is nothing to start from: the checkpoint {checkpoint} was not written."
            record_failure(self.directory.get_run_directory(run), summary)
            del self._streams_by_run[run.id]
            self._release_runs(self._children.pop(run.id, []))
        self._ready_runs.extendleft(reversed(startable_runs))


class TuningScheduler(RunScheduler):
    """Schedules the trials of successive halving. A round of one arm does not wait for the rounds of other arms."""

    def __init__(self, halving: SuccessiveHalving) -> None:
        """Schedule the trials of `halving` that can start now."""
        super().__init__(halving.directory.tuning_directory)
        self._halving = halving
        # Kept in memory, because a full disk may prevent the write of failure.txt.
        self._failed_ids: set[RunId] = set()
        self._schedule_trials()

    def _schedule_successors(self, run: Run, has_result: bool) -> None:
        if not has_result:
            self._failed_ids.add(run.id)
        if not self._ready_runs:
            self._schedule_trials()

    def _schedule_trials(self) -> None:
        running_names = [str(run_id) for run_id in self._running_ids]
        for trial in self._halving.schedule_trials(running_names):
            if trial.id not in self._failed_ids:
                self._require_streams(trial)
                self._ready_runs.append(trial)
