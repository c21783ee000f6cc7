"""The `replica` recipe and protocol, against the behavior of the authors' code and the results that they recorded."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tabjepa import TabJEPAClassifier, TabJEPAImputer
from tabjepa.evaluation import replica
from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.models import load_model
from tabjepa.evaluation.protocols import score_dataset
from tabjepa.evaluation.published import load_published_scores
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tabjepa.evaluation.suites import load_suite
from tabjepa.model.context import Context
from tabjepa.model.inputs import ROW_FIELDS, get_hidden_indices
from tabjepa.prior.sampling import BatchKey, make_batch, make_table
from tabjepa.randomness import Stream
from tabjepa.study.loading import load_study
from tabjepa.training.learner import Learner
from tabjepa.training.model_size import count_parameters
from tabjepa.training.objectives.embedding_statistics import EmbeddingStatistics
from tests.support.helpers import EXAMPLES_DIRECTORY, SINGLE_PROCESS, make_micro_batches, make_network, run_cli
from tests.support.processes import REPOSITORY_ROOT

JOBS_DIRECTORY = REPOSITORY_ROOT / "jobs"
ARMS = ["ds", "jepa", "predictor-read"]
CLS_COLUMN_COUNT = 4
HEAD_COUNT = 2
COMMON_OVERRIDES = [
    "prior={name: scm, rows: [24, 64], features: [1, 5], missing_share: 0.8, batch_size: 2}",
    f"model={{width: 16, layers: 2, heads: {HEAD_COUNT}, mlp_ratio: 2}}",
    "precision=fp32",
    "compute={threads: 1, prefetch: 2}",
]
SMALL_OVERRIDES = [*COMMON_OVERRIDES, "arms.jepa.model.predictor_layers=1"]


def load_small_recipe(arm, *overrides):
    return load_study(JOBS_DIRECTORY / "replica.yaml", [*SMALL_OVERRIDES, *overrides]).arms[arm]


def apply_reference_row_attention(block, x, is_blocked):
    """Attend within the rows of one table `x` [R, C, D], with complex numbers for the rotary positions."""
    query, key, value = block.row.qkv(x).unflatten(-1, (3, HEAD_COUNT, -1)).unbind(2)  # [R, C, heads, d]
    _, column_count, _, head_width = query.shape
    angles = torch.arange(column_count)[:, None, None] / 10_000 ** (torch.arange(0, head_width, 2) / head_width)

    def rotate_pairs(vectors):
        return torch.view_as_complex(vectors.unflatten(-1, (-1, 2)).contiguous()) * torch.exp(1j * angles)

    scores = torch.einsum("rihd,rjhd->rhij", rotate_pairs(query), rotate_pairs(key).conj()).real / head_width**0.5
    if is_blocked is not None:
        is_masked = is_blocked[:, None, :] & ~torch.eye(column_count, dtype=bool)
        scores = scores.masked_fill(is_masked[:, None], -torch.inf)
    return block.row.out(torch.einsum("rhij,rjhd->rihd", scores.softmax(-1), value).flatten(2))


def apply_reference_block(block, x, is_blocked, context_rows, pre_norm=False):
    column_attention = nn.MultiheadAttention(x.shape[-1], HEAD_COUNT)
    column_attention.in_proj_weight = block.column.qkv.weight
    column_attention.in_proj_bias = block.column.qkv.bias
    column_attention.out_proj = block.column.out
    sublayers = (
        lambda x: apply_reference_row_attention(block, x, is_blocked),
        lambda x: column_attention(x, x[:context_rows], x[:context_rows])[0],
        block.mlp,
    )
    for sublayer, norm in zip(sublayers, block.norms, strict=True):
        x = x + sublayer(norm(x)) if pre_norm else norm(x + sublayer(x))
    return x


def apply_reference_encoder(encoder, values, is_absent, is_restricted, context_rows, pre_norm=False):
    x = torch.where(is_absent[..., None], encoder.unseen, encoder.embedding(values[..., None]))
    x = torch.cat([encoder.cls_embedding.expand(len(x), -1, -1), x], dim=1)
    is_blocked = functional.pad(is_absent, (CLS_COLUMN_COUNT, 0)) if is_restricted else None
    for block in encoder.stack.blocks:
        x = apply_reference_block(block, x, is_blocked, context_rows, pre_norm)
    x = x[:, CLS_COLUMN_COUNT:]
    return functional.layer_norm(x, x.shape[-1:]) if pre_norm else x


def compute_reference_losses(learner, cells, arm):
    """Compute each mean loss one table at a time, as the authors' code does."""
    network = learner.network
    context_rows = cells.context_rows
    losses = defaultdict(list)
    for values, hidden, missing in zip(cells.values, cells.hidden, cells.missing, strict=True):
        is_absent = hidden | missing
        embeddings = apply_reference_encoder(network.encoder, values, is_absent, arm != "ds", context_rows)
        head_input = embeddings
        if arm != "ds":
            (block,) = network.predictor.stack.blocks
            tokens = torch.where(is_absent[..., None], network.predictor.token, embeddings)
            predicted = network.predictor.out(apply_reference_block(block, tokens, None, context_rows))
            target_encoder = learner.objective.terms["latent"].target_encoder
            full = apply_reference_encoder(target_encoder, values, torch.zeros_like(is_absent), False, context_rows)
            masked = apply_reference_encoder(target_encoder, values, is_absent, False, context_rows)
            residuals = predicted - functional.layer_norm(full - masked, full.shape[-1:])
            losses["latent_loss"].append(residuals[hidden].square().mean(dim=1))
            if arm == "predictor-read":
                head_input = predicted
        true_bins = torch.bucketize(values[hidden].clamp(-2.999, 2.999), torch.linspace(-3, 3, 31), right=True)
        losses["value_loss"].append(
            functional.cross_entropy(network.head(head_input[hidden]), true_bins, reduction="none")
        )
    return {name: torch.cat(table_losses).mean() for name, table_losses in losses.items()}


