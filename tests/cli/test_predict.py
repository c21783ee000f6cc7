import io

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score

from tests.estimators.test_supervised import PRICE, TEST, TEST_PRICE, TRAIN
from tests.support.helpers import run_cli

TRAIN_TABLE = TRAIN.assign(price=PRICE).round({"area": 2, "price": 2})
TEST_TABLE = TEST.round({"area": 2})


def write_arff(table, path):
    types = {"town": "{north,south,west}", "garden": "{False,True}", "built": 'DATE "yyyy-MM-dd"'}
    header = "".join(f"@attribute {name} {types.get(name, 'numeric')}\n" for name in table)
    path.write_text(f"@relation houses\n{header}@data\n{table.to_csv(header=False, index=False)}")


def write_german_csv(table, path):
    text = table.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y", lineterminator="\r\n")
    path.write_bytes(f"Houses\r\n\r\n{text};;;\r\n".encode("utf-8-sig"))


WRITERS_BY_SUFFIX = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "tsv": lambda table, path: table.to_csv(path, sep="\t", date_format="%b %d, %Y"),
    "txt": write_german_csv,
    "parquet": lambda table, path: table.to_parquet(path),
    "xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2),
    "arff": write_arff,
}


def run_predict(directory, *options, train=TRAIN_TABLE, test=TEST_TABLE, suffixes=("csv", "csv"), target="price"):
    train_suffix, test_suffix = suffixes
    train_file = directory / f"train.{train_suffix}"
    test_file = directory / f"test.{test_suffix}"
    WRITERS_BY_SUFFIX[train_suffix](train, train_file)
    WRITERS_BY_SUFFIX[test_suffix](test, test_file)
    return run_cli("predict", train_file, test_file, "--target", target, *options)


def parse_predictions(result):
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout))


@pytest.fixture(scope="module")
def reference_predictions(tmp_path_factory):
    return parse_predictions(run_predict(tmp_path_factory.mktemp("reference")))


def test_regression_has_interval(reference_predictions):
    assert r2_score(TEST_PRICE, reference_predictions["prediction"]) > 0.97
    assert (reference_predictions["lower"] < reference_predictions["upper"]).all()


def test_predictions_ignore_training_column_order_and_category_normalization(tmp_path):
    train = TRAIN_TABLE.assign(town=TRAIN_TABLE["town"] + " côte")
    test = TEST_TABLE.assign(town=TEST_TABLE["town"] + " côte")
    denormalized_train = train.assign(town=train["town"].str.replace(" côte", "\u00a0 co\u0302te")).iloc[:, ::-1]

    actual = parse_predictions(run_predict(tmp_path, train=denormalized_train, test=test))

    expected = parse_predictions(run_predict(tmp_path, train=train, test=test))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_labels_keep_leading_zeros_unless_task_is_regression(tmp_path):
    train = TRAIN_TABLE.assign(price=np.where(np.median(PRICE) < PRICE, "010", "02"))
    assert run_predict(tmp_path, train=train).stdout.splitlines()[0] == "prediction,p_010,p_02"
    predictions = parse_predictions(run_predict(tmp_path, "--task=regression", train=train))
    assert predictions["prediction"].mean() == pytest.approx(6, abs=1.5)


@pytest.mark.parametrize(
    "suffixes", [*((suffix, suffix) for suffix in WRITERS_BY_SUFFIX), ("parquet", "txt"), ("xlsx", "arff")]
)
def test_every_file_format_gives_same_predictions(tmp_path, reference_predictions, suffixes):
    predictions = parse_predictions(run_predict(tmp_path, test=TEST_TABLE.iloc[:, ::-1], suffixes=suffixes))
    np.testing.assert_allclose(predictions, reference_predictions, atol=1e-6)


def test_ambiguous_test_date_is_parsed_in_training_format(tmp_path, reference_predictions):
    def format_day_first(table):
        return table.assign(built=table["built"].dt.strftime("%d/%m/%Y"))

    dates = TEST_TABLE["built"].dt
    row_index = np.flatnonzero((dates.day <= 12) & (dates.day != dates.month))[0]
    train = format_day_first(TRAIN_TABLE)
    test = format_day_first(TEST_TABLE.iloc[[row_index]])

    predictions = parse_predictions(run_predict(tmp_path, train=train, test=test))

    np.testing.assert_allclose(predictions, reference_predictions.iloc[[row_index]], atol=1e-6)


def test_classes_have_probabilities_and_formulas_are_escaped_in_csv(tmp_path):
    train = TRAIN_TABLE.assign(price=np.where(TRAIN_TABLE["garden"], "=1+1", "cheap"))
    predictions = parse_predictions(run_predict(tmp_path, train=train))
    assert list(predictions) == ["prediction", "p_=1+1", "p_cheap"]
    assert list(predictions["prediction"]) == list(np.where(TEST_TABLE["garden"], "'=1+1", "cheap"))

    assert run_predict(tmp_path, "--out", tmp_path / "out.parquet", train=train).stdout == ""
    assert set(pd.read_parquet(tmp_path / "out.parquet")["prediction"]) == {"=1+1", "cheap"}


def test_dash_is_a_label_and_row_with_missing_text_is_kept(tmp_path):
    train = pd.DataFrame({"code": ["1.1", "1.10", None, "a|b"] * 10, "price": ["+", "-", "-", "+"] * 10})
    predictions = parse_predictions(run_predict(tmp_path, train=train, test=train[["code"]][:4]))
    assert list(predictions["prediction"]) == ["+", "-", "-", "+"]

    numeric_codes = train[train["code"].str.startswith("1")]
    result = run_predict(tmp_path, "--categorical", "code", train=numeric_codes, test=numeric_codes[:2])
    assert list(parse_predictions(result)["prediction"]) == ["+", "-"]


def test_task_is_inferred_unless_given(tmp_path):
    train = TRAIN_TABLE.assign(price=(PRICE // 15).clip(upper=1).mask(PRICE.index < 3))
    inferred = run_predict(tmp_path, train=train)
    assert list(parse_predictions(inferred)) == ["prediction", "p_0", "p_1"]
    assert "leaving out 3" in inferred.stderr

    regression = run_predict(tmp_path, "--task", "regression", train=train)
    assert list(parse_predictions(regression)) == ["prediction", "lower", "upper"]


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ((), {"target": "prize"}, "the nearest is 'price'"),
        ((), {"test": TEST_TABLE.drop(columns="town")}, "no column 'town'"),
        ((), {"train": TRAIN_TABLE[:0]}, "no rows"),
        ((), {"train": TRAIN_TABLE.assign(price=np.nan)}, "needs rows with a value"),
        (("--coverage", "80"), {}, "between 0 and 1"),
        (("--out", "out.docx"), {}, "name a .csv"),
        (("--checkpoint", "runs:/abc/final"), {}, "MLFLOW_TRACKING_URI"),
        (("--type", "town"), {}, "should be COLUMN=TYPE"),
    ],
)
def test_invalid_input_names_its_cause(tmp_path, options, changes, message):
    result = run_predict(tmp_path, *options, **changes)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_input_file_is_not_overwritten(tmp_path):
    assert "one of the input files" in run_predict(tmp_path, "--out", tmp_path / "test.csv").stderr
