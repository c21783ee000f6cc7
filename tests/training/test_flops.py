"""The accounting of a run's FLOPs and training time."""

import time

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tabjepa.training.flops import FlopEstimator, count_step_flops
from tabjepa.training.learner import Learner
from tests.support.helpers import (
    EXAMPLES_DIRECTORY,
    JEPA_SETTINGS,
    SINGLE_PROCESS,
    generate_batch_future,
    make_micro_batches,
    make_tiny_recipe,
    train_in_directory,
)
from tests.support.outcomes import read_metric_rows, read_outcome

CUSTOM_NETWORK_SETTINGS = {"model": {"name": f"{EXAMPLES_DIRECTORY}/network.py:Nano"}}
KERNEL_SETTINGS = {"model": {"kernels": ["gaussian"], "group": 2}, "masking": {"policies": ["target"]}}


@pytest.mark.parametrize(
    "settings",
    [{}, JEPA_SETTINGS, CUSTOM_NETWORK_SETTINGS, {"optimizer": {"name": "muon"}}],
    ids=["ds", "jepa", "custom", "muon"],
)
def test_counted_step_matches_torch_flop_counter(settings):
    recipe = make_tiny_recipe(settings)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as torch_counter:
        Learner(recipe, 0, SINGLE_PROCESS).train_step(make_micro_batches(recipe))
    flops = count_step_flops(Learner(recipe, 0, SINGLE_PROCESS), make_micro_batches(recipe)).flops
    # Fused attention computes its scores again in the backward pass.
    assert 1 <= flops / torch_counter.get_total_flops() < 1.06


@pytest.mark.parametrize(
    "settings",
    [JEPA_SETTINGS | {"masking": {"warmup_steps": 20}}, CUSTOM_NETWORK_SETTINGS, KERNEL_SETTINGS],
    ids=["jepa", "custom", "kernels"],
)
def test_estimate_is_near_exact_count_and_counting_changes_no_weight(tmp_path, monkeypatch, settings):
    recipe = make_tiny_recipe(
        settings,
        prior={"rows": [16, 128], "features": [1, 12], "batch_size": 1},
        model={"layers": 1},
        stop={"every": 99, "max_steps": 60},
        validation={"batches": 1},
    )
    estimated_flops = train_in_directory(tmp_path / "estimated", recipe).flops
    monkeypatch.setattr(FlopEstimator, "should_count", lambda *_: True)
    assert estimated_flops == pytest.approx(train_in_directory(tmp_path / "counted", recipe).flops, rel=0.03)
    assert read_outcome(tmp_path / "estimated")["final"] == read_outcome(tmp_path / "counted")["final"]


def test_run_stops_at_first_step_that_spends_flop_budget(tmp_path):
    train_in_directory(tmp_path / "unlimited", make_tiny_recipe(stop={"every": 1}))
    cumulative_flops = [row["flops"] for row in read_metric_rows(tmp_path / "unlimited")]
    recipe = make_tiny_recipe(stop={"max_flops": cumulative_flops[5] + 1, "max_steps": 10**6})
    result = train_in_directory(tmp_path / "limited", recipe)
    assert (result.steps, result.flops, result.stopped_by) == (7, cumulative_flops[6], "flop_budget")


def test_learning_rate_decay_follows_flop_budget():
    recipe = make_tiny_recipe(
        stop={"max_flops": 1e9, "max_steps": 10**6}, optimizer={"name": "adamw", "decay": "linear"}
    )
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    initial_weight = learner.network.head.out.weight.clone()
    learner.accumulate_gradient(make_micro_batches(recipe))
    learner.apply_gradient(budget_fraction=0.75)
    update = learner.network.head.out.weight - initial_weight
    assert update.abs().max().item() == pytest.approx(3e-3 / 4, rel=0.01)


def test_waiting_for_tables_is_not_training_time(tmp_path, monkeypatch):
    real_perf_counter = time.perf_counter
    simulated_seconds = 0

    def generate_slowly(key):
        nonlocal simulated_seconds
        if not key.stream.held_out:
            simulated_seconds += 1000
        return generate_batch_future(key)

    monkeypatch.setattr(time, "perf_counter", lambda: real_perf_counter() + simulated_seconds)
    assert train_in_directory(tmp_path, make_tiny_recipe(), source=generate_slowly).seconds < 1000
    assert read_metric_rows(tmp_path)[0]["waiting_share"] > 0.9
