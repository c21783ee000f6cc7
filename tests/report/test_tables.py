"""The rendering of numeric tables as text, CSV and LaTeX."""

import pandas as pd
import pytest

from tabjepa.report.tables import ReportTable


@pytest.fixture
def table():
    arms = pd.Index(["a", "b", "c"], name="arm")
    return ReportTable(
        "Scores",
        pd.DataFrame({"seeds": pd.array([3, 1, None], "Int64"), "R²": [-0.0712345, 0.5, None]}, arms),
        stds=pd.DataFrame({"R²": [0.0543219, None, None]}, arms),
        labels={"seeds": "seed count"},
        highlight={"R²": "max"},
    )


def test_text_is_rounded_and_labeled(table):
    text = table.to_text()

    assert text.header == ["arm", "seed count", "R²"]
    assert text.rows == [["a", "3", "-0.071 ± 0.054"], ["b", "1", "0.500"], ["c", "-", "-"]]


def test_csv_has_unrounded_means_and_stds_in_separate_columns(table):
    assert table.to_csv() == "arm,seeds,R²,R² sd\na,3,-0.0712345,0.0543219\nb,1,0.5,\nc,,,\n"


def test_latex_aligns_decimal_points_and_highlights_best(table):
    assert table.to_latex().splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"arm & seed count & R$^2$ \\",
        r"\midrule",
        r"a & 3 & $-$0.071 $\pm$ 0.054 \\",
        r"b & 1 & \textbf{0.500\phantom{ $\pm$ 0.054}} \\",
        r"c & - & -\phantom{ $\pm$ 0.054} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_user_text_is_escaped_in_csv_and_latex():
    table = ReportTable("", pd.DataFrame({"=name_{0}": ["=1+2", "[a] & <b> 5%"]}))

    assert table.to_csv().splitlines()[:2] == ["'=name_{0}", "'=1+2"]
    assert r"=name\_\{0\} \\" in table.to_latex()
    assert r"{[}a] \& \textless{}b\textgreater{} 5\% \\" in table.to_latex()


def test_values_that_are_equal_as_displayed_are_both_best():
    table = ReportTable("", pd.DataFrame({"loss": [0.1001, 0.1002, 0.2]}), highlight={"loss": "min"})

    assert table.find_best_cells().tolist() == [[True], [True], [False]]


def test_model_may_have_name_of_index_level():
    data = pd.DataFrame({"level": [0.5], "other": [0.25]}, pd.Index([16.0], name="level"))
    table = ReportTable("", data, highlight=dict.fromkeys(data, "max"), highlight_axis=1)

    assert r"16 & \textbf{0.500} & 0.250 \\" in table.to_latex()
    assert table.to_csv() == "level,level,other\n16.0,0.5,0.25\n"
