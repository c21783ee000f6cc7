"""Loading a study from a dictionary, a file or the name of a bundled study."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabjepa.components.spec import resolve_components
from tabjepa.errors import InputError
from tabjepa.study.arms import SPACE_SECTIONS, expand_arms, parse_arms, resolve_like
from tabjepa.study.files import (
    describe_source,
    find_study_file,
    normalize_python_value,
    parse_override,
    read_study_tree,
    resolve_relative_paths,
)
from tabjepa.study.resolution import apply_derived_settings, find_unset_derivable_keys, resolve_initial_weights
from tabjepa.study.search_space import SearchSpace, parse_dimensions, split_search_dimensions
from tabjepa.study.settings import MAX_RUN_COUNT, StudySettings
from tabjepa.study.specification import Study, StudySource
from tabjepa.study.trees import Tree, flatten_tree, merge_trees, unflatten_tree
from tabjepa.study.validation import validate_settings
from tabjepa.training.recipe import Recipe

DEFAULT_STUDY_NAME = "study"

logger = logging.getLogger(__name__)


def load_study(
    source: Mapping[str, Any] | str | os.PathLike[str], overrides: Sequence[str] = (), *, first_edition: bool = False
) -> Study:
    """Load and validate a study, and resolve its components.

    Resolution reads the source files of custom components, the real tables of the prior `tables`, and the checkpoints
    that arms start from. It runs no custom code.

    Args:
        source: A dictionary with the keys of a study file, the path of a study file, or the name of a bundled study.
            Relative paths start at the file's directory, or for a dictionary at the working directory.
        overrides: Strings of the form `KEY=VALUE`, with a dotted key and a YAML value, as `--set` takes them.
        first_edition: Whether bundled studies have the values of the first release, as its study directories need.

    Returns:
        The study, which no study directory has been consulted for.

    Raises:
        InputError: The study cannot be found or is invalid. The message names the key.
    """
    if isinstance(overrides, str):
        raise InputError(f"overrides should be a list of KEY=VALUE strings, such as [{overrides!r}]")
    content: Path | Tree
    if isinstance(source, Mapping):
        content = normalize_python_value(source)
        default_name = DEFAULT_STUDY_NAME
        base_directory = Path()
    else:
        content = find_study_file(Path(source))
        default_name = content.stem
        base_directory = content.parent

    tree = {"name": default_name} | read_study_tree(content, first_edition)
    override_trees = [resolve_relative_paths(parse_override(override), base_directory) for override in overrides]
    layout = _split_study_tree(tree, override_trees, describe_source(content))
    settings = _load_study_settings(layout)
    return _load_arms(layout, settings, StudySource(content, tuple(overrides)))


class _StudyLayout(NamedTuple):
    """The values of a study before they are validated.

    Attributes:
        study_values: The values of `StudySettings`.
        common_values: The recipe values that all arms share.
        arms: The overrides of each arm, with `like` and grids expanded.
        removed_arms: The arms that `--set` removed. A contrast may still name them.
        overridden_keys: The dotted keys that `--set` names.
    """

    study_values: Tree
    common_values: Tree
    arms: dict[str, Tree]
    removed_arms: set[str]
    overridden_keys: set[str]


def _split_study_tree(tree: Tree, override_trees: Sequence[Tree], source_description: str) -> _StudyLayout:
    original_arms = parse_arms(tree.get("arms"), source_description)
    for override_tree in override_trees:
        tree = merge_trees(tree, override_tree)
    arms = parse_arms(tree["arms"], source_description)
    for arm in sorted(arms.keys() - original_arms.keys()):
        logger.warning("--set adds the arm %s to those of %s: %s", arm, source_description, ", ".join(original_arms))

    # An arm may be `like` one that `--set` removed.
    templates = original_arms | arms
    non_recipe_keys = {"arms", *SPACE_SECTIONS, *StudySettings.model_fields}
    return _StudyLayout(
        study_values={key: value for key, value in tree.items() if key in StudySettings.model_fields},
        common_values={key: value for key, value in tree.items() if key not in non_recipe_keys},
        arms=expand_arms({arm: resolve_like(arm, templates) for arm in arms}, tree),
        removed_arms=original_arms.keys() - arms.keys(),
        overridden_keys={key for override_tree in override_trees for key in flatten_tree(override_tree)},
    )


def _load_study_settings(layout: _StudyLayout) -> StudySettings:
    settings = validate_settings(StudySettings, layout.study_values)
    # An unknown top-level key is reported here, so that the message does not attribute it to the first arm.
    unknown_values = {key: value for key, value in layout.common_values.items() if key not in Recipe.model_fields}
    if unknown_values:
        validate_settings(Recipe, unknown_values)
    if settings.contrast is not None:
        unknown_arms = {settings.contrast.a, settings.contrast.b} - layout.arms.keys() - layout.removed_arms
        if unknown_arms:
            raise InputError(f"contrast names the arm {min(unknown_arms)}, but the arms are {', '.join(layout.arms)}")
    seed_count = max(len(settings.seeds), settings.verdict.most_seeds or 0)
    if len(layout.arms) * seed_count > MAX_RUN_COUNT:
        raise InputError(f"{len(layout.arms)} arms by {seed_count} seeds is above the limit of {MAX_RUN_COUNT} runs")
    return resolve_components(settings)


def _load_arms(layout: _StudyLayout, settings: StudySettings, source: StudySource) -> Study:
    recipes: dict[str, Recipe] = {}
    derived_keys: dict[str, frozenset[str]] = {}
    searches: dict[str, SearchSpace] = {}
    trials: dict[str, tuple[Recipe, ...]] = {}
    for arm, arm_section in layout.arms.items():
        overrides = {key: value for key, value in arm_section.items() if key != "search"}
        _validate_no_study_keys(arm, overrides)
        search = _load_search_space(arm, arm_section["search"], settings)
        if search is not None:
            searches[arm] = search

        # An arm without a search is loaded as one trial that changes nothing.
        trial_recipes = []
        for trial_values in search.trial_values if search else [{}]:
            recipe, derived_keys[arm] = _load_recipe(arm, layout.common_values, overrides, trial_values, recipes)
            _validate_worker_count(arm, recipe, settings.workers)
            _validate_inherited_model_is_fixed(arm, recipe, searches)
            trial_recipes.append(recipe)
        recipes[arm] = trial_recipes[0]
        if search is not None:
            trials[arm] = tuple(trial_recipes)
        _warn_of_ineffective_keys(arm, recipes[arm], flatten_tree(overrides).keys(), layout.overridden_keys)

    first_recipe = next(iter(recipes.values()))
    max_classes = min(recipe.model.max_classes for recipe in recipes.values())
    arms = {
        arm: apply_derived_settings(recipe, derived_keys[arm], first_recipe, max_classes)
        for arm, recipe in recipes.items()
    }
    return Study(settings, arms, derived_keys, searches, trials, source=source)


def _load_recipe(
    arm: str, common_values: Tree, overrides: Tree, trial_values: Tree, previous_arms: Mapping[str, Recipe]
) -> tuple[Recipe, frozenset[str]]:
    """Return the resolved recipe of an arm or of one of its trials, and the dotted keys that are derived in it."""
    trial_overrides = unflatten_tree(trial_values)
    values = _complete_validation_prior(merge_trees(common_values, overrides), common_values)
    values = merge_trees(values, trial_overrides)
    values, probe_keys = resolve_initial_weights(arm, values, merge_trees(overrides, trial_overrides), previous_arms)

    error_suffix = f" (in the arm {arm})"
    recipe = validate_settings(Recipe, values, error_suffix)
    try:
        recipe = resolve_components(recipe)
    except InputError as error:
        raise type(error)(f"{error}{error_suffix}") from None
    return recipe, find_unset_derivable_keys(values) | probe_keys


def _complete_validation_prior(values: Tree, common_values: Tree) -> Tree:
    """Merge `validation.prior` over the study's common prior, since it is written as changes to that."""
    validation = values.get("validation")
    common_prior = common_values.get("prior")
    if isinstance(validation, dict) and isinstance(validation.get("prior"), dict) and isinstance(common_prior, dict):
        return values | {"validation": validation | {"prior": merge_trees(common_prior, validation["prior"])}}
    return values


