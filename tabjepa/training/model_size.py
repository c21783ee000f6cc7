"""The number of parameters of a recipe's model, and the disk space that its run takes."""

import contextlib
from typing import NamedTuple

import torch
from torch import nn

from tabjepa.components.spec import iterate_components
from tabjepa.model.interface import build_network, seed_torch
from tabjepa.training.objectives.objective import Objective
from tabjepa.training.recipe import Recipe

BYTES_PER_PARAMETER = 4
# The weights, two optimizer slots, the best weights and possibly a target encoder.
WEIGHT_COPIES_PER_RESUME_STATE = 5


class ParameterCounts(NamedTuple):
    """The size of a model.

    Attributes:
        network: The parameters of the network, with its predictor if it has one.
        trainable: The parameters that the optimizer updates, including those of loss terms.
    """

    network: int
    trainable: int


def count_parameters(recipe: Recipe) -> ParameterCounts:
    """Build the model of `recipe`, and count its parameters."""
    has_custom_code = any(spec.is_custom for _, spec in iterate_components((recipe.model, recipe.objective)))
    # The meta device takes no memory, but custom code may read the values of its tensors.
    device_context = contextlib.nullcontext() if has_custom_code else torch.device("meta")
    with seed_torch(0), device_context:
        network = build_network(recipe.model)
        if recipe.probe.is_set:
            network.freeze_as(network)
        modules = nn.ModuleList([network, Objective(recipe, network)])
    return ParameterCounts(
        network=sum(parameter.numel() for parameter in network.parameters()),
        trainable=sum(parameter.numel() for parameter in modules.parameters() if parameter.requires_grad),
    )


def estimate_disk_bytes(recipe: Recipe, step_count: int) -> int:
    """Estimate the size of a run's checkpoints and resume states after `step_count` steps."""
    checkpoints = recipe.checkpoints
    snapshot_count = step_count // min(checkpoints.snapshot_every, checkpoints.score_every)
    checkpoint_count = snapshot_count + 2  # the best and the final one
    resume_state_count = checkpoints.resume_keep + 1  # a new one is written before the oldest is deleted
    weight_copy_count = checkpoint_count + WEIGHT_COPIES_PER_RESUME_STATE * resume_state_count
    return BYTES_PER_PARAMETER * count_parameters(recipe).network * weight_copy_count
