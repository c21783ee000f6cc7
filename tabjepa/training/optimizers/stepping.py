"""The learning-rate schedule and weight averaging, for any optimizer and through its public interface alone."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tabjepa.training.recipe import OptimizerSettings


def compute_learning_rate_factor(
    settings: OptimizerSettings, step: int, max_steps: int, budget_fraction: float = 0
) -> float:
    """Return the factor by which the schedule multiplies the learning rate at `step`.

    The decay begins where the linear warm-up ends. It ends one step after `settings.decay_steps`, so that the last
    step still moves the weights. Without that setting, it ends with `max_steps` or with the FLOP budget, whichever
    comes first.

    Args:
        settings: The schedule.
        step: The step, from 1.
        max_steps: `stop.max_steps`.
        budget_fraction: The fraction of `stop.max_flops` that is spent.
    """
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    if settings.decay == "none":
        return 1.0
    decay_length = max(1, (settings.decay_steps or max_steps) - settings.warmup_steps)
    progress = (step - 1 - settings.warmup_steps) / decay_length
    if settings.decay_steps is None:
        progress = max(progress, budget_fraction)
    progress = min(1, progress)
    remaining_fraction = 1 - progress if settings.decay == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return settings.final_share + (1 - settings.final_share) * remaining_fraction


def step_optimizer(optimizer: Any, learning_rate_factor: float) -> None:
    """Take a step with each parameter group's learning rate multiplied by `learning_rate_factor`.

    The factor is removed afterward, so the optimizer's state never holds the schedule. A change that the optimizer
    makes to its own learning rate during the step is kept.
    """
    if learning_rate_factor == 1:
        optimizer.step()
        return
    base_rates = [(group, group["lr"]) for group in optimizer.param_groups]
    for group, base_rate in base_rates:
        group["lr"] = base_rate * learning_rate_factor
    optimizer.step()
    for group, base_rate in base_rates:
        was_changed = learning_rate_factor != 0 and group["lr"] != base_rate * learning_rate_factor
        group["lr"] = group["lr"] / learning_rate_factor if was_changed else base_rate


def has_averaged_weights(optimizer: Any) -> bool:
    """Return whether `optimizer` offers averaged weights as schedule-free ones do, between `eval()` and `train()`."""
    return hasattr(optimizer, "eval") and hasattr(optimizer, "train")


@contextlib.contextmanager
def use_averaged_weights(optimizer: Any, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Set `parameters` to the averaged weights of `optimizer` within this context, if it has any.

    `train()` does not undo `eval()` exactly, so the training weights are restored from a copy. Otherwise each
    validation would change the run.
    """
    if not has_averaged_weights(optimizer):
        yield
        return
    training_weights = [parameter.detach().clone() for parameter in parameters]
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
        with torch.no_grad():
            for parameter, weight in zip(parameters, training_weights, strict=True):
                parameter.copy_(weight)
