"""Measure the time and memory of the estimators.

Usage: python -m benchmarks.estimators [ROW_COUNT...]

With arguments, it measures only a table of each ROW_COUNT rows.
"""

import pickle
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
from sklearn.metrics import root_mean_squared_error

from benchmarks.resources import get_peak_gigabytes
from tabjepa import TabJEPARegressor

CONTEXT_ROW_COUNT = 1024
CONTEXT_FEATURE_COUNT = 12
TEST_ROW_COUNT = 100
REPEAT_COUNT = 5


def make_table(row_count: int, feature_count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return Gaussian features, and a target that depends on three of them."""
    features = np.random.default_rng(seed).standard_normal((row_count, feature_count))
    target = features[:, -1] + features[:, 0] * features[:, -2] + np.sin(features[:, 0])
    return features, target


def measure_single_row() -> str:
    """Time the prediction of one row from a cached context, against a new fit and that prediction."""
    features, target = make_table(CONTEXT_ROW_COUNT, CONTEXT_FEATURE_COUNT)
    regressor = TabJEPARegressor()
    fit_times = []
    predict_times = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        regressor.fit(features, target)
        fit_end_time = time.perf_counter()
        regressor.predict(features[:1])
        predict_times.append(time.perf_counter() - fit_end_time)
        fit_times.append(fit_end_time - start_time)
    predict_seconds = statistics.median(predict_times)
    speedup = (statistics.median(fit_times) + predict_seconds) / predict_seconds
    return f"One row: {1000 * predict_seconds:.0f} ms, {speedup:.0f} times as fast as with a new fit"


def measure_prediction(test_row_count: int) -> str:
    """Time the prediction of `test_row_count` rows."""
    regressor = TabJEPARegressor().fit(*make_table(CONTEXT_ROW_COUNT, CONTEXT_FEATURE_COUNT))
    test_features, _ = make_table(test_row_count, CONTEXT_FEATURE_COUNT, seed=1)
    start_time = time.perf_counter()
    regressor.predict(test_features)
    seconds = time.perf_counter() - start_time
    return f"{test_row_count:,} test rows: {seconds:.1f} s, peak {get_peak_gigabytes():.2f} GB"


def measure_wide_table(row_count: int, feature_count: int) -> str:
    """Measure the wall-clock time to fit and score a table with many features."""
    features, target = make_table(row_count, feature_count)
    start_time = time.perf_counter()
    regressor = TabJEPARegressor().fit(features, target)
    fit_end_time = time.perf_counter()
    score = regressor.score(*make_table(TEST_ROW_COUNT, feature_count, seed=1))
    predict_seconds = time.perf_counter() - fit_end_time
    return (
        f"{row_count:,} x {feature_count:,}: fit in {fit_end_time - start_time:.0f} s, "
        f"{TEST_ROW_COUNT} test rows in {predict_seconds:.0f} s, R² {score:.2f}, peak {get_peak_gigabytes():.2f} GB"
    )


def measure_pickle_size(row_count: int, feature_count: int) -> str:
    """Compare the size of a pickled regressor with that of its training features."""
    features, target = make_table(row_count, feature_count)
    pickle_bytes = len(pickle.dumps(TabJEPARegressor().fit(features, target)))
    return (
        f"A regressor fitted on {row_count:,} x {feature_count} ({features.nbytes / 1e6:.1f} MB) "
        f"pickles to {pickle_bytes / 1e6:.1f} MB"
    )


def measure_long_table(row_count: int, feature_count: int) -> str:
    """Measure the CPU time to fit and predict a table with many rows."""
    features, target = make_table(row_count, feature_count)
    test_features, test_target = make_table(TEST_ROW_COUNT, feature_count, seed=1)
    start_time = time.process_time()
    regressor = TabJEPARegressor().fit(features, target)
    fit_end_time = time.process_time()
    predictions = regressor.predict(test_features)
    predict_seconds = time.process_time() - fit_end_time
    return (
        f"{row_count:,} x {feature_count}: fit in {fit_end_time - start_time:.0f} CPU-s, "
        f"{TEST_ROW_COUNT} test rows in {predict_seconds:.0f} CPU-s, "
        f"RMSE {root_mean_squared_error(test_target, predictions):.4f}, peak {get_peak_gigabytes():.2f} GB"
    )


def main(row_counts: list[int]) -> None:
    if row_counts:
        cases = [partial(measure_long_table, row_count, feature_count=20) for row_count in row_counts]
    else:
        cases = [
            measure_single_row,
            partial(measure_prediction, test_row_count=10_000),
            partial(measure_prediction, test_row_count=100_000),
            partial(measure_wide_table, row_count=40_000, feature_count=1_400),
            partial(measure_pickle_size, row_count=10_000, feature_count=10),
        ]
    for case in cases:
        # Peak memory is per process, so each case needs a new one.
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            print(executor.submit(case).result(), flush=True)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]])
