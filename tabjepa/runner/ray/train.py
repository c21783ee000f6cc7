"""Train one run in a Ray Train `TorchTrainer`, from inside a Tune trial."""

import uuid
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import ray.train
from ray.actor import ActorHandle
from ray.tune.integration.ray_train import TuneReportCallback

from tabjepa.components.spec import ComponentResources
from tabjepa.errors import RunError
from tabjepa.runner.ray.rendezvous import FileRendezvousConfig
from tabjepa.runner.scheduling import RunFailure
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.lease import Lease
from tabjepa.study.specification import Run
from tabjepa.telemetry import LOOPBACK_ADDRESS
from tabjepa.training.run_directory import RunDirectory

KILLED_FAILURE = RunFailure(
    "The training process was killed, most often for lack of memory, and cluster.retries is used up. Reduce "
    "compute.micro_batch_cells or cluster.concurrent_runs, or set compute.recompute."
)


class WorkerError(RunError):
    """An exception in a Ray Train worker. The original may have a custom class, which other processes cannot import."""

    def __init__(self, failure: RunFailure) -> None:
        """Wrap `failure`, which describes the original exception."""
        super().__init__(failure)  # pickling restores the error from its `args`
        self.failure = failure


@dataclass(frozen=True)
class RunSpecification:
    """Everything that a worker needs in order to train one run.

    Attributes:
        run: The run.
        directory: The directory that contains the run.
        lease: The driver's lease.
        component_resources: The custom code and real tables that the run's recipe refers to.
        batch_provider: The handle of the `BatchProviderActor`.
        worker_resources: The Ray resources that each worker reserves.

    """

    run: Run
    directory: StudyDirectory
    lease: Lease
    component_resources: ComponentResources
    batch_provider: ActorHandle
    worker_resources: dict[str, float]

    @property
    def on_gpu(self) -> bool:
        """Whether each worker has a GPU, or a fraction of one."""
        return "GPU" in self.worker_resources

    @property
    def run_directory(self) -> RunDirectory:
        """The directory of the run."""
        return self.directory.get_run_directory(self.run)


def fit_torch_trainer(specification: RunSpecification, worker_count: int, retries: int) -> RunFailure | None:
    """Train a run, and restart its workers from the latest resume state when they fail.

    The restarts happen here, because Ray Train's `max_failures` would also count out-of-memory fallbacks.

    Args:
        specification: The run.
        worker_count: The number of data-parallel workers.
        retries: The number of failures after which the run is still restarted.

    Returns:
        The failure of the last attempt, or None if the run has ended normally.

    """
    from tabjepa.runner.training import RestartBudget  # imports torch, which the driver does not need

    budget = RestartBudget(specification.run_directory, retries)
    while True:
        try:
            _build_torch_trainer(specification, worker_count).fit()
            return None
        except ray.train.WorkerGroupError as error:
            failure = identify_failure(error)
        if not (failure.is_retryable and budget.request_restart()):
            return failure


def identify_failure(error: ray.train.WorkerGroupError) -> RunFailure:
    """Return the root cause of a failed attempt.

    Workers wrap each exception in a `WorkerError`, so any other error means that a process died. That takes precedence,
    since it also makes the collective operations of the other ranks raise.
    """
    errors = [worker_error for _, worker_error in sorted(error.worker_failures.items())]
    failures = [worker_error.failure for worker_error in errors if isinstance(worker_error, WorkerError)]
    if not errors or len(failures) < len(errors):
        return RunFailure(KILLED_FAILURE.summary, details=str(error))
    return failures[0]


def get_scratch_directory(directory: StudyDirectory) -> Location:
    """Return the directory for the state of Tune and Train. Runs resume from their own directories, never from it."""
    return directory.root / "_ray"


def get_storage_options(directory: StudyDirectory) -> dict[str, Any]:
    """Return the arguments that make a `RunConfig` of Tune or Train use the scratch directory."""
    scratch_directory = get_scratch_directory(directory)
    filesystem = scratch_directory.filesystem if scratch_directory.is_remote else None
    return {"storage_path": scratch_directory.path, "storage_filesystem": filesystem}


def _build_torch_trainer(specification: RunSpecification, worker_count: int) -> Any:
    from ray.train.torch import TorchTrainer

    run = specification.run
    is_single_machine = worker_count == 1 or ray.util.get_node_ip_address() == LOOPBACK_ADDRESS
    return TorchTrainer(
        # As `train_loop_config`, the specification would cost Ray Train's controller seconds of imports to unpickle.
        partial(_run_worker, specification),
        torch_config=FileRendezvousConfig() if is_single_machine else None,  # type: ignore[arg-type]
        scaling_config=ray.train.ScalingConfig(
            num_workers=worker_count, use_gpu=specification.on_gpu, resources_per_worker=specification.worker_resources
        ),
        run_config=ray.train.RunConfig(
            name=f"{run.arm}-{run.seed}-{uuid.uuid4().hex[:8]}",
            callbacks=[TuneReportCallback()],  # type: ignore[list-item]  # mypy sees the class of Train V1
            failure_config=ray.train.FailureConfig(max_failures=0),
            **get_storage_options(specification.directory),
        ),
    )


def _run_worker(specification: RunSpecification) -> None:
    """Train as one worker of a `TorchTrainer`, and wrap any exception in a `WorkerError`."""
    try:
        from tabjepa.runner.ray.worker import train_in_worker_group

        specification.component_resources.register_in_process()
        train_in_worker_group(specification)
    except Exception as error:
        raise WorkerError(RunFailure.from_exception(error)) from error
