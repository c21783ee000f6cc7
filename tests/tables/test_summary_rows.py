"""Rows of totals and averages are dropped, and data rows with similar labels are not."""

import pandas as pd
import pytest

from tabjepa import TabJEPARegressor
from tabjepa.errors import ReadingWarning
from tabjepa.tables.io.reader import read_table, read_train_test
from tests.tables.helpers import SALES_CSV, read_column, run_predict, write_csv_files

pytestmark = pytest.mark.filterwarnings("default::tabjepa.errors.ReadingWarning")


@pytest.mark.parametrize(
    "summary_rows", ["Total,,29283", ",,29283", "Grand Total,946,29283\nAverage,22,681", ",Summe:,1"]
)
def test_summary_rows_are_dropped(tmp_path, summary_rows):
    clean_path, summary_path = write_csv_files(tmp_path, clean=SALES_CSV, summary=f"{SALES_CSV}{summary_rows}\n")
    with pytest.warns(ReadingWarning, match="totals or averages, which are dropped"):
        pd.testing.assert_frame_equal(read_table(summary_path), read_table(clean_path))


def test_subtotals_and_grand_total_are_dropped(tmp_path):
    content = "town,y\na,3\na,4\na,9\na Total,16\nb,3\nb,4\nb,9\nb Total,16\nGrand Total,32"
    with pytest.warns(ReadingWarning, match="3 row"):
        table = read_table(*write_csv_files(tmp_path, table=content))
    assert table["y"].tolist() == [3, 4, 9] * 2


def test_levels_named_total_and_average_are_kept(tmp_path):
    column, warning_text = read_column(tmp_path, ["Shell", "Average", "Total"] * 4, other_cells=list(range(12)))
    assert len(column) == 12
    assert warning_text == ""


def test_unverified_labels_in_test_file_are_kept(tmp_path):
    paths = write_csv_files(tmp_path, train="x,z,y\nAl,1,1\n", test="x,z\n,\nBob,41\nAnna,30\nMax,\nTotal Recall,\n")
    assert len(read_train_test(*paths, "y").test_features) == 5


def test_total_is_dropped_by_command_and_regressor(tmp_path):
    output, _ = run_predict(tmp_path, f"{SALES_CSV}Total,,29283\n", "item,size\nb,33\n")
    assert float(output["prediction"][0]) == pytest.approx(1_011, abs=6)

    table = pd.read_csv(tmp_path / "train.csv")
    with pytest.warns(ReadingWarning, match="is the total of the others"):
        regressor = TabJEPARegressor().fit(table[["size"]], table["y"])
    assert regressor.predict(pd.DataFrame({"size": [33]})) == pytest.approx(1_011, abs=6)
