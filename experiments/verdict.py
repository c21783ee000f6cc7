"""Measure the verdict's error rates and power, in simulated studies with the noise of real runs.

Usage: python -m experiments.verdict [STUDY_DIRECTORY]

noise.csv holds each dataset's score in each run of `experiments.tuning`. An argument first rewrites it from that study.
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

from tabjepa.evaluation.scoring_settings import Contrast
from tabjepa.statistics.paired_differences import compute_leave_one_out_means, compute_trimmed_means
from tabjepa.statistics.seed_comparison import SeedComparison, apply_sequential_test
from tabjepa.statistics.sequential import ALPHA, MIN_SEED_COUNT

NOISE_FILE = Path(__file__).with_name("noise.csv")
STUDY_COUNT = 2_000
MAX_SEED_COUNT = 30
POPULATION_SEED_COUNT = 100_000
OUTLIER_SCORE = -27
OUTLIER_SEED_COUNT = 10


@dataclass(frozen=True)
class NoiseModel:
    """The variation of scores between the runs of a real two-arm study.

    Attributes:
        run_effects: Each run's deviation that all datasets have in common, [runs].
        residuals: The remaining deviations, [datasets, runs].
        arm_differences: The mean difference between the two arms, [datasets].
    """

    run_effects: np.ndarray
    residuals: np.ndarray
    arm_differences: np.ndarray

    @classmethod
    def from_file(cls, path: Path = NOISE_FILE) -> Self:
        """Fit the model to a file with a row for each dataset, and a column `ARM/seed-N` for each run."""
        scores = pd.read_csv(path, index_col=0)
        runs_by_arm = scores.T.groupby(lambda run_name: run_name.partition("/")[0])
        arm_scores = [runs.to_numpy().T for _, runs in runs_by_arm]
        seed_count = arm_scores[0].shape[1]
        deviations = np.hstack([values - values.mean(axis=1, keepdims=True) for values in arm_scores])
        deviations *= np.sqrt(seed_count / (seed_count - 1))  # Bessel's correction
        run_effects = compute_trimmed_means(deviations)
        return cls(run_effects, deviations - run_effects, (arm_scores[1] - arm_scores[0]).mean(axis=1))

    def select_datasets(self, indices: np.ndarray) -> Self:
        """Return the model of the datasets at `indices`."""
        return replace(self, residuals=self.residuals[indices], arm_differences=self.arm_differences[indices])

    def sample_differences(self, rng: np.random.Generator, seed_count: int) -> np.ndarray:
        """Return differences [datasets, seeds] between two equal arms. Resampling keeps the real runs' heavy tails."""
        return self._sample_deviations(rng, seed_count) - self._sample_deviations(rng, seed_count)

    def _sample_deviations(self, rng: np.random.Generator, seed_count: int) -> np.ndarray:
        dataset_count, run_count = self.residuals.shape
        run_effects = rng.choice(self.run_effects, seed_count)
        run_indices = rng.integers(run_count, size=(dataset_count, seed_count))
        return run_effects + np.take_along_axis(self.residuals, run_indices, axis=1)


class SequentialRates(NamedTuple):
    """Fractions of studies, each of which is tested after every seed.

    Attributes:
        false_positive_rate: The verdict names a winner between equal arms at least once.
        t_test_false_positive_rate: The paired t-test does so.
        coverage: Every interval contains the true difference between unequal arms.
    """

    false_positive_rate: float
    t_test_false_positive_rate: float
    coverage: float


class Power(NamedTuple):
    """The fraction of studies in which each test names the better arm."""

    verdict: float
    t_test: float


@dataclass
class OutlierEffects:
    """The numbers of studies in which one outlying dataset changes or reverses the winner."""

    changed_count: int = 0
    reversed_count: int = 0
    t_test_changed_count: int = 0


def run_verdict_test(leave_one_out_means: np.ndarray) -> SeedComparison:
    """Apply the verdict's sequential test to arms `a` and `b`."""
    comparison = SeedComparison(Contrast(a="a", b="b"), dict(enumerate(leave_one_out_means[0])))
    return apply_sequential_test(comparison, leave_one_out_means)


def find_verdict_winner(differences: np.ndarray) -> str | None:
    """Return the arm that the verdict names, for `differences` [datasets, seeds]."""
    return run_verdict_test(compute_leave_one_out_means(differences)).winner


def find_t_test_winner(differences: np.ndarray) -> str | None:
    """Return the arm that a paired t-test on each seed's untrimmed mean names."""
    result = stats.ttest_1samp(differences.mean(axis=0), 0)
    if result.pvalue >= ALPHA:
        return None
    return "b" if result.statistic < 0 else "a"


def is_t_test_ever_significant(differences: np.ndarray, seed_counts: np.ndarray) -> bool:
    """Return whether the paired t-test on the first n seeds is significant for any n of `seed_counts`."""
    is_included = np.arange(differences.shape[1]) < seed_counts[:, None]
    prefixes = np.where(is_included, differences.mean(axis=0), np.nan)
    t_statistics = np.nanmean(prefixes, axis=1) / np.nanstd(prefixes, axis=1, ddof=1) * np.sqrt(seed_counts)
    return any(np.abs(t_statistics) > stats.t.isf(ALPHA / 2, seed_counts - 1))


