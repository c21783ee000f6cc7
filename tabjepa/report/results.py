"""The results that a study has produced so far, read from its directory."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from tabjepa.components.code import SourceCode
from tabjepa.components.spec import iterate_components
from tabjepa.errors import InputError
from tabjepa.evaluation.metrics import METRIC_LABELS, SCORE_DECIMALS
from tabjepa.evaluation.scores import KEY_COLUMNS, METRIC_COLUMNS, compute_mean_scores, load_scores
from tabjepa.evaluation.scoring_settings import Contrast
from tabjepa.model.checkpoint_config import CONFIG_FILE_NAME
from tabjepa.report.verdict import describe_verdict
from tabjepa.statistics.paired_differences import ScoresBySeed
from tabjepa.statistics.seed_comparison import SeedComparison, compare_arms
from tabjepa.storage import Location
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.manifest import StudyManifest
from tabjepa.study.provenance import get_source_digests, read_starts
from tabjepa.study.specification import Run, RunId
from tabjepa.study.status import RunStatus, read_run_status
from tabjepa.study.sweeps import find_corrupt_sweeps, load_sweeps
from tabjepa.study.tuning import RoundsByArm, read_rounds
from tabjepa.study.verdict import compute_seed_tests, find_diverged_seeds

MAX_FEATURED_ARMS = 6  # as many as one panel can show legibly
COST_COLUMNS = ["steps", "flops", "seconds"]

FramesByRun = dict[str, dict[int, pd.DataFrame]]  # by arm, and then by seed


@dataclass
class ReportData:
    """Everything that the report of a study shows. The study may be unfinished.

    Attributes:
        manifest: The study's manifest.
        statuses: The status of each of `manifest.runs`.
        sweeps: The mean scores of the robustness sweeps.
        curves: Each run's validation metrics, indexed by step. They include the mean scores on the shared datasets, and
            `total_steps`, `total_flops` and `total_seconds`, which count earlier stages too.
        scores: The scores of each run's final checkpoint.
        snapshots: The scores of snapshots, by step.
        baselines: The scores of each baseline, by name.
        weight_digests: The SHA-256 of each run's final weights.
        source_digests: The digests of tabjepa's source code, over all starts of all runs.
        tuned_path_failures: The cause, by run name, for each run that could not use the tuned GPU path.
        tuning_rounds: The outcomes of the hyperparameter searches.
        source_code: The code of the custom components, by digest.
        corrupt_files: The files that were skipped, relative to the study directory.

    """

    manifest: StudyManifest
    statuses: list[RunStatus]
    sweeps: pd.DataFrame
    curves: FramesByRun = field(default_factory=dict)
    scores: FramesByRun = field(default_factory=dict)
    snapshots: dict[int, FramesByRun] = field(default_factory=dict)
    baselines: dict[str, pd.DataFrame] = field(default_factory=dict)
    weight_digests: dict[RunId, str] = field(default_factory=dict)
    source_digests: set[str] = field(default_factory=set)
    tuned_path_failures: dict[str, str] = field(default_factory=dict)
    tuning_rounds: RoundsByArm = field(default_factory=dict)
    source_code: dict[str, SourceCode] = field(default_factory=dict)
    corrupt_files: list[str] = field(default_factory=list)

    @classmethod
    def from_directory(cls, directory: StudyDirectory, has_driver: bool = False) -> Self:
        """Read a study directory, skipping any corrupt file.

        Args:
            directory: The study directory.
            has_driver: Whether a process is running the study. If not, its unfinished runs count as stopped.

        """
        manifest = directory.read_manifest()
        corrupt_files = directory.find_corrupt_files(manifest) | find_corrupt_sweeps(directory.sweep_directory)
        data = cls(
            manifest,
            statuses=[read_run_status(run, directory, has_driver) for run in manifest.runs],
            sweeps=load_sweeps(directory.sweep_directory),
            source_code=_read_source_code(manifest, directory),
        )
        try:
            data.tuning_rounds = read_rounds(directory)
        except InputError:
            corrupt_files.add(directory.rounds_file)
        data.corrupt_files = sorted(file.path.removeprefix(f"{directory.root.path}/") for file in corrupt_files)

        reader = _ResultReader(directory, corrupt_files)
        reader.read_baselines(data)
        runs = list(zip(manifest.runs, data.statuses, strict=True))
        for run, status in runs:
            reader.read_scores(data, run, status)
            reader.read_provenance(data, run)
        # Curves come last, because their means are over the datasets that all models have scored.
        for run, status in runs:
            reader.read_curve(data, run, status)
        return data

    @cached_property
    def comparisons(self) -> list[SeedComparison]:
        """The study's tests over seeds, with the leading one first. A study with one arm has none."""
        return compute_seed_tests(self.manifest, self.scores, self.statuses)

    @property
    def verdict(self) -> str:
        """The study's conclusion, as a paragraph."""
        return describe_verdict(self.manifest, self.comparisons, self.statuses)

    def compare_arm_pair(self, a: str, b: str, metric: str = "score") -> SeedComparison:
        """Run the test over seeds on any two arms, without a correction for multiple comparisons.

        The study's `verdict.smallest_difference` applies only to its primary metric, which is `score` by default.

        Raises:
            InputError: An arm or the metric is unknown, or `a` equals `b`.

        """
        for arm in (a, b):
            if arm not in self.manifest.arms:
                raise InputError(f"the study has no arm {arm!r}; it has {', '.join(self.manifest.arms)}")
        if a == b:
            raise InputError(f"a and b are both {a!r}; name two different arms")
        if metric not in METRIC_LABELS:
            raise InputError(f"metric should be one of {', '.join(METRIC_LABELS)}, not {metric!r}")
        primary_contrast = self.manifest.primary_contrast
        primary_metric = primary_contrast.metric if primary_contrast else "score"
        diverged_seeds = find_diverged_seeds(self.manifest, self.statuses)
        return compare_arms(
            Contrast(a=a, b=b, metric=metric),
            self.scores.get(a, {}),
            self.scores.get(b, {}),
            diverged=(diverged_seeds.get(a, ()), diverged_seeds.get(b, ())),
            smallest_difference=self.manifest.verdict.smallest_difference if metric == primary_metric else None,
        )

    @property
    def reference_arm(self) -> str:
        """The arm with which the others are compared."""
        return self.comparisons[0].contrast.b if self.comparisons else self.manifest.active_arms[0]

    @property
    def leading_arms(self) -> list[str]:
        """The reference arm and, if there is one, the other arm of the leading comparison."""
        return [self.reference_arm, *(comparison.contrast.a for comparison in self.comparisons[:1])]

    @cached_property
    def featured_arms(self) -> list[str]:
        """The leading arms and those that score best, up to `MAX_FEATURED_ARMS`, in the study's order."""

        def get_sort_key(arm: str) -> tuple[bool, float]:
            mean_score = 0.0
            if arm in self.mean_scores:
                mean_score = self.select_shared_datasets(self.mean_scores[arm])["score"].clip(lower=0).mean()
            return self.manifest.arms[arm].dropped, -mean_score

        candidates = dict.fromkeys([*self.leading_arms, *sorted(self.manifest.arms, key=get_sort_key)])
        selected_arms = list(candidates)[:MAX_FEATURED_ARMS]
        return [arm for arm in self.manifest.arms if arm in selected_arms]

    @cached_property
    def model_scores(self) -> FramesByRun:
        """The scores of each arm by seed, followed by those of each "NAME (baseline)" as seed 0."""
        return self.scores | {f"{name} (baseline)": {0: scores} for name, scores in self.baselines.items()}

    @cached_property
    def mean_scores(self) -> dict[str, pd.DataFrame]:
        """The scores of each model in `model_scores`, averaged over its seeds."""
        return {model: average_over_seeds(scores, scores.keys()) for model, scores in self.model_scores.items()}

    @cached_property
    def excluded_datasets(self) -> dict[str, str]:
        """One cause, by "BENCHMARK/DATASET", for each dataset that some model could not score."""
        causes = {}
        for model, scores_by_seed in self.model_scores.items():
            for scores in scores_by_seed.values():
                for row in scores[scores["score"].isna()].itertuples():
                    causes[f"{row.benchmark}/{row.dataset}"] = f"{model}: {row.error}"
        return causes

    @property
    def shared_dataset_count(self) -> int:
        """The number of datasets that `select_shared_datasets` keeps."""
        return int(self._is_shared.sum())

    def select_shared_datasets(self, scores: pd.DataFrame) -> pd.DataFrame:
        """Drop each dataset that some model of its task has not scored, so that the models' means are comparable."""
        unshared_keys = self._is_shared.index[~self._is_shared]
        return scores[~pd.MultiIndex.from_frame(scores[KEY_COLUMNS]).isin(unshared_keys)]

    def get_finished_curves(self, arm: str) -> list[pd.DataFrame]:
        """Return the curves of the arm's runs that have stopped without diverging."""
        return [curve for seed, curve in self.curves.get(arm, {}).items() if RunId(arm, seed) in self._finished_runs]

    @cached_property
    def _is_shared(self) -> pd.Series:
        if not self.mean_scores:
            return pd.Series(index=pd.MultiIndex.from_tuples([], names=KEY_COLUMNS), dtype=bool)
        columns = [scores.set_index(KEY_COLUMNS)["score"] for scores in self.mean_scores.values()]
        is_scored = pd.concat(columns, axis=1).notna()
        supports_task = is_scored.groupby("task").transform("any")
        return (is_scored | ~supports_task).all(axis=1) & is_scored.any(axis=1)

    @cached_property
    def _finished_runs(self) -> set[RunId]:
        return {status.run_id for status in self.statuses if status.stop_reason and not status.has_diverged}


