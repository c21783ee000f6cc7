"""Estimates of a run's time, memory and disk use, from a few of its real steps on this machine."""

import math
import resource
import tempfile
import time
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from joblib.externals.loky import ProcessPoolExecutor

from tabjepa.components.spec import ComponentResources, collect_resources
from tabjepa.devices import select_device
from tabjepa.evaluation.models import load_model
from tabjepa.evaluation.protocols import score_dataset
from tabjepa.evaluation.scoring_settings import ScoringSettings
from tabjepa.evaluation.suites import load_suite
from tabjepa.model.checkpoint import save_checkpoint
from tabjepa.model.interface import initialize_network
from tabjepa.preflight.gpu_share import propose_gpu_share
from tabjepa.prior.provider import MEMORY_CACHE_BYTES
from tabjepa.prior.sampling import BatchKey, derive_batch, draw_shape, make_packed_batch
from tabjepa.storage import Location
from tabjepa.study.inputs import stage_real_tables
from tabjepa.study.specification import Run
from tabjepa.study.trees import replace_setting
from tabjepa.training.batches import MicroBatch
from tabjepa.training.data_loader import prepare_step
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.flops import count_step_flops, estimate_counted_steps
from tabjepa.training.learner import Learner
from tabjepa.training.oom_fallback import apply_memory_settings
from tabjepa.training.trainer import retain_freed_memory
from tabjepa.training.tuned_path import enable_tuned_path
from tabjepa.training.validation import Validator

SAMPLED_STEP_COUNT = 600
SCORED_DATASET_COUNT = 5
# Steps are timed in rounds, at these quantiles of the batch size. Each round covers the full range of sizes.
QUANTILES_BY_ROUND = [(np.arange(4) + offset) / 4 for offset in (0.5, 0.25, 0.75, 0.375, 0.625, 0.125, 0.875)]
TYPICAL_QUANTILES = (0.375, 0.625)
FLOP_COUNTING_ROUND_COUNT = 3
# No further round starts once the timed steps have taken this long.
TIMING_BUDGET_SECONDS = 20.0
# The weights are discarded, so they are kept almost constant, and cannot diverge.
NEGLIGIBLE_LEARNING_RATE = 1e-12
BYTES_PER_KIBIBYTE = 1024


@dataclass(frozen=True)
class CostEstimate:
    """The cost of one run on one worker, if it trains up to its limit.

    Attributes:
        step_count: The number of steps.
        flops: The floating-point operations of all steps.
        step_seconds: The mean time of a step.
        training_seconds: The time of all steps, with start-up, validation and FLOP counting.
        scoring_seconds: The time to score its checkpoints, or None if the suite is not on this machine.
        peak_bytes: The peak memory use, of the GPU if it has one and otherwise of the process.
        prior_cores: The number of CPU cores that must generate tables to keep the worker busy.
        table_bytes: The size of all tables that it trains on.
        gpu_share: The `compute.gpu_share` that would keep a GPU busy.
        on_gpu: Whether it was measured on a GPU.
    """

    step_count: int
    flops: float
    step_seconds: float
    training_seconds: float
    scoring_seconds: float | None
    peak_bytes: int
    prior_cores: float
    table_bytes: int
    gpu_share: float = 1.0
    on_gpu: bool = False


def estimate_cost(run: Run, scoring: ScoringSettings) -> CostEstimate:
    """Time a few steps of `run` and the scoring of a few datasets, and extrapolate to the run's limit.

    The steps run in a new process, so that its peak memory is the run's.
    """
    with tempfile.TemporaryDirectory() as table_directory, ProcessPoolExecutor(1) as executor:
        stage_real_tables(run.recipe, Location.from_address(table_directory))
        return executor.submit(_measure_cost, run, scoring, collect_resources(run.recipe)).result()


