"""Reconciliation of a requested study with what its directory already stores.

A submission may add arms, seeds and baselines, raise limits, and change how runs are executed. Any other change would
mix the results of two recipes under one name, and is rejected. This module neither reads nor writes the directory:
`submission` does both.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tabjepa.components.code import get_code_directory
from tabjepa.components.spec import ComponentSpec, iterate_components, map_components
from tabjepa.errors import InputError
from tabjepa.evaluation.scoring_settings import Baseline, Contrast, ScoringSettings, is_checkpoint
from tabjepa.model.settings import ModelSettings
from tabjepa.settings import Settings
from tabjepa.study.directory import StudyDirectory
from tabjepa.study.manifest import ArmRecord, StudyManifest
from tabjepa.study.resolution import apply_derived_settings
from tabjepa.study.specification import EXECUTION_SECTIONS, Study
from tabjepa.study.trees import flatten_tree, get_setting, replace_setting
from tabjepa.training.recipe import Recipe

# The keys of `stop` that a later submission may raise.
EXTENDABLE_LIMITS = ("max_steps", "max_flops", "max_seconds", "patience", "share")
MAX_REPORTED_DIFFERENCES = 4


class StudyMismatchError(InputError):
    """The directory holds a study whose settings conflict with the requested ones.

    Attributes:
        problem: The conflict, without the remedy that the full message adds.
    """

    def __init__(self, problem: str) -> None:
        """Store the description of the conflict."""
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        """Return the conflict and its remedy."""
        return (
            f"{self.problem}. Choose another --out, or give the changed arm a new name. "
            "Only limits can change, and only upwards"
        )


@dataclass(frozen=True)
class StoredState:
    """Everything that `reconcile_study` needs to know of the file system.

    Attributes:
        directory: The study directory, of which only the paths are used.
        manifest: Its manifest, or one without arms if the directory is new.
        scored_models: The names of the arms and baselines that have scores.
        suite_sha256: The current digest of the requested suite's files, if the suite is a directory.
        outdated_default_models: For each stored arm that started from the checkpoint `default` of an earlier release,
            the model of the current `default`.
    """

    directory: StudyDirectory
    manifest: StudyManifest
    scored_models: frozenset[str] = frozenset()
    suite_sha256: str | None = None
    outdated_default_models: Mapping[str, ModelSettings] = field(default_factory=dict)


@dataclass(frozen=True)
class Reconciliation:
    """The outcome of `reconcile_study`.

    Attributes:
        study: The study to run. Its stored arms keep their winners, added seeds, derived settings and custom code.
        manifest: The manifest to store.
        warnings: Messages about requested edits of custom code that stored arms do not take up.
    """

    study: Study
    manifest: StudyManifest
    warnings: tuple[str, ...] = ()


def reconcile_study(requested: Study, stored: StoredState) -> Reconciliation:
    """Return the study to run and the manifest to store, without side effects.

    Reconciling the returned study again gives the same study and manifest.

    Raises:
        StudyMismatchError: A stored arm, or the scoring, has other settings than requested.
        InputError: Custom code or the suite has changed, or a raised limit cannot be applied.
    """
    if stored.directory.is_scored:  # Tuning trials were validated with their study.
        validate_model_keys(requested, stored.manifest.arms)
    study = _restore_winners_and_seeds(requested, stored.manifest)
    warnings: list[str] = []
    if stored.manifest.arms:
        study = _restore_derived_settings(study, stored)
        study, warnings = _restore_custom_code(study, stored)
    _validate_same_study(study, stored)
    _validate_same_suite(stored)
    return Reconciliation(study, _update_manifest(study, stored), tuple(warnings))


def validate_model_keys(study: Study, stored_arms: Collection[str] = ()) -> None:
    """Raise InputError if an arm sets a key that its model's family ignores.

    `stored_arms` and arms that inherit their model are exempt, since earlier releases accepted such keys, and they are
    part of the fingerprints.
    """
    for arm, arm_recipe in study.arms.items():
        if arm in stored_arms or arm_recipe.initial_weights.is_set:
            continue
        for recipe in study.trials.get(arm, (arm_recipe,)):
            try:
                recipe.model.validate_family_keys()
            except InputError as error:
                raise InputError(f"{error} (in the arm {arm})") from None


def _restore_winners_and_seeds(study: Study, manifest: StudyManifest) -> Study:
    for arm, record in manifest.arms.items():
        if record.winner and record.search == study.searches.get(arm):
            study = study.with_winner(arm, record.winner)
    if study.settings.verdict.most_seeds:
        # Seeds that an earlier submission added belong to the study from then on.
        stored_seeds = {seed for arm, record in manifest.arms.items() if arm in study.arms for seed in record.seeds}
        study = study.with_seeds(sorted(stored_seeds))
    return study


def _restore_derived_settings(study: Study, stored: StoredState) -> Study:
    """Give stored arms their stored derived values, and derive those of new arms from the first stored arm."""
    stored_recipes = stored.manifest.recipes
    first_recipe = next(iter(stored_recipes.values()))
    arms = {}
    for arm, recipe in study.arms.items():
        derived_keys = study.derived_keys.get(arm, ())
        if arm not in stored_recipes:
            arms[arm] = apply_derived_settings(recipe, derived_keys, first_recipe, recipe.model.max_classes)
            continue
        for key in derived_keys:
            recipe = replace_setting(recipe, key, get_setting(stored_recipes[arm], key))
        if arm in stored.outdated_default_models:
            recipe = _restore_default_checkpoint(recipe, stored_recipes[arm], stored.outdated_default_models[arm])
        arms[arm] = recipe
    return replace(study, arms=arms)


def _restore_default_checkpoint(recipe: Recipe, stored_recipe: Recipe, current_default: ModelSettings) -> Recipe:
    """Keep the weights and the model of the `default` that an arm started from, under the arm's own overrides."""
    if recipe.initial_weights.checkpoint != stored_recipe.initial_weights.checkpoint:
        return recipe
    overrides = {key: value for key, value in recipe.model if value != getattr(current_default, key)}
    section = "probe" if recipe.probe.is_set else "init_from"
    model = stored_recipe.model.model_copy(update=overrides)
    return recipe.model_copy(update={section: stored_recipe.initial_weights, "model": model})


