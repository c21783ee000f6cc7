"""Summaries of a benchmark's results: mean scores over folds, the gain from text, and each embedder's wins."""

import pandas as pd

from tabjepa.report.tables import ReportTable
from tabjepa.textbench.grid import NO_TEXT

# A pipeline is a grid cell without its fold. Pipelines are compared within one dataset and model.
GROUP_COLUMNS = ["dataset", "model"]
PIPELINE_COLUMNS = [*GROUP_COLUMNS, "embedder", "reducer"]


def compute_pipeline_means(results: pd.DataFrame, fold_count: int) -> pd.DataFrame:
    """Aggregate the scores of each pipeline that has a score on all `fold_count` folds.

    Args:
        results: The result of `BenchmarkDirectory.read_results`.
        fold_count: The benchmark's number of folds.

    Returns:
        The `PIPELINE_COLUMNS`; `mean` and `std` over folds; `mean_without` and `std_without` of the same model without
        text; and `gain`, which is `mean - mean_without`.
    """
    means = results.groupby(PIPELINE_COLUMNS)["score"].agg(["mean", "std", "count"]).reset_index()
    means = means[means["count"] == fold_count].drop(columns="count")
    baselines = means[means["embedder"] == NO_TEXT].set_index(GROUP_COLUMNS)[["mean", "std"]]
    means = means.join(baselines.add_suffix("_without"), on=GROUP_COLUMNS)
    return means.assign(gain=means["mean"] - means["mean_without"])


def make_summary_tables(results: pd.DataFrame, fold_count: int) -> dict[str, ReportTable]:
    """Return the summary tables by the stems of their CSV files. The arguments are as in `compute_pipeline_means`."""
    means = compute_pipeline_means(results, fold_count)
    text_means = means[means["embedder"] != NO_TEXT]
    best_means = text_means.loc[text_means.groupby(GROUP_COLUMNS)["mean"].idxmax()]
    metric_note = f"Accuracy or R², as mean ± standard deviation over {fold_count} folds."
    best_notes = [
        metric_note,
        f"Text improves the score in {(best_means['gain'] > 0).sum()} of {len(best_means)} pairs of dataset and model.",
        "The best pipeline is selected on the same folds, so its score is biased upward.",
    ]
    failures = results[results["score"].isna()].drop_duplicates(PIPELINE_COLUMNS)
    return {
        "pipelines": _make_scores_table("All pipelines", text_means, [metric_note]),
        "best": _make_scores_table("Best pipelines", best_means, best_notes),
        "wins": _make_wins_table(text_means),
        "failed": ReportTable(
            "Failed pipelines", failures[[*PIPELINE_COLUMNS, "error"]].rename(columns={"error": "cause"})
        ),
    }


def _make_scores_table(title: str, means: pd.DataFrame, notes: list[str]) -> ReportTable:
    data = means[[*PIPELINE_COLUMNS, "mean", "mean_without", "gain"]]
    data = data.rename(columns={"mean": "with text", "mean_without": "without"})
    data["reducer"] = data["reducer"].mask(data["reducer"] == "")
    stds = means[["std", "std_without"]].set_axis(["with text", "without"], axis=1)
    return ReportTable(title, data, notes, formats={"gain": "+.3f"}, stds=stds)


def _make_wins_table(means: pd.DataFrame) -> ReportTable:
    """Count the datasets on which each embedder is best, for each model and over all models."""
    embedder_means = means[means["reducer"] != ""]
    scores = embedder_means.pivot(index=[*GROUP_COLUMNS, "reducer"], columns="embedder", values="mean")
    # Embedders are compared on the reducers that all of them were run with, if a group has any such reducer.
    is_complete = scores.notna().all(axis=1)
    has_complete_reducer = is_complete.groupby(GROUP_COLUMNS).transform("any")
    best_by_model = scores[is_complete | ~has_complete_reducer].groupby(GROUP_COLUMNS).max()
    best_by_dataset = best_by_model.groupby("dataset").max()

    wins = _mark_row_maxima(best_by_model).groupby("model").sum().T.rename_axis(index="embedder", columns=None)
    wins["any model"] = _mark_row_maxima(best_by_dataset).sum()
    note = (
        f"Wins on {len(best_by_dataset)} datasets, with each embedder's best reducer. A tie counts as a win for both."
    )
    return ReportTable("Wins by embedder", wins, [note])


def _mark_row_maxima(scores: pd.DataFrame) -> pd.DataFrame:
    return scores.eq(scores.max(axis=1), axis=0)
