"""A study's verdict as text and as JSON. `tabjepa.statistics.seed_comparison` computes the result that it states."""

from typing import Any

from tabjepa.evaluation.metrics import LOWER_IS_BETTER, METRIC_LABELS
from tabjepa.report.tables import format_count, format_names
from tabjepa.statistics.seed_comparison import SeedComparison, find_contradictions
from tabjepa.statistics.sequential import MIN_SEED_COUNT
from tabjepa.study.manifest import StudyManifest
from tabjepa.study.status import RunStatus
from tabjepa.study.verdict import find_diverged_seeds


def describe_verdict(manifest: StudyManifest, comparisons: list[SeedComparison], statuses: list[RunStatus]) -> str:
    """State the result of the leading comparison, any that contradict it, and the conditions under which it holds.

    Args:
        manifest: The study's manifest.
        comparisons: The tests over seeds, with the leading one first.
        statuses: The status of each of `manifest.runs`.

    """
    if comparisons:
        sentences = [describe_comparison(comparisons[0]), *_describe_other_comparisons(manifest, comparisons)]
    else:
        sentences = ["This study has one arm, so there is nothing to compare."]

    arms = _get_leading_arms(manifest, comparisons)
    budgets = {arm: describe_budget(manifest, arm, statuses) for arm in arms}
    if len(set(budgets.values())) == 1:
        budget_text = f"{budgets[arms[0]]} per run"
    else:
        budget_text = " and ".join(f"{budget} for {arm}" for arm, budget in budgets.items())
    scoring = manifest.scoring
    sentences.append(f"Suite {scoring.suite}, protocol {scoring.protocol} ({scoring.limits}), up to {budget_text}.")

    unfinished_runs = _list_unfinished_runs(manifest, arms, statuses)
    if unfinished_runs:
        sentences.append(f"Failed or unfinished runs, which are excluded: {format_names(unfinished_runs)}.")
    return " ".join(sentences)


def describe_comparison(comparison: SeedComparison) -> str:
    """State the outcome of one test over seeds, with its evidence and any diverged seeds."""
    arms = (comparison.contrast.a, comparison.contrast.b)
    divergences = [
        f"{arm} diverged at {format_count(len(seeds), 'seed')}"
        for arm, seeds in zip(arms, comparison.diverged, strict=True)
        if seeds
    ]
    text = _describe_outcome(comparison)
    if divergences:
        text += f" {' and '.join(divergences)}; a diverged seed counts against its arm."
    return text


def _describe_outcome(comparison: SeedComparison) -> str:
    a = comparison.contrast.a
    b = comparison.contrast.b
    metric = METRIC_LABELS[comparison.contrast.metric]
    if not comparison.has_datasets:
        return f"{a} and {b} cannot be compared on {metric}: no dataset has it in all their runs."

    seeds = format_count(comparison.seed_count, "seed")
    difference = f"{a} - {b} = {comparison.difference or 0:+.4f} in {metric}"
    if comparison.contrast.metric in LOWER_IS_BETTER:
        difference += ", where lower is better"
    if comparison.interval is None:
        text = f"Too few seeds to compare {a} and {b}: {seeds} completed; the test needs {MIN_SEED_COUNT}."
        return f"{text} So far, {difference}." if comparison.seed_count else text

    low, high = comparison.interval
    p_label = "p" if comparison.holm_p_value is None else "Holm-adjusted p"
    evidence = (
        f"{difference} (95% CI {low:+.4f} to {high:+.4f}, {p_label} = {comparison.effective_p_value:.2g}; "
        f"{seeds}, {format_count(comparison.dataset_count, 'dataset')})"
    )
    if comparison.outcome == "winner":
        return f"{comparison.winner} is better than {comparison.loser}: {evidence}."
    if comparison.outcome == "cannot tell":
        return f"No significant difference between {a} and {b}: {evidence}."
    text = f"{a} and {b} are equivalent within ±{comparison.smallest_difference:g}: {evidence}."
    if comparison.better_arm:
        text += f" {comparison.better_arm} is significantly better, but by less than that margin."
    return text


