"""A directory of OpenML datasets, which are downloaded once and then read offline.

For each dataset it holds `ID.parquet`, optionally `ID.folds.npy`, and `ID.json`. The JSON file is written after the
table. It has the dataset's `name`, `target` and `task`, or the `error` of the last attempt to fetch it.
"""

import contextlib
import io
import logging
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from tabjepa.errors import CorruptFileError, InputError
from tabjepa.evaluation.datasets import Dataset
from tabjepa.evaluation.openml_client import FetchError, OpenmlClient
from tabjepa.evaluation.published import load_published_scores, load_tabarena_entries
from tabjepa.storage import Location, get_user_cache_directory

OPENML_SUITE_PATTERN = r"paper|tabarena|openml:\d+(, ?\d+)*|openml-suite:\d+"
DATASET_FILE_SUFFIXES = ("parquet", "folds.npy", "json")  # The metadata is last, since it marks a dataset as complete.

logger = logging.getLogger(__name__)


def is_openml_suite(suite: str) -> bool:
    """Return whether `suite` is `paper`, `tabarena`, `openml:ID,ID` or `openml-suite:ID`."""
    return bool(re.fullmatch(OPENML_SUITE_PATTERN, suite, re.ASCII))


@dataclass(frozen=True)
class OpenmlStore:
    """The OpenML datasets in a user's cache or in a study directory.

    Attributes:
        root: The directory that holds the files.

    """

    root: Location

    @classmethod
    def from_user_cache(cls) -> Self:
        """Return the store in the current user's cache directory."""
        return cls(get_user_cache_directory() / "openml")

    def fetch_missing_datasets(self, suite: str, with_folds: bool = False) -> int:
        """Download the datasets of `suite` that are missing, including those that failed before.

        Args:
            suite: A name for which `is_openml_suite` holds.
            with_folds: Whether to download OpenML's folds of TabArena's datasets. The suite `tabarena` always does.

        Returns:
            The number of the suite's datasets that the store now has.

        Raises:
            InputError: No dataset of the suite is available.

        """
        with contextlib.closing(OpenmlClient()) as client:
            self._fetch_listing(client, suite)
            openml_ids = self._list_ids(suite)
            missing_ids = [openml_id for openml_id in openml_ids if not self._has_dataset(openml_id)]
            for number, openml_id in enumerate(missing_ids, start=1):
                is_skipped = client.has_given_up
                outcome = self._fetch_dataset(client, openml_id)
                if not is_skipped:
                    logger.info("%d/%d OpenML %s: %s", number, len(missing_ids), openml_id, outcome)
            if with_folds or suite == "tabarena":
                for openml_id in openml_ids:
                    self._fetch_folds(client, openml_id)

        available_count = sum(map(self._has_dataset, openml_ids))
        if available_count == 0:
            raise InputError(f"no dataset of {suite} could be fetched: {self._read_metadata(openml_ids[0])['error']}")
        if available_count < len(openml_ids):
            logger.warning(
                "warning: only %d of the %d datasets of %s could be fetched", available_count, len(openml_ids), suite
            )
        return available_count

    def copy_to(self, destination: Self, suite: str) -> None:
        """Copy the datasets of `suite` that `destination` lacks."""
        listing_file = self._get_listing_file(suite)
        if listing_file is not None:
            (destination.root / listing_file.name).write_bytes(listing_file.read_bytes())
        for openml_id in self._list_ids(suite):
            if destination._has_dataset(openml_id):
                continue
            for suffix in DATASET_FILE_SUFFIXES:
                file = self.root / f"{openml_id}.{suffix}"
                if file.exists():
                    (destination.root / file.name).write_bytes(file.read_bytes())

    def list_datasets(self, suite: str) -> list[Dataset]:
        """List all datasets of `suite`. Reading one that has not been fetched raises InputError."""
        if suite == "paper":
            rows = load_published_scores("ds").itertuples()
            return [self._make_dataset(row.benchmark, row.dataset, row.openml_id, row.task) for row in rows]
        if suite == "tabarena":
            entries = load_tabarena_entries().items()
            return [self._make_dataset("TabArena", entry.name, openml_id, entry.task) for openml_id, entry in entries]

        listing_file = self._get_listing_file(suite)
        benchmark = "OpenML" if listing_file is None else listing_file.read_json()["name"]
        datasets = []
        for openml_id in self._list_ids(suite):
            metadata = self._read_metadata(openml_id)
            name = metadata.get("name", openml_id)
            datasets.append(self._make_dataset(benchmark, name, openml_id, metadata.get("task", "")))
        return datasets

    def _fetch_listing(self, client: OpenmlClient, suite: str) -> None:
        listing_file = self._get_listing_file(suite)
        if listing_file is None or listing_file.exists():
            return
        try:
            listing_file.write_json(client.download_suite(suite.removeprefix("openml-suite:")))
        except FetchError as error:
            raise InputError(f"cannot fetch {suite}: {error}") from None

    def _fetch_dataset(self, client: OpenmlClient, openml_id: str) -> str:
        """Store a dataset or the cause of the failure, and return the outcome for the log."""
        metadata_file = self.root / f"{openml_id}.json"
        try:
            metadata, parquet = client.download_dataset(openml_id)
        except FetchError as error:
            metadata_file.write_json({"error": error.cause})
            return f"not fetched: {error}"
        (self.root / f"{openml_id}.parquet").write_bytes(parquet)
        metadata_file.write_json(metadata)
        return metadata["name"]

    def _fetch_folds(self, client: OpenmlClient, openml_id: str) -> None:
        entry = load_tabarena_entries().get(openml_id)
        file = self.root / f"{openml_id}.folds.npy"
        if entry is None or not self._has_dataset(openml_id) or file.exists():
            return
        try:
            folds = client.download_folds(entry.openml_task_id)
        except FetchError as error:
            logger.warning("the folds of %s were not fetched, so generated folds are used: %s", entry.name, error)
            return
        buffer = io.BytesIO()
        np.save(buffer, folds)
        file.write_bytes(buffer.getvalue())

    def _make_dataset(self, benchmark: str, name: str, openml_id: str, task: str) -> Dataset:
        dataset = Dataset(benchmark, name, openml_id, task, partial(self._read_table, openml_id))
        entry = load_tabarena_entries().get(openml_id)
        if entry is None or entry.task != task:
            return dataset
        return replace(dataset, read_folds=partial(self._read_folds, openml_id))

    def _get_listing_file(self, suite: str) -> Location | None:
        """Return the file with the name and dataset ids of an `openml-suite:ID`. Other suites need none."""
        return self.root / f"{suite.replace(':', '-')}.json" if suite.startswith("openml-suite:") else None

    def _list_ids(self, suite: str) -> list[str]:
        if suite == "paper":
            return list(load_published_scores("ds")["openml_id"])
        if suite == "tabarena":
            return list(load_tabarena_entries())
        listing_file = self._get_listing_file(suite)
        if listing_file is not None:
            return listing_file.read_json()["ids"]
        return list(dict.fromkeys(re.findall(r"\d+", suite)))

    def _has_dataset(self, openml_id: str) -> bool:
        return "error" not in self._read_metadata(openml_id)

    def _read_metadata(self, openml_id: str) -> dict[str, str]:
        file = self.root / f"{openml_id}.json"
        return file.read_json() if file.exists() else {"error": f"it is not in {self.root}"}

    def _read_folds(self, openml_id: str) -> np.ndarray | None:
        file = self.root / f"{openml_id}.folds.npy"
        return np.load(io.BytesIO(file.read_bytes())) if file.exists() else None

    def _read_table(self, openml_id: str) -> tuple[pd.DataFrame, pd.Series]:
        metadata = self._read_metadata(openml_id)
        if "error" in metadata:
            raise InputError(f"not fetched: {metadata['error']}")
        file = self.root / f"{openml_id}.parquet"
        try:
            frame = pd.read_parquet(io.BytesIO(file.read_bytes()))
        except (pa.ArrowException, FileNotFoundError) as error:
            raise CorruptFileError(f"{file} is corrupt ({error}); delete {openml_id}.json to fetch it again") from None
        return frame.drop(columns=[metadata["target"]]), frame[metadata["target"]]
