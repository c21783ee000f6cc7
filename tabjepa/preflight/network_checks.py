"""Checks of a custom block or network.

Shapes in messages use B for tables, R for rows, C for columns and M for the cells to predict.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tabjepa.components.loading import (
    bind_component,
    describe_value,
    get_signature,
    load_component,
    make_component_error,
    wrap_component_errors,
)
from tabjepa.components.spec import ComponentSpec
from tabjepa.errors import ComponentError
from tabjepa.inference.in_context import EncodedContext, prepare_for_inference
from tabjepa.model.checkpoint_config import pin_default_checkpoint, read_checkpoint_config
from tabjepa.model.context import Context
from tabjepa.model.interface import TableNetwork, initialize_network
from tabjepa.model.settings import ModelSettings
from tabjepa.training.batches import MicroBatch
from tabjepa.training.recipe import Recipe

TOLERANCES: dict[str, Any] = {"rtol": 1e-3, "atol": 1e-4}
# The tables, rows and columns of a block's input.
BLOCK_INPUT_SHAPE = (2, 7, 3)
PARAMETER_NOISE_STD = 0.05
KEY_FRACTION = 0.7
CONTEXT_ROW_COUNT = 16
TEST_ROW_COUNT = 8
FEATURE_COUNT = 5


def _validate_output(spec: ComponentSpec, action: str, output: object, shape: list[int], shape_name: str) -> Tensor:
    """Return `output` if it is a tensor of `shape` without NaN. `action` follows the component's name in an error."""
    if not isinstance(output, Tensor) or list(output.shape) != shape:
        raise make_component_error(
            spec, f"{action} {describe_value(output)}, but the shape should be {shape_name}, here {shape}"
        )
    if output.isnan().any():
        raise make_component_error(spec, f"{action} NaN, but should give finite numbers")
    return output


@torch.no_grad()
def check_block(model: ModelSettings) -> None:
    """Check the signature and output of `model.block`, and that it honors `context` and `is_key`."""
    spec = model.block
    x = torch.randn(*BLOCK_INPUT_SHAPE, model.width)
    shape = list(x.shape)
    with wrap_component_errors(spec):
        block = bind_component(spec)(model)
        if not isinstance(block, torch.nn.Module):
            raise make_component_error(spec, "should be a torch.nn.Module")
        try:
            get_signature(block.forward).bind("x", "is_key", "context")
        except TypeError as error:
            raise make_component_error(spec, f"should have forward(self, x, is_key, context): {error}") from None
        # A block may be initialized as the identity, which would pass any check.
        for parameter in block.eval().parameters():
            parameter.add_(PARAMETER_NOISE_STD * torch.randn_like(parameter))

        context = Context()
        output = _validate_output(spec, "returned", block(x, None, context), shape, "that of x")
        if not torch.allclose(block(x[:, :2], None, context), output[:, :2], **TOLERANCES):
            raise make_component_error(
                spec,
                "gives a different result for a row after the context than for the same row in it. Pass `context` to "
                "Attention, or pass whatever one row reads of the others through `context.keep(self, ...)`",
            )

        is_key = torch.rand(BLOCK_INPUT_SHAPE) < KEY_FRACTION
        output = _validate_output(spec, "returned, given is_key,", block(x, is_key, Context()), shape, "that of x")
        perturbed_output = block(torch.where(is_key[..., None], x, -x), is_key, Context())
        if model.predictor_layers and not torch.allclose(perturbed_output[is_key], output[is_key], **TOLERANCES):
            raise make_component_error(spec, "attends to cells where is_key is False, which a predictor must not see")


