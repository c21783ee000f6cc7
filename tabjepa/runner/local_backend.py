"""Train and score a study's runs one after another in this process, without Ray."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import torch
from joblib import cpu_count

from tabjepa.devices import select_device
from tabjepa.prior.cache import BatchCache
from tabjepa.prior.process_pool import PriorProcessPool
from tabjepa.prior.provider import BatchProvider
from tabjepa.runner.backend import StudyContext, log_cache_hit_rate
from tabjepa.runner.scheduling import RunFailure, RunScheduler
from tabjepa.runner.scoring import ScoringJob
from tabjepa.runner.training import train_run
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.inputs import get_cache_limit_bytes
from tabjepa.study.lease import Lease, LeaseLostError
from tabjepa.study.specification import Run, Study
from tabjepa.training.distributed import DistributedContext

logger = logging.getLogger(__name__)


class LocalBackend:
    """The `Backend` of `--local`. Only the generation of batches runs in other processes."""

    # Scoring on another thread would share torch's thread count and global generator with training.
    scores_during_training = False
    concurrent_run_count = 1

    def __init__(self) -> None:
        """Create a backend that has not been started."""
        self._is_started = False

    def acquire_resources(self, study: Study) -> None:
        """Check that this machine has the device that each arm of `study` requires."""
        if self._is_started:
            return
        for run in study.runs:
            select_run_device(run)
        if study.settings.workers > 1:
            logger.info("--local uses 1 worker, which trains on the same batches as %d would", study.settings.workers)
        self._is_started = True

    def train_runs(self, scheduler: RunScheduler, context: StudyContext) -> None:
        """Train the runs of `scheduler` one at a time. A run that fails is not retried."""
        process_count = _count_prior_processes(context.study)
        cache = BatchCache(context.directory.cache_directory, get_cache_limit_bytes(context.study))
        with closing(PriorProcessPool(process_count)) as pool:
            provider = BatchProvider(pool.generate_batch, cache)
            for run in iter(scheduler.start_next_run, None):
                cache.set_required_streams(scheduler.required_streams)
                failure = _attempt_run(run, scheduler.directory, context.lease, provider, process_count)
                scheduler.finish_run(run, failure)
        log_cache_hit_rate(provider.counts["made"], provider.counts["requested"])

    def run_scoring_job(self, job: ScoringJob, context: StudyContext, cancelled: threading.Event) -> None:
        """Run `job` on the calling thread."""
        job.compute_scores(context.study.settings.scoring, context.lease)

    def close(self) -> None:
        """Do nothing, since no resource outlives `train_runs`."""


def select_run_device(run: Run) -> torch.device:
    """Return the device on which `run` trains in this process.

    Raises:
        NoUsableGpuError: If the run requires a GPU and this machine has none that torch can use.

    """
    return select_device(run.recipe.compute.device, f"compute.device is cuda in the arm {run.arm}")


def _count_prior_processes(study: Study) -> int:
    """Return `cluster.prior_actors`. By default a slow prior gets all CPUs but one, and a fast prior gets one."""
    trial_recipes = [recipe for arm in study.pending_searches for recipe in study.trials[arm]]
    has_slow_prior = any(recipe.prior.is_slow for recipe in [*study.arms.values(), *trial_recipes])
    default_count = max(1, cpu_count() - 1) if has_slow_prior else 1
    return study.settings.cluster.prior_actors or default_count


def _attempt_run(
    run: Run, directory: StudyDirectory, lease: Lease, provider: BatchProvider[bytes], thread_count: int
) -> RunFailure | None:
    """Train `run` with up to `thread_count` concurrent batch requests, and return its failure, if any."""
    executor = ThreadPoolExecutor(thread_count)
    try:
        batch_source = partial(executor.submit, provider.get_batch)  # type: ignore[call-arg]
        train_run(run, directory, lease, batch_source, DistributedContext(select_run_device(run)))
    except LeaseLostError:
        raise
    except Exception as error:  # the other runs continue
        return RunFailure.from_exception(error)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
    return None
