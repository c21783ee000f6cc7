"""Time a step of `ds` against the same architecture built from stock fp32 modules, on one CPU thread.

Usage: python -m benchmarks.step
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from schedulefree import AdamWScheduleFree

from tabjepa.model.interface import initialize_network
from tabjepa.prior.sampling import BatchKey, make_batch
from tabjepa.randomness import Stream
from tabjepa.training.batches import MicroBatch, mask_batch
from tabjepa.training.distributed import DistributedContext, select_dtype
from tabjepa.training.learner import Learner
from tabjepa.training.objectives.terms import ForwardPass, compute_value_loss
from tabjepa.training.recipe import Recipe
from tabjepa.training.trainer import retain_freed_memory
from tests.support.stock_transformer import StockStack


class Case(NamedTuple):
    """The settings of a model, and the shape of its batch."""

    model: dict[str, int]
    table_count: int
    row_count: int
    feature_count: int


CASES = [
    Case({"width": 64, "layers": 3, "heads": 4}, table_count=8, row_count=96, feature_count=6),
    Case({"width": 256, "layers": 6, "heads": 8}, table_count=1, row_count=256, feature_count=16),
]
SINGLE_PROCESS = DistributedContext(torch.device("cpu"))
ROUND_COUNT = 8  # the first is a warm-up
MATMUL_SIZE = 1024


def make_micro_batches(recipe: Recipe) -> list[MicroBatch]:
    """Return the batch of step 1 at seed 0, masked with the policy `cells`."""
    tables = make_batch(BatchKey(recipe.prior, Stream(0), 1))
    return mask_batch(tables, range(len(tables)), Stream(0), 1, "cells", recipe.masking, recipe)


def compute_step_flops(recipe: Recipe) -> float:
    """Return the FLOPs of the blocks' matrix products, forward and backward, on the prior's largest tables."""
    model = recipe.model
    row_count = recipe.prior.rows[1]
    column_count = recipe.prior.features[1] + 1
    block_flops = (16 + 4 * model.mlp_ratio) * model.width**2 + 4 * model.width * (row_count + column_count)
    # In the last block, only hidden cells need the column attention's query and output, and the MLP.
    query_flops = (4 + 4 * model.mlp_ratio) * model.width**2 + 4 * model.width * row_count
    forward_flops_per_cell = model.layers * block_flops - (1 - recipe.masking.share) * query_flops
    return 3 * recipe.prior.batch_size * row_count * column_count * forward_flops_per_cell


def build_stock_step(recipe: Recipe, batches: list[MicroBatch], need_weights: bool) -> Callable[[], None]:
    """Return a function that takes one step with stock modules, which pass `need_weights` to their attention."""
    network = initialize_network(recipe.model, seed=0)
    network.encoder.stack = StockStack(network.encoder.stack, need_weights)
    optimizer = AdamWScheduleFree(network.parameters(), lr=recipe.optimizer.learning_rate)
    optimizer.train()

    def train_step() -> None:
        optimizer.zero_grad()
        for batch in batches:
            loss = compute_value_loss(ForwardPass(network, batch.cells, batch.read))
            (loss.total / len(batch.read)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()

    return train_step


def measure_median_seconds(functions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Time `functions` round-robin, so that a change in the machine's load affects all of them equally."""
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            start_time = time.perf_counter()
            function()
            durations[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(seconds[1:]) for name, seconds in durations.items()}


def report_case(case: Case, dtype: torch.dtype) -> None:
    """Print the step times, and the FLOP rate against that of a large matrix product in `dtype`."""
    prior = {
        "batch_size": case.table_count,
        "rows": (case.row_count, case.row_count),
        "features": (case.feature_count, case.feature_count),
    }
    recipe = Recipe.model_validate({"model": case.model, "prior": prior})
    batches = make_micro_batches(recipe)
    left, right = torch.randn(2, MATMUL_SIZE, MATMUL_SIZE).to(dtype)
    durations = measure_median_seconds(
        {
            "tabjepa": partial(Learner(recipe, 0, SINGLE_PROCESS).train_step, batches),
            "stock, need_weights=False": build_stock_step(recipe, batches, need_weights=False),
            "stock, default arguments": build_stock_step(recipe, batches, need_weights=True),
            "matmul": partial(torch.mm, left, right),
        }
    )
    matmul_rate = 2 * MATMUL_SIZE**3 / durations.pop("matmul")
    step_rate = compute_step_flops(recipe) / durations["tabjepa"]
    shape = f"{case.table_count} x {case.row_count} x {case.feature_count + 1}"
    print(f"\nWidth {recipe.model.width}, {recipe.model.layers} layers, {shape} cells")
    for name, seconds in durations.items():
        print(f"  {name:26} {1000 * seconds:6.0f} ms  {seconds / durations['tabjepa']:.2f}x")
    print(f"  {step_rate / 1e9:.0f} GFLOP/s, {step_rate / matmul_rate:.0%} of a large matmul's {matmul_rate / 1e9:.0f}")


def main() -> None:
    torch.set_num_threads(1)
    retain_freed_memory()
    dtype = select_dtype("auto", SINGLE_PROCESS.device)
    print(f"tabjepa computes in {dtype}.")
    for case in CASES:
        report_case(case, dtype)


if __name__ == "__main__":
    main()
