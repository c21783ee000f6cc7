"""Divide the CPUs and GPUs of a cluster among a study's workers, prior actors and scoring tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

from joblib import cpu_count

from tabjepa.devices import detect_gpus
from tabjepa.errors import InputError
from tabjepa.study.specification import Study
from tabjepa.training.recipe import Recipe

# With two, one slow or dead actor never stalls a run.
MIN_DEFAULT_PRIOR_ACTORS = 2
MAX_DEFAULT_PRIOR_ACTORS = 64


@dataclass(frozen=True)
class Node:
    """A machine, described by its numbers of CPUs and usable GPUs."""

    cpus: float
    gpus: float = 0


@dataclass(frozen=True)
class Allocation:
    """The layout of a study on a cluster.

    Attributes:
        on_gpu: By arm, whether its workers use GPUs.
        concurrent_runs: The number of runs that train at the same time.
        prior_actor_count: The number of actors that generate batches for all runs.
        prior_actor_cpus: The CPUs that each prior actor reserves: 1, or 0 if it shares the workers' CPUs.
        scorer_cpus: The CPUs that each scoring task reserves, likewise.

    """

    on_gpu: dict[str, bool]
    concurrent_runs: int
    prior_actor_count: int
    prior_actor_cpus: int
    scorer_cpus: int


def allocate_resources(study: Study, nodes: Sequence[Node]) -> Allocation:
    """Lay out `study` on `nodes`.

    Raises:
        InputError: If a run can never fit the nodes. Ray would wait for resources indefinitely.

    """
    cluster = study.settings.cluster
    has_gpus = any(node.gpus for node in nodes)
    gpu_device_names = ("cuda", "auto") if has_gpus else ("cuda",)
    on_gpu = {arm: recipe.compute.device in gpu_device_names for arm, recipe in study.arms.items()}
    run_capacity = min(_count_fitting_runs(study, arm, on_gpu[arm], nodes) for arm in study.arms)
    max_run_count = _count_max_pending_runs(study)
    concurrent_runs = min(max_run_count, cluster.concurrent_runs or max_run_count, run_capacity)

    uses_gpus = any(on_gpu.values())
    schedulable_nodes = [node for node in nodes if node.cpus]
    cpu_only_nodes = [node for node in schedulable_nodes if not node.gpus]
    has_separate_cpu_nodes = uses_gpus and bool(cpu_only_nodes)
    spare_cpus = int(sum(node.cpus for node in nodes)) - concurrent_runs * _count_cpus_per_run(study)
    if has_separate_cpu_nodes:
        spare_cpus = min(spare_cpus, int(sum(node.cpus for node in cpu_only_nodes)))

    has_slow_prior = any(recipe.prior.is_slow for recipe in study.arms.values())
    max_useful_actors = MAX_DEFAULT_PRIOR_ACTORS if has_slow_prior else concurrent_runs
    default_actor_count = max(MIN_DEFAULT_PRIOR_ACTORS, min(spare_cpus - cluster.scorers, max_useful_actors))
    actor_count = cluster.prior_actors or default_actor_count

    # Ray may place all reservations on one node, and a worker that needs that node would then wait indefinitely.
    workers_fit_anywhere = not uses_gpus and all(recipe.compute.threads == 1 for recipe in study.arms.values())
    is_safe_to_reserve = has_separate_cpu_nodes or workers_fit_anywhere or len(schedulable_nodes) == 1
    has_enough_cpus = spare_cpus >= actor_count + cluster.scorers
    reserved_cpus = 1 if is_safe_to_reserve and has_enough_cpus else 0
    return Allocation(on_gpu, concurrent_runs, actor_count, prior_actor_cpus=reserved_cpus, scorer_cpus=reserved_cpus)


def get_local_node(study: Study) -> Node:
    """Return this machine as a node. It has at least the CPUs of one run, since local workers can share cores.

    Raises:
        NoUsableGpuError: If an arm requires a GPU and this machine has none that torch can use.

    """
    for arm, recipe in study.arms.items():
        if recipe.compute.device == "cuda":
            detect_gpus().require_gpu(f"compute.device is cuda in the arm {arm}")
    gpu_count = len(detect_gpus().usable_indices) if allows_gpu(study) else 0
    return Node(max(cpu_count(), _count_cpus_per_run(study)), gpu_count)


def allows_gpu(study: Study) -> bool:
    """Return whether any arm of `study` may train on a GPU. If none may, planning need not import torch."""
    return any(recipe.compute.device != "cpu" for recipe in study.arms.values())


def describe_nodes(nodes: Sequence[Node]) -> str:
    """Return the number of `nodes` and their total resources, as text for a message."""
    total_cpus = sum(node.cpus for node in nodes)
    total_gpus = sum(node.gpus for node in nodes)
    return f"{len(nodes)} node(s) with {total_cpus:g} CPUs and {total_gpus:g} GPUs in total"


def _count_cpus_per_run(study: Study) -> int:
    return study.settings.workers * max(recipe.compute.threads for recipe in study.arms.values())


def _count_max_pending_runs(study: Study) -> int:
    """Return the most runs that can be pending at once, including tuning trials and seeds that may be added."""
    max_seed_count = study.settings.verdict.most_seeds or 0
    trial_count = sum(len(search.trial_values) for search in study.searches.values())
    return max(len(study.runs), len(study.arms) * max_seed_count, trial_count)


def _count_fitting_runs(study: Study, arm: str, on_gpu: bool, nodes: Sequence[Node]) -> int:
    """Return how many runs of `arm` fit `nodes` at the same time, or raise InputError if none does."""
    recipe = study.arms[arm]
    worker_count = study.settings.workers
    worker_capacity = sum(_count_fitting_workers(node, recipe, on_gpu) for node in nodes)
    if worker_capacity < worker_count:
        gpu_requirement = " and a GPU" if on_gpu else ""
        raise InputError(
            f"A run of the arm {arm} needs {worker_count} worker(s), each with {recipe.compute.threads} CPU(s)"
            f"{gpu_requirement} on one node, but the cluster has room for {worker_capacity} ({describe_nodes(nodes)}). "
            "Reduce workers or compute.threads, change compute.device, or add nodes. Set cluster.wait_for_nodes to "
            "wait for nodes that are starting, or cluster.nodes to declare those that an autoscaler may start"
        )
    return worker_capacity // worker_count


def _count_fitting_workers(node: Node, recipe: Recipe, on_gpu: bool) -> int:
    cpu_capacity = int(node.cpus // recipe.compute.threads)
    if not on_gpu:
        return cpu_capacity
    return min(cpu_capacity, int(node.gpus) * recipe.compute.runs_per_gpu)
