"""The subprocess of `benchmarks.against`, which trains with the checkout on its PYTHONPATH.

For each line of input it takes STEP_COUNT steps, and prints the seconds per step and the digest of the weights.

Usage: python -P against_worker.py STUDY ARM STEP_COUNT
"""

import hashlib
import sys
import time
from pathlib import Path

import torch

from tabjepa.prior.sampling import BatchKey, make_batch
from tabjepa.randomness import Stream
from tabjepa.study.loading import load_study
from tabjepa.training.batches import mask_batch
from tabjepa.training.learner import Learner

if hasattr(Learner, "train_step"):
    from tabjepa.training.distributed import DistributedContext
    from tabjepa.training.masking import sample_policy
    from tabjepa.training.trainer import retain_freed_memory
else:  # the names at commit 02389b7
    from tabjepa.training.memory import keep_freed_memory as retain_freed_memory
    from tabjepa.training.team import Team as DistributedContext

    from tabjepa.training.masking import choose_policy as sample_policy

    Learner.train_step = Learner.update


def main(study: str, arm: str, step_count: int) -> None:
    retain_freed_memory()
    recipe = load_study(Path(study)).arms[arm]
    stream = Stream(0)
    learner = Learner(recipe, 0, DistributedContext(torch.device("cpu")))
    for round_index, _ in enumerate(sys.stdin):
        first_step = 1 + round_index * step_count
        steps = range(first_step, first_step + step_count)
        tables_by_step = {step: make_batch(BatchKey(recipe.prior, stream, step)) for step in steps}
        start_time = time.perf_counter()
        for step, tables in tables_by_step.items():
            policy = sample_policy(recipe.masking, stream, step)
            learner.train_step(mask_batch(tables, range(len(tables)), stream, step, policy, recipe.masking, recipe))
        step_seconds = (time.perf_counter() - start_time) / step_count
        weights = torch.cat([parameter.detach().flatten() for parameter in learner.parameters])
        print(step_seconds, hashlib.sha256(weights.numpy().data).hexdigest(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
