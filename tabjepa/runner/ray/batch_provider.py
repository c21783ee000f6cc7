"""Tell each worker of a study where its batches are: in the cache, or on the prior actor that generated them."""

import contextlib
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tabjepa.components.spec import ComponentResources
from tabjepa.prior.cache import BATCH_READ_ERRORS, BatchCache
from tabjepa.prior.provider import BatchProvider
from tabjepa.prior.sampling import BatchKey
from tabjepa.runner.allocation import Allocation
from tabjepa.runner.backend import StudyContext
from tabjepa.runner.ray.prior_actors import BatchRef, PriorActorPool
from tabjepa.storage import Location
from tabjepa.study.inputs import get_cache_limit_bytes

MAX_THREAD_COUNT = 512
# For the driver's calls, which must not wait behind the workers' requests.
DRIVER_THREAD_COUNT = 2
MAX_REGENERATIONS = 3


@dataclass(frozen=True)
class ProviderStatistics:
    """Counts since the last start of a `BatchProviderActor`.

    Attributes:
        request_count: The batches that workers requested.
        generated_count: The batches that prior actors generated.
        hedged_request_count: The slow requests that were sent to a second prior actor.
        actor_restart_count: The times that a prior actor died or hung.

    """

    request_count: int
    generated_count: int
    hedged_request_count: int
    actor_restart_count: int


class CacheIndex(BatchCache):
    """A batch cache that only maintains the index. Prior actors write its files, and workers read them."""

    def _load_batch(self, file: Location, size_bytes: int) -> BatchRef:
        return BatchRef(file, size_bytes)

    def _store_batch(self, file: Location, packed: Any) -> None:
        packed.actor.write_batch.remote(packed.source, file)


class BatchProviderActor:
    """Owns the cache index and the prior actors. A restart loses nothing but its statistics."""

    def __init__(
        self,
        cache_directory: Location,
        cache_limit_bytes: int,
        allocation: Allocation,
        resources: ComponentResources,
        needs_tabicl: bool,
    ) -> None:
        """Index the files in `cache_directory`, and start the prior actors that `allocation` provides for."""
        resources.register_in_process()
        self._pool = PriorActorPool(allocation.prior_actor_count, allocation.prior_actor_cpus, resources, needs_tabicl)
        self._cache = CacheIndex(cache_directory, cache_limit_bytes)
        self._provider = BatchProvider(self._pool.generate_batch, self._cache)

    def locate_batch(self, key: BatchKey, regenerate: bool) -> BatchRef:
        """Return a reference to the batch for `key`. With `regenerate`, first discard the known copy."""
        if regenerate:
            self._provider.invalidate_batch(key)
        return self._provider.get_batch(key)

    def set_required_streams(self, streams: set[str]) -> None:
        """Make the cache evict batches of all other streams first."""
        self._cache.set_required_streams(streams)

    def get_statistics(self) -> ProviderStatistics:
        """Return the counts so far."""
        return ProviderStatistics(
            request_count=self._provider.counts["requested"],
            generated_count=self._provider.counts["made"],
            hedged_request_count=self._pool.hedged_request_count,
            actor_restart_count=self._pool.restart_count,
        )


def start_batch_provider(context: StudyContext, allocation: Allocation) -> ActorHandle:
    """Start a `BatchProviderActor` on the driver's node, whose loss would end the submission anyway."""
    study = context.study
    recipes = study.arms.values()
    requests_per_worker = max(recipe.compute.prefetch for recipe in recipes) + 1
    max_request_count = allocation.concurrent_runs * study.settings.workers * requests_per_worker
    options: dict[str, Any] = {
        "num_cpus": 0,
        "max_restarts": -1,
        "max_task_retries": -1,
        "max_concurrency": min(MAX_THREAD_COUNT, max_request_count + DRIVER_THREAD_COUNT),
        "scheduling_strategy": NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
    }
    actor_class: Any = ray.remote(**options)(BatchProviderActor)
    needs_tabicl = any(prior.needs_tabicl for recipe in recipes for prior in recipe.all_priors)
    return actor_class.remote(
        context.directory.cache_directory, get_cache_limit_bytes(study), allocation, context.resources, needs_tabicl
    )


def fetch_batch(provider: ActorHandle, key: BatchKey) -> bytes:
    """Return the packed batch for `key`, and have it generated again if it cannot be read.

    A cache file may be corrupt or not yet written, and an object may have been lost with its node.
    """
    batch = cast(BatchRef, ray.get(provider.locate_batch.remote(key, regenerate=False)))
    for _ in range(MAX_REGENERATIONS):
        with contextlib.suppress(RayError, *BATCH_READ_ERRORS):
            return batch.read_batch()
        batch = ray.get(provider.locate_batch.remote(key, regenerate=True))
    return batch.read_batch()
