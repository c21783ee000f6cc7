"""The transformer's information flow, and its agreement with torch's standard modules."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tabjepa.model import attention
from tabjepa.model.inputs import ROW_FIELDS, Scale, get_hidden_indices, sample_column_codes
from tabjepa.model.transformer import blocks
from tabjepa.prior.sampling import BatchKey, make_table
from tabjepa.randomness import Stream
from tabjepa.training.masking import sample_mask
from tests.support.helpers import JEPA_SETTINGS, make_micro_batches, make_network, make_tiny_recipe
from tests.support.stock_transformer import StockStack

MODEL_VARIANTS = [
    {},
    {"class_labels": "value"},
    {"head_reads": "predictor"},
    {"head_reads": "predictor", "context_split": False},
    {"head_reads": "predictor", "mask_tokens": False, "row_summary": False},
]


def make_cells(values, hidden, class_count, settings):
    codes = sample_column_codes(np.random.default_rng(0), values.shape[1], settings.code_width)
    return Scale.of(values, hidden).cells(values, hidden, class_count, codes, settings)


def compute_relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@given(
    variant=st.sampled_from(MODEL_VARIANTS), step=st.integers(0, 999), policy=st.sampled_from(["cells", "rectangles"])
)
def test_hidden_values_do_not_affect_predictions(variant, step, policy):
    recipe = make_tiny_recipe(JEPA_SETTINGS, model=variant)
    network = make_network(recipe)
    table = make_table(BatchKey(recipe.prior, Stream(0), step), 0)
    rng = np.random.default_rng(step)
    hidden = sample_mask(rng, policy, np.isnan(table.values), recipe.masking)
    changed_values = np.where(hidden, 1e6 * rng.standard_normal(hidden.shape), table.values).astype(np.float32)
    if table.class_count:
        changed_values[:, -1] = (table.values[:, -1] + hidden[:, -1]) % table.class_count
    original = make_cells(table.values, hidden, table.class_count, recipe.model)
    changed = make_cells(changed_values, hidden, table.class_count, recipe.model)
    indices = get_hidden_indices(original)
    assert not torch.equal(original.values, changed.values)
    assert torch.equal(network(original, indices), network(changed, indices))
    assert torch.equal(network.predict_latents(original, indices), network.predict_latents(changed, indices))


def test_visible_values_affect_embeddings_and_missing_differs_from_hidden():
    recipe = make_tiny_recipe()
    encoder = make_network(recipe).encoder
    (batch,) = make_micro_batches(recipe)
    cells = batch.cells
    first_index = batch.read[:1]
    shifted = replace(cells, values=cells.values + 0.5 * ~cells.hidden)
    hidden_as_missing = replace(cells.unmasked(), missing=cells.missing | cells.hidden)
    for changed in (shifted, hidden_as_missing):
        assert not torch.allclose(encoder(cells, first_index), encoder(changed, first_index))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mask_tokens", [True, False])
def test_predictor_attends_to_hidden_cells_only_without_mask_tokens(dtype, mask_tokens):
    recipe = make_tiny_recipe(JEPA_SETTINGS, model={"mask_tokens": mask_tokens})
    predictor = make_network(recipe).predictor
    (batch,) = make_micro_batches(recipe)
    hidden = batch.cells.hidden.clone()
    hidden[0, 0] = True  # a row with no visible cell
    cells = replace(batch.cells, hidden=hidden)
    stack_inputs = []
    predictor.stack.register_forward_pre_hook(lambda _, arguments: stack_inputs.append(arguments[0]))
    embeddings = torch.randn(*hidden.shape, recipe.model.width, generator=torch.Generator().manual_seed(0))
    predicted = predictor(embeddings.to(dtype).requires_grad_(), cells, get_hidden_indices(cells))
    (gradient,) = torch.autograd.grad(predicted[0].square().sum(), stack_inputs)
    has_gradient = gradient.abs().sum(dim=-1) > 0
    assert has_gradient[~hidden].any()
    assert (has_gradient[hidden].sum() == 1) == mask_tokens  # only the predicted cell itself


def test_predictor_input_attends_to_visible_cells_only():
    recipe = make_tiny_recipe(JEPA_SETTINGS)
    network = make_network(recipe)
    (batch,) = make_micro_batches(recipe)
    hidden = batch.cells.hidden
    predicted = network.predict_latents(batch.cells, batch.read)
    visible_embeddings = network.encoder(batch.cells)[~hidden]
    noise = 5 * torch.randn(recipe.model.width, generator=torch.Generator().manual_seed(0))
    network.encoder.embedding.register_forward_hook(lambda _, __, x: x + hidden[..., None] * noise)
    assert torch.equal(network.predict_latents(batch.cells, batch.read), predicted)
    assert not torch.allclose(network.encoder(batch.cells)[~hidden], visible_embeddings)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize("visible_only", [False, True])
@pytest.mark.parametrize("is_memory_limited", [False, True])
def test_outputs_and_gradients_match_standard_modules(monkeypatch, dtype, tolerance, visible_only, is_memory_limited):
    if is_memory_limited:
        monkeypatch.setattr(attention, "MATMUL_CHUNK_SCORE_COUNT", 3000)
        monkeypatch.setattr(attention, "MAX_STORED_SCORE_COUNT", 1)
        monkeypatch.setattr(attention, "MAX_FUSED_BATCH_SIZE", 5)
    recipe = make_tiny_recipe(model={"width": 64, "heads": 4}, prior={"rows": [40, 40], "features": [7, 7]})
    (batch,) = make_micro_batches(recipe)
    network = make_network(recipe)
    reference = copy.deepcopy(network)
    reference.encoder.stack = StockStack(reference.encoder.stack)
    network.compute_in(dtype, recompute=is_memory_limited)

    def encode_and_backpropagate(network):
        embeddings = network.encoder(batch.cells, batch.read, visible_only=visible_only)
        logits = network.head(embeddings, batch.cells, batch.read)
        torch.nn.functional.cross_entropy(logits, network.bins.true_bins(batch.cells, batch.read)).backward()
        return embeddings.detach()

    assert compute_relative_error(encode_and_backpropagate(network), encode_and_backpropagate(reference)) < tolerance
    block = network.encoder.stack.blocks[0]
    reference_block = reference.encoder.stack.blocks[0]
    assert compute_relative_error(block.row.qkv.weight.grad, reference_block.row.in_proj_weight.grad) < tolerance
    assert compute_relative_error(block.column.qkv.weight.grad, reference_block.column.in_proj_weight.grad) < tolerance
    assert compute_relative_error(block.expand.weight.grad, reference_block.mlp[0].weight.grad) < tolerance


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 5)),
    query_fraction=st.sampled_from([0, 0.05, 0.3, 2]),
    has_key_mask=st.booleans(),
    seed=st.integers(0, 99),
)
def test_querying_some_cells_matches_computing_all_cells(shape, query_fraction, has_key_mask, seed):
    recipe = make_tiny_recipe()
    stack = make_network(recipe).encoder.stack.double()
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(*shape, recipe.model.width, generator=generator, dtype=torch.float64, requires_grad=True)
    is_key = torch.rand(shape, generator=generator) < 0.7 if has_key_mask else None
    # The indices are unordered and may repeat, as those of feature groups do.
    cell_count = math.prod(shape)
    query_indices = torch.randint(cell_count, [int(query_fraction * cell_count)], generator=generator)
    results = []
    for output in (stack(x, is_key, query_indices=query_indices), stack(x, is_key).flatten(0, 2)[query_indices]):
        results.append([output, *torch.autograd.grad(output.sin().sum(), [x, *stack.parameters()])])
    torch.testing.assert_close(*results)


def test_last_column_attention_computes_only_packed_queries(monkeypatch):
    query_lengths = []

    def record_query_length(query, *arguments):
        query_lengths.append(query.shape[2])
        return attention.compute_chunked_attention(query, *arguments)

    monkeypatch.setattr(blocks, "compute_chunked_attention", record_query_length)
    recipe = make_tiny_recipe(model={"layers": 2})
    stack = make_network(recipe).encoder.stack
    stack(torch.ones(2, 100, 3, recipe.model.width), query_indices=torch.arange(0, 600, 10))
    assert query_lengths == [3, 100, 3, 16]


@given(head_count=st.integers(1, 16), length=st.integers(1, 65_536), head_width=st.integers(1, 128))
def test_fused_chunks_stay_within_cuda_limits(head_count, length, head_width):
    chunk_size = attention.compute_fused_chunk_size(head_count, length, head_width)
    assert 1 <= chunk_size <= 65_535
    assert chunk_size * head_count * (length + -length % 128) * max(head_width, 32) < 2**31


def test_encoder_is_equivariant_to_row_order():
    recipe = make_tiny_recipe()
    encoder = make_network(recipe).encoder
    (batch,) = make_micro_batches(recipe)
    flipped = replace(batch.cells, **{name: getattr(batch.cells, name).flip(1) for name in ROW_FIELDS})
    torch.testing.assert_close(encoder(flipped).flip(1), encoder(batch.cells), atol=1e-5, rtol=0)


@given(class_sizes=st.lists(st.sampled_from([1, 2, 30, 900]), min_size=2, max_size=10))
def test_classes_as_values_have_distinct_bins(class_sizes):
    class_count = len(class_sizes)
    labels = np.repeat(np.arange(class_count), class_sizes)
    values = np.column_stack([labels, labels]).astype(np.float32)
    settings = make_tiny_recipe(model={"class_labels": "value"}).model
    bins = make_cells(values, np.zeros(values.shape, bool), class_count, settings).class_bins[0, :class_count]
    assert (bins.diff() > 0).all()
    assert 0 <= bins[0] < bins[-1] < settings.bins


def test_predictor_does_not_change_initial_encoder_and_head():
    ds_weights = make_network(make_tiny_recipe()).state_dict()
    jepa_weights = make_network(make_tiny_recipe(JEPA_SETTINGS)).state_dict()
    assert all(torch.equal(weight, jepa_weights[name]) for name, weight in ds_weights.items())