def _restore_custom_code(study: Study, stored: StoredState) -> tuple[Study, list[str]]:
    """Give stored arms and baselines the code that they began with, and return the warnings about it."""
    pinner = _CodePinner(study, stored)
    arms = {arm: pinner.pin_components(_describe_arm(arm), recipe) for arm, recipe in study.arms.items()}
    baselines = tuple(
        pinner.pin_components(_describe_baseline(baseline), baseline) for baseline in study.settings.scoring.baselines
    )
    for arm, recipe in arms.items():
        parent_arm = recipe.initial_weights.arm
        if parent_arm and arm not in stored.manifest.arms:
            arms[arm] = replace_setting(recipe, "model", _inherit_model_code(recipe.model, arms[parent_arm].model))
    settings = replace_setting(study.settings, "scoring.baselines", baselines)
    return replace(study, settings=settings, arms=arms), pinner.warnings


class _CodePinner:
    """Pins the components of stored arms and baselines to their stored digests.

    An edited file is accepted only if some arm or baseline uses the edited version: a new one, or a stored one that
    began with it. Otherwise the edit would silently have no effect. Arms and baselines are both called owners here.
    """

    def __init__(self, study: Study, stored: StoredState) -> None:
        self.code_directory = stored.directory.code_directory
        self.warnings: list[str] = []
        stored_owners = _index_owners(stored.manifest.recipes, stored.manifest.scoring)
        self.stored_specs = {
            (owner, key): spec
            for owner, settings in stored_owners.items()
            for key, spec in iterate_components(settings)
        }
        specs_in_use = list(self.stored_specs.values())
        for owner, settings in _index_owners(study.arms, study.settings.scoring).items():
            if owner in stored_owners:
                continue
            inherits_model = isinstance(settings, Recipe) and settings.initial_weights.arm
            for key, spec in iterate_components(settings):
                if not (inherits_model and key.startswith("model")):
                    specs_in_use.append(spec)
        self.files_in_use = {
            file for spec in specs_in_use if spec.source_code for file in spec.source_code.files.items()
        }

    def pin_components(self, owner: str, settings: Any) -> Any:
        """Return the recipe or baseline `settings` of `owner`, with the digests that are stored for it."""
        return map_components(settings, lambda key, spec: self._pin_component(owner, key, spec))

    def _pin_component(self, owner: str, key: str, spec: ComponentSpec) -> ComponentSpec:
        stored_spec = self.stored_specs.get((owner, key))
        if stored_spec is None or stored_spec.name != spec.name or stored_spec.sha256 in (None, spec.sha256):
            return spec
        if isinstance(spec, Baseline) and is_checkpoint(spec.name):
            return spec  # Its scores are stored under the digest of its weights.
        if stored_spec.source_code is None or spec.source_code is None:
            raise InputError(
                f"the {'code' if spec.is_custom else 'content'} of {spec.name} has changed since {owner} began. "
                f"Restore it, or give {owner} a new name: its finished runs stay in the report"
            )
        stored_copy = get_code_directory(self.code_directory, str(stored_spec.sha256))
        edited_paths = sorted(path for path, _ in spec.source_code.files.items() - self.files_in_use)
        if edited_paths:
            raise InputError(
                f"{', '.join(edited_paths)} has changed since {owner} began. To continue as before, restore it from "
                f"{stored_copy}. To try the edit, add an arm with a new name that uses it; {owner} then keeps its "
                "results and its copy of the code. Or choose another --out"
            )
        self.warnings.append(f"{owner} keeps the stored version of {spec.name}, in {stored_copy}, not the edited one")
        return spec.with_digest(stored_spec.sha256)


