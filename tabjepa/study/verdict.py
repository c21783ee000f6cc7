"""The statistical tests over a study's seeds, and the decision to add more seeds."""

import itertools
from collections.abc import Mapping, Sequence

import pandas as pd

from tabjepa.evaluation.scores import load_scores
from tabjepa.statistics.paired_differences import ScoresBySeed
from tabjepa.statistics.seed_comparison import SeedComparison, compare_all_arms
from tabjepa.statistics.sequential import MIN_SEED_COUNT
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.manifest import StudyManifest
from tabjepa.study.specification import Run, Study
from tabjepa.study.status import RunStatus, read_run_status

CONCLUSIVE_OUTCOMES = ("winner", "same")


def compute_seed_tests(
    manifest: StudyManifest, scores: Mapping[str, ScoresBySeed], statuses: Sequence[RunStatus]
) -> list[SeedComparison]:
    """Return the tests between the study's active arms, with the leading contrast first.

    Args:
        manifest: The study's manifest.
        scores: The scores of the final checkpoints, by arm and seed.
        statuses: The status of every run.
    """
    diverged_seeds = find_diverged_seeds(manifest, statuses)
    # An arm that was dropped after it had an outcome still counts in the correction for multiple comparisons.
    dropped_arms = [
        arm for arm, record in manifest.arms.items() if record.dropped and (scores.get(arm) or diverged_seeds.get(arm))
    ]
    return compare_all_arms(
        scores,
        manifest.active_arms,
        manifest.primary_contrast,
        diverged_seeds,
        manifest.verdict.smallest_difference,
        len(dropped_arms),
    )


def find_diverged_seeds(manifest: StudyManifest, statuses: Sequence[RunStatus]) -> dict[str, list[int]]:
    """Return by arm the seeds at which its run, or any run that it starts from, has diverged."""
    diverged_ids = {status.run_id for status in statuses if status.has_diverged}

    def has_diverged(run: Run | None) -> bool:
        return run is not None and (run.id in diverged_ids or has_diverged(run.parent))

    seeds_by_arm: dict[str, list[int]] = {}
    for run in manifest.runs:
        if has_diverged(run):
            seeds_by_arm.setdefault(run.arm, []).append(run.seed)
    return seeds_by_arm


def select_next_seeds(study: Study, directory: StudyDirectory, concurrent_run_count: int = 1) -> list[int]:
    """Return the seeds to add to a study that sets `verdict.most_seeds`.

    Args:
        study: The study, whose runs have all been attempted.
        directory: Its directory.
        concurrent_run_count: The number of runs that can train at a time. Enough seeds are added to use them all.

    Returns:
        The lowest unused seeds. The list is empty if the comparison is conclusive, if the budget is spent, or if a run
        has failed, which more seeds would not fix.
    """
    seeds = study.settings.seeds
    remaining_count = (study.settings.verdict.most_seeds or 0) - len(seeds)
    if remaining_count <= 0 or not _needs_more_seeds(study, directory):
        return []
    count = min(remaining_count, max(1, MIN_SEED_COUNT - len(seeds), concurrent_run_count // len(study.arms)))
    used_seeds = {*seeds, study.settings.tuning.seed}
    return list(itertools.islice((seed for seed in itertools.count() if seed not in used_seeds), count))


def _needs_more_seeds(study: Study, directory: StudyDirectory) -> bool:
    manifest = directory.read_manifest()
    statuses = []
    scores: dict[str, dict[int, pd.DataFrame]] = {}
    for run in manifest.runs:
        statuses.append(read_run_status(run, directory, has_active_driver=False))
        scores_file = directory.get_run_directory(run).scores_file
        if scores_file.exists():
            scores.setdefault(run.arm, {})[run.seed] = load_scores(scores_file)

    diverged_seeds = find_diverged_seeds(manifest, statuses)
    for run in study.runs:
        if run.seed not in scores.get(run.arm, ()) and run.seed not in diverged_seeds.get(run.arm, ()):
            return False

    tests = compute_seed_tests(manifest, scores, statuses)
    if manifest.primary_contrast or len(manifest.active_arms) == 2:
        tests = tests[:1]
    # A test without any paired difference would not be settled by more seeds.
    return any(test.differences and test.outcome not in CONCLUSIVE_OUTCOMES for test in tests)
