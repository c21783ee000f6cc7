"""The training loop, which is the same for local and Ray runs."""

import contextlib
import ctypes
import math
import platform
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tabjepa.errors import DivergenceError
from tabjepa.model.checkpoint import save_checkpoint
from tabjepa.model.interface import TableNetwork
from tabjepa.storage import Location
from tabjepa.training.data_loader import BatchSource, PreparedStep, iterate_batches
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.early_stopping import PlateauStopper, StopReason, ValidationMetrics, classify_stop
from tabjepa.training.flops import FlopEstimator, count_step_flops
from tabjepa.training.learner import Learner, select_by_prefix
from tabjepa.training.recipe import Recipe
from tabjepa.training.resume_state import TrainerState, find_latest_resume_state, load_resume_state, save_resume_state
from tabjepa.training.run_directory import RunDirectory, TrainingResult
from tabjepa.training.tuned_path import enable_tuned_path
from tabjepa.training.validation import Validator

# Parameter numbers of glibc's mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# The largest values that glibc accepts for them.
MAX_TRIM_THRESHOLD_BYTES = 2**31 - 1
MAX_MMAP_THRESHOLD_BYTES = 2**25


class TrainerCallback:
    """Hooks through which a caller observes a run. Each does nothing by default."""

    def on_path_selected(self, is_tuned: bool, failure: str | None) -> None:
        """Handle the outcome of the tuned GPU path's check. Called on rank 0, and only if the check applies.

        Args:
            is_tuned: Whether the run takes the tuned path.
            failure: Why the check failed, or None if it passed.
        """

    def on_validation(self, validation: ValidationMetrics) -> None:
        """Handle a validation that does not end the run. Called on every rank, after the rank's own writes."""

    def before_write(self) -> None:
        """Prepare for a write to the run's directory. Called on rank 0; raising an exception prevents the write."""


