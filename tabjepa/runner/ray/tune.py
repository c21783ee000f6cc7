"""Run a scheduler's runs as the trials of a Ray Tune experiment.

A trial trains its run in a Ray Train `TorchTrainer`. A single-worker run that is a tuning trial, or belongs to a study
with `cluster.reuse_processes`, trains in the trial's process instead, which the next trial reuses with its imports.

Tune receives the validation metrics, but the `PlateauStopper` runs in the training loop and not in Tune's driver.
There it would kill the trial before the final checkpoint is written, at a step that depends on timing.
"""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.actor import ActorHandle
from ray.tune.search import Searcher

from tabjepa.errors import RunError
from tabjepa.runner.allocation import Allocation
from tabjepa.runner.backend import StudyContext
from tabjepa.runner.ray.cluster import describe_pending_workers, log_while_waiting
from tabjepa.runner.ray.train import (
    KILLED_FAILURE,
    RunSpecification,
    fit_torch_trainer,
    get_scratch_directory,
    get_storage_options,
)
from tabjepa.runner.scheduling import RunFailure, RunScheduler
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.lease import Lease
from tabjepa.study.specification import Run, RunId
from tabjepa.telemetry import get_cluster_address

RUN_KEY = "run"
FAILURE_SUMMARY_KEY = "failure_summary"
FAILURE_DETAILS_KEY = "failure_details"
# Of a trial that supervises a TorchTrainer, together with Ray Train's controller and helper actors.
SUPERVISOR_MEMORY_BYTES = 2**30
SUPERVISOR_NODE_FRACTION = 0.0001


@dataclass(frozen=True)
class Experiment:
    """The state that all trials of a Tune experiment share.

    Attributes:
        context: The study.
        directory: The directory that contains the runs: the study's, or its tuning directory.
        allocation: The layout of the study on the cluster.
        batch_provider: The handle of the `BatchProviderActor`.

    """

    context: StudyContext
    directory: StudyDirectory
    allocation: Allocation
    batch_provider: ActorHandle

    @property
    def trains_in_trial_process(self) -> bool:
        """Whether runs train in the reused process of their trial, rather than in a `TorchTrainer`."""
        settings = self.context.study.settings
        is_tuning = not self.directory.is_scored
        return settings.workers == 1 and (is_tuning or settings.cluster.reuse_processes)

    def get_worker_resources(self, run_id: RunId) -> dict[str, float]:
        """Return the Ray resources that each worker of a run reserves."""
        compute = self.context.study.arms[run_id.base_arm].compute
        if self.allocation.on_gpu[run_id.base_arm]:
            return {"CPU": compute.threads, "GPU": compute.gpu_share}
        return {"CPU": compute.threads}

    def get_trial_resources(self, config: Mapping[str, str]) -> tune.PlacementGroupFactory:
        """Return the Ray resources that a trial reserves. One that supervises a `TorchTrainer` needs no CPU."""
        if self.trains_in_trial_process:
            bundle: dict[str, float] = self.get_worker_resources(RunId.from_name(config[RUN_KEY]))
        elif self.context.study.settings.workers == 1 and get_cluster_address() is not None:
            # A cluster can train hundreds of such runs at once, and the driver's node could not supervise them all.
            bundle = {"memory": SUPERVISOR_MEMORY_BYTES}
        else:
            # The driver's node is not preemptible.
            bundle = {f"node:{ray.util.get_node_ip_address()}": SUPERVISOR_NODE_FRACTION}
        return tune.PlacementGroupFactory([bundle])

    def build_run_specification(self, run_id: RunId) -> RunSpecification:
        """Return what a worker needs in order to train a run."""
        if self.directory.is_scored:
            run = self.context.study.get_run(run_id)
        else:  # each round of a search changes its trials, and only the manifest has their current recipes
            run = self.directory.read_manifest().get_run(run_id)
        return RunSpecification(
            run=run,
            directory=self.directory,
            lease=self.context.lease,
            component_resources=self.context.resources,
            batch_provider=self.batch_provider,
            worker_resources=self.get_worker_resources(run_id),
        )


