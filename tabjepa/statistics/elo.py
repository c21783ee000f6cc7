"""Elo ratings of any number of models: a Bradley-Terry fit with bootstrap confidence intervals.

Each dataset is one game between each pair of models.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from tabjepa.errors import InputError
from tabjepa.evaluation.metrics import LOWER_IS_BETTER
from tabjepa.evaluation.scores import make_join_index

MAX_MODEL_COUNT = 100
BOOTSTRAP_SAMPLE_COUNT = 400
ANCHOR_RATING = 1000
POINTS_PER_TENFOLD_ODDS = 400


@dataclass(frozen=True)
class Standing:
    """One model's row of a leaderboard. The fields are keys of `tabjepa leaderboard --json`.

    Attributes:
        model: The model's name.
        elo: Its rating.
        interval: The rating's 95% confidence interval, from a bootstrap over datasets.
        mean_rank: Its mean rank over the datasets, where 1 is best.
        seconds: The median over datasets of the time to fit and predict one fold, if its scores record that.

    """

    model: str
    elo: float
    interval: tuple[float, float]
    mean_rank: float
    seconds: float | None


@dataclass(frozen=True)
class Leaderboard:
    """A ranking of models. The fields are keys of `tabjepa leaderboard --json`.

    Attributes:
        standings: The models, best first.
        tables: The number of datasets that every model scored.
        left_out: For each other dataset, by "BENCHMARK/DATASET", a model that has no score on it.

    """

    standings: list[Standing]
    tables: int
    left_out: dict[str, str]


def compute_leaderboard(
    scores_by_model: Mapping[str, pd.DataFrame], metric: str, anchor: str | None = None
) -> Leaderboard:
    """Rank models by Elo rating, on the datasets that all of them scored.

    Args:
        scores_by_model: Each model's scores, with the values to compare in the column `score`.
        metric: The name of the metric in `score`, which determines whether lower values are better.
        anchor: The model whose rating is `ANCHOR_RATING`. By default, the mean rating has that value.

    Raises:
        InputError: There are too few or too many models, `anchor` is unknown, or no dataset has all scores.

    """
    models = list(scores_by_model)
    if not 2 <= len(models) <= MAX_MODEL_COUNT:
        raise InputError(f"a leaderboard takes 2 to {MAX_MODEL_COUNT} scores files, not {len(models)}")
    if anchor is not None and anchor not in models:
        raise InputError(f"the anchor {anchor!r} is not one of the models: {', '.join(models)}")
    scores = _join_column(scores_by_model, "score")
    is_shared = scores.notna().all(axis=1)
    if not is_shared.any():
        raise InputError("the files have no scored dataset in common; rows are joined on benchmark, dataset and task")
    left_out = {
        f"{benchmark}/{dataset}": row.isna().idxmax() for (benchmark, dataset, _), row in scores[~is_shared].iterrows()
    }

    ranks = scores[is_shared].sort_index().rank(axis=1, ascending=metric.lower() in LOWER_IS_BETTER)
    samples = [(ranks.to_numpy(), np.ones(len(ranks))), *_iterate_bootstrap_samples(ranks)]
    ratings = pd.DataFrame([fit_elo_ratings(*sample) for sample in samples], columns=models)
    offsets = ratings[anchor] if anchor else ratings.mean(axis=1)
    ratings = ANCHOR_RATING + ratings.sub(offsets, axis=0)
    estimates = ratings.iloc[0]
    bounds = ratings.iloc[1:].quantile([0.025, 0.975])
    median_seconds = _join_column(scores_by_model, "seconds")[is_shared].astype(float).median(skipna=False)

    standings = [
        Standing(
            model=model,
            elo=estimates[model],
            interval=tuple(bounds[model]),
            mean_rank=ranks[model].mean(),
            seconds=None if np.isnan(median_seconds[model]) else median_seconds[model],
        )
        for model in models
    ]
    standings.sort(key=lambda standing: -standing.elo)
    return Leaderboard(standings, len(ranks), left_out)


def _join_column(scores_by_model: Mapping[str, pd.DataFrame], column: str) -> pd.DataFrame:
    """Return `column` with shape [datasets, models], and NaN where a model lacks the dataset or the column."""
    columns = {
        model: scores.reindex(columns=[column])[column].set_axis(make_join_index(scores))
        for model, scores in scores_by_model.items()
    }
    return pd.concat(columns, axis=1)


def _iterate_bootstrap_samples(ranks: pd.DataFrame) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the arguments of `fit_elo_ratings` for each bootstrap sample of the datasets.

    One extra dataset ranks the models at random. Without it, winning all of a few datasets would appear certain.
    """
    rng = np.random.default_rng(0)
    # The random ranks are assigned by model name, so that the order of the files does not affect the intervals.
    name_order = ranks.columns.argsort().argsort()
    # Datasets of the same name in several benchmarks are nearly identical, so they are resampled as one cluster.
    cluster_ids, dataset_names = pd.factorize(ranks.index.get_level_values(1))
    cluster_count = len(dataset_names) + 1
    probabilities = np.full(cluster_count, 1 / cluster_count)
    for draw_counts in rng.multinomial(cluster_count, probabilities, BOOTSTRAP_SAMPLE_COUNT):
        random_ranks = rng.permutation(len(name_order))[name_order]
        yield np.vstack([ranks, random_ranks]), draw_counts[[*cluster_ids, -1]]


def fit_elo_ratings(ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit the Bradley-Terry model to the games between all pairs of models.

    Each pair also plays one drawn game, which keeps every rating finite.

    Args:
        ranks: Shape [datasets, models], where lower is better.
        weights: Shape [datasets]. The number of times that each dataset counts.

    Returns:
        Ratings in Elo points, of shape [models], up to a common offset.

    """
    model_count = ranks.shape[1]
    first, second = np.transpose(list(itertools.combinations(range(model_count), 2)))
    results = (1 + np.sign(ranks[:, second] - ranks[:, first])) / 2  # 1 if the first model wins, and 0.5 for a draw
    wins = weights @ results + 0.5
    losses = weights.sum() + 1 - wins
    design = np.eye(model_count)[first] - np.eye(model_count)[second]
    regression = LogisticRegression(alpha=1e-6, fit_intercept=False, tol=1e-8, max_iter=1000)
    regression.fit(np.vstack([design, design]), np.repeat([1, 0], len(design)), np.concatenate([wins, losses]))
    return regression.coef_[0] * POINTS_PER_TENFOLD_ODDS / np.log(10)
