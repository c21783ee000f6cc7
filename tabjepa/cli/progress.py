"""The live progress of a study: a table on a terminal, or one line for each change in a log."""

from rich.console import Group
from rich.live import Live

from tabjepa.cli.output import create_console, render_table
from tabjepa.report.run_tables import make_runs_table
from tabjepa.report.tables import format_number
from tabjepa.runner.watcher import RunEvent, StudyListener
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.status import RunStatus

MAX_ROW_COUNT = 16
REFRESHES_PER_SECOND = 1
STATE_DISPLAY_ORDER = ("running", "scoring", "failed", "stopped", "waiting", "done")


class ProgressLog(StudyListener):
    """Prints a line whenever the status of a run changes."""

    def on_run_event(self, event: RunEvent) -> None:
        """Print the run's status, unless it is the first one seen or is unchanged."""
        if event.previous_status not in (None, event.status):
            print(_format_status(event.status), flush=True)


class ProgressTable(StudyListener):
    """Shows the most active runs in a table that is redrawn in place."""

    def __init__(self) -> None:
        """Start without a table."""
        self._statuses: dict[str, RunStatus] = {}
        self._live: Live | None = None

    def on_phase_start(self, directory: StudyDirectory) -> None:
        """Show an empty table."""
        self._statuses = {}
        self._live = Live(
            console=create_console(),
            transient=True,
            refresh_per_second=REFRESHES_PER_SECOND,
            get_renderable=self._render_statuses,
        )
        self._live.start()

    def on_run_event(self, event: RunEvent) -> None:
        """Update the run's row for the next redraw."""
        self._statuses[event.status.run] = event.status

    def on_phase_end(self, directory: StudyDirectory, error: BaseException | None) -> None:
        """Erase the table."""
        if self._live is not None:
            self._live.stop()

    def _render_statuses(self) -> Group:
        statuses = list(self._statuses.values())  # A copy, since the watcher's thread adds runs.
        statuses.sort(key=lambda status: STATE_DISPLAY_ORDER.index(status.state))
        return render_table(make_runs_table(statuses[:MAX_ROW_COUNT]).to_text())


def create_progress_listener() -> StudyListener:
    """Return the progress display that suits stdout."""
    return ProgressTable() if create_console().is_terminal else ProgressLog()


def _format_status(status: RunStatus) -> str:
    line = f"{status.run}: {status.state}, step {status.step}/{status.max_steps}"
    if status.best is None:
        return line
    return (
        f"{line}, best {status.metric} {format_number(status.best)} (mean predictor {format_number(status.constant)}), "
        f"patience left {status.patience_left}, {format_number(status.steps_per_second, '.3g')} steps/s"
    )
