"""A gallery of scatter plots of the synthetic tables that a prior generates."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import rankdata

from tabjepa.prior.table import Table

MAX_TABLE_COUNT = 48
COLUMN_COUNT = 8
PANEL_WIDTH_INCHES = 2
PANEL_HEIGHT_INCHES = 2.15
CLASS_COLOR_COUNT = 10  # of the colormap tab10
QUANTILE_BIN_COUNT = 8


def draw_gallery(tables: Sequence[Table]) -> Figure:
    """Plot the two most informative features of each of the first `MAX_TABLE_COUNT` tables, colored by the target."""
    tables = tables[:MAX_TABLE_COUNT]
    row_count = math.ceil(len(tables) / COLUMN_COUNT)
    figure = Figure(figsize=(PANEL_WIDTH_INCHES * COLUMN_COUNT, PANEL_HEIGHT_INCHES * row_count), layout="constrained")
    for position, table in enumerate(tables, start=1):
        _draw_table(figure.add_subplot(row_count, COLUMN_COUNT, position, xticks=[], yticks=[]), table)
    return figure


def _draw_table(axes: Axes, table: Table) -> None:
    features = table.values[:, :-1]
    target = table.values[:, -1]
    row_count, feature_count = features.shape
    ranking = np.argsort([-_compute_explained_variation(feature, target) for feature in features.T])
    x = features[:, ranking[0]]
    y = features[:, ranking[1]] if feature_count > 1 else target
    if table.class_count:
        task = f"{table.class_count} classes"
        colors = target % CLASS_COLOR_COUNT
        axes.scatter(x, y, s=5, c=colors, cmap="tab10", vmin=-0.5, vmax=CLASS_COLOR_COUNT - 0.5, linewidths=0)
    else:
        task = "regression"
        axes.scatter(x, y, s=5, c=rankdata(target), cmap="viridis", linewidths=0)
    axes.set_title(f"{row_count} by {feature_count}, {task}", fontsize="small")


def _compute_explained_variation(feature: np.ndarray, target: np.ndarray) -> float:
    """Return the target's between-group sum of squares, where the groups are quantile bins of `feature`."""
    ranks = rankdata(np.nan_to_num(feature)) - 1
    bin_indices = (QUANTILE_BIN_COUNT * ranks / len(feature)).astype(int)
    bin_sums = np.bincount(bin_indices, target - target.mean())
    bin_sizes = np.maximum(np.bincount(bin_indices), 1)
    return float((bin_sums**2 / bin_sizes).sum())
