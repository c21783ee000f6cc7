"""Printing tables, JSON and warnings."""

import logging
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json
from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from tabjepa.api.summary import StudySummary
    from tabjepa.report.tables import ReportTable, TextTable

# The width for output that is not a terminal, where no line should wrap.
LOG_WIDTH = 1000

logger = logging.getLogger(__name__)


def create_console() -> Console:
    """Return a console for the current stdout that prints text literally."""
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else LOG_WIDTH)


def render_table(table: "TextTable") -> Group:
    """Return a table with its title and notes, for a console."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in table.header:
        grid.add_column(Text(name), overflow="fold")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    notes = [Text(note, style="dim") for note in table.notes]
    return Group(Text(f"\n{table.title}", style="bold"), grid, *notes)


def print_tables(*tables: "ReportTable | TextTable") -> None:
    """Print each table that has rows."""
    for table in tables:
        text_table = table.to_text()
        if text_table.rows:
            create_console().print(render_table(text_table))


def print_json(value: Any) -> None:
    """Print `value` as JSON, with null for infinity and NaN."""
    print(to_json(value, indent=2, inf_nan_mode="null").decode())


def print_warnings(messages: Iterable[str]) -> None:
    """Print each message to stderr."""
    for message in messages:
        logger.warning("warning: %s", message)


def print_summary(summary: "StudySummary") -> None:
    """Print a study's tables, warnings and verdict, and the path of its report."""
    print_tables(*summary.tables)
    print_warnings(summary.warnings)
    print(f"\n{summary.verdict}\n\nReport: {summary.report_path}")
