"""The exact two-sided sign test, which compares two trained models dataset by dataset.

It does not compare training recipes, since all datasets share a run's random variation. See `seed_comparison`.
"""

import math
from dataclasses import dataclass

import pandas as pd
from scipy.stats import binomtest

from tabjepa.evaluation.datasets import TASKS
from tabjepa.evaluation.metrics import LOWER_IS_BETTER
from tabjepa.evaluation.published import BENCHMARKS
from tabjepa.evaluation.scores import KEY_COLUMNS, make_join_index

# The inclusive range of class counts in each stratum.
CLASS_COUNT_STRATA = {
    "binary": (2, 2),
    "3-5 classes": (3, 5),
    "6-10 classes": (6, 10),
    "over 10 classes": (11, math.inf),
}


@dataclass(frozen=True)
class WinLossCounts:
    """The result of model A against model B on a set of datasets. The fields are keys of `tabjepa compare --json`.

    Attributes:
        wins: The number of datasets on which A is better.
        losses: The number of datasets on which B is better.
        ties: The number of datasets with equal scores.
        p: The sign test's p-value.
        mean_a: A's mean score on these datasets, or None if there are none.
        mean_b: B's mean score on these datasets, or None if there are none.

    """

    wins: int
    losses: int
    ties: int
    p: float
    mean_a: float | None
    mean_b: float | None

    @property
    def dataset_count(self) -> int:
        """The number of datasets that were compared."""
        return self.wins + self.losses + self.ties


@dataclass(frozen=True)
class WinLossBreakdown:
    """Wins and losses within groups of datasets.

    Attributes:
        by_task: The counts for each task.
        by_classes: The counts for each stratum of `CLASS_COUNT_STRATA` that has datasets.
        by_benchmark: The counts by task, and then by benchmark.

    """

    by_task: dict[str, WinLossCounts]
    by_classes: dict[str, WinLossCounts]
    by_benchmark: dict[str, dict[str, WinLossCounts]]


@dataclass(frozen=True)
class ScoreComparison(WinLossBreakdown):
    """Wins and losses on all datasets that two models scored.

    Attributes:
        one_per_name: The counts when a name that several benchmarks list for one task counts only in the first.
        left_out: The cause, by "BENCHMARK/DATASET", for each dataset that one model or both did not score.

    """

    one_per_name: WinLossBreakdown
    left_out: dict[str, str]


def compute_sign_test_p_value(wins: int, losses: int) -> float:
    """Return the exact two-sided p-value for the null hypothesis that wins and losses are equally likely."""
    if wins + losses == 0:
        return 1.0
    return float(binomtest(wins, wins + losses).pvalue)


def compare_scores(scores_a: pd.DataFrame, scores_b: pd.DataFrame, metric: str = "score") -> ScoreComparison:
    """Count model A's wins and losses against model B, and apply the sign test.

    Args:
        scores_a: A's scores, with the values to compare in the column `score`.
        scores_b: B's scores. Rows are joined on benchmark, dataset and task, ignoring case.
        metric: The name of the metric in `score`, which determines whether lower values are better.

    """
    dataset_columns = [*KEY_COLUMNS, "classes"]
    columns = [*dataset_columns, "score", "error"]
    a = scores_a.reindex(columns=columns).set_index(make_join_index(scores_a))
    b = scores_b.reindex(columns=columns).set_index(make_join_index(scores_b))
    pairs = a[dataset_columns].combine_first(b[dataset_columns]).assign(a=a["score"], b=b["score"])

    benchmarks = list(dict.fromkeys(name.casefold() for name in (*BENCHMARKS, *a["benchmark"], *b["benchmark"])))
    pairs = pairs.sort_values("benchmark", key=lambda names: names.str.casefold().map(benchmarks.index), kind="stable")

    is_scored = pairs["a"].notna() & pairs["b"].notna()
    left_out = {}
    for key, pair in pairs[~is_scored].iterrows():
        cause = (a if pd.isna(pair["a"]) else b)["error"].get(key)
        has_cause = isinstance(cause, str) and cause
        left_out[f"{pair.benchmark}/{pair.dataset}"] = cause if has_cause else "one side has no score"

    pairs = pairs[is_scored]
    is_repeated_name = pairs.index.droplevel(0).duplicated()
    sign = -1 if metric.lower() in LOWER_IS_BETTER else 1
    return ScoreComparison(
        **vars(_count_by_group(pairs, sign)),
        one_per_name=_count_by_group(pairs[~is_repeated_name], sign),
        left_out=left_out,
    )


def _count_by_group(pairs: pd.DataFrame, sign: int) -> WinLossBreakdown:
    by_task = {}
    by_benchmark = {}
    for task in TASKS:
        task_pairs = pairs[pairs["task"] == task]
        by_task[task] = _count_wins(task_pairs, sign)
        benchmarks = task_pairs.groupby("benchmark", sort=False)
        by_benchmark[task] = {benchmark: _count_wins(group, sign) for benchmark, group in benchmarks}

    by_classes = {}
    classification_pairs = pairs[pairs["task"] == "classification"]
    class_counts = classification_pairs["classes"].astype(float)
    for stratum, bounds in CLASS_COUNT_STRATA.items():
        stratum_pairs = classification_pairs[class_counts.between(*bounds)]
        if len(stratum_pairs):
            by_classes[stratum] = _count_wins(stratum_pairs, sign)
    return WinLossBreakdown(by_task, by_classes, by_benchmark)


def _count_wins(pairs: pd.DataFrame, sign: int) -> WinLossCounts:
    """Compare the columns `a` and `b`. `sign` is 1 if higher scores are better, and otherwise -1."""
    a = pairs["a"].to_numpy(float)
    b = pairs["b"].to_numpy(float)
    wins = int((sign * a > sign * b).sum())
    losses = int((sign * a < sign * b).sum())
    return WinLossCounts(
        wins=wins,
        losses=losses,
        ties=len(pairs) - wins - losses,
        p=compute_sign_test_p_value(wins, losses),
        mean_a=float(a.mean()) if len(pairs) else None,
        mean_b=float(b.mean()) if len(pairs) else None,
    )
