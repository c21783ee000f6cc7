"""Compare two arms of a finished study on unmodified datasets, and in the conditions that favor a latent loss.

Usage: python -m experiments.latent_loss STUDY_DIRECTORY ARM_A ARM_B SUITE

It uses the study's protocol. Each line is the verdict's test over seeds, with Holm's correction across the lines.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.imputer import compute_imputation_rmse
from tabjepa import TabJEPAImputer
from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.models import load_model
from tabjepa.evaluation.protocols import SplitData, score_variants, select_features
from tabjepa.evaluation.scoring_settings import Contrast, ProtocolSettings
from tabjepa.evaluation.suites import load_suite
from tabjepa.evaluation.sweeps import SWEEPS
from tabjepa.statistics.seed_comparison import apply_holm_correction, compare_arms
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory


def add_irrelevant_features(split: SplitData, task: str, feature_count: int) -> SplitData:
    """Return `feature_count` features: a third are the best ones of `split`, and the rest shuffled copies of those."""
    rng = np.random.default_rng(split.split_index)
    best_indices = select_features(split.train_features, split.train_target, task, feature_count // 3)
    relevant = np.vstack([split.train_features, split.test_features])[:, best_indices]
    copy_indices = np.arange(feature_count - len(best_indices)) % len(best_indices)
    irrelevant = rng.permuted(relevant[:, copy_indices], axis=0)
    features = rng.permutation(np.hstack([relevant, irrelevant]), axis=1)
    train_features, test_features = np.split(features, [len(split.train_features)])
    return replace(split, train_features=train_features, test_features=test_features)


def apply_sweep(split: SplitData, name: str, level: float) -> SplitData:
    return SWEEPS[name].perturb(split, level, np.random.default_rng(split.split_index))


def score_checkpoint(checkpoint: Path, datasets: list[Dataset], protocol: ProtocolSettings) -> pd.DataFrame:
    """Return a row of scores for each dataset and `condition`."""
    model = load_model(str(checkpoint), protocol.protocol)
    imputer = TabJEPAImputer(str(checkpoint), method="cells")
    rows = []
    for dataset in datasets:
        transforms = {
            "unmodified": lambda split: split,
            "16 labeled rows": partial(apply_sweep, name="context", level=16),
            "2/3 of features irrelevant": partial(
                add_irrelevant_features, task=dataset.task, feature_count=protocol.features
            ),
            "half of cells missing": partial(apply_sweep, name="missing", level=0.5),
        }
        variant_rows = score_variants(model, dataset, protocol, list(transforms.values()))
        rows += [row | {"condition": name} for name, row in zip(transforms, variant_rows, strict=True)]
        if dataset.task == "regression":
            score = -compute_imputation_rmse(imputer, dataset)
            rows.append(variant_rows[0] | {"condition": "imputation, as -RMSE", "score": score})
    return pd.DataFrame(rows)


def score_arm(arm_directory: Path, datasets: list[Dataset], protocol: ProtocolSettings) -> dict[int, pd.DataFrame]:
    """Return the scores of each final checkpoint of an arm, by seed."""
    return {
        int(checkpoint.parent.name.removeprefix("seed-")): score_checkpoint(checkpoint, datasets, protocol)
        for checkpoint in arm_directory.glob("seed-*/final")
    }


def select_condition(scores_by_seed: dict[int, pd.DataFrame], condition: str) -> dict[int, pd.DataFrame]:
    return {seed: scores[scores["condition"] == condition] for seed, scores in scores_by_seed.items()}


def main(study_directory: str, arm_a: str, arm_b: str, suite: str) -> None:
    protocol = StudyDirectory(Location.from_address(study_directory)).read_manifest().scoring
    datasets = load_suite(suite)
    scores_a = score_arm(Path(study_directory, arm_a), datasets, protocol)
    scores_b = score_arm(Path(study_directory, arm_b), datasets, protocol)
    contrast = Contrast(a=arm_a, b=arm_b)
    conditions = pd.concat(scores_a.values())["condition"].unique()
    comparisons = [
        compare_arms(contrast, select_condition(scores_a, condition), select_condition(scores_b, condition))
        for condition in conditions
    ]
    if any(comparison.interval is None for comparison in comparisons):
        sys.exit(f"{arm_a} and {arm_b} have too few finished seeds in common for a test")
    p_values = apply_holm_correction([comparison.p_value for comparison in comparisons])
    for condition, comparison, p_value in zip(conditions, comparisons, p_values, strict=True):
        low, high = comparison.interval
        print(
            f"{condition}: {arm_a} - {arm_b} = {comparison.difference:+.4f} ({low:+.4f} to {high:+.4f}), "
            f"p = {p_value:.2g}; {comparison.seed_count} seeds, {comparison.dataset_count} datasets"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
