"""Training on a real GPU, with compiled blocks."""

import json

import pytest
import torch

from tabjepa.model.attention import compute_chunked_attention
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.flops import count_step_flops
from tabjepa.training.learner import Learner
from tabjepa.training.tuned_path import enable_tuned_path
from tests.support.helpers import (
    JEPA_SETTINGS,
    count_graphs,
    load_bundled_recipe,
    make_steps,
    run_local_study,
    write_study_file,
)

pytestmark = pytest.mark.gpu
GPU = DistributedContext(torch.device("cuda"))


def compute_gradient(learner, batches):
    learner.accumulate_gradient(batches)
    return learner.gradient.clone()


@pytest.mark.parametrize("table_count", [1, 3])
def test_plain_attention_has_finite_gradients_and_a_fused_kernel_where_a_query_has_no_key(table_count):
    qkv = torch.randn(3, table_count, 8, 64, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    is_key = (torch.rand(64, 2 * table_count, device="cuda") < 0.5).T[::2]
    is_key[0] = False
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        output = compute_chunked_attention(*qkv, is_key)
    output.sum().backward()
    assert not output[0].any()
    assert qkv.grad.isfinite().all()


@pytest.mark.parametrize("study", ["replica", "paper"])
def test_real_steps_are_accurate_repeatable_compiled_once_and_never_wait(study):
    recipe = load_bundled_recipe(study, "jepa", masking={"warmup_steps": 10})
    steps = list(make_steps(recipe, 100))
    learner = Learner(recipe, 0, GPU)
    with count_graphs() as counts:
        assert enable_tuned_path(learner) is None
        assert learner.is_tuned
        expected = compute_gradient(Learner(recipe.model_copy(update={"precision": "fp32"}), 0, GPU), steps[20])
        actual = compute_gradient(learner, steps[20])
        assert (actual - expected).norm() < 0.03 * expected.norm()
        assert torch.equal(actual, compute_gradient(learner, steps[20]))
        torch.cuda.set_sync_debug_mode("error")
        try:
            metrics = [learner.train_step(batches) for batches in steps]
            metrics.append(count_step_flops(learner, steps[0])[0])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(metrics).isfinite().all()
    assert counts == {"graphs": 4, "graph_breaks": 0}


def test_a_study_takes_the_tuned_path_by_default_and_ends_as_on_the_cpu(tmp_path):
    file = write_study_file(
        tmp_path, {"gpu": {}, "cpu": {"compute.device": "cpu"}}, JEPA_SETTINGS, stop={"max_steps": 24}
    )
    result = run_local_study(file)
    assert result.exit_code == 0, result.stderr
    assert "plain path" not in result.stderr
    gpu, cpu = (json.loads((tmp_path / f"out/{arm}/seed-0/result.json").read_text()) for arm in ("gpu", "cpu"))
    assert gpu["value_mse"] == pytest.approx(cpu["value_mse"], rel=1e-3)
    assert json.loads((tmp_path / "out/gpu/seed-0/run.json").read_text())["starts"][0]["tuned_path"]
