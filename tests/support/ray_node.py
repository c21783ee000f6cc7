"""Add a node to a Ray cluster on loopback: `python ray_node.py ADDRESS CPUS GPUS TEMP_DIRECTORY`.

`ray start --address` fails under the variable that confines Ray to loopback, so this script starts a node in the way
that `ray.cluster_utils` does. It is run by its path, because importing the `tests` package loads torch.
"""

import signal
import sys

from tabjepa.telemetry import disable_telemetry

OBJECT_STORE_BYTES = 2**28


def run_node(address: str, cpu_count: int, gpu_count: int, temp_directory: str) -> None:
    """Join the cluster at `address`, and block until this process is killed."""
    disable_telemetry()
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    parameters = RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        # Nodes that shared this directory would overwrite each other's copy of a job's working directory.
        temp_dir=temp_directory,
        num_cpus=cpu_count,
        num_gpus=gpu_count,
        object_store_memory=OBJECT_STORE_BYTES,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
    )
    Node(parameters, head=False)
    print("Ray runtime started", flush=True)
    signal.pause()


if __name__ == "__main__":
    run_node(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