class Trainer:
    """Trains one run, from the latest resume state in its directory until its stop rule ends it.

    Every worker of the run has its own trainer. They take the same decisions, and only rank 0 writes files.

    Attributes:
        learner: The network, objective and optimizer.
        validator: The held-out batches.
        stopper: The stop rule.
        state: The step count, the history, and the other values that a resume state holds beside tensors.
    """

    def __init__(
        self,
        learner: Learner,
        run_directory: RunDirectory,
        batch_source: BatchSource,
        callback: TrainerCallback | None = None,
    ) -> None:
        """Fetch the validation batches, and restore the latest resume state if there is one.

        Args:
            learner: A learner that has taken no step. It determines the recipe, the seed and the workers.
            run_directory: Where the run's files are read and written.
            batch_source: Provides the prior's tables.
            callback: Observes the run.
        """
        self.learner = learner
        self.recipe = learner.recipe
        self.distributed = learner.distributed
        self.run_directory = run_directory
        self.batch_source = batch_source
        self.callback = callback or TrainerCallback()
        self.validator = Validator(self.recipe, batch_source, self.distributed, learner.stream.seed)
        self.stopper = PlateauStopper(self.recipe.stop)
        self.state = TrainerState()
        self._trial_id = str(run_directory.root)
        self._best_weights: dict[str, Tensor] = {}
        self._pending_metrics: list[Tensor] = []  # of the steps after state.step, which a GPU may still be computing
        self._restore_resume_state()
        self._is_stopped = self.stopper.get_stop_reason(self._trial_id) is not None
        self._flop_estimator = FlopEstimator(self.state.counted)
        self._timer_start = time.perf_counter()

    @property
    def step(self) -> int:
        """The number of steps taken, including those that a GPU may still be computing."""
        return self.state.step + len(self._pending_metrics)

    def train_network(self) -> TrainingResult:
        """Train until the run ends, and write its final checkpoints and its result."""
        steps = range(self.step + 1, self.recipe.stop.last_step + 1)
        loader = iterate_batches(self.batch_source, self.recipe, self.learner.stream, steps, self.distributed)
        try:
            with contextlib.closing(loader):
                while not self._should_stop():
                    self.train_step(self._fetch_step(loader))
                    if self._is_validation_step():
                        self.validate_model()  # first, since a resume state includes the history
                    if self._is_checkpoint_step():
                        self.save_checkpoints()
                    if self._is_validation_step():
                        self._publish_validation()
                    self._record_elapsed_time()
            if not self._is_stopped:
                # A limit fell between two periodic validations. This one comes after the last resume state, so a
                # run whose limits are raised continues as if it had never stopped here.
                self.validate_model()
        except DivergenceError as error:
            return self._finish_run("divergence", cause=str(error))
        return self._finish_run(self.stopper.get_stop_reason(self._trial_id) or "step_cap")

    def train_step(self, prepared: PreparedStep) -> None:
        """Update the weights on one batch, and add the step's FLOPs to the run's.

        On a GPU this only queues work, and the step's metrics are read before the next validation or checkpoint.
        """
        budget_fraction = self.state.flops / (self.recipe.stop.max_flops or math.inf)
        if self._flop_estimator.should_count(prepared.step, prepared.size_features):
            metrics, flops = count_step_flops(self.learner, prepared.batches, budget_fraction)
            # A resume state without any count leaves this step's count to stand for the earlier steps too.
            self.state.flops += flops if self.state.counted else flops * prepared.step
            self._flop_estimator.add_sample(prepared.size_features, flops)
        else:
            self.learner.accumulate_gradient(prepared.batches)
            metrics = self.learner.apply_gradient(budget_fraction)
            self.state.flops += self._flop_estimator.estimate_flops(prepared.size_features)
        self._pending_metrics.append(metrics)
        if not self.learner.is_asynchronous:
            self._read_pending_metrics()

    def validate_model(self) -> None:
        """Evaluate the model on the held-out batches, extend the history, and ask the stopper whether to stop.

        Raises:
            DivergenceError: If a metric of the validation, or of a step before it, is not finite.
        """
        self._read_pending_metrics()
        network, objective = self.learner.copy_for_validation()
        metrics = self.validator.compute_metrics(network, objective, self.step)
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise DivergenceError(f"the validation's {name} is {value}")
        self._record_elapsed_time()
        validation = {"step": self.step, **metrics, **self._summarize_interval(), "time": time.time()}
        # The history decides when the workers stop and report, so all of them need the same bits.
        validation = self.distributed.broadcast_object(validation)
        self.state.history.append(validation)
        self.state.interval = {}
        if self._find_best_validation() is validation:
            self._best_weights = network.state_dict()
        self._is_stopped = self.stopper(self._trial_id, validation)

    def save_checkpoints(self) -> None:
        """Write the snapshot and the resume state, if they are due.

        The snapshot comes first, so that a run that resumes after this step does not lack it.

        Raises:
            DivergenceError: If a step's metrics are not finite. Nothing is written then.
        """
        self._read_pending_metrics()
        if not self.distributed.is_rank_zero:
            return
        if self._is_snapshot_step():
            weights = self.learner.copy_averaged_network().state_dict()
            self._save_model(self.run_directory.get_snapshot_directory(self.step), weights, self.step)
        if self._is_resume_state_step():
            self._save_resume_state()

    def _should_stop(self) -> bool:
        """Return whether the stopper has ended the run, or a limit that needs no validation is reached."""
        stop = self.recipe.stop
        return self._is_stopped or self.step >= stop.last_step or stop.is_flop_budget_spent(self.state.flops)

    def _is_validation_step(self) -> bool:
        return self.step % self.recipe.stop.every == 0

    def _is_checkpoint_step(self) -> bool:
        return self._is_snapshot_step() or self._is_resume_state_step()

    def _is_snapshot_step(self) -> bool:
        checkpoints = self.recipe.checkpoints
        return self.step % checkpoints.snapshot_every == 0 or self.step % checkpoints.score_every == 0

    def _is_resume_state_step(self) -> bool:
        interval_steps = self.recipe.checkpoints.resume_every or self.recipe.stop.every
        return self.step % interval_steps == 0 or self._should_stop()

    def _fetch_step(self, loader: Iterator[PreparedStep]) -> PreparedStep:
        """Wait for the next step's batches.

        The wait is not training time: arms share tables, so it falls on whichever arm requests them first.
        """
        prepared = next(loader)
        self._add_to_interval({"waiting_seconds": self._restart_timer()})
        return prepared

    def _read_pending_metrics(self) -> None:
        """Wait for the steps that a GPU is still computing, and add their metrics to the interval's sums.

        This precedes every write, so nothing that follows a diverged step is ever stored.
        """
        pending_metrics = self._pending_metrics
        self._pending_metrics = []
        for metrics in pending_metrics:
            self._add_to_interval({"steps": 1, **self.learner.read_metrics(metrics)})
            self.state.step += 1

    def _add_to_interval(self, values: Mapping[str, float]) -> None:
        interval = self.state.interval
        for name, value in values.items():
            interval[name] = interval.get(name, 0) + value

    def _summarize_interval(self) -> dict[str, float]:
        """Return the mean training metrics and the throughput since the last validation, and the run's totals."""
        metric_sums = dict(self.state.interval)
        step_count = metric_sums.pop("steps")
        waiting_seconds = metric_sums.pop("waiting_seconds")
        previous_seconds = self.state.history[-1]["seconds"] if self.state.history else 0
        elapsed_seconds = self.state.seconds - previous_seconds + waiting_seconds
        return {
            **{f"train_{name}": total / step_count for name, total in metric_sums.items()},
            "flops": self.state.flops,
            "seconds": self.state.seconds,
            "steps_per_second": step_count / elapsed_seconds,
            "waiting_share": waiting_seconds / elapsed_seconds,
        }

    def _record_elapsed_time(self) -> None:
        self.state.seconds += self._restart_timer()

    def _restart_timer(self) -> float:
        """Return the seconds since the previous call."""
        previous_start = self._timer_start
        self._timer_start = time.perf_counter()
        return self._timer_start - previous_start

    def _publish_validation(self) -> None:
        """Write the history, and notify the callback.

        This follows the step's resume state, so that a restart from it takes back no published validation.
        """
        if self.distributed.is_rank_zero:
            self.callback.before_write()
            self.run_directory.write_history(self.state.history)
        if not self._is_stopped:
            self.callback.on_validation(self.state.history[-1])

    def _find_best_validation(self) -> ValidationMetrics | None:
        metric = self.recipe.stop.metric
        return min(self.state.history, key=lambda validation: validation[metric], default=None)

    def _restore_resume_state(self) -> None:
        """Load the latest usable resume state, if there is one. Rank 0 selects it for all ranks."""
        file = None
        if self.distributed.is_rank_zero:
            file = find_latest_resume_state(self.run_directory.resume_directory, self.recipe.stop)
        file = self.distributed.broadcast_object(file)
        if file is None:
            return
        self.state, tensors = load_resume_state(file)
        self.learner.restore_state(tensors, self.state.optimizer)
        self._best_weights = select_by_prefix(tensors, "best")
        for validation in self.state.history:
            self.stopper.record_validation(self._trial_id, validation)

    def _save_resume_state(self) -> None:
        self.callback.before_write()
        tensors, self.state.optimizer = self.learner.export_state()
        tensors |= {f"best/{name}": weight for name, weight in self._best_weights.items()}
        save_resume_state(self.run_directory.resume_directory, self.state, tensors, self.recipe.checkpoints.resume_keep)

    def _save_model(self, directory: Location, weights: Mapping[str, Tensor], step: int) -> None:
        """Write a checkpoint of the `weights` that the network had at `step`."""
        self.callback.before_write()
        metadata: dict[str, Any] = {
            "step": step,
            "seed": self.learner.stream.seed,
            "prior": self.recipe.prior.model_dump(mode="json"),
        }
        if step == self.state.step:
            metadata["flops"] = self.state.flops
        save_checkpoint(directory, self.recipe.model, weights, metadata, self.recipe)

    def _finish_run(self, stopped_by: StopReason, cause: str | None = None) -> TrainingResult:
        """Write the best and final checkpoints, the history and, last of all, the result."""
        result = self._build_result(stopped_by, cause)
        if not self.distributed.is_rank_zero:
            return result
        if result.best_step is not None:
            self._save_model(self.run_directory.best_checkpoint, self._best_weights, result.best_step)
        if not result.has_diverged:
            weights = self.learner.copy_averaged_network().state_dict()
            self._save_model(self.run_directory.final_checkpoint, weights, result.steps)
        self.callback.before_write()
        self.run_directory.write_history(self.state.history)
        self.run_directory.write_result(result)
        return result

    def _build_result(self, stopped_by: StopReason, cause: str | None) -> TrainingResult:
        stop = self.recipe.stop
        last: ValidationMetrics = self.state.history[-1] if self.state.history else {}
        best = self._find_best_validation() or {}
        stop_reason = stopped_by
        # An untrained value head is always at the mean predictor's error, which is no sign of a collapse.
        if stopped_by != "divergence" and self.recipe.objective.value_weight > 0:
            stop_reason = classify_stop(stopped_by, last, stop.task_prefix)
        return TrainingResult(
            steps=self.state.step,
            stop_reason=stop_reason,
            stopped_by=stopped_by,
            cause=cause,
            value_mse=last.get("value_mse"),
            constant_mse=last.get("constant_mse"),
            best_step=int(best["step"]) if best else None,
            best_value_mse=best.get("value_mse"),
            metric=stop.metric,
            best=best.get(stop.metric),
            seconds=self.state.seconds,
            flops=self.state.flops,
        )


