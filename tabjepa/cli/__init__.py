"""The command line: each command parses its arguments, calls `tabjepa.api`, and prints the result.

Commands import the API inside their functions, so that `--help` loads no numerical library. Every command and flag is
named explicitly, so renaming a function or a parameter does not change the command line.
"""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import typer

from tabjepa.cli import evaluation, planning, prediction, studies, text
from tabjepa.cli.options import FAILURE_EXIT_CODE, INVALID_INPUT_EXIT_CODE
from tabjepa.errors import InputError, ReadingWarning, TabJEPAError
from tabjepa.telemetry import disable_telemetry

app = typer.Typer(
    help="Pretrain tabular foundation models and compare training recipes on real tables.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(studies.run_study)
app.command("plan")(planning.plan_study)
app.command("status")(studies.show_status)
app.command("report")(studies.write_report)
app.command("sync")(studies.sync_study)
app.command("sample")(planning.sample_prior)
app.command("fetch")(evaluation.fetch_suite)
app.command("score")(evaluation.score_model)
app.command("compare")(evaluation.compare_scores)
app.command("leaderboard")(evaluation.rank_models)
app.command("sweep")(evaluation.run_sweep)
app.command("predict")(prediction.predict_column)
app.command("finetune")(prediction.finetune_checkpoint)
app.add_typer(text.app, name="text")

logger = logging.getLogger("tabjepa")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since a live table replaces it to keep messages above the table."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def main() -> None:
    """Run the command in `sys.argv`, and exit. An expected error is printed without a traceback."""
    disable_telemetry()
    logger.handlers = [_StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        with _log_reading_warnings():
            app(prog_name="tabjepa")
    except (TabJEPAError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(INVALID_INPUT_EXIT_CODE if isinstance(error, InputError) else FAILURE_EXIT_CODE)


@contextlib.contextmanager
def _log_reading_warnings() -> Iterator[None]:
    """Show each `ReadingWarning` as one line, without its source location."""
    show_default_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if category is ReadingWarning:
            logger.warning("warning: %s", message)
        else:
            show_default_warning(message, category, *location)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield
