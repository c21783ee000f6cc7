"""Tables that stay numeric until they are rendered as text, CSV or LaTeX."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from tabjepa.tables.io.writer import format_csv

DEFAULT_FLOAT_FORMAT = ".3f"
MISSING_TEXT = "-"
STD_SEPARATOR = " ± "
MAX_LISTED_NAMES = 5
# pandas' own escaping covers only the first ten of these.
LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these two would be parsed as options of the preceding line break.
        "[": "{[}",
        "*": "{*}",
        "²": "$^2$",
        "±": r"$\pm$",
    }
)

NumberFormat = str | Callable[[Any], str]  # a format specification such as ".3f", or a function


@dataclass(frozen=True)
class TextTable:
    """A table of formatted strings, ready to print or to cache as JSON.

    Attributes:
        title: The heading.
        header: The column names.
        rows: The cells of each row.
        notes: Sentences to show below the table.

    """

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()

    def to_text(self) -> Self:
        """Return this table, so that it can be printed wherever a `ReportTable` can."""
        return self


@dataclass(frozen=True, eq=False)
class ReportTable:
    """A data frame of unrounded values, with the instructions for rendering it.

    Attributes:
        title: The heading.
        data: The values. Named index levels are rendered as leading columns, and an unnamed index is omitted.
        notes: Sentences to show below the table.
        formats: The format of each numeric column. Floats default to `DEFAULT_FLOAT_FORMAT`.
        stds: Standard deviations for some columns of `data`, with the same index.
        labels: Headers to show in place of column names. CSV files keep the names, on which users' scripts depend.
        csv_only_columns: The columns that only the CSV file has.
        highlight: The columns whose best values are bold, and whether the maximum or the minimum is best.
        highlight_axis: 0 for the best value of each column, or 1 for the best of each row.

    """

    title: str
    data: pd.DataFrame
    notes: Sequence[str] = ()
    formats: Mapping[str, NumberFormat] = field(default_factory=dict)
    stds: pd.DataFrame | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    csv_only_columns: Collection[str] = ()
    highlight: Mapping[str, Literal["max", "min"]] = field(default_factory=dict)
    highlight_axis: Literal[0, 1] = 0

    def to_text(self) -> TextTable:
        """Format every cell. A mean with a standard deviation becomes "mean ± std", and a missing value "-"."""
        header = [str(level.name) for level in self._index_levels]
        header += [self.labels.get(name, str(name)) for name in self._shown_columns]
        columns = [[_format_cell(value, "g") for value in level] for level in self._index_levels]
        columns += [self._format_column(name) for name in self._shown_columns]
        rows = [list(row) for row in zip(*columns, strict=True)]
        return TextTable(self.title, header, rows, list(self.notes))

    def to_csv(self) -> str:
        """Render unrounded values as CSV, with the standard deviations of a column `NAME` in `NAME sd`.

        Text is escaped so that no spreadsheet evaluates it as a formula.
        """
        columns = [pd.Series(level) for level in self._index_levels]
        for name, values in self.data.items():
            columns.append(values)
            stds = self._get_stds(name)
            if stds.notna().any():
                columns.append(stds.rename(f"{name} sd"))
        return format_csv(pd.concat([column.reset_index(drop=True) for column in columns], axis=1))

    def to_latex(self) -> str:
        """Render a `tabular` environment for the booktabs package."""
        text = self.to_text()
        is_numeric = self.find_numeric_columns()
        # Columns are addressed by position, because an arm may have the name of an index level.
        cells = pd.DataFrame(text.rows, columns=range(len(text.header)))
        for position, column in list(cells.items()):
            cells[position] = _format_latex_numbers(column) if is_numeric[position] else column.map(_escape_latex)
        styles = np.where(self.find_best_cells(), "textbf:--rwrap;", "")
        styler = cells.style.hide(axis="index").apply(lambda _: styles, axis=None)
        styler.format_index(lambda position: _escape_latex(text.header[position]), axis="columns")
        return styler.to_latex(column_format="".join(np.where(is_numeric, "r", "l")), hrules=True)

    def find_numeric_columns(self) -> list[bool]:
        """Return whether each column of `to_text` holds numbers."""
        columns = [*self._index_levels, *(self.data[name] for name in self._shown_columns)]
        return [pd.api.types.is_numeric_dtype(column) for column in columns]

    def find_best_cells(self) -> np.ndarray:
        """Return whether each cell of `to_text` is highlighted. Values that are equal as displayed are tied."""
        signed_values = pd.DataFrame(np.nan, range(len(self.data)), self._shown_columns)
        for name, direction in self.highlight.items():
            displayed = pd.to_numeric(self._format_values(name, self.data[name]), errors="coerce")
            signed_values[name] = displayed if direction == "max" else -displayed
        is_best = signed_values.rank(axis=self.highlight_axis, ascending=False, method="min") == 1
        return np.hstack([np.zeros((len(self.data), len(self._index_levels)), bool), is_best])

    @property
    def _index_levels(self) -> list[pd.Index]:
        return [self.data.index.get_level_values(name) for name in self.data.index.names if name is not None]

    @property
    def _shown_columns(self) -> list[str]:
        return [name for name in self.data.columns if name not in self.csv_only_columns]

    def _get_stds(self, name: str) -> pd.Series:
        if self.stds is None or name not in self.stds:
            return pd.Series(np.nan, self.data.index)
        return self.stds[name].reindex(self.data.index)

    def _format_values(self, name: str, values: pd.Series) -> list[str]:
        default_format = "d" if pd.api.types.is_integer_dtype(values) else DEFAULT_FLOAT_FORMAT
        return [_format_cell(value, self.formats.get(name, default_format)) for value in values]

    def _format_column(self, name: str) -> list[str]:
        means = self._format_values(name, self.data[name])
        stds = self._format_values(name, self._get_stds(name))
        return [
            mean if std == MISSING_TEXT else mean + STD_SEPARATOR + std for mean, std in zip(means, stds, strict=True)
        ]


def _format_cell(value: Any, number_format: NumberFormat) -> str:
    if pd.isna(value):
        return MISSING_TEXT
    if isinstance(value, str | bool):
        return str(value)
    return number_format(value) if callable(number_format) else format(value, number_format)


def _escape_latex(text: str) -> str:
    return re.sub(r"\s+", " ", text).translate(LATEX_ESCAPES)


def _format_latex_numbers(cells: pd.Series) -> list[str]:
    """Typeset signs in math mode, and pad means that have no standard deviation so that the decimal points align."""
    longest_std = max((cell.partition(STD_SEPARATOR)[2] for cell in cells), key=len, default="")
    padding = rf"\phantom{{{_escape_latex(STD_SEPARATOR + longest_std)}}}" if longest_std else ""
    formatted_cells = []
    for cell in cells:
        latex = re.sub(r"^[-+](?=.)", r"$\g<0>$", _escape_latex(cell))
        formatted_cells.append(latex if STD_SEPARATOR in cell else latex + padding)
    return formatted_cells


def format_number(value: float | None, format_spec: str = DEFAULT_FLOAT_FORMAT) -> str:
    """Format a number, or return "-" for None or NaN."""
    return _format_cell(value, format_spec)


def format_names(names: Collection[str], separator: str = ", ") -> str:
    """Join the first `MAX_LISTED_NAMES` names, and count the rest, as in "a, b, c, d, e and 2 more"."""
    text = separator.join(list(names)[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def format_count(count: int, noun: str) -> str:
    """Format a count with a noun that has a regular plural, as in "1 seed" and "2 seeds"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
