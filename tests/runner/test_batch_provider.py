"""The batch cache, the provider that all runs of a study share, and the local pool of prior processes."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa.prior.cache import BatchCache
from tabjepa.prior.process_pool import PriorProcessPool
from tabjepa.prior.provider import BatchProvider
from tabjepa.prior.sampling import BatchKey, make_packed_batch
from tabjepa.randomness import Stream
from tabjepa.storage import Location
from tabjepa.training.data_loader import iterate_tables
from tests.support.helpers import generate_batch_future, make_tiny_recipe

PRIOR = make_tiny_recipe(prior={"rows": [16, 16], "features": [2, 2]}).prior
FIRST_BATCH = make_packed_batch(BatchKey(PRIOR, Stream(0), 1))
AMPLE_BYTES = 10**9


def make_key(step, prior=PRIOR):
    return BatchKey(prior, Stream(0), step)


def make_cache(directory, max_bytes=AMPLE_BYTES):
    return BatchCache(Location.from_address(directory), max_bytes)


def list_cached_batches(cache):
    """Return the stream and the step of each file in `cache`."""
    files = [file_info.location for file_info in cache.directory.list_files()]
    return sorted((file.parent.name, int(file.name.removesuffix(".npz"))) for file in files)


@given(steps=st.permutations(range(1, 9)), capacity=st.integers(0, 9))
def test_full_cache_keeps_earliest_steps(tmp_path_factory, steps, capacity):
    cache = make_cache(tmp_path_factory.mktemp("cache"), capacity * len(FIRST_BATCH))
    for step in steps:
        cache.put_batch("a", step, FIRST_BATCH)
        assert sum(file_info.size for file_info in cache.directory.list_files()) == cache.size_bytes <= cache.max_bytes
    assert list_cached_batches(cache) == [("a", step) for step in range(1, min(capacity, 8) + 1)]


def test_unrequired_stream_is_evicted_first(tmp_path):
    cache = make_cache(tmp_path, 2 * len(FIRST_BATCH))
    cache.put_batch("finished", 1, FIRST_BATCH)
    cache.put_batch("finished", 2, FIRST_BATCH)
    cache.set_required_streams({"running"})
    cache.put_batch("running", 50, FIRST_BATCH)
    assert list_cached_batches(cache) == [("finished", 1), ("running", 50)]


def test_reopened_cache_keeps_batches_within_lower_limit(tmp_path):
    cache = make_cache(tmp_path)
    for step in (1, 2, 3):
        cache.put_batch("a", step, FIRST_BATCH)
    reopened_cache = make_cache(tmp_path, 2 * len(FIRST_BATCH))
    assert [reopened_cache.get_batch("a", step) for step in (1, 2, 3)] == [FIRST_BATCH, FIRST_BATCH, None]


@pytest.mark.parametrize(
    "corrupt_content",
    [FIRST_BATCH[:100], b"", FIRST_BATCH[:300] + b"????" + FIRST_BATCH[304:]],
    ids=["truncated", "empty", "overwritten"],
)
def test_corrupt_batch_is_regenerated(tmp_path, corrupt_content):
    provider = BatchProvider(make_packed_batch, make_cache(tmp_path), memory_cache_bytes=0)
    provider.get_batch(make_key(1))
    (file,) = tmp_path.rglob("*.npz")
    file.write_bytes(corrupt_content)
    assert provider.get_batch(make_key(1)) == file.read_bytes() == FIRST_BATCH


def test_concurrent_and_later_requests_generate_each_batch_once(tmp_path):
    generated_steps = []

    def generate_slowly(key):
        generated_steps.append(key.step)
        time.sleep(0.02)
        return make_packed_batch(key)

    provider = BatchProvider(generate_slowly, make_cache(tmp_path), memory_cache_bytes=0)
    keys = [make_key(step) for step in (1, 1, 1, 2, 2, 2)]
    with ThreadPoolExecutor(len(keys)) as executor:
        concurrent_batches = list(executor.map(provider.get_batch, keys))
    later_provider = BatchProvider(generate_slowly, make_cache(tmp_path))
    assert [later_provider.get_batch(key) for key in keys] == concurrent_batches
    assert sorted(generated_steps) == [1, 2]


def test_cache_is_keyed_on_prior_settings(tmp_path):
    provider = BatchProvider(make_packed_batch, make_cache(tmp_path), memory_cache_bytes=0)
    other_key = make_key(1, PRIOR.model_copy(update={"missing_share": 0.0}))
    assert provider.get_batch(make_key(1)) != provider.get_batch(other_key) == make_packed_batch(other_key)


def test_prefetching_is_bounded():
    requested_steps = []

    def request_batch(key):
        requested_steps.append(key.step)
        return generate_batch_future(key)

    batches = iterate_tables(request_batch, make_tiny_recipe(compute={"prefetch": 3}), Stream(0), range(1, 100))
    next(batches)
    next(batches)
    assert requested_steps == [1, 2, 3, 4, 5]


def test_killed_prior_process_is_replaced():
    with contextlib.closing(PriorProcessPool(1)) as pool:
        psutil.Process(pool.run_task(lambda key: os.getpid(), make_key(1))).kill()
        assert pool.generate_batch(make_key(1)) == FIRST_BATCH
