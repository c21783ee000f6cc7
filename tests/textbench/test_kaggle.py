"""`tabjepa text prepare`, on synthetic files that have the columns of Kaggle's."""

import numpy as np
import pandas as pd

from tabjepa.evaluation.suites import load_suite
from tabjepa.textbench.kaggle import load_catalog
from tests.support.helpers import run_cli

ROW_COUNT = 30
# Each list is repeated to `ROW_COUNT` cells.
RAW_CELLS = {
    "customer_complaints": {"ZIP code": ["941XX", "10027"], "Company response to consumer": ["a", "b", "Closed"]},
    "hs_cards": {"player_class": ["MAGE", "DRUID", "DREAM"], "collectible": [True, None, True]},
    "spotify": {"track_genre": ["pop", "rock", "polka"]},
    "airbnb": {"price": ["$1,000.00", "$85.00"], "host_response_rate": ["96%", "100%", "N/A"]},
    "beer": {"number_of_reviews": [5, 9, 4]},
    "laptops": {"Price": ["?1,04,990", "?35,990"]},
    "sf_permits": {
        "Issued Date": ["01/12/2016", "01/04/2016", "01/01/2015"],
        "Location": ["(37.5, -122.25)", "(1, 2)"],
    },
    "wine": {"Price": ["£15.99 per bottle", "£8.50"], "ABV": ["ABV 14.00%", "ABV 9%", None], "Vintage": ["NV", "2021"]},
}
EXPECTED_VALUES = {
    "customer_complaints": {"ZIP code": {941, 100}, "Company response to consumer": {"a", "b"}},
    "hs_cards": {"player_class": {"MAGE", "DRUID"}},
    "spotify": {"track_genre": {"pop", "rock"}},
    "kickstarter": {"deadline": {1451692800, 1451779200}},
    "airbnb": {"price": {1000, 85}, "host_response_rate": {96, 100}},
    "beer": {"number_of_reviews": {5, 9}},
    "laptops": {"Price": {104990, 35990}},
    "sf_permits": {"time_to_approve": {10, 9, 2, 1}, "Location_Longitude": {-122.25, 2}},
    "wine": {"Price": {1599, 850}, "ABV": {14, 9}},
}


def write_raw_file(raw_directory, name):
    """Write a dataset's raw file, with every row duplicated, and with a constant and a mostly missing column."""
    entry = load_catalog()[name]
    columns = {column: range(ROW_COUNT) for column in (entry.target, "kept", *entry.dropped_columns)}
    columns |= {column: [f"text {row}" for row in range(ROW_COUNT)] for column in entry.text_columns}
    columns |= {column: ["01/02/2016", "01/03/2016"] for column in entry.date_columns}
    columns |= {"constant": [1], "sparse": [1, 2, *[None] * 8], **RAW_CELLS.get(name, {})}
    table = pd.DataFrame({column: np.resize(np.array(cells, object), ROW_COUNT) for column, cells in columns.items()})
    path = raw_directory / name / entry.file
    path.parent.mkdir(parents=True)
    pd.concat([table, table]).to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)


def test_all_datasets_are_prepared_and_failed_one_is_retried(tmp_path):
    raw_directory = tmp_path / "raw"
    suite_directory = tmp_path / "suite"
    command = ["text", "prepare", "--raw", raw_directory, "--out", suite_directory]
    for name in load_catalog().keys() - {"mercari"}:
        write_raw_file(raw_directory, name)
    result = run_cli(*command)
    assert result.exit_code == 2
    assert "mercari: expected one train.tsv" in result.stderr

    write_raw_file(raw_directory, "mercari")
    assert run_cli(*command).exit_code == 0

    datasets = load_suite(str(suite_directory))
    assert len(datasets) == 13
    for dataset in datasets:
        table = pd.concat(dataset.read_table(), axis=1)
        assert len(table) in (20, 30)
        assert {"kept", *dataset.text_columns} <= set(table)
        dropped_columns = {"constant", "sparse", "collectible", *load_catalog()[dataset.name].dropped_columns}
        assert dropped_columns.isdisjoint(table)
        for name, expected_values in EXPECTED_VALUES.get(dataset.name, {}).items():
            assert set(table[name].dropna()) == expected_values
