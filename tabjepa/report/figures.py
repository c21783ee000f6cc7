"""The figures in which each panel shows all featured arms. A `plot_*` function returns None if it has no data."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from tabjepa.evaluation.metrics import METRIC_BY_TASK, METRIC_LABELS
from tabjepa.evaluation.scores import compute_mean_scores
from tabjepa.evaluation.sweeps import SWEEPS
from tabjepa.report.plotting import (
    ReportFigure,
    assign_colors,
    create_panels,
    finalize_figure,
    plot_mean_curve,
    shorten_label,
)
from tabjepa.report.results import ReportData
from tabjepa.report.score_tables import LABEL_BY_TASK, compute_benchmark_means

CURVE_TITLES = {
    "value_mse": "MSE, independent cells",
    "target_column_value_mse": "MSE, target column",
    "train_value_loss": "training value loss",
    "latent_loss": "latent loss",
    "target_cosine": "target cosine",
    "target_rank": "target effective rank",
}
COST_LABELS = {"total_steps": "steps", "total_flops": "FLOPs", "total_seconds": "seconds"}
BASELINE_LINE_STYLES = ("--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (1, 3)), (0, (8, 4)))
MEAN_PREDICTOR_STYLE: dict[str, Any] = {"color": "gray", "linestyle": ":", "linewidth": 0.7}
# With more arms the bands would merge, so only the leading arms keep theirs.
MAX_ARMS_WITH_RANGE = 3
MAX_SWEEP_MODELS_WITH_RANGE = 6
MAX_PRIOR_LABEL_LENGTH = 8


@dataclass(frozen=True)
class PlottedArm:
    """An arm with the style that it has in every figure.

    Attributes:
        name: The arm's name.
        curves: The curve of each of its seeds.
        color: Its color.
        show_range: Whether the range of its seeds is shaded.

    """

    name: str
    curves: list[pd.DataFrame]
    color: Any
    show_range: bool

    def plot_seed_mean(self, axes: Axes, series: list[pd.Series], **style: Any) -> None:
        """Plot the mean of `series`, which has one element per seed, in this arm's style."""
        plot_mean_curve(axes, series, self.color, self.show_range, **style)


def list_plotted_arms(data: ReportData) -> list[PlottedArm]:
    """Return the featured arms that have curves."""
    has_few_arms = len(data.featured_arms) <= MAX_ARMS_WITH_RANGE
    return [
        PlottedArm(arm, list(data.curves[arm].values()), color, show_range=has_few_arms or arm in data.leading_arms)
        for arm, color in assign_colors(data.featured_arms).items()
        if arm in data.curves
    ]


def extract_series(curves: Iterable[pd.DataFrame], metric: str) -> list[pd.Series]:
    """Return the values of `metric` by step, for each curve that has it."""
    return [curve[metric].dropna() for curve in curves if metric in curve]


def extract_relative_mse(curves: Iterable[pd.DataFrame]) -> list[pd.Series]:
    """Return each curve's validation MSE by step, as a fraction of the mean predictor's."""
    return [(curve["value_mse"] / curve["constant_mse"]).dropna() for curve in curves]


def plot_learning_curves(data: ReportData) -> ReportFigure | None:
    """Plot each validation metric against the step, as in figure 2 of the paper."""
    arms = list_plotted_arms(data)
    titles = dict(CURVE_TITLES)
    for recipe in data.manifest.recipes.values():
        titles |= {f"{term}_loss": f"{term} loss" for term in recipe.objective.terms}
    metrics = _filter_recorded_metrics(arms, titles)
    if not metrics:
        return None
    figure, panels = create_panels(len(metrics))
    for axes, metric in zip(panels, metrics, strict=True):
        axes.set(title=shorten_label(titles[metric]), xlabel="step")
        for arm in arms:
            arm.plot_seed_mean(axes, extract_series(arm.curves, metric), label=arm.name)
            if metric.endswith("value_mse"):
                mean_predictor_mse = arm.curves[0][metric.replace("value", "constant")].dropna().iloc[0]
                axes.axhline(mean_predictor_mse, label="mean predictor", **MEAN_PREDICTOR_STYLE)
    caption = (
        "Measured on held-out tables from the prior, except for the training loss. "
        "The mean predictor outputs each column's mean."
    )
    return finalize_figure("Learning curves", figure, _complete_caption(caption, data))


