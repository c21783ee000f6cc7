"""Measures a run's floating-point operations, for any network, loss and optimizer.

Counting slows a step, so few steps are counted. The others are estimated from their tables' shapes, with a linear
model that is fitted to the counted ones.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from tabjepa.training.batches import MicroBatch
from tabjepa.training.learner import Learner

MAX_SAMPLE_COUNT = 128
MAX_COUNT_INTERVAL_STEPS = 256
# The backward pass of fused attention has five matrix products, and the forward pass two.
ATTENTION_BACKWARD_RATIO = 2.5
aten = torch.ops.aten


class TableShape(NamedTuple):
    """The dimensions of a table that determine its cost."""

    row_count: int
    column_count: int
    context_row_count: int


class CountedStep(NamedTuple):
    """The outcome of `count_step_flops`.

    Attributes:
        metrics: The step's metrics on the device, for `Learner.read_metrics`.
        flops: The forward and backward passes of all workers, and the update of one.
    """

    metrics: Tensor
    flops: float


def _count_attention_flops(query: Tensor, key: Tensor, *_: Any) -> float:
    return 4 * query.numel() * key.shape[-2]


def _count_attention_backward_flops(_output_gradient: Tensor, *inputs: Any) -> float:
    return ATTENTION_BACKWARD_RATIO * _count_attention_flops(*inputs)


def _count_cubic_flops(coefficient: float, matrices: Tensor, *_: Any) -> float:
    """Return `coefficient` * N^3 for each of `matrices` [..., N, N]."""
    return coefficient * matrices.numel() * matrices.shape[-1]


# The operations that torch's registry of matrix products, convolutions and fused attention lacks.
EXTRA_FLOP_FORMULAS: dict[Any, Callable[..., float]] = {
    aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: _count_attention_backward_flops,
    aten.linalg_cholesky_ex: partial(_count_cubic_flops, 1 / 3),
    aten.cholesky_inverse: partial(_count_cubic_flops, 2 / 3),
    aten.linalg_solve_triangular: partial(_count_cubic_flops, 1),
    aten.linalg_inv_ex: partial(_count_cubic_flops, 2),
    aten._linalg_solve_ex: partial(_count_cubic_flops, 2 / 3),
}


class FlopCounter(TorchDispatchMode):
    """A context manager that counts the work of the torch operations inside it.

    Unlike torch's `FlopCounterMode` it decomposes no operation, so a counted step gives the same bits as any other.

    Attributes:
        flops: The floating-point operations so far.
        operation_count: The number of operations so far that were not views.
    """

    flops = 0.0
    operation_count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run `operation`, and count it."""
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if not getattr(operation, "is_view", True):
            self.operation_count += 1
        overload_packet = getattr(operation, "overloadpacket", None)
        if overload_packet in EXTRA_FLOP_FORMULAS:
            self.flops += EXTRA_FLOP_FORMULAS[overload_packet](*args)
        elif overload_packet in flop_registry:
            self.flops += flop_registry[overload_packet](*args, **kwargs, out_val=result)
        return result


def count_step_flops(learner: Learner, batches: list[MicroBatch], budget_fraction: float = 0) -> CountedStep:
    """Take a training step on the plain path, and count its FLOPs.

    Args:
        learner: Takes the step.
        batches: This worker's shard of the batch.
        budget_fraction: The fraction of `stop.max_flops` that is spent, for the learning rate's decay.
    """
    with learner.use_reference_path(), FlopCounter() as counter:
        learner.accumulate_gradient(batches)
        pass_flops = counter.flops
        counter.flops = 0
        metrics = learner.apply_gradient(budget_fraction)
    return CountedStep(metrics, round(learner.distributed.all_reduce_scalar(pass_flops) + counter.flops))


def compute_size_features(shapes: Sequence[TableShape], is_warmup: bool) -> list[float]:
    """Return the quantities of a batch that parts of a step's work can be proportional to.

    Args:
        shapes: The shape of each table in the batch.
        is_warmup: Whether the step uses the warm-up's mask policy, which hides another number of cells.
    """
    row_counts, column_counts, context_row_counts = np.array(shapes, dtype=float).T
    cell_counts = row_counts * column_counts
    features_by_table = (
        cell_counts,
        cell_counts * is_warmup,
        cell_counts * context_row_counts,  # attention within columns
        cell_counts * column_counts,  # attention within rows
        row_counts,
        row_counts**2,  # kernel matrices
        row_counts**3,  # their factorizations
    )
    return [1.0, *(float(feature.sum()) for feature in features_by_table)]


def estimate_counted_steps(step_count: int) -> float:
    """Return roughly how many steps are counted in a run of `step_count` steps."""
    return min(step_count, 2 * math.log2(step_count) + step_count / MAX_COUNT_INTERVAL_STEPS)


class FlopEstimator:
    """Predicts a step's FLOPs from its size features, by non-negative least squares on the latest counted steps.

    Attributes:
        samples: A row for each counted step: its size features, then its FLOPs. The list is updated in place, since
            it belongs to the run's resume state.
    """

    def __init__(self, samples: list[list[float]]) -> None:
        """Fit the estimator to `samples`, which may be empty."""
        self.samples = samples
        self._max_features = np.zeros(1)
        self._coefficients = np.zeros(1)
        if samples:
            self._fit_coefficients()

    def should_count(self, step: int, size_features: list[float]) -> bool:
        """Return whether to count a step: twice in each doubling of `step`, and wherever the fit would extrapolate."""
        interval_steps = min(MAX_COUNT_INTERVAL_STEPS, 2 ** max(0, int(math.log2(step)) - 1))
        return step % interval_steps == 0 or bool((np.array(size_features) > self._max_features).any())

    def add_sample(self, size_features: list[float], flops: float) -> None:
        """Record a counted step, and fit again."""
        self.samples.append([*size_features, flops])
        del self.samples[:-MAX_SAMPLE_COUNT]
        self._fit_coefficients()

    def estimate_flops(self, size_features: list[float]) -> float:
        """Return the predicted FLOPs of a step. It needs at least one sample."""
        return round(float(self._coefficients @ size_features))

    def _fit_coefficients(self) -> None:
        samples = np.array(self.samples)
        size_features = samples[:, :-1]
        flops = samples[:, -1]
        self._max_features = size_features.max(axis=0)
        feature_scales = self._max_features.clip(min=1)
        scaled_coefficients, _ = nnls(size_features / feature_scales, flops, maxiter=1000)
        self._coefficients = scaled_coefficients / feature_scales
