"""The inputs of a study's runs: suites, baselines, real tables, initial checkpoints and streams of generated tables."""

import contextlib
from collections.abc import Iterable

from tabjepa.components.spec import iterate_components
from tabjepa.errors import InputError
from tabjepa.evaluation.openml_store import OpenmlStore, is_openml_suite
from tabjepa.evaluation.scoring_settings import SKLEARN_BASELINES, Baseline, ScoringSettings
from tabjepa.evaluation.suites import load_suite
from tabjepa.model.checkpoint_config import (
    CONFIG_FILE_NAME,
    copy_checkpoint,
    locate_checkpoint,
    pin_default_checkpoint,
)
from tabjepa.prior.real_tables import get_table_set, publish_tables
from tabjepa.prior.sampling import get_stream_name
from tabjepa.prior.settings import REAL_TABLES_PRIOR
from tabjepa.storage import Location, get_user_cache_directory
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.specification import Run, Study
from tabjepa.tables.fingerprint import TableFingerprint

# The empty file that is written last, and so marks the copy of an OpenML suite as complete.
COMPLETION_MARKER_NAME = "whole"
BYTES_PER_GIGABYTE = 1e9


def fetch_inputs(study: Study, directory: StudyDirectory) -> None:
    """Download and check the suite and the baselines, before anything is trained or written to `directory`.

    Raises:
        InputError: The suite or a baseline is unavailable, or a prior trains on a table of the suite.
    """
    scoring = study.settings.scoring
    _validate_baselines(scoring)
    has_suite_copy = _get_completion_marker(directory).exists()
    if is_openml_suite(scoring.suite):
        if not has_suite_copy:
            _download_suite(scoring)
    elif scoring.suite != "builtin" and not directory.manifest_file.exists():
        # Each table is read once here for its warnings, which a scorer's log would hide.
        for dataset in load_suite(scoring.suite):
            with contextlib.suppress(InputError):
                dataset.read_table()
    validate_no_leakage(study, OpenmlStore(directory.openml_directory) if has_suite_copy else None)


def _validate_baselines(scoring: ScoringSettings) -> None:
    for baseline in scoring.baselines:
        if baseline not in SKLEARN_BASELINES:
            from tabjepa.evaluation.models import load_model  # This import is slow.

            load_model(baseline, scoring.protocol)


def _download_suite(scoring: ScoringSettings) -> None:
    try:
        OpenmlStore.from_user_cache().fetch_missing_datasets(scoring.suite, with_folds=scoring.protocol == "tabarena")
    except InputError as error:
        raise InputError(
            f"{error}. Run `tabjepa fetch {scoring.suite}` where OpenML can be reached and copy "
            f"{get_user_cache_directory()} here, or --set scoring.suite to a directory of tables, or to builtin for "
            "five small ones"
        ) from None


def validate_no_leakage(study: Study, store: OpenmlStore | None = None) -> None:
    """Raise InputError if a prior trains on a table of the suite, which would inflate the scores.

    Args:
        study: The study to check.
        store: Where to read an OpenML suite from. By default, the user's cache.
    """
    training_fingerprints = {
        file: fingerprint
        for digest in _find_real_table_digests((study.arms, study.trials))
        for file, fingerprint in get_table_set(digest).fingerprints.items()
    }
    if not training_fingerprints:
        return
    for dataset in load_suite(study.settings.scoring.suite, store):
        try:
            features, _ = dataset.read_table()
            scored_fingerprint = TableFingerprint.from_frame(features)
        except InputError:
            continue  # An unreadable table is not scored either.
        for file, fingerprint in training_fingerprints.items():
            if fingerprint.contains_table(scored_fingerprint):
                raise InputError(
                    f"{file} holds the data of {dataset.benchmark}/{dataset.name}, which the study is scored on. "
                    "Remove it from prior.folder or from the suite"
                )


def stage_inputs(study: Study, directory: StudyDirectory) -> None:
    """Copy the study's external inputs into `directory`, which every node can read.

    An OpenML suite is copied only once, so that all runs are scored on the same tables. The caller must hold the lease.
    """
    scoring = study.settings.scoring
    completion_marker = _get_completion_marker(directory)
    if is_openml_suite(scoring.suite) and not completion_marker.exists():
        OpenmlStore.from_user_cache().copy_to(OpenmlStore(directory.openml_directory), scoring.suite)
        completion_marker.write_bytes(b"")
    stage_real_tables((study.arms, study.trials), directory.real_table_directory)
    stage_initial_checkpoints(study, directory)
    for baseline in scoring.baselines:
        model = directory.get_baseline_model(baseline)
        if isinstance(baseline, Baseline) and isinstance(model, str):
            copy_checkpoint(locate_checkpoint(baseline.name), Location.from_address(model))


def stage_real_tables(settings: object, output_directory: Location) -> None:
    """Write the real tables of every prior in `settings` to `output_directory`, for other processes to read."""
    for digest in _find_real_table_digests(settings):
        publish_tables(digest, output_directory)


def stage_initial_checkpoints(study: Study, directory: StudyDirectory) -> None:
    """Copy each external checkpoint that an arm starts from into `directory`, unless it is already there."""
    for recipe in study.arms.values():
        address = recipe.initial_weights.checkpoint
        digest = recipe.initial_weights.sha256
        destination = directory.checkpoint_directory / str(digest)
        if address and not (destination / CONFIG_FILE_NAME).exists():
            copy_checkpoint(locate_checkpoint(pin_default_checkpoint(address, digest)), destination)


def get_cache_limit_bytes(study: Study) -> int:
    """Return the maximum size of the study's cache of generated tables."""
    return int(study.settings.cache.gigabytes * BYTES_PER_GIGABYTE)


def get_required_streams(runs: Iterable[Run]) -> set[str]:
    """Return the names of the streams of generated tables that `runs` train and validate on."""
    names = set()
    for run in runs:
        recipe = run.recipe
        names.add(get_stream_name(recipe.prior, recipe.make_stream(run.seed)))
        names.add(get_stream_name(recipe.validation_prior, recipe.validation.make_stream(run.seed)))
    return names


def _find_real_table_digests(settings: object) -> set[str]:
    return {str(spec.sha256) for _, spec in iterate_components(settings) if spec.name == REAL_TABLES_PRIOR}


def _get_completion_marker(directory: StudyDirectory) -> Location:
    return directory.openml_directory / COMPLETION_MARKER_NAME