def test_parameter_counts_match_the_authors():
    plan = run_cli("plan", "replica").stdout
    assert "6,618,400" in plan
    assert "10,898,208" in plan
    assert count_parameters(load_study(EXAMPLES_DIRECTORY / "p2_anycell.yaml").arms["ds"])[1] == 361_760
    recipe = load_small_recipe("jepa")
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    assert sum(parameter.numel() for parameter in learner.parameters) == count_parameters(recipe)[1]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03)])
@pytest.mark.parametrize("arm", ARMS)
def test_losses_and_gradients_match_reference_implementation(arm, precision, tolerance):
    overrides = [f"precision={precision}", "prior.missing_share=1", f"compute.recompute={precision == 'bf16'}"]
    recipe = load_small_recipe(arm, *overrides)
    learner = Learner(recipe, 0, SINGLE_PROCESS)
    learner.train_step(make_micro_batches(recipe, 1, "query_cells"))
    (batch,) = make_micro_batches(recipe, 3, "query_cells")
    assert batch.cells.missing.any()
    losses = compute_reference_losses(learner, batch.cells, arm)
    gradients = torch.autograd.grad(sum(losses.values()), learner.parameters)
    expected = {name: loss.item() for name, loss in losses.items()}
    expected["gradient_norm"] = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    assert learner.read_metrics(learner.train_step([batch])) == pytest.approx(expected, rel=tolerance)


def test_pre_norm_matches_reference_implementation():
    recipe = load_small_recipe("jepa", "model.args={pre_norm: true}")
    network = make_network(recipe)
    (batch,) = make_micro_batches(recipe, 3, "query_cells")
    cells = batch.cells
    expected = [
        apply_reference_encoder(network.encoder, values, is_absent, True, cells.context_rows, pre_norm=True)
        for values, is_absent in zip(cells.values, cells.hidden | cells.missing, strict=True)
    ]
    torch.testing.assert_close(network.latents(cells, batch.read), torch.stack(expected).flatten(0, 2)[batch.read])


@pytest.mark.parametrize("arm", ARMS)
def test_cached_context_matches_single_pass(arm):
    recipe = load_small_recipe(arm)
    network = make_network(recipe).eval()
    (batch,) = make_micro_batches(recipe, 3, "query_cells")
    context = Context()
    for rows in (slice(batch.cells.context_rows), slice(batch.cells.context_rows, None)):
        row_fields = {name: getattr(batch.cells, name)[:, rows] for name in ROW_FIELDS}
        cells = replace(batch.cells, **row_fields, context_rows=None)
        logits = network(cells, get_hidden_indices(cells), context)
    torch.testing.assert_close(logits, network(batch.cells, batch.read))


