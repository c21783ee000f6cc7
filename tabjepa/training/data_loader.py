"""Fetches and masks a run's batches ahead of the training thread.

The prior generates base batches. With `prior.reuse` above 1, the batches of several steps are derived from each.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import torch

from tabjepa.prior.process_pool import PriorProcessPool
from tabjepa.prior.sampling import BatchKey, derive_batch
from tabjepa.prior.table import Table
from tabjepa.randomness import Stream
from tabjepa.training.batches import MicroBatch, mask_batch
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.flops import TableShape, compute_size_features
from tabjepa.training.masking import sample_context_row_count, sample_policy
from tabjepa.training.recipe import Recipe

# Returns a future of `make_packed_batch(key)`, which it may generate anywhere or read from a cache.
BatchSource = Callable[[BatchKey], Future[bytes]]
QUEUED_STEPS_PER_THREAD = 2


@dataclass(frozen=True)
class PreparedStep:
    """The input of one training step.

    Attributes:
        step: The step's number, from 1.
        batches: This worker's shard of the batch.
        size_features: The size features of the whole batch, from which the step's FLOPs are estimated.
    """

    step: int
    batches: list[MicroBatch]
    size_features: list[float]


def iterate_batches(
    source: BatchSource, recipe: Recipe, stream: Stream, steps: range, distributed: DistributedContext
) -> Generator[PreparedStep, None, None]:
    """Yield the input of each of `steps`, prepared in the background. Close the generator to end its threads.

    For a CPU, one thread prepares the steps. For a GPU, the threads only wait for `compute.threads` processes: a
    thread that did the work itself would take the GIL between any two kernel launches, which slows the training
    thread more than doing the work there would.
    """
    pool = _get_process_pool(recipe.compute.threads) if _should_use_processes(distributed) else None
    thread_count = 1 if pool is None else pool.process_count
    executor = ThreadPoolExecutor(thread_count)
    queued_steps: deque[Future[PreparedStep]] = deque()

    def load_step(key: BatchKey, base_batch: Future[bytes]) -> PreparedStep:
        if pool is None:
            return _prepare_from_base_batch(key, base_batch.result(), recipe, distributed)
        prepared = pool.run_task(_prepare_from_base_batch, key, base_batch.result(), recipe, distributed)
        return _pin_step(prepared, distributed.device) if distributed.device.type == "cuda" else prepared

    try:
        # The source is called on this thread, since one that generates tables at once may use torch's global generator.
        for key, base_batch in request_base_batches(source, recipe, stream, steps):
            queued_steps.append(executor.submit(load_step, key, base_batch))
            if len(queued_steps) > QUEUED_STEPS_PER_THREAD * thread_count:
                yield queued_steps.popleft().result()
        while queued_steps:
            yield queued_steps.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def iterate_tables(source: BatchSource, recipe: Recipe, stream: Stream, steps: range) -> Iterator[list[Table]]:
    """Yield the unmasked tables of each of `steps`."""
    for key, base_batch in request_base_batches(source, recipe, stream, steps):
        yield derive_batch(key, base_batch.result())


def request_base_batches(
    source: BatchSource, recipe: Recipe, stream: Stream, steps: range
) -> Iterator[tuple[BatchKey, Future[bytes]]]:
    """Yield each step's key and base batch. Each base batch is requested once, about `compute.prefetch` ahead."""
    requests: dict[BatchKey, Future[bytes]] = {}
    upcoming_base_keys = (BatchKey(recipe.prior, stream, step).base_key for step in steps)
    for step in steps:
        key = BatchKey(recipe.prior, stream, step)
        # The first step fills the look-ahead window, and each later step moves it by one.
        new_step_count = 1 + recipe.compute.prefetch * key.reuse if step == steps.start else 1
        for base_key in islice(upcoming_base_keys, new_step_count):
            if base_key not in requests:
                requests[base_key] = source(base_key)
        is_last_use = step % key.reuse == key.reuse - 1
        yield key, requests.pop(key.base_key) if is_last_use else requests[key.base_key]


def prepare_step(
    tables: list[Table], recipe: Recipe, stream: Stream, step: int, distributed: DistributedContext
) -> PreparedStep:
    """Mask this worker's shard of `tables`, which are the whole batch of `step`."""
    masking = recipe.masking
    policy = sample_policy(masking, stream, step)
    batches = mask_batch(tables, distributed.get_shard_indices(len(tables)), stream, step, policy, masking, recipe)
    shapes = []
    for table in tables:
        row_count, column_count = table.values.shape
        context_row_count = sample_context_row_count(masking, stream, step, row_count) or row_count
        shapes.append(TableShape(row_count, column_count, context_row_count))
    return PreparedStep(step, batches, compute_size_features(shapes, is_warmup=step <= masking.warmup_steps))


def _prepare_from_base_batch(
    key: BatchKey, base_batch: bytes, recipe: Recipe, distributed: DistributedContext
) -> PreparedStep:
    return prepare_step(derive_batch(key, base_batch), recipe, key.stream, key.step, distributed)


def _pin_step(prepared: PreparedStep, device: torch.device) -> PreparedStep:
    with torch.cuda.device(device):  # a new thread would otherwise initialize the machine's first GPU
        return replace(prepared, batches=[batch.pin_memory() for batch in prepared.batches])


def _should_use_processes(distributed: DistributedContext) -> bool:
    return distributed.device.type != "cpu"


@cache
def _get_process_pool(process_count: int) -> PriorProcessPool:
    """Return a pool that lasts as long as this process, so that later runs do not wait seconds for it to start."""
    return PriorProcessPool(process_count)
