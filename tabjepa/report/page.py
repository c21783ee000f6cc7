"""`report.html`, a self-contained page, and the export of its tables and figures to `_report/`."""

import base64
from collections.abc import Collection, Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from tabjepa.report import contrast_tables, figures, overview_figures, run_tables, score_tables
from tabjepa.report.arm_differences import list_code_changes, make_changes_table
from tabjepa.report.plotting import ReportFigure, render_figure
from tabjepa.report.published_curves import plot_published_curves
from tabjepa.report.results import ReportData
from tabjepa.report.study_warnings import list_warnings
from tabjepa.report.tables import ReportTable
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory

Section = ReportTable | ReportFigure


def write_page(directory: StudyDirectory, data: ReportData) -> None:
    """Write a study's `report.html`, and export each table as CSV and LaTeX and each figure as PDF."""
    all_sections = build_sections(data)
    sections = {
        name: section
        for name, section in all_sections.items()
        if isinstance(section, ReportFigure) or (section is not None and not section.data.empty)
    }
    _export_sections(directory.export_directory, sections, all_sections.keys())

    environment = Environment(loader=PackageLoader("tabjepa", "report"), autoescape=True, undefined=StrictUndefined)
    environment.tests["figure"] = lambda section: isinstance(section, ReportFigure)
    environment.filters["svg_base64"] = lambda figure: base64.b64encode(render_figure(figure, "svg")).decode()
    page = environment.get_template("page.html").render(
        study_name=data.manifest.name,
        verdict=data.verdict,
        warnings=list_warnings(data),
        listings=list_code_changes(data),
        sections=sections,
    )
    directory.report_file.write_bytes(page.encode())


def build_sections(data: ReportData) -> dict[str, Section | None]:
    """Return the tables and figures in page order, by the stem of their files. None or an empty table is omitted.

    A number in a name is that of the corresponding table or figure in the paper.
    """
    omitted_arms = data.manifest.arms.keys() - data.featured_arms
    featured_sweeps = data.sweeps[~data.sweeps["model"].isin(omitted_arms)]
    return {
        "changes": make_changes_table(data),
        "figure-2-curves": figures.plot_learning_curves(data),
        "figure-arms": overview_figures.plot_all_arms(data),
        "figure-contrasts": overview_figures.plot_contrasts(data),
        "figure-recorded": plot_published_curves(data),
        "seeds": contrast_tables.make_seed_comparison_table(data),
        "means": score_tables.make_mean_scores_table(data),
        "trials": run_tables.make_trials_table(data),
        "cost": run_tables.make_cost_table(data),
        "figure-4-suite": figures.plot_scores_against_cost(data),
        "figure-3-benchmarks": figures.plot_benchmark_means(data),
        "figure-5-collapse": figures.plot_collapse_diagnostics(data),
        "published": score_tables.make_published_table(data),
        "table-1-benchmarks": score_tables.make_benchmarks_table(data),
        "wins": contrast_tables.make_sign_test_table(data),
        "table-4-strata": contrast_tables.make_strata_table(data),
        "noise-floor": contrast_tables.make_noise_floor_table(data),
        "table-2-endings": run_tables.make_final_metrics_table(data),
        "table-3-snapshots": contrast_tables.make_snapshots_table(data),
        "figure-sweeps": figures.plot_sweeps(featured_sweeps, data.featured_arms),
        "sweeps": score_tables.make_sweeps_table(data.sweeps),
        "left-out": contrast_tables.make_excluded_datasets_table(data.excluded_datasets),
        "runs": run_tables.make_runs_table(data.statuses),
        "table-5-datasets": score_tables.make_datasets_table(data),
    }


def _export_sections(export_directory: Location, sections: Mapping[str, Section], all_names: Collection[str]) -> None:
    """Write the files of `sections`, and delete those of the other names in `all_names`."""
    files = {}
    for name, section in sections.items():
        if isinstance(section, ReportFigure):
            files[f"{name}.pdf"] = render_figure(section, "pdf")
        else:
            files[f"{name}.csv"] = section.to_csv().encode()
            files[f"{name}.tex"] = section.to_latex().encode()
    for file_name, content in files.items():
        (export_directory / file_name).write_bytes(content, durable=False)
    for file_name in set(export_directory.list_names()) - files.keys():
        if file_name.partition(".")[0] in all_names:  # Any other file belongs to the user.
            (export_directory / file_name).remove_recursively()
