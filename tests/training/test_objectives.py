"""The paper's two losses against cell-by-cell reference implementations, and the target encoder's EMA."""

import copy
import itertools
import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tabjepa.training.learner import Learner
from tabjepa.training.objectives.embedding_statistics import EmbeddingStatistics
from tabjepa.training.objectives.jepa import EmaUpdater
from tests.support.helpers import JEPA_SETTINGS, SINGLE_PROCESS, make_micro_batches, make_tiny_recipe
from tests.support.stock_transformer import StockStack


def list_hidden_cells(cells):
    """Return the (table, row, column) of each hidden cell."""
    return [index for index in itertools.product(*map(range, cells.hidden.shape)) if cells.hidden[index]]


def copy_with_stock_stacks(module):
    """Return a copy of `module` whose transformer blocks are torch's own modules."""
    module = copy.deepcopy(module)
    for submodule in list(module.modules()):
        if hasattr(submodule, "stack"):
            submodule.stack = StockStack(submodule.stack)
    return module


def compute_reference_predictions(network, cells):
    """Return the predictor's output [B, R, C, D]."""
    encoder = network.encoder
    predictor = network.predictor
    embeddings = encoder.stack(encoder.embedding(cells, torch.float32), is_key=~cells.hidden).clone()
    for table, row, column in list_hidden_cells(cells):
        embeddings[table, row, column] = predictor.token + predictor.column(cells)[table, 0, column]
    return predictor.out(predictor.stack(embeddings, is_key=~cells.hidden))


def compute_reference_value_loss(network, cells, embeddings):
    """Return equation 1, cell by cell."""
    head = network.head
    losses = []
    for table, row, column in list_hidden_cells(cells):
        embedding = embeddings[table, row, column]
        value = float(cells.values[table, row, column])
        logits = head.out(functional.gelu(head.expand(embedding)))
        true_bin = sum(value >= edge for edge in np.linspace(-3, 3, 33)[1:-1])
        class_count = int(cells.classes[table])
        if column == cells.values.shape[2] - 1 and class_count:
            true_bin = int(cells.class_bins[table, cells.labels[table, row]])
            if network.settings.class_labels == "embedding":
                logits = logits[:class_count] + head.label(embedding)[:class_count]
        losses.append(-torch.log(logits[true_bin].exp() / logits.exp().sum()))
    return sum(losses) / len(losses)


def compute_reference_latent_loss(network, target_encoder, cells, target_type):
    """Return the first term of equation 2, cell by cell."""
    predictions = compute_reference_predictions(network, cells)
    with torch.no_grad():
        full = target_encoder(replace(cells, hidden=torch.zeros_like(cells.hidden)))
        masked = target_encoder(cells)
    hidden_cells = list_hidden_cells(cells)
    total = 0
    for index in hidden_cells:
        target = full[index] - masked[index] if target_type == "difference" else full[index]
        target = (target - target.mean()) / math.sqrt(target.var(correction=0) + 1e-5)
        total = total + ((predictions[index] - target) ** 2).sum()
    return total / (network.settings.width * len(hidden_cells))


