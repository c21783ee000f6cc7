"""Wait for a Ray cluster's nodes, run a command as a job in the current directory, and exit with its exit code.

`ray job submit` cannot wait for nodes, leaves the job running when it receives a signal, and loses the exit code.
"""

import argparse
import os
import shlex
import signal
import sys
import time

from ray.job_submission import JobStatus, JobSubmissionClient
from ray.util.state import list_nodes

POLL_INTERVAL_SECONDS = 2
MAX_NODE_COUNT = 10_000


def wait_for_nodes(address: str, expected_count: int, timeout_seconds: float) -> None:
    """Return once the cluster has `expected_count` live nodes, or exit with the reason after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            live_count = len(list_nodes(address=address, filters=[("state", "=", "ALIVE")], limit=MAX_NODE_COUNT))
            status = f"{live_count} of {expected_count} nodes have joined"
        except Exception as error:  # a head that is still starting raises many types of exception
            live_count = 0
            status = f"the head does not respond ({error})"
        if live_count >= expected_count:
            print(status, flush=True)
            return
        if time.monotonic() >= deadline:
            sys.exit(f"After {timeout_seconds:g} s, {status}")
        time.sleep(POLL_INTERVAL_SECONDS)


def run_job(client: JobSubmissionClient, command: list[str]) -> int:
    """Submit `command`, print its log as it grows, and return its exit code. SIGTERM stops the job."""
    received_signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, frame: received_signals.append(number))
    job_id = client.submit_job(entrypoint=f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(command)}")
    printed_length = 0
    while True:
        time.sleep(POLL_INTERVAL_SECONDS)
        try:
            if received_signals:
                client.stop_job(job_id)
            job_info = client.get_job_info(job_id)
            log = client.get_job_logs(job_id)
        except (OSError, RuntimeError) as error:  # an overloaded dashboard must not end days of training
            print(f"Cannot reach the head ({error})", file=sys.stderr)
            if received_signals:
                return 1
            continue
        print(log[printed_length:], end="", flush=True)
        printed_length = max(printed_length, len(log))
        if job_info.status == JobStatus.SUCCEEDED:
            return 0
        if job_info.status.is_terminal():
            print(f"The job ended with status {job_info.status}", file=sys.stderr)
            return max(job_info.driver_exit_code or 1, 1)


def main() -> int:
    """Parse the arguments, run the job, and return its exit code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", required=True, help="the URL of the head's dashboard")
    parser.add_argument("--nodes", type=int, required=True, help="the number of nodes to wait for, including the head")
    parser.add_argument("--wait", type=float, default=300, help="the timeout for those nodes, in seconds")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    wait_for_nodes(arguments.address, arguments.nodes, arguments.wait)
    return run_job(JobSubmissionClient(arguments.address), arguments.command)


if __name__ == "__main__":
    sys.exit(main())
