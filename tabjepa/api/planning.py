"""What a study needs before it runs: hardware, disk space, time and seeds."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tabjepa.errors import InputError
from tabjepa.evaluation.scoring_settings import Contrast
from tabjepa.report.results import ReportData
from tabjepa.runner.allocation import Allocation, allocate_resources, get_local_node
from tabjepa.statistics.power import SeedCountEstimate, estimate_required_seed_count
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.inputs import validate_no_leakage
from tabjepa.study.specification import Study
from tabjepa.study.tuning import compute_cost_in_runs
from tabjepa.telemetry import configure_ray_environment, get_cluster_address
from tabjepa.training.model_size import count_parameters, estimate_disk_bytes

if TYPE_CHECKING:
    from tabjepa.preflight.cost import CostEstimate

BYTES_PER_GIGABYTE = 1e9
# A standard deviation needs two values.
MIN_PILOT_SEED_COUNT = 2


@dataclass(frozen=True)
class ArmPlan:
    """The size of one run of an arm.

    Attributes:
        trainable_parameter_count: The parameters that the optimizer updates, including those of the objective.
        disk_bytes: The checkpoints and resume states of a run that reaches `stop.max_steps`.
        tuning_cost_in_runs: The cost of the arm's pending search as a number of full runs, or 0 without one.
    """

    trainable_parameter_count: int
    disk_bytes: int
    tuning_cost_in_runs: float


@dataclass(frozen=True)
class Placement:
    """How a study would use the available hardware.

    Attributes:
        is_on_cluster: Whether the hardware is the cluster that RAY_ADDRESS names, rather than this machine.
        allocation: The study's resources, or None if it does not fit this machine.
        error: Why it does not fit.
    """

    is_on_cluster: bool
    allocation: Allocation | None
    error: str | None = None


@dataclass(frozen=True)
class StudyCostEstimate:
    """The cost of a study whose runs all reach their limits, from a few timed steps on this machine.

    Attributes:
        run_costs: The cost of one run, by arm.
        run_disk_bytes: The disk space of one run, by arm.
        total_seconds: The time to tune, train and score one run after another.
        total_disk_bytes: The disk space of all runs and trials, and of the table cache.
    """

    run_costs: dict[str, "CostEstimate"]
    run_disk_bytes: dict[str, int]
    total_seconds: float
    total_disk_bytes: float


@dataclass(frozen=True)
class SeedRequirement:
    """The number of seeds that the verdict's test needs.

    Attributes:
        contrast: The study's leading comparison.
        pilot_seed_count: The seeds from which the standard deviation was estimated.
        seed_count: The estimate, with its 80% interval.
    """

    contrast: Contrast
    pilot_seed_count: int
    seed_count: SeedCountEstimate


def plan_arms(study: Study) -> dict[str, ArmPlan]:
    """Return the size of each arm's runs.

    Raises:
        InputError: The study trains on a table that it is also scored on.
    """
    validate_no_leakage(study)
    plans = {}
    for arm, recipe in study.arms.items():
        trainable_count = count_parameters(recipe).trainable
        search = study.pending_searches.get(arm)
        tuning_cost = compute_cost_in_runs(len(search.trial_values)) if search else 0
        plans[arm] = ArmPlan(trainable_count, estimate_disk_bytes(recipe, recipe.stop.max_steps), tuning_cost)
    return plans


def plan_placement(study: Study) -> Placement:
    """Allocate a study on the cluster that RAY_ADDRESS names, or else on this machine.

    Raises:
        InputError: The cluster cannot be reached, or the study does not fit it.
    """
    if get_cluster_address() is not None:
        configure_ray_environment()
        from tabjepa.runner.ray.cluster import connect_for_study

        with connect_for_study(study) as allocation:
            return Placement(is_on_cluster=True, allocation=allocation)
    try:
        return Placement(is_on_cluster=False, allocation=allocate_resources(study, [get_local_node(study)]))
    except InputError as error:  # The study may be intended for a cluster.
        return Placement(is_on_cluster=False, allocation=None, error=str(error))


def estimate_study_cost(study: Study) -> StudyCostEstimate:
    """Time a few steps of each arm, and extrapolate to the whole study."""
    from tabjepa.preflight.cost import estimate_cost

    settings = study.settings
    seed_count = len(settings.seeds)
    first_seed_runs = study.runs[: len(study.arms)]
    run_costs = {run.arm: estimate_cost(run, settings.scoring) for run in first_seed_runs}
    run_disk_bytes = {arm: estimate_disk_bytes(study.arms[arm], cost.step_count) for arm, cost in run_costs.items()}

    total_seconds = 0.0
    total_disk_bytes = 0.0
    for arm, cost in run_costs.items():
        trial_count = len(study.searches[arm].trial_values) if arm in study.searches else 0
        total_seconds += cost.training_seconds * (seed_count + compute_cost_in_runs(trial_count))
        total_seconds += (cost.scoring_seconds or 0) * seed_count
        total_disk_bytes += run_disk_bytes[arm] * (seed_count + trial_count)
    # Arms with the same prior share their cached tables.
    table_bytes_by_prior = {study.arms[arm].prior: cost.table_bytes for arm, cost in run_costs.items()}
    table_bytes = sum(table_bytes_by_prior.values()) * seed_count
    total_disk_bytes += min(table_bytes, settings.cache.gigabytes * BYTES_PER_GIGABYTE)
    return StudyCostEstimate(run_costs, run_disk_bytes, total_seconds, total_disk_bytes)


def estimate_seed_requirement(directory: StudyDirectory, difference: float) -> SeedRequirement | None:
    """Estimate the seeds needed to detect `difference`, from the seeds that `directory` already has.

    Returns:
        None unless two arms have scores at `MIN_PILOT_SEED_COUNT` seeds or more.
    """
    comparisons = ReportData.from_directory(directory).comparisons if directory.manifest_file.exists() else []
    if not comparisons or len(comparisons[0].differences) < MIN_PILOT_SEED_COUNT:
        return None
    pilot_differences = list(comparisons[0].differences.values())
    seed_count = estimate_required_seed_count(pilot_differences, difference)
    return SeedRequirement(comparisons[0].contrast, len(pilot_differences), seed_count)
