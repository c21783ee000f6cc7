"""The code that only a GPU takes, on the meta device: it has shapes but no values, so reading one back fails."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tabjepa.model import attention
from tabjepa.model.kernel import regression
from tabjepa.study.loading import load_study
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.flops import count_step_flops
from tabjepa.training.learner import Learner
from tests.support.helpers import SINGLE_PROCESS, load_bundled_recipe, make_micro_batches, make_network, make_steps
from tests.support.processes import REPOSITORY_ROOT
from tests.support.stock_replica import build_stock_learner

META = torch.device("meta")
aten = torch.ops.aten


class ForbidSynchronization(TorchDispatchMode):
    """Fails on the operations that wait for a GPU, but that the meta device accepts."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert operation.overloadpacket not in (aten.cholesky_inverse, aten._linalg_check_errors)
        if operation.overloadpacket is aten._to_copy and args[0].is_cpu and kwargs.get("device") == META:
            assert kwargs.get("non_blocking")
        return operation(*args, **kwargs)


def shrink_recipe(recipe):
    prior = {"name": "scm", "version": 2, "rows": (64, 64), "features": (4, 4), "batch_size": 2}
    model = {"layers": 1, "predictor_layers": min(1, recipe.model.predictor_layers)}
    changes = {"prior": recipe.prior.model_copy(update=prior), "model": recipe.model.model_copy(update=model)}
    return recipe.model_copy(update=changes | {"precision": "bf16"})


def test_no_step_of_a_bundled_arm_makes_the_host_wait():
    study_files = [file for file in sorted(REPOSITORY_ROOT.glob("jobs/**/*.yaml")) if file.parent.name != "two-cores"]
    checked_variants = []
    for recipe in [shrink_recipe(recipe) for file in study_files for recipe in load_study(file).arms.values()]:
        variant = (recipe.model, recipe.objective, recipe.optimizer.name, recipe.probe.is_set)
        if variant in checked_variants:
            continue
        checked_variants.append(variant)
        learner = Learner(recipe, 0, DistributedContext(META), make_network(recipe) if recipe.probe.is_set else None)
        batches = make_micro_batches(recipe, policy=recipe.masking.policies[0])
        with ForbidSynchronization():
            assert learner.train_step(batches).is_meta
            assert count_step_flops(learner, batches)[1] > 0
    assert len(checked_variants) > 20
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_inverse_without_a_check_is_the_same_and_a_singular_system_gives_nan():
    points = torch.randn(2, 5, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    system = points @ points.mT
    assert torch.allclose(regression._invert_cholesky_unchecked(torch.linalg.cholesky(system)), system.inverse())
    system[1] = 0
    assert regression._invert_positive_definite(system).isnan().all(dim=(1, 2)).tolist() == [False, True]


def test_attention_in_fp64_holds_a_bounded_number_of_scores(monkeypatch):
    sequences = []
    monkeypatch.setattr(attention, "_attend_fused", lambda query, *_: sequences.append(len(query)) or query)
    cells = torch.empty(100, 4, 2048, 8, dtype=torch.float64, device=META)
    attention.compute_chunked_attention(cells, cells, cells)
    assert (sum(sequences), max(sequences) * 4 * 2048**2) == (100, attention.MAX_STORED_SCORE_COUNT)


def test_the_attention_bias_is_contiguous_and_blocks_no_query_entirely(monkeypatch):
    biases = []
    monkeypatch.setattr(attention, "_attend_fused", lambda query, key, value, bias: biases.append(bias) or query)
    cells = torch.ones(3, 2, 4, 8)
    is_key = torch.tensor([[False, True, True]] + 3 * [[False, False, True]]).T  # strided, as one table's columns are
    output = attention.compute_chunked_attention(cells, cells, cells, is_key)
    (bias,) = biases
    assert bias.is_contiguous()
    assert (bias == 0).sum(dim=-1).flatten().tolist() == [4, 1, 4]
    assert output.flatten(1).any(dim=1).tolist() == [False, True, True]


@pytest.mark.parametrize("arm", ["ds", "jepa"])
def test_the_benchmarks_stock_modules_compute_the_replicas_gradient(arm):
    model = {"width": 16, "heads": 2, "layers": 2}
    prior = {"rows": [20, 20], "features": [3, 3]}
    recipe = load_bundled_recipe("replica", arm, model=model, prior=prior, precision="fp32")
    (batches,) = make_steps(recipe, 1)
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    stock_learner = build_stock_learner(recipe, SINGLE_PROCESS)
    learner.accumulate_gradient(batches)
    stock_learner.accumulate_gradient(batches)
    assert isinstance(stock_learner.network.encoder.stack.blocks[0].column, torch.nn.MultiheadAttention)
    assert (stock_learner.gradient - learner.gradient).norm() < 1e-5 * learner.gradient.norm()
