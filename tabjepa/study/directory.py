"""The layout of a study directory. It is the source of truth, from which MLflow and the report are derived."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tabjepa.errors import InputError
from tabjepa.evaluation.scoring_settings import Baseline, is_checkpoint
from tabjepa.storage import Location
from tabjepa.study.integrity import find_corrupt_code_files, find_corrupt_run_files
from tabjepa.study.lease import Lease, hold_lease, is_lease_held
from tabjepa.study.manifest import StudyManifest, read_manifest_file
from tabjepa.study.provenance import get_source_version
from tabjepa.study.specification import Run, RunId
from tabjepa.training.run_directory import RunDirectory

TUNING_DIRECTORY_NAME = "_tuning"
MAX_BASELINE_NAME_BYTES = 160


@dataclass(frozen=True)
class StudyDirectory:
    """The files of one study, on a disk or in a bucket.

    Runs are stored in `ARM/seed-N`. Every other entry's name starts with `_` or contains a dot, which an arm's name
    cannot.

    Attributes:
        root: The directory itself, which need not exist yet.
    """

    root: Location

    @property
    def manifest_file(self) -> Location:
        """The stored `StudyManifest`."""
        return self.root / "study.json"

    @property
    def report_file(self) -> Location:
        """The HTML report."""
        return self.root / "report.html"

    @property
    def summary_file(self) -> Location:
        """The cached summary that the latest submission printed."""
        return self.root / "_conclusion.json"

    @property
    def tuning_directory(self) -> "StudyDirectory":
        """The tuning trials, which are stored as a study of their own."""
        return StudyDirectory(self.root / TUNING_DIRECTORY_NAME)

    @property
    def rounds_file(self) -> Location:
        """The outcomes of the finished tuning rounds."""
        return self.tuning_directory.root / "rounds.json"

    @property
    def lease_directory(self) -> Location:
        """The lease of the running driver."""
        return self.root / "_leases"

    @property
    def cache_directory(self) -> Location:
        """The cache of generated tables."""
        return self.root / "_tables"

    @property
    def export_directory(self) -> Location:
        """The report's tables and figures, as separate files."""
        return self.root / "_report"

    @property
    def sweep_directory(self) -> Location:
        """The results of robustness sweeps."""
        return self.root / "_sweeps"

    @property
    def baseline_directory(self) -> Location:
        """The scores of the baselines."""
        return self.root / "_baselines"

    @property
    def code_directory(self) -> Location:
        """The copies of the source files of custom components."""
        return self.root / "_code"

    @property
    def openml_directory(self) -> Location:
        """The copy of an OpenML suite."""
        return self.root / "_openml"

    @property
    def real_table_directory(self) -> Location:
        """The copies of the real tables that priors sample from."""
        return self.root / "_real"

    @property
    def checkpoint_directory(self) -> Location:
        """The copies of external checkpoints, each named by the digest of its weights."""
        return self.root / "_probed"

    @property
    def is_scored(self) -> bool:
        """Whether the runs are scored on a suite. Tuning trials are not."""
        return self.root.name != TUNING_DIRECTORY_NAME

    @property
    def has_active_driver(self) -> bool:
        """Whether a driver is working on the runs. Tuning trials belong to the driver of their study."""
        study_directory = self if self.is_scored else StudyDirectory(self.root.parent)
        return is_lease_held(study_directory.lease_directory)

    def get_run_directory(self, run: Run | RunId) -> RunDirectory:
        """Return the directory of `run`."""
        return RunDirectory(self.root / str(RunId(run.arm, run.seed)))

    def get_initial_checkpoint(self, run: Run) -> Location | None:
        """Return the checkpoint that a probe or a later stage starts from, or None for any other run."""
        initial_weights = run.recipe.initial_weights
        if initial_weights.arm:
            return self.get_run_directory(RunId(initial_weights.arm, run.seed)).final_checkpoint
        if initial_weights.checkpoint:
            return self.checkpoint_directory / str(initial_weights.sha256)
        return None

    def get_baseline_scores_file(self, baseline: str | Baseline) -> Location:
        """Return the scores file of `baseline`. Its name changes with the baseline's arguments, code or weights."""
        name = str(baseline)
        if isinstance(baseline, Baseline):
            truncated_name = name.encode()[:MAX_BASELINE_NAME_BYTES].decode(errors="ignore")
            name = f"{truncated_name}-{baseline.digest[:8]}"
        return self.baseline_directory / f"{name}.csv"

    def get_baseline_model(self, baseline: str | Baseline) -> str | Baseline:
        """Return what to score for `baseline`: itself, or for a checkpoint the copy here, which every node can read."""
        if isinstance(baseline, Baseline) and is_checkpoint(baseline.name):
            return str(self.checkpoint_directory / str(baseline.sha256))
        return baseline

    def read_manifest(self) -> StudyManifest:
        """Return the manifest, or raise InputError if it is missing or corrupt."""
        if self.root.is_file() or not self.manifest_file.exists():
            raise InputError(f"{self.root} holds no study: it has no study.json")
        return read_manifest_file(self.manifest_file)

    def write_manifest(self, manifest: StudyManifest) -> None:
        """Replace the manifest. The caller must hold the lease."""
        self.manifest_file.write_json(manifest.model_dump(mode="json"))

    @contextlib.contextmanager
    def hold_lease(self) -> Iterator[Lease]:
        """Be the directory's only driver for the duration of the context.

        Raises:
            InputError: Another driver holds the lease, or the directory cannot be written.
        """
        with contextlib.ExitStack() as stack:
            with self.wrap_write_errors():
                lease = stack.enter_context(hold_lease(self.lease_directory))
            yield lease

    @contextlib.contextmanager
    def wrap_write_errors(self) -> Iterator[None]:
        """Turn an OSError into an InputError. A failure of a submission's first writes means a bad `--out`."""
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write to {self.root}: {error}") from None

    def filter_started_runs(self, runs: Sequence[Run]) -> list[Run]:
        """Return the `runs` that have a directory. One listing per arm makes this cheap for thousands of runs."""
        arms = {run.arm for run in runs}
        existing_paths = {f"{arm}/{name}" for arm in arms for name in (self.root / arm).list_names()}
        return [run for run in runs if run.name in existing_paths]

    def find_corrupt_files(self, manifest: StudyManifest) -> set[Location]:
        """Return the files of the runs, baselines and custom code in `manifest` that must be regenerated."""
        run_directories = [self.get_run_directory(run) for run in manifest.runs]
        baseline_files = [self.get_baseline_scores_file(baseline) for baseline in manifest.scoring.baselines]
        code_files = find_corrupt_code_files(self.code_directory, (manifest.recipes, manifest.scoring))
        return find_corrupt_run_files(run_directories, baseline_files) | code_files

    def compute_content_digest(self) -> str:
        """Return a digest that changes with tabjepa's source, and with any input or output of the report or MLflow."""
        directories = [self.root / arm for arm in self.read_manifest().arms]
        directories += [self.baseline_directory, self.code_directory, self.sweep_directory, self.export_directory]
        listing = sorted(
            (file.location.path, file.size, file.modified_time)
            for directory in directories
            for file in directory.list_files()
        )
        digest = hashlib.sha256()
        for location in (self.manifest_file, self.report_file, self.rounds_file):
            if location.exists():
                digest.update(location.read_bytes())
        digest.update(repr([get_source_version().source_sha256, listing]).encode())
        return digest.hexdigest()
