"""Join the Ray cluster that this process was submitted to, or start a private Ray on this machine."""

import contextlib
import functools
import json
import logging
import math
import os
import secrets
import signal
import site
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import ray
from joblib import cpu_count

from tabjepa.devices import detect_gpus
from tabjepa.errors import ClusterError, InputError
from tabjepa.runner.allocation import Allocation, Node, allocate_resources, allows_gpu, describe_nodes, get_local_node
from tabjepa.runner.ray.gpu_probe import GpuProbe
from tabjepa.study.settings import MAX_RUN_COUNT
from tabjepa.study.specification import Study
from tabjepa.telemetry import (
    LOOPBACK_ADDRESS,
    LOOPBACK_VARIABLES,
    NO_TELEMETRY_VARIABLES,
    disable_cloud_metadata_probes,
    get_cluster_address,
)

# The user's environment takes precedence over these.
RAY_DEFAULT_VARIABLES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
    # A task that reserves no GPU sees none, so scoring does not use the workers' GPUs.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    # The study's directory has the metrics, and the driver handles Ctrl-C.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Nothing resumes from Tune's state, and writing it takes memory in proportion to the number of runs.
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# A private Ray declares thousands of CPUs. By default it would start, and keep, a process for each.
PRIVATE_WORKER_POOL_VARIABLES = {
    "RAY_enable_worker_prestart": "false",
    "RAY_prestart_worker_first_driver": "false",
    "RAY_num_workers_soft_limit": "2",
    "RAY_worker_maximum_startup_concurrency": "16",
}
OBJECT_STORE_BYTES = 2**29
MAX_START_ATTEMPTS = 3
NODE_POLL_SECONDS = 1.0
WAIT_POLL_SECONDS = 20.0
WAIT_REPEAT_SECONDS = 300.0
logger = logging.getLogger(__name__)


@contextlib.contextmanager
def connect_for_study(study: Study) -> Iterator[Allocation]:
    """Connect to Ray for the duration of the context, and yield the layout of `study` on its nodes.

    Raises:
        InputError: If a run of the study cannot fit the nodes. A private Ray is not started in that case.

    """
    if get_cluster_address() is not None:
        with connect_for_tasks():
            yield wait_for_allocation(study)
        return
    allocation = allocate_resources(study, [get_local_node(study)])
    gpu_indices = detect_gpus().usable_indices if any(allocation.on_gpu.values()) else ()
    # If a trial is killed, Ray Train frees the resources of its workers only through the dashboard, which takes 0.7 GB.
    # A private Ray declares CPUs to spare, so only a leaked GPU would block the retry.
    uses_ray_train = study.settings.workers > 1 or not study.settings.cluster.reuse_processes
    with connect_for_tasks(gpu_indices, include_dashboard=uses_ray_train and bool(gpu_indices)):
        yield allocation


@contextlib.contextmanager
def connect_for_tasks(gpu_indices: Sequence[int] = (), include_dashboard: bool = False) -> Iterator[None]:
    """Connect to the cluster at RAY_ADDRESS, or else to a new private Ray, for the duration of the context.

    Args:
        gpu_indices: The CUDA indices of the GPUs that a private Ray may use.
        include_dashboard: Whether a private Ray starts its dashboard.

    Raises:
        InputError: If this process is already connected to Ray, or the cluster cannot be joined.
        ClusterError: If a private Ray does not start.

    """
    if ray.is_initialized():
        raise InputError("This process is already connected to Ray. Call ray.shutdown() first; RAY_ADDRESS is used")
    address = get_cluster_address()
    variables = {name: os.environ.get(name, value) for name, value in RAY_DEFAULT_VARIABLES.items()}
    variables |= NO_TELEMETRY_VARIABLES
    with contextlib.ExitStack() as stack:
        stack.enter_context(_override_environment(variables))
        if address is None:
            home_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="tabjepa-"))
            stack.enter_context(_override_environment(_build_private_variables(gpu_indices)))
            stack.callback(ray.shutdown)
            with log_while_waiting(lambda: "a private Ray to start, which is slow on a busy machine"):
                _start_private_ray(Path(home_directory), len(gpu_indices), include_dashboard)
            if ray.util.get_node_ip_address() != LOOPBACK_ADDRESS:
                logger.warning("Ray was imported before tabjepa could confine it, so it listens beyond loopback")
        else:
            stack.callback(ray.shutdown)
            with log_while_waiting(lambda: f"the Ray cluster at {address} to respond"):
                _join_cluster(address, variables)
        yield


def wait_for_allocation(study: Study) -> Allocation:
    """Lay out `study` on `cluster.nodes`, or else on the live nodes, waiting up to `cluster.wait_for_nodes` seconds.

    Raises:
        InputError: If a run of the study does not fit the nodes by then.

    """
    settings = study.settings.cluster
    if settings.nodes:
        declared_nodes = [Node(group.cpus, group.gpus) for group in settings.nodes for _ in range(group.count)]
        return allocate_resources(study, declared_nodes)
    deadline = time.monotonic() + settings.wait_for_nodes
    probe = GpuProbe()
    with log_while_waiting(lambda: f"nodes that fit a run; the cluster has {describe_nodes(_list_live_nodes())}"):
        while True:
            try:
                return allocate_resources(study, probe.list_nodes() if allows_gpu(study) else _list_live_nodes())
            except InputError as error:
                if time.monotonic() < deadline:
                    time.sleep(NODE_POLL_SECONDS)
                elif probe.skip_reasons:
                    raise InputError(f"{error}. Unusable GPUs: {'; '.join(probe.skip_reasons)}") from None
                else:
                    raise