def _index_owners(recipes: Mapping[str, Recipe], scoring: ScoringSettings) -> dict[str, object]:
    """Return each recipe and baseline by the description that messages use for it."""
    owners: dict[str, object] = {_describe_arm(arm): recipe for arm, recipe in recipes.items()}
    return owners | {_describe_baseline(baseline): baseline for baseline in scoring.baselines}


def _describe_arm(arm: str) -> str:
    return f"the arm {arm}"


def _describe_baseline(baseline: str | Baseline) -> str:
    return f"the baseline {baseline}"


def _inherit_model_code(model: ModelSettings, parent_model: ModelSettings) -> ModelSettings:
    digests = {spec.name: spec.sha256 for _, spec in iterate_components(parent_model)}
    return map_components(model, lambda _, spec: spec.with_digest(digests.get(spec.name, spec.sha256)))


def _validate_same_study(study: Study, stored: StoredState) -> None:
    differences = _list_study_differences(study, stored.manifest)
    if not differences:
        return
    summary = "; ".join(differences[:MAX_REPORTED_DIFFERENCES])
    if len(differences) > MAX_REPORTED_DIFFERENCES:
        summary += "; and more"
    raise StudyMismatchError(f"{stored.directory.root} holds a different study ({stored.manifest.name}): {summary}")


def _list_study_differences(study: Study, manifest: StudyManifest) -> list[str]:
    common_arms = [arm for arm in study.arms if arm in manifest.arms]
    if manifest.arms and not common_arms and manifest.name != study.settings.name:
        return [f"its arms are {', '.join(manifest.arms)}"]

    differences = _list_setting_differences(manifest.scoring, study.settings.scoring, "scoring.", {"baselines"})
    stored_recipes = manifest.recipes
    for arm in common_arms:
        record = manifest.arms[arm]
        if record.search != study.searches.get(arm):
            differences.append(f"arms.{arm} has a different search or different tuning settings")
        # All trials of a search must have the same budget, so limits are fixed until it has a winner.
        is_being_tuned = record.search is not None and not record.winner
        expected = record.recipe if is_being_tuned else _extend_limits(arm, stored_recipes, study.arms[arm])
        omitted_seeds = sorted(set(record.seeds) - set(study.settings.seeds))
        if omitted_seeds and expected != record.recipe:
            raise InputError(f"all seeds of the arm {arm} must have the same limits, so add {omitted_seeds} to seeds")
        differences += _list_setting_differences(expected, study.arms[arm], f"arms.{arm}.", EXECUTION_SECTIONS)
    return differences


