"""Simulated scores for the tests of the statistics."""

import numpy as np
import pandas as pd

DATASETS = pd.DataFrame({"benchmark": "b", "dataset": list("abcdefghijklmnopqrst"), "task": "classification"})


def simulate_scores(rng, seed_count=6, gain=0.0):
    """Return one arm's scores by seed. Most of a run's noise is shared by all its datasets."""
    run_effects = rng.normal(gain, 0.01, (seed_count, 1))
    offsets = run_effects + rng.normal(0, 0.005, (seed_count, len(DATASETS)))
    base_scores = np.linspace(0.6, 0.9, len(DATASETS))
    return {seed: DATASETS.assign(score=base_scores + offset) for seed, offset in enumerate(offsets)}


def replace_first_score(scores_by_seed, score):
    return {seed: run.assign(score=[score, *run["score"][1:]]) for seed, run in scores_by_seed.items()}