@pytest.mark.parametrize("classification_share", [0, 1])
@pytest.mark.parametrize(
    "settings",
    [
        [{}],
        [{"model": {"class_labels": "value"}}],
        [JEPA_SETTINGS],
        [JEPA_SETTINGS, {"model": {"class_labels": "value"}, "objective": {"latent_weight": 0.3, "value_weight": 2}}],
        [JEPA_SETTINGS, {"model": {"head_reads": "predictor"}}],
        [JEPA_SETTINGS, {"objective": {"latent_target": "full"}}],
    ],
)
def test_losses_and_gradient_match_paper_equations(settings, classification_share):
    prior = {"classification_share": classification_share, "features": [6, 6]}
    recipe = make_tiny_recipe(*settings, prior=prior, optimizer={"clip_norm": None})
    objective = recipe.objective
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    for step in (1, 2, 3):  # so that the target encoder differs from the online one
        learner.train_step(make_micro_batches(recipe, step))
    (batch,) = make_micro_batches(recipe, 4)

    network = copy_with_stock_stacks(learner.network)
    network.zero_grad()
    if recipe.model.head_reads == "encoder":
        embeddings = network.encoder(batch.cells)
    else:
        embeddings = compute_reference_predictions(network, batch.cells)
    expected = {"value_loss": compute_reference_value_loss(network, batch.cells, embeddings)}
    if objective.latent_weight:
        target_encoder = copy_with_stock_stacks(learner.objective.terms["latent"].target_encoder)
        expected["latent_loss"] = compute_reference_latent_loss(
            network, target_encoder, batch.cells, objective.latent_target
        )
    total = objective.value_weight * expected["value_loss"] + objective.latent_weight * expected.get("latent_loss", 0)
    total.backward()
    gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.grad is not None]
    expected["gradient_norm"] = torch.cat(gradients).norm()

    metrics = learner.read_metrics(learner.train_step([batch]))
    assert metrics == pytest.approx({name: value.item() for name, value in expected.items()}, rel=1e-4)


def test_target_encoder_gets_no_gradient_and_follows_ema():
    recipe = make_tiny_recipe(JEPA_SETTINGS)
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    target_encoder = learner.objective.terms["latent"].target_encoder
    target_encoder.requires_grad_(True)  # so that only the stop-gradient keeps a gradient from it
    initial_parameters = [parameter.detach().clone() for parameter in target_encoder.parameters()]
    learner.train_step(make_micro_batches(recipe))
    for initial, target, online in zip(
        initial_parameters, target_encoder.parameters(), learner.network.encoder.parameters(), strict=True
    ):
        assert target.grad is None
        assert not torch.equal(initial, online)
        torch.testing.assert_close(target, 0.996 * initial + 0.004 * online, atol=5e-7, rtol=0)


def test_ema_update_traverses_no_modules_after_first_step():
    recipe = make_tiny_recipe(JEPA_SETTINGS)
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    learner.train_step(make_micro_batches(recipe))
    with mock.patch.object(nn.Module, "named_modules", side_effect=AssertionError("a module was traversed")):
        learner.objective.after_step(learner.network)


def test_ema_update_copies_reassigned_buffers():
    online = nn.Sequential(nn.BatchNorm1d(2))
    target = copy.deepcopy(online)
    updater = EmaUpdater(target, online, decay=0.5)
    online[0].running_mean = torch.ones(2)
    updater.update_target()
    assert target[0].running_mean.tolist() == [1, 1]


def test_latent_loss_alone_trains_encoder_but_not_head():
    recipe = make_tiny_recipe(JEPA_SETTINGS, objective={"value_weight": 0})
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    initial_network = copy.deepcopy(learner.network)
    learner.train_step(make_micro_batches(recipe))
    assert torch.equal(learner.network.head.out.weight, initial_network.head.out.weight)
    assert not torch.equal(learner.network.encoder.embedding.cell.weight, initial_network.encoder.embedding.cell.weight)


@given(count=st.integers(3, 40), rank=st.integers(1, 6), seed=st.integers(0, 99))
def test_running_sums_give_exact_cosine_and_effective_rank(count, rank, seed):
    rng = np.random.default_rng(seed)
    embeddings = rng.standard_normal((count, rank)) @ rng.standard_normal((rank, 6))
    statistics = EmbeddingStatistics(6, SINGLE_PROCESS.device)
    for chunk in np.array_split(embeddings, 3):
        statistics.add_embeddings(torch.from_numpy(chunk))

    directions = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    pairwise_cosines = (directions @ directions.T)[~np.eye(count, dtype=bool)]
    assert statistics.compute_mean_cosine() == pytest.approx(pairwise_cosines.mean(), abs=1e-9)
    singular_values = np.linalg.svd(embeddings, compute_uv=False)
    probabilities = singular_values[singular_values > 1e-12] / singular_values.sum()
    entropy = -(probabilities * np.log(probabilities)).sum()
    assert statistics.compute_effective_rank() == pytest.approx(np.exp(entropy), rel=1e-4)
