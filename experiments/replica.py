"""Compare our results with those that the paper's authors published.

Usage:
    python -m experiments.replica baselines SUITE     the baselines' score on each dataset
    python -m experiments.replica small CHECKPOINT    a checkpoint of examples/p2_anycell.yaml
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.models import load_model
from tabjepa.evaluation.protocols import SplitData, iterate_splits, score_dataset
from tabjepa.evaluation.published import load_published_scores
from tabjepa.evaluation.replica import encode_dataset
from tabjepa.evaluation.scores import KEY_COLUMNS
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tabjepa.evaluation.suites import load_suite
from tabjepa.model.checkpoint import load_checkpoint
from tabjepa.model.inputs import get_hidden_indices
from tabjepa.model.interface import TableNetwork
from tabjepa.prior.sampling import BatchKey, make_batch
from tabjepa.randomness import Stream
from tabjepa.study.loading import load_study
from tabjepa.training.batches import mask_batch
from tabjepa.training.objectives.terms import ForwardPass
from tabjepa.training.recipe import Recipe
from tests.support.processes import REPOSITORY_ROOT

PUBLISHED_MSE_BY_CONTEXT_SIZE = {10: 0.9657, 25: 0.5167, 50: 0.4281, 100: 0.3802}
PUBLISHED_ACCURACY_BY_DATASET = {"iris": 0.9653, "wine": 0.9685, "breast_cancer": 0.9312}
TABLE_COUNT = 320
QUERY_ROW_COUNT = 50
FORWARD_PASS_COUNT = 4
STRICT_TOLERANCE = 0.001
LOOSE_TOLERANCE = 0.01


def compare_baselines(suite: str) -> None:
    """Print how many baseline scores match the published ones, and those that do not."""
    protocol = ProtocolSettings(protocol="replica")
    for name in ("linear", "histgb"):
        model = load_model(name, "replica")
        scores = pd.DataFrame(score_dataset(model, dataset, protocol) for dataset in load_suite(suite))
        pairs = scores.merge(load_published_scores(name), on=KEY_COLUMNS, suffixes=("", "_published"))
        differences = (pairs["score"] - pairs["score_published"]).abs()
        is_match = differences <= STRICT_TOLERANCE
        print(
            f"{name}: {is_match.sum()} of {len(scores)} datasets within {STRICT_TOLERANCE}, "
            f"{(differences <= LOOSE_TOLERANCE).sum()} within {LOOSE_TOLERANCE}"
        )
        print(pairs.loc[~is_match, [*KEY_COLUMNS, "score", "score_published"]].to_string(index=False), flush=True)


def compute_squared_errors(network: TableNetwork, recipe: Recipe, context_row_count: int) -> list[torch.Tensor]:
    """Return the squared errors of the hidden cells in each of TABLE_COUNT held-out tables of the prior."""
    row_count = context_row_count + QUERY_ROW_COUNT
    context_fraction = (context_row_count + 0.5) / row_count  # the half row guards against rounding down
    prior = recipe.prior.model_copy(update={"rows": (row_count, row_count), "batch_size": 1})
    masking = recipe.masking.model_copy(update={"context_share": (context_fraction, context_fraction)})
    stream = Stream(1, held_out=True)
    squared_errors = []
    for step in range(TABLE_COUNT):
        tables = make_batch(BatchKey(prior, stream, step))
        (batch,) = mask_batch(tables, range(1), stream, step, "query_cells", masking, recipe)
        true_values = network.bins.true_values(batch.cells, batch.read, recipe.validation_support)
        predictions = ForwardPass(network, batch.cells, batch.read).predictions
        squared_errors.append((predictions - true_values).square())
    return squared_errors


def compute_split_accuracy(network: TableNetwork, split: SplitData) -> float:
    """Return the accuracy of the mean logits of several forward passes, each with new column codes."""
    context_row_count = len(split.train_features)
    class_count = split.train_target.max() + 1
    features = np.vstack([split.train_features, split.test_features])
    values = np.column_stack([features, np.concatenate([split.train_target, split.test_target])])
    is_hidden = np.zeros(values.shape, dtype=bool)
    is_hidden[context_row_count:, -1] = True
    scale = network.scale.of(values[:context_row_count], is_hidden[:context_row_count])
    logits = []
    for seed in range(FORWARD_PASS_COUNT):
        codes = scale.codes(np.random.default_rng(seed), network.settings)
        cells = scale.cells(values, is_hidden, class_count, codes, network.settings)
        cells = replace(cells, context_rows=context_row_count)
        logits.append(network(cells, get_hidden_indices(cells)))
    probabilities = network.bins.class_probabilities(torch.stack(logits).mean(dim=0), cells, class_count)
    return float(np.mean(probabilities.argmax(dim=1).numpy() == split.test_target))


def compute_dataset_accuracy(network: TableNetwork, dataset: Dataset) -> float:
    """Return the mean accuracy over the splits of the authors' protocol."""
    protocol = ProtocolSettings(protocol="replica", rows=128, features=8, splits=5)
    features, target, task = encode_dataset(dataset)
    accuracies = [
        compute_split_accuracy(network, SplitData.from_indices(features, target, indices, split_index=0))
        for indices in iterate_splits(features, target, task, protocol, is_in_context=True)
    ]
    return float(np.mean(accuracies))


@torch.no_grad()
def compare_small_model(checkpoint: str) -> None:
    """Print the MSE of `checkpoint` on the prior and its accuracy on three datasets, beside the published values."""
    network = load_checkpoint(checkpoint)
    recipe = load_study(REPOSITORY_ROOT / "examples/p2_anycell.yaml").arms["ds"]
    for context_row_count, published_mse in PUBLISHED_MSE_BY_CONTEXT_SIZE.items():
        squared_errors = compute_squared_errors(network, recipe, context_row_count)
        mse = torch.cat(squared_errors).mean()
        standard_error = np.std([errors.mean() for errors in squared_errors]) / TABLE_COUNT**0.5
        print(f"{context_row_count} context rows: MSE {mse:.3f} ± {standard_error:.3f}, published {published_mse:.3f}")
    for dataset in load_suite("builtin"):
        if dataset.name in PUBLISHED_ACCURACY_BY_DATASET:
            accuracy = compute_dataset_accuracy(network, dataset)
            published_accuracy = PUBLISHED_ACCURACY_BY_DATASET[dataset.name]
            print(f"Accuracy on {dataset.name}: {accuracy:.3f}, published {published_accuracy:.3f}")


def main(arguments: list[str]) -> None:
    match arguments:
        case ["baselines", suite]:
            compare_baselines(suite)
        case ["small", checkpoint]:
            compare_small_model(checkpoint)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
