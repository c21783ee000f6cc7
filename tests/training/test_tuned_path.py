"""Whole steps on the tuned path against the plain path, and the check at the start of a run."""

import copy
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tabjepa.model.block_stack import find_tunable_stacks
from tabjepa.model.ops import attention, layout
from tabjepa.model.transformer.blocks import Attention
from tabjepa.training import tuned_path
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.flops import count_step_flops
from tabjepa.training.learner import Learner
from tabjepa.training.optimizers import fused
from tests.support.helpers import (
    EXAMPLES_DIRECTORY,
    JEPA_SETTINGS,
    KERNEL_DEVICE,
    make_micro_batches,
    make_network,
    make_tiny_recipe,
    run_local_study,
    write_study_file,
)

pytestmark = pytest.mark.usefixtures("_fast_interpreter")

DISTRIBUTED = DistributedContext(KERNEL_DEVICE)
SMALLEST = {"prior": {"batch_size": 2, "rows": [16, 16], "features": [2, 2]}, "model": {"heads": 1, "layers": 1}}
REPLICA = {
    "model": {"name": "replica", "class_labels": "value", "args": {"cls_columns": 1}},
    "masking": {"context_share": [0.5, 0.7], "policies": ["query_cells"]},
}
ONE_PREDICTOR_LAYER = {"model": {"predictor_layers": 1}}
ARMS = {
    "transformer": [{"model": {"layers": 2}}],
    "transformer-jepa": [JEPA_SETTINGS, ONE_PREDICTOR_LAYER, {"prior": {"batch_size": 1}}],
    "replica-jepa": [JEPA_SETTINGS, ONE_PREDICTOR_LAYER, REPLICA, {"prior": {"batch_size": 1}}],
    "replica-pre-norm": [REPLICA, {"model": {"args": {"pre_norm": True, "rotary": False}}}],
    "grouped-recomputed": [{"model": {"group": 2}, "compute": {"recompute": True}}],
}


@pytest.fixture(autouse=True)
def _skip_compilation():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def launches(monkeypatch):
    """The names of the attention kernels that have been launched."""
    names = []
    launch_kernel = attention._launch_kernel

    def record_launch(name, *arguments):
        names.append(name)
        launch_kernel(name, *arguments)

    monkeypatch.setattr(attention, "_launch_kernel", record_launch)
    return names


@pytest.fixture
def _small_check(monkeypatch):
    monkeypatch.setattr(tuned_path, "SAMPLE_SHAPES", [(16, 1, 1)])
    monkeypatch.setattr(tuned_path, "is_gpu", lambda _: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))


def make_learner(recipe, is_tuned):
    learner = Learner(recipe, 0, DISTRIBUTED)
    learner.set_tuned_path(is_tuned)
    return learner


@pytest.mark.parametrize("arm", ARMS)
def test_losses_and_gradients_match_the_plain_path(arm, launches):
    recipe = make_tiny_recipe(SMALLEST, *ARMS[arm])
    batches = make_micro_batches(recipe, policy=recipe.masking.policies[0])
    plain = make_learner(recipe, is_tuned=False)
    plain.accumulate_gradient(batches)
    assert not launches
    tuned = make_learner(recipe, is_tuned=True)
    tuned.accumulate_gradient(batches)
    assert "compute_key_value_gradients" in launches
    assert tuned.network.state_dict().keys() == plain.network.state_dict().keys()
    torch.testing.assert_close(tuned.loss_totals, plain.loss_totals, rtol=1e-5, atol=0)
    assert (tuned.gradient - plain.gradient).norm() < 1e-5 * plain.gradient.norm()


def test_custom_blocks_validation_and_counted_steps_take_the_plain_path(launches):
    recipe = make_tiny_recipe(SMALLEST, model={"block": {"name": f"{EXAMPLES_DIRECTORY}/block.py:ParallelBlock"}})
    make_learner(recipe, is_tuned=True).accumulate_gradient(make_micro_batches(recipe))
    recipe = make_tiny_recipe(SMALLEST, JEPA_SETTINGS)
    learner = make_learner(recipe, is_tuned=True)
    batches = make_micro_batches(recipe)
    network, objective = learner.copy_for_validation()
    objective.compute_metrics(network, [batch.to(KERNEL_DEVICE) for batch in batches], DISTRIBUTED, 1)
    assert count_step_flops(learner, batches)[1] == count_step_flops(make_learner(recipe, is_tuned=False), batches)[1]
    assert not launches
    assert learner.is_tuned


def test_a_stack_with_a_custom_layer_or_a_hook_cannot_take_the_tuned_path():
    class GatedAttention(Attention):
        pass

    recipe = make_tiny_recipe(SMALLEST, JEPA_SETTINGS)
    network = make_network(recipe)
    assert find_tunable_stacks(network) == [network.encoder.stack, network.predictor.stack]
    network.encoder.stack.blocks[0].row = GatedAttention(recipe.model, "row")
    assert find_tunable_stacks(network) == [network.predictor.stack]
    network.predictor.stack.blocks[1].expand.register_forward_hook(lambda *_: None)
    assert find_tunable_stacks(network) == []


