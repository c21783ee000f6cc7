"""The figures for studies with many arms, in which each arm has its own row or panel."""

from tabjepa.evaluation.metrics import METRIC_LABELS
from tabjepa.report.figures import extract_series
from tabjepa.report.plotting import (
    FONT_SIZE_POINTS,
    ReportFigure,
    create_panels,
    finalize_figure,
    plot_mean_curve,
    shorten_label,
)
from tabjepa.report.results import MAX_FEATURED_ARMS, ReportData

MAX_PLOTTED_ARMS = 48
FOREST_BASE_HEIGHT_INCHES = 0.55
FOREST_ROW_HEIGHT_INCHES = 0.115
LABEL_PADDING_INCHES = 0.15
LABEL_CHARACTER_INCHES = 0.052
GRID_COLUMN_COUNT = 4
GRID_PANEL_HEIGHT_INCHES = 0.62


def plot_contrasts(data: ReportData) -> ReportFigure | None:
    """Draw a forest plot of each arm's difference from the reference arm. Return None for fewer than two contrasts."""
    if not data.comparisons:
        return None
    metric = data.comparisons[0].contrast.metric
    reference_arm = data.reference_arm
    comparisons = [
        comparison
        for comparison in data.comparisons
        if comparison.contrast.b == reference_arm and comparison.contrast.metric == metric and comparison.seed_count
    ]
    if len(comparisons) < 2:
        return None

    plotted = sorted(comparisons[:MAX_PLOTTED_ARMS], key=lambda comparison: comparison.difference or 0)
    height_inches = FOREST_BASE_HEIGHT_INCHES + FOREST_ROW_HEIGHT_INCHES * len(plotted)
    figure, (axes,) = create_panels(1, panel_height_inches=height_inches)
    for row, comparison in enumerate(plotted):
        color = "C0" if comparison.winner else "gray"
        axes.plot(comparison.difference or 0, row, "o", color=color, markersize=2.5)
        if comparison.interval:
            axes.hlines(row, *comparison.interval, color=color, linewidth=0.8)
    labels = [shorten_label(comparison.contrast.a, max_length=22) for comparison in plotted]
    axes.axvline(0, color="black", linewidth=0.5)
    axes.set_xlabel(f"{METRIC_LABELS[metric]}: arm - {shorten_label(reference_arm, max_length=20)}")
    axes.set_ylim(-0.7, len(plotted) - 0.3)
    axes.set_yticks(range(len(plotted)), labels)

    caption = "Bars are 95% confidence intervals. Blue: significant after Holm's correction."
    return finalize_figure(
        f"Each arm against {reference_arm}",
        figure,
        _complete_caption(caption, len(comparisons)),
        left_margin_inches=LABEL_PADDING_INCHES + LABEL_CHARACTER_INCHES * max(map(len, labels)),
    )


def plot_all_arms(data: ReportData) -> ReportFigure | None:
    """Plot each arm's learning curve in a panel of its own. Return None if one panel can show all arms."""
    arms = [arm for arm in data.manifest.active_arms if arm in data.curves]
    if len(arms) <= MAX_FEATURED_ARMS:
        return None
    reference_arm = data.reference_arm
    metric = data.manifest.arms[reference_arm].recipe.stop.metric
    reference_series = extract_series(data.curves.get(reference_arm, {}).values(), metric)

    figure, panels = create_panels(min(len(arms), MAX_PLOTTED_ARMS), GRID_COLUMN_COUNT, GRID_PANEL_HEIGHT_INCHES)
    for axes in panels:  # Sharing fixes the limits, so it must precede all plotting.
        axes.sharex(panels[0])
        axes.sharey(panels[0])
    for index, (axes, arm) in enumerate(zip(panels, arms, strict=False)):
        series = extract_series(data.curves[arm].values(), metric)
        plot_mean_curve(
            axes, reference_series, "black", show_range=False, linewidth=0.5, marker="", label=reference_arm
        )
        plot_mean_curve(axes, series, "C0", marker="", label="the panel's arm")
        axes.set_title(shorten_label(arm, max_length=16))
        axes.tick_params(labelleft=index % GRID_COLUMN_COUNT == 0, labelbottom=index >= len(panels) - GRID_COLUMN_COUNT)

    caption = _complete_caption(f"{metric} by step.", len(arms))
    report_figure = finalize_figure("Every arm's learning curve", figure, caption, wspace=0.15, hspace=0.45)
    for axes in panels:
        axes.title.set_fontsize(FONT_SIZE_POINTS - 1)
    return report_figure


def _complete_caption(caption: str, arm_count: int) -> str:
    """Append a sentence if the figure omits some arms."""
    if arm_count <= MAX_PLOTTED_ARMS:
        return caption
    return f"{caption} Shows the first {MAX_PLOTTED_ARMS} of {arm_count} arms."
