"""The built-in optimizers, the learning-rate schedule and weight averaging."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tabjepa.training.learner import Learner
from tabjepa.training.optimizers.stepping import compute_learning_rate_factor, step_optimizer
from tabjepa.training.recipe import OptimizerSettings
from tests.support.helpers import SINGLE_PROCESS, make_micro_batches, make_tiny_recipe


def test_adamw_with_linear_decay_matches_torch_scheduler():
    recipe = make_tiny_recipe(
        optimizer={"name": "adamw", "weight_decay": 0.1, "decay": "linear", "decay_steps": 4, "clip_norm": None}
    )
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    network = Learner(recipe, 0, SINGLE_PROCESS).network
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 4)
    for step in range(1, 5):
        (batch,) = make_micro_batches(recipe, step)
        learner.train_step([batch])
        optimizer.zero_grad(set_to_none=False)
        true_bins = network.bins.true_bins(batch.cells, batch.read)
        functional.cross_entropy(network(batch.cells, batch.read), true_bins).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(learner.copy_averaged_network().state_dict(), network.state_dict(), atol=2e-5, rtol=0)


def test_muon_warms_up_and_orthogonalizes_only_hidden_layers():
    recipe = make_tiny_recipe(optimizer={"name": "muon", "warmup_steps": 10})
    first_learning_rate = 3e-4
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    initial_weights = {name: weight.detach().clone() for name, weight in learner.trainable_parameters.items()}
    learner.train_step(make_micro_batches(recipe))
    updates = {name: weight.detach() - initial_weights[name] for name, weight in learner.trainable_parameters.items()}
    muon_scale = first_learning_rate * 0.2 * 32**0.5
    singular_values = torch.linalg.svdvals(updates["encoder.stack.blocks.0.expand.weight"]) / muon_scale
    assert 0.6 < singular_values[:8].min() <= singular_values.max() < 1.3
    # Adam's first step moves each weight by the learning rate.
    assert updates["head.expand.weight"].abs().median() == pytest.approx(first_learning_rate, rel=0.01)


def test_averaged_network_has_optimizer_evaluation_weights():
    recipe = make_tiny_recipe()
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    for step in (1, 2, 3):
        learner.train_step(make_micro_batches(recipe, step))
    averaged_network = learner.copy_averaged_network()
    assert not torch.equal(averaged_network.head.out.weight, learner.network.head.out.weight)
    learner.optimizer.eval()
    assert all(map(torch.equal, averaged_network.parameters(), learner.network.parameters()))


@given(
    warmup_steps=st.integers(0, 20),
    max_steps=st.integers(22, 99),
    decay=st.sampled_from(["cosine", "linear"]),
    final_factor=st.floats(0, 1),
)
def test_schedule_rises_to_one_then_decays_to_final_share(warmup_steps, max_steps, decay, final_factor):
    settings = OptimizerSettings(warmup_steps=warmup_steps, decay=decay, final_share=final_factor)
    factors = np.array([compute_learning_rate_factor(settings, step, max_steps) for step in range(1, max_steps + 2)])
    warmup_factors = np.arange(1, warmup_steps + 1) / max(warmup_steps, 1)
    assert list(factors[: warmup_steps + 1]) == pytest.approx([*warmup_factors, 1])
    progress = np.arange(max_steps - warmup_steps + 1) / (max_steps - warmup_steps)
    remaining = 1 - progress if decay == "linear" else np.cos(math.pi * progress / 2) ** 2
    assert factors[warmup_steps:] == pytest.approx(final_factor + (1 - final_factor) * remaining)


def test_schedule_keeps_learning_rate_that_optimizer_sets():
    optimizer = torch.optim.SGD([torch.ones(1)], 1.0)
    (group,) = optimizer.param_groups
    optimizer.register_step_post_hook(lambda *_: group.update(lr=group["lr"] / 2))
    step_optimizer(optimizer, 0.25)
    step_optimizer(optimizer, 0.5)
    assert group["lr"] == 0.25
