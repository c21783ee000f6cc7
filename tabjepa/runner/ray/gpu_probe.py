"""Check the GPUs that a joined cluster reports.

Ray counts Apple and Intel GPUs as `GPU`, and NVIDIA GPUs whatever their driver and compute capability.
"""

import logging
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tabjepa.devices import GpuInventory, detect_gpus
from tabjepa.runner.allocation import Node

PROBE_TIMEOUT_SECONDS = 120
RESULT_TIMEOUT_SECONDS = 1
logger = logging.getLogger(__name__)


class GpuProbe:
    """Runs `detect_gpus` once on each node that reports a GPU."""

    def __init__(self) -> None:
        """Create a probe that has checked no node."""
        self._inventories: dict[str, GpuInventory | None] = {}  # by node ID; None if the probe failed

    @property
    def skip_reasons(self) -> list[str]:
        """The distinct reasons why GPUs on the probed nodes are unusable."""
        inventories = [inventory for inventory in self._inventories.values() if inventory is not None]
        return sorted({reason for inventory in inventories for reason in inventory.skip_reasons})

    def list_nodes(self) -> list[Node]:
        """Return the live nodes with their usable GPUs. A node whose probe fails keeps the count that Ray reports."""
        ray_nodes = [node for node in ray.nodes() if node["Alive"]]
        gpu_nodes = [node for node in ray_nodes if node["Resources"].get("GPU")]
        self._probe_nodes([node for node in gpu_nodes if node["NodeID"] not in self._inventories])
        nodes = []
        for node in ray_nodes:
            gpu_count = node["Resources"].get("GPU", 0)
            inventory = self._inventories.get(node["NodeID"])
            if inventory is not None:
                gpu_count = min(gpu_count, len(inventory.usable_indices))
            nodes.append(Node(node["Resources"].get("CPU", 0), gpu_count))
        return nodes

    def _probe_nodes(self, ray_nodes: Sequence[dict[str, Any]]) -> None:
        # The task reserves nothing, so it also runs on a busy node. The variable keeps the node's GPUs visible to it.
        runtime_env = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0, runtime_env=runtime_env)(_detect_node_gpus)
        results = [
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
            for node in ray_nodes
        ]
        ray.wait(results, num_returns=len(results), timeout=PROBE_TIMEOUT_SECONDS)
        for node, result in zip(ray_nodes, results, strict=True):
            address = node["NodeManagerAddress"]
            try:
                inventory = ray.get(result, timeout=RESULT_TIMEOUT_SECONDS)
            except RayError as error:
                logger.warning("Could not check the GPUs of node %s, so they are assumed usable: %s", address, error)
                self._inventories[node["NodeID"]] = None
                continue
            for reason in inventory.skip_reasons:
                logger.warning("Skipping a GPU of node %s: %s", address, reason)
            self._inventories[node["NodeID"]] = inventory


def _detect_node_gpus() -> GpuInventory:
    """Return this node's inventory. `ray.remote` takes only plain functions, and `detect_gpus` is a cache object."""
    return detect_gpus()
