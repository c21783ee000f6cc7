"""A cache of generated batches on storage, for runs that need the same batches later."""

import contextlib
import threading
import zipfile
from collections.abc import Sized
from typing import Any

from tabjepa.prior.table import unpack_tables
from tabjepa.storage import Location

BATCH_READ_ERRORS = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile)


def read_batch(file: Location) -> bytes:
    """Read a packed batch, and raise one of `BATCH_READ_ERRORS` if it is missing or corrupt."""
    packed = file.read_bytes()
    unpack_tables(packed)  # verifies the zip file's CRC
    return packed


class BatchCache:
    """Stores packed batches as files `STREAM/STEP.npz` within a size limit. One process owns a cache directory.

    A full cache evicts the streams that no unfinished run needs, and then the highest steps: a later run starts at
    step 1, so evicting the oldest files would leave it without hits. A failure to read or write is a cache miss.

    Attributes:
        directory: The cache directory, whose existing files are reused.
        max_bytes: The size limit.
        size_bytes: The total size of the cached batches.
    """

    def __init__(self, directory: Location, max_bytes: int) -> None:
        self.directory = directory
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self._required_streams: set[str] | None = None
        self._batch_sizes: dict[str, dict[int, int]] = {}  # in bytes, by stream and step
        for file in directory.list_files():
            step = file.location.name.removesuffix(".npz")
            if step.isdecimal():
                self._batch_sizes.setdefault(file.location.parent.name, {})[int(step)] = file.size
        self._last_steps = {stream: max(sizes) for stream, sizes in self._batch_sizes.items()}
        self.size_bytes = sum(sum(sizes.values()) for sizes in self._batch_sizes.values())
        while self.size_bytes > max_bytes:
            self._evict_batch(*self._find_eviction_candidate())

    def set_required_streams(self, streams: set[str]) -> None:
        """Name the streams that unfinished runs need. All others are evicted first."""
        self._required_streams = streams

    def get_batch(self, stream: str, step: int) -> Any:
        """Return the packed batch, or None if it is not cached or cannot be read."""
        size_bytes = self._batch_sizes.get(stream, {}).get(step)
        if size_bytes is None:
            return None
        try:
            return self._load_batch(self._get_file(stream, step), size_bytes)
        except BATCH_READ_ERRORS:
            self.remove_batch(stream, step)
            return None

    def put_batch(self, stream: str, step: int, packed: Sized) -> None:
        """Store a packed batch, unless that would evict one that is at least as useful."""
        with self._lock:
            if len(packed) > self.max_bytes or step in self._batch_sizes.get(stream, ()):
                return
            while self.size_bytes + len(packed) > self.max_bytes:
                candidate = self._find_eviction_candidate()
                if self._get_eviction_priority(candidate) <= self._get_eviction_priority((stream, step)):
                    return
                self._evict_batch(*candidate)
            self._batch_sizes.setdefault(stream, {})[step] = len(packed)
            self._last_steps[stream] = max(step, self._last_steps.get(stream, step))
            self.size_bytes += len(packed)
        try:
            self._store_batch(self._get_file(stream, step), packed)
        except OSError:
            self.remove_batch(stream, step)

    def remove_batch(self, stream: str, step: int) -> None:
        """Remove a batch and its file, if it is cached."""
        with self._lock:
            self._evict_batch(stream, step)

    def _load_batch(self, file: Location, size_bytes: int) -> Any:
        """Return the value of a cache hit. A subclass may return a reference to the file instead of its content."""
        return read_batch(file)

    def _store_batch(self, file: Location, packed: Any) -> None:
        file.write_bytes(packed, durable=False)

    def _get_eviction_priority(self, batch: tuple[str, int]) -> tuple[bool, int]:
        stream, step = batch
        is_unneeded = self._required_streams is not None and stream not in self._required_streams
        return is_unneeded, step

    def _find_eviction_candidate(self) -> tuple[str, int]:
        return max(self._last_steps.items(), key=self._get_eviction_priority)

    def _evict_batch(self, stream: str, step: int) -> None:
        sizes = self._batch_sizes.get(stream, {})
        self.size_bytes -= sizes.pop(step, 0)
        if sizes:
            self._last_steps[stream] = max(sizes)
        else:
            self._last_steps.pop(stream, None)
        with contextlib.suppress(OSError):
            self._get_file(stream, step).remove_recursively()

    def _get_file(self, stream: str, step: int) -> Location:
        return self.directory / stream / f"{step}.npz"
