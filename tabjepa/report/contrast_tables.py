"""Tables that compare two models: the tests over seeds, and the sign tests over datasets."""

import itertools
from collections.abc import Mapping
from typing import Any

import pandas as pd

from tabjepa.evaluation.metrics import METRIC_LABELS
from tabjepa.evaluation.published import format_benchmark_name
from tabjepa.evaluation.scores import select_metric
from tabjepa.report.results import ReportData, average_over_seeds
from tabjepa.report.tables import ReportTable
from tabjepa.statistics.paired_differences import ScoresBySeed
from tabjepa.statistics.sign_test import ScoreComparison, WinLossBreakdown, WinLossCounts, compare_scores
from tabjepa.study.specification import EXECUTION_SECTIONS

DIFFERENCE_FORMAT = "+.4f"
P_VALUE_FORMAT = ".2g"
SIGN_TEST_NOTE = "p: exact two-sided sign test over datasets, excluding ties, uncorrected."


def make_seed_comparison_table(data: ReportData) -> ReportTable:
    """Tabulate the tests over seeds."""
    rows = []
    for comparison in data.comparisons:
        if comparison.seed_count == 0:
            continue
        low, high = comparison.interval or (None, None)
        rows.append(
            {
                "contrast": f"{comparison.contrast.a} vs {comparison.contrast.b}",
                "metric": METRIC_LABELS[comparison.contrast.metric],
                "seeds": comparison.seed_count,
                "difference": comparison.difference,
                "95% from": low,
                "to": high,
                "p": comparison.p_value,
                "Holm's p": comparison.holm_p_value,
                "better": "equivalent" if comparison.outcome == "same" else comparison.winner,
            }
        )
    notes = [
        "Difference: first arm minus second, as the mean over seeds of the trimmed mean over datasets. "
        "Score: accuracy or R². p and the CI are anytime-valid and leave-one-dataset-out. "
        "All contrasts but the primary one are decided by the Holm-adjusted p; CIs are not adjusted."
    ]
    return ReportTable(
        "Comparisons over seeds",
        pd.DataFrame(rows),
        notes,
        formats={
            **dict.fromkeys(["difference", "95% from", "to"], DIFFERENCE_FORMAT),
            **dict.fromkeys(["p", "Holm's p"], P_VALUE_FORMAT),
        },
        labels={"95% from": "95% CI low", "to": "95% CI high", "Holm's p": "Holm-adjusted p"},
    )


def make_sign_test_table(data: ReportData) -> ReportTable:
    """Tabulate the featured arms' wins and losses, in the study's contrasts and against each baseline."""
    arms = [arm for arm in data.featured_arms if arm in data.scores]
    pairs = dict.fromkeys((comparison.contrast.a, comparison.contrast.b) for comparison in data.comparisons)
    comparisons = {(a, b): _compare_seed_means(data.scores[a], data.scores.get(b, {})) for a, b in pairs if a in arms}
    for arm, (baseline, baseline_scores) in itertools.product(arms, data.baselines.items()):
        comparisons[arm, baseline] = compare_scores(data.mean_scores[arm], baseline_scores)
    rows = [
        ({"A vs B": f"{a} vs {b}", "task": task}, counts)
        for (a, b), comparison in comparisons.items()
        if comparison is not None
        for task, counts in comparison.by_task.items()
    ]
    note = (
        f"Each dataset's score is its mean over seeds. {SIGN_TEST_NOTE} "
        "This test compares these checkpoints; only the test over seeds compares recipes."
    )
    return _make_win_loss_table("Wins and losses", rows, [note])


def make_strata_table(data: ReportData) -> ReportTable | None:
    """Tabulate the wins and losses of the leading contrast by stratum, as in table 4 of the paper."""
    if not data.comparisons:
        return None
    contrast = data.comparisons[0].contrast
    comparison = _compare_seed_means(data.scores.get(contrast.a, {}), data.scores.get(contrast.b, {}), contrast.metric)
    if comparison is None:
        return None
    title = f"{contrast.a} (A) against {contrast.b} (B) by stratum, on {METRIC_LABELS[contrast.metric]}"
    return make_breakdown_table(title, comparison)


def make_breakdown_table(title: str, comparison: ScoreComparison) -> ReportTable:
    """Tabulate wins and losses by task, number of classes and benchmark."""
    rows = _list_breakdown_rows(comparison, "all", with_benchmarks=True)
    notes = [SIGN_TEST_NOTE]
    if comparison.one_per_name.by_task != comparison.by_task:
        rows += _list_breakdown_rows(comparison.one_per_name, "one per name", with_benchmarks=False)
        notes.append("One per name: a dataset that several benchmarks list for one task counts only in the first.")
    return _make_win_loss_table(title, rows, notes)