def run_training(
    recipe: Recipe,
    seed: int,
    run_directory: RunDirectory,
    batch_source: BatchSource,
    distributed: DistributedContext,
    callback: TrainerCallback | None = None,
    initial_network: TableNetwork | None = None,
) -> TrainingResult:
    """Set up this process for training, and train one run to its end. Every worker of the run calls this.

    Args:
        recipe: The run's settings.
        seed: Determines the run's tables, masks and initial weights.
        run_directory: Where the run's files are read and written. A run that was interrupted there is resumed.
        batch_source: Provides the prior's tables.
        distributed: This worker's device and rank.
        callback: Observes the run.
        initial_network: The trained network that `recipe.probe` or `recipe.init_from` names.

    Returns:
        How the run ended. If it had ended before this call, that is its stored result.
    """
    stored_result = distributed.broadcast_object(run_directory.read_result() if distributed.is_rank_zero else None)
    if stored_result is not None:
        return stored_result
    torch.set_num_threads(recipe.compute.threads)
    if distributed.device.type == "cpu":
        retain_freed_memory()
    callback = callback or TrainerCallback()
    learner = Learner(recipe, seed, distributed, initial_network)
    path_failure = enable_tuned_path(learner, initial_network)
    if distributed.is_rank_zero and (learner.is_tuned or path_failure):
        callback.on_path_selected(learner.is_tuned, path_failure)
    return Trainer(learner, run_directory, batch_source, callback).train_network()


def retain_freed_memory() -> None:
    """Make glibc's allocator keep the memory that this process frees.

    By default it returns large blocks to the kernel, and each step then pays page faults to get its tensors back.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_TRIM_THRESHOLD_BYTES)
