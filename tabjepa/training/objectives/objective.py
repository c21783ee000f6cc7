"""A recipe's built-in and custom loss terms, as one module.

A term is a function of a `ForwardPass`, or a class that is constructed with the network and then called in that way.
Such a class may be a module with parameters, and may define:

- `after_step(network)`, which runs after each update;
- `figures(network, batches, distributed)`, which returns validation metrics by name;
- `own_pass = True`, to get a forward and backward pass that it shares with no other term.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tabjepa.components.loading import bind_component, describe_value, make_component_error
from tabjepa.model.interface import TableNetwork
from tabjepa.training.batches import MicroBatch
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.objectives.terms import ForwardPass, LossSum
from tabjepa.training.recipe import Recipe, TermSettings


class Objective(nn.Module):
    """Evaluates the loss terms of a recipe.

    Attributes:
        term_specs: The settings of each term, by name.
        terms: Each term's function or instance, by name.
        weights: The weight of each loss that is trained, by name, including the network's `own_losses`. A term
            whose weight is 0 is left out, and is only validated.
    """

    def __init__(self, recipe: Recipe, network: TableNetwork) -> None:
        """Construct the terms of `recipe`. They may add modules to `network`, as the latent loss adds a predictor."""
        super().__init__()
        self.term_specs = recipe.loss_terms
        self.terms: dict[str, Any] = {}
        for name, spec in self.term_specs.items():
            self.terms[name] = _build_term(spec, network)
            if isinstance(self.terms[name], nn.Module):
                self.add_module(f"{name}_term", self.terms[name])
        self.weights = {name: spec.weight for name, spec in self.term_specs.items() if spec.weight}
        if "value" in self.weights:
            self.weights |= {name: recipe.objective.get_loss_weight(name) for name in network.loss_names}

    def forward(self, network: TableNetwork, batch: MicroBatch, step: int = 0) -> Iterator[dict[str, LossSum]]:
        """Yield the unweighted training losses on `batch`, by name, for one forward pass at a time.

        The caller backpropagates each item before it takes the next, so only one pass's activations are in memory.
        """
        for names in self._group_terms_by_pass():
            forward_pass = ForwardPass(network, batch.cells, batch.read, step)
            losses = {name: self.compute_term(name, forward_pass) for name in names}
            if "value" in losses:
                network_losses = network.own_losses(forward_pass.reading, batch.cells)
                losses |= {name: LossSum(total) for name, total in network_losses.items()}
            yield losses

    def compute_term(self, name: str, forward_pass: ForwardPass) -> LossSum:
        """Return the unweighted loss of the term `name`.

        Raises:
            ComponentError: If the term returns neither a loss for each hidden cell nor a pair (sum, count).
        """
        if not self._has_separate_pass(name):
            _ = forward_pass.reading  # runs the network, since a term may read what its layers keep of the last pass
        loss = self.terms[name](forward_pass)
        if isinstance(loss, Tensor) and loss.shape == forward_pass.read.shape:
            return LossSum(loss.float().sum())
        if isinstance(loss, tuple) and len(loss) == 2 and isinstance(loss[0], Tensor) and loss[0].dim() == 0:
            return LossSum(loss[0].float(), loss[1])
        raise make_component_error(
            self.term_specs[name],
            f"returned {describe_value(loss)}, but should return a loss for each hidden cell, of shape "
            f"[{len(forward_pass.read)}], or the pair (sum, count); tabjepa takes the mean over the whole batch",
        )

    def after_step(self, network: TableNetwork) -> None:
        """Call the `after_step` method of each term that has one."""
        for term in self.terms.values():
            if hasattr(term, "after_step"):
                term.after_step(network)

    def compute_metrics(
        self, network: TableNetwork, batches: Sequence[MicroBatch], distributed: DistributedContext, step: int
    ) -> dict[str, float]:
        """Return the terms' `figures` and mean losses, as NAME_loss, over all workers' held-out `batches`.

        The value loss is left out, since `Validator` computes it.
        """
        metrics: dict[str, float] = {}
        for name, term in self.terms.items():
            if hasattr(term, "figures"):
                metrics |= term.figures(network, batches, distributed)
            if name != "value" and f"{name}_loss" not in metrics:
                metrics[f"{name}_loss"] = self._compute_mean_loss(name, network, batches, distributed, step)
        return metrics

    def _compute_mean_loss(
        self,
        name: str,
        network: TableNetwork,
        batches: Sequence[MicroBatch],
        distributed: DistributedContext,
        step: int,
    ) -> float:
        sums = torch.zeros(2, dtype=torch.float64, device=distributed.device)
        for batch in batches:
            loss = self.compute_term(name, ForwardPass(network, batch.cells, batch.read, step))
            sums[0] += loss.total.detach()
            sums[1] += len(batch.read) if loss.count is None else loss.count
        distributed.add_up(sums)
        total, count = sums.tolist()
        return total / count if count else 0.0

    def _group_terms_by_pass(self) -> list[list[str]]:
        """Return the names of the trained terms of each pass: first the shared pass, then the separate ones."""
        shared_names = []
        separate_passes = []
        for name in self.terms:
            if name not in self.weights:
                continue
            if self._has_separate_pass(name):
                separate_passes.append([name])
            else:
                shared_names.append(name)
        return [shared_names, *separate_passes] if shared_names else separate_passes

    def _has_separate_pass(self, name: str) -> bool:
        return getattr(self.terms[name], "own_pass", False)


def _build_term(spec: TermSettings, network: TableNetwork) -> Any:
    """Return the function that `spec` names, with its arguments bound, or an instance of the class that it names."""
    term = bind_component(spec)
    if isinstance(term.func, nn.Module):
        raise make_component_error(
            spec, "is a module that all runs would share; name its class, which is given the network"
        )
    return term(network) if inspect.isclass(term.func) else term
