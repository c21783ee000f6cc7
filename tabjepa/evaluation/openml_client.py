"""Downloads through the `openml` package, which runs in a subprocess.

That package has no timeouts, keeps its configuration per process, and writes pickles into its cache non-atomically. So
each download uses a temporary cache directory, and the subprocess is killed when a download times out.
"""

import contextlib
import logging
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from joblib.externals.loky import ProcessPoolExecutor

from tabjepa.errors import InputError, TabJEPAError

SERVER_VARIABLE = "TABJEPA_OPENML_SERVER"
TIMEOUT_VARIABLE = "TABJEPA_OPENML_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 600
PROBE_TIMEOUT_SECONDS = 15
MAX_UNANSWERED_REQUESTS = 3  # in a row, after which the client sends no more
RETRIED_STATUS_CODES = (429, 502, 503, 504)
RETRY_COUNT = 3
MAX_CAUSE_LENGTH = 300


class FetchError(TabJEPAError):
    """A download failed.

    Attributes:
        cause: The reason, on one line.
        server_responded: False if the server was unreachable or timed out.

    """

    def __init__(self, cause: str, server_responded: bool) -> None:
        """Store the attributes."""
        super().__init__(cause, server_responded)  # Unpickling in the parent process needs all arguments.
        self.cause = cause
        self.server_responded = server_responded

    def __str__(self) -> str:
        """Return the cause."""
        return self.cause


class OpenmlClient:
    """A client that gives up on an unresponsive server. Its `download_*` methods raise `FetchError`."""

    def __init__(self) -> None:
        """Read the timeout from the environment. The subprocess starts with the first download."""
        self._timeout_seconds = _read_timeout_seconds()
        self._unanswered_count = 0
        self._executor: Any = None

    @property
    def has_given_up(self) -> bool:
        """Whether downloads now fail without contacting the server."""
        return self._unanswered_count >= MAX_UNANSWERED_REQUESTS

    def download_dataset(self, openml_id: str) -> tuple[dict[str, str], bytes]:
        """Return a dataset's `name`, `target` and `task`, and its table as Parquet."""
        return self._run_download(_download_dataset, int(openml_id))

    def download_suite(self, openml_id: str) -> dict[str, Any]:
        """Return a suite's `name`, and the `ids` of its datasets."""
        return self._run_download(_download_suite, int(openml_id))

    def download_folds(self, openml_task_id: int) -> np.ndarray:
        """Return the test fold of each row in an OpenML task, with shape [repeats, rows]."""
        return self._run_download(_download_folds, openml_task_id)

    def close(self) -> None:
        """Kill the subprocess. The next download starts a new one."""
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)
        self._executor = None

    def _start_subprocess(self) -> None:
        self._executor = ProcessPoolExecutor(1)
        self._executor.submit(_configure_openml, os.environ.get(SERVER_VARIABLE)).result()
        # Without this probe, a network that drops packets would cost the full timeout for each of three datasets.
        try:
            self._executor.submit(_probe_server).result()
        except FetchError:
            self._unanswered_count = MAX_UNANSWERED_REQUESTS
            raise

    def _run_download(self, download: Callable[[int, str], Any], openml_id: int) -> Any:
        if self.has_given_up:
            raise FetchError("skipped, because OpenML is not responding", server_responded=False)
        if self._executor is None:
            self._start_subprocess()
        with tempfile.TemporaryDirectory(prefix="tabjepa-openml-") as cache_directory:
            try:
                result = self._executor.submit(download, openml_id, cache_directory).result(self._timeout_seconds)
            except FetchError as error:
                self._unanswered_count = 0 if error.server_responded else self._unanswered_count + 1
                raise
            except TimeoutError:
                self._unanswered_count += 1
                self.close()
                cause = f"timed out after {self._timeout_seconds:g} s; {TIMEOUT_VARIABLE} sets the timeout"
                raise FetchError(cause, server_responded=False) from None
        self._unanswered_count = 0
        return result


def _read_timeout_seconds() -> float:
    with contextlib.suppress(ValueError):
        seconds = float(os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT_SECONDS)
        if 0 < seconds < math.inf:
            return seconds
    raise InputError(f"{TIMEOUT_VARIABLE} should be a number of seconds, not {os.environ[TIMEOUT_VARIABLE]!r}")


