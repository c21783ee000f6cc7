"""Checks of a custom network, block, loss term or optimizer by a few training steps, with and without a resume."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tabjepa.components.loading import format_source_location, make_component_error, wrap_component_errors
from tabjepa.components.spec import ComponentSpec
from tabjepa.errors import ComponentError, DivergenceError
from tabjepa.model.checkpoint import copy_tensors_for_storage
from tabjepa.model.interface import initialize_network, seed_torch
from tabjepa.preflight.network_checks import check_block, check_network_structure, check_trained_network
from tabjepa.study.trees import replace_setting
from tabjepa.training.batches import MicroBatch, make_sample_batches
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.learner import Learner
from tabjepa.training.objectives.terms import ForwardPass
from tabjepa.training.recipe import Recipe


class _StepShape(NamedTuple):
    row_count: int
    feature_count: int
    classification_share: float


STEP_SHAPES = (_StepShape(24, 3, 1), _StepShape(16, 1, 0), _StepShape(20, 4, 1), _StepShape(16, 2, 0))
STEPS_BEFORE_RESUME = 2
# Some optimizers, such as RAdam, leave the weights unchanged for their first steps.
MAX_STEPS_WITHOUT_UPDATE = 16
SINGLE_PROCESS = DistributedContext(torch.device("cpu"))


def check_training(recipe: Recipe, specs: Sequence[ComponentSpec]) -> None:
    """Train `recipe` for a few steps on the CPU, and check its network, loss terms and optimizer.

    Args:
        recipe: The recipe of one arm.
        specs: Its components under test, to which failures are attributed.
    """
    may_use_bf16 = recipe.precision != "fp32"
    recipe = replace_setting(recipe, "compute.compile", False)
    recipe = replace_setting(recipe, "precision", "fp32")
    steps = [make_sample_batches(recipe, step, *shape) for step, shape in enumerate(STEP_SHAPES, start=1)]
    first_batch = steps[0][0]
    with seed_torch(0):
        if recipe.model.block in specs:
            check_block(recipe.model)
        check_network_structure(recipe.model, first_batch)
        _check_loss_terms(_make_learner(recipe), first_batch)
        learner = _make_learner(recipe)
        initial_weights = [parameter.detach().clone() for parameter in learner.parameters]
        try:
            _check_resume(learner, steps, specs)
            _check_weights_change(learner, initial_weights, steps[0])
            if may_use_bf16:
                _make_learner(replace_setting(recipe, "precision", "bf16")).train_step(steps[1])
        except DivergenceError as error:
            raise _make_joint_error(specs, f"{error} within {len(steps)} steps, but should stay finite") from None

        network, objective = learner.copy_for_validation()
        objective.compute_metrics(network, steps[0], SINGLE_PROCESS, len(steps))
        network_specs = [spec for spec in (recipe.model, recipe.model.block) if spec in specs]
        if network_specs:
            check_trained_network(network, first_batch, network_specs[0])


def _make_learner(recipe: Recipe) -> Learner:
    return Learner(recipe, 0, SINGLE_PROCESS)


def _check_loss_terms(learner: Learner, batch: MicroBatch) -> None:
    terms = learner.recipe.objective.terms
    if not terms:
        return
    added_names = learner.network.state_dict().keys() - initialize_network(learner.recipe.model, 0).state_dict().keys()
    if added_names:
        raise _make_joint_error(
            list(terms.values()),
            f"adds {min(added_names)} to the network, which no checkpoint could load; keep it on the term",
        )
    for name, spec in terms.items():
        with wrap_component_errors(spec):
            loss = learner.objective.compute_term(name, ForwardPass(learner.network, batch.cells, batch.read, 1)).total
        if not loss.isfinite():
            value = "NaN" if loss.isnan() else "infinite"
            raise make_component_error(spec, f"is {value}, but should be finite. Absent classes have logits of -inf")
        if spec.weight and not loss.requires_grad:
            raise make_component_error(
                spec, "has no gradient, so it would train nothing. Compute it with torch from the batch"
            )


def _check_resume(learner: Learner, steps: Sequence[list[MicroBatch]], specs: Sequence[ComponentSpec]) -> None:
    """Train `learner` on `steps`, and check that a learner that is resumed from it part of the way ends the same."""
    resumed = _make_learner(learner.recipe)
    for batches in steps[:STEPS_BEFORE_RESUME]:
        learner.train_step(batches)
    tensors, metadata = learner.export_state()
    resumed.restore_state(copy_tensors_for_storage(tensors), json.loads(json.dumps(metadata)))
    for batches in steps[STEPS_BEFORE_RESUME:]:
        learner.train_step(batches)
        resumed.train_step(batches)

    if not all(parameter.isfinite().all() for parameter in learner.parameters):
        raise DivergenceError("a weight is not finite")
    unsaved_attribute = _find_unsaved_attribute(learner, resumed)
    if unsaved_attribute or not all(map(torch.equal, learner.parameters, resumed.parameters)):
        example = f", such as self.{unsaved_attribute}," if unsaved_attribute else ""
        raise _make_joint_error(
            specs,
            f"a resumed run would not end as an uninterrupted one. Keep all state that outlasts a step{example} in "
            "state_dict(), which a loss term has if it is a torch.nn.Module, and draw random numbers only from "
            "torch's global generator",
        )


def _find_unsaved_attribute(learner: Learner, resumed: Learner) -> str | None:
    """Return the name of a numeric attribute that resuming has lost, since it may first matter at a later step."""
    for original, restored in zip(_list_stateful_objects(learner), _list_stateful_objects(resumed), strict=True):
        for name, value in vars(original).items():
            if isinstance(value, int | float) and value != vars(restored).get(name, value):
                return name
    return None


def _list_stateful_objects(learner: Learner) -> list[object]:
    return [learner.optimizer, *learner.objective.terms.values(), *learner.root_module.modules()]


def _check_weights_change(learner: Learner, initial_weights: Sequence[torch.Tensor], batches: list[MicroBatch]) -> None:
    """Check that a custom optimizer has changed some weight, after further steps on `batches` if necessary."""
    optimizer = learner.recipe.optimizer
    if not optimizer.is_custom:
        return
    while all(map(torch.equal, initial_weights, learner.parameters)):
        if learner.step_count == MAX_STEPS_WITHOUT_UPDATE:
            raise make_component_error(
                optimizer, f"changed no weight in {learner.step_count} steps. It should update `parameters`"
            )
        learner.train_step(batches)


def _make_joint_error(specs: Sequence[ComponentSpec], problem: str) -> ComponentError:
    """Return an error for a `problem` that any one of `specs` may have caused."""
    candidates = [
        f"{format_source_location(spec)}the {spec.interface.noun} {spec.name.rpartition(':')[2]}" for spec in specs
    ]
    return ComponentError(f"{' or '.join(candidates)}: {problem}")