def simulate_sequential_testing(
    noise: NoiseModel, rng: np.random.Generator, study_count: int = STUDY_COUNT, dataset_count: int | None = None
) -> SequentialRates:
    """Test each study after every seed up to MAX_SEED_COUNT, on `dataset_count` random datasets or on all."""
    noise = noise.select_datasets(rng.permutation(len(noise.arm_differences))[:dataset_count])
    arm_differences = noise.arm_differences[:, None]
    population = arm_differences + noise.sample_differences(rng, POPULATION_SEED_COUNT)
    true_difference = compute_trimmed_means(population).mean()
    seed_counts = np.arange(MIN_SEED_COUNT, MAX_SEED_COUNT + 1)
    false_positive_count = 0
    t_test_false_positive_count = 0
    covered_count = 0
    for _ in range(study_count):
        null_differences = noise.sample_differences(rng, MAX_SEED_COUNT)
        null_means = compute_leave_one_out_means(null_differences)
        false_positive_count += any(run_verdict_test(null_means[:, :count]).winner for count in seed_counts)
        t_test_false_positive_count += is_t_test_ever_significant(null_differences, seed_counts)
        shifted_means = compute_leave_one_out_means(null_differences + arm_differences)
        intervals = (run_verdict_test(shifted_means[:, :count]).interval for count in seed_counts)
        covered_count += all(low <= true_difference <= high for low, high in intervals)
    return SequentialRates(
        false_positive_count / study_count, t_test_false_positive_count / study_count, covered_count / study_count
    )


def simulate_power(noise: NoiseModel, rng: np.random.Generator, effect_size: float, seed_count: int) -> Power:
    """Test each study once, when arm `a` is better by `effect_size` on every dataset."""
    verdict_win_count = 0
    t_test_win_count = 0
    for _ in range(STUDY_COUNT):
        differences = noise.sample_differences(rng, seed_count) + effect_size
        verdict_win_count += find_verdict_winner(differences) == "a"
        t_test_win_count += find_t_test_winner(differences) == "a"
    return Power(verdict_win_count / STUDY_COUNT, t_test_win_count / STUDY_COUNT)


def simulate_outlier(noise: NoiseModel, rng: np.random.Generator, effect_size: float) -> OutlierEffects:
    """Test each study with and without OUTLIER_SCORE added to one dataset of a random arm."""
    effects = OutlierEffects()
    for _ in range(STUDY_COUNT):
        differences = noise.sample_differences(rng, OUTLIER_SEED_COUNT) + effect_size
        contaminated = differences.copy()
        contaminated[rng.integers(len(contaminated))] += rng.choice([-1, 1]) * OUTLIER_SCORE
        winners = {find_verdict_winner(differences), find_verdict_winner(contaminated)}
        effects.changed_count += len(winners) > 1
        effects.reversed_count += winners == {"a", "b"}
        effects.t_test_changed_count += find_t_test_winner(differences) != find_t_test_winner(contaminated)
    return effects


def write_noise_file(study_directory: Path) -> None:
    """Overwrite NOISE_FILE with the scores of the datasets that all runs of the study have scored."""
    scores_by_run = {}
    for file in sorted(study_directory.glob("[!_]*/seed-*/scores.csv")):
        run_name = file.parent.relative_to(study_directory).as_posix()
        scores_by_run[run_name] = pd.read_csv(file, index_col=["benchmark", "dataset"])["score"]
    scores = pd.DataFrame(scores_by_run).dropna().round(4)
    scores.set_axis(scores.index.map("/".join)).to_csv(NOISE_FILE, index_label="table")


def main(arguments: list[str]) -> None:
    if arguments:
        write_noise_file(Path(arguments[0]))
    noise = NoiseModel.from_file()
    rng = np.random.default_rng(0)
    seed_std = compute_trimmed_means(noise.sample_differences(rng, POPULATION_SEED_COUNT)).std()
    print(f"{len(noise.arm_differences)} datasets; one seed's difference has a standard deviation of {seed_std:.4f}")
    for dataset_count in (None, 5):
        rates = simulate_sequential_testing(noise, rng, STUDY_COUNT, dataset_count)
        print(
            f"{dataset_count or 'All'} datasets, tested after every seed: "
            f"false positives {rates.false_positive_rate:.1%} (t-test {rates.t_test_false_positive_rate:.1%}), "
            f"simultaneous coverage {rates.coverage:.1%}"
        )
    for effect_size in (0.005, 0.01, 0.02):
        summaries = []
        for seed_count in (5, 10, 20):
            power = simulate_power(noise, rng, effect_size, seed_count)
            summaries.append(f"{seed_count} seeds {power.verdict:.0%} (t-test {power.t_test:.0%})")
        print(f"Power at a difference of {effect_size}: {', '.join(summaries)}")
    for effect_size in (0, 0.005, 0.02):
        effects = simulate_outlier(noise, rng, effect_size)
        print(
            f"One outlying dataset at a difference of {effect_size}: the winner changed in {effects.changed_count} of "
            f"{STUDY_COUNT} studies (t-test {effects.t_test_changed_count}), and reversed in {effects.reversed_count}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
