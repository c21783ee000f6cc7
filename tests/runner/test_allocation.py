"""The allocation of a cluster's CPUs and GPUs to runs, prior actors and scorers."""

import pytest

from tabjepa.errors import InputError
from tabjepa.runner.allocation import Node, allocate_resources
from tabjepa.study.loading import load_study


def test_gpu_cluster_gives_cpu_nodes_to_prior_actors():
    study = load_study("paper", ["seeds=[0, 1, 2]", "workers=2"])
    allocation = allocate_resources(study, [Node(16, 4), Node(16, 4), Node(32)])
    assert allocation.on_gpu == {"ds": True, "jepa": True}
    assert (allocation.concurrent_runs, allocation.prior_actor_count, allocation.prior_actor_cpus) == (4, 31, 1)


@pytest.mark.parametrize(
    ("overrides", "nodes"), [([], [Node(0), Node(64, 1), Node(64, 1)]), (["compute.threads=8"], [Node(64), Node(64)])]
)
def test_actors_reserve_no_cpu_that_worker_may_need(overrides, nodes):
    allocation = allocate_resources(load_study("paper", overrides), nodes)
    assert (allocation.prior_actor_count, allocation.prior_actor_cpus, allocation.scorer_cpus) == (64, 0, 0)


def test_actors_share_cpus_with_workers_on_two_cores():
    allocation = allocate_resources(load_study("smoke"), [Node(2)])
    assert (allocation.concurrent_runs, allocation.prior_actor_count, allocation.prior_actor_cpus) == (2, 2, 0)


@pytest.mark.parametrize(
    ("overrides", "nodes"),
    [
        (["workers=3"], [Node(1), Node(1)]),
        (["compute.threads=4"], [Node(3), Node(3)]),
        (["compute.device=cuda"], [Node(8)]),
        (["workers=2"], [Node(8, 1), Node(8)]),
    ],
)
def test_study_that_can_never_fit_is_rejected(overrides, nodes):
    with pytest.raises(InputError, match="the cluster has room for"):
        allocate_resources(load_study("smoke", overrides), nodes)


@pytest.mark.parametrize(
    ("gpu_share", "cpu_count", "expected_run_count"), [(1, 64, 2), (0.25, 64, 8), (0.3, 64, 6), (0.25, 5, 5)]
)
def test_runs_share_gpus_up_to_cpu_count(gpu_share, cpu_count, expected_run_count):
    study = load_study("smoke", [f"compute.gpu_share={gpu_share}", "seeds=[0, 1, 2, 3, 4, 5]"])
    assert allocate_resources(study, [Node(cpu_count, 2)]).concurrent_runs == expected_run_count
