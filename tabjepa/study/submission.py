"""The reads and writes with which a submission brings a study directory up to date.

A driver takes the lease, and then calls `read_stored_state`, `reconcile_study` and `apply_reconciliation`.
`preview_study` is the dry run of the same steps, which needs no lease.
"""

import logging
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from tabjepa.components.code import SourceCode
from tabjepa.components.spec import iterate_components, write_source_code
from tabjepa.errors import InputError
from tabjepa.evaluation.suites import compute_suite_digest
from tabjepa.migrations.study_manifests import FIRST_EDITION
from tabjepa.model.checkpoint_config import (
    CONFIG_FILE_NAME,
    copy_checkpoint,
    pin_default_checkpoint,
    read_checkpoint_config,
)
from tabjepa.model.settings import ModelSettings
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.files import read_study_tree
from tabjepa.study.integrity import quarantine_files
from tabjepa.study.loading import load_study
from tabjepa.study.manifest import StudyManifest
from tabjepa.study.reconciliation import Reconciliation, StoredState, reconcile_study, validate_model_keys
from tabjepa.study.specification import Run, Study
from tabjepa.training.early_stopping import find_reached_limit, has_stopped, select_periodic_validations
from tabjepa.training.recipe import StopSettings
from tabjepa.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)


def preview_study(study: Study, directory: StudyDirectory | None) -> Study:
    """Return `study` as it would run in `directory`, without writing anything.

    Args:
        study: The requested study.
        directory: The study directory, or None to treat every arm as new.

    Raises:
        InputError: The directory cannot take this study.
    """
    if directory is None:
        validate_model_keys(study)
        return study
    if _read_or_create_manifest(directory, study).edition == FIRST_EDITION:
        study = _apply_first_edition(study)
    reconciliation = reconcile_study(study, read_stored_state(directory, study))
    _log_warnings(reconciliation)
    return reconciliation.study


def read_stored_state(directory: StudyDirectory, requested: Study) -> StoredState:
    """Read what `reconcile_study` needs to know of `directory`, and register its custom code without running it.

    Raises:
        InputError: The directory is unreadable or corrupt, or holds other files that `requested` would overwrite.
    """
    manifest = _read_or_create_manifest(directory, requested)
    register_stored_code((manifest.recipes, manifest.scoring), directory.code_directory)
    return StoredState(
        directory=directory,
        manifest=manifest,
        scored_models=_find_scored_models(directory, manifest) if manifest.arms else frozenset(),
        suite_sha256=compute_suite_digest(requested.settings.scoring.suite),
        outdated_default_models=_find_outdated_default_models(manifest),
    )


def register_stored_code(settings: object, code_directory: Location) -> None:
    """Register the copies in `code_directory` of the custom code in `settings` that this process does not have yet."""
    for _, spec in iterate_components(settings):
        if spec.sha256 and spec.source_code is None:
            source_code = SourceCode.read_from_store(code_directory, spec.sha256)
            if source_code is not None:
                source_code.register_in_process()


def _apply_first_edition(study: Study) -> Study:
    """Return `study` with the values that its files had in the first release, if any of them has changed since."""
    source = study.source
    if source is None or read_study_tree(source.content, first_edition=True) == read_study_tree(source.content):
        return study
    if study != load_study(source.content, source.overrides):
        raise InputError(
            "The study has changed since it was loaded, but this directory needs it to be loaded again with the values "
            "of the first release. Pass the changes to load_study instead"
        )
    return load_study(source.content, source.overrides, first_edition=True)


def _read_or_create_manifest(directory: StudyDirectory, study: Study) -> StudyManifest:
    """Return the stored manifest, or a new one that is not written yet. Raise InputError for an unusable directory."""
    try:
        if directory.root.is_file():
            raise InputError(f"{directory.root} is a file, not a directory")
        if directory.manifest_file.exists():
            return directory.read_manifest()
        conflicts = {*study.arms, directory.report_file.name}.intersection(directory.root.list_names())
    except OSError as error:
        raise InputError(f"cannot use {directory.root}: {error}") from None
    if conflicts:
        raise InputError(f"{directory.root} is not a study directory, and its {min(conflicts)} would be overwritten")
    return StudyManifest(id=uuid.uuid4().hex, name=study.settings.name, scoring=study.settings.scoring, arms={})


def _find_scored_models(directory: StudyDirectory, manifest: StudyManifest) -> frozenset[str]:
    if not directory.is_scored:
        return frozenset()
    names = set()
    for run in directory.filter_started_runs(manifest.runs):
        if run.arm not in names and directory.get_run_directory(run).scores_file.exists():
            names.add(run.arm)
    for baseline in manifest.scoring.baselines:
        if directory.get_baseline_scores_file(baseline).exists():
            names.add(str(baseline))
    return frozenset(names)


