"""The test over seeds, its correction for several contrasts, and the sentences that state its result."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabjepa.evaluation.scoring_settings import Contrast
from tabjepa.report.verdict import describe_comparison
from tabjepa.statistics.paired_differences import compute_trimmed_means
from tabjepa.statistics.seed_comparison import (
    apply_holm_correction,
    compare_all_arms,
    compare_arms,
    find_contradictions,
)
from tabjepa.statistics.sequential import run_sequential_test
from tests.statistics.support import DATASETS, replace_first_score, simulate_scores

A_VS_B = Contrast(a="a", b="b")
OUTLIER_SCORE = -27


def test_false_positive_rate_is_controlled_unlike_sign_test_over_datasets():
    rng = np.random.default_rng(0)
    study_count = 400
    false_winner_count = 0
    sign_test_rejection_count = 0
    for _ in range(study_count):
        a = simulate_scores(rng, 4)
        b = simulate_scores(rng, 4)
        false_winner_count += compare_arms(A_VS_B, a, b).winner is not None
        wins = (sum(run["score"] for run in a.values()) > sum(run["score"] for run in b.values())).sum()
        sign_test_rejection_count += not 5 < wins < 15

    assert false_winner_count / study_count < 0.07
    assert sign_test_rejection_count / study_count > 0.5


def test_true_difference_is_detected():
    rng = np.random.default_rng(0)

    comparisons = [
        compare_arms(A_VS_B, simulate_scores(rng, 10), simulate_scores(rng, 10, gain=0.03)) for _ in range(40)
    ]

    assert sum(comparison.winner == "b" for comparison in comparisons) >= 36
    text = describe_comparison(comparisons[0])
    assert text.startswith("b is better than a: a - b = -0.0")
    assert text.endswith("; 10 seeds, 20 datasets).")


@given(
    seed=st.integers(0, 999),
    gain=st.sampled_from([0, 0.02, -0.05]),
    dataset_count=st.integers(2, 20),
    seed_count=st.integers(3, 30),
)
def test_single_outlier_dataset_cannot_create_winner(seed, gain, dataset_count, seed_count):
    rng = np.random.default_rng(seed)
    a = {index: run[:dataset_count] for index, run in simulate_scores(rng, seed_count, gain).items()}
    b = {index: run[:dataset_count] for index, run in simulate_scores(rng, seed_count).items()}

    winner = compare_arms(A_VS_B, replace_first_score(a, OUTLIER_SCORE), b).winner

    other_differences = np.array([a[index]["score"][1:] - b[index]["score"][1:] for index in a]).T
    without_outlier = run_sequential_test(compute_trimmed_means(other_differences)[None])
    assert winner != "a" or without_outlier.low > 0
    assert winner != "b" or without_outlier.high < 0


def test_single_outlier_dataset_does_not_remove_winner():
    a = simulate_scores(np.random.default_rng(0), 10, gain=0.04)
    b = simulate_scores(np.random.default_rng(1), 10)

    assert compare_arms(A_VS_B, a, b).winner == "a"
    assert compare_arms(A_VS_B, replace_first_score(a, OUTLIER_SCORE), b).winner == "a"


def test_equivalence_requires_interval_within_smallest_difference():
    a = simulate_scores(np.random.default_rng(0), 30)
    b = simulate_scores(np.random.default_rng(1), 30)
    bound = np.abs(compare_arms(A_VS_B, a, b).interval).max()

    assert compare_arms(A_VS_B, a, b, smallest_difference=0.99 * bound).outcome == "cannot tell"
    assert compare_arms(A_VS_B, a, b, smallest_difference=1.01 * bound).outcome == "same"
    assert "are equivalent within ±0.5" in describe_comparison(compare_arms(A_VS_B, a, b, smallest_difference=0.5))


def test_three_identical_seeds_do_not_establish_equivalence():
    a = simulate_scores(np.random.default_rng(0), 3)

    assert compare_arms(A_VS_B, a, a, smallest_difference=0.5).outcome == "cannot tell"


@pytest.mark.parametrize("metric", ["score", "log_loss"])
@pytest.mark.parametrize("arms", [("unstable", "stable"), ("stable", "unstable")])
@pytest.mark.parametrize(
    ("gain", "diverged_seeds", "expected_winner"),
    [
        (0.04, (), "unstable"),
        (0.04, (3,), None),
        (0.04, range(9), "stable"),
        (0.04, range(10), "stable"),
        (-0.04, (3,), "stable"),
    ],
)
def test_diverged_seed_counts_against_its_arm(metric, arms, gain, diverged_seeds, expected_winner):
    rng = np.random.default_rng(0)
    scores = {}
    for arm, arm_gain in (("unstable", gain), ("stable", 0)):
        runs = simulate_scores(rng, 10, arm_gain)
        scores[arm] = {seed: run.assign(classes=4, log_loss=1 - run["score"]) for seed, run in runs.items()}
    for seed in diverged_seeds:
        del scores["unstable"][seed]
    diverged = {"unstable": diverged_seeds, "stable": ()}
    a, b = arms

    comparison = compare_arms(Contrast(a=a, b=b, metric=metric), scores[a], scores[b], (diverged[a], diverged[b]))

    assert comparison.winner == expected_winner
    assert ("unstable diverged at" in describe_comparison(comparison)) == bool(diverged_seeds)
    assert ("lower is better" in describe_comparison(comparison)) == (metric == "log_loss")


def test_seeds_at_which_both_arms_diverged_are_excluded():
    a = simulate_scores(np.random.default_rng(0), 1, gain=0.02)
    b = simulate_scores(np.random.default_rng(1), 1)

    assert compare_arms(A_VS_B, a, b, (range(1, 12), range(1, 12)), 0.01).outcome == "too few seeds"


def test_two_seeds_are_too_few():
    a = simulate_scores(np.random.default_rng(0))
    b = simulate_scores(np.random.default_rng(1), 2, gain=0.1)

    text = describe_comparison(compare_arms(A_VS_B, a, b))

    assert text.startswith("Too few seeds to compare a and b: 2 seeds completed; the test needs 3.")


def test_identical_arms_have_no_winner():
    a = simulate_scores(np.random.default_rng(0))

    assert describe_comparison(compare_arms(A_VS_B, a, a)).startswith("No significant difference between a and b")


def test_identical_differences_fall_back_to_sign_test():
    a = simulate_scores(np.random.default_rng(0), 3)
    b = {seed: run.assign(score=run["score"] + 0.01) for seed, run in a.items()}

    assert compare_arms(A_VS_B, a, b).p_value == 0.25


def test_metric_that_no_dataset_has_is_reported():
    a = simulate_scores(np.random.default_rng(0), 3)

    assert "no dataset has it" in describe_comparison(compare_arms(Contrast(a="a", b="b", metric="r2"), a, a))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_correction_matches_step_down_procedure(p_values):
    alpha = 0.2
    expected_rejections = []
    for rank, p_value in enumerate(sorted(p_values)):
        if p_value * (len(p_values) - rank) >= alpha:
            break
        expected_rejections.append(p_value)

    adjusted_p_values = apply_holm_correction(p_values)

    rejections = [p_value for p_value, adjusted in zip(p_values, adjusted_p_values, strict=True) if adjusted < alpha]
    assert sorted(rejections) == expected_rejections


def test_only_primary_contrast_is_uncorrected():
    scores = {arm: simulate_scores(np.random.default_rng(seed)) for seed, arm in enumerate("abc")}

    primary, *secondary = compare_all_arms(scores, "abc", A_VS_B)

    assert primary.holm_p_value is None
    expected = apply_holm_correction([comparison.p_value for comparison in secondary])
    assert [comparison.holm_p_value for comparison in secondary] == expected
    assert compare_all_arms(scores, "ab", None, dropped_arm_count=1)[0].holm_p_value is not None
    assert compare_all_arms(scores, "abc", None)[0].holm_p_value is not None


def test_most_significant_contrast_leads_without_primary_contrast():
    gains = {"a": 0, "b": 0, "c": -0.1, "d": 0}
    scores = {arm: simulate_scores(np.random.default_rng(ord(arm)), gain=gain) for arm, gain in gains.items()}

    comparisons = compare_all_arms(scores, "abcd", None)

    assert [comparison.contrast.b for comparison in comparisons] == ["a"] * 3
    assert comparisons[0].holm_p_value == pytest.approx(3 * comparisons[0].p_value)
    assert describe_comparison(comparisons[0]).startswith("a is better than c")


@pytest.fixture
def three_ranked_arms():
    rng = np.random.default_rng(0)
    return {arm: simulate_scores(rng, 8, gain) for arm, gain in {"first": 0, "bad": -0.5, "good": 0.1}.items()}


def test_arm_that_beats_first_arm_leads_over_more_significant_loser(three_ranked_arms):
    comparisons = compare_all_arms(three_ranked_arms, list(three_ranked_arms), None)

    assert [comparison.winner for comparison in comparisons] == ["good", "first"]


def test_loss_of_primary_winner_is_contradiction(three_ranked_arms):
    comparisons = compare_all_arms(three_ranked_arms, list(three_ranked_arms), Contrast(a="bad", b="first"))

    (contradiction,) = find_contradictions(comparisons)
    assert (contradiction.winner, contradiction.loser) == ("good", "first")


def test_difference_on_one_task_contradicts_equivalence():
    rng = np.random.default_rng(0)
    tasks = ["regression", *DATASETS["task"][1:]]
    scores = {arm: {seed: run.assign(task=tasks) for seed, run in simulate_scores(rng, 12).items()} for arm in "ab"}
    scores["b"] = replace_first_score(scores["b"], 0)

    comparisons = compare_all_arms(scores, ["a", "b"], None, smallest_difference=0.05)

    assert comparisons[0].outcome == "same"
    (contradiction,) = find_contradictions(comparisons)
    assert (contradiction.contrast.metric, contradiction.winner) == ("r2", "a")
