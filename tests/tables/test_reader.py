"""File formats, layouts and headers, and the alignment of predictions with test rows."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa import InputError, TabJEPAClassifier
from tabjepa.tables.io import reader
from tabjepa.tables.io.reader import read_table, read_train_test
from tabjepa.tables.ordinal import encode_frame
from tests.support.helpers import run_cli
from tests.tables.helpers import LINEAR_CSV, SALES_CSV, read_column, run_predict, write_csv_files

pytestmark = pytest.mark.filterwarnings("default::tabjepa.errors.ReadingWarning")

CLEAN_CSV = "size,color,sold,price\n1.5,red,2024-01-31,1200.25\n,blue,2024-02-03,30\n-2.25,red,,7.5\n"
EXPECTED_VALUES = [[1.5, 1, 0, 1200.25], [np.nan, 0, 3, 30], [-2.25, 1, np.nan, 7.5]]
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
EQUIVALENT_FILES = {
    "clean": CLEAN_CSV,
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "utf-16": CLEAN_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "total": CLEAN_CSV + "Total,,,1237.75\n",
    "full-width digits": CLEAN_CSV.replace("30", "\uff13\uff10"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "decimal commas": SEMICOLON_CSV,
    "thousands separator": SEMICOLON_CSV.replace("1200", "1.200"),
    "currency": CLEAN_CSV.replace("1200.25", '"$1,200.25"'),
    "separator line": "sep=;\n" + SEMICOLON_CSV,
    "title": "Sales, by item\n\n" + CLEAN_CSV,
    "padded title": "Sales,,,\nExported,2024,,\n,,,\n" + CLEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\n", "\n,,,\n \n\n"),
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "index": "".join(f"{label},{line}\n" for label, line in zip(["", 0, 1, 2], CLEAN_CSV.splitlines(), strict=True)),
    "missing-value tokens": CLEAN_CSV.replace("\n,", "\nN/A,").replace(",,", ",?,"),
    "letter case": CLEAN_CSV.replace("red", "RED", 1),
    "day first": CLEAN_CSV.replace("2024-01-31", "31/01/2024").replace("2024-02-03", "03/02/2024"),
    "month first": CLEAN_CSV.replace("2024-01-31", "1/31/2024").replace("2024-02-03", "2/3/2024"),
    "month names": CLEAN_CSV.replace("2024-01-31", "31 Jan 2024").replace("2024-02-03", "3 Feb 2024"),
}


def read_content(directory, content):
    return read_table(*write_csv_files(directory, table=content))


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_file_variant_equals_clean_table(tmp_path, variant):
    frame = read_content(tmp_path, EQUIVALENT_FILES[variant])
    assert list(frame) == ["size", "color", "sold", "price"]
    np.testing.assert_array_equal(encode_frame(frame), EXPECTED_VALUES)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", "day or month first"),
        ("a;b\n1,234;1\n5,678;2\n", "decimal mark or a thousands separator"),
        ("a;b\n1,5;1\n2.5;2\n", "mixes decimal marks"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4: Expected 2 columns, got 3"),
        ('a,b\n1,x\n2,"big nail\n3,y\n4,z\n', "line 3 opens a quote that extends to line 5"),
        ('a,b\n1,x\n2,"big nail\n3,y\n4,5 inch"\n5,z\n', "line 3 opens a quote that extends to line 5"),
        ('a,b\n"x,1\ny,2\n"z" w,3\n', "line 2 opens a quote"),
        ("a,b\n12:30,1\n1:02:03,2\n", "may be H:MM or M:SS"),
        ("0,0,x\n1,5,y\n2,7,x\n", "has no header"),
        ("a,a\n1,2\n", "more than one column named 'a'"),
        ("a,b\n", "no rows"),
        ("", "no header"),
        (CLEAN_CSV.encode("utf-16")[:-1], "not readable text"),
    ],
)
def test_ambiguous_or_malformed_file_is_rejected(tmp_path, content, expected_error):
    with pytest.raises(InputError, match=expected_error):
        read_content(tmp_path, content)


def test_corrupt_parquet_file_is_rejected(tmp_path):
    path = tmp_path / "table.parquet"
    path.write_text(CLEAN_CSV)
    with pytest.raises(InputError, match="Parquet"):
        read_table(path)


def test_oversized_file_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        read_content(tmp_path, CLEAN_CSV)


@given(
    numbers=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t|"),
    word=st.text('ab,;|"\n é', max_size=6),
)
def test_pandas_csv_round_trips_exactly(tmp_path_factory, numbers, separator, word):
    frame = pd.DataFrame({"x": [0.25, *numbers], "note": f"x{word}x", "y": 1.0})
    content = frame.to_csv(index=False, sep=separator, decimal="," if separator == ";" else ".")
    pd.testing.assert_frame_equal(read_content(tmp_path_factory.mktemp("table"), content), frame, check_exact=True)


@pytest.mark.parametrize(
    ("encoding", "separator", "line_ending"),
    [("cp1252", ",", "\r\n"), ("utf-16", "\t", "\r\n"), ("mac_roman", ",", "\r")],
)
def test_excel_text_exports_are_decoded(tmp_path, encoding, separator, line_ending):
    table = pd.DataFrame({"Größe": [1.5, 2.5], "town": ["Köln", "Århus"]})
    content = table.to_csv(index=False, sep=separator, lineterminator=line_ending).encode(encoding)
    pd.testing.assert_frame_equal(read_content(tmp_path, content), table)


def test_multiline_text_is_one_cell(tmp_path):
    cells = ["Hello, world\nbye", 'a "b"\n\nc', "d"]
    column, _ = read_column(tmp_path, cells)
    assert column.tolist() == cells


@pytest.mark.parametrize("first_row", ["39, State-gov, 2174, 0, White, <=50K", "39, State-gov, 0, 0, White, <=50K"])
def test_missing_header_is_reported(tmp_path, first_row):
    def get_error(train, test, target):
        return run_cli("predict", *write_csv_files(tmp_path, train=train, test=test), f"--target={target}").stderr

    headerless_csv = f"{first_row}\n50, Private, 0, 0, White, >50K\n38, Private, 0, 40, Black, <=50K\n"
    assert "has no header" in get_error(headerless_csv, headerless_csv, "income")
    assert "has no header" in get_error(SALES_CSV, "a,3\nb,7\n", "y")
    assert "no column 'z'" in get_error("0,1\n5,6\n", headerless_csv, "z")


def test_long_ids_and_decimals_survive_parquet_and_polars(tmp_path):
    ids = [12345678901234567, 12345678901234568, None] * 8
    table = pl.DataFrame({"id": ids, "price": [Decimal(row) / 4 for row in range(24)]})
    table.write_parquet(tmp_path / "table.parquet")
    frame = read_table(tmp_path / "table.parquet")
    assert frame["id"][:2].tolist() == ids[:2]
    assert frame["price"].dtype == float

    labels = pd.array([value for value in ids if value is not None])
    classifier = TabJEPAClassifier(categorical=["id"]).fit(table.drop_nulls()[["id"]], labels)
    assert classifier.predict(table[["id"]][:3])[:2].tolist() == ids[:2]


def test_empty_line_in_single_column_file_is_a_row(tmp_path):
    output, stderr = run_predict(tmp_path, LINEAR_CSV, "x\n5\n\n30\n50\n\n")
    assert len(output) == 4
    assert output["prediction"].astype(float)[[0, 2, 3]].tolist() == pytest.approx([52, 302, 502], abs=3)
    assert "1 empty row(s), from row 2" in stderr
    assert "read as number: x" in stderr.lower()


@given(
    middle_cells=st.lists(st.sampled_from(["", "5", "x", "NA", "unknown", "#REF!", "1e3", " 7 "]), max_size=8),
    ids=st.lists(
        st.sampled_from(["007", "", "NA", "1.10", 'a"b', "a,\nb", "12345678901234567"]), min_size=10, max_size=10
    ),
    has_id_column=st.booleans(),
    line_ending=st.sampled_from(["\n", "\r\n"]),
)
@pytest.mark.filterwarnings("ignore::tabjepa.errors.ReadingWarning")
def test_rows_of_test_file_keep_positions_and_ids(tmp_path_factory, middle_cells, ids, has_id_column, line_ending):
    cells = ["1", *middle_cells, "2"]
    ids = ids[: len(cells)]
    if has_id_column:
        content = pd.DataFrame({"id": ids, "x": cells}).to_csv(index=False, lineterminator=line_ending)
    else:
        content = line_ending.join(["x", *cells, ""])
    paths = write_csv_files(tmp_path_factory.mktemp("rows"), train=LINEAR_CSV, test=content)

    tables = read_train_test(*paths, "y", keep=["ID"] if has_id_column else [])

    expected_values = pd.to_numeric(pd.Series(cells).str.strip(), errors="coerce")
    np.testing.assert_array_equal(tables.test_features["x"], expected_values)
    if has_id_column:
        assert tables.test_passthrough["id"].tolist() == ids


def test_passthrough_columns_come_first_and_stay_text(tmp_path):
    test_csv = "id,x\n007,5\n,\n=A1,30\n1,1\n2,9\n3,20\n4,25\nTotal,90\n,\n"
    output, stderr = run_predict(tmp_path, LINEAR_CSV, test_csv, "--keep", "id")
    assert list(output) == ["id", "prediction", "lower", "upper"]
    assert output["id"].tolist() == ["007", "", "'=A1", "1", "2", "3", "4"]
    assert "totals or averages, which are dropped" in stderr

    result = run_cli("predict", tmp_path / "train.csv", tmp_path / "test.csv", "--target=y", "--keep=key")
    assert "no column 'key'" in result.stderr
