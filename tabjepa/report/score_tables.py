"""Tables of scores on the suite: means overall and by benchmark, scores by dataset, and robustness sweeps."""

import pandas as pd

from tabjepa.evaluation.metrics import LOWER_IS_BETTER, METRIC_BY_TASK, METRIC_LABELS, PROBABILITY_METRICS
from tabjepa.evaluation.published import PUBLISHED_MODELS, format_benchmark_name, load_published_scores
from tabjepa.evaluation.scores import KEY_COLUMNS, compute_mean_scores
from tabjepa.evaluation.scoring_settings import ProtocolSettings
from tabjepa.report.results import ReportData
from tabjepa.report.tables import ReportTable

STD_NOTE = "± is the standard deviation over seeds."
LABEL_BY_TASK = {task: METRIC_LABELS[metric] for task, metric in METRIC_BY_TASK.items()}


def make_mean_scores_table(data: ReportData) -> ReportTable:
    """Tabulate each model's mean of each metric over the shared datasets."""
    metrics = [*METRIC_BY_TASK.values(), *PROBABILITY_METRICS]
    rows = [
        {"model": model, **compute_mean_scores(data.select_shared_datasets(scores))}
        for model, scores_by_seed in data.model_scores.items()
        for scores in scores_by_seed.values()
    ]
    runs = pd.DataFrame(rows, columns=["model", *metrics]).set_index("model").astype(float)
    runs_by_model = runs.rename(columns=METRIC_LABELS).groupby("model", sort=False)
    means = runs_by_model.mean()
    seed_counts = {arm: len(scores_by_seed) for arm, scores_by_seed in data.scores.items()}
    means.insert(0, "seeds", pd.Series(seed_counts, dtype="Int64"))
    scoring = data.manifest.scoring
    note = (
        f"Suite {scoring.suite}, protocol {scoring.protocol} ({scoring.limits}). Means over the "
        f"{data.shared_dataset_count} datasets that every model scored, for the tasks that it supports. {STD_NOTE}"
    )
    return ReportTable(
        "Mean scores",
        means,
        [note],
        stds=runs_by_model.std(),
        highlight={METRIC_LABELS[metric]: "min" if metric in LOWER_IS_BETTER else "max" for metric in metrics},
    )


def compute_benchmark_means(data: ReportData) -> pd.DataFrame:
    """Average `score` by `model`, `seed`, `task` and `benchmark`. With several benchmarks, `all` is one more."""
    keys = ["model", "seed", "task", "benchmark"]
    runs = [
        data.select_shared_datasets(scores).assign(model=model, seed=seed)
        for model, scores_by_seed in data.model_scores.items()
        for seed, scores in scores_by_seed.items()
    ]
    if not runs:
        return pd.DataFrame(columns=[*keys, "score"])
    scores = pd.concat(runs)
    scores["benchmark"] = scores["benchmark"].map(format_benchmark_name)
    if scores["benchmark"].nunique() > 1:
        scores = pd.concat([scores, scores.assign(benchmark="all")])
    return scores.sort_values("task", kind="stable").groupby(keys, sort=False)["score"].mean().reset_index()


def make_benchmarks_table(data: ReportData) -> ReportTable | None:
    """Tabulate each model's mean score by task and benchmark, as in table 1 of the paper."""
    means = compute_benchmark_means(data)
    if means.empty:
        return None
    means["column"] = means["task"].map(LABEL_BY_TASK) + ": " + means["benchmark"]
    columns = list(means["column"].unique())
    models = pd.Index(list(data.model_scores), name="model")
    scores_by_cell = means.groupby(["model", "column"])["score"]
    return ReportTable(
        "Mean scores by benchmark",
        scores_by_cell.mean().unstack().reindex(index=models, columns=columns),
        stds=scores_by_cell.std().unstack(),
        highlight=dict.fromkeys(columns, "max"),
    )


def make_published_table(data: ReportData) -> ReportTable | None:
    """Tabulate the models' mean scores beside the paper's, if the study uses the paper's datasets and protocol."""
    if not _select_published_scores(data):
        return None
    scores_by_task = _join_dataset_scores(data).dropna().groupby("task")
    tasks = list(METRIC_BY_TASK)
    means = scores_by_task.mean().reindex(tasks).T.rename(columns=LABEL_BY_TASK).rename_axis("model")
    counts = scores_by_task.size().reindex(tasks, fill_value=0)
    splits = "are the paper's" if data.manifest.scoring.protocol == "replica" else "differ from the paper's"
    note = (
        f"Means over the {counts['classification']} classification and {counts['regression']} regression datasets in "
        f"common. The splits {splits}."
    )
    return ReportTable("Comparison with the paper's scores", means, [note], highlight=dict.fromkeys(means, "max"))


def make_datasets_table(data: ReportData) -> ReportTable | None:
    """Tabulate each model's score on each dataset, as in table 5 of the paper."""
    if not data.mean_scores:
        return None
    scores = _join_dataset_scores(data)
    datasets = next(iter(data.mean_scores.values())).set_index(KEY_COLUMNS).reindex(scores.index)
    openml_ids = datasets["openml_id"].mask(datasets["openml_id"] == "").rename("OpenML id")
    scores = scores.set_index([openml_ids, datasets["classes"].astype("Int64")], append=True)
    return ReportTable(
        "Scores by dataset", scores, ["Means over seeds."], highlight=dict.fromkeys(scores, "max"), highlight_axis=1
    )


def _join_dataset_scores(data: ReportData) -> pd.DataFrame:
    """Return scores of shape [datasets, models], including the published models where they are comparable."""
    study_scores = {model: scores.set_index(KEY_COLUMNS)["score"] for model, scores in data.mean_scores.items()}
    return pd.DataFrame(study_scores | _select_published_scores(data))


def _select_published_scores(data: ReportData) -> dict[str, pd.Series]:
    """Return the paper's scores on the study's datasets, or nothing unless the study uses the paper's protocol."""
    scoring = data.manifest.scoring
    has_paper_protocol = scoring.protocol in ("paper", "replica") and scoring.limits == ProtocolSettings().limits
    if not has_paper_protocol or not data.mean_scores:
        return {}
    datasets = next(iter(data.mean_scores.values()))[[*KEY_COLUMNS, "openml_id"]]
    published_scores = {}
    for model in PUBLISHED_MODELS:
        scores = datasets.merge(load_published_scores(model))
        if len(scores):
            published_scores[f"{model} (published)"] = scores.set_index(KEY_COLUMNS)["score"]
    return published_scores


def make_sweeps_table(sweeps: pd.DataFrame) -> ReportTable:
    """Tabulate each model's mean score at each level of each robustness sweep, given the result of `load_sweeps`."""
    if sweeps.empty:
        return ReportTable("Robustness", pd.DataFrame())
    scores_by_cell = sweeps.groupby(["task", "sweep", "level", "model"])["score"]
    means, stds = (
        cells.unstack().rename(index=LABEL_BY_TASK, level="task").rename_axis(index={"task": "metric"})
        for cells in (scores_by_cell.mean(), scores_by_cell.std())
    )
    settings = "Suite {suite}, protocol fair, {rows} rows, {features} features, {splits} split(s)."
    notes = [f"{settings.format(**sweeps.attrs['settings'])} {STD_NOTE}"]
    excluded_datasets = sweeps.attrs.get("left_out")
    if excluded_datasets:
        notes.append(f"Excluded for a missing score, whose cause is in the CSV files: {', '.join(excluded_datasets)}.")
    return ReportTable("Robustness", means, notes, stds=stds)
