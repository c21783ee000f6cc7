"""The layout and style that all figures share. Each figure is as wide as one column of a two-column paper."""

import io
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

FIGURE_WIDTH_INCHES = 3.25
PANEL_HEIGHT_INCHES = 1.35
LEFT_MARGIN_INCHES = 0.33
RIGHT_MARGIN_INCHES = 0.12
TOP_MARGIN_INCHES = 0.18
BOTTOM_MARGIN_INCHES = 0.34
LEGEND_ROW_INCHES = 0.14
FONT_SIZE_POINTS = 6.5
TICK_FONT_SIZE_POINTS = 6.0
MAX_LABEL_LENGTH = 30
MAX_LEGEND_COLUMNS = 3
LEGEND_WIDTH_CHARACTERS = 60
LEGEND_HANDLE_CHARACTERS = 5
MAX_MARKED_POINTS = 3  # A line with more points has no markers.


@dataclass(frozen=True)
class ReportFigure:
    """A figure with the text that accompanies it in the report.

    Attributes:
        title: The heading.
        figure: The plot.
        caption: The text below it.

    """

    title: str
    figure: Figure
    caption: str


def render_figure(report_figure: ReportFigure, file_format: str) -> bytes:
    """Render a figure as "svg" or "pdf", without a timestamp."""
    buffer = io.BytesIO()
    date_key = "Date" if file_format == "svg" else "CreationDate"
    # PDF fonts are TrueType, since publishers reject Type 3. SVG text is left to the browser, which has a font for
    # every script.
    with rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        report_figure.figure.savefig(buffer, format=file_format, metadata={date_key: None})
    return buffer.getvalue()


def assign_colors(names: Iterable[str]) -> dict[str, Any]:
    """Return a distinct RGBA color for each distinct name."""
    names = list(dict.fromkeys(names))
    if len(names) <= colormaps["tab10"].N:
        palette = colormaps["tab10"](range(len(names)))
    else:
        palette = colormaps["turbo"](np.linspace(0, 1, len(names)))
    return dict(zip(names, map(tuple, palette), strict=True))


def shorten_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Replace the middle of a long label with an ellipsis. The end is kept, since the arms of a grid differ there."""
    if len(label) <= max_length:
        return label
    half_length = max_length // 2
    return f"{label[: half_length - 1]}…{label[-half_length:]}"


def plot_mean_curve(axes: Axes, curves: list[pd.Series], color: Any, show_range: bool = True, **style: Any) -> None:
    """Plot the mean of several seeds' curves.

    Args:
        axes: The panel to draw in.
        curves: One series per seed, indexed by the x coordinate.
        color: The color of the line and the band.
        show_range: Whether to shade the band between the lowest and the highest seed.
        **style: Further arguments for `Axes.plot`.

    """
    curves = [curve for curve in curves if len(curve)]
    if not curves:
        return
    if all(len(curve) == 1 for curve in curves):
        # A line from one seed's last step to another's would look like a trend, so they become a single point.
        mean_x = np.mean([curve.index[0] for curve in curves])
        curves = [curve.set_axis([mean_x]) for curve in curves]
    # Seeds are scored at different steps, so each is interpolated at the steps of the others.
    values = pd.concat(curves, axis=1).sort_index().interpolate("index", limit_area="inside")
    marker = "." if len(values) <= MAX_MARKED_POINTS else ""
    defaults: dict[str, Any] = {"linewidth": 0.9, "markersize": 3, "marker": marker}
    axes.plot(values.index, values.mean(axis=1), color=color, **(defaults | style))
    if show_range and len(curves) > 1:
        axes.fill_between(values.index, values.min(axis=1), values.max(axis=1), color=color, alpha=0.2, linewidth=0)


def create_panels(
    panel_count: int, max_columns: int = 2, panel_height_inches: float = PANEL_HEIGHT_INCHES
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of styled panels, in reading order."""
    column_count = min(max_columns, panel_count)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, panel_height_inches * row_count))
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[:].set_linewidth(0.5)
        axes.tick_params(which="both", labelsize=TICK_FONT_SIZE_POINTS, length=2, width=0.5, pad=1)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
            axis.offsetText.set_fontsize(TICK_FONT_SIZE_POINTS)
            axis.labelpad = 1
    return figure, panels


def finalize_figure(
    title: str,
    figure: Figure,
    caption: str,
    left_margin_inches: float = LEFT_MARGIN_INCHES,
    wspace: float = 0.33,
    hspace: float = 0.6,
) -> ReportFigure:
    """Add one legend below the panels, and set the fonts and margins.

    The margins are fixed, because a layout engine would draw everything twice.

    Args:
        title: The heading.
        figure: A figure from `create_panels`.
        caption: The text below the figure.
        left_margin_inches: The room for the leftmost tick labels.
        wspace: The space between columns, as a fraction of a panel's width.
        hspace: The space between rows, as a fraction of a panel's height.

    """
    for axes in figure.axes:
        axes.set_title(axes.get_title(), fontsize=FONT_SIZE_POINTS, pad=3, parse_math=False)
        axes.xaxis.label.set_fontsize(FONT_SIZE_POINTS)
    legend_inches = LEGEND_ROW_INCHES * _add_legend(figure)
    height_inches = figure.get_figheight() + legend_inches
    figure.set_figheight(height_inches)
    figure.subplots_adjust(
        left=left_margin_inches / FIGURE_WIDTH_INCHES,
        right=1 - RIGHT_MARGIN_INCHES / FIGURE_WIDTH_INCHES,
        top=1 - TOP_MARGIN_INCHES / height_inches,
        bottom=(BOTTOM_MARGIN_INCHES + legend_inches) / height_inches,
        wspace=wspace,
        hspace=hspace,
    )
    return ReportFigure(title, figure, caption)


def _add_legend(figure: Figure) -> int:
    """Add a legend with the distinct labels of all panels, and return its number of rows."""
    handles = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles[label] = handle
    labels = [shorten_label(label) for label in handles]
    entry_width = LEGEND_HANDLE_CHARACTERS + max(map(len, labels), default=0)
    column_count = min(MAX_LEGEND_COLUMNS, LEGEND_WIDTH_CHARACTERS // entry_width)
    figure.legend(
        handles.values(),
        labels,
        loc="lower center",
        ncols=column_count,
        frameon=False,
        fontsize=FONT_SIZE_POINTS,
        handlelength=1.5,
        columnspacing=1,
        borderpad=0,
    )
    return math.ceil(len(labels) / column_count)
