"""A loaded study, its runs, and their identities."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tabjepa.components.spec import ComponentResources, collect_resources, iterate_components, map_components
from tabjepa.study.search_space import SearchSpace
from tabjepa.study.settings import StudySettings
from tabjepa.study.trees import Tree, flatten_tree
from tabjepa.training.recipe import Recipe

# The sections of a recipe that say how a run is executed and what is kept of it. They are not part of its identity, so
# they may change from one submission to the next.
EXECUTION_SECTIONS = {"compute", "checkpoints"}
FINGERPRINT_LENGTH = 16
_SEED_SEPARATOR = "/seed-"
_TRIAL_SEPARATOR = "."


@dataclass(frozen=True, order=True)
class RunId:
    """The identity of a run in its study. Its string form, `ARM/seed-N`, is the path of the run's directory.

    Attributes:
        arm: The name of the arm. That of a tuning trial is `ARM.INDEX`, which no other arm's name can be.
        seed: The run's seed.
    """

    arm: str
    seed: int

    @classmethod
    def from_name(cls, text: str) -> Self:
        """Return the identity whose string form is `text`, or raise ValueError."""
        arm, _, seed = text.partition(_SEED_SEPARATOR)
        if not arm or not seed.isdecimal():
            raise ValueError(f"{text!r} is not of the form ARM{_SEED_SEPARATOR}N")
        return cls(arm, int(seed))

    def __str__(self) -> str:
        """Return `ARM/seed-N`."""
        return f"{self.arm}{_SEED_SEPARATOR}{self.seed}"

    @property
    def base_arm(self) -> str:
        """The arm that a tuning trial belongs to, or `arm` itself for any other run."""
        return self.arm.partition(_TRIAL_SEPARATOR)[0]

    @property
    def trial_index(self) -> int | None:
        """The index of a tuning trial in its search space, or None for any other run."""
        index = self.arm.partition(_TRIAL_SEPARATOR)[2]
        return int(index) if index else None


def format_trial_arm(arm: str, trial_index: int) -> str:
    """Return the name under which a tuning trial of `arm` is stored."""
    return f"{arm}{_TRIAL_SEPARATOR}{trial_index}"


@dataclass(frozen=True)
class Run:
    """One arm at one seed.

    Attributes:
        arm: The name of the arm.
        seed: The seed of its tables, masks and initial weights.
        recipe: The arm's settings.
        parent: The run whose final weights it starts from, as a probe or as a later stage.
    """

    arm: str
    seed: int
    recipe: Recipe
    parent: "Run | None" = None

    @classmethod
    def from_recipes(cls, recipes: Mapping[str, Recipe], arm: str, seed: int) -> Self:
        """Return the run of `arm` at `seed`, with its chain of parents. `recipes` holds each arm's recipe."""
        parent_arm = recipes[arm].initial_weights.arm
        parent = cls.from_recipes(recipes, parent_arm, seed) if parent_arm else None
        return cls(arm, seed, recipes[arm], parent)

    @property
    def id(self) -> RunId:
        """The run's identity in its study."""
        return RunId(self.arm, self.seed)

    @property
    def name(self) -> str:
        """The string form of `id`."""
        return str(self.id)

    @property
    def fingerprint(self) -> str:
        """A digest of everything that determines the run's weights at a given step."""
        return self._compute_digest(include_stop_rule=False)

    def _compute_digest(self, include_stop_rule: bool) -> str:
        # Defaults are left out, so that a setting that is added later does not change the digests of old runs.
        values = flatten_tree(self.recipe.model_dump(mode="json", exclude=EXECUTION_SECTIONS, exclude_defaults=True))
        if not include_stop_rule:
            schedule_keys = {f"stop.{limit}" for limit in self.recipe.schedule_limits}
            values = {
                key: value
                for key, value in values.items()
                if key in schedule_keys or not key.startswith(("stop.", "validation."))
            }
        identity = [values, self.recipe.prior.version, self.seed]
        if self.parent is not None:
            # The initial weights depend on where the parent stops.
            identity.append(self.parent._compute_digest(include_stop_rule=True))
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:FINGERPRINT_LENGTH]


