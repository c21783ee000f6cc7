"""Robustness sweeps: scores under shorter contexts, feature noise, label noise and missing cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from tabjepa.api.summary import StudySummary, write_report
from tabjepa.errors import InputError
from tabjepa.evaluation.openml_store import OpenmlStore
from tabjepa.evaluation.scoring_settings import ScoringSettings
from tabjepa.evaluation.suites import fetch_suite, load_suite
from tabjepa.report.figures import plot_sweeps
from tabjepa.report.plotting import render_figure
from tabjepa.runner.sweeps import run_sweeps
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.sweeps import list_named_models, list_study_models, load_sweeps
from tabjepa.study.validation import validate_settings


@dataclass(frozen=True)
class SweepOptions:
    """How the models of a sweep are scored.

    Attributes:
        suite: The name or directory of the suite. If None, the study's suite, or else `builtin`.
        max_row_count: The limit on context rows.
        max_feature_count: The limit on features.
        split_count: The number of random splits of each dataset.
        trust_code: Allow checkpoints and baselines to run their custom code.
    """

    suite: str | None
    max_row_count: int
    max_feature_count: int
    split_count: int
    trust_code: bool

    def make_scoring_settings(self, default_suite: str) -> ScoringSettings:
        """Validate the options, and return them as the settings of the protocol `fair`."""
        values = {
            "protocol": "fair",
            "suite": self.suite or default_suite,
            "rows": self.max_row_count,
            "features": self.max_feature_count,
            "splits": self.split_count,
        }
        return validate_settings(ScoringSettings, values)


@dataclass(frozen=True)
class SweepResult:
    """The outcome of a sweep.

    Attributes:
        scores: All sweep scores in the output directory.
        study_summary: The summary of the updated report, if a study was swept.
        plot_file: The PDF of the plots, if models were swept and any has scores.
    """

    scores: pd.DataFrame
    study_summary: StudySummary | None = None
    plot_file: Location | None = None


def sweep_study(study_directory: str, options: SweepOptions) -> SweepResult:
    """Sweep a study's finished runs and its baselines, and add the plots to its report."""
    directory = StudyDirectory(Location.from_address(study_directory))
    if directory.root.is_file() or not directory.manifest_file.exists():
        raise InputError(f"{study_directory} is not a study directory. To sweep a model, pass --out.")
    study_suite = directory.read_manifest().scoring.suite
    settings = options.make_scoring_settings(study_suite)
    models = list_study_models(directory, options.trust_code)
    if settings.suite == study_suite:
        datasets = load_suite(study_suite, OpenmlStore(directory.openml_directory))
    else:
        datasets = fetch_suite(settings.suite)
    run_sweeps(models, datasets, settings, directory.sweep_directory, options.trust_code)
    return SweepResult(load_sweeps(directory.sweep_directory), study_summary=write_report(directory))


def sweep_models(models: Sequence[str], output_directory: str, options: SweepOptions) -> SweepResult:
    """Sweep checkpoints or baselines, and write their scores and plots to `output_directory`."""
    settings = options.make_scoring_settings("builtin")
    directory = Location.from_address(output_directory)
    run_sweeps(list_named_models(models), fetch_suite(settings.suite), settings, directory, options.trust_code)
    scores = load_sweeps(directory)
    figure = plot_sweeps(scores)
    if figure is None:
        return SweepResult(scores)
    for file_format in ("pdf", "svg"):
        (directory / f"sweeps.{file_format}").write_bytes(render_figure(figure, file_format))
    return SweepResult(scores, plot_file=directory / "sweeps.pdf")