def _list_breakdown_rows(
    breakdown: WinLossBreakdown, entries: str, with_benchmarks: bool
) -> list[tuple[dict[str, Any], WinLossCounts]]:
    rows = []
    for task, task_counts in breakdown.by_task.items():
        strata = [("all", task_counts)]
        if task == "classification":
            strata += breakdown.by_classes.items()
        if with_benchmarks and len(breakdown.by_benchmark[task]) > 1:
            strata += [(format_benchmark_name(name), counts) for name, counts in breakdown.by_benchmark[task].items()]
        rows += [({"entries": entries, "task": task, "stratum": stratum}, counts) for stratum, counts in strata]
    return rows


def make_snapshots_table(data: ReportData) -> ReportTable | None:
    """Tabulate the wins and losses of the leading contrast at each scored snapshot, as in table 3 of the paper."""
    if not data.comparisons:
        return None
    a = data.comparisons[0].contrast.a
    b = data.comparisons[0].contrast.b
    strata = {"classification": "classification", "6-10": "6-10 classes", "regression": "regression"}
    rows = []
    for step, snapshot_scores in sorted(data.snapshots.items()):
        if a not in snapshot_scores:
            continue
        row: dict[str, Any] = {"step": step}
        for opponent, opponent_scores in (("same step", snapshot_scores), ("final", data.scores)):
            comparison = _compare_seed_means(snapshot_scores[a], opponent_scores.get(b, {}))
            counts_by_stratum = comparison.by_task | comparison.by_classes if comparison else {}
            for label, stratum in strata.items():
                row[f"{opponent}: {label}"] = _format_wins_and_losses(counts_by_stratum.get(stratum))
        rows.append(row)
    note = (
        f"Wins:losses of {a}, against {b} at the same step and against its final checkpoint. "
        "6-10: datasets with 6 to 10 classes."
    )
    return ReportTable(f"Snapshots of {a} against {b}", pd.DataFrame(rows), [note])


def make_noise_floor_table(data: ReportData) -> ReportTable:
    """Tabulate the wins and losses between arms that differ only in their initial weights."""
    recipes = data.manifest.recipes
    settings = {arm: recipes[arm].model_dump(exclude={*EXECUTION_SECTIONS, "init_seed_offset"}) for arm in data.scores}
    rows = []
    for b, a in itertools.combinations(data.scores, 2):
        if settings[a] != settings[b] or recipes[a].init_seed_offset == recipes[b].init_seed_offset:
            continue
        for seed in sorted(data.scores[a].keys() & data.scores[b].keys()):
            comparison = compare_scores(data.scores[a][seed], data.scores[b][seed])
            for task, counts in comparison.by_task.items():
                rows.append(({"A vs B": f"{a} vs {b}", "seed": seed, "task": task}, counts))
    note = (
        "The same recipe and training data, with different initial weights. "
        "A win-loss margin no larger than these is within the noise."
    )
    return _make_win_loss_table("Noise floor", rows, [note])


def make_excluded_datasets_table(causes: Mapping[str, str]) -> ReportTable:
    """Tabulate the datasets that a comparison excludes, given the cause for each."""
    return ReportTable("Excluded datasets", pd.DataFrame(list(causes.items()), columns=["dataset", "cause"]))


def _compare_seed_means(
    scores_a: ScoresBySeed, scores_b: ScoresBySeed, metric: str = "score"
) -> ScoreComparison | None:
    """Apply the sign test to each dataset's mean over the seeds that both arms have. None if there are none."""
    seeds = sorted(scores_a.keys() & scores_b.keys())
    if not seeds:
        return None
    means_a = select_metric(average_over_seeds(scores_a, seeds), metric)
    means_b = select_metric(average_over_seeds(scores_b, seeds), metric)
    return compare_scores(means_a, means_b, metric)


def _make_win_loss_table(title: str, rows: list[tuple[dict[str, Any], WinLossCounts]], notes: list[str]) -> ReportTable:
    """Tabulate each row's leading cells and its counts. Rows without datasets are omitted."""
    records = [
        {
            **leading_cells,
            "datasets": counts.dataset_count,
            "wins:losses": _format_wins_and_losses(counts),
            "ties": counts.ties,
            "p": counts.p,
            "mean A": counts.mean_a,
            "mean B": counts.mean_b,
            "wins": counts.wins,
            "losses": counts.losses,
        }
        for leading_cells, counts in rows
        if counts.dataset_count
    ]
    return ReportTable(
        title, pd.DataFrame(records), notes, formats={"p": P_VALUE_FORMAT}, csv_only_columns=("wins", "losses")
    )


def _format_wins_and_losses(counts: WinLossCounts | None) -> str | None:
    return f"{counts.wins}:{counts.losses}" if counts and counts.dataset_count else None