# The functions below run in the subprocess.


def _configure_openml(server_url: str | None) -> None:
    import openml
    import requests
    from urllib3 import Retry

    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    openml.config.set_retry_policy("human", n_retries=2)
    # The package parses a gateway's error page as OpenML's XML, and fails without a retry.
    retry = Retry(RETRY_COUNT, connect=0, read=0, status_forcelist=RETRIED_STATUS_CODES, backoff_factor=1)
    requests.sessions.HTTPAdapter = partial(requests.adapters.HTTPAdapter, max_retries=retry)  # type: ignore[misc,assignment]
    if server_url:
        openml.config.server = server_url


def _probe_server() -> None:
    """Raise FetchError unless the server responds, with any status."""
    import openml
    import requests

    try:
        requests.head(openml.config.server, timeout=PROBE_TIMEOUT_SECONDS)
    except requests.exceptions.RetryError:
        return
    except requests.RequestException as error:
        raise FetchError(_format_error(error), server_responded=False) from None


def _format_error(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:MAX_CAUSE_LENGTH]


@contextlib.contextmanager
def _use_openml(cache_directory: str) -> Iterator[Any]:
    """Yield the `openml` module with its cache in `cache_directory`, and convert any error to FetchError."""
    import openml
    import requests

    openml.config.set_root_cache_directory(cache_directory)
    try:
        yield openml
    except Exception as error:  # The package's errors have no common base class.
        server_responded = not isinstance(error, requests.ConnectionError)
        raise FetchError(_format_error(error), server_responded) from None


def _download_suite(openml_id: int, cache_directory: str) -> dict[str, Any]:
    with _use_openml(cache_directory) as openml:
        suite = openml.study.get_suite(openml_id)
        dataset_ids = [str(dataset_id) for dataset_id in dict.fromkeys(suite.data)]
        return {"name": suite.alias or suite.name, "ids": dataset_ids}


def _download_folds(openml_task_id: int, cache_directory: str) -> np.ndarray:
    with _use_openml(cache_directory) as openml:
        os.environ["OPENML_SKIP_PARQUET"] = "true"
        task = openml.tasks.get_task(openml_task_id)
        repeat_count, fold_count, _ = task.get_split_dimensions()
        row_count = sum(map(len, task.get_train_test_split_indices()))
        test_folds = np.full((repeat_count, row_count), -1, np.int8)
        for repeat, fold in np.ndindex(repeat_count, fold_count):
            _, test_indices = task.get_train_test_split_indices(fold=fold, repeat=repeat)
            test_folds[repeat, test_indices] = fold
        if np.unique(test_folds).tolist() != [0, 1, 2]:
            raise ValueError("the task's splits are not a 3-fold cross-validation")
        return test_folds


def _download_dataset(openml_id: int, cache_directory: str) -> tuple[dict[str, str], bytes]:
    """Return a dataset's metadata and its table as Parquet. This changes the environment, so it needs a subprocess."""
    with _use_openml(cache_directory) as openml:
        # ARFF comes first, because only ARFF is served over HTTPS and with a checksum.
        os.environ["OPENML_SKIP_PARQUET"] = "true"
        dataset = openml.datasets.get_dataset(openml_id)
        frame = _read_arff(dataset)
        if frame is None:
            os.environ["OPENML_SKIP_PARQUET"] = "false"
            openml.config.set_root_cache_directory(f"{cache_directory}/parquet")
            frame = openml.datasets.get_dataset(openml_id).get_data()[0]
        target = dataset.default_target_attribute
        if target not in frame:
            raise ValueError(f"the default target {target!r} is not a column of the dataset")
        dense_columns = {name: frame[name].sparse.to_dense() for name in frame if hasattr(frame[name], "sparse")}
        frame = frame.assign(**dense_columns)
        task = "regression" if frame[target].dtype.kind in "iuf" else "classification"
        return {"name": dataset.name, "target": target, "task": task}, frame.to_parquet(index=False)


def _read_arff(dataset: Any) -> pd.DataFrame | None:
    """Return None if Parquet is needed: the package fails on ARFF that is sparse, has dates, or is not UTF-8."""
    if dataset.format.lower() == "sparse_arff":
        return None
    try:
        return dataset.get_data()[0]
    except Exception:
        if not dataset._parquet_url:
            raise
        return None
