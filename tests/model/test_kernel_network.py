"""The kernel layers, their learned features, and training with them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tabjepa.errors import DivergenceError
from tabjepa.inference.ensemble import InContextRegressor
from tabjepa.inference.in_context import prepare_for_inference
from tabjepa.model.context import Context
from tabjepa.model.kernel import regression
from tabjepa.model.kernel.regression import JITTER, STATE_WIDTH, KernelLayer, LabeledRows
from tabjepa.training.learner import Learner
from tests.support.helpers import SINGLE_PROCESS, make_micro_batches, make_network, make_tiny_recipe, train_in_directory

KERNEL_TYPES = ["additive", "gaussian", "laplace"]
KERNEL_SETTINGS = {"model": {"group": 2, "kernels": KERNEL_TYPES}, "masking": {"policies": ["target"]}}
LEARNED_FEATURES = {"model": {"learned_features": True}}


@torch.no_grad()
def perturb_weights(network):
    """Add noise in place, so that the weights which are initialized to zero have an effect."""
    for weight in network.parameters():
        weight += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return network


def test_learned_basis_starts_as_fixed_basis_and_ignores_column_and_class_order():
    recipe = make_tiny_recipe(KERNEL_SETTINGS, LEARNED_FEATURES, prior={"classification_share": 1})
    encoder = make_network(recipe).encoder
    (batch,) = make_micro_batches(recipe, policy="target")
    cells = batch.cells
    torch.testing.assert_close(encoder.compute_basis(cells), cells.basis, atol=5e-3, rtol=0)

    learned_basis = perturb_weights(encoder).compute_basis(cells)
    assert (learned_basis - cells.basis).abs().max() > 0.05
    column_order = [*reversed(range(cells.basis.shape[2])), -1]
    reordered = {name: getattr(cells, name)[..., column_order] for name in ("values", "missing", "hidden")}
    reversed_labels = cells.classes[:, None] - 1 - cells.labels
    permuted = replace(cells, labels=reversed_labels, basis=cells.basis.flip(2), **reordered)
    torch.testing.assert_close(encoder.compute_basis(permuted).flip(2), learned_basis, atol=1e-4, rtol=0)


def test_test_rows_are_independent_with_learned_features():
    features = np.random.default_rng(0).uniform(-2, 2, (70, 3))
    network = perturb_weights(make_network(make_tiny_recipe(KERNEL_SETTINGS, LEARNED_FEATURES)))
    regressor = InContextRegressor(prepare_for_inference(network)).fit(features[:60], np.sign(features[:60, 0]))
    batch_predictions = regressor.predict(features[60:])
    np.testing.assert_allclose(regressor.predict(features[63:64]), batch_predictions[3:4], atol=1e-8)


@pytest.mark.parametrize("loss_name", ["value", "latent"])
def test_each_loss_trains_learned_features(loss_name):
    objective = {"value_weight": float(loss_name == "value"), "latent_weight": float(loss_name == "latent")}
    recipe = make_tiny_recipe(KERNEL_SETTINGS, LEARNED_FEATURES, model={"predictor_layers": 1}, objective=objective)
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    network = perturb_weights(learner.network)
    batches = make_micro_batches(recipe, policy="cells")

    def compute_kernel_scores():
        cells = batches[0].cells
        return network.kernels(replace(cells, basis=network.encoder.compute_basis(cells))).scores

    initial_scores = compute_kernel_scores()
    for weight in network.kernels.parameters():
        weight.register_hook(torch.zeros_like)
    learner.read_metrics(learner.train_step(batches))
    assert (compute_kernel_scores() - initial_scores).abs().max() > 1e-4


def test_kernels_match_their_definitions():
    left, right = torch.randn(2, 1, 9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    distances = torch.cdist(left, right)
    gaussian = KernelLayer("gaussian", 1).compute_kernel(left, right)
    laplace = KernelLayer("laplace", 1).compute_kernel(left, right)
    torch.testing.assert_close(gaussian, (-distances.square()).exp())
    torch.testing.assert_close(laplace, (-distances).exp(), rtol=0.06, atol=0)


def test_residuals_are_leave_one_out():
    recipe = make_tiny_recipe(KERNEL_SETTINGS)
    kernels = make_network(recipe).double().kernels
    (batch,) = make_micro_batches(recipe, policy="target")
    context = Context()
    with torch.no_grad():
        kernels(batch.cells.double(), context)
    labeled, solutions = context.stored[kernels]
    labeled_count = int(labeled.count[0])
    targets = labeled.targets[0, :labeled_count]
    for layer, solution in zip(kernels.layers, solutions, strict=True):
        points = solution.points[0, :labeled_count]
        kernel = layer.compute_kernel(points, points)
        system = kernel + torch.diag(solution.noise[0, 0] + JITTER * (1 + points.square().sum(dim=-1)))
        expected = targets[0] - kernel[0, 1:] @ torch.linalg.solve(system[1:, 1:], targets[1:])
        torch.testing.assert_close(solution.residuals[0, 0], expected)


@pytest.mark.parametrize("kernel_type", KERNEL_TYPES)
def test_regression_has_exact_gradient(kernel_type, monkeypatch):
    monkeypatch.setattr(regression, "JITTER", 0)  # it only stabilizes the factorization, and has no gradient by design
    (batch,) = make_micro_batches(make_tiny_recipe(KERNEL_SETTINGS), policy="target")
    labeled = LabeledRows.from_cells(batch.cells.double(), torch.float64)
    layer = KernelLayer(kernel_type, 1).double()
    generator = torch.Generator().manual_seed(0)
    for parameter in (layer.weights.weight, layer.noise.weight):
        torch.nn.init.normal_(parameter, std=0.1, generator=generator)
    table_count, _, feature_count, _ = labeled.basis.shape
    state = torch.randn(table_count, feature_count, STATE_WIDTH, generator=generator).double()

    def compute_coefficients(state):
        solution, _ = layer.solve_regression(state, state[..., :1], labeled)
        return solution.coefficients

    assert torch.autograd.gradcheck(compute_coefficients, state.requires_grad_(), fast_mode=True)


def test_kernel_loss_trains_kernel_layers():
    prior = {"rows": [48, 48], "features": [12, 12], "batch_size": 4, "classification_share": 0}
    recipe = make_tiny_recipe(
        KERNEL_SETTINGS, prior=prior, objective={"value_weight": 1e-9}, optimizer={"learning_rate": 0.01}
    )
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    held_out_cells = [make_micro_batches(recipe, step, "target")[0].cells for step in range(900, 930)]

    def measure_squared_error():
        network = learner.copy_averaged_network()
        residuals = []
        for cells in held_out_cells:
            row_residuals = network.kernels(cells).scores[..., 0] - cells.values[..., -1:]
            residuals.append(row_residuals[cells.hidden[..., -1]])
        return torch.cat(residuals).square().mean()

    initial_error = measure_squared_error()
    for step in range(1, 101):
        learner.train_step(make_micro_batches(recipe, step, "target"))
    assert measure_squared_error() < 0.95 * initial_error


@settings(max_examples=10)
@given(step=st.integers(1, 99), policy=st.sampled_from(["target", "cells"]), learned_features=st.booleans())
def test_hidden_values_do_not_affect_predictions(step, policy, learned_features):
    recipe = make_tiny_recipe(KERNEL_SETTINGS, model={"learned_features": learned_features})
    network = perturb_weights(make_network(recipe))
    (batch,) = make_micro_batches(recipe, step, policy)
    cells = batch.cells
    changed_labels = torch.where(cells.hidden[..., -1], 0, cells.labels)
    changed = replace(cells, values=cells.values + 3 * cells.hidden, labels=changed_labels)
    assert torch.equal(network(changed, batch.read), network(cells, batch.read))


def test_untrained_network_fits_a_sine():
    features = np.random.default_rng(0).uniform(-2, 2, (150, 3))
    target = np.sin(2 * features[:, 0])
    network = prepare_for_inference(make_network(make_tiny_recipe(KERNEL_SETTINGS)))
    predictions = InContextRegressor(network).fit(features[:100], target[:100]).predict(features[100:])
    assert np.square(predictions - target[100:]).mean() < 0.1 * target.var()


def test_time_budget_stops_run(tmp_path):
    train_in_directory(tmp_path, make_tiny_recipe(KERNEL_SETTINGS, stop={"max_seconds": 1e-6, "max_steps": 10**6}))
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["stopped_by"] == "time_budget"
    assert result["steps"] <= 4


def test_asynchronous_learner_never_applies_non_finite_gradient():
    recipe = make_tiny_recipe()
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    learner.is_asynchronous = True
    initial_parameters = [parameter.detach().clone() for parameter in learner.parameters]
    (batch,) = make_micro_batches(recipe)
    batch.cells.values.fill_(torch.nan)
    metrics = learner.train_step([batch])
    assert all(map(torch.equal, initial_parameters, learner.parameters))
    with pytest.raises(DivergenceError):
        learner.read_metrics(metrics)