def _load_search_space(arm: str, section: Any, settings: StudySettings) -> SearchSpace | None:
    section_key = f"arms.{arm}.search"
    dimensions = parse_dimensions(section, section_key)
    if not dimensions:
        return None
    if settings.tuning.seed in (0, *settings.seeds):
        raise InputError(f"tuning.seed is {settings.tuning.seed}, but should be neither 0 nor one of the study's seeds")
    values = dict(settings.tuning) | split_search_dimensions(dimensions, section_key)
    return validate_settings(SearchSpace, values, f" (in the search of {arm})")


def _validate_no_study_keys(arm: str, overrides: Tree) -> None:
    for key in overrides:
        if key in StudySettings.model_fields:
            raise InputError(f"arms.{arm}.{key}: this key applies to the whole study. Move it to the top level")


def _validate_worker_count(arm: str, recipe: Recipe, worker_count: int) -> None:
    if worker_count > recipe.prior.batch_size:
        raise InputError(
            f"workers is {worker_count}, but a batch of the arm {arm} has only "
            f"{recipe.prior.batch_size} tables (prior.batch_size) to divide among them"
        )
    if worker_count > 1 and recipe.compute.gpu_share < 1:
        raise InputError(
            f"compute.gpu_share is below 1 in the arm {arm}, but {worker_count} workers need a full GPU each"
        )


def _validate_inherited_model_is_fixed(arm: str, recipe: Recipe, searches: Mapping[str, SearchSpace]) -> None:
    if not recipe.initial_weights.is_set:
        return
    for name in searches.keys() & {arm, recipe.initial_weights.arm}:
        if any(key.startswith("model.") for key in searches[name].trial_values[0]):
            raise InputError(f"{arm} starts from trained weights, so its model and theirs cannot be searched")


def _warn_of_ineffective_keys(arm: str, recipe: Recipe, arm_keys: Collection[str], overridden_keys: set[str]) -> None:
    """Warn of keys that a custom component does not receive, and of `--set` keys that the arm overrides."""
    unused_keys = []
    if recipe.optimizer.is_custom and "optimizer.betas" in arm_keys:
        unused_keys.append("optimizer.betas")
    if recipe.optimizer.is_custom and recipe.optimizer.weight_decay:
        unused_keys.append("optimizer.weight_decay")
    has_only_custom_policies = all(getattr(policy, "is_custom", False) for policy in recipe.masking.policies)
    if has_only_custom_policies and "masking.share" in arm_keys:
        unused_keys.append("masking.share")
    for key in unused_keys:
        logger.warning("%s is not passed to the custom component of the arm %s. Put it in its args", key, arm)
    for key in sorted(overridden_keys.intersection(arm_keys)):
        logger.warning("the arm %s overrides %s. To change it there, use --set arms.%s.%s", arm, key, arm, key)
