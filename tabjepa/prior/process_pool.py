"""A pool of local processes that generate and prepare batches."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor

from tabjepa.components.spec import ComponentResources, collect_resources
from tabjepa.errors import RunError
from tabjepa.prior.sampling import BatchKey, make_packed_batch

SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
MAX_ATTEMPT_COUNT = 3
PARENT_POLL_SECONDS = 0.5


class PriorProcessPool:
    """A pool of `process_count` single-threaded processes that restarts when one of them dies. It is thread-safe.

    It uses loky, which unlike the standard library's pools does not import the caller's main script again.
    """

    def __init__(self, process_count: int) -> None:
        self.process_count = process_count
        self._lock = threading.Lock()
        self._pool = self._start_pool()

    def generate_batch(self, key: BatchKey) -> bytes:
        """Return `make_packed_batch(key)`, computed in a worker process."""
        return bytes(self.run_task(make_packed_batch, key))

    def run_task(self, function: Callable[..., Any], key: BatchKey, *arguments: object) -> Any:
        """Return `function(key, *arguments)`, computed in a worker process that has their components' resources.

        Raises:
            RunError: If the process dies in each of `MAX_ATTEMPT_COUNT` attempts.
        """
        resources = collect_resources((key, *arguments))
        for _ in range(MAX_ATTEMPT_COUNT):
            pool = self._pool
            try:
                return pool.submit(_call_with_resources, resources, function, key, *arguments).result()
            except BrokenProcessPool:
                with self._lock:
                    if self._pool is pool:
                        self._pool = self._start_pool()
        raise RunError(f"the prior's process died {MAX_ATTEMPT_COUNT} times on step {key.step}")

    def close(self) -> None:
        """Kill the worker processes."""
        self._pool.shutdown(kill_workers=True)

    def _start_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(
            self.process_count, initializer=_initialize_worker, initargs=(os.getpid(),), env=SINGLE_THREAD_ENVIRONMENT
        )


def _call_with_resources(resources: ComponentResources, function: Callable[..., Any], *arguments: object) -> Any:
    resources.register_in_process()
    return function(*arguments)


def _initialize_worker(parent_pid: int) -> None:
    """Leave the handling of Ctrl-C to the parent, and exit when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(0)
