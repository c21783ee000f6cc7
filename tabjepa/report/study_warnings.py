"""Warnings about anything that weakens a study's verdict.

Each `_check_*` function yields the warnings about one concern.
"""

from collections import defaultdict
from collections.abc import Iterator

from tabjepa.components.spec import iterate_components
from tabjepa.evaluation.scores import GENERATED_FOLDS
from tabjepa.report.results import ReportData
from tabjepa.report.tables import format_count, format_names
from tabjepa.report.verdict import describe_budget
from tabjepa.statistics.paired_differences import compute_paired_differences
from tabjepa.study.provenance import get_source_version
from tabjepa.training.recipe import Recipe

MIN_REPRESENTATIVE_DATASET_COUNT = 10
MAX_RUN_CAUSE_LENGTH = 200
MAX_DATASET_CAUSE_LENGTH = 80
BUDGET_STOP_REASONS = ("step_cap", "flop_budget", "time_budget")


def list_warnings(data: ReportData) -> list[str]:
    """Return all warnings about a study."""
    return list_score_warnings(data) + list_arm_warnings(data) + list_run_warnings(data)


def list_score_warnings(data: ReportData) -> list[str]:
    """Return the warnings about scores that are few, missing, skewed or not comparable."""
    return [*_check_dataset_coverage(data), *_check_outlier_datasets(data), *_check_protocols(data)]


def list_arm_warnings(data: ReportData) -> list[str]:
    """Return the warnings about arms that differ less, or more, than was intended."""
    return [
        *_check_identical_weights(data),
        *_check_dropped_arms(data),
        *_check_source_versions(data),
        *_check_component_versions(data),
        *_check_validation_tasks(data),
        *_check_probes(data),
        *_check_search_boundaries(data),
        *_check_equal_effort(data),
    ]


def list_run_warnings(data: ReportData) -> list[str]:
    """Return the warnings about how far the runs got, which the table of runs also shows."""
    return [*_check_run_progress(data), *_check_tuned_path(data)]


def _get_active_recipes(data: ReportData) -> dict[str, Recipe]:
    return {arm: data.manifest.arms[arm].recipe for arm in data.manifest.active_arms}


def _check_dataset_coverage(data: ReportData) -> Iterator[str]:
    dataset_count = data.comparisons[0].dataset_count if data.comparisons else 0
    if 0 < dataset_count < MIN_REPRESENTATIVE_DATASET_COUNT:
        yield f"The verdict is based on only {format_count(dataset_count, 'dataset')}, so it may not generalize."
    if data.corrupt_files:
        yield (
            "Corrupt files are excluded until the study, or its sweep, is run again: "
            f"{format_names(data.corrupt_files)}."
        )
    causes = [f"{dataset} ({cause[:MAX_DATASET_CAUSE_LENGTH]})" for dataset, cause in data.excluded_datasets.items()]
    if causes:
        yield f"Datasets that a model could not score are excluded from its comparisons: {format_names(causes, '; ')}."


def _check_outlier_datasets(data: ReportData) -> Iterator[str]:
    """Warn if the untrimmed mean contradicts the verdict, which uses a trimmed mean."""
    if not data.comparisons or data.comparisons[0].outcome not in ("winner", "same"):
        return
    comparison = data.comparisons[0]
    a = comparison.contrast.a
    b = comparison.contrast.b
    differences = compute_paired_differences(
        comparison.contrast.metric, data.scores.get(a, {}), data.scores.get(b, {}), comparison.diverged
    ).mean(axis=1)
    mean = differences.mean()
    if comparison.outcome == "winner":
        is_contradicted = mean * (comparison.difference or 0) < 0
    else:
        is_contradicted = abs(mean) > (comparison.smallest_difference or 0)
    if is_contradicted:
        _, dataset, _ = differences.abs().idxmax()
        yield (
            f"The untrimmed mean contradicts the verdict because of a few datasets: {a} - {b} = {mean:+.4f}. "
            f"On {dataset}, the arms differ by {differences.abs().max():.3g}."
        )


def _check_protocols(data: ReportData) -> Iterator[str]:
    scoring = data.manifest.scoring
    is_tabarena = scoring.protocol == "tabarena"
    mismatched_models = []
    for model, scores_by_seed in data.model_scores.items():
        runs = [scores for scores in scores_by_seed.values() if "protocol" in scores]
        has_other_protocol = any((scores["protocol"] != scoring.protocol).any() for scores in runs)
        # The limits of `tabarena` vary by dataset.
        has_other_limits = not is_tabarena and any((scores["limits"] != scoring.limits).any() for scores in runs)
        if has_other_protocol or has_other_limits:
            mismatched_models.append(model)
    if mismatched_models:
        yield (
            f"The scores of {format_names(mismatched_models)} use another protocol than the study; "
            "delete them to score again."
        )
    if is_tabarena and any(
        scores["limits"].str.contains(GENERATED_FOLDS).any() for scores in data.mean_scores.values()
    ):
        yield "These are not TabArena results: datasets were scored on generated folds instead of OpenML's."


def _check_identical_weights(data: ReportData) -> Iterator[str]:
    arms_by_weights = defaultdict(list)
    for run_id, digest in data.weight_digests.items():
        if not data.manifest.arms[run_id.arm].dropped:
            arms_by_weights[run_id.seed, digest].append(run_id.arm)
    groups = dict.fromkeys(tuple(arms) for arms in arms_by_weights.values() if len(arms) > 1)
    if groups:
        names = format_names([format_names(arms, " and ") for arms in groups], "; ")
        yield f"The arms {names} ended with identical weights, so the settings in which they differ had no effect."


