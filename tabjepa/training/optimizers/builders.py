"""Builds a recipe's optimizer.

Like a custom one, each built-in builder takes the parameters by name and the learning rate. It also takes
`optimizer.betas` and `optimizer.weight_decay`, and passes `optimizer.args` on to the optimizer's class.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from tabjepa.components.loading import bind_component, describe_value, make_component_error
from tabjepa.training.optimizers.fused import FusedAdamWScheduleFree
from tabjepa.training.optimizers.stepping import has_averaged_weights
from tabjepa.training.recipe import OptimizerSettings

NamedParameters = dict[str, nn.Parameter]
REQUIRED_OPTIMIZER_ATTRIBUTES = ("step", "param_groups", "state_dict", "load_state_dict")
# Substrings of the names of input and output layers. Muon is for hidden layers, and these do better under AdamW.
INPUT_OUTPUT_LAYER_NAMES = ("embed", "head.", "predictor.column.")


def build_optimizer(settings: OptimizerSettings, parameters: NamedParameters) -> Any:
    """Return the optimizer that `settings` names, ready to take a step.

    Raises:
        ComponentError: If a custom builder returns an object without the interface of `torch.optim.Optimizer`.
    """
    # A custom optimizer's defaults must not be replaced by settings that were written for another optimizer.
    defaults = {} if settings.is_custom else {"betas": settings.betas, "weight_decay": settings.weight_decay}
    builder = bind_component(settings, **defaults)
    optimizer = builder(dict(parameters), settings.learning_rate)
    if not all(hasattr(optimizer, name) for name in REQUIRED_OPTIMIZER_ATTRIBUTES):
        raise make_component_error(
            settings, f"returned {describe_value(optimizer)}, but should return a torch.optim.Optimizer"
        )
    if has_averaged_weights(optimizer):
        optimizer.train()
    return optimizer


def build_schedulefree(
    parameters: NamedParameters, learning_rate: float, betas: Sequence[float], weight_decay: float, **args: Any
) -> torch.optim.Optimizer:
    """Return schedule-free AdamW (Defazio et al., 2024), the paper's optimizer."""
    return FusedAdamWScheduleFree(parameters.values(), learning_rate, tuple(betas), weight_decay=weight_decay, **args)


def build_adamw(
    parameters: NamedParameters, learning_rate: float, betas: Sequence[float], weight_decay: float, **args: Any
) -> torch.optim.Optimizer:
    """Return torch's AdamW, which on a GPU is fused unless `args` selects another implementation."""
    beta1, beta2 = betas
    if all(parameter.is_cuda for parameter in parameters.values()) and "foreach" not in args:
        args.setdefault("fused", True)
    return torch.optim.AdamW(parameters.values(), learning_rate, (beta1, beta2), weight_decay=weight_decay, **args)


def build_muon(
    parameters: NamedParameters, learning_rate: float, betas: Sequence[float], weight_decay: float, **args: Any
) -> torch.optim.Optimizer:
    """Return Muon for the matrices of hidden layers, combined with AdamW for the other parameters.

    Muon's updates are scaled to the size of AdamW's, so that one learning rate serves both.
    """
    muon_parameters: NamedParameters = {}
    adamw_parameters: NamedParameters = {}
    for name, parameter in parameters.items():
        if parameter.dim() == 2 and not any(layer_name in name for layer_name in INPUT_OUTPUT_LAYER_NAMES):
            muon_parameters[name] = parameter
        else:
            adamw_parameters[name] = parameter
    optimizers: list[torch.optim.Optimizer] = []
    if muon_parameters:
        args.setdefault("adjust_lr_fn", "match_rms_adamw")
        optimizers.append(torch.optim.Muon(muon_parameters.values(), learning_rate, weight_decay=weight_decay, **args))
    if adamw_parameters:
        optimizers.append(build_adamw(adamw_parameters, learning_rate, betas, weight_decay))
    return CombinedOptimizer(*optimizers)


class CombinedOptimizer(torch.optim.Optimizer):
    """Presents several optimizers of disjoint parameters as one."""

    def __init__(self, *optimizers: torch.optim.Optimizer) -> None:
        """Share the parameter groups of `optimizers`, so that a change to a group's learning rate reaches them."""
        self.optimizers = optimizers
        super().__init__(self._collect_parameter_groups(), {})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Step each optimizer, and return the value of `closure`, which is called once before."""
        loss = closure() if closure else None
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the states of all the optimizers."""
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the states that `state_dict` returned."""
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.param_groups = self._collect_parameter_groups()  # loading has replaced the groups

    def _collect_parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]