class SchedulerSearcher(Searcher):
    """Adapts a `RunScheduler` to Tune, which then starts each run as soon as it is ready and there is capacity.

    Tune's trial schedulers decide by the order in which reports arrive, so their winners would not be reproducible.

    Attributes:
        error: The exception that aborted the experiment, if any. Tune replaces it with a `TuneError`.

    """

    def __init__(self, scheduler: RunScheduler, lease: Lease, batch_provider: ActorHandle) -> None:
        """Take runs from `scheduler` while `lease` is held, and tell `batch_provider` which streams they require."""
        super().__init__(metric="training_iteration", mode="max")  # required, but no decision depends on it
        self.error: Exception | None = None
        self._scheduler = scheduler
        self._lease = lease
        self._batch_provider = batch_provider
        self._runs_by_trial: dict[str, Run] = {}
        self._failures_by_trial: dict[str, RunFailure] = {}
        self._publish_required_streams()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the scheduler, which is not picklable. Tune saves its searcher, but a study never restores it."""
        return vars(self) | {"_scheduler": None, "_batch_provider": None}

    def suggest(self, trial_id: str) -> Any:
        """Return the configuration of the next trial, None if no run is ready yet, or `Searcher.FINISHED`."""
        if self._scheduler.is_finished:
            return Searcher.FINISHED
        run = self._scheduler.start_next_run()
        if run is None:
            return None
        self._runs_by_trial[trial_id] = run
        return {RUN_KEY: run.name}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Keep the latest failure that the trial has reported."""
        if FAILURE_SUMMARY_KEY in result:
            self._failures_by_trial[trial_id] = RunFailure(result[FAILURE_SUMMARY_KEY], result[FAILURE_DETAILS_KEY])

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Report the end of the trial's last attempt to the scheduler."""
        # A trial reports every exception, so an error without a report means that its process died.
        failure = self._failures_by_trial.pop(trial_id, KILLED_FAILURE if error else None)
        try:
            self._lease.require_held()  # a replaced driver must not record failures
            self._scheduler.finish_run(self._runs_by_trial.pop(trial_id), failure)
        except Exception as exception:
            self.error = exception
            raise
        self._publish_required_streams()

    def _publish_required_streams(self) -> None:
        self._batch_provider.set_required_streams.remote(self._scheduler.required_streams)


def run_experiment(
    scheduler: RunScheduler, context: StudyContext, allocation: Allocation, batch_provider: ActorHandle
) -> None:
    """Run a trial for each run of `scheduler`, and return when the scheduler is finished."""
    experiment = Experiment(context, scheduler.directory, allocation, batch_provider)
    searcher = SchedulerSearcher(scheduler, context.lease, batch_provider)
    scratch_directory = get_scratch_directory(scheduler.directory)
    scratch_directory.remove_recursively()
    for logger_name in ("ray.tune", "ray.train"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    trainable = tune.with_parameters(run_trial, experiment=experiment)
    tuner = tune.Tuner(
        tune.with_resources(trainable, experiment.get_trial_resources),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            max_concurrent_trials=allocation.concurrent_runs,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="tune",
            failure_config=tune.FailureConfig(max_failures=context.study.settings.cluster.retries),
            verbose=0,
            **get_storage_options(scheduler.directory),
        ),
    )
    try:
        with log_while_waiting(describe_pending_workers):
            tuner.fit()
    except tune.TuneError:
        if searcher.error is None:
            raise
        raise searcher.error from None
    with contextlib.suppress(OSError):
        scratch_directory.remove_recursively()


def run_trial(config: Mapping[str, str], experiment: Experiment) -> None:
    """Train the run that `config` names, and report its last validation or its failure to Tune.

    The driver records the failure, because only the driver's log reaches the user.

    Raises:
        RunError: To make Tune retry the run in a new process, since a CUDA error can leave this one unusable.

    """
    try:
        experiment.context.resources.register_in_process()
        specification = experiment.build_run_specification(RunId.from_name(config[RUN_KEY]))
        failure = _train_run(specification, experiment)
        if failure is None:
            history = specification.run_directory.read_history()
            tune.report(history[-1] if history else {"step": 0})
            return
        should_retry = False  # the retries of a TorchTrainer are already spent
    except Exception as error:
        failure = RunFailure.from_exception(error)
        should_retry = failure.is_retryable
    tune.report({FAILURE_SUMMARY_KEY: failure.summary, FAILURE_DETAILS_KEY: failure.details})
    if should_retry:
        raise RunError(failure.summary)


def _train_run(specification: RunSpecification, experiment: Experiment) -> RunFailure | None:
    if experiment.trains_in_trial_process:
        from tabjepa.runner.ray.worker import train_in_trial_process  # imports torch, which the driver does not need

        train_in_trial_process(specification, tune.report)
        return None
    settings = experiment.context.study.settings
    return fit_torch_trainer(specification, settings.workers, settings.cluster.retries)
