"""Dates, time zones, clock times and durations, from their text to the model's features."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from tabjepa import TabJEPARegressor
from tabjepa.estimators.feature_encoding import FeatureEncoder
from tabjepa.tables.codecs import infer_codec
from tabjepa.tables.io.reader import read_train_test
from tests.tables.helpers import read_column, run_predict, write_csv_files

pytestmark = pytest.mark.filterwarnings("default::tabjepa.errors.ReadingWarning")

MINUTES_PER_DAY = 1_440
# Each converts an hour and a minute to a cell.
CLOCK_FORMATTERS = {
    "24-hour": lambda hour, minute: f"{hour:02}:{minute:02}",
    "with seconds": lambda hour, minute: f"{hour}:{minute:02}:00",
    "12-hour": lambda hour, minute: f"{(hour - 1) % 12 + 1}:{minute:02} {'AM' if hour < 12 else 'p.m.'}",
    "units": lambda hour, minute: f"{hour}h {minute}m",
    "iso": lambda hour, minute: f"PT{hour}H{minute}M",
    "time": datetime.time,
    "timedelta": lambda hour, minute: pd.Timedelta(hours=hour, minutes=minute),
}


def make_clock_cells(minutes, format_name):
    return [CLOCK_FORMATTERS[format_name](*divmod(minute, 60)) for minute in minutes]


def get_hours(features):
    """Return the time of day in hours, from the encoded features of a single datetime column."""
    return features[:, 1] * 24


@given(
    minutes=st.lists(st.integers(0, MINUTES_PER_DAY - 1), min_size=1, max_size=9),
    format_names=st.permutations(list(CLOCK_FORMATTERS)),
)
def test_clock_time_is_equal_in_every_format(tmp_path_factory, minutes, format_names):
    train_cells = make_clock_cells(minutes, format_names[0])
    test_cells = make_clock_cells(minutes, format_names[1])
    days = infer_codec(pd.Series(train_cells)).encode_column(pd.Series(test_cells))
    assert days * MINUTES_PER_DAY == pytest.approx(minutes)

    column, _ = read_column(tmp_path_factory.mktemp("times"), train_cells)
    assert (column / pd.Timedelta(minutes=1)).tolist() == minutes


def test_clock_time_works_as_feature_and_as_target(tmp_path):
    minutes = np.random.default_rng(0).permutation(MINUTES_PER_DAY)[:300]
    table = pd.DataFrame({"clock": make_clock_cells(minutes, "24-hour"), "y": np.sin(minutes / 200)})
    output, stderr = run_predict(tmp_path, table[:200].to_csv(index=False), table[200:].to_csv(index=False))
    assert r2_score(table["y"][200:], output["prediction"].astype(float)) > 0.98
    assert "read as time: clock" in stderr.lower()

    output, _ = run_predict(tmp_path, table.assign(y=minutes).to_csv(index=False), "y\n510\n", target="clock")
    assert abs(pd.Timedelta(output["prediction"][0]) - pd.Timedelta("08:30:00")) < pd.Timedelta(minutes=5)


def test_race_times_start_with_minutes_in_test_file_without_hours(tmp_path):
    paths = write_csv_files(tmp_path, train="t,y\n59:30,1\n1:02:03,2\n", test="t\n21:30\n")
    assert read_train_test(*paths, "y").test_features["t"][0] == pd.Timedelta(minutes=21.5)


@pytest.mark.parametrize("is_spike", [lambda days: days.day <= 3, lambda days: days.is_month_end], ids=["start", "end"])
def test_regressor_learns_monthly_spike(is_spike):
    days = pd.date_range("2021-01-01", periods=700)
    table = pd.DataFrame({"day": days})
    target = 10 * is_spike(days) + 0.3 * np.random.default_rng(0).standard_normal(700)
    assert TabJEPARegressor().fit(table[:500], target[:500]).score(table[500:], target[500:]) > 0.9


@given(days=st.lists(st.integers(0, 364), min_size=1, max_size=5), is_text=st.booleans())
def test_hour_is_local_across_daylight_saving_and_time_zones(days, is_text):
    def make_berlin_mornings(day_offsets):
        timestamps = pd.Timestamp("2023-01-01 08:00") + pd.to_timedelta(day_offsets, "D")
        return pd.Series(timestamps).dt.tz_localize("Europe/Berlin")

    def make_frame(timestamps):
        return pd.DataFrame({"time": timestamps.astype(str) if is_text else timestamps})

    encoder = FeatureEncoder()
    encoder.fit_transform(make_frame(make_berlin_mornings([0, 1, 180])), np.arange(3), False, ())
    timestamps = make_berlin_mornings(days)
    features = encoder.transform(make_frame(timestamps))
    assert get_hours(features) == pytest.approx([8] * len(days))
    if not is_text:
        assert encoder.transform(make_frame(timestamps.dt.tz_convert("Asia/Tokyo"))) == pytest.approx(features)
        assert encoder.transform(make_frame(timestamps.dt.tz_localize(None))) == pytest.approx(features)


def test_utc_offsets_in_file_reach_the_features(tmp_path):
    train = "time,y\n2024-01-05T08:00+01:00,1\n2024-07-05T08:00+02:00,2\n"
    tables = read_train_test(*write_csv_files(tmp_path, train=train, test="time\n2024-01-06T07:00Z\n"), "y")
    encoder = FeatureEncoder()
    assert get_hours(encoder.fit_transform(tables.train[["time"]], np.arange(2), False, ())) == pytest.approx(8)
    assert get_hours(encoder.transform(tables.test_features)) == pytest.approx(8)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["31/01/2024", "01/02/2024 08:30", "TBD"], ["2024-01-31", "2024-02-01 08:30", None]),
        (["Tue, 05 Mar 2024 08:30:00 +0100"], ["2024-03-05 07:30"]),
        (["Mar 2024", "Apr 2024"], ["2024-03-01", "2024-04-01"]),
    ],
)
def test_dates_of_varying_precision_are_parsed(tmp_path, cells, expected):
    column, _ = read_column(tmp_path, cells)
    assert column.tolist() == [pd.Timestamp(timestamp) for timestamp in expected]
