"""Start, observe and kill the processes of a test or benchmark. Only processes that it started are signaled."""

import contextlib
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
TABJEPA_COMMAND = [sys.executable, "-m", "tabjepa"]


def build_run_command(
    study: Path | str, output_directory: Path | str, *overrides: str, local: bool = False
) -> list[str]:
    """Return the `tabjepa run` command for `study`, which is an absolute path or a file name in jobs/."""
    command = [*TABJEPA_COMMAND, "run", str(REPOSITORY_ROOT / "jobs" / study), "--out", str(output_directory)]
    for override in overrides:
        command += ["--set", override]
    if local:
        command.append("--local")
    return command


def list_process_tree(pid: int) -> list[psutil.Process]:
    """Return the process `pid` and its descendants, or nothing if it has exited."""
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_process_tree(pid: int) -> None:
    """Send SIGKILL to the process `pid` and its descendants."""
    for process in list_process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def find_processes_by_title(pid: int, title: str) -> list[psutil.Process]:
    """Return the descendants of `pid` whose command line starts with `title`. Ray titles an actor `ray::CLASS`."""
    matches = []
    for process in list_process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(title):
                matches.append(process)
    return matches


def measure_process_tree_memory(pid: int) -> int:
    """Return the proportional set size of a process tree in bytes, which counts shared pages once."""
    total_bytes = 0
    for process in list_process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_full_info().pss
    return total_bytes


def wait_until(
    condition: Callable[[], object], description: str, timeout_seconds: float = 180, interval_seconds: float = 0.05
) -> None:
    """Poll `condition` until it is true, or raise a TimeoutError that includes `description`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds:g} s waiting for {description}")
        time.sleep(interval_seconds)


def find_free_port() -> int:
    """Return a TCP port that is currently unused on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
