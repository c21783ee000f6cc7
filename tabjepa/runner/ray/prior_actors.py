"""Generate batches in a pool of Ray actors, so that no single slow or dead actor can stall a run."""

import itertools
import logging
import queue
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tabjepa.components.spec import ComponentResources
from tabjepa.errors import RunError
from tabjepa.prior.cache import read_batch
from tabjepa.prior.sampling import BatchKey, make_packed_batch
from tabjepa.prior.settings import PriorSettings
from tabjepa.storage import Location

# A request is hedged, which means sent to a second actor too, after this multiple of the prior's mean latency.
HEDGE_LATENCY_FACTOR = 4
MIN_HEDGE_SECONDS = 2.0
# An actor is considered hung, and is restarted, after this multiple.
HANG_LATENCY_FACTOR = 40
MIN_HANG_SECONDS = 120.0
# Assumed for a slow prior until its first batch has been timed.
INITIAL_SLOW_PRIOR_LATENCY_SECONDS = 15.0
LATENCY_SMOOTHING = 0.1
MAX_FAILURES_PER_REQUEST = 10
RETRY_PRIORITY = 0
DEFAULT_PRIORITY = 1
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchRef:
    """A reference to a packed batch, which a worker reads without involving the actor that provides references.

    Attributes:
        source: A file of the batch cache, or an object on the node of the actor that generated the batch.
        size_bytes: The size of the packed batch.
        actor: The actor that generated the batch, or None if `source` is a file.

    """

    source: Any
    size_bytes: int
    actor: ActorHandle | None = None

    def __len__(self) -> int:
        """Return the size in bytes, which the batch cache accounts for."""
        return self.size_bytes

    def read_batch(self) -> bytes:
        """Return the packed batch."""
        return read_batch(self.source) if self.actor is None else ray.get(self.source)


class PriorActor:
    """Generates batches and writes them to the cache. It has no state, so Ray can restart it at any time."""

    def __init__(self, resources: ComponentResources) -> None:
        """Make the study's custom priors and real tables available in this process."""
        resources.register_in_process()

    def warm_up(self, needs_tabicl: bool) -> None:
        """Do the imports that take seconds, so that they do not count toward the latency of the first batch."""
        if needs_tabicl:
            import tabjepa.prior.tabicl  # noqa: F401

    def generate_batch(self, key: BatchKey) -> tuple[bytes, int]:
        """Return the packed batch and its size in bytes, which Ray stores as separate objects."""
        packed_batch = make_packed_batch(key)
        return packed_batch, len(packed_batch)

    def write_batch(self, packed_batch: bytes, file: Location) -> None:
        """Write a batch that this actor has generated to a file of the cache."""
        file.write_bytes(packed_batch, durable=False)


@dataclass
class _Request:
    key: BatchKey
    result: Future[BatchRef] = field(default_factory=Future)
    is_hedged: bool = False
    failure_count: int = 0