def _check_dropped_arms(data: ReportData) -> Iterator[str]:
    dropped_arms = [name for name, arm in data.manifest.arms.items() if arm.dropped]
    if dropped_arms:
        yield (
            f"The study no longer lists {format_names(dropped_arms)}, which the verdict excludes. A dropped arm that "
            "was scored still counts in Holm's correction, which applies to all contrasts but the primary one."
        )


def _check_source_versions(data: ReportData) -> Iterator[str]:
    if len(data.source_digests | {get_source_version().source_sha256}) == 1:
        return
    if len(data.source_digests) > 1:
        consequence = "its runs were trained by different versions"
    else:
        consequence = "its runs were trained by the earlier version"
    yield f"The source code of tabjepa has changed since this study started, and {consequence}; see each run.json."


def _check_component_versions(data: ReportData) -> Iterator[str]:
    arms_by_version: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for arm, recipe in _get_active_recipes(data).items():
        versions = {
            (spec.name, spec.sha256)
            for key, spec in iterate_components(recipe)
            if spec.is_custom and not key.startswith("validation.")
        }
        for name, digest in versions:
            arms_by_version[name][digest].append(arm)
    for name, arms_by_digest in sorted(arms_by_version.items()):
        if len(arms_by_digest) > 1:
            groups = [format_names(arms) for arms in arms_by_digest.values()]
            yield f"{name} comes from different versions of its code in {format_names(groups, ' and in ')}."


def _check_validation_tasks(data: ReportData) -> Iterator[str]:
    tasks = {
        (
            recipe.validation_prior,
            recipe.validation_support,
            recipe.validation.make_stream(1),
            recipe.validation.masking,
        )
        for recipe in _get_active_recipes(data).values()
    }
    if len(tasks) > 1:
        yield "The arms are validated on different tables or scales, so their learning curves are not comparable."


def _check_probes(data: ReportData) -> Iterator[str]:
    for arm, recipe in _get_active_recipes(data).items():
        if recipe.probe.is_set and recipe.model != recipe.model.to_probe_settings():
            yield (
                f"The probe {arm} was created when probes kept trained layers after the embeddings, "
                "so its scores do not measure the embeddings alone."
            )


def _check_search_boundaries(data: ReportData) -> Iterator[str]:
    boundary_values = [
        f"{name} has {key} = {arm.winner[key]}"
        for name, arm in data.manifest.arms.items()
        if arm.search and arm.winner and not arm.dropped
        for key in arm.search.find_boundary_keys(arm.winner)
    ]
    if boundary_values:
        yield (
            f"The best trial is at the edge of the search space: {format_names(boundary_values, '; ')}. "
            "Widen the range."
        )


def _check_equal_effort(data: ReportData) -> Iterator[str]:
    """Compare budgets and tuning. Probes and earlier stages are ignored, unless the primary contrast names them."""
    manifest = data.manifest
    recipes = _get_active_recipes(data)
    parent_arms = {recipe.init_from.arm for recipe in recipes.values()}
    contrast = manifest.primary_contrast
    primary_arms = {contrast.a, contrast.b} if contrast else set()
    arms = [
        arm for arm, recipe in recipes.items() if arm in primary_arms or not (arm in parent_arms or recipe.probe.is_set)
    ]

    arms_by_budget = defaultdict(list)
    for arm in arms:
        arms_by_budget[describe_budget(manifest, arm, data.statuses)].append(arm)
    if len(arms_by_budget) > 1:
        budgets = [f"{budget} for {format_names(names)}" for budget, names in arms_by_budget.items()]
        yield f"The arms have different budgets, which may explain a difference: {format_names(budgets, '; ')}."

    tuned_arms = [arm for arm in arms if manifest.arms[arm].search]
    if 0 < len(tuned_arms) < len(arms):
        yield f"Only {format_names(tuned_arms)} had a hyperparameter search, which may explain a lead over other arms."


def _check_run_progress(data: ReportData) -> Iterator[str]:
    active_arms = set(data.manifest.active_arms)
    statuses = [status for status in data.statuses if status.run_id.arm in active_arms]

    finished_count = sum(status.state == "done" or status.has_diverged for status in statuses)
    if finished_count < len(statuses):
        yield f"Only {finished_count} of {len(statuses)} runs have finished, so the verdict may change."

    diverged_runs = [status.run for status in statuses if status.has_diverged]
    if diverged_runs:
        yield (
            "Diverged runs count against their arms in the tests, but are excluded from the means: "
            f"{format_names(diverged_runs)}."
        )

    failed_runs = [status.run for status in statuses if status.state == "failed" and not status.has_diverged]
    if failed_runs:
        yield f"Failed runs are excluded from the tests, which may favor their arms: {format_names(failed_runs)}."

    unconverged_count = sum(status.stop_reason in BUDGET_STOP_REASONS for status in statuses)
    if unconverged_count:
        yield (
            f"{unconverged_count} of {len(statuses)} runs stopped before converging, at a limit on steps, FLOPs or "
            "time. Longer training may change the ranking of the arms."
        )

    collapsed_runs = [status.run for status in statuses if status.stop_reason == "collapse"]
    if collapsed_runs:
        yield f"Collapsed runs, which ended no better than the mean predictor: {format_names(collapsed_runs)}."


def _check_tuned_path(data: ReportData) -> Iterator[str]:
    causes = [f"{run} ({cause[:MAX_RUN_CAUSE_LENGTH]})" for run, cause in data.tuned_path_failures.items()]
    if causes:
        yield (
            "These runs failed the check of the tuned GPU path and took the slower plain path, so their times are not "
            f"comparable with those of other runs: {format_names(causes, '; ')}."
        )
