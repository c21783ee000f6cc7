"""The output directory of a text benchmark.

It contains the manifest `benchmark.json`, one JSON file for each result in `cells/`, and CSV files derived from those.
"""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tabjepa.errors import InputError
from tabjepa.storage import Location
from tabjepa.study.lease import hold_lease
from tabjepa.textbench.grid import CellResult, GridCell, GridSettings

FORMAT_VERSION = 1
LEASE_DIRECTORY_NAME = "_leases"
CELL_DIRECTORY_NAME = "cells"
CELL_FILE_NAME_LENGTH = 24
CELL_COLUMNS = list(GridCell._fields)
RESULT_COLUMNS = ["task", "score", "error", "seconds"]


@dataclass(frozen=True)
class BenchmarkDirectory:
    """Reads and writes the files of a text benchmark.

    Attributes:
        root: The local or remote directory.
    """

    root: Location

    @property
    def manifest_file(self) -> Location:
        """The JSON file with the benchmark's id, its settings and the versions of its inputs."""
        return self.root / "benchmark.json"

    @contextlib.contextmanager
    def acquire_lease(self, settings: GridSettings, versions: dict[str, str]) -> Iterator[None]:
        """Hold the directory's lease, after recording the settings and the versions in the manifest.

        Args:
            settings: Must equal the stored settings, if there are any.
            versions: The digest of each table, embedder and model. Each must equal its stored one, so that
                incomparable results are never mixed.

        Raises:
            InputError: If the directory holds anything other than a compatible benchmark.
        """
        self._reconcile_manifest(settings, versions)  # Rejects an incompatible directory before writing to it.
        with hold_lease(self.root / LEASE_DIRECTORY_NAME):
            self.manifest_file.write_json(self._reconcile_manifest(settings, versions))
            yield

    def read_version(self, name: str) -> str | None:
        """Return the stored version of an input, such as "model default", or None if there is none."""
        if not self.manifest_file.exists():
            return None
        return self.manifest_file.read_json().get("versions", {}).get(name)

    def write_result(self, result: CellResult) -> None:
        """Store a result, replacing any earlier result of the same cell."""
        file_name = hashlib.sha256(json.dumps(result.cell).encode()).hexdigest()[:CELL_FILE_NAME_LENGTH]
        record = result.cell._asdict() | {name: getattr(result, name) for name in RESULT_COLUMNS}
        (self.root / CELL_DIRECTORY_NAME / f"{file_name}.json").write_json(record)

    def read_results(self) -> pd.DataFrame:
        """Return a row for each stored result, sorted by cell. The score of a failed cell is NaN."""
        records = [file.location.read_json() for file in (self.root / CELL_DIRECTORY_NAME).list_files()]
        results = pd.DataFrame(records, columns=CELL_COLUMNS + RESULT_COLUMNS)
        return results.astype({"score": float}).sort_values(CELL_COLUMNS)

    def read_completed_cells(self) -> set[GridCell]:
        """Return the cells that have a score. Failed cells are excluded, so that they are retried."""
        completed_results = self.read_results().dropna(subset="score")
        return {GridCell(*row) for row in completed_results[CELL_COLUMNS].to_numpy().tolist()}

    def _reconcile_manifest(self, settings: GridSettings, versions: dict[str, str]) -> dict[str, Any]:
        """Return the stored manifest with `versions` added, or a new manifest if the directory is empty."""
        if self.root.is_file():
            raise InputError(f"{self.root} is a file, not a text benchmark directory")
        if not self.manifest_file.exists():
            if set(self.root.list_names()) - {LEASE_DIRECTORY_NAME}:
                raise InputError(f"{self.root} is neither empty nor a text benchmark directory")
            return {
                "format_version": FORMAT_VERSION,
                "id": uuid.uuid4().hex,
                "settings": settings.model_dump(),
                "versions": versions,
            }

        manifest = self.manifest_file.read_json()
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.root} was written by a newer version; upgrade tabjepa")
        if manifest["settings"] != settings.model_dump():
            raise InputError(f"{self.root} was run with {manifest['settings']}; use the same settings or another --out")
        for name, version in versions.items():
            if manifest["versions"].get(name, version) != version:
                raise InputError(f"the {name} has changed since {self.root} was created; use another --out")
        return manifest | {"versions": manifest["versions"] | versions}
