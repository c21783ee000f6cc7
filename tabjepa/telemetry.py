"""Keep Ray and MLflow from contacting outside hosts.

Both libraries read these environment variables on import, so entry points call the functions of this module first.
Importing it changes nothing, and imports neither library.
"""

import os
import sys
from pathlib import Path

NO_TELEMETRY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head reports even that reporting is disabled. With an invalid URL, that fails before any connection.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
LOOPBACK_ADDRESS = "127.0.0.1"
LOOPBACK_VARIABLES = {
    # Despite its name, this works on Linux. Without it, Ray finds its address by routing toward a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def disable_telemetry() -> None:
    """Turn off the usage reports of Ray and MLflow, in this process and in the processes that it starts."""
    os.environ.update(NO_TELEMETRY_VARIABLES)


def configure_ray_environment() -> None:
    """Disable telemetry, and confine Ray to the loopback interface unless this process is to join a cluster."""
    disable_telemetry()
    if get_cluster_address() is None:
        os.environ.update(LOOPBACK_VARIABLES)


def get_cluster_address() -> str | None:
    """Return the address of the Ray cluster to join, or None if there is none. `ray job submit` sets RAY_ADDRESS."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def disable_cloud_metadata_probes(home_directory: Path) -> None:
    """Create the file without which a Ray head queries the metadata services of Azure, GCP and AWS.

    Args:
        home_directory: The value of HOME with which the head will start.

    """
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}\n")
