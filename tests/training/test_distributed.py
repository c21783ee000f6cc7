"""Workers in real gloo processes: their initial weights, and loss terms that return a count."""

import multiprocessing
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed

from tabjepa.components.spec import collect_resources
from tabjepa.prior.sampling import BatchKey, make_batch
from tabjepa.randomness import Stream
from tabjepa.telemetry import LOOPBACK_VARIABLES
from tabjepa.training.batches import mask_batch
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.learner import Learner
from tests.support.helpers import JEPA_SETTINGS, SINGLE_PROCESS, make_tiny_recipe

CUSTOM_COMPONENTS = '''
import numpy as np
import torch
from tabjepa.model.transformer.network import Transformer

def sample_from_numpy(*shape):
    return torch.from_numpy(np.random.normal(0, 0.1, shape)).float()

class NumpyNetwork(Transformer):
    def __init__(self, settings):
        super().__init__(settings)
        for parameter in self.parameters():
            parameter.data += sample_from_numpy(*parameter.shape)

class NumpyTerm(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.weight = torch.nn.Parameter(sample_from_numpy(network.settings.width, 2))
        self.register_buffer("offset", sample_from_numpy(2, 2)[:, 0], persistent=False)
        self.register_buffer("ones", torch.ones(1).expand(2), persistent=False)

    def forward(self, batch):
        return (batch.latents @ self.weight + self.offset).square() @ self.ones

def count_sometimes(batch):
    """Return a count at step 2, and otherwise a loss for each cell."""
    errors = (batch.predictions - batch.truth).square()
    return (errors.sum(), 2 * len(errors)) if batch.step == 2 else errors

def count_by_table(batch):
    """Return a count only for tables with an odd number of hidden cells."""
    errors = (batch.predictions - batch.truth).abs()
    return (errors.sum(), 2 * len(errors)) if len(errors) % 2 else errors
'''
WORKER_COUNT = 2
STEP_COUNT = 3


def make_recipe(path, batch_size):
    terms = {
        name: {"name": f"{path}:{name}", "weight": 1} for name in ("NumpyTerm", "count_sometimes", "count_by_table")
    }
    return make_tiny_recipe(
        JEPA_SETTINGS,
        prior={"batch_size": batch_size},
        model={"name": f"{path}:NumpyNetwork"},
        objective={"terms": {name.lower(): term for name, term in terms.items()}},
        compute={"micro_batch_cells": 1},
    )


def copy_tensors(learner):
    named_tensors = [*learner.root_module.named_parameters(), *learner.root_module.named_buffers()]
    return {name: tensor.detach().clone() for name, tensor in named_tensors}


def train_steps(recipe, context):
    """Return the tensors at the start and at the end, and each step's metrics. NumPy's seed is the rank."""
    np.random.seed(context.rank)
    learner = Learner(recipe, 0, context)
    result = {"initial": copy_tensors(learner), "metrics": []}
    for step in range(1, STEP_COUNT + 1):
        tables = make_batch(BatchKey(recipe.prior, Stream(0), step))
        positions = context.get_shard_indices(len(tables))
        batches = mask_batch(tables, positions, Stream(0), step, "cells", recipe.masking, recipe)
        result["metrics"].append(learner.read_metrics(learner.train_step(batches)))
    return result | {"final": copy_tensors(learner)}


def run_worker(rank, directory, recipes, resources):
    resources.register_in_process()
    torch.set_num_threads(1)
    address = (directory / "rendezvous").as_uri()
    distributed.init_process_group("gloo", address, timedelta(seconds=60), WORKER_COUNT, rank)
    for batch_size, recipe in recipes.items():
        result = train_steps(recipe, DistributedContext(torch.device("cpu"), rank, WORKER_COUNT))
        torch.save(result, directory / f"{batch_size}-{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By batch size, the results of a single worker and then of each rank. With one table, rank 1 has none."""
    directory = tmp_path_factory.mktemp("collectives")
    (directory / "components.py").write_text(CUSTOM_COMPONENTS)
    recipes = {batch_size: make_recipe(directory / "components.py", batch_size) for batch_size in (3, 1)}
    resources = collect_resources(recipes)
    spawn = multiprocessing.get_context("spawn")
    workers = [
        spawn.Process(target=run_worker, args=(rank, directory, recipes, resources)) for rank in range(WORKER_COUNT)
    ]
    with mock.patch.dict("os.environ", LOOPBACK_VARIABLES):
        for worker in workers:
            worker.start()
    for worker in workers:
        worker.join(180)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * WORKER_COUNT
    return {
        size: [
            train_steps(recipe, SINGLE_PROCESS),
            *(torch.load(directory / f"{size}-{rank}.pt") for rank in range(WORKER_COUNT)),
        ]
        for size, recipe in recipes.items()
    }


def test_all_ranks_start_from_rank_zero_tensors(results):
    single, *ranks = results[3]
    assert any("target_encoder" in name for name in single["initial"])
    for result in ranks:
        torch.testing.assert_close(result["initial"], single["initial"], rtol=0, atol=0)


@pytest.mark.parametrize("batch_size", [3, 1])
def test_terms_counted_on_some_ranks_or_steps_match_single_worker(results, batch_size):
    single, first, second = results[batch_size]
    torch.testing.assert_close(first["final"], second["final"], rtol=0, atol=0)
    assert first["metrics"] == second["metrics"]
    for metrics, expected in zip(first["metrics"], single["metrics"], strict=True):
        assert metrics == pytest.approx(expected, rel=1e-4)


def test_term_without_count_is_reported_after_step_with_count(results):
    single, *_ = results[3]
    assert single["metrics"][2]["count_sometimes_loss"] > 0


def test_built_in_terms_add_no_collective():
    context = DistributedContext(torch.device("cpu"), 0, WORKER_COUNT)
    with mock.patch.object(distributed, "broadcast"):
        learner = Learner(make_tiny_recipe(JEPA_SETTINGS), 0, context)
    assert not learner.counted_term_sums
