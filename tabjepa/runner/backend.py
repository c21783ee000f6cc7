"""Define the interface between `StudyRunner` and the system that executes training and scoring."""

import logging
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tabjepa.components.spec import ComponentResources
from tabjepa.runner.scheduling import RunScheduler
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.lease import Lease
from tabjepa.study.specification import Study

if TYPE_CHECKING:
    from tabjepa.runner.scoring import ScoringJob

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyContext:
    """Everything that a process needs in order to work on a study. It is picklable.

    Attributes:
        study: The study, reconciled with its directory.
        directory: The study's directory, also during tuning.
        lease: The driver's lease, which is checked before each write.
        resources: The custom code and real tables that the study's settings refer to.

    """

    study: Study
    directory: StudyDirectory
    lease: Lease
    resources: ComponentResources


class Backend(Protocol):
    """Executes runs and scoring jobs. `StudyRunner` decides which ones, and in which order."""

    @property
    def scores_during_training(self) -> bool:
        """Whether other threads may call `run_scoring_job` while `train_runs` is in progress."""

    @property
    def concurrent_run_count(self) -> int:
        """The number of runs that train at the same time. It is known after `acquire_resources`."""

    def acquire_resources(self, study: Study) -> None:
        """Acquire the resources for `study`, without writing to its directory. Further calls do nothing.

        Raises:
            InputError: If a run of the study cannot fit the available hardware.

        """

    def train_runs(self, scheduler: RunScheduler, context: StudyContext) -> None:
        """Train each run that `scheduler` starts and report its end to `scheduler`, until that is finished."""

    def run_scoring_job(self, job: "ScoringJob", context: StudyContext, cancelled: threading.Event) -> None:
        """Run `job` and raise its exception, if any. The call may return early once `cancelled` is set."""

    def close(self) -> None:
        """Release the resources that `acquire_resources` acquired."""


def log_cache_hit_rate(generated_count: int, request_count: int) -> None:
    """Log the fraction of batch requests for which the prior did not have to generate a batch."""
    if request_count:
        logger.info(
            "Prior cache hit rate: %.0f%% (%d batches generated for %d requests)",
            100 * (1 - generated_count / request_count),
            generated_count,
            request_count,
        )
