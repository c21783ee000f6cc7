"""The provider of batches that all runs of a study share, so that each batch is generated once."""

import threading
from collections import Counter
from collections.abc import Callable, Sized
from concurrent.futures import Future

from tabjepa.prior.cache import BatchCache
from tabjepa.prior.sampling import BatchKey, get_stream_name

MEMORY_CACHE_BYTES = 2**26


class BatchProvider[Packed: Sized]:
    """Serves each batch from memory or from the cache on storage, or else generates it. It is thread-safe.

    Attributes:
        generate_batch: Blocks until it can return a key's packed batch, or a reference whose length is its size.
        cache: The cache on storage.
        memory_cache_bytes: The size limit of the most recent batches, which concurrent runs share even when `cache`
            is full.
        counts: The numbers of batches that were "requested" and "made".
    """

    def __init__(
        self,
        generate_batch: Callable[[BatchKey], Packed],
        cache: BatchCache,
        memory_cache_bytes: int = MEMORY_CACHE_BYTES,
    ) -> None:
        self.generate_batch = generate_batch
        self.cache = cache
        self.memory_cache_bytes = memory_cache_bytes
        self.counts: Counter[str] = Counter(requested=0, made=0)
        self._lock = threading.Lock()
        self._pending_requests: dict[BatchKey, Future[Packed]] = {}
        self._recent_batches: dict[BatchKey, Packed] = {}
        self._recent_size_bytes = 0

    def get_batch(self, key: BatchKey) -> Packed:
        """Return the packed batch for `key`. Concurrent calls with the same key wait for one result."""
        new_request: Future[Packed] = Future()
        with self._lock:
            self.counts["requested"] += 1
            if key in self._recent_batches:
                return self._recent_batches[key]
            request = self._pending_requests.setdefault(key, new_request)
        if request is new_request:
            try:
                request.set_result(self._load_or_generate(key))
            except Exception as error:
                request.set_exception(error)
            with self._lock:
                del self._pending_requests[key]
        return request.result()

    def invalidate_batch(self, key: BatchKey) -> None:
        """Remove a batch that turned out to be lost or corrupt, so that the next request generates it again."""
        with self._lock:
            self._recent_size_bytes -= len(self._recent_batches.pop(key, b""))
        self.cache.remove_batch(get_stream_name(key.prior, key.stream), key.step)

    def _load_or_generate(self, key: BatchKey) -> Packed:
        stream = get_stream_name(key.prior, key.stream)
        packed: Packed | None = self.cache.get_batch(stream, key.step)
        if packed is None:
            packed = self.generate_batch(key)
            self.cache.put_batch(stream, key.step, packed)
            with self._lock:
                self.counts["made"] += 1
        with self._lock:
            self._recent_batches[key] = packed
            self._recent_size_bytes += len(packed)
            while self._recent_size_bytes > self.memory_cache_bytes:
                oldest_key = next(iter(self._recent_batches))
                self._recent_size_bytes -= len(self._recent_batches.pop(oldest_key))
        return packed
