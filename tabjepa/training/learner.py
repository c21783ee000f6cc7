"""A network, its objective and its optimizer, and one training step of them."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tabjepa.errors import DivergenceError
from tabjepa.migrations.resume_states import upgrade_learner_state
from tabjepa.model.block_stack import find_tunable_stacks
from tabjepa.model.interface import TableNetwork, build_network, seed_torch
from tabjepa.randomness import Purpose
from tabjepa.training.batches import MicroBatch
from tabjepa.training.distributed import DistributedContext, select_dtype
from tabjepa.training.objectives.objective import Objective
from tabjepa.training.objectives.terms import LossSum
from tabjepa.training.optimizers.builders import build_optimizer
from tabjepa.training.optimizers.fused import FusedAdamWScheduleFree
from tabjepa.training.optimizers.stepping import compute_learning_rate_factor, step_optimizer, use_averaged_weights
from tabjepa.training.recipe import Recipe
from tabjepa.training.resume_state import decode_state_dict, encode_state_dict


class Learner:
    """The state of one run on one worker, and the step that updates it.

    A step is `accumulate_gradient`, then `apply_gradient`. Neither waits for a GPU; only `read_metrics` does.

    Args:
        recipe: The run's settings.
        seed: The run's seed.
        distributed: The worker's device and rank.
        initial_network: A trained network to start from. With `recipe.init_from` all its parameters are trained, and
            otherwise only a new head is.

    Attributes:
        root_module: The network and the objective, as one module.
        trainable_parameters: The parameters that the optimizer updates, by name. `parameters` lists them.
        loss_names: The names of the loss terms that are trained.
        gradient: The flat gradient of `parameters`. `gradient_views` has a view of it for each one.
        loss_totals: The step's number of hidden cells, followed by the summed loss of each of `loss_names`.
        counted_term_sums: For each term that returns its own count, its gradient, loss and count in one tensor.
        step_count: The number of completed steps.
        is_asynchronous: Whether the device runs behind the host, as a GPU does.
        is_tuned: Whether steps take the tuned GPU path.
    """

    def __init__(
        self, recipe: Recipe, seed: int, distributed: DistributedContext, initial_network: TableNetwork | None = None
    ) -> None:
        self.recipe = recipe
        self.distributed = distributed
        self.stream = recipe.make_stream(seed)
        self.step_count = 0
        self.is_asynchronous = distributed.device.type != "cpu"
        self.is_tuned = False
        # cuDNN's attention builds a plan for each shape, which takes longer than a step, and shapes seldom repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)

        with seed_torch(seed + recipe.init_seed_offset, distributed.device):
            self.network, self.objective = _build_modules(recipe, distributed.device, initial_network)
            self.root_module = nn.ModuleDict({"network": self.network, "objective": self.objective})
            distributed.broadcast_module(self.root_module)  # before the optimizer, which may copy the parameters
            self.trainable_parameters = {
                name.removeprefix("network."): parameter
                for name, parameter in self.root_module.named_parameters()
                if parameter.requires_grad
            }
            self.optimizer = build_optimizer(recipe.optimizer, self.trainable_parameters)
        self.parameters = list(self.trainable_parameters.values())
        self.loss_names = list(self.objective.weights)
        self.tunable_stacks = find_tunable_stacks(self.root_module)
        state_dict = self.root_module.state_dict()
        self._persistent_buffer_names = [name for name, _ in self.root_module.named_buffers() if name in state_dict]

        # The gradient and the loss totals are views of one tensor, so that a step needs one all-reduce.
        sizes = [parameter.numel() for parameter in self.parameters]
        section_sizes = [sum(sizes), 1 + len(self.loss_names)]
        self._step_sums = torch.zeros(sum(section_sizes), device=distributed.device)
        self.gradient, self.loss_totals = self._step_sums.split(section_sizes)
        self.gradient_views = list(map(Tensor.view_as, self.gradient.split(sizes), self.parameters))
        # A term with its own count needs its own gradient, until the count over the full batch is known.
        # All ranks must reduce the same terms, so with several workers each custom term has an entry from the start.
        self.counted_term_sums: dict[str, Tensor] = {
            name: self._allocate_term_sums()
            for name, spec in self.objective.term_specs.items()
            if distributed.world_size > 1 and spec.is_custom and name in self.loss_names
        }

    def train_step(self, batches: list[MicroBatch]) -> Tensor:
        """Take one step on this worker's shard of the batch, and return the metrics for `read_metrics`."""
        self.accumulate_gradient(batches)
        return self.apply_gradient()

    def accumulate_gradient(self, batches: list[MicroBatch]) -> None:
        """Set `loss_totals` and `gradient` to their sums over this worker's micro-batches."""
        for sums in (self._step_sums, *self.counted_term_sums.values()):
            sums.zero_()
        for batch in batches:
            self.loss_totals[0] += len(batch.read)
            with self._seed_torch(position=1 + batch.position):
                for terms in self.objective(self.network, batch.to(self.distributed.device), self.step_count + 1):
                    self._accumulate_terms(terms)
        for parameter, view in zip(self.parameters, self.gradient_views, strict=True):
            parameter.grad = view

    def reduce_gradient(self) -> None:
        """Sum `gradient` and `loss_totals` over all workers, and add the terms that have their own count to them."""
        self.distributed.add_up(self._step_sums)
        for name, sums in sorted(self.counted_term_sums.items()):
            self.distributed.add_up(sums)
            term = _TermSums.from_flat(sums)
            cells_per_count = torch.where(term.item_count != 0, self.loss_totals[0] / term.item_count, 0)
            self.gradient += term.gradient * cells_per_count
            self.loss_totals[1 + self.loss_names.index(name)] += term.loss * cells_per_count

    def apply_gradient(self, budget_fraction: float = 0) -> Tensor:
        """Reduce, average and clip the accumulated gradient, and update the parameters.

        A gradient that is not finite is never applied. A GPU steps on a zero gradient, and `read_metrics` raises later.

        Args:
            budget_fraction: The fraction of the FLOP or time budget that is spent, for the learning rate schedule.

        Returns:
            The mean loss of each of `loss_names`, followed by the gradient's norm, on the device.

        Raises:
            DivergenceError: On a CPU, if one of those is not finite.
        """
        self.reduce_gradient()
        hidden_cell_count = self.loss_totals[0]
        metrics = torch.cat([self.loss_totals[1:], self.gradient.norm()[None]]) / hidden_cell_count
        if not self.is_asynchronous:
            self.read_metrics(metrics)
        clip_divisor = (metrics[-1] / (self.recipe.optimizer.clip_norm or math.inf)).clamp(min=1)
        self.gradient.div_(hidden_cell_count * clip_divisor)
        self.gradient.masked_fill_(~metrics.isfinite().all(), 0)
        # Each worker has updated buffers, such as a batch normalization's running mean, from its own tables.
        for name in self._persistent_buffer_names:
            self.distributed.broadcast_from_rank_zero(self.root_module.get_buffer(name))
        with self._seed_torch(position=0):
            self.step_count += 1
            learning_rate_factor = compute_learning_rate_factor(
                self.recipe.optimizer, self.step_count, self.recipe.stop.max_steps, budget_fraction
            )
            step_optimizer(self.optimizer, learning_rate_factor)
            self.objective.after_step(self.network)
        return metrics

    def read_metrics(self, metrics: Tensor) -> dict[str, float]:
        """Copy the result of `apply_gradient` to the host, and return it by name.

        Raises:
            DivergenceError: If a value is not finite.
        """
        names = [*(f"{name}_loss" for name in self.loss_names), "gradient_norm"]
        values = dict(zip(names, metrics.tolist(), strict=True))
        for name, value in values.items():
            if not math.isfinite(value):
                raise DivergenceError(f"{name} is {value}")
        return values

    def set_tuned_path(self, enabled: bool) -> None:
        """Turn the tuned GPU path on or off, in all stacks that can take it and in the optimizer."""
        self.is_tuned = enabled
        for stack in self.tunable_stacks:
            stack.tuned = enabled
        if isinstance(self.optimizer, FusedAdamWScheduleFree):
            self.optimizer.fused = enabled

    @contextlib.contextmanager
    def use_reference_path(self) -> Iterator[None]:
        """Take the plain path, uncompiled, within this context."""
        was_tuned = self.is_tuned
        is_compiled = self.recipe.compute.compile is True
        self.set_tuned_path(False)
        try:
            with torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext():
                yield
        finally:
            self.set_tuned_path(was_tuned)

    def copy_for_validation(self) -> tuple[TableNetwork, Objective]:
        """Return copies of the network and the objective in eval mode, with the optimizer's averaged weights if any."""
        # Validation is too brief to be worth compiling, and on the plain path it measures what a checkpoint computes.
        with use_averaged_weights(self.optimizer, self.parameters), self.use_reference_path():
            network, objective = copy.deepcopy((self.network, self.objective), _detach_activations(self.root_module))
        network.compute_in(network.dtype)
        return network.requires_grad_(False).eval(), objective.requires_grad_(False).eval()

    def copy_averaged_network(self) -> TableNetwork:
        """Return a copy of the network as a checkpoint holds it: the first result of `copy_for_validation`."""
        return self.copy_for_validation()[0]

    def export_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return all state for `restore_state`: tensors by name, and the rest as JSON values."""
        tensors = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        metadata = {
            "steps": self.step_count,
            "objective": encode_state_dict(self.objective.state_dict(), tensors, "objective"),
            "optimizer": encode_state_dict(self.optimizer.state_dict(), tensors, "optimizer"),
        }
        return tensors, metadata

    def restore_state(self, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
        """Load a result of `export_state`, of this or an earlier format."""
        self.network.load_state_dict(select_by_prefix(tensors, "network"))
        if "steps" in metadata:
            self.step_count = metadata["steps"]
            objective_state = decode_state_dict(metadata["objective"], tensors)
            optimizer_state = decode_state_dict(metadata["optimizer"], tensors)
        else:
            self.step_count, objective_state, optimizer_state = upgrade_learner_state(
                tensors, metadata, self.trainable_parameters, self.optimizer
            )
        self.objective.load_state_dict(objective_state)
        self.optimizer.load_state_dict(optimizer_state)

    def _accumulate_terms(self, terms: dict[str, LossSum]) -> None:
        """Add the losses of one forward pass, and their gradients, to the step's sums."""
        per_cell_losses = []
        for name, (loss, count) in terms.items():
            weighted_loss = self.objective.weights[name] * loss
            if count is None:
                self.loss_totals[1 + self.loss_names.index(name)] += loss.detach()
                per_cell_losses.append(weighted_loss)
                continue
            if name not in self.counted_term_sums:
                self.counted_term_sums[name] = self._allocate_term_sums()
            term = _TermSums.from_flat(self.counted_term_sums[name])
            term.loss.add_(loss.detach())
            term.item_count.add_(count.detach() if isinstance(count, Tensor) else count)
            if weighted_loss.requires_grad:
                gradients = torch.autograd.grad(
                    weighted_loss, self.parameters, retain_graph=True, materialize_grads=True
                )
                term.gradient.add_(torch.cat([gradient.flatten() for gradient in gradients]))
        if per_cell_losses:
            self._add_gradient(torch.stack(per_cell_losses).sum())

    def _add_gradient(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to `gradient`, in one operation where autograd would take one per parameter."""
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        indices = [index for index, parameter in enumerate(self.parameters) if parameter.grad is not None]
        if indices:
            gradients: list[Any] = [self.parameters[index].grad for index in indices]
            torch._foreach_add_([self.gradient_views[index] for index in indices], gradients)

    def _allocate_term_sums(self) -> Tensor:
        return self.gradient.new_zeros(len(self.gradient) + 2)

    def _seed_torch(self, position: int) -> contextlib.AbstractContextManager[None]:
        """Seed torch's global generators for a position in the next step, for components such as dropout."""
        generator = self.stream.make_generator(Purpose.TORCH, self.step_count + 1, position)
        return seed_torch(int(generator.integers(2**63)), self.distributed.device)


class _TermSums(NamedTuple):
    """Views of the summed gradient, loss and count of a term that has its own count."""

    gradient: Tensor
    loss: Tensor
    item_count: Tensor

    @classmethod
    def from_flat(cls, sums: Tensor) -> "_TermSums":
        return cls(sums[:-2], sums[-2], sums[-1])


def _build_modules(
    recipe: Recipe, device: torch.device, initial_network: TableNetwork | None
) -> tuple[TableNetwork, Objective]:
    """Build a run's network and objective on `device`, drawing from torch's global generator."""
    network = build_network(recipe.model)
    if initial_network is not None and recipe.init_from.is_set:
        network.start_as(initial_network)
    elif initial_network is not None:
        network.freeze_as(initial_network)
    dtype = select_dtype(recipe.precision, device)
    options = {"recompute": recipe.compute.recompute, "compiled": recipe.compute.compile is True}
    # The options are set before the objective, which may copy the network, and after it, since it may add a predictor.
    network.compute_in(dtype, **options)
    objective = Objective(recipe, network).to(device)
    if initial_network is not None and initial_network.predictor is not None and network.predictor is not None:
        network.predictor.load_state_dict(initial_network.predictor.state_dict())
    network.to(device).compute_in(dtype, **options)
    return network, objective


def _detach_activations(root_module: nn.Module) -> dict[int, Any]:
    """Return a `deepcopy` memo that detaches the activations stored on modules, which torch cannot copy."""
    values = [value for module in root_module.modules() for value in vars(module).values()]
    values += [item for value in values if isinstance(value, list | tuple) for item in value]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    return {id(value): value.detach() for value in values if isinstance(value, Tensor) and not value.is_leaf}


def select_by_prefix(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors that are named `prefix/NAME`, by NAME."""
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}