def plot_collapse_diagnostics(data: ReportData) -> ReportFigure | None:
    """Plot three indicators of collapse for each prior on which an arm has a predictor, as in figure 5 of the paper."""
    recipes = data.manifest.recipes
    arms_by_prior: dict[str, list[PlottedArm]] = {}
    for arm in list_plotted_arms(data):
        if recipes[arm.name].model.predictor_layers:
            arms_by_prior.setdefault(recipes[arm.name].prior.name, []).append(arm)
    if not arms_by_prior:
        return None
    titles = ("relative MSE", "pairwise cosine", "effective rank")
    figure, panels = create_panels(len(titles) * len(arms_by_prior))
    for index, (prior, arms) in enumerate(arms_by_prior.items()):
        prior_panels = panels[index * len(titles) : (index + 1) * len(titles)]
        for axes, title in zip(prior_panels, titles, strict=True):
            axes.set(title=f"{shorten_label(prior, MAX_PRIOR_LABEL_LENGTH)}: {title}", xlabel="step")
        mse_axes, cosine_axes, rank_axes = prior_panels
        for arm in arms:
            arm.plot_seed_mean(mse_axes, extract_relative_mse(arm.curves), label=arm.name)
            for axes, statistic in ((cosine_axes, "cosine"), (rank_axes, "rank")):
                arm.plot_seed_mean(axes, extract_series(arm.curves, f"target_{statistic}"))
                arm.plot_seed_mean(axes, extract_series(arm.curves, f"predictor_{statistic}"), linestyle="--")
        mse_axes.axhline(1, **MEAN_PREDICTOR_STYLE)
    caption = (
        "MSE is relative to the mean predictor's. Solid lines: the target embeddings. "
        "Dashed lines: the predictor's output."
    )
    return finalize_figure("Collapse diagnostics", figure, _complete_caption(caption, data))


def plot_scores_against_cost(data: ReportData) -> ReportFigure | None:
    """Plot the mean scores against steps, FLOPs and time, as in figure 4 of the paper."""
    arms = list_plotted_arms(data)
    suite_metrics = _filter_recorded_metrics(arms, METRIC_BY_TASK.values())
    if not suite_metrics:
        return None
    plots = [(metric, cost) for cost in COST_LABELS for metric in suite_metrics]
    # The suite is scored at few steps, so the validation error shows what happens between them.
    plots += [("target_column_value_mse", cost) for cost in ("total_flops", "total_seconds")]
    baseline_means = {
        name: compute_mean_scores(data.select_shared_datasets(scores)) for name, scores in data.baselines.items()
    }

    figure, panels = create_panels(len(plots))
    for axes, (metric, cost) in zip(panels, plots, strict=True):
        is_suite_metric = metric in suite_metrics
        title = f"mean {METRIC_LABELS[metric]}" if is_suite_metric else CURVE_TITLES[metric]
        axes.set(title=title, xlabel=COST_LABELS[cost])
        for arm in arms:
            marker = "." if is_suite_metric else ""
            arm.plot_seed_mean(axes, _index_by_cost(arm.curves, metric, cost), label=arm.name, marker=marker)
            finished_series = _index_by_cost(data.get_finished_curves(arm.name), metric, cost)
            if finished_series and arm.show_range:
                final_costs = [series.index[-1] for series in finished_series]
                final_values = [series.iloc[-1] for series in finished_series]
                axes.plot(final_costs, final_values, "x", color=arm.color, markersize=2.5, markeredgewidth=0.5)
        for (name, means), line_style in zip(baseline_means.items(), BASELINE_LINE_STYLES, strict=False):
            if metric in means:
                axes.axhline(means[metric], color="gray", linestyle=line_style, linewidth=0.7, label=name)
        axes.update_datalim([(0, 0)], updatey=False)  # Without the origin, equal budgets would look far apart.
        axes.autoscale_view()
    caption = "Costs include earlier stages. Crosses mark final checkpoints."
    return finalize_figure("Scores against steps, FLOPs and time", figure, _complete_caption(caption, data))


