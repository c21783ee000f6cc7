"""Orchestrate a study: take its lease, reconcile it, tune it, train and score its runs, and add seeds."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from tabjepa.runner.backend import Backend, StudyContext
from tabjepa.runner.scheduling import DependencyScheduler, TuningScheduler
from tabjepa.runner.scoring import ScoringQueue, list_baseline_jobs, list_checkpoint_jobs
from tabjepa.runner.watcher import RunWatcher, StudyListener
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.inputs import fetch_inputs, stage_inputs
from tabjepa.study.lease import Lease, require_no_local_owner
from tabjepa.study.provenance import get_source_digests, get_source_version, read_starts
from tabjepa.study.reconciliation import reconcile_study
from tabjepa.study.specification import Run, Study
from tabjepa.study.submission import add_seeds, apply_reconciliation, read_stored_state
from tabjepa.study.tuning import SuccessiveHalving
from tabjepa.study.verdict import select_next_seeds
from tabjepa.telemetry import configure_ray_environment

logger = logging.getLogger(__name__)


def create_backend(local: bool) -> Backend:
    """Return the backend that trains in this process if `local`, and otherwise the one that trains on Ray."""
    if local:
        from tabjepa.runner.local_backend import LocalBackend

        return LocalBackend()
    configure_ray_environment()
    from tabjepa.runner.ray.backend import RayBackend

    return RayBackend()


@dataclass(frozen=True)
class StudyOutcome:
    """What a submission adds to the contents of the study's directory, which has each run's result or failure.

    Attributes:
        study: The study as it was run, with the winners of its searches and the seeds that were added.
        scoring_errors: A message for each checkpoint or baseline that could not be scored.

    """

    study: Study
    scoring_errors: list[str]


class StudyRunner:
    """Does the work that a study's directory still lacks. Running an interrupted study again resumes it."""

    def __init__(
        self, study: Study, directory: StudyDirectory, backend: Backend, listeners: Sequence[StudyListener] = ()
    ) -> None:
        """Store the arguments, without reading or starting anything.

        Args:
            study: The requested study.
            directory: The study's directory, which need not exist.
            backend: Executes runs and scoring jobs. It is started only if there is work, and is closed at the end.
            listeners: The receivers of the study's events, in order.

        """
        self._study = study
        self._directory = directory
        self._backend = backend
        self._listeners = listeners

    def run_study(self) -> StudyOutcome:
        """Tune, train and score the study. A run that fails is recorded in its directory, and the others continue.

        Raises:
            InputError: If the study does not fit the hardware or the directory, or another driver holds the lease.
            TuningFailedError: If a search has no winner.
            LeaseLostError: If another driver has taken over the directory.

        """
        require_no_local_owner(self._directory.lease_directory)
        fetch_inputs(self._study, self._directory)
        self._warn_if_source_changed()
        with closing(self._backend):
            self._start_backend_if_needed()  # before the first write, in case the study does not fit the hardware
            with self._directory.hold_lease() as lease:
                context = self._prepare_directory(lease)
                self._tune_arms(context)
                scoring_errors = self._run_until_conclusive(replace(context, study=self._study))
        return StudyOutcome(self._study, scoring_errors)

    def _prepare_directory(self, lease: Lease) -> StudyContext:
        """Reconcile the study with its directory, and copy its inputs to where every node can read them."""
        reconciliation = reconcile_study(self._study, read_stored_state(self._directory, self._study))
        apply_reconciliation(reconciliation, self._directory)
        self._study = reconciliation.study
        stage_inputs(self._study, self._directory)
        return StudyContext(self._study, self._directory, lease, self._study.collect_resources())

    def _tune_arms(self, context: StudyContext) -> None:
        """Run the pending searches, and give each searched arm the recipe of its winner."""
        halving = SuccessiveHalving(self._study, self._directory)
        scheduler = TuningScheduler(halving)
        if not scheduler.is_finished:
            self._backend.acquire_resources(self._study)
            with self._watch_phase(scheduler.directory, lambda: scheduler.directory.read_manifest().runs):
                self._backend.train_runs(scheduler, context)
        self._study = halving.get_tuned_study()

    def _run_until_conclusive(self, context: StudyContext) -> list[str]:
        """Train and score the runs, add seeds for as long as the verdict needs them, and return the scoring errors."""
        has_work = self._start_backend_if_needed()
        scoring = ScoringQueue(self._backend, context)
        with self._watch_phase(self._directory, lambda: self._study.runs, scoring), closing(scoring):
            if has_work:
                self._complete_runs(context, scoring)
            while select_next_seeds(self._study, self._directory):
                self._backend.acquire_resources(self._study)
                seeds = select_next_seeds(self._study, self._directory, self._backend.concurrent_run_count)
                seed_count = len(self._study.settings.seeds)
                logger.info("No conclusive result after %d seed(s); adding seeds %s", seed_count, seeds)
                self._study = add_seeds(self._study, seeds, self._directory)
                self._complete_runs(replace(context, study=self._study), scoring)
        return scoring.errors

    def _complete_runs(self, context: StudyContext, scoring: ScoringQueue) -> None:
        """Train each run that has no result, and compute every missing score."""
        runs = context.study.runs
        if self._backend.scores_during_training:
            scoring.submit_baselines()
        scheduler = DependencyScheduler(self._directory, runs, on_run_end=scoring.try_submit_checkpoints)
        if not scheduler.is_finished:
            self._backend.train_runs(scheduler, context)
        scoring.submit_checkpoints(runs)
        scoring.submit_baselines()
        scoring.wait_for_jobs()

    def _start_backend_if_needed(self) -> bool:
        """Start the backend if anything is left to train or to score, and return whether that is so."""
        runs = self._study.runs
        has_work = bool(
            any(not self._directory.get_run_directory(run).result_file.exists() for run in runs)
            or list_baseline_jobs(self._directory, self._study.settings.scoring)
            or list_checkpoint_jobs(self._directory, runs)
        )
        if has_work:
            self._backend.acquire_resources(self._study)
        return has_work

    @contextmanager
    def _watch_phase(
        self, directory: StudyDirectory, list_runs: Callable[[], Sequence[Run]], *extra_listeners: StudyListener
    ) -> Iterator[None]:
        """Publish the start of a phase, the events of its runs, and its end."""
        started_listeners = []
        try:
            for listener in self._listeners:
                listener.on_phase_start(directory)
                started_listeners.append(listener)
            with RunWatcher(directory, list_runs, [*extra_listeners, *self._listeners]):
                yield
        except BaseException as error:
            _publish_phase_end(started_listeners, directory, error)
            raise
        _publish_phase_end(started_listeners, directory, None)

    def _warn_if_source_changed(self) -> None:
        """Warn if the first run that was started used another version of tabjepa's source."""
        if not self._directory.manifest_file.exists():
            return
        for run in self._directory.read_manifest().runs:
            digests = get_source_digests(read_starts(self._directory.get_run_directory(run)))
            if digests - {get_source_version().source_sha256}:
                logger.warning(
                    "tabjepa's source has changed since %s was started; its runs continue with the current source",
                    self._directory.root,
                )
            if digests:
                return


def _publish_phase_end(
    listeners: Sequence[StudyListener], directory: StudyDirectory, error: BaseException | None
) -> None:
    """Call each listener in order. If one raises, the rest receive its exception, which is then raised."""
    for index, listener in enumerate(listeners):
        try:
            listener.on_phase_end(directory, error)
        except BaseException as listener_error:
            _publish_phase_end(listeners[index + 1 :], directory, listener_error)
            raise
