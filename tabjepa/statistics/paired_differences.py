"""Reduction of two arms' scores to one difference per seed, which no single dataset can dominate."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from scipy.stats import trim_mean

from tabjepa.evaluation.metrics import LOWER_IS_BETTER, SCORE_DECIMALS
from tabjepa.evaluation.scores import KEY_COLUMNS, select_metric

TRIMMED_FRACTION = 0.05  # of the datasets, at each end

ScoresBySeed = Mapping[int, pd.DataFrame]
DivergedSeeds = tuple[Collection[int], Collection[int]]  # of arm a, and of arm b


def compute_paired_differences(
    metric: str, scores_a: ScoresBySeed, scores_b: ScoresBySeed, diverged_seeds: DivergedSeeds
) -> pd.DataFrame:
    """Subtract arm b's scores from arm a's, for each dataset and seed.

    A diverged run counts as scoring at chance level, or as the worst finished run on the dataset if that is worse. A
    seed at which both arms diverged carries no information on their difference, and is excluded.

    Args:
        metric: The metric to compare.
        scores_a: The scores of arm a's finished runs.
        scores_b: The scores of arm b's finished runs.
        diverged_seeds: The seeds at which arm a diverged, and those at which arm b did.

    Returns:
        One column per seed at which both runs have ended, and one row per dataset that all those runs scored.

    """
    diverged_a, diverged_b = diverged_seeds
    ended_seeds = {*scores_a, *diverged_a} & {*scores_b, *diverged_b}
    seeds = sorted(ended_seeds & {*scores_a, *scores_b})
    runs = {
        (side, seed): select_metric(scores[seed], metric).set_index(KEY_COLUMNS)
        for side, scores in (("a", scores_a), ("b", scores_b))
        for seed in seeds
        if seed in scores
    }
    if not runs:
        return pd.DataFrame()

    scores = pd.concat({run: run_scores["score"] for run, run_scores in runs.items()}, axis=1).dropna()
    datasets = next(iter(runs.values())).loc[scores.index]
    candidates = pd.concat([scores, _compute_chance_scores(metric, datasets)], axis=1)
    worst = candidates.max(axis=1) if metric in LOWER_IS_BETTER else candidates.min(axis=1)
    return pd.DataFrame({seed: scores.get(("a", seed), worst) - scores.get(("b", seed), worst) for seed in seeds})


def _compute_chance_scores(metric: str, datasets: pd.DataFrame) -> pd.Series:
    """Return the score of an uninformed prediction on each dataset. For regression, it is an R² of zero."""
    class_counts = datasets.reindex(columns=["classes"])["classes"].astype(float)
    chance_accuracy = 1 / class_counts
    chance_by_metric = {"log_loss": np.log(class_counts), "auroc": 0.5, "calibration_error": 1 - chance_accuracy}
    chance_scores = pd.Series(chance_by_metric.get(metric, chance_accuracy), datasets.index)
    return chance_scores.mask(datasets.index.get_level_values("task") == "regression", 0.0)


def compute_trimmed_means(differences: np.ndarray) -> np.ndarray:
    """Average over datasets, without the highest and the lowest `TRIMMED_FRACTION` of them.

    With three datasets or more, at least one is dropped at each end.

    Args:
        differences: Shape [datasets, ...].

    Returns:
        Shape [...].

    """
    dataset_count = len(differences)
    trimmed_count = math.ceil(TRIMMED_FRACTION * dataset_count) if dataset_count > 2 else 0
    # scipy takes a fraction and rounds the count down. The offset keeps a rounding error from lowering the count.
    fraction = (trimmed_count + 0.25) / dataset_count
    return np.round(trim_mean(differences, fraction), SCORE_DECIMALS)


def compute_leave_one_out_means(differences: np.ndarray) -> np.ndarray:
    """Compute each seed's trimmed mean over all datasets, and again without each dataset in turn.

    Args:
        differences: Shape [datasets, seeds].

    Returns:
        Shape [1 + datasets, seeds], or [1, seeds] for a single dataset. Row 0 is over all datasets.

    """
    dataset_count = len(differences)
    means = compute_trimmed_means(differences)
    if dataset_count == 1:
        return means[None]
    # Column j of remaining_indices, of shape [datasets - 1, datasets], lists every dataset but j.
    positions = np.arange(dataset_count - 1)[:, None]
    remaining_indices = positions + (positions >= np.arange(dataset_count))
    return np.vstack([means, compute_trimmed_means(differences[remaining_indices])])
