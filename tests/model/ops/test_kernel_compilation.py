"""The kernels compile for real GPUs, and blocks compile once for all shapes. Neither needs a GPU."""

import json
import os
import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch

from tabjepa.model.block_stack import BlockStack
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.learner import Learner
from tests.model.ops.compile_kernels import CASES
from tests.support.helpers import count_graphs, load_bundled_recipe, make_micro_batches, make_steps, make_tiny_recipe
from tests.support.processes import REPOSITORY_ROOT

# What a program may use on sm_86 and sm_89, which have the least of all supported GPUs.
MAX_SHARED_BYTES = 99 * 1024


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_ahead_of_time(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.model.ops.compile_kernels", str(capability)]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    attention_kernels = ["compute_output", "compute_query_gradient", "compute_key_value_gradients"]
    assert Counter(kernel["kernel"] for kernel in kernels) == Counter(
        [*attention_kernels * len(CASES), "update_chunks"]
    )
    assert all(kernel["binary_bytes"] > 0 and kernel["shared_bytes"] <= MAX_SHARED_BYTES for kernel in kernels)


@pytest.mark.parametrize("study", ["replica", "paper"])
def test_a_hundred_real_shapes_compile_four_graphs_without_breaks(study):
    """A full block and a last block, each with and without a gradient."""
    model = {"layers": 2, "predictor_layers": 1}
    recipe = load_bundled_recipe(study, "jepa", model=model, masking={"warmup_steps": 10}, precision="bf16")
    learner = Learner(recipe, 0, DistributedContext(torch.device("meta")))
    learner.set_tuned_path(True)
    shapes = set()
    with count_graphs() as counts, torch.compiler.set_stance(force_backend="aot_eager"):
        for batches in make_steps(recipe, 100):
            shapes.update(batch.cells.values.shape for batch in batches)
            learner.accumulate_gradient(batches)
    assert len(shapes) >= 95
    assert {table_count for table_count, _, _ in shapes} == {1, 2, 3}
    assert counts == {"graphs": 4, "graph_breaks": 0}


def test_compiled_blocks_allow_a_second_backward_pass():
    """A loss term with its own count needs one, also where an earlier run has compiled the blocks without it."""
    recipe = make_tiny_recipe(model={"layers": 1})
    learner = Learner(recipe, 0, DistributedContext(torch.device("meta")))
    learner.set_tuned_path(True)
    batch = make_micro_batches(recipe)[0].to(learner.distributed.device)
    with count_graphs() as counts, torch.compiler.set_stance(force_backend="aot_eager"):
        learner.network(batch.cells, batch.read).sum().backward()
        learner.network(batch.cells, batch.read).sum().backward(retain_graph=True)
    assert counts["graphs"] == 1


def test_a_later_thread_compiles_past_torchs_default_limit():
    stack = BlockStack([])
    stack.compiled = True

    def add_length(x, name):
        return x + len(name)

    def run_variants(lengths):
        with torch.compiler.set_stance(force_backend="eager"):
            for length in lengths:
                stack.run_plain_block(add_length, torch.zeros(2), "x" * length)

    with count_graphs() as counts:
        for lengths in (range(6), range(6, 12)):
            thread = threading.Thread(target=run_variants, args=(lengths,))
            thread.start()
            thread.join()
    assert counts["graphs"] == 12
