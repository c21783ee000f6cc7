"""The report of a finished study, and of one with 30 arms."""

import html
import json
import re

import pandas as pd
import pytest

from benchmarks.large_report import write_large_study
from tabjepa.errors import InputError
from tabjepa.report.overview_figures import plot_all_arms, plot_contrasts
from tabjepa.report.plotting import assign_colors, create_panels, plot_mean_curve
from tabjepa.report.results import ReportData
from tabjepa.report.score_tables import make_mean_scores_table
from tabjepa.report.study_warnings import list_warnings
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tests.support.helpers import run_cli

POINTS_PER_INCH = 72


def read_report_data(path):
    return ReportData.from_directory(StudyDirectory(Location.from_address(path)))


def test_report_of_thirty_arms_stays_readable(finished_study, tmp_path):
    data = read_report_data(write_large_study(finished_study, tmp_path / "large", arm_count=30, seed_count=3))

    assert len(set(assign_colors(data.featured_arms).values())) == len(data.featured_arms) == 6
    assert {data.comparisons[0].contrast.a, data.reference_arm} <= set(data.featured_arms)
    panels = plot_all_arms(data).figure.axes
    assert len(panels) >= 30
    assert all(min(line.get_ydata()) >= axes.get_ylim()[0] for axes in panels for line in axes.lines)
    assert len(plot_contrasts(data).figure.axes[0].get_yticks()) == 29
    assert 0 < max(map(len, list_warnings(data))) < 500
    assert len(data.verdict) < 600


def test_page_shows_verdict_then_changes_then_curves(finished_study):
    page = html.unescape((finished_study / "report.html").read_text())

    markers = ["Too few seeds to compare", "objective.latent_weight", "figure-2-curves", "table-1-benchmarks"]
    assert sorted(markers, key=page.index) == markers


def test_page_escapes_user_text_in_tables(study_copy):
    for file in study_copy.rglob("*.csv"):
        file.write_text(file.read_text().replace("iris", "<i>iris"))

    assert run_cli("report", study_copy).exit_code == 0

    page = (study_copy / "report.html").read_text()
    assert "<td>&lt;i&gt;iris</td>" in page
    assert "<i>" not in page


def test_pdf_figures_have_column_width_and_truetype_fonts(finished_study):
    files = list((finished_study / "_report").glob("*.pdf"))

    assert len(files) >= 3
    for file in files:
        content = file.read_bytes()
        width_points = float(re.search(rb"/MediaBox \[ ?0 0 ([\d.]+)", content)[1])
        assert width_points / POINTS_PER_INCH == pytest.approx(3.25)
        assert b"/FontFile2" in content
        assert b"/Type3" not in content


def test_exported_means_are_unrounded(finished_study):
    scores = pd.read_csv(finished_study / "ds/seed-0/scores.csv")
    means = pd.read_csv(finished_study / "_report/means.csv").set_index("model")

    assert means.loc["ds", "log-loss"] == pytest.approx(scores["log_loss"].mean(), abs=1e-12)


def test_latex_highlights_best_accuracy(finished_study):
    table = make_mean_scores_table(read_report_data(finished_study))
    column_index = table.to_text().header.index("accuracy")

    cells = [line.split(" & ")[column_index] for line in table.to_latex().splitlines() if " & " in line]

    assert [cell for cell in cells if "textbf" in cell] == [rf"\textbf{{{table.data['accuracy'].max():.3f}}}"]


def test_compare_agrees_with_verdict(finished_study, study_copy):
    verdict = json.loads(run_cli("report", study_copy, "--json").stdout)
    data = read_report_data(finished_study)

    assert data.compare_arm_pair("jepa", "ds").difference == verdict["difference"] != 0
    assert data.compare_arm_pair("ds", "jepa").difference == -verdict["difference"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("jepa", "dz"), "no arm 'dz'"), (("ds", "ds"), "are both 'ds'"), (("jepa", "ds", "f1"), "not 'f1'")],
)
def test_compare_rejects_invalid_arguments(finished_study, arguments, message):
    with pytest.raises(InputError, match=message):
        read_report_data(finished_study).compare_arm_pair(*arguments)


def test_status_and_cost_report_same_speed(finished_study):
    data = read_report_data(finished_study)
    steps_per_second = data.statuses[0].steps_per_second
    last_row = data.curves["ds"][0].iloc[-1]

    assert steps_per_second == pytest.approx(last_row["total_steps"] / last_row["total_seconds"])
    assert f"{steps_per_second:.3g}" in run_cli("status", finished_study).stdout


def test_seeds_scored_once_at_different_steps_are_plotted_as_one_point():
    _, (axes,) = create_panels(1)

    plot_mean_curve(axes, [pd.Series({90: 0.5}), pd.Series({110: 0.7})], "C0")

    assert axes.lines[0].get_xydata().tolist() == [[100, 0.6]]
