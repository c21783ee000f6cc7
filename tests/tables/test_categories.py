"""Equal levels and labels are merged across types and formats, and distinct ones never are."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa import TabJEPAClassifier
from tabjepa.errors import ReadingWarning
from tabjepa.evaluation.suites import load_suite
from tabjepa.tables.codecs import CategoricalCodec
from tabjepa.tables.target import normalize_labels
from tabjepa.tables.validation import encode_labels
from tests.tables.helpers import run_predict, write_csv_files

pytestmark = pytest.mark.filterwarnings("default::tabjepa.errors.ReadingWarning")

# Each converts a list of integers to a column.
COLUMN_FACTORIES = {
    "zero-padded": lambda values: pd.Series([f"{value:07}" for value in values]),
    "text": lambda values: pd.Series(values).astype(str),
    "text of floats": lambda values: pd.Series(values).astype(float).astype(str),
    "integer": lambda values: pd.Series(values, dtype="Int64"),
    "float": lambda values: pd.Series(values, dtype=np.float32),
    "category": lambda values: pd.Series(values, dtype="category"),
    "mixed": lambda values: pd.Series([value if row % 2 else f"{value:07}" for row, value in enumerate(values)]),
}


@pytest.mark.parametrize(
    "labels",
    [
        ["1.1", "1.10", "038.9", "10%"],
        [f"1234567890123456{digit}" for digit in range(4)],
        ["AA", "Aa", "aa", "b"],
        ["+1", "-1", "1", "01"],
    ],
)
def test_labels_are_predicted_as_written(tmp_path, labels):
    train = "x,y\n" + "".join(f"{x % 4 + x / 1000},{labels[x % 4]}\n" for x in range(40))
    output, _ = run_predict(tmp_path, train, "x\n0\n1\n2\n3\n", "--task=classification")
    assert output["prediction"].tolist() == labels

    write_csv_files(tmp_path, index="name,file,task,target\ncustom,train.csv,classification,y\n")
    _, target = load_suite(str(tmp_path))[0].load_arrays()
    assert len(set(target)) == 4


def test_variants_of_a_word_are_one_label_with_a_warning():
    with pytest.warns(ReadingWarning, match="are read as 'Yes', 'né'"):
        labels = normalize_labels(pd.Series(["Yes", "Yes", "Yes", "YES", "né", "né", "ne\u0301"]))
    assert labels.nunique() == 2


def test_equal_labels_of_different_types_become_the_most_frequent_one():
    classes, class_ids = encode_labels([1, "1", "1", 2.0, "a", "A"], 6)
    assert classes[class_ids].tolist() == ["1", "1", "1", 2, "a", "A"]


@given(
    values=st.lists(st.integers(0, 10**6), min_size=1, max_size=20, unique=True),
    type_names=st.permutations(list(COLUMN_FACTORIES)),
)
def test_level_code_is_unique_and_independent_of_type(values, type_names):
    train_column = COLUMN_FACTORIES[type_names[0]]([value for value in values for _ in range(2)])
    test_column = COLUMN_FACTORIES[type_names[1]](values)
    codec = CategoricalCodec.from_column(train_column)
    codes = codec.encode_column(test_column)
    assert len(set(codes)) == len(codec.codes) == len(values)
    assert [int(float(level)) for level in codec.decode_values(codes)] == values


def test_strings_with_equal_numeric_values_are_distinct_levels():
    column = pd.Series(["01", "1", "1.1", "1.10", "a", "A"])
    codec = CategoricalCodec.from_column(column)
    assert len(set(codec.encode_column(column))) == 6
    assert codec.decode_values(codec.encode_column(pd.Series([1, 1.1]))).tolist() == ["1", "1.1"]


def test_level_without_leading_zeros_is_known_and_unseen_levels_warn():
    train = pd.DataFrame({"zip": ["01234", "05678", "N1"] * 20})
    classifier = TabJEPAClassifier().fit(train, train["zip"] == "01234")
    with warnings.catch_warnings(action="error"):
        assert classifier.predict(pd.DataFrame({"zip": [1234, 5678]})).tolist() == [True, False]
    with pytest.warns(ReadingWarning, match="2 of 3 cells of the column 'zip' were not seen"):
        classifier.predict(pd.DataFrame({"zip": ["N1", "Bonn", "Ulm"]}))
