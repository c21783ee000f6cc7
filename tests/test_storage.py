"""Listing files, and the atomicity of writes, on a local disk and on S3."""

import contextlib
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

from tabjepa.storage import Location


def test_files_are_written_listed_replaced_and_removed(storage_directory):
    assert storage_directory.list_names() == []
    assert (storage_directory / "absent").list_files() == []
    file = storage_directory / "a/b.gz"
    file.write_bytes(b"old")
    file.write_bytes(b"newer")
    assert file.read_bytes() == b"newer"
    assert storage_directory.list_names() == ["a"]
    assert [(info.location, info.size) for info in storage_directory.list_files()] == [(file, 5)]
    file.parent.remove_recursively()
    assert not file.exists()


def test_interrupted_upload_leaves_complete_object(s3_bucket):
    file = s3_bucket / uuid.uuid4().hex / "file"
    file.write_bytes(b"old")
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for milliseconds in range(1, 21):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, milliseconds / 1000)
                while True:
                    file.write_bytes(b"new", durable=False)
            assert file.read_bytes() in (b"old", b"new")
    finally:
        signal.signal(signal.SIGALRM, previous_handler)


def test_reader_never_sees_partial_file(tmp_path):
    file = Location.from_address(tmp_path / "file")
    contents = [b"a" * 200_000, b"b" * 200_000]

    def write_alternately():
        for index in range(200):
            file.write_bytes(contents[index % 2], durable=False)

    file.write_bytes(contents[0])
    with ThreadPoolExecutor() as executor:
        writer = executor.submit(write_alternately)
        while not writer.done():
            assert file.read_bytes() in contents
        writer.result()