@torch.no_grad()
def check_network_structure(model: ModelSettings, batch: MicroBatch) -> None:
    """Check the submodules of a new network, and the shapes of their outputs on `batch`."""
    network = initialize_network(model, 0).eval()
    if not all(isinstance(getattr(network, name, None), torch.nn.Module) for name in ("encoder", "head")):
        raise make_component_error(model, "should set self.encoder and self.head, each to a module")

    block_class = load_component(model.block)
    if model.block.is_custom and isinstance(block_class, type):
        is_block_used = any(isinstance(module, block_class) for module in network.modules())
        if not is_block_used:
            raise make_component_error(
                model.block, f"would have no effect, since the network {model.name} does not use model.block"
            )

    cells = batch.cells
    if type(network).latents is TableNetwork.latents:
        embeddings = network.encoder(cells.masked())
        embedding_shape = [*cells.values.shape, model.width]
        _validate_output(model, "has an encoder that returned", embeddings, embedding_shape, "[B, R, C, width]")
        row_logits = network.head(embeddings[0, 0])
        _validate_output(model, "has a head that returned", row_logits, [embeddings.shape[2], model.bins], "[M, bins]")
    _validate_output(model, "returned", network(cells, batch.read), [len(batch.read), model.bins], "[M, bins]")


@torch.no_grad()
def check_trained_network(network: TableNetwork, batch: MicroBatch, spec: ComponentSpec) -> None:
    """Check the properties that scoring and the estimators rely on. A failure is attributed to `spec`."""
    cells = batch.cells
    logits = network(cells, batch.read)
    if not torch.equal(network(cells, batch.read), logits):
        raise make_component_error(
            spec, "gives two results for one input in eval mode. Draw random numbers only while self.training"
        )

    wrong_labels = (cells.labels + 1) % cells.classes.clamp(min=1)[:, None]
    labels = torch.where(cells.hidden[..., -1], wrong_labels, cells.labels)
    altered_cells = replace(cells, values=cells.values + cells.hidden, labels=labels)
    if not torch.equal(network(altered_cells, batch.read), logits):
        raise make_component_error(spec, "reads the true values of hidden cells. Start from cells.masked()")

    reloaded = initialize_network(network.settings, seed=1).eval()
    reloaded.load_state_dict(network.state_dict())
    if not torch.allclose(reloaded(cells, batch.read), logits, **TOLERANCES):
        raise make_component_error(
            spec, "predicts differently once saved and loaded. Make each of its tensors a parameter or a buffer"
        )

    _check_test_row_independence(network, spec)


def _check_test_row_independence(network: TableNetwork, spec: ComponentSpec) -> None:
    inference_network = prepare_for_inference(network, "cpu")
    features = np.random.default_rng(0).standard_normal((CONTEXT_ROW_COUNT + TEST_ROW_COUNT, FEATURE_COUNT))
    context_features = features[:CONTEXT_ROW_COUNT]
    test_features = features[CONTEXT_ROW_COUNT:]
    targets_by_class_count = {0: context_features[:, 0], 2: context_features[:, 0] > 0}
    for class_count, target in targets_by_class_count.items():
        context = EncodedContext(inference_network, context_features, target, class_count)
        if not np.allclose(context.predict(test_features)[:2], context.predict(test_features[:2]), **TOLERANCES):
            raise make_component_error(
                spec, "lets test rows affect each other. Only the first cells.context_rows rows may be keys"
            )


def check_inherited_weights(recipe: Recipe, arms: Mapping[str, Recipe]) -> None:
    """Check that the weights which `recipe.init_from` names fit `recipe.model`. `arms` holds each arm's recipe."""
    init_from = recipe.init_from
    if init_from.arm:
        parent_model = arms[init_from.arm].model
    else:
        parent_model = read_checkpoint_config(pin_default_checkpoint(str(init_from.checkpoint), init_from.sha256)).model
    if parent_model == recipe.model:
        return

    with wrap_component_errors(recipe.model):
        network = initialize_network(recipe.model, 0)
        inherited_shapes = _get_shapes(network.inherited(initialize_network(parent_model, 0)))
        required_shapes = _get_shapes(network.state_dict())
    # A stage may add or remove a predictor, but not change its shape.
    keeps_predictor = parent_model.predictor_layers and recipe.model.predictor_layers
    for name in inherited_shapes | required_shapes:
        if name.startswith("predictor.") and not keeps_predictor:
            continue
        if inherited_shapes.get(name) != required_shapes.get(name):
            raise ComponentError(
                f"init_from: the weights of {init_from.arm or init_from.checkpoint} do not fit this model: {name} is "
                f"{inherited_shapes.get(name, 'absent')} in the weights and {required_shapes.get(name, 'absent')} in "
                "the model"
            )


def _get_shapes(state_dict: Mapping[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in state_dict.items()}