class PriorActorPool:
    """Dispatches requests from one queue, with a thread for each actor, so that each goes to an idle actor.

    Attributes:
        hedged_request_count: The number of slow requests that were sent to a second actor.
        restart_count: The number of times that an actor died or hung.

    """

    def __init__(self, actor_count: int, actor_cpus: int, resources: ComponentResources, needs_tabicl: bool) -> None:
        """Start the actors.

        Args:
            actor_count: The number of actors.
            actor_cpus: The CPUs that each actor reserves.
            resources: The study's custom code and real tables.
            needs_tabicl: Whether any prior of the study imports tabicl.

        """
        self.hedged_request_count = 0
        self.restart_count = 0
        self._needs_tabicl = needs_tabicl
        self._usable_actor_count = actor_count
        self._requests: queue.PriorityQueue[tuple[int, int, _Request]] = queue.PriorityQueue()
        self._sequence_numbers = itertools.count()
        self._mean_latency_seconds: dict[PriorSettings, float] = {}
        self._lock = threading.Lock()
        # The second thread of an actor writes to the cache.
        options: dict[str, Any] = {"num_cpus": actor_cpus, "max_restarts": -1, "max_concurrency": 2}
        actor_class: Any = ray.remote(**options)(PriorActor)
        for strategy in _select_scheduling_strategies(actor_count, actor_cpus):
            actor = actor_class.options(scheduling_strategy=strategy).remote(resources)
            threading.Thread(target=self._dispatch_requests, args=(actor,), daemon=True).start()

    def generate_batch(self, key: BatchKey) -> BatchRef:
        """Block until an actor has generated the batch for `key`, and return a reference to it.

        Raises:
            RunError: If the prior raises an exception, or keeps killing its actors.

        """
        request = _Request(key)
        self._enqueue_request(request, DEFAULT_PRIORITY)
        return request.result.result()

    def _enqueue_request(self, request: _Request, priority: int) -> None:
        self._requests.put((priority, next(self._sequence_numbers), request))

    def _dequeue_request(self) -> _Request:
        _, _, request = self._requests.get()
        return request

    def _dispatch_requests(self, actor: Any) -> None:
        """Keep `actor` busy. While Ray restarts it, the other actors take all requests."""
        while True:
            try:
                ray.get(actor.warm_up.options(max_task_retries=-1).remote(self._needs_tabicl))
            except RayError as error:
                self._retire_actor(error)
                return
            try:
                while True:
                    self._serve_request(actor, self._dequeue_request())
            except RayError as error:
                logger.warning("A prior actor is restarting after %s", type(error).__name__)
                self.restart_count += 1
                if isinstance(error, GetTimeoutError):
                    ray.kill(actor, no_restart=False)

    def _retire_actor(self, error: RayError) -> None:
        """Give up on an actor that cannot start. If it was the last one, fail all further requests."""
        message = f"A prior actor cannot start: {error.cause if isinstance(error, RayTaskError) else error}"
        logger.warning("%s", message)
        with self._lock:
            self._usable_actor_count -= 1
            was_last_actor = self._usable_actor_count == 0
        while was_last_actor:
            self._complete_request(self._dequeue_request(), RunError(message))

    def _serve_request(self, actor: Any, request: _Request) -> None:
        """Generate the requested batch on `actor`. If the actor dies or hangs, requeue the request and raise."""
        if request.result.done():
            return
        key = request.key
        start_time = time.monotonic()
        batch_ref, size_ref = actor.generate_batch.options(num_returns=2).remote(key)
        try:
            size_bytes = self._wait_for_size(size_ref, request)
        except RayTaskError as error:
            self._complete_request(request, RunError(f"The prior failed at step {key.step}: {error.cause!r}"))
            return
        except RayError:
            request.failure_count += 1
            if request.failure_count >= MAX_FAILURES_PER_REQUEST:
                message = f"A prior actor died or hung {MAX_FAILURES_PER_REQUEST} times at step {key.step}"
                self._complete_request(request, RunError(message))
            self._enqueue_request(request, RETRY_PRIORITY)
            raise
        if not request.result.done():  # the slower actor of a hedged request is not representative
            self._record_latency(key.prior, time.monotonic() - start_time)
        self._complete_request(request, BatchRef(batch_ref, size_bytes, actor))

    def _wait_for_size(self, size_ref: Any, request: _Request) -> int:
        """Wait for a batch to be generated, and hedge the request if that is slow. Raise GetTimeoutError on a hang."""
        prior = request.key.prior
        initial_latency = INITIAL_SLOW_PRIOR_LATENCY_SECONDS if prior.is_slow else 0
        latency = self._mean_latency_seconds.get(prior, initial_latency)
        try:
            return ray.get(size_ref, timeout=max(MIN_HEDGE_SECONDS, HEDGE_LATENCY_FACTOR * latency))
        except GetTimeoutError:
            if not request.is_hedged:
                request.is_hedged = True
                self.hedged_request_count += 1
                self._enqueue_request(request, RETRY_PRIORITY)
        # The timeout doubles after each failure, in case the batch is merely slow.
        hang_seconds = max(MIN_HANG_SECONDS, HANG_LATENCY_FACTOR * latency) * 2**request.failure_count
        return ray.get(size_ref, timeout=hang_seconds)

    def _record_latency(self, prior: PriorSettings, seconds: float) -> None:
        mean_seconds = self._mean_latency_seconds.get(prior, seconds)
        self._mean_latency_seconds[prior] = mean_seconds + LATENCY_SMOOTHING * (seconds - mean_seconds)

    def _complete_request(self, request: _Request, outcome: BatchRef | Exception) -> None:
        """Set the request's result, unless another actor has done so."""
        with self._lock:
            if request.result.done():
                return
            if isinstance(outcome, Exception):
                request.result.set_exception(outcome)
            else:
                request.result.set_result(outcome)


def _select_scheduling_strategies(actor_count: int, actor_cpus: int) -> list[Any]:
    """Return a strategy for each actor, which places it on a CPU-only node if the cluster also has GPU nodes."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    cpu_only_nodes = [node for node in nodes if not node["Resources"].get("GPU")]
    # Sorted by CPU index first, so that consecutive actors go to different nodes.
    cpu_slots = sorted(
        (cpu_index, node["NodeID"])
        for node in cpu_only_nodes
        for cpu_index in range(int(node["Resources"].get("CPU", 0)))
    )
    # By default, Ray keeps an actor that reserves a CPU off GPU nodes, including those that start later.
    if actor_cpus or not cpu_slots or len(cpu_only_nodes) == len(nodes):
        return ["DEFAULT"] * actor_count
    selected_slots = itertools.islice(itertools.cycle(cpu_slots), actor_count)
    return [NodeAffinitySchedulingStrategy(node_id, soft=True) for _, node_id in selected_slots]