def _find_outdated_default_models(manifest: StudyManifest) -> dict[str, ModelSettings]:
    models = {}
    for arm, recipe in manifest.recipes.items():
        checkpoint = recipe.initial_weights.checkpoint
        if checkpoint and pin_default_checkpoint(checkpoint, recipe.initial_weights.sha256) != checkpoint:
            models[arm] = read_checkpoint_config(checkpoint).model
    return models


def apply_reconciliation(reconciliation: Reconciliation, directory: StudyDirectory) -> None:
    """Repair `directory`, store the reconciled study in it, and clear what earlier submissions left behind.

    The caller must hold the lease.

    Raises:
        InputError: The directory cannot be written.
    """
    study = reconciliation.study
    _log_warnings(reconciliation)
    if study.settings.contrast not in (None, reconciliation.manifest.primary_contrast):
        logger.warning("contrast is ignored: %s already has a contrast, or scores of both arms", directory.root)
    with directory.wrap_write_errors():
        quarantine_files(directory.find_corrupt_files(reconciliation.manifest))
        store_reconciliation(reconciliation, directory)
    clear_failed_attempts(study.runs, directory)
    directory.cache_directory.remove_temporary_files()


def store_reconciliation(reconciliation: Reconciliation, directory: StudyDirectory) -> None:
    """Write the custom code and the manifest, and reopen the finished runs whose limits were raised."""
    manifest = reconciliation.manifest
    write_source_code(manifest, directory.code_directory)
    directory.write_manifest(manifest)
    for run in manifest.runs:
        if run.arm in reconciliation.study.arms:
            _reopen_if_extended(directory.get_run_directory(run), run.recipe.stop)


def clear_failed_attempts(runs: Iterable[Run], directory: StudyDirectory) -> None:
    """Remove the recorded failures of `runs`, so that they are retried, and the temporary files of killed writers."""
    for run in runs:
        run_directory = directory.get_run_directory(run)
        run_directory.root.remove_temporary_files()
        run_directory.failure_file.remove_recursively()


def add_seeds(study: Study, seeds: Iterable[int], directory: StudyDirectory) -> Study:
    """Add `seeds` to every arm of a reconciled study, in the manifest too. The caller must hold the lease."""
    study = study.with_seeds(seeds)
    manifest = directory.read_manifest()
    arms = dict(manifest.arms)
    for arm in study.arms:
        all_seeds = tuple(sorted({*arms[arm].seeds, *study.settings.seeds}))
        arms[arm] = arms[arm].model_copy(update={"seeds": all_seeds})
    directory.write_manifest(manifest.model_copy(update={"arms": arms}))
    return study


def record_winner(study: Study, arm: str, trial_values: Mapping[str, Any], directory: StudyDirectory) -> Study:
    """Make the trial with `trial_values` the winner of `arm`, in the manifest too. The caller must hold the lease."""
    study = study.with_winner(arm, trial_values)
    manifest = directory.read_manifest()
    record = manifest.arms[arm].model_copy(update={"winner": dict(trial_values), "recipe": study.arms[arm]})
    directory.write_manifest(manifest.model_copy(update={"arms": manifest.arms | {arm: record}}))
    return study


def _reopen_if_extended(run: RunDirectory, stop: StopSettings) -> None:
    """If the run ended at a limit that `stop` has raised, keep its end as a snapshot and mark it as unfinished."""
    result, history = run.read_result_and_history()
    if result is None or result.has_diverged:
        return
    spent = {"step": result.steps, "seconds": result.seconds, "flops": result.flops or 0}
    if find_reached_limit(spent, stop) or has_stopped(history, stop):
        return

    final_config_file = run.final_checkpoint / CONFIG_FILE_NAME
    if final_config_file.exists():
        copy_checkpoint(run.final_checkpoint, run.get_snapshot_directory(result.steps))
    if run.scores_file.exists():
        run.get_snapshot_scores_file(result.steps).write_bytes(run.scores_file.read_bytes())
    previous_results = run.previous_results_file.read_json() if run.previous_results_file.exists() else {}
    run.previous_results_file.write_json(previous_results | {str(result.steps): result.to_dict()})
    for outdated in (final_config_file, run.scores_file, run.final_checkpoint):
        outdated.remove_recursively()
    run.write_history(select_periodic_validations(history, stop))
    # The result is removed last, so that the next submission completes an interrupted reopening.
    run.result_file.remove_recursively()


def _log_warnings(reconciliation: Reconciliation) -> None:
    for warning in reconciliation.warnings:
        logger.warning("%s", warning)
