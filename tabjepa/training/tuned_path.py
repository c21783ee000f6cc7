"""Choosing the tuned GPU path for a run, after comparing a small step on it with the plain path."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from tabjepa.model.interface import TableNetwork
from tabjepa.training.batches import MicroBatch, make_sample_batches
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.learner import Learner
from tabjepa.training.optimizers.fused import CHUNK_SIZE, FusedAdamWScheduleFree
from tabjepa.training.recipe import Recipe

MIN_COMPUTE_CAPABILITY = (8, 0)  # Triton supports no older GPU
# The rows, features and classification share of the sample batches. They cover each launch setting of the attention
# kernels, and their odd sizes leave partial tiles.
SAMPLE_SHAPES = ((157, 36, 1), (37, 6, 0))
# A tensor's error may be this multiple of the plain path's in the same precision, plus the relative tolerance.
MAX_ERROR_RATIO = 3.0
RELATIVE_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 3e-2}
# Some gradients are zero but for rounding, so a tensor's norm counts as at least this fraction of the largest.
MIN_NORM_FRACTION = 1e-2

logger = logging.getLogger(__name__)


class PathMismatchError(ArithmeticError):
    """The tuned path's result differs from the plain path's by more than rounding."""


class StepResult(NamedTuple):
    """The summed loss of each term, and the gradient of each parameter, by name."""

    losses: dict[str, Tensor]
    gradients: dict[str, Tensor]


def is_gpu(device: torch.device) -> bool:
    """Return whether runs on `device` try the tuned path."""
    return device.type == "cuda"


def enable_tuned_path(learner: Learner, start_network: TableNetwork | None = None) -> str | None:
    """Put `learner` on the tuned path, if its recipe and device allow that and the check passes on all workers.

    Args:
        learner: The learner of a run. The check takes its steps on others, so this one's state does not change.
        start_network: The trained network that `learner` was initialized from, if any.

    Returns:
        The cause of a failed check, which is also logged. None if the check passed, or did not apply.
    """
    distributed = learner.distributed
    if learner.recipe.compute.compile is False or not is_gpu(distributed.device) or not learner.tunable_stacks:
        return None
    failure = None
    try:
        if torch.cuda.get_device_capability(distributed.device) < MIN_COMPUTE_CAPABILITY:
            raise NotImplementedError(f"it needs a GPU of compute capability {MIN_COMPUTE_CAPABILITY} or later")
        check_tuned_path(learner.recipe, distributed.device, start_network)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers, Triton and custom components share no exception class
        failure = f"{type(error).__name__}: {str(error).strip().partition('\n\n')[0]}"
    # Workers on different paths would round their updates differently, and their weights would drift apart.
    if distributed.all_reduce_scalar(failure is not None):
        failure = failure or "the check failed on another worker"
        logger.warning("The tuned GPU path is off, so this run takes the slower plain path. %s", failure)
    learner.set_tuned_path(failure is None)
    return failure


def check_tuned_path(recipe: Recipe, device: torch.device, start_network: TableNetwork | None = None) -> None:
    """Compile the tuned path, and compare its losses, gradients and update on a small batch with the plain path's.

    Raises:
        PathMismatchError: If any of them differs by more than rounding explains.
    """
    batches = [batch for shape in SAMPLE_SHAPES for batch in make_sample_batches(recipe, 1, *shape)]
    exact_learner, plain_learner, tuned_learner = (
        Learner(recipe.model_copy(update={"precision": precision}), 0, DistributedContext(device), start_network)
        for precision in ("fp32", recipe.precision, recipe.precision)
    )
    tuned_learner.set_tuned_path(True)
    tuned = _compute_step(tuned_learner, batches)
    with exact_learner.use_reference_path():
        exact = _compute_step(exact_learner, batches)
    with plain_learner.use_reference_path():
        plain = _compute_step(plain_learner, batches)
    tolerance = RELATIVE_TOLERANCES[tuned_learner.network.dtype]
    _compare_tensors("loss", exact.losses, plain.losses, tuned.losses, tolerance)
    _compare_tensors("gradient", exact.gradients, plain.gradients, tuned.gradients, tolerance)
    if isinstance(tuned_learner.optimizer, FusedAdamWScheduleFree):
        plain_weights = _step_sample_optimizer(device, fused=False)
        fused_weights = _step_sample_optimizer(device, fused=True)
        _compare_tensors("update", plain_weights, plain_weights, fused_weights, RELATIVE_TOLERANCES[torch.float32])


def _compute_step(learner: Learner, batches: list[MicroBatch]) -> StepResult:
    learner.accumulate_gradient(batches)
    learner.reduce_gradient()
    losses = dict(zip(learner.loss_names, learner.loss_totals[1:], strict=True))
    return StepResult(losses, dict(zip(learner.trainable_parameters, learner.gradient_views, strict=True)))


def _step_sample_optimizer(device: torch.device, fused: bool) -> dict[str, Tensor]:
    """Return a parameter after a few steps of schedule-free AdamW, on fixed gradients."""
    values = torch.randn(4, CHUNK_SIZE + 1, generator=torch.Generator().manual_seed(0)).to(device)
    parameter, *gradients = (row.clone() for row in values)
    optimizer = FusedAdamWScheduleFree([parameter], lr=0.5, weight_decay=0.1)
    optimizer.fused = fused
    optimizer.train()
    for gradient in gradients:
        parameter.grad = gradient
        optimizer.step()
    return {"a sample parameter": parameter}


def _compare_tensors(
    kind: str, exact: dict[str, Tensor], plain: dict[str, Tensor], tuned: dict[str, Tensor], tolerance: float
) -> None:
    """Raise PathMismatchError for the first tensor of `tuned` that is too far from its value in `exact`."""
    min_norm = MIN_NORM_FRACTION * max(float(tensor.norm()) for tensor in exact.values())
    for name, expected in exact.items():
        norm = max(float(expected.norm()), min_norm)
        max_error = MAX_ERROR_RATIO * float((plain[name] - expected).norm()) + tolerance * norm
        error = float((tuned[name] - expected).norm())
        if not error <= max_error:  # also for NaN
            raise PathMismatchError(f"the {kind} of {name} has an error of {error:.3g}; the limit is {max_error:.3g}")
