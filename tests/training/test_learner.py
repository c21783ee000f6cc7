"""The learner with custom optimizers, loss terms and blocks."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tabjepa.training.learner import Learner
from tests.support.helpers import (
    EXAMPLES_DIRECTORY,
    JEPA_SETTINGS,
    SINGLE_PROCESS,
    KillingCallback,
    SimulatedKill,
    make_micro_batches,
    make_tiny_recipe,
    train_in_directory,
)
from tests.support.outcomes import read_outcome

DROPOUT_SETTINGS = {
    "model": {"block": {"name": f"{EXAMPLES_DIRECTORY}/block.py:ParallelBlock", "args": {"dropout": 0.3}}}
}
CUSTOM_TERMS = '''
import torch

def sum_positive_errors(batch):
    """Return a count that is not the number of hidden cells."""
    is_positive = batch.truth > 0
    return (batch.predictions - batch.truth)[is_positive].square().sum(), is_positive.sum()

class RegressionLoss(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.linear = torch.nn.Linear(network.settings.width, 1)
        self.norm = torch.nn.BatchNorm1d(1)
        self.register_buffer("step_count", torch.zeros(()))

    def forward(self, batch):
        return (self.norm(self.linear(batch.latents))[:, 0] - batch.truth).square() * (1 + self.step_count)

    def after_step(self, network):
        self.step_count += 1
'''


@pytest.fixture
def make_term_settings(tmp_path):
    """Return a function that makes the settings which add an object of CUSTOM_TERMS as the term "custom"."""
    path = tmp_path / "terms.py"
    path.write_text(CUSTOM_TERMS)
    return lambda name, weight=1: {"objective": {"terms": {"custom": {"name": f"{path}:{name}", "weight": weight}}}}


@pytest.mark.parametrize(
    "optimizer",
    ["schedulefree", "adamw", "muon", pytest.param(f"{EXAMPLES_DIRECTORY}/optimizer.py:Signum", id="custom")],
)
def test_run_with_dropout_and_stateful_term_resumes_to_same_bits(tmp_path, make_term_settings, optimizer):
    recipe = make_tiny_recipe(
        JEPA_SETTINGS,
        DROPOUT_SETTINGS,
        make_term_settings("RegressionLoss"),
        optimizer={"name": optimizer, "warmup_steps": 6, "decay": "cosine"},
    )
    train_in_directory(tmp_path / "uninterrupted", recipe)
    with pytest.raises(SimulatedKill):
        train_in_directory(tmp_path / "killed", recipe, callback=KillingCallback(2))
    torch.manual_seed(123)
    train_in_directory(tmp_path / "killed", recipe)
    assert read_outcome(tmp_path / "killed") == read_outcome(tmp_path / "uninterrupted")


def test_dropout_depends_only_on_step_and_position_and_restores_global_generator():
    def compute_gradient(step_count=0, position=0, **compute):
        learner = Learner(make_tiny_recipe(DROPOUT_SETTINGS, compute=compute), 0, SINGLE_PROCESS)
        learner.step_count = step_count
        (batch,) = make_micro_batches(make_tiny_recipe())
        learner.accumulate_gradient([replace(batch, position=position)])
        return learner.gradient

    rng_state = torch.get_rng_state()
    assert torch.equal(compute_gradient(), compute_gradient(recompute=True))
    assert not torch.equal(compute_gradient(), compute_gradient(step_count=1))
    assert not torch.equal(compute_gradient(), compute_gradient(position=1))
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("micro_batch_cells", [1, 10**6])
def test_term_with_count_has_gradient_of_its_weighted_mean_over_batch(make_term_settings, micro_batch_cells):
    network = Learner(make_tiny_recipe(), 0, SINGLE_PROCESS).network
    (batch,) = make_micro_batches(make_tiny_recipe())
    logits = network(batch.cells, batch.read)
    truth = network.bins.true_values(batch.cells, batch.read)
    errors = network.bins.point_prediction(logits, batch.cells, batch.read) - truth
    custom_loss = errors[truth > 0].square().mean()
    value_loss = functional.cross_entropy(logits, network.bins.true_bins(batch.cells, batch.read))
    gradients = torch.autograd.grad(value_loss + 3 * custom_loss, list(network.parameters()))
    expected = {
        "value_loss": value_loss.item(),
        "custom_loss": custom_loss.item(),
        "gradient_norm": torch.cat([gradient.flatten() for gradient in gradients]).norm().item(),
    }

    term_settings = make_term_settings("sum_positive_errors", weight=3)
    recipe = make_tiny_recipe(term_settings, compute={"micro_batch_cells": micro_batch_cells})
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    assert learner.read_metrics(learner.train_step(make_micro_batches(recipe))) == pytest.approx(expected, rel=1e-4)


def test_term_parameters_are_trained(make_term_settings):
    recipe = make_tiny_recipe(make_term_settings("RegressionLoss"))
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    initial_weight = learner.objective.terms["custom"].linear.weight.clone()
    learner.train_step(make_micro_batches(recipe))
    assert not torch.equal(learner.objective.terms["custom"].linear.weight, initial_weight)


def test_term_with_zero_weight_is_only_validated(tmp_path, make_term_settings):
    train_in_directory(tmp_path / "without", make_tiny_recipe())
    train_in_directory(tmp_path / "with", make_tiny_recipe(make_term_settings("sum_positive_errors", weight=0)))
    outcome = read_outcome(tmp_path / "with")
    assert outcome["final"] == read_outcome(tmp_path / "without")["final"]
    assert outcome["history"][-1]["custom_loss"] > 0


def test_micro_batches_give_same_step_as_whole_batch():
    def train_steps(micro_batch_cells, expected_batch_count):
        recipe = make_tiny_recipe(JEPA_SETTINGS, compute={"micro_batch_cells": micro_batch_cells})
        learner = Learner(recipe, 0, SINGLE_PROCESS)
        assert len(make_micro_batches(recipe)) == expected_batch_count
        return [learner.read_metrics(learner.train_step(make_micro_batches(recipe, step))) for step in (1, 2, 3)]

    for metrics, expected in zip(train_steps(1, 3), train_steps(10**6, 1), strict=True):
        assert metrics == pytest.approx(expected, rel=1e-4)