@settings(max_examples=30)
@given(step=st.integers(1, 999), policy=st.sampled_from(["cells", "column", "columns", "blocks"]))
def test_policies_hide_only_query_rows_and_context_rows_set_the_scale(step, policy):
    (batch,) = make_micro_batches(load_small_recipe("jepa", "prior.missing_share=0"), step, f"query_{policy}")
    cells = batch.cells
    context_rows = cells.context_rows
    _, row_count, column_count = cells.values.shape
    query_row_count = row_count - context_rows
    assert max(8, int(0.3 * row_count)) <= context_rows <= min(0.9 * row_count, row_count - 2)
    assert not cells.hidden[:, :context_rows].any()
    assert cells.values[:, :context_rows].mean(dim=1).abs().max() < 1e-4
    for hidden in cells.hidden[:, context_rows:]:
        hidden_row_count = int(hidden.any(dim=1).sum())
        hidden_column_count = int(hidden.any(dim=0).sum())
        assert hidden_row_count == (query_row_count // 2 if policy == "blocks" else query_row_count)
        if policy != "cells":
            assert hidden.sum() == hidden_row_count * hidden_column_count
            assert hidden_column_count <= (1 if policy == "column" else column_count - 1)


def test_cell_mask_rate_is_drawn_once_per_batch():
    recipe = load_small_recipe("ds", "prior={rows: [512, 512], features: [40, 40], missing_share: 0}")
    batches = [make_micro_batches(recipe, step, "query_cells")[0].cells for step in range(30)]
    rates = torch.stack([cells.hidden[:, cells.context_rows :].float().mean(dim=(1, 2)) for cells in batches])
    assert 0.14 < rates.min() < 0.2 < 0.45 < rates.max() < 0.52
    assert rates.diff(dim=1).abs().max() < 0.04


def test_batch_has_one_shape_with_log_uniform_rows_and_shuffled_label():
    shapes = "prior={rows: [16, 256], features: [3, 8], max_cells: 1024, classification_share: 1, missing_share: 1}"
    prior = load_small_recipe("ds", shapes, "prior.max_missing_rate=0.9").prior
    batches = [make_batch(BatchKey(prior, Stream(0), step)) for step in range(200)]
    for first, second in batches:
        assert first.values.shape == second.values.shape
        assert first.values.size <= 1024
        assert not first.class_count
    assert np.median([len(first.values) for first, _ in batches]) == pytest.approx(64, rel=0.25)
    # The label is the only column that never has missing cells.
    complete_columns = [np.flatnonzero(~np.isnan(first.values).any(axis=0)) for first, _ in batches]
    assert {int(columns[0]) for columns in complete_columns if len(columns) == 1} >= set(range(7))
    np.testing.assert_array_equal(make_table(BatchKey(prior, Stream(0), 7), 1).values, batches[7][1].values)


def test_tables_of_varying_width_are_cropped_to_one_shape():
    prior = load_small_recipe("ds", "prior={name: graph, rows: [32, 32], features: [12, 12], batch_size: 4}").prior
    for step in range(3):
        assert len({table.values.shape for table in make_batch(BatchKey(prior, Stream(0), step))}) == 1


def test_bin_probability_is_assigned_to_nearest_class():
    network = make_network(load_small_recipe("ds"))
    values = np.array([[0.0, 0], [0, 0], [0, 1], [0, 2]])
    hidden = np.zeros(values.shape, dtype=bool)
    cells = network.scale.of(values, hidden).cells(values, hidden, 3, np.zeros((2, 16), np.float32), network.settings)
    # The standardized ids are -0.90, 0.30 and 1.51, which are nearest to 14, 7 and 11 of the centers -3.1, -2.9, ...
    assert network.bins.class_probabilities(torch.zeros(1, 32), cells, 3)[0].tolist() == [14 / 32, 7 / 32, 11 / 32]


def test_centered_effective_rank_ignores_the_mean():
    embeddings = np.random.default_rng(0).standard_normal((50, 6)) + 30
    statistics = EmbeddingStatistics(6, SINGLE_PROCESS.device)
    statistics.add_embeddings(torch.from_numpy(embeddings))
    singular_values = np.linalg.svd(embeddings - embeddings.mean(axis=0), compute_uv=False)
    fractions = singular_values / singular_values.sum()
    entropy = -(fractions * np.log(fractions)).sum()
    assert statistics.compute_effective_rank() < 2 < statistics.compute_effective_rank(centered=True)
    assert statistics.compute_effective_rank(centered=True) == pytest.approx(np.exp(entropy))


@pytest.mark.parametrize(("baseline", "recorded_score"), [("linear", 0.9567), ("histgb", 0.9591)])
def test_protocol_reproduces_recorded_baseline_scores(baseline, recorded_score):
    dataset = next(dataset for dataset in load_suite("builtin") if dataset.name == "breast_cancer")
    scores = score_dataset(load_model(baseline, "replica"), dataset, ProtocolSettings(protocol="replica"))
    assert round(scores["score"], 4) == recorded_score
    published_scores = load_published_scores(baseline).set_index("dataset")["score"]
    assert published_scores["wdbc"] == pytest.approx(recorded_score, abs=5e-4)


def test_protocol_encodes_categories_by_first_appearance_and_few_target_values_as_classes():
    frame = pd.DataFrame({"category": ["z", "a", None, "z"] * 2, "size": [1, np.nan, 2, 9] * 2})
    dataset = Dataset("", "", "", "regression", lambda: (frame, pd.Series([7, 5] * 4)))
    features, target, task = replica.encode_dataset(dataset)
    assert features[:4].tolist() == [[0, 1], [1, 2], [-1, 2], [0, 9]]
    assert list(target[:2]) == [0, 1]
    assert task == "classification"


def test_study_uses_replica_protocol_plots_recorded_curves_and_gives_estimators(tmp_path):
    overrides = [
        *SMALL_OVERRIDES,
        *(f"arms.{arm}.stop.max_steps=2" for arm in ARMS),
        *(f"arms.{arm}.validation.batches=1" for arm in ARMS),
        "prior.name=graph",
        "scoring={suite: builtin, rows: 16, test_rows: 8, features: 2, splits: 1, baselines: []}",
    ]
    result = run_cli("run", "replica", "--local", "--out", tmp_path, *(f"--set={override}" for override in overrides))
    assert result.exit_code == 0, result.stderr
    assert "protocol replica" in result.stdout
    assert (tmp_path / "_report/figure-recorded.pdf").exists()
    checkpoint = tmp_path / "jepa/seed-0/final"
    X = np.random.default_rng(0).standard_normal((30, 3))
    probabilities = TabJEPAClassifier(checkpoint).fit(X, X[:, 0] > 0).predict_proba(X)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    imputer = TabJEPAImputer(checkpoint, method="latent", rounds=2)
    assert np.isfinite(imputer.fit_transform(np.where(X > 1, np.nan, X))).all()


@pytest.mark.parametrize("file_name", sorted(file.name for file in (JOBS_DIRECTORY / "replica").iterdir()))
def test_replica_variant_of_study_has_same_arms_with_distinct_losses(file_name):
    paper_study = load_study(JOBS_DIRECTORY / file_name)
    study = load_study(JOBS_DIRECTORY / "replica" / file_name, COMMON_OVERRIDES)
    assert set(study.arms) == set(paper_study.arms)
    assert study.settings.contrast == paper_study.settings.contrast
    distinct_metrics = set()
    for recipe in study.arms.values():
        assert recipe.model.name == "replica"
        assert all(policy.startswith("query_") for policy in recipe.masking.policies)
        initial_network = make_network(study.arms[recipe.probe.arm]) if recipe.probe.arm else None
        learner = Learner(recipe, 0, SINGLE_PROCESS, initial_network)
        metrics = learner.read_metrics(learner.train_step(make_micro_batches(recipe, 3, "query_cells")))
        distinct_metrics.add(tuple(metrics.values()))
    min_distinct_count = {"ablations.yaml": 4, "two-stage.yaml": 3}.get(file_name, len(study.arms) - 1)
    assert len(distinct_metrics) >= min_distinct_count
