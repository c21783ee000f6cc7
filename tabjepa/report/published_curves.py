"""The figure that compares runs of the `replica` network with the curves that the paper's authors recorded."""

import pandas as pd
from matplotlib.axes import Axes

from tabjepa.evaluation.published import load_published_curve
from tabjepa.report.figures import PlottedArm, extract_relative_mse, extract_series, list_plotted_arms
from tabjepa.report.plotting import ReportFigure, create_panels, finalize_figure
from tabjepa.report.results import ReportData
from tabjepa.training.recipe import Recipe

PANEL_TITLES = ("relative MSE", "latent loss", "target effective rank")
CAPTION = (
    "MSE is relative to the mean predictor's. Dashed lines: the authors' single run of the same objective and prior, "
    "at their model size and with their masks, which may differ from this study's."
)


def plot_published_curves(data: ReportData) -> ReportFigure | None:
    """Plot each `replica` arm with the authors' corresponding run. Return None if they recorded none of them."""
    recipes = data.manifest.recipes
    arms = [arm for arm in list_plotted_arms(data) if _is_replica_from_scratch(recipes[arm.name])]
    run_names = [_get_published_run_name(recipes[arm.name]) for arm in arms]
    published_curves = {name: load_published_curve(name) for name in dict.fromkeys(run_names)}
    if all(curve is None for curve in published_curves.values()):
        return None

    figure, panels = create_panels(len(PANEL_TITLES))
    for axes, title in zip(panels, PANEL_TITLES, strict=True):
        axes.set(title=title, xlabel="step", xscale="log")
    for arm, run_name in zip(arms, run_names, strict=True):
        _plot_curves(panels, arm, arm.curves, label=arm.name)
        published_curve = published_curves.pop(run_name, None)  # It is drawn once, in the color of its first arm.
        if published_curve is not None:
            _plot_curves(panels, arm, [published_curve], label=f"the authors' {run_name}", linestyle="--")
    return finalize_figure("Comparison with the authors' runs", figure, CAPTION)


def _is_replica_from_scratch(recipe: Recipe) -> bool:
    return recipe.model.name == "replica" and not recipe.model.args and not recipe.initial_weights.is_set


def _get_published_run_name(recipe: Recipe) -> str:
    if recipe.model.head_reads == "predictor":
        variant = "predictor-read"
    elif recipe.objective.latent_weight:
        variant = "jepa"
    else:
        variant = "ds"
    return f"{variant} on {recipe.prior.name}"


def _plot_curves(panels: list[Axes], arm: PlottedArm, curves: list[pd.DataFrame], **style: str) -> None:
    mse_axes, loss_axes, rank_axes = panels
    arm.plot_seed_mean(mse_axes, extract_relative_mse(curves), **style)
    arm.plot_seed_mean(loss_axes, extract_series(curves, "latent_loss"), **style)
    arm.plot_seed_mean(rank_axes, extract_series(curves, "target_rank"), **style)