@dataclass(frozen=True)
class StudySource:
    """What a study was loaded from.

    Attributes:
        content: The study file, or the tree of a study dictionary.
        overrides: The `KEY=VALUE` strings that were applied to it.
    """

    content: Path | Tree
    overrides: tuple[str, ...] = ()


@dataclass(frozen=True)
class Study:
    """A validated study whose components are resolved. `load_study` creates one.

    Attributes:
        settings: The settings of the whole study.
        arms: The recipe of each arm. An arm with a search has its first trial's recipe until it has a winner.
        derived_keys: By arm, the dotted keys whose values were derived because the study does not set them.
        searches: The search space of each arm that is tuned.
        trials: By tuned arm, the recipe of each trial, in the order of `SearchSpace.trial_values`.
        tuned_arms: The arms whose search has ended, and whose recipe is the winner's.
        source: What the study was loaded from, or None if it was constructed directly.
    """

    settings: StudySettings
    arms: dict[str, Recipe]
    derived_keys: dict[str, frozenset[str]] = field(default_factory=dict)
    searches: dict[str, SearchSpace] = field(default_factory=dict)
    trials: dict[str, tuple[Recipe, ...]] = field(default_factory=dict)
    tuned_arms: frozenset[str] = frozenset()
    source: StudySource | None = field(default=None, compare=False)

    @property
    def runs(self) -> list[Run]:
        """All runs, ordered by seed first, so that arms which share tables train close together in time."""
        return [Run.from_recipes(self.arms, arm, seed) for seed in self.settings.seeds for arm in self.arms]

    @property
    def pending_searches(self) -> dict[str, SearchSpace]:
        """The search spaces of the arms that have no winner yet."""
        return {arm: search for arm, search in self.searches.items() if arm not in self.tuned_arms}

    def get_run(self, run_id: RunId) -> Run:
        """Return the run with the identity `run_id`."""
        return Run.from_recipes(self.arms, run_id.arm, run_id.seed)

    def get_trial_recipe(self, arm: str, trial_values: Mapping[str, Any]) -> Recipe:
        """Return the recipe of the trial of `arm` that has `trial_values`.

        The trial takes the arm's custom code, stop rule and validation, which reconciliation may have changed.
        """
        arm_recipe = self.arms[arm]
        trial_index = self.searches[arm].trial_values.index(dict(trial_values))
        digests = {spec.name: spec.sha256 for _, spec in iterate_components(arm_recipe) if spec.is_custom}
        recipe = map_components(
            self.trials[arm][trial_index], lambda _, spec: spec.with_digest(digests.get(spec.name, spec.sha256))
        )
        prior = arm_recipe.validation_prior
        support = arm_recipe.validation_support
        validation = arm_recipe.validation.model_copy(
            update={
                "prior": None if prior == recipe.prior else prior,
                "support": None if support == recipe.model.support else support,
            }
        )
        return recipe.model_copy(update={"stop": arm_recipe.stop, "validation": validation})

    def with_winner(self, arm: str, trial_values: Mapping[str, Any]) -> Self:
        """Return a copy in which `arm` is tuned, and has the recipe of the trial with `trial_values`."""
        arms = self.arms | {arm: self.get_trial_recipe(arm, trial_values)}
        return replace(self, arms=arms, tuned_arms=self.tuned_arms | {arm})

    def with_seeds(self, additional_seeds: Iterable[int]) -> Self:
        """Return a copy that also has `additional_seeds`."""
        seeds = tuple(dict.fromkeys([*self.settings.seeds, *additional_seeds]))
        return replace(self, settings=self.settings.model_copy(update={"seeds": seeds}))

    def collect_resources(self) -> ComponentResources:
        """Return what another process must register to load the components of the arms, trials and baselines."""
        return collect_resources((self.arms, self.trials, self.settings.scoring))
