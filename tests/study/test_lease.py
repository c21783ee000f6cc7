"""The lease that lets only one driver write a study directory, on a local disk and on S3."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tabjepa.errors import InputError
from tabjepa.study.lease import Lease, LeaseLostError, hold_lease, is_lease_held

REMOTE_OWNER = {"host": "another-node", "pid": 1, "started": 0}
DRIVER_COUNT = 4


def test_at_most_one_concurrent_driver_acquires_lease(storage_directory):
    start_barrier = threading.Barrier(DRIVER_COUNT)
    end_barrier = threading.Barrier(DRIVER_COUNT)

    def try_acquire_lease(_):
        start_barrier.wait()
        try:
            with hold_lease(storage_directory):
                end_barrier.wait()
                return True
        except InputError:
            end_barrier.wait()
            return False

    with ThreadPoolExecutor(DRIVER_COUNT) as executor:
        assert sum(executor.map(try_acquire_lease, range(DRIVER_COUNT))) <= 1
    with hold_lease(storage_directory) as lease:
        assert is_lease_held(storage_directory)
    assert not is_lease_held(storage_directory)
    with pytest.raises(LeaseLostError):
        lease.require_held()


def test_expired_lease_of_other_host_is_taken_over(storage_directory, monkeypatch):
    monkeypatch.setattr("tabjepa.study.lease.RENEWAL_INTERVAL_SECONDS", 0.1)
    expired_lease = Lease(storage_directory / "other.json")
    expired_lease.file.write_json(REMOTE_OWNER)
    with hold_lease(storage_directory, expiry_seconds=0.5), pytest.raises(LeaseLostError):
        expired_lease.require_held()


def test_renewed_lease_of_other_host_is_kept(storage_directory):
    file = storage_directory / "other.json"
    file.write_json(REMOTE_OWNER)
    threading.Timer(1.2, file.write_json, [REMOTE_OWNER]).start()
    with pytest.raises(InputError, match="on another-node"), hold_lease(storage_directory):
        pass
    assert storage_directory.list_names() == ["other.json"]