def _index_by_cost(curves: Iterable[pd.DataFrame], metric: str, cost: str) -> list[pd.Series]:
    """Index each seed's values by the mean cost of that step over the seeds, so that the seeds share x coordinates."""
    frames = [curve[[cost, metric]].dropna() for curve in curves if metric in curve]
    frames = [frame for frame in frames if len(frame)]
    if not frames:
        return []
    mean_costs = pd.concat([frame[cost] for frame in frames], axis=1).mean(axis=1)
    return [frame[metric].groupby(mean_costs[frame.index]).mean() for frame in frames]


def plot_benchmark_means(data: ReportData) -> ReportFigure | None:
    """Plot each model's mean score by task and benchmark, as in figure 3 of the paper."""
    means = compute_benchmark_means(data)
    if means.empty:
        return None
    baselines = [model for model in data.model_scores if model not in data.scores]
    colors = assign_colors([*data.featured_arms, *baselines])
    models = [model for model in data.model_scores if model in colors]
    offsets = np.linspace(-0.4, 0.4, len(models) + 2)[1:-1]

    figure, panels = create_panels(means["task"].nunique(), max_columns=1, panel_height_inches=1.2)
    for axes, (task, task_means) in zip(panels, means.groupby("task"), strict=True):
        benchmarks = list(task_means["benchmark"].unique())
        positions = np.arange(len(benchmarks))
        axes.set(title=f"mean {LABEL_BY_TASK[task]}", xlim=(-0.5, len(benchmarks) - 0.5))
        axes.set_xticks(positions, [name.replace(" from ", " from\n") for name in benchmarks], parse_math=False)
        for model, offset in zip(models, offsets, strict=True):
            scores = task_means[task_means["model"] == model].groupby("benchmark")["score"]
            summary = scores.agg(["mean", "min", "max"]).reindex(benchmarks)
            marker = "s" if model in baselines else "o"
            axes.plot(positions + offset, summary["mean"], marker, color=colors[model], markersize=2.5, label=model)
            axes.vlines(positions + offset, summary["min"], summary["max"], color=colors[model], linewidth=0.7)
    caption = "Bars show the range over seeds."
    return finalize_figure("Means by benchmark", figure, _complete_caption(caption, data))


def plot_sweeps(sweeps: pd.DataFrame, arms: Iterable[str] = ()) -> ReportFigure | None:
    """Plot each model's mean score against the level of each robustness sweep.

    Args:
        sweeps: The result of `load_sweeps`.
        arms: The featured arms, which get the colors that they have in the other figures.

    """
    if sweeps.empty:
        return None
    colors = assign_colors([*arms, *sweeps["model"].unique()])
    show_range = len(colors) <= MAX_SWEEP_MODELS_WITH_RANGE
    plots = [(name, task) for name in SWEEPS for task in sorted(sweeps["task"].unique())]
    figure, panels = create_panels(len(plots))
    for axes, (name, task) in zip(panels, plots, strict=True):
        scores = sweeps[(sweeps["sweep"] == name) & (sweeps["task"] == task)]
        for model, model_scores in scores.groupby("model"):
            curves = [run.set_index("level")["score"] for _, run in model_scores.groupby("seed")]
            plot_mean_curve(axes, curves, colors[model], show_range, label=model, marker=".")
        axes.set(title=f"mean {LABEL_BY_TASK[task]}", xlabel=SWEEPS[name].label)
        if name == "context":
            levels = scores["level"].unique()
            axes.set_xscale("log", base=2)
            axes.set_xticks(levels, [f"{level:g}" for level in levels])
    caption = "Feature noise and missing cells affect context and test rows. Label noise affects only context rows."
    return finalize_figure("Robustness", figure, caption)


def _filter_recorded_metrics(arms: list[PlottedArm], metrics: Iterable[str]) -> list[str]:
    recorded_metrics = {metric for arm in arms for curve in arm.curves for metric in curve.columns}
    return [metric for metric in metrics if metric in recorded_metrics]


def _complete_caption(caption: str, data: ReportData) -> str:
    """Append a sentence if the figure omits some arms."""
    arm_count = len(data.manifest.arms)
    if len(data.featured_arms) == arm_count:
        return caption
    return f"{caption} Shows {len(data.featured_arms)} of {arm_count} arms: those in the verdict, and the best-scoring."
