"""Find the scores that a study's directory lacks, and compute them through a backend."""

import logging
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tabjepa.errors import InputError
from tabjepa.evaluation.openml_store import OpenmlStore
from tabjepa.evaluation.scoring_settings import Baseline, ScoringSettings
from tabjepa.runner.backend import Backend, StudyContext
from tabjepa.runner.watcher import RunEvent, StudyListener
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.lease import Lease, LeaseLostError
from tabjepa.study.specification import Run
from tabjepa.study.status import record_failure
from tabjepa.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoringJob:
    """The scoring of one model on a study's suite.

    Attributes:
        model: The address of a checkpoint, or a baseline.
        scores_file: The CSV file to write.
        openml_store: The study's copy of the OpenML datasets.
        run_directory: The run that the checkpoint belongs to, or None for a baseline.

    """

    model: str | Baseline
    scores_file: Location
    openml_store: OpenmlStore
    run_directory: RunDirectory | None = None

    def compute_scores(self, settings: ScoringSettings, lease: Lease) -> None:
        """Score the model on each dataset of the suite, and write `scores_file`.

        Raises:
            InputError: If no dataset could be scored. Nothing is written, so that the next submission tries again.

        """
        # These take seconds to import, and a driver on Ray does not need them.
        from tabjepa.evaluation.models import load_model
        from tabjepa.evaluation.protocols import score_dataset
        from tabjepa.evaluation.scores import make_scores_frame, write_scores
        from tabjepa.evaluation.suites import load_suite

        model = load_model(self.model, settings.protocol, trust_code=True)  # the code is the study's
        datasets = load_suite(settings.suite, self.openml_store)
        scores = make_scores_frame(score_dataset(model, dataset, settings) for dataset in datasets)
        if scores["score"].isna().all():
            raise InputError(f"no table could be scored: {scores['error'].iloc[0]}")
        lease.require_held()
        write_scores(self.scores_file, scores)


def list_baseline_jobs(directory: StudyDirectory, settings: ScoringSettings) -> list[ScoringJob]:
    """Return a job for each baseline that has no scores in `directory`."""
    store = OpenmlStore(directory.openml_directory)
    jobs = []
    for baseline in settings.baselines:
        scores_file = directory.get_baseline_scores_file(baseline)
        if not scores_file.exists():
            jobs.append(ScoringJob(directory.get_baseline_model(baseline), scores_file, store))
    return jobs


def list_checkpoint_jobs(directory: StudyDirectory, runs: Iterable[Run]) -> list[ScoringJob]:
    """Return a job for each checkpoint of `runs` that should have scores and has none.

    A run's snapshots come before its final checkpoint, so that its final scores are the last to be written.
    """
    store = OpenmlStore(directory.openml_directory)
    jobs = []
    for run in runs:
        run_directory = directory.get_run_directory(run)
        names = set(run_directory.root.list_names())
        snapshot_steps = run_directory.list_snapshot_steps() if run_directory.snapshots_directory.name in names else []
        for step in snapshot_steps:
            scores_file = run_directory.get_snapshot_scores_file(step)
            if step % run.recipe.checkpoints.score_every == 0 and not scores_file.exists():
                snapshot = run_directory.get_snapshot_directory(step)
                jobs.append(ScoringJob(str(snapshot), scores_file, store, run_directory))
        is_trained = {run_directory.result_file.name, run_directory.final_checkpoint.name} <= names
        if is_trained and run_directory.scores_file.name not in names:
            final_checkpoint = str(run_directory.final_checkpoint)
            jobs.append(ScoringJob(final_checkpoint, run_directory.scores_file, store, run_directory))
    return jobs


class ScoringQueue(StudyListener):
    """Runs each scoring job of a submission once.

    If the backend scores during training, jobs run in the background, `cluster.scorers` at a time, and a snapshot is
    scored as soon as the watcher reports it. Otherwise a job runs on the thread that submits it.

    Attributes:
        errors: A message for each job that has failed.

    """

    def __init__(self, backend: Backend, context: StudyContext) -> None:
        """Create an empty queue that runs the jobs of `context`'s study on `backend`."""
        self.errors: list[str] = []
        self._backend = backend
        self._context = context
        self._executor = ThreadPoolExecutor(context.study.settings.cluster.scorers, thread_name_prefix="scoring")
        self._cancelled = threading.Event()
        self._lock = threading.Lock()
        self._submitted_jobs: set[ScoringJob] = set()
        self._futures: list[Future[None]] = []

    def on_run_event(self, event: RunEvent) -> None:
        """Submit the run's new checkpoints, if the backend scores during training."""
        has_new_checkpoint = event.has_unscored_snapshots or event.status.state == "scoring"
        if has_new_checkpoint and self._backend.scores_during_training:
            self.try_submit_checkpoints(event.run)

    def try_submit_checkpoints(self, run: Run) -> None:
        """Submit the unscored checkpoints of `run`. A storage error is only logged, so that training continues."""
        try:
            self.submit_checkpoints([run])
        except OSError as error:
            logger.warning("Cannot list the checkpoints of %s, so they are scored later: %s", run.name, error)

    def submit_checkpoints(self, runs: Iterable[Run]) -> None:
        """Submit a job for each unscored checkpoint of `runs`."""
        self._submit_jobs(list_checkpoint_jobs(self._context.directory, runs))

    def submit_baselines(self) -> None:
        """Submit a job for each unscored baseline."""
        self._submit_jobs(list_baseline_jobs(self._context.directory, self._context.study.settings.scoring))

    def wait_for_jobs(self) -> None:
        """Block until every job that has been submitted has ended.

        Raises:
            LeaseLostError: If a job found that the driver's lease is gone.

        """
        with self._lock:
            futures = list(self._futures)
            self._futures.clear()
        for future in futures:
            future.result()

    def close(self) -> None:
        """Cancel the remaining jobs, and return once no thread uses the backend."""
        with self._lock:
            self._cancelled.set()
        self._executor.shutdown(cancel_futures=True)

    def _submit_jobs(self, jobs: Sequence[ScoringJob]) -> None:
        with self._lock:
            if self._cancelled.is_set():
                return
            new_jobs = [job for job in jobs if job not in self._submitted_jobs]
            self._submitted_jobs.update(new_jobs)
            if self._backend.scores_during_training:
                self._futures.extend(self._executor.submit(self._run_job, job) for job in new_jobs)
                return
        for job in new_jobs:
            self._run_job(job)

    def _run_job(self, job: ScoringJob) -> None:
        try:
            self._backend.run_scoring_job(job, self._context, self._cancelled)
        except LeaseLostError:
            raise
        except Exception as error:  # the other jobs continue
            message = f"Scoring {job.model} failed: {error}"
            self.errors.append(message)
            if job.run_directory is not None:
                record_failure(job.run_directory, message)