class _StepBenchmark:
    """Takes single steps of a run in any order, and records what they cost.

    Attributes:
        generation_seconds: For each generated batch, the prior's CPU time per step that the batch serves.
        batch_bytes: For each generated batch, its size per step that it serves.
        step_seconds: The time of each ordinary step.
        counted_step_seconds: The time of each step whose FLOPs were counted.
        step_flops: The FLOPs of each such step.
    """

    def __init__(self, run: Run) -> None:
        device = select_device(run.recipe.compute.device, f"compute.device is cuda in the arm {run.arm}")
        self.distributed = DistributedContext(device)
        self.on_gpu = device.type == "cuda"
        self.recipe = apply_memory_settings(run.recipe, device)
        torch.set_num_threads(self.recipe.compute.threads)
        retain_freed_memory()

        frozen_recipe = replace_setting(self.recipe, "optimizer.learning_rate", NEGLIGIBLE_LEARNING_RATE)
        initial_network = initialize_network(self.recipe.model, 0) if self.recipe.probe.is_set else None
        self.learner = Learner(frozen_recipe, run.seed, self.distributed, initial_network)
        enable_tuned_path(self.learner, initial_network)
        self.stream = self.recipe.make_stream(run.seed)

        self.generation_seconds: list[float] = []
        self.batch_bytes: list[float] = []
        self.step_seconds: list[float] = []
        self.counted_step_seconds: list[float] = []
        self.step_flops: list[float] = []
        self.validator = Validator(self.recipe, self._generate_batch, self.distributed, run.seed)
        sampled_steps = np.linspace(1, self.recipe.stop.last_step, SAMPLED_STEP_COUNT, dtype=int).tolist()
        self.steps_by_size = sorted(sampled_steps, key=self._count_table_cells)

    def measure_steps(self) -> None:
        """Time steps of all sizes, with and without FLOP counting, until `TIMING_BUDGET_SECONDS` are spent."""
        # The largest step warms up, and sets the peak of memory.
        self._time_step(self.steps_by_size[-1])
        self.generation_seconds.clear()
        self.batch_bytes.clear()
        for round_index, quantiles in enumerate(QUANTILES_BY_ROUND):
            steps = [self._get_step_at_quantile(quantile) for quantile in quantiles]
            self.step_seconds += [self._time_step(step) for step in steps]
            if round_index < FLOP_COUNTING_ROUND_COUNT:
                self.counted_step_seconds += [self._time_step(step, count_flops=True) for step in steps]
            if sum(self.step_seconds) > TIMING_BUDGET_SECONDS:
                break

    def compute_counting_overhead_seconds(self) -> float:
        """Return how much longer a step takes when its FLOPs are counted."""
        same_steps_seconds = self.step_seconds[: len(self.counted_step_seconds)]
        return max(0.0, float(np.mean(self.counted_step_seconds) - np.mean(same_steps_seconds)))

    def measure_validation_seconds(self) -> float:
        """Return the time of one validation."""
        start_time = time.perf_counter()
        self.validator.compute_metrics(*self.learner.copy_for_validation())
        return time.perf_counter() - start_time

    def measure_gpu_share(self, peak_bytes: int) -> float:
        """Return the `compute.gpu_share` that would keep a GPU busy with steps of typical size."""
        steps = [self._prepare_step(self._get_step_at_quantile(quantile))[0] for quantile in TYPICAL_QUANTILES]

        def run_steps() -> None:
            for batches in steps:
                self.learner.read_metrics(self.learner.train_step(batches))

        return propose_gpu_share(run_steps, self.distributed.device, peak_bytes)

    def _time_step(self, step: int, count_flops: bool = False) -> float:
        batches, preparation_seconds = self._prepare_step(step)
        start_time = time.perf_counter()
        if count_flops:
            _, flops = count_step_flops(self.learner, batches)
            self.step_flops.append(flops)
        else:
            self.learner.read_metrics(self.learner.train_step(batches))
        update_seconds = time.perf_counter() - start_time
        if self.on_gpu:
            # The host's threads prepare later steps while the GPU works.
            return max(update_seconds, preparation_seconds / self.recipe.compute.threads)
        return update_seconds + preparation_seconds

    def _prepare_step(self, step: int) -> tuple[list[MicroBatch], float]:
        """Return the micro-batches of `step`, and the seconds that they took without generating their tables."""
        key = BatchKey(self.recipe.prior, self.stream, step)
        base_batch = self._generate_batch(key.base_key).result()
        start_time = time.perf_counter()
        prepared = prepare_step(derive_batch(key, base_batch), self.recipe, self.stream, step, self.distributed)
        return prepared.batches, time.perf_counter() - start_time

    def _generate_batch(self, key: BatchKey) -> Future[bytes]:
        start_time = time.process_time()
        packed_batch = make_packed_batch(key)
        self.generation_seconds.append((time.process_time() - start_time) / key.reuse)
        self.batch_bytes.append(len(packed_batch) / key.reuse)
        future = Future[bytes]()
        future.set_result(packed_batch)
        return future

    def _count_table_cells(self, step: int) -> int:
        shape = draw_shape(BatchKey(self.recipe.prior, self.stream, step))
        return shape.row_count * (shape.feature_count + 1)

    def _get_step_at_quantile(self, quantile: float) -> int:
        return self.steps_by_size[int(quantile * len(self.steps_by_size))]


