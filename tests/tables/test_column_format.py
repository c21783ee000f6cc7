"""Type inference for columns of text: each column is parsed correctly, or with a warning."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa import InputError, TabJEPAImputer
from tabjepa.errors import ReadingWarning
from tabjepa.tables.codecs import CategoricalCodec, infer_codec
from tabjepa.tables.io.reader import read_train_test
from tests.support.helpers import run_cli
from tests.tables.helpers import read_column, run_predict, write_csv_files

pytestmark = pytest.mark.filterwarnings("default::tabjepa.errors.ReadingWarning")


def read_test_column(directory, train, test, type_name=None):
    """Return the column x of the test file as a list."""
    types = {} if type_name is None else {"x": type_name}
    tables = read_train_test(*write_csv_files(directory, train=train, test=test), "y", types=types)
    return tables.test_features["x"].tolist()


@pytest.mark.parametrize(("word", "period"), [("unknown", 8), ("#DIV/0!", 20), ("ask Bob", 2)])
def test_words_among_numbers_are_missing_values(tmp_path, word, period):
    train = "x,y\n" + "".join(f"{word if x % period == 3 % period else x},{10 * x + 2}\n" for x in range(1, 65))
    output, stderr = run_predict(tmp_path, train, "x\n5\n60\n")
    assert output["prediction"].astype(float).tolist() == pytest.approx([52, 602], abs=12)
    assert f"{word!r} in place of a number" in stderr


def test_numeric_target_with_placeholders_is_a_regression(tmp_path):
    train = "x,y\n" + "".join(f"{x},{'TBD' if x % 8 == 2 else 10 * x + 2}\n" for x in range(1, 65))
    output, stderr = run_predict(tmp_path, train, "x\n5\n60\n")
    assert output["prediction"].astype(float).tolist() == pytest.approx([52, 602], abs=6)
    assert "'TBD'" in stderr


@given(
    cents=st.lists(st.integers(-(10**7), 10**7), min_size=13, max_size=30, unique=True),
    word=st.sampled_from(["unknown", "#VALUE!", "#WERT!", "see note", "<5", "TBD"]),
    word_count=st.integers(1, 200),
    template=st.sampled_from(["{:.2f}", "{:,.2f}", "${:,.2f}", "{:.2f} €"]),
    is_german=st.booleans(),
)
def test_numbers_in_any_format_are_parsed_among_any_fraction_of_words(
    tmp_path_factory, cents, word, word_count, template, is_german
):
    numbers = [value / 100 for value in cents]
    number_cells = [template.format(number) for number in numbers]
    if is_german:
        number_cells = [cell.translate(str.maketrans(".,", ",.")) for cell in number_cells]
    cells = [word] * word_count + number_cells
    expected = [np.nan] * word_count + numbers

    column, warning_text = read_column(tmp_path_factory.mktemp("numbers"), cells, ";" if is_german else ",")
    np.testing.assert_array_equal(column, expected)
    assert repr(word) in warning_text

    with pytest.warns(ReadingWarning, match="in place of a number"):
        codec = infer_codec(pd.Series(cells))
    np.testing.assert_array_equal(codec.encode_column(pd.Series(cells), suppress_warnings=True), expected)


def test_few_numbers_and_a_word_are_naturally_sorted_categories(tmp_path):
    column, warning_text = read_column(tmp_path, ["2", "10", "more"] * 5)
    assert "read as categories, because it has 'more' among its numbers" in warning_text
    assert CategoricalCodec.from_column(column).encode_column(column[:3]).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("cells", "separator", "other_cells", "expected", "expected_warning"),
    [
        (["955", "1.505"], "\t", ["95,5", "150,5"], [955, 1505], "thousands separator"),
        (["955", "1.505"], "\t", ["95.5", "150.5"], [955, 1.505], ""),
        (["955", "1,505"], ",", ["95.5", "150.5"], [955, 1505], ""),
        (["$194,650", "$5"], ",", None, [194_650, 5], ""),
    ],
)
def test_context_resolves_ambiguous_decimal_mark(tmp_path, cells, separator, other_cells, expected, expected_warning):
    column, warning_text = read_column(tmp_path, cells, separator, other_cells)
    assert column.tolist() == expected
    assert expected_warning in warning_text


@pytest.mark.parametrize(
    ("cells", "expected", "expected_warning"),
    [
        ([f"{n} kg" for n in range(20)], list(range(20)), None),
        (
            [f"{n} years" for n in range(2, 20)] + ["1 Year", "31", "see note"],
            [*range(2, 20), 1, 31, None],
            "'see note'",
        ),
        ([f"R$ {n},50" for n in range(20)], [n + 0.5 for n in range(20)], None),
        (["5%", "(5%)", "5"], [0.05, -0.05, 5], "mixes numbers with no symbol and %"),
        (
            ["0000-00-00", *(f"2024-01-0{day}" for day in range(1, 6))],
            [None, *pd.date_range("2024-01-01", periods=5)],
            "'0000",
        ),
        (
            ["2024-01-05 08:00:00 UTC", "2024-01-05 08:00:00.5 UTC"],
            [pd.Timestamp("2024-01-05 08:00:00"), pd.Timestamp("2024-01-05 08:00:00.5")],
            None,
        ),
        (["25/03/45", "25/03/99"], [pd.Timestamp("2045-03-25"), pd.Timestamp("1999-03-25")], "two-digit years"),
        (["1.2.10", "1.3.1", "2.0.0"], ["1.2.10", "1.3.1", "2.0.0"], None),
        (["PT0.5H", "PT100M", "P3D"], [pd.Timedelta(minutes=n) for n in (30, 100, 4_320)], None),
        ([f"{n}h{n:02}" for n in range(20)], [f"{n}h{n:02}" for n in range(20)], "no known format"),
    ],
)
def test_column_is_parsed_with_expected_warning(tmp_path, cells, expected, expected_warning):
    column, warning_text = read_column(tmp_path, cells)
    assert [None if pd.isna(cell) else cell for cell in column] == expected
    if expected_warning is None:
        assert warning_text == ""
    else:
        assert expected_warning in warning_text


def test_decimal_mark_of_training_file_applies_unless_test_file_contradicts_it(tmp_path):
    german_csv = "x\tz\ty\n955\t1,5\t1\n700\t2,5\t2\n"
    assert read_test_column(tmp_path, german_csv, "x\tz\n1.505\t2\n") == [1505]
    assert read_test_column(tmp_path, german_csv, "x,z\n1.505,2.5\n") == [1.505]
    assert read_test_column(tmp_path, "x;y\n1.200,5;1\n3;2\n", "x\n1.505\n") == [1505]


def test_type_option_resolves_ambiguous_columns(tmp_path):
    train = "x;day;zip;y\n" + "".join(f"1.{x:03};0{x % 9 + 1}/02/2024;{x % 2};{x}\n" for x in range(40))
    paths = write_csv_files(tmp_path, train=train, test="x;day;zip\n1.020;03/02/2024;1\n")
    command = ["predict", *paths, "--target=y"]
    assert "--type COLUMN=decimal-point" in run_cli(*command).stderr

    types = {"x": "decimal-comma", "day": "month-first", "zip": "category"}
    test_features = read_train_test(*paths, "y", types=types).test_features
    assert test_features.iloc[0].tolist() == [1020, pd.Timestamp("2024-03-02"), "1"]

    result = run_cli(*command, *(f"--type={name}={type_name}" for name, type_name in types.items()))
    assert "read as number: x\nread as date: day\nread as category: zip" in result.stderr.lower()
    assert "unknown column type 'float'" in run_cli(*command, "--type=x=float").stderr


def test_explicit_type_overrides_evidence_in_test_file(tmp_path):
    assert read_test_column(tmp_path, "x,z,y\n1.001,2.5,1\n", "x,z\n1.020,2.5\n", "decimal-comma") == [1020]
    with pytest.raises(InputError, match="contradicts its --type"):
        read_test_column(tmp_path, "x,y\n01/02/2024,1\n", "x\n13/02/2024\n", "month-first")


def test_suspicious_test_rows_are_parsed_with_a_warning(tmp_path):
    with pytest.warns(ReadingWarning, match="is read as H:MM, as in the training data"):
        durations = read_test_column(tmp_path, "x,y\n4:30,1\n", "x\n4:30\n49:30\n1:02:03\n")
    assert durations[0] == pd.Timedelta(hours=4.5)
    with pytest.warns(ReadingWarning, match="percent signs"):
        read_test_column(tmp_path, "x,y\n5%,1\n", "x\n5\n")
    with pytest.warns(ReadingWarning, match="line 2 opens a quote over lines"):
        read_test_column(tmp_path, "x,z,y\na,b,1\n", 'x,z\nA,"big\nB,tv 32"\nC,v\n')


@pytest.mark.parametrize(
    "make_cell",
    [
        pytest.param(lambda row: datetime.time(row // 3, row), id="time"),
        pytest.param(lambda row: f"{row},5", id="decimal comma"),
        pytest.param(lambda row: f"{row % 28 + 1}/01/2024", id="date text"),
        pytest.param(lambda row: f"{row:02}:15", id="time text"),
        pytest.param(Decimal, id="decimal"),
    ],
)
def test_imputed_values_have_the_column_type_and_can_be_parsed(make_cell):
    table = pd.DataFrame({"a": [None, *map(make_cell, range(1, 30))], "b": range(30)})
    column = TabJEPAImputer().fit_transform(table)["a"]
    assert type(column[0]) is type(column[1])
    assert np.isfinite(infer_codec(column).encode_column(column)).all()
