"""Train a study's runs as Ray Tune trials, and score their checkpoints in Ray tasks."""

import logging
import threading
from contextlib import ExitStack
from typing import cast

import ray
from ray.exceptions import RayTaskError

from tabjepa.components.spec import ComponentResources
from tabjepa.evaluation.scoring_settings import ScoringSettings
from tabjepa.runner.allocation import Allocation
from tabjepa.runner.backend import StudyContext, log_cache_hit_rate
from tabjepa.runner.ray.batch_provider import ProviderStatistics, start_batch_provider
from tabjepa.runner.ray.cluster import connect_for_study
from tabjepa.runner.scheduling import RunScheduler
from tabjepa.runner.scoring import ScoringJob
from tabjepa.study.lease import Lease
from tabjepa.study.specification import Study

CANCELLATION_POLL_SECONDS = 0.2
logger = logging.getLogger(__name__)


class RayBackend:
    """The `Backend` that uses the cluster at RAY_ADDRESS, or else a private Ray on this machine."""

    scores_during_training = True

    def __init__(self) -> None:
        """Create a backend that is not connected to Ray."""
        self._connection = ExitStack()
        self._allocation: Allocation | None = None

    @property
    def allocation(self) -> Allocation:
        """The layout of the study on the cluster."""
        if self._allocation is None:
            # Any call to Ray would start an instance with default settings.
            raise RuntimeError("RayBackend.start has not been called")
        return self._allocation

    @property
    def concurrent_run_count(self) -> int:
        """The number of runs that train at the same time."""
        return self.allocation.concurrent_runs

    def acquire_resources(self, study: Study) -> None:
        """Connect to Ray, and lay out `study` on its nodes."""
        if self._allocation is not None:
            return
        self._allocation = self._connection.enter_context(connect_for_study(study))
        logger.info(
            "%s: %d runs, %d at a time, with %d prior actors",
            study.settings.name,
            len(study.runs),
            self._allocation.concurrent_runs,
            self._allocation.prior_actor_count,
        )

    def train_runs(self, scheduler: RunScheduler, context: StudyContext) -> None:
        """Train the runs of `scheduler` in one Tune experiment, with one shared provider of batches."""
        from tabjepa.runner.ray.tune import run_experiment  # Tune takes seconds to import

        batch_provider = start_batch_provider(context, self.allocation)
        run_experiment(scheduler, context, self.allocation, batch_provider)
        statistics = cast(ProviderStatistics, ray.get(batch_provider.get_statistics.remote()))
        ray.kill(batch_provider)
        log_cache_hit_rate(statistics.generated_count, statistics.request_count)
        if statistics.actor_restart_count or statistics.hedged_request_count:
            logger.info(
                "Prior actors: %d restart(s), %d slow request(s) repeated on a second actor",
                statistics.actor_restart_count,
                statistics.hedged_request_count,
            )

    def run_scoring_job(self, job: ScoringJob, context: StudyContext, cancelled: threading.Event) -> None:
        """Run `job` in a Ray task, which is retried up to `cluster.retries` times if its process dies."""
        settings = context.study.settings
        task = _compute_scores.options(num_cpus=self.allocation.scorer_cpus, max_retries=settings.cluster.retries)
        result = task.remote(job, settings.scoring, context.lease, context.resources)
        while not cancelled.is_set():
            finished, _ = ray.wait([result], timeout=CANCELLATION_POLL_SECONDS)
            if finished:
                try:
                    return ray.get(result)
                except RayTaskError as error:
                    raise error.cause from None

    def close(self) -> None:
        """Disconnect from Ray, which ends the study's actors and tasks."""
        self._allocation = None
        self._connection.close()


@ray.remote
def _compute_scores(job: ScoringJob, settings: ScoringSettings, lease: Lease, resources: ComponentResources) -> None:
    resources.register_in_process()
    job.compute_scores(settings, lease)