def _measure_cost(run: Run, scoring: ScoringSettings, resources: ComponentResources) -> CostEstimate:
    resources.register_in_process()
    benchmark = _StepBenchmark(run)
    startup_seconds = time.time() - psutil.Process().create_time()
    benchmark.measure_steps()
    validation_seconds = benchmark.measure_validation_seconds()
    checkpoint_scoring_seconds = _measure_scoring_seconds(benchmark.learner, scoring)

    stop = run.recipe.stop
    step_seconds = float(np.mean(benchmark.step_seconds))
    step_flops = float(np.mean(benchmark.step_flops))
    steps_by_flops = (stop.max_flops or math.inf) / step_flops
    steps_by_time = (stop.max_seconds or math.inf) / (step_seconds + validation_seconds / stop.every)
    step_count = math.ceil(min(stop.last_step, steps_by_flops, steps_by_time))
    training_seconds = (
        startup_seconds
        + step_count * step_seconds
        + math.ceil(step_count / stop.every) * validation_seconds
        + estimate_counted_steps(step_count) * benchmark.compute_counting_overhead_seconds()
    )
    scored_checkpoint_count = 1 + step_count // run.recipe.checkpoints.score_every

    table_bytes = step_count * int(np.mean(benchmark.batch_bytes))
    if benchmark.on_gpu:
        peak_bytes = torch.cuda.max_memory_reserved()
    else:
        process_bytes = BYTES_PER_KIBIBYTE * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak_bytes = process_bytes + min(MEMORY_CACHE_BYTES, table_bytes)

    return CostEstimate(
        step_count=step_count,
        flops=step_count * step_flops,
        step_seconds=step_seconds,
        training_seconds=training_seconds,
        scoring_seconds=checkpoint_scoring_seconds and scored_checkpoint_count * checkpoint_scoring_seconds,
        peak_bytes=peak_bytes,
        prior_cores=float(np.mean(benchmark.generation_seconds)) / step_seconds,
        table_bytes=table_bytes,
        gpu_share=benchmark.measure_gpu_share(peak_bytes),
        on_gpu=benchmark.on_gpu,
    )


def _measure_scoring_seconds(learner: Learner, scoring: ScoringSettings) -> float | None:
    """Return the time to score one checkpoint, extrapolated from a few datasets, or None if none can be scored."""
    datasets = [dataset for dataset in load_suite(scoring.suite) if dataset.task]
    with tempfile.TemporaryDirectory() as directory:
        save_checkpoint(Location.from_address(directory), learner.recipe.model, learner.network.state_dict(), {})
        model = load_model(directory, scoring.protocol, trust_code=True)
    stride = max(1, math.ceil(len(datasets) / SCORED_DATASET_COUNT))
    start_time = time.perf_counter()
    scored_count = sum("score" in score_dataset(model, dataset, scoring) for dataset in datasets[::stride])
    if not scored_count:
        return None
    return (time.perf_counter() - start_time) * len(datasets) / scored_count
