"""The test over seeds, which decides whether one training recipe is better than another.

A run's random variation affects all datasets at once, so datasets are not independent trials of a recipe. Seeds are.
`compare_arms` therefore runs a paired test with one observation per seed:

1. Subtract the two arms' scores on each dataset, at each seed (`paired_differences`).
2. Reduce each seed to a trimmed mean over the datasets.
3. Test these means with an anytime-valid t-test (`sequential`), so that seeds can be added until there is an answer.
4. Repeat without each dataset in turn, and keep the largest p-value, so that no single dataset decides the result.

`compare_all_arms` selects the contrasts of a study, and applies Holm's correction to them.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tabjepa.evaluation.metrics import LOWER_IS_BETTER, METRIC_BY_TASK
from tabjepa.evaluation.scoring_settings import Contrast
from tabjepa.statistics.paired_differences import (
    DivergedSeeds,
    ScoresBySeed,
    compute_leave_one_out_means,
    compute_paired_differences,
)
from tabjepa.statistics.sequential import (
    ALPHA,
    MIN_SEED_COUNT,
    MIN_STANDARD_ERROR,
    compute_equal_signs_p_value,
    run_sequential_test,
)

# `tabjepa report --json` prints these values. "same" is equivalence, and "cannot tell" is no significant difference.
Outcome = Literal["winner", "same", "cannot tell", "too few seeds"]


@dataclass(frozen=True)
class SeedComparison:
    """The result of the test over seeds for two arms.

    Attributes:
        contrast: The arms `a` and `b`, and the metric.
        differences: For each seed, the trimmed mean over datasets of a's score minus b's.
        interval: The anytime-valid 95% confidence interval of `difference`. None with fewer than three seeds.
        p_value: The two-sided anytime-valid p-value, uncorrected. None with fewer than three seeds.
        holm_p_value: The p-value after Holm's correction. None for a contrast that is not corrected.
        has_datasets: False if runs have been scored, but no dataset has the metric in all of them.
        dataset_count: The number of datasets that all compared runs scored.
        diverged: The seeds at which `a` diverged, and those at which `b` did.
        smallest_difference: The equivalence margin. The outcome is "same" if `interval` lies within ± this value.

    """

    contrast: Contrast
    differences: dict[int, float]
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    holm_p_value: float | None = None
    has_datasets: bool = True
    dataset_count: int = 0
    diverged: DivergedSeeds = ((), ())
    smallest_difference: float | None = None

    @property
    def seed_count(self) -> int:
        """The number of seeds at which the arms were compared."""
        return len(self.differences)

    @property
    def difference(self) -> float | None:
        """The mean over seeds of a's score minus b's, or None without any seed.

        It is clipped to `interval`, which diverged seeds can shift away from the mean.
        """
        if not self.differences:
            return None
        mean = np.mean(list(self.differences.values()))
        return float(mean if self.interval is None else np.clip(mean, *self.interval))

    @property
    def effective_p_value(self) -> float | None:
        """The p-value that decides the outcome: `holm_p_value` if there is one, and otherwise `p_value`."""
        return self.p_value if self.holm_p_value is None else self.holm_p_value

    @property
    def better_arm(self) -> str | None:
        """The arm that is significantly better, even if by less than `smallest_difference`."""
        if self.interval is None or self.effective_p_value is None or self.effective_p_value >= ALPHA:
            return None
        is_a_higher = self.interval[0] > 0
        is_a_better = is_a_higher != (self.contrast.metric in LOWER_IS_BETTER)
        return self.contrast.a if is_a_better else self.contrast.b

    @property
    def outcome(self) -> Outcome:
        """The conclusion. Equivalence takes precedence over a significant difference below `smallest_difference`."""
        if self.interval is None:
            return "too few seeds"
        low, high = self.interval
        # An interval of zero width is credible only once identical differences are too many to be due to chance.
        is_credible = high - low > MIN_STANDARD_ERROR or compute_equal_signs_p_value(self.seed_count) < ALPHA
        if is_credible and max(-low, high) < (self.smallest_difference or 0):
            return "same"
        return "winner" if self.better_arm else "cannot tell"

    @property
    def winner(self) -> str | None:
        """The better arm if the outcome is "winner", and otherwise None."""
        return self.better_arm if self.outcome == "winner" else None

    @property
    def loser(self) -> str | None:
        """The worse arm if the outcome is "winner", and otherwise None."""
        if self.winner is None:
            return None
        return self.contrast.b if self.winner == self.contrast.a else self.contrast.a


def compare_arms(
    contrast: Contrast,
    scores_a: ScoresBySeed,
    scores_b: ScoresBySeed,
    diverged: DivergedSeeds = ((), ()),
    smallest_difference: float | None = None,
) -> SeedComparison:
    """Run the test over seeds on two arms, using the seeds at which both have been scored or have diverged.

    Args:
        contrast: The names of the two arms, and the metric.
        scores_a: The scores of each finished run of `contrast.a`.
        scores_b: The scores of each finished run of `contrast.b`.
        diverged: The seeds at which `contrast.a` diverged, and those at which `contrast.b` did.
        smallest_difference: The equivalence margin, or None to never declare the arms equivalent.

    """
    differences = compute_paired_differences(contrast.metric, scores_a, scores_b, diverged)
    seeds = differences.columns.tolist()
    comparison = SeedComparison(
        contrast,
        differences={},
        dataset_count=len(differences),
        diverged=diverged,
        smallest_difference=smallest_difference,
    )
    if differences.empty:
        return replace(comparison, has_datasets=not seeds)
    samples = compute_leave_one_out_means(differences.to_numpy(float))
    comparison = replace(comparison, differences=dict(zip(seeds, samples[0].tolist(), strict=True)))
    return apply_sequential_test(comparison, samples)


def apply_sequential_test(comparison: SeedComparison, samples: np.ndarray) -> SeedComparison:
    """Return `comparison` with its interval and p-value, or unchanged if it has too few seeds.

    Args:
        comparison: A comparison with its `differences` and `diverged` seeds.
        samples: The result of `compute_leave_one_out_means`, with one column per seed of `comparison.differences`.

    """
    if samples.shape[1] < MIN_SEED_COUNT:
        return comparison
    result = run_sequential_test(samples)

    # A diverged seed widens the interval, which could hide that its arm is also worse at the other seeds. So the
    # finished seeds are tested on their own too, and the arm that diverged more often gets the less favorable result.
    seeds = list(comparison.differences)
    has_a_diverged = np.isin(seeds, list(comparison.diverged[0]))
    has_b_diverged = np.isin(seeds, list(comparison.diverged[1]))
    is_finished = ~(has_a_diverged | has_b_diverged)
    if has_a_diverged.sum() != has_b_diverged.sum() and is_finished.sum() >= MIN_SEED_COUNT:
        finished_result = run_sequential_test(samples[:, is_finished])
        is_a_penalized = has_a_diverged.sum() > has_b_diverged.sum()
        is_higher_better = comparison.contrast.metric not in LOWER_IS_BETTER
        if is_a_penalized == is_higher_better:
            result = result.combine_downward(finished_result)
        else:
            result = result.combine_upward(finished_result)
    return replace(comparison, interval=(result.low, result.high), p_value=result.p_value)


def compare_all_arms(
    scores: Mapping[str, ScoresBySeed],
    arms: Sequence[str],
    primary: Contrast | None,
    diverged: Mapping[str, Collection[int]] | None = None,
    smallest_difference: float | None = None,
    dropped_arm_count: int = 0,
) -> list[SeedComparison]:
    """Run the test over seeds on all contrasts of a study.

    The primary contrast is not corrected. The secondary contrasts share Holm's correction: the same two arms on each
    task, and every other arm against each of the two. A study of two arms has an implied primary contrast.

    Without a primary contrast, each arm is compared with the first, and all contrasts are corrected.

    Args:
        scores: The scores of the finished runs, by arm and seed.
        arms: The names of the arms to compare.
        primary: The contrast that the study declared, if any.
        diverged: The seeds at which each arm diverged.
        smallest_difference: The equivalence margin, on the scale of the primary contrast's metric.
        dropped_arm_count: The number of arms that left the study after being scored. They count in the correction.

    Returns:
        The comparisons. The first is the leading one, which the verdict reports: the primary contrast, or else the most
        significant of those in which an arm beats the first arm, or else the most significant of all.

    """
    diverged_by_arm = diverged or {}

    def evaluate_contrast(contrast: Contrast, margin: float | None = smallest_difference) -> SeedComparison:
        diverged_seeds = (diverged_by_arm.get(contrast.a, ()), diverged_by_arm.get(contrast.b, ()))
        return compare_arms(contrast, scores.get(contrast.a, {}), scores.get(contrast.b, {}), diverged_seeds, margin)

    if primary is None and (len(arms) != 2 or dropped_arm_count):
        comparisons = [evaluate_contrast(Contrast(a=arm, b=arms[0])) for arm in arms[1:]]
        return sorted(_correct_comparisons(comparisons, dropped_arm_count), key=_get_priority)

    primary = primary or Contrast(a=arms[1], b=arms[0])
    secondary = [
        evaluate_contrast(
            Contrast(a=primary.a, b=primary.b, metric=metric), margin=None
        )  # The margin has another scale.
        for metric in METRIC_BY_TASK.values()
        if metric != primary.metric
    ]
    other_arms = [arm for arm in arms if arm not in (primary.a, primary.b)]
    for a, b in itertools.product(other_arms, (primary.b, primary.a)):
        secondary.append(evaluate_contrast(Contrast(a=a, b=b, metric=primary.metric)))
    secondary = [comparison for comparison in secondary if comparison.has_datasets]
    return [evaluate_contrast(primary), *_correct_comparisons(secondary, 2 * dropped_arm_count)]


def _get_priority(comparison: SeedComparison) -> tuple[float, ...]:
    """Return the sort key of a comparison with the first arm, which is `contrast.b`. The lowest key leads."""
    return (
        comparison.winner is None,
        comparison.winner == comparison.contrast.b,
        comparison.outcome == "same",
        np.inf if comparison.p_value is None else comparison.p_value,
        -comparison.seed_count,
    )


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return the p-values adjusted by Holm's step-down procedure, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    multipliers = np.arange(len(order), 0, -1)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * multipliers).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


def _correct_comparisons(comparisons: list[SeedComparison], omitted_count: int) -> list[SeedComparison]:
    """Fill in `holm_p_value`, for a family that has `omitted_count` more comparisons than those given."""
    # A comparison that has no p-value yet counts too. Otherwise the first arms to finish would be corrected less.
    p_values = [1.0 if comparison.p_value is None else comparison.p_value for comparison in comparisons]
    adjusted_p_values = apply_holm_correction(p_values + [1.0] * omitted_count)
    return [
        comparison if comparison.p_value is None else replace(comparison, holm_p_value=adjusted)
        for comparison, adjusted in zip(comparisons, adjusted_p_values, strict=False)
    ]


def find_contradictions(comparisons: Sequence[SeedComparison]) -> list[SeedComparison]:
    """Return the comparisons that contradict the leading one, which is the first.

    A comparison contradicts it if the leading winner loses there, or if it separates two arms that were equivalent.
    """
    contradictions = []
    for comparison in comparisons[1:]:
        if comparison.winner is None:
            continue
        leading = comparisons[0]
        has_same_arms = {comparison.winner, comparison.loser} == {leading.contrast.a, leading.contrast.b}
        if comparison.loser == leading.winner or (leading.outcome == "same" and has_same_arms):
            contradictions.append(comparison)
    return contradictions