def describe_pending_workers() -> str | None:
    """Return what the study's workers are waiting for, or None if they have their resources."""
    worker_groups = [
        group
        for group in ray.util.placement_group_table().values()
        if any("CPU" in bundle for bundle in group["bundles"].values())
    ]
    for group in worker_groups:
        if group["state"] in ("PENDING", "RESCHEDULING"):
            resources = " and ".join(f"{count:g} {name}(s)" for name, count in sorted(group["bundles"][0].items()))
            return f"resources for a worker with {resources}; the cluster has {describe_nodes(_list_live_nodes())}"
    if any(group["state"] == "CREATED" for group in worker_groups):
        return None
    return "Ray to start the processes of a run"


@contextlib.contextmanager
def log_while_waiting(get_reason: Callable[[], str | None]) -> Iterator[None]:
    """Log periodically what the body of the context is waiting for.

    Args:
        get_reason: Returns the words that follow "Waiting for", or None while nothing is pending. It is called on
            another thread.

    """
    finished = threading.Event()

    def log_reasons() -> None:
        logged_at: dict[str, float] = {}
        while not finished.wait(WAIT_POLL_SECONDS):
            # An error here also affects the operation itself, which then reports it.
            with contextlib.suppress(Exception):
                reason = get_reason()
                if reason and time.monotonic() - logged_at.get(reason, -math.inf) >= WAIT_REPEAT_SECONDS:
                    logged_at[reason] = time.monotonic()
                    logger.info("Waiting for %s", reason)

    threading.Thread(target=log_reasons, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


@contextlib.contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` in this process for the duration of the context."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Undo the handler that `ray.init` installs, which would exit without the cleanup of an interrupted study."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@functools.cache
def _get_private_token() -> str:
    """Return the token of every private Ray of this process. Ray caches the first token that it reads."""
    return secrets.token_hex(32)


def _build_private_variables(gpu_indices: Sequence[int]) -> dict[str, str]:
    """Return the environment of a private Ray, which accepts only connections on loopback that have its token."""
    variables = LOOPBACK_VARIABLES | PRIVATE_WORKER_POOL_VARIABLES
    variables["RAY_AUTH_MODE"] = "token"
    variables["RAY_AUTH_TOKEN"] = _get_private_token()
    variables["PYTHONUSERBASE"] = site.getuserbase()  # would otherwise follow the temporary HOME
    # With `num_gpus=N`, Ray assigns the first N visible GPUs.
    if list(gpu_indices) != list(range(len(gpu_indices))):
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        device_ids = [visible_devices.split(",")[index] if visible_devices else str(index) for index in gpu_indices]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(device_ids)
    return variables


def _start_private_ray(home_directory: Path, gpu_count: int, include_dashboard: bool) -> None:
    """Start Ray with `home_directory` as HOME, so that it leaves the user's unchanged. Workers get the user's."""
    disable_cloud_metadata_probes(home_directory)
    user_home = str(Path.home())
    for attempt in range(1, MAX_START_ATTEMPTS + 1):
        try:
            with _override_environment({"HOME": str(home_directory)}), _preserve_sigterm_handler():
                ray.init(
                    address="local",
                    include_dashboard=include_dashboard,
                    # CPUs are only counts, and the allocation limits their use. The surplus replaces any that leak.
                    num_cpus=max(cpu_count(), MAX_RUN_COUNT),
                    num_gpus=gpu_count,
                    object_store_memory=OBJECT_STORE_BYTES,
                    runtime_env={"env_vars": {"HOME": user_home}},
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            return
        except Exception as error:  # Ray has no exception class for a timeout at startup
            if attempt == MAX_START_ATTEMPTS:
                raise ClusterError(
                    f"Ray did not start: {error} A heavily loaded machine can cause this. Run the command again, or "
                    "add --local"
                ) from error
            logger.warning("Ray did not start; retrying (%.200s)", error)
            ray.shutdown()


def _join_cluster(address: str, variables: Mapping[str, str]) -> None:
    """Connect to the cluster at `address`, and set `variables` in every process that it starts for this job."""
    if address.startswith(("http://", "https://", "ray://")):
        raise InputError(f"RAY_ADDRESS is {address}. Use `ray job submit` for a remote cluster, or unset RAY_ADDRESS")
    # Ray rejects a variable that the job's runtime environment also sets.
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    job_variables = job_config.get("runtime_env", {}).get("env_vars", {})
    runtime_env = {"env_vars": {name: value for name, value in variables.items() if name not in job_variables}}
    try:
        with _preserve_sigterm_handler():
            ray.init(address=address, runtime_env=runtime_env, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise InputError(f"Cannot join the Ray cluster at {address} (RAY_ADDRESS): {error}") from None


def _list_live_nodes() -> list[Node]:
    node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(resources.get("CPU", 0), resources.get("GPU", 0)) for resources in node_resources]
