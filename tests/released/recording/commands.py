"""Runs a release's command line in a child process, and optionally interrupts it before one of its writes."""

import os
import platform
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

HOST_NAME = "example-host"
INTERRUPTED_EXIT_CODE = 130


def run_command(*arguments: str | Path, interrupt_before: str = "", skip_count: int = 0) -> str:
    """Run `tabjepa ARGUMENTS` and return its standard output.

    With `interrupt_before`, the command gets a KeyboardInterrupt at the first write to a path that contains that text,
    after `skip_count` such writes.
    """
    command = [sys.executable, "-m", __name__, interrupt_before, str(skip_count), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    expected_exit_code = INTERRUPTED_EXIT_CODE if interrupt_before else 0
    if process.returncode != expected_exit_code:
        raise RuntimeError(f"{arguments} exited with {process.returncode}, not {expected_exit_code}:\n{process.stderr}")
    return process.stdout


def main() -> None:
    """Run the command in this process, under a neutral host name."""
    from tabjepa import cli
    from tabjepa.storage import Location

    interrupt_before = sys.argv.pop(1)
    remaining_count = int(sys.argv.pop(1))
    original_write = Location.write

    def write_or_interrupt(location: Any, *arguments: Any, **options: Any) -> None:
        nonlocal remaining_count
        if interrupt_before and interrupt_before in location.path:
            remaining_count -= 1
            if remaining_count == -1:
                raise KeyboardInterrupt
        original_write(location, *arguments, **options)

    os.environ["LOGNAME"] = "example-user"
    with (
        mock.patch.object(Location, "write", write_or_interrupt),
        mock.patch.object(platform, "node", return_value=HOST_NAME),
        mock.patch.object(socket, "gethostname", return_value=HOST_NAME),
    ):
        cli.main()


if __name__ == "__main__":
    main()
