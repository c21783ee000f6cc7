"""The commands `run`, `status`, `report` and `sync`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tabjepa.cli.options import (
    FAILURE_EXIT_CODE,
    JsonOption,
    LocalOption,
    OverridesOption,
    StudyArgument,
    exit_on_interrupt,
)
from tabjepa.cli.output import print_json, print_summary, print_tables

if TYPE_CHECKING:
    from tabjepa.api.tracking import TrackingLinks

DIRECTORY_HELP = "The study directory: a local path or an s3:// address."
DirectoryArgument = Annotated[str, Argument(metavar="DIR", help=DIRECTORY_HELP)]


def run_study(
    study_file: StudyArgument,
    output_directory: Annotated[str, Option("--out", metavar="DIR", help=DIRECTORY_HELP)],
    overrides: OverridesOption = None,
    local: LocalOption = False,
) -> None:
    """Train, score and compare a study's runs. Run it again to resume."""
    from tabjepa.api.studies import load_study, submit_study

    with exit_on_interrupt():
        study = load_study(study_file, overrides or [])
        from tabjepa.cli.progress import create_progress_listener

        result = submit_study(study, output_directory, local=local, listeners=[create_progress_listener()])
    print_summary(result.summary)
    if result.tracking_links is not None:
        _print_tracking_links(result.tracking_links)
    if result.has_failures:
        raise Exit(FAILURE_EXIT_CODE)


def show_status(study_directory: DirectoryArgument, as_json: JsonOption = False) -> None:
    """Show each run's state, step, best validation metric, remaining patience, speed and data wait time."""
    from tabjepa.api.studies import read_run_statuses
    from tabjepa.report.run_tables import make_runs_table

    statuses = read_run_statuses(study_directory)
    if as_json:
        print_json([asdict(status) for status in statuses])
    else:
        print_tables(make_runs_table(statuses))


def write_report(study_directory: DirectoryArgument, as_json: JsonOption = False) -> None:
    """Write DIR/report.html from the results so far, and export its tables and figures to DIR/_report."""
    from tabjepa.api import summary
    from tabjepa.api.studies import open_study_directory

    directory = open_study_directory(study_directory)
    if as_json:
        print_json(summary.write_report_as_json(directory))
    else:
        print_summary(summary.write_report(directory))


def sync_study(
    study_directory: DirectoryArgument,
    tracking_uri: Annotated[
        str | None, Option("--uri", help="The MLflow store. Default: MLFLOW_TRACKING_URI, or else SQLite in DIR.")
    ] = None,
    experiment: Annotated[str, Option("--experiment", help="The name of the MLflow experiment.")] = "tabjepa",
) -> None:
    """Log to MLflow whatever it lacks of a study, for example after an outage or a --local run."""
    from tabjepa.api import tracking

    _print_tracking_links(tracking.sync_study(study_directory, tracking_uri, experiment))


def _print_tracking_links(links: "TrackingLinks") -> None:
    print(f"MLflow: {links.ui_instructions}")
    print(f"Learning curves by arm: {links.view_url}")
