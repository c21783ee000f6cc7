"""Hyperparameter search by successive halving.

All trials train for a fraction of the budget, and the better half continue for twice as long, until two reach the end.
Each decision waits for its complete round and is then stored, so the winners depend on neither timing nor
interruptions. The trials are stored as the arms of a separate study, in which continuing a trial extends its limits.
"""

import contextlib
import logging
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from tabjepa.errors import InputError, RunError
from tabjepa.evaluation.scoring_settings import ScoringSettings
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.inputs import stage_initial_checkpoints
from tabjepa.study.integrity import quarantine_files, raises_input_error
from tabjepa.study.reconciliation import StudyMismatchError, reconcile_study
from tabjepa.study.specification import Run, Study, format_trial_arm
from tabjepa.study.submission import clear_failed_attempts, read_stored_state, record_winner, store_reconciliation
from tabjepa.study.trees import replace_setting
from tabjepa.training.recipe import Recipe

FINALIST_COUNT = 2
SEED_MODULUS = 2**32

logger = logging.getLogger(__name__)


class TuningFailedError(RunError):
    """A search ended without a winner, because its trials failed or all diverged."""


@dataclass(frozen=True)
class TrialOutcome:
    """Where one trial stood at the end of a round.

    Attributes:
        metric_value: Its `stop.metric` at the last validation, or None if it diverged.
        flops: The FLOPs that it has used in this and all earlier rounds.
    """

    metric_value: float | None
    flops: float


# By arm, its finished rounds. A round holds the outcome of each of its trials, by trial index.
RoundsByArm = dict[str, list[dict[int, TrialOutcome]]]


def compute_round_sizes(trial_count: int) -> list[int]:
    """Return the number of trials in each round of a search."""
    sizes = [trial_count]
    while sizes[-1] > FINALIST_COUNT:
        sizes.append(math.ceil(sizes[-1] / 2))
    return sizes


def compute_budget_fraction(round_index: int, round_count: int) -> float:
    """Return the fraction of the arm's limits that the trials of a round train up to. That of the last round is 1."""
    return 2.0 ** (round_index + 1 - round_count)


def compute_cost_in_runs(trial_count: int) -> float:
    """Return the cost of a search, in full runs. A trial that continues repeats no step."""
    sizes = compute_round_sizes(trial_count)
    cost = 0.0
    previous_fraction = 0.0
    for round_index, size in enumerate(sizes):
        fraction = compute_budget_fraction(round_index, len(sizes))
        cost += size * (fraction - previous_fraction)
        previous_fraction = fraction
    return cost


def rank_trials(outcomes: Mapping[int, TrialOutcome]) -> list[int]:
    """Return the indices of the trials that did not diverge, from best to worst. The lower index wins a tie."""
    ranking = sorted(
        (outcome.metric_value, index) for index, outcome in outcomes.items() if outcome.metric_value is not None
    )
    return [index for _, index in ranking]


def read_rounds(directory: StudyDirectory) -> RoundsByArm:
    """Return the finished rounds of a study's searches, or raise CorruptFileError."""
    if not directory.rounds_file.exists():
        return {}
    return {
        arm: [
            {int(index): TrialOutcome(entry["figure"], entry["flops"]) for index, entry in entries.items()}
            for entries in rounds
        ]
        for arm, rounds in directory.rounds_file.read_json().items()
    }


def _write_rounds(directory: StudyDirectory, rounds_by_arm: RoundsByArm) -> None:
    content = {
        arm: [
            {
                str(index): {"figure": outcome.metric_value, "flops": outcome.flops}
                for index, outcome in outcomes.items()
            }
            for outcomes in rounds
        ]
        for arm, rounds in rounds_by_arm.items()
    }
    directory.rounds_file.write_json(content)


