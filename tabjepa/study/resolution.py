"""The settings of an arm that depend on something else: on the weights that it starts from, or on the other arms."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tabjepa.errors import InputError
from tabjepa.model.checkpoint_config import (
    CONFIG_FILE_NAME,
    locate_checkpoint,
    read_checkpoint_config,
    register_checkpoint_code,
)
from tabjepa.model.settings import ModelSettings
from tabjepa.study.trees import Tree, flatten_tree, merge_trees, replace_setting
from tabjepa.study.validation import validate_settings
from tabjepa.training.recipe import TARGET_COLUMN_PREFIX, ProbeSettings, Recipe, StageSettings

# The keys that are derived when a study does not set them. A study directory keeps the values that it first stored.
DERIVABLE_KEYS = ("validation.prior", "validation.support", "stop.metric")


class ResolvedValues(NamedTuple):
    """The values of a recipe after its initial weights are resolved.

    Attributes:
        values: The recipe's values, which are not yet validated.
        probe_keys: The dotted keys of the model that were changed to make it a probe's.
    """

    values: Tree
    probe_keys: frozenset[str] = frozenset()


def resolve_initial_weights(
    arm: str, values: Tree, arm_overrides: Tree, previous_arms: Mapping[str, Recipe]
) -> ResolvedValues:
    """Give a probe or a later stage the model of the weights that it starts from.

    For an arm that starts from a checkpoint, this reads the checkpoint's configuration and may download it.

    Args:
        arm: The name of the arm.
        values: All values of its recipe.
        arm_overrides: The values that the arm itself sets.
        previous_arms: The recipes of the arms that are listed before it.
    """
    values = _expand_init_from(arm, values, previous_arms)
    probe = validate_settings(ProbeSettings, values.get("probe", {}), f" (in the probe of the arm {arm})")
    stage = validate_settings(StageSettings, values.get("init_from") or {}, f" (in init_from of the arm {arm})")
    if probe.is_set and stage.is_set:
        raise InputError(
            f"arms.{arm} sets both probe and init_from. A probe trains a new head, and a stage trains all weights"
        )
    values = values | {"init_from": stage.model_dump()}
    section = "probe" if probe.is_set else "init_from"
    initial_weights = probe if probe.is_set else stage

    if initial_weights.checkpoint:
        checkpoint_directory = locate_checkpoint(initial_weights.checkpoint)
        config = read_checkpoint_config(checkpoint_directory)
        register_checkpoint_code(checkpoint_directory, config.model, initial_weights.trust_code)
        model = config.model
        parent_stage_index = config.training.get("recipe", {}).get("init_from", {}).get("earlier", 0)
        values = merge_trees(values, {section: {"sha256": config.weights_sha256}})
    elif not initial_weights.arm:
        return ResolvedValues(values)
    elif initial_weights.arm in previous_arms:
        model = previous_arms[initial_weights.arm].model
        parent_stage_index = previous_arms[initial_weights.arm].init_from.earlier
    else:
        raise InputError(
            f"arms.{arm}.{section}.arm is {initial_weights.arm!r}, which is not an arm listed before {arm}"
        )

    if stage.is_set:
        values = merge_trees(values, {"init_from": {"earlier": parent_stage_index + 1}})
        return ResolvedValues(values | {"model": _inherit_stage_model(model, values, arm_overrides)})
    if "model" in arm_overrides:
        raise InputError(f"arms.{arm} is a probe, which inherits its model. Remove arms.{arm}.model")
    probe_model = model.to_probe_settings()
    probe_keys = frozenset(f"model.{name}" for name, value in probe_model if value != getattr(model, name))
    return ResolvedValues(values | {"model": probe_model.model_dump()}, probe_keys)


def _expand_init_from(arm: str, values: Tree, previous_arms: Collection[str]) -> Tree:
    """Expand the short form `init_from: NAME`, which names an arm or a checkpoint."""
    name = values.get("init_from")
    if not isinstance(name, str):
        return values
    if name in previous_arms:
        return values | {"init_from": {"arm": name}}
    if (locate_checkpoint(name) / CONFIG_FILE_NAME).exists():
        return values | {"init_from": {"checkpoint": name}}
    raise InputError(f"arms.{arm}.init_from is {name!r}: neither an arm listed before {arm} nor a checkpoint")


def _inherit_stage_model(parent_model: ModelSettings, values: Tree, arm_overrides: Tree) -> Any:
    """Return `parent_model` with the arm's overrides, and without a predictor that nothing would train or read."""
    model_overrides = arm_overrides.get("model", {})
    if not isinstance(model_overrides, dict):
        return model_overrides  # Validation reports it.
    objective = values.get("objective")
    trains_predictor = isinstance(objective, dict) and objective.get("latent_weight")
    inherited = parent_model.model_dump()
    if not trains_predictor and parent_model.head_reads != "predictor":
        inherited["predictor_layers"] = 0
    return merge_trees(inherited, model_overrides)


def find_unset_derivable_keys(values: Tree) -> frozenset[str]:
    """Return the `DERIVABLE_KEYS` that `values` leaves out."""
    set_keys = flatten_tree(values)
    return frozenset(key for key in DERIVABLE_KEYS if not any(set_key.startswith(key) for set_key in set_keys))


def apply_derived_settings(recipe: Recipe, keys: Collection[str], reference: Recipe, max_classes: int) -> Recipe:
    """Return `recipe`, validated on the same tables as `reference` and stopped by a metric of a task that it trains.

    Args:
        recipe: The recipe of one arm.
        keys: The dotted keys to derive. Those that are not among `DERIVABLE_KEYS` are ignored.
        reference: The recipe of the study's first arm.
        max_classes: The largest number of classes that the validation tables may have.
    """
    prior = reference.validation_prior
    prior = prior.model_copy(update={"max_classes": min(prior.max_classes, max_classes)})
    support = reference.validation_support
    policy_names = {getattr(policy, "name", policy) for policy in recipe.masking.policies}
    derived_values = {
        # None means the arm's own value, so that its fingerprint does not depend on its being in a study.
        "validation.prior": None if prior == recipe.prior else prior,
        "validation.support": None if support == recipe.model.support else support,
        "stop.metric": f"{TARGET_COLUMN_PREFIX}value_mse" if policy_names == {"target"} else "value_mse",
    }
    for key, value in derived_values.items():
        if key in keys:
            recipe = replace_setting(recipe, key, value)
    return recipe
