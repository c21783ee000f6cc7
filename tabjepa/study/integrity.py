"""Detection and quarantine of files that were truncated, lost or reformatted, and that a submission can regenerate."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

from tabjepa.components.code import SourceCode, get_code_directory
from tabjepa.components.spec import iterate_components
from tabjepa.errors import InputError
from tabjepa.evaluation.scores import count_stored_rows
from tabjepa.model.checkpoint_config import CONFIG_FILE_NAME
from tabjepa.storage import Location
from tabjepa.training.run_directory import RunDirectory

QUARANTINE_SUFFIX = ".damaged"

logger = logging.getLogger(__name__)


def find_corrupt_run_files(
    run_directories: Iterable[RunDirectory], baseline_files: Iterable[Location]
) -> set[Location]:
    """Return the corrupt files of these runs and baselines, with the outputs of each run that must end again."""
    corrupt_files: set[Location] = set()
    scores_files = list(baseline_files)
    for run in run_directories:
        scores_files.append(run.scores_file)
        scores_files.extend(run.get_snapshot_scores_file(step) for step in run.list_snapshot_steps())
        for file in (run.record_file, run.previous_results_file):
            if file.exists() and raises_input_error(file.read_json):
                corrupt_files.add(file)
        if _has_corrupt_result(run):
            outputs = (run.result_file, run.metrics_file, run.scores_file, run.final_checkpoint / CONFIG_FILE_NAME)
            corrupt_files.update(file for file in outputs if file.exists())
    return corrupt_files | find_truncated_scores_files(file for file in scores_files if file.exists())


def _has_corrupt_result(run: RunDirectory) -> bool:
    """Return whether the run's result, its history or the configuration of its final checkpoint is unusable."""
    try:
        result, _ = run.read_result_and_history()
    except InputError:
        return True
    if result is None or result.has_diverged:
        return False
    config_file = run.final_checkpoint / CONFIG_FILE_NAME
    return not config_file.exists() or raises_input_error(config_file.read_json)


def find_truncated_scores_files(scores_files: Iterable[Location]) -> set[Location]:
    """Return the files that have fewer valid rows than the longest one, or none at all.

    All `scores_files` cover the same suite, so this also finds a file that was truncated between two rows.
    """
    row_counts = {file: count_stored_rows(file.read_bytes()) for file in scores_files}
    expected_row_count = max([1, *row_counts.values()])
    return {file for file, row_count in row_counts.items() if row_count < expected_row_count}


def find_corrupt_code_files(code_directory: Location, settings: object) -> set[Location]:
    """Return the source files of each custom component in `settings` whose stored copy does not match its digest."""
    digests = {spec.sha256 for _, spec in iterate_components(settings) if spec.is_custom and spec.sha256}
    corrupt_files: set[Location] = set()
    for digest in digests:
        if raises_input_error(partial(SourceCode.read_from_store, code_directory, digest)):
            files = get_code_directory(code_directory, digest).list_files()
            corrupt_files.update(file.location for file in files if file.location.name.endswith(".py"))
    return corrupt_files


def quarantine_files(files: Iterable[Location]) -> None:
    """Rename each file to `NAME.damaged`, so that the submission regenerates it."""
    # Results go first, so that an interruption leaves an unfinished run and not a finished one that lacks files.
    for file in sorted(files, key=lambda file: (file.name != "result.json", file.path)):
        logger.warning(
            "%s is corrupt or belongs to a corrupt run. It is renamed to *%s and regenerated", file, QUARANTINE_SUFFIX
        )
        (file.parent / (file.name + QUARANTINE_SUFFIX)).write_bytes(file.read_bytes())
        file.remove_recursively()


def raises_input_error(read: Callable[[], object]) -> bool:
    """Call `read`, and return whether it raised InputError."""
    try:
        read()
    except InputError:
        return True
    return False
