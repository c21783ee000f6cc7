"""A custom optimizer: steps of constant size along the sign of the momentum."""

import torch


class Signum(torch.optim.Optimizer):
    """The Signum optimizer. `parameters` is a dict by name."""

    def __init__(self, parameters, learning_rate, momentum=0.9):
        super().__init__(parameters.values(), {"lr": learning_rate, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        """Update the weights. Everything that persists between steps is in `self.state`, so that runs can resume."""
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                weight.sub_(average.sign(), alpha=group["lr"])
