"""Writing a study's report, and the summary of it that the terminal shows."""

import contextlib
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from tabjepa.errors import InputError
from tabjepa.report.contrast_tables import make_seed_comparison_table, make_sign_test_table
from tabjepa.report.results import ReportData
from tabjepa.report.run_tables import make_runs_table, make_trials_table
from tabjepa.report.score_tables import make_mean_scores_table
from tabjepa.report.study_warnings import list_arm_warnings, list_score_warnings, list_warnings
from tabjepa.report.tables import TextTable
from tabjepa.report.verdict import build_verdict_json
from tabjepa.runner.watcher import StudyListener
from tabjepa.study.directory import StudyDirectory

MAX_ROW_COUNT = 40
# The key of the directory's content digest in the cached summary.
DIGEST_KEY = "stamp"


@dataclass(frozen=True)
class StudySummary:
    """The main findings of a study, formatted for a terminal.

    Attributes:
        tables: The tuning trials, runs, mean scores and comparisons, each cut to `MAX_ROW_COUNT` rows.
        warnings: Reasons to doubt the scores or the comparison.
        verdict: The conclusion, in sentences.
        unfinished_runs: The names of the runs that are not both trained and scored.
        report_path: The address of the HTML report.
    """

    tables: list[TextTable]
    warnings: list[str]
    verdict: str
    unfinished_runs: list[str]
    report_path: str

    @classmethod
    def from_report_data(cls, data: ReportData, directory: StudyDirectory) -> Self:
        """Summarize `data`, which was read from `directory`."""
        tables = [
            make_trials_table(data),
            make_runs_table(data.statuses),
            make_mean_scores_table(data),
            make_sign_test_table(data),
            make_seed_comparison_table(data),
        ]
        return cls(
            tables=[_truncate_table(table.to_text()) for table in tables],
            warnings=list_score_warnings(data) + list_arm_warnings(data),
            verdict=data.verdict,
            unfinished_runs=[status.run for status in data.statuses if status.state != "done"],
            report_path=str(directory.report_file),
        )


class ReportListener(StudyListener):
    """Writes the report when a study's runs have ended.

    With thousands of runs that takes minutes, so it is skipped if the directory is unchanged since the last report.

    Attributes:
        summary: None until the runs have ended.
    """

    def __init__(self) -> None:
        """Start without a summary."""
        self.summary: StudySummary | None = None

    def on_phase_end(self, directory: StudyDirectory, error: BaseException | None) -> None:
        """Write the report and cache its summary, unless the phase is tuning or has failed."""
        if error is not None or not directory.is_scored:
            return
        self.summary = _read_cached_summary(directory)
        if self.summary is None:
            self.summary = StudySummary.from_report_data(_write_page(directory, has_active_driver=False), directory)
            directory.summary_file.write_json(asdict(self.summary) | {DIGEST_KEY: directory.compute_content_digest()})


def write_report(directory: StudyDirectory) -> StudySummary:
    """Write the report of a study, finished or not, and return its summary."""
    directory.read_manifest()  # Raises if the directory holds no study.
    return StudySummary.from_report_data(_write_page(directory, directory.has_active_driver), directory)


def write_report_as_json(directory: StudyDirectory) -> dict[str, Any]:
    """Write the report of a study, finished or not, and return the verdict and all warnings as a JSON object."""
    directory.read_manifest()  # Raises if the directory holds no study.
    data = _write_page(directory, directory.has_active_driver)
    verdict = build_verdict_json(data.manifest, data.comparisons, data.statuses)
    return verdict | {"warnings": list_warnings(data), "report": str(directory.report_file)}


def _write_page(directory: StudyDirectory, has_active_driver: bool) -> ReportData:
    from tabjepa.report.page import write_page

    data = ReportData.from_directory(directory, has_active_driver)
    write_page(directory, data)
    return data


def _read_cached_summary(directory: StudyDirectory) -> StudySummary | None:
    """Return the cached summary if it is current. The digest covers tabjepa's source, and so the cache's format."""
    with contextlib.suppress(FileNotFoundError, InputError):
        cached = directory.summary_file.read_json()
        if cached.pop(DIGEST_KEY) == directory.compute_content_digest():
            tables = [TextTable(**fields) for fields in cached.pop("tables")]
            return StudySummary(tables=tables, **cached)
    return None


def _truncate_table(table: TextTable) -> TextTable:
    omitted_count = len(table.rows) - MAX_ROW_COUNT
    if omitted_count <= 0:
        return table
    notes = [f"The report has {omitted_count} more rows.", *table.notes]
    return replace(table, rows=table.rows[:MAX_ROW_COUNT], notes=notes)