def test_a_hook_that_is_added_during_a_run_is_called():
    recipe = make_tiny_recipe(SMALLEST)
    learner = make_learner(recipe, is_tuned=True)
    shapes = []
    learner.network.encoder.stack.blocks[0].row.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    learner.accumulate_gradient(make_micro_batches(recipe))
    assert shapes == [(2, 16, 3, 16)]


@settings(max_examples=8)
@given(
    st.lists(st.integers(1, 2 * fused.CHUNK_SIZE + 1), min_size=1, max_size=3),
    st.sampled_from([0, 0.1]),
    st.sampled_from([{}, {"warmup_steps": 3, "r": 1.0, "weight_lr_power": 1.0}]),
)
def test_fused_optimizer_matches_the_library_also_after_a_resume(sizes, weight_decay, options):
    generator = torch.Generator().manual_seed(0)
    initial = [torch.randn(size, generator=generator).to(KERNEL_DEVICE) for size in sizes]
    sides = [copy.deepcopy(initial), copy.deepcopy(initial)]
    optimizers = [
        optimizer_class(parameters, 0.1, weight_decay=weight_decay, **options)
        for optimizer_class, parameters in zip(
            (fused.AdamWScheduleFree, fused.FusedAdamWScheduleFree), sides, strict=True
        )
    ]
    optimizers[1].fused = True
    for step in range(5):
        gradients = [torch.randn(size, generator=generator).to(KERNEL_DEVICE) for size in sizes]
        for optimizer, parameters in zip(optimizers, sides, strict=True):
            optimizer.train()
            optimizer.param_groups[0]["lr"] *= 0.8
            if step == 3:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.clone()
            optimizer.step()
    assert torch.equal(sides[1][0].grad, gradients[0])  # the library's step overwrites it
    torch.testing.assert_close(sides[1], sides[0])
    expected, actual = (optimizer.state_dict() for optimizer in optimizers)
    torch.testing.assert_close(actual["state"], expected["state"])
    assert actual["param_groups"] == expected["param_groups"]


@pytest.mark.usefixtures("_small_check")
def test_a_passed_check_enables_the_path_and_leaves_the_learner_unchanged():
    learner = Learner(make_tiny_recipe(SMALLEST), 0, DISTRIBUTED)
    before = copy.deepcopy(learner.export_state())
    assert tuned_path.enable_tuned_path(learner) is None
    assert learner.is_tuned
    torch.testing.assert_close(learner.export_state()[0], before[0], rtol=0, atol=0)
    assert learner.export_state()[1] == before[1]
    disabled = Learner(make_tiny_recipe(SMALLEST, compute={"compile": False}), 0, DISTRIBUTED)
    assert tuned_path.enable_tuned_path(disabled) is None
    assert not disabled.is_tuned


def fail_compilation(_):
    raise RuntimeError("no C compiler")


@pytest.mark.usefixtures("_small_check")
@pytest.mark.parametrize(
    ("module", "name", "replacement", "cause"),
    [
        (layout, "compile_token_block", fail_compilation, "RuntimeError: no C compiler"),
        (layout, "to_tokens", lambda cells: cells.flatten(0, 2), "PathMismatchError: the loss of value"),
        (attention, "_compute_attention_gradient", lambda *a: 0 * a[3], "PathMismatchError: the gradient of encoder"),
        (fused, "_launch_update", lambda *_: None, "PathMismatchError: the update"),
    ],
    ids=["compiler", "forward", "backward", "optimizer"],
)
def test_a_failed_check_is_logged_and_takes_the_plain_path(monkeypatch, caplog, module, name, replacement, cause):
    monkeypatch.setattr(module, name, replacement)
    recipe = make_tiny_recipe(SMALLEST)
    learner = Learner(recipe, 0, DISTRIBUTED)
    monkeypatch.setattr(tuned_path.logger, "handlers", [caplog.handler])
    assert tuned_path.enable_tuned_path(learner).startswith(cause)
    assert cause in caplog.text
    assert not learner.is_tuned
    assert learner.train_step(make_micro_batches(recipe)).isfinite().all()


@pytest.mark.usefixtures("_small_check")
def test_a_study_records_and_reports_a_failed_check(monkeypatch, tmp_path):
    monkeypatch.setattr(layout, "compile_token_block", fail_compilation)
    result = run_local_study(write_study_file(tmp_path, {"a": {}}))
    assert result.exit_code == 0, result.stderr
    (start,) = json.loads((tmp_path / "out/a/seed-0/run.json").read_text())["starts"]
    assert (start["tuned_path"], start["tuned_path_failure"]) == (False, "RuntimeError: no C compiler")
    assert "a/seed-0 (RuntimeError: no C compiler)" in (tmp_path / "out/report.html").read_text()
