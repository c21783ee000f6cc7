"""Reads resume states of format 1, which supported only schedule-free AdamW and the built-in loss terms."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

OPTIMIZER_SLOTS = ("z", "exp_avg_sq")


class LearnerState(NamedTuple):
    """What a learner restores beside its network.

    Attributes:
        step_count: The number of steps taken.
        objective: The objective's `state_dict()`.
        optimizer: The optimizer's `state_dict()`.
    """

    step_count: int
    objective: dict[str, Tensor]
    optimizer: dict[str, Any]


def upgrade_learner_state(
    tensors: dict[str, Tensor], counters: dict[str, Any], parameter_names: Iterable[str], optimizer: Any
) -> LearnerState:
    """Convert the content of a format 1 resume state.

    Args:
        tensors: The file's tensors. The target encoder's are named "target/NAME", and the optimizer's "SLOT/NAME".
        counters: The stored values of the optimizer's parameter group, with the step count as "k".
        parameter_names: The names of the trainable parameters, in the optimizer's order.
        optimizer: A new optimizer, which provides the values of the parameter group that were not stored.
    """
    objective_state = {
        name.replace("target/", "latent_term.target_encoder."): tensor
        for name, tensor in tensors.items()
        if name.startswith("target/")
    }
    parameter_states = {
        index: {slot: tensors[f"{slot}/{name}"].clone() for slot in OPTIMIZER_SLOTS}
        for index, name in enumerate(parameter_names)
    }
    (parameter_group,) = optimizer.state_dict()["param_groups"]
    optimizer_state = {"state": parameter_states, "param_groups": [parameter_group | counters]}
    return LearnerState(counters["k"], objective_state, optimizer_state)