@dataclass(frozen=True)
class _ResultReader:
    """Reads the intact files of a study directory into a `ReportData`."""

    directory: StudyDirectory
    corrupt_files: set[Location]

    def read_baselines(self, data: ReportData) -> None:
        for baseline in data.manifest.scoring.baselines:
            file = self.directory.get_baseline_scores_file(baseline)
            if self._is_readable(file):
                data.baselines[str(baseline)] = load_scores(file)

    def read_scores(self, data: ReportData, run: Run, status: RunStatus) -> None:
        run_directory = self.directory.get_run_directory(run)
        for step in run_directory.list_snapshot_steps():
            file = run_directory.get_snapshot_scores_file(step)
            if self._is_readable(file):
                data.snapshots.setdefault(step, {}).setdefault(run.arm, {})[run.seed] = load_scores(file)
        if status.stop_reason and self._is_readable(run_directory.scores_file):
            data.scores.setdefault(run.arm, {})[run.seed] = load_scores(run_directory.scores_file)

    def read_provenance(self, data: ReportData, run: Run) -> None:
        run_directory = self.directory.get_run_directory(run)
        config_file = run_directory.final_checkpoint / CONFIG_FILE_NAME
        if self._is_readable(config_file):
            data.weight_digests[run.id] = config_file.read_json()["weights_sha256"]
        starts = read_starts(run_directory)
        data.source_digests |= get_source_digests(starts)
        for start in starts:
            if start.tuned_path_failure:
                data.tuned_path_failures[run.name] = start.tuned_path_failure

    def read_curve(self, data: ReportData, run: Run, status: RunStatus) -> None:
        run_directory = self.directory.get_run_directory(run)
        history = run_directory.read_history() if self._is_readable(run_directory.metrics_file) else []
        if not history:
            return
        checkpoints = [*data.snapshots.items(), (status.step, data.scores)]
        means_by_step = {
            step: compute_mean_scores(data.select_shared_datasets(scores[run.arm][run.seed]))
            for step, scores in checkpoints
            if run.seed in scores.get(run.arm, {})
        }
        curve = pd.DataFrame(history).set_index("step")
        curve = curve.join(pd.DataFrame.from_dict(means_by_step, orient="index"), how="outer")
        data.curves.setdefault(run.arm, {})[run.seed] = _add_total_costs(curve, self._read_initial_cost(run))

    def _read_initial_cost(self, run: Run) -> pd.Series:
        """Return the cost of the weights that `run` starts from, with NaN for what is unknown."""
        if run.parent is not None:
            parent_directory = self.directory.get_run_directory(run.parent)
            result = parent_directory.read_result() if self._is_readable(parent_directory.result_file) else None
            parent_cost = [result.steps, result.flops, result.seconds] if result else np.nan
            return self._read_initial_cost(run.parent) + pd.Series(parent_cost, COST_COLUMNS, dtype=float)
        checkpoint = self.directory.get_initial_checkpoint(run)
        if checkpoint is None or not (checkpoint / CONFIG_FILE_NAME).exists():
            return pd.Series(0.0, COST_COLUMNS)
        # An external checkpoint records its steps and FLOPs, but not its training time.
        training = (checkpoint / CONFIG_FILE_NAME).read_json()["training"]
        return pd.Series([training.get("step"), training.get("flops"), None], COST_COLUMNS, dtype=float)

    def _is_readable(self, file: Location) -> bool:
        return file not in self.corrupt_files and file.exists()


