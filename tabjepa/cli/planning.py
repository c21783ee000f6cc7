"""The commands `plan` and `sample`, which show what a study would do without training it."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tabjepa.cli.options import OverridesOption, SeedOption, StudyArgument
from tabjepa.cli.output import print_tables
from tabjepa.errors import InputError

if TYPE_CHECKING:
    from tabjepa.api.planning import ArmPlan, Placement, SeedRequirement, StudyCostEstimate
    from tabjepa.study.specification import Study
    from tabjepa.training.recipe import Recipe

DEFAULT_DIFFERENCE = 0.005
MAX_SAMPLED_STEP_COUNT = 100_000
SECONDS_PER_HOUR = 3600
BYTES_PER_MEGABYTE = 1e6
BYTES_PER_GIGABYTE = 1e9
DEVICE_DESCRIPTIONS = {"auto": "a GPU if the cluster has any", "cuda": "a GPU", "cpu": "no GPU"}


def plan_study(
    study_file: StudyArgument,
    overrides: OverridesOption = None,
    output_directory: Annotated[
        str | None, Option("--out", metavar="DIR", help="The study directory that the study would continue.")
    ] = None,
    measure: Annotated[
        bool, Option("--measure", help="Time a few training steps to estimate hours, memory and prior cores.")
    ] = False,
    difference: Annotated[
        float | None,
        Option(
            "--difference",
            help="With --out: estimate the seeds needed to detect this difference. "
            f"Default with --measure: {DEFAULT_DIFFERENCE}.",
        ),
    ] = None,
) -> None:
    """Validate a study, check its custom components, and list its runs and the resources that they need."""
    if difference is not None and (output_directory is None or not 0 < difference < math.inf):
        raise InputError("--difference should be above 0, and needs --out: a study directory with pilot seeds")
    from tabjepa.api.studies import load_study, open_study_directory, prepare_study

    directory = None if output_directory is None else open_study_directory(output_directory)
    study = prepare_study(load_study(study_file, overrides or []), directory)
    from tabjepa.api import planning

    _print_plan(study, planning.plan_arms(study))
    _print_placement(planning.plan_placement(study))
    if measure:
        _print_cost_estimate(study, planning.estimate_study_cost(study))
    if directory is not None and (measure or difference):
        difference = difference or DEFAULT_DIFFERENCE
        requirement = planning.estimate_seed_requirement(directory, difference)
        if requirement is None:
            print(f"To estimate the seeds needed, {directory.root} must have scores of two arms at 2 seeds or more.")
        else:
            _print_seed_requirement(requirement, difference)


def sample_prior(
    output_file: Annotated[
        Path, Option("--out", metavar="FILE.npz", help="The file to write. A .png, .svg or .pdf file gets a gallery.")
    ],
    prior: Annotated[str, Option("--prior", help="scm, hard, graph, mixed or FILE.py:OBJECT.")] = "scm",
    seed: SeedOption = 0,
    step_count: Annotated[
        int, Option("--steps", min=1, max=MAX_SAMPLED_STEP_COUNT, help="The number of batches, of 8 tables each.")
    ] = 1,
    row_count: Annotated[int | None, Option("--rows", help="The rows of a table. Default: 128 to 1,024.")] = None,
    feature_count: Annotated[
        int | None, Option("--features", help="The features of a table. Default: 2 to 100.")
    ] = None,
) -> None:
    """Write a prior's tables as the arrays step-N/table-M/values and .../classes, or plot them. Print its speed."""
    from tabjepa.api import prior as api

    result = api.sample_prior(
        prior, output_file, seed=seed, step_count=step_count, row_count=row_count, feature_count=feature_count
    )
    speed = result.table_count / result.cpu_seconds
    print(f"{result.table_count} tables in {output_file}: {speed:.1f} tables per CPU-second")


def _print_plan(study: "Study", arm_plans: dict[str, "ArmPlan"]) -> None:
    from tabjepa.report.tables import TextTable

    settings = study.settings
    print(f"{settings.name}: {len(study.arms)} arm(s) by {len(settings.seeds)} seed(s), {len(study.runs)} run(s)")
    searches = study.pending_searches
    run_rows = [[run.name, "after tuning" if run.arm in searches else run.fingerprint] for run in study.runs]
    arm_header = ["arm", "prior", "trainable parameters", "max steps", "max disk per run", "resources per run"]
    arm_rows = [
        [
            arm,
            recipe.prior.name,
            f"{arm_plans[arm].trainable_parameter_count:,}",
            f"{recipe.stop.max_steps:,}",
            f"{arm_plans[arm].disk_bytes / BYTES_PER_MEGABYTE:,.0f} MB",
            _describe_workers(recipe, settings.workers),
        ]
        for arm, recipe in study.arms.items()
    ]
    print_tables(TextTable("Runs", ["run", "fingerprint"], run_rows), TextTable("Arms", arm_header, arm_rows))

    for arm, search in searches.items():
        print(
            f"{arm} is tuned first: {len(search.trial_values)} trials of {', '.join(search.trial_values[0])}, "
            f"at the cost of {arm_plans[arm].tuning_cost_in_runs:g} runs."
        )
    if (settings.verdict.most_seeds or 0) > len(settings.seeds):
        print(f"Seeds are added until the comparison is conclusive, up to {settings.verdict.most_seeds}.")
    print(f"Scoring: suite {settings.scoring.suite}, protocol {settings.scoring.protocol}.")
    print(
        f"\nAll runs share the prior actors, {settings.cluster.scorers} scorer(s) and a table cache of up to "
        f"{settings.cache.gigabytes:g} GB."
    )


