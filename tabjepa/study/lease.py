"""A lease that allows one driver at a time in a directory, on any storage with read-after-write consistency.

A driver writes its own lease file and then looks for others, so of two that start together at least one sees the other.
It renews the file while it runs, and its workers check that the file still exists before they write.
"""

import contextlib
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

import psutil

from tabjepa.errors import InputError, RunError
from tabjepa.storage import Location

RENEWAL_INTERVAL_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
POLL_INTERVAL_SECONDS = 0.2
RENEWAL_JOIN_TIMEOUT_SECONDS = 2.0
# A process whose start time differs by more than this is another one that has reused the process id.
START_TIME_TOLERANCE_SECONDS = 2.0

logger = logging.getLogger(__name__)


class LeaseLostError(RunError):
    """The lease file is gone, so this process may no longer write to the directory."""


@dataclass(frozen=True)
class Lease:
    """A driver's right to write to a directory. It can be sent to the driver's workers.

    Attributes:
        file: The lease file, which exists as long as the lease is held.
    """

    file: Location

    def require_held(self) -> None:
        """Raise LeaseLostError unless the lease is still held."""
        if not self.file.exists():
            raise LeaseLostError(
                f"{self.file} is gone: this run's driver has ended or been replaced, "
                f"or {socket.gethostname()} does not share the study directory"
            )


@dataclass(frozen=True)
class _LeaseOwner:
    """The process that a lease file names, with its Unix start time. The fields are None if the file is unreadable."""

    host: str | None = None
    pid: int | None = None
    started: float | None = None

    @classmethod
    def from_current_process(cls) -> Self:
        return cls(socket.gethostname(), os.getpid(), psutil.Process().create_time())

    @classmethod
    def from_file(cls, file: Location) -> Self:
        try:
            content = dict(file.read_json())
        except (OSError, InputError):
            return cls()
        return cls(content.get("host"), content.get("pid"), content.get("started"))

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_running_locally(self) -> bool:
        if not self.is_local or self.started is None:
            return False
        try:
            process = psutil.Process(self.pid)
            is_same_process = abs(process.create_time() - self.started) < START_TIME_TOLERANCE_SECONDS
            return is_same_process and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    @property
    def has_exited_locally(self) -> bool:
        return self.is_local and not self.is_running_locally


@contextlib.contextmanager
def hold_lease(lease_directory: Location, expiry_seconds: float = EXPIRY_SECONDS) -> Iterator[Lease]:
    """Acquire the lease, renew it in a background thread, and release it when the context exits.

    Args:
        lease_directory: The directory of the lease files, inside the directory that they protect.
        expiry_seconds: The time without a renewal after which the lease of a driver on another host is revoked.

    Raises:
        InputError: Another driver holds the lease.
    """
    lease = Lease(lease_directory / f"{uuid.uuid4().hex}.json")
    owner = _LeaseOwner.from_current_process()
    released = threading.Event()
    renewal_thread = threading.Thread(target=_renew_until_released, args=(lease, owner, released), daemon=True)
    try:
        lease.file.write_json(asdict(owner))
        renewal_thread.start()
        _revoke_stale_leases(lease, expiry_seconds)
        yield lease
    finally:
        released.set()
        if renewal_thread.is_alive():
            renewal_thread.join(RENEWAL_JOIN_TIMEOUT_SECONDS)
        with contextlib.suppress(OSError):
            lease.file.remove_recursively()


def is_lease_held(lease_directory: Location) -> bool:
    """Return whether some lease was renewed recently, by a process that is not known to have exited."""
    return any(
        time.time() - file.modified_time < EXPIRY_SECONDS
        and not _LeaseOwner.from_file(file.location).has_exited_locally
        for file in lease_directory.list_files()
    )


def require_no_local_owner(lease_directory: Location) -> None:
    """Raise InputError if a process on this host holds the lease. Unlike `hold_lease`, neither write nor wait."""
    for file in lease_directory.list_files():
        owner = _LeaseOwner.from_file(file.location)
        if owner.is_running_locally:
            raise _make_conflict_error(lease_directory, owner)


def _renew_until_released(lease: Lease, owner: _LeaseOwner, released: threading.Event) -> None:
    while not released.wait(RENEWAL_INTERVAL_SECONDS):
        # A full disk or a transient outage must not end the renewals.
        with contextlib.suppress(OSError):
            if not lease.file.exists():
                return
            lease.file.write_json(asdict(owner) | {"renewed": time.time()}, durable=False)


def _revoke_stale_leases(lease: Lease, expiry_seconds: float) -> None:
    """Remove every other lease once it has expired, or raise InputError as soon as one proves to be in use."""
    lease_directory = lease.file.parent
    first_modified_times: dict[Location, float] = {}
    while True:
        files = lease_directory.list_files()
        other_files = [file for file in files if file.location != lease.file]
        if not other_files:
            return
        # This is the storage's clock, which the clocks of the nodes may disagree with.
        now = max(file.modified_time for file in files)
        for file in other_files:
            owner = _LeaseOwner.from_file(file.location)
            was_renewed = file.modified_time != first_modified_times.get(file.location, file.modified_time)
            if was_renewed or owner.is_running_locally:
                raise _make_conflict_error(lease_directory, owner)
            if owner.has_exited_locally or now - file.modified_time > expiry_seconds:
                file.location.remove_recursively()
            elif file.location not in first_modified_times:
                first_modified_times[file.location] = file.modified_time
                logger.info(
                    "waiting up to %.0f s for the lease of the driver on %s to expire", expiry_seconds, owner.host
                )
        time.sleep(POLL_INTERVAL_SECONDS)


def _make_conflict_error(lease_directory: Location, owner: _LeaseOwner) -> InputError:
    return InputError(
        f"{lease_directory.parent} is being written by process {owner.pid} on {owner.host}. "
        "Wait for that driver, or stop it"
    )