def _read_source_code(manifest: StudyManifest, directory: StudyDirectory) -> dict[str, SourceCode]:
    digests = {spec.sha256 for _, spec in iterate_components(manifest.recipes) if spec.is_custom and spec.sha256}
    source_code = {}
    for digest in digests:
        with contextlib.suppress(InputError):
            code = SourceCode.read_from_store(directory.code_directory, digest)
            if code is not None:
                source_code[digest] = code
    return source_code


def _add_total_costs(curve: pd.DataFrame, initial_cost: pd.Series) -> pd.DataFrame:
    """Add `total_steps`, `total_flops` and `total_seconds`, interpolated at snapshots between two validations."""
    costs = curve.reindex(columns=COST_COLUMNS).assign(steps=curve.index)
    origin = pd.DataFrame(0.0, [0], COST_COLUMNS)
    costs = pd.concat([origin, costs]).interpolate("index", limit_area="inside").iloc[1:]
    return curve.join((costs + initial_cost).add_prefix("total_"))


def average_over_seeds(scores: ScoresBySeed, seeds: Iterable[int]) -> pd.DataFrame:
    """Average each dataset's metrics over `seeds`. A dataset that any of the seeds could not score gets NaN."""
    runs = [scores[seed].set_index(KEY_COLUMNS) for seed in seeds]
    totals: pd.DataFrame = sum(run[METRIC_COLUMNS].reindex(runs[0].index) for run in runs)
    means = (totals / len(runs)).round(SCORE_DECIMALS)
    return runs[0].assign(**means).reset_index()