def _describe_other_comparisons(manifest: StudyManifest, comparisons: list[SeedComparison]) -> list[str]:
    sentences = []
    if len(manifest.active_arms) > 2 and not manifest.primary_contrast:
        reference_arm = comparisons[0].contrast.b
        sentences.append(f"This is one of {len(comparisons)} comparisons with {reference_arm}.")
        other_winners = [comparison.contrast.a for comparison in comparisons[1:] if comparison.loser == reference_arm]
        if other_winners:
            sentences.append(f"Also better than {reference_arm}: {format_names(other_winners)}.")
    contradictions = [
        f"{comparison.winner} is better than {comparison.loser} "
        f"by {abs(comparison.difference or 0):.4f} in {METRIC_LABELS[comparison.contrast.metric]}"
        for comparison in find_contradictions(comparisons)
    ]
    if contradictions:
        sentences.append(f"However, {format_names(contradictions)}.")
    return sentences


def describe_budget(manifest: StudyManifest, arm: str, statuses: list[RunStatus]) -> str:
    """Describe an arm's training limits, summed over all its stages, as in "3,600 seconds or 400 steps".

    Beside a limit on FLOPs or time, the step limit is mentioned only if a run reached it.
    """
    stages = []
    stage: str | None = arm
    while stage:
        stages.append(stage)
        stage = manifest.arms[stage].recipe.init_from.arm
    stops = [manifest.arms[stage].recipe.stop for stage in stages]

    limits: dict[str, list[Any]] = {
        "FLOPs": [stop.max_flops for stop in stops],
        "seconds": [stop.max_seconds for stop in stops],
    }
    has_other_limit = any(all(values) for values in limits.values())
    has_reached_max_steps = any(status.step >= status.max_steps for status in statuses if status.run_id.arm in stages)
    if has_reached_max_steps or not has_other_limit:
        limits["steps"] = [stop.max_steps for stop in stops]
    return " or ".join(f"{sum(values):,.9g} {unit}" for unit, values in limits.items() if all(values))


def build_verdict_json(
    manifest: StudyManifest, comparisons: list[SeedComparison], statuses: list[RunStatus]
) -> dict[str, Any]:
    """Return the verdict as `tabjepa report --json` prints it. The arguments are those of `describe_verdict`."""
    arms = _get_leading_arms(manifest, comparisons)
    result = _build_comparison_json(comparisons[0]) if comparisons else {"winner": None, "outcome": "one arm"}
    return {
        **result,
        "verdict": describe_verdict(manifest, comparisons, statuses),
        "protocol": manifest.scoring.protocol,
        "suite": manifest.scoring.suite,
        "limits": manifest.scoring.limits,
        "budget": {arm: describe_budget(manifest, arm, statuses) for arm in arms},
        "unfinished": _list_unfinished_runs(manifest, arms, statuses),
        "arms": manifest.active_arms,
        "other_contrasts": [_build_comparison_json(comparison) for comparison in comparisons[1:]],
    }


def _build_comparison_json(comparison: SeedComparison) -> dict[str, Any]:
    contrast = comparison.contrast
    diverged_a, diverged_b = comparison.diverged
    return {
        "winner": comparison.winner,
        "outcome": comparison.outcome,
        **contrast.model_dump(),
        "difference": comparison.difference,
        "interval": comparison.interval,
        "p": comparison.effective_p_value,
        "smallest_difference": comparison.smallest_difference,
        "seeds": comparison.seed_count,
        "tables": comparison.dataset_count,
        "diverged": {contrast.a: sorted(diverged_a), contrast.b: sorted(diverged_b)},
    }


def _get_leading_arms(manifest: StudyManifest, comparisons: list[SeedComparison]) -> list[str]:
    return [comparisons[0].contrast.a, comparisons[0].contrast.b] if comparisons else manifest.active_arms


def _list_unfinished_runs(manifest: StudyManifest, arms: list[str], statuses: list[RunStatus]) -> list[str]:
    """List the runs of `arms` that the test excludes. A diverged run is not excluded."""
    diverged_seeds = find_diverged_seeds(manifest, statuses)
    return [
        run.name
        for run, status in zip(manifest.runs, statuses, strict=True)
        if run.arm in arms and status.state != "done" and run.seed not in diverged_seeds.get(run.arm, ())
    ]
