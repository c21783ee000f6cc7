"""Loading, running and monitoring a study."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tabjepa.api.outputs import validate_output_directory
from tabjepa.evaluation.suites import validate_suite
from tabjepa.storage import Location
from tabjepa.study import loading
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.specification import Study
from tabjepa.study.status import RunStatus, read_run_status
from tabjepa.study.submission import preview_study
from tabjepa.tracking.store import get_tracking_uri

if TYPE_CHECKING:
    from tabjepa.api.results import StudyResults
    from tabjepa.api.summary import StudySummary
    from tabjepa.api.tracking import TrackingLinks
    from tabjepa.runner.watcher import StudyListener

# A local path, or an s3:// address.
DirectoryAddress = str | os.PathLike[str]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SubmissionResult:
    """The outcome of `submit_study`.

    Attributes:
        summary: The tables, warnings and verdict of the whole study directory.
        failed_runs: The names of the submitted runs that did not finish.
        scoring_errors: One message for each model that could not be scored.
        tracking_links: Where to see the study in MLflow, or None if the study ran locally or the sync failed.
    """

    summary: "StudySummary"
    failed_runs: list[str]
    scoring_errors: list[str]
    tracking_links: "TrackingLinks | None"

    @property
    def has_failures(self) -> bool:
        """Whether any run or any scoring job failed."""
        return bool(self.failed_runs or self.scoring_errors)


def load_study(source: Mapping[str, Any] | str | os.PathLike[str], overrides: Sequence[str] = ()) -> Study:
    """Load and validate a study.

    Args:
        source: The path of a study file, the name of a bundled study such as "smoke", or a dict with the keys of a
            study file. Relative paths in a dict start at the working directory.
        overrides: `KEY=VALUE` strings with a dotted key and a YAML value, as for `--set`.

    Raises:
        InputError: The study is invalid. The message names the key.

    Example:
        >>> study = load_study({"extends": "smoke", "seeds": [0, 1]})
        >>> [run.name for run in study.runs]
        ['ds/seed-0', 'jepa/seed-0', 'ds/seed-1', 'jepa/seed-1']
    """
    study = loading.load_study(source, overrides)
    validate_suite(study.settings.scoring.suite)
    return study


def run_study(study: Study, output_directory: DirectoryAddress, *, local: bool = False) -> "StudyResults":
    """Train, score and compare a study's runs, and write its report. Call it again to resume or extend the study.

    A run that fails does not raise: the failure is logged, and `results.runs` shows its state as "failed". Progress is
    logged at the INFO level of the `tabjepa` logger.

    Args:
        study: The result of `load_study`.
        output_directory: The study directory, as a local path or an s3:// address.
        local: Train one run at a time in this process, without Ray or MLflow. Otherwise, use the Ray cluster that
            RAY_ADDRESS names, or start one on this machine.

    Returns:
        The results of every run in the directory, including those of earlier calls.

    Raises:
        InputError: A custom component fails its checks, the study does not fit the hardware, or the directory holds
            a different study or is in use.
        RunError: Tuning found no winner, Ray did not start, or another process took over the directory.
    """
    from tabjepa.api.results import load_results

    submit_study(study, output_directory, local=local)
    return load_results(output_directory)


def submit_study(
    study: Study,
    output_directory: DirectoryAddress,
    *,
    local: bool = False,
    listeners: Sequence["StudyListener"] = (),
) -> SubmissionResult:
    """Run a study as `run_study` does, but return its cached summary, which is much faster for thousands of runs.

    Args:
        study: The result of `load_study`.
        output_directory: The study directory.
        local: Run without Ray or MLflow.
        listeners: Additional receivers of run events, such as a progress display.
    """
    directory = open_study_directory(output_directory)
    validate_output_directory(directory.root)
    if not local:
        get_tracking_uri(study.settings.tracking)
    study = prepare_study(study, directory)

    from tabjepa.api.summary import ReportListener
    from tabjepa.api.tracking import TrackingListener
    from tabjepa.report.tables import format_names
    from tabjepa.runner.study_runner import StudyRunner, create_backend

    backend = create_backend(local=local)
    report = ReportListener()
    tracking = TrackingListener(study.settings.tracking, directory)
    # Tracking comes last, since its final sync uploads the report.
    all_listeners = [*listeners, report] if local else [*listeners, report, tracking]
    outcome = StudyRunner(study, directory, backend, listeners=all_listeners).run_study()

    assert report.summary is not None
    submitted_runs = {run.name for run in outcome.study.runs}
    failed_runs = [name for name in report.summary.unfinished_runs if name in submitted_runs]
    for message in outcome.scoring_errors:
        logger.error("%s", message)
    if failed_runs:
        logger.error("%d of %d runs failed: %s", len(failed_runs), len(submitted_runs), format_names(failed_runs))
    return SubmissionResult(report.summary, failed_runs, list(outcome.scoring_errors), tracking.links)


def prepare_study(study: Study, directory: StudyDirectory | None) -> Study:
    """Return the study as `directory` would run it, after checking its custom components. Nothing is written."""
    study = preview_study(study, directory)
    from tabjepa.preflight.checks import run_preflight_checks

    run_preflight_checks(study)
    return study


def read_run_statuses(study_directory: DirectoryAddress) -> list[RunStatus]:
    """Return the state and progress of each run in a study directory."""
    directory = open_study_directory(study_directory)
    runs = directory.read_manifest().runs
    has_active_driver = directory.has_active_driver
    return [read_run_status(run, directory, has_active_driver) for run in runs]


def open_study_directory(address: DirectoryAddress) -> StudyDirectory:
    """Return the study directory at `address`, which need not exist yet."""
    return StudyDirectory(Location.from_address(address))