def _list_setting_differences(stored: Settings, requested: Settings, prefix: str, ignored: set[str]) -> list[str]:
    stored_values = flatten_tree(stored.model_dump(mode="json", exclude=ignored), prefix)
    requested_values = flatten_tree(requested.model_dump(mode="json", exclude=ignored), prefix)
    differences = []
    for key in stored_values | requested_values:
        stored_value = stored_values.get(key, "unset")
        requested_value = requested_values.get(key, "unset")
        if stored_value != requested_value:
            differences.append(f"{key}: stored {stored_value}, requested {requested_value}")
    return differences


def _extend_limits(arm: str, stored_recipes: Mapping[str, Recipe], requested: Recipe) -> Recipe:
    """Return the stored recipe of `arm`, with each limit that is higher in `requested`. None is the highest limit."""
    recipe = stored_recipes[arm]
    for limit in EXTENDABLE_LIMITS:
        requested_limit = getattr(requested.stop, limit)
        if (requested_limit or math.inf) <= (getattr(recipe.stop, limit) or math.inf):
            continue
        if limit in recipe.schedule_limits:
            raise InputError(
                f"the arm {arm} cannot be extended: its {recipe.optimizer.decay} decay of the learning rate depends on "
                f"stop.{limit}, so a longer run would have differed from its first step. Add an arm with "
                f"init_from: {arm}. An arm with optimizer.decay_steps can be extended"
            )
        child_arms = [name for name, child in stored_recipes.items() if child.initial_weights.arm == arm]
        if child_arms:
            raise InputError(
                f"the arm {arm} cannot be extended, since {child_arms[0]} starts from its final weights. "
                f"Raise the limits of the last stage only, or add an arm with init_from: {arm}"
            )
        recipe = replace_setting(recipe, f"stop.{limit}", requested_limit)
    return recipe


def _validate_same_suite(stored: StoredState) -> None:
    if stored.scored_models and stored.manifest.suite_sha256 not in (None, stored.suite_sha256):
        raise InputError(
            f"the tables of {stored.manifest.scoring.suite} have changed since {stored.directory.root} was scored on "
            "them. Restore them, or remove the study's _baselines and its runs' scores.csv files to score again"
        )


def _update_manifest(study: Study, stored: StoredState) -> StudyManifest:
    # A tuning round lists only the trials that continue, which does not drop the others.
    is_dropped = stored.directory.is_scored
    arms = {arm: record.model_copy(update={"dropped": is_dropped}) for arm, record in stored.manifest.arms.items()}
    for arm, recipe in study.arms.items():
        record = arms.get(arm)
        stored_seeds = record.seeds if record else ()
        arms[arm] = ArmRecord(
            recipe=recipe,
            seeds=tuple(sorted({*stored_seeds, *study.settings.seeds})),
            search=study.searches.get(arm),
            winner=record.winner if record else None,
        )
    manifest = stored.manifest.model_copy(
        update={
            "arms": arms,
            "scoring": study.settings.scoring,
            "suite_sha256": stored.suite_sha256,
            "verdict": study.settings.verdict,
        }
    )
    return _add_contrast(manifest, study.settings.contrast, stored.scored_models)


def _add_contrast(manifest: StudyManifest, contrast: Contrast | None, scored_models: frozenset[str]) -> StudyManifest:
    """Store `contrast` only if it is named before its outcome is known, so that the results cannot select it."""
    if contrast is None or contrast in (manifest.contrast, *manifest.later_contrasts):
        return manifest
    if manifest.primary_contrast is not None or {contrast.a, contrast.b} <= scored_models:
        return manifest
    if manifest.contrast is None:
        return manifest.model_copy(update={"contrast": contrast})
    return manifest.model_copy(update={"later_contrasts": (*manifest.later_contrasts, contrast)})