class SuccessiveHalving:
    """Decides which trials of a study's searches train next, and stores the winners. It trains nothing itself.

    Attributes:
        study: The study, with the winners that are known so far.
        directory: Its directory. The trials train in `directory.tuning_directory`.
        rounds: The finished rounds.
    """

    def __init__(self, study: Study, directory: StudyDirectory) -> None:
        """Resume the searches of a reconciled study, and repair their trials. The caller must hold the lease."""
        self.study = study
        self.directory = directory
        self.rounds: RoundsByArm = {}
        self._runs_by_round: dict[tuple[str, int], list[Run]] = {}
        if study.pending_searches:
            with self._suggest_restart_on_error():
                self.rounds = read_rounds(directory)
                self._repair_trials()
        elif raises_input_error(partial(read_rounds, directory)):
            # The winners are in the manifest, so only the report's table of trials is lost.
            quarantine_files([directory.rounds_file])

    def schedule_trials(self, running_names: Collection[str] = ()) -> list[Run]:
        """Conclude every round whose trials have ended, and return the runs that can start now.

        Args:
            running_names: The names of the runs that are still training.
        """
        ready_runs: dict[str, Run] = {}
        for arm in self.study.pending_searches:
            if self._has_untuned_ancestor(arm):
                continue
            for run in self._advance_search(arm, running_names):
                if run.name not in running_names and self._can_start(run):
                    # Several searches may start from the same earlier stage.
                    ready_runs[run.name] = run
        return list(ready_runs.values())

    def get_tuned_study(self) -> Study:
        """Return the study with its winners, or raise TuningFailedError if a search has none."""
        if self.study.pending_searches:
            arm = next(iter(self.study.pending_searches))
            raise TuningFailedError(
                f"the arm {arm} has no winner: its trials failed or all diverged. "
                f"`tabjepa status {self.directory.tuning_directory.root}` gives the causes"
            )
        return self.study

    def _advance_search(self, arm: str, running_names: Collection[str]) -> list[Run]:
        """Conclude the finished rounds of `arm`, and return the unfinished runs of its current round."""
        round_sizes = compute_round_sizes(len(self.study.searches[arm].trial_values))
        while True:
            finished_rounds = self.rounds.get(arm, [])
            round_index = len(finished_rounds)
            ranking = rank_trials(finished_rounds[-1]) if finished_rounds else list(range(round_sizes[0]))
            if not ranking:
                return []
            if round_index == len(round_sizes):
                self._record_winner(arm, ranking[0])
                return []
            if (arm, round_index) not in self._runs_by_round:
                trial_indices = ranking[: round_sizes[round_index]]
                budget_fraction = compute_budget_fraction(round_index, len(round_sizes))
                self._runs_by_round[arm, round_index] = self._open_round(arm, trial_indices, budget_fraction)
            runs = self._runs_by_round[arm, round_index]
            unfinished_runs = [run for run in runs if run.name in running_names or not self._has_result(run)]
            if unfinished_runs:
                return unfinished_runs
            self._conclude_round(arm, runs)

    def _open_round(self, arm: str, trial_indices: list[int], budget_fraction: float) -> list[Run]:
        """Store the trials of a round in the tuning directory, and return their runs after those of earlier stages."""
        search = self.study.searches[arm]
        recipes = {name: self._hold_out_validation(self.study.arms[name]) for name in self._list_ancestors(arm)}
        for index in trial_indices:
            recipe = self._hold_out_validation(self.study.get_trial_recipe(arm, search.trial_values[index]))
            recipes[format_trial_arm(arm, index)] = replace_setting(recipe, "stop.share", budget_fraction)
        settings = self.study.settings.model_copy(
            update={
                "name": f"{self.directory.read_manifest().name} (tuning)",
                "seeds": (search.seed,),
                "contrast": None,
                "scoring": ScoringSettings(baselines=()),
            }
        )
        round_study = Study(settings, recipes)
        tuning_directory = self.directory.tuning_directory
        with self._suggest_restart_on_error():
            reconciliation = reconcile_study(round_study, read_stored_state(tuning_directory, round_study))
            store_reconciliation(reconciliation, tuning_directory)
        stage_initial_checkpoints(round_study, tuning_directory)
        return round_study.runs

    def _conclude_round(self, arm: str, runs: list[Run]) -> None:
        outcomes = {}
        for run in runs:
            trial_index = run.id.trial_index
            if trial_index is not None:
                outcomes[trial_index] = self._read_outcome(run)
        self.rounds.setdefault(arm, []).append(outcomes)
        _write_rounds(self.directory, self.rounds)
        ranking = " ".join(map(str, rank_trials(outcomes)))
        logger.info("round %d of %s: trials from best to worst: %s", len(self.rounds[arm]), arm, ranking)

    def _read_outcome(self, run: Run) -> TrialOutcome:
        run_directory = self.directory.tuning_directory.get_run_directory(run)
        history = run_directory.read_history()
        latest = history[-1] if history else {}
        has_diverged = not run_directory.final_checkpoint.exists()
        return TrialOutcome(None if has_diverged else latest[run.recipe.stop.metric], latest.get("flops", 0))

    def _record_winner(self, arm: str, trial_index: int) -> None:
        trial_values = self.study.searches[arm].trial_values[trial_index]
        self.study = record_winner(self.study, arm, trial_values, self.directory)
        logger.info("the winner of %s is trial %d: %s", arm, trial_index, trial_values)

    def _hold_out_validation(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with validation tables that no run of the study sees."""
        seed = (recipe.validation.seed + self.study.settings.tuning.seed) % SEED_MODULUS
        return replace_setting(recipe, "validation.seed", seed)

    def _list_ancestors(self, arm: str) -> list[str]:
        """Return the chain of arms that `arm` starts from, earliest first."""
        parent_arm = self.study.arms[arm].initial_weights.arm
        return [*self._list_ancestors(parent_arm), parent_arm] if parent_arm else []

    def _has_untuned_ancestor(self, arm: str) -> bool:
        return any(ancestor in self.study.pending_searches for ancestor in self._list_ancestors(arm))

    def _has_result(self, run: Run) -> bool:
        return self.directory.tuning_directory.get_run_directory(run).result_file.exists()

    def _can_start(self, run: Run) -> bool:
        """Return whether the run's initial weights exist, and it has not failed in this submission."""
        tuning_directory = self.directory.tuning_directory
        if run.parent is not None:
            parent_checkpoint = tuning_directory.get_run_directory(run.parent).final_checkpoint
            if not (self._has_result(run.parent) and parent_checkpoint.exists()):
                return False
        return not tuning_directory.get_run_directory(run).failure_file.exists()

    def _repair_trials(self) -> None:
        tuning_directory = self.directory.tuning_directory
        if tuning_directory.manifest_file.exists():
            manifest = tuning_directory.read_manifest()
            quarantine_files(tuning_directory.find_corrupt_files(manifest))
            clear_failed_attempts(manifest.runs, tuning_directory)

    @contextlib.contextmanager
    def _suggest_restart_on_error(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            problem = error.problem if isinstance(error, StudyMismatchError) else error
            raise InputError(
                f"{problem}. Remove {self.directory.tuning_directory.root} to restart the search"
            ) from None