def _describe_workers(recipe: "Recipe", worker_count: int) -> str:
    compute = recipe.compute
    device = DEVICE_DESCRIPTIONS[compute.device]
    if compute.gpu_share < 1 and compute.device != "cpu":
        device = f"{compute.gpu_share:g} of {device}"
    return f"{worker_count} worker(s) with {compute.threads} CPU(s) and {device}"


def _print_placement(placement: "Placement") -> None:
    allocation = placement.allocation
    if allocation is None:
        print(f"The study does not fit this machine: {placement.error}")
        return
    hardware = "this cluster" if placement.is_on_cluster else "this machine"
    devices = " and ".join(sorted({"GPUs" if on_gpu else "CPUs" for on_gpu in allocation.on_gpu.values()}))
    actor_cores = "with a CPU each" if allocation.prior_actor_cpus else "sharing the workers' cores"
    print(
        f"On {hardware}: {allocation.concurrent_runs} run(s) at a time on {devices}, "
        f"and {allocation.prior_actor_count} prior actors {actor_cores}."
    )
    if not placement.is_on_cluster:
        print("With --local, one run trains at a time.")


def _print_cost_estimate(study: "Study", estimate: "StudyCostEstimate") -> None:
    from tabjepa.report.tables import TextTable

    worker_count = study.settings.workers
    cells_by_arm = [
        {
            "arm": arm,
            "s/step": f"{cost.step_seconds:.3g}",
            "steps": f"{cost.step_count:,}",
            "FLOPs": f"{cost.flops:.3g}",
            "hours to train": _format_hours(cost.training_seconds),
            "hours to score": _format_hours(cost.scoring_seconds),
            "peak memory": f"{cost.peak_bytes / BYTES_PER_GIGABYTE:.2f} GB",
            "disk": f"{estimate.run_disk_bytes[arm] / BYTES_PER_MEGABYTE:,.0f} MB",
            "prior cores": f"{cost.prior_cores * worker_count:.2g}",
            "GPU share": f"{cost.gpu_share if worker_count == 1 else 1:g}",
        }
        for arm, cost in estimate.run_costs.items()
    ]
    notes = [
        "Each row is one run on one worker of this machine, trained to its limit. Early stopping may end it sooner.",
        "The prior needs the cores shown to keep a run's workers busy.",
        "Set compute.gpu_share to the GPU share, so that concurrent runs fill each other's idle time.",
    ]
    if not all(cost.on_gpu for cost in estimate.run_costs.values()):
        notes.append("No GPU was measured, so the GPU share is an estimate for an H100.")
    for arm, search in study.pending_searches.items():
        notes.append(f"{arm} is measured with the values of its first trial: {search.trial_values[0]}.")
    rows = [list(cells.values()) for cells in cells_by_arm]
    print_tables(TextTable("Measured", list(cells_by_arm[0]), rows, notes))

    workload = f"{len(study.runs)} run(s) and their tuning" if study.searches else f"{len(study.runs)} run(s)"
    print(
        f"\nRun sequentially, the {workload} take {_format_hours(estimate.total_seconds)} hours "
        f"and {estimate.total_disk_bytes / BYTES_PER_GIGABYTE:.3g} GB of disk."
    )


def _format_hours(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds / SECONDS_PER_HOUR:.3g}"


def _print_seed_requirement(requirement: "SeedRequirement", difference: float) -> None:
    from tabjepa.evaluation.metrics import METRIC_LABELS
    from tabjepa.statistics.power import MAX_SEED_COUNT, TARGET_POWER

    def format_count(count: int | None) -> str:
        return f"over {MAX_SEED_COUNT:,}" if count is None else str(count)

    contrast = requirement.contrast
    seed_count, low, high = requirement.seed_count
    estimate = f"{format_count(seed_count)} seeds"
    if seed_count is not None:
        estimate += f", so {max(0, seed_count - requirement.pilot_seed_count)} more"
    print(
        f"To find a difference of {difference:g} in {METRIC_LABELS[contrast.metric]} between {contrast.a} and "
        f"{contrast.b} with {TARGET_POWER:.0%} power takes about {estimate} "
        f"(80% interval {format_count(low)} to {format_count(high)}, from {requirement.pilot_seed_count} pilot seeds)."
    )
