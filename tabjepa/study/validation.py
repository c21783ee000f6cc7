"""Validation of settings, with errors of one line that name the key."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

from pydantic import BaseModel, ValidationError

from tabjepa.errors import InputError
from tabjepa.model.settings import ALLOW_IGNORED_KEYS
from tabjepa.study.settings import StudySettings
from tabjepa.study.trees import Tree, flatten_tree
from tabjepa.training.recipe import Recipe

# The valid keys that are not leaves of the default settings.
STRUCTURAL_KEYS = (
    "arms",
    "extends",
    "base",
    "like",
    "contrast.a",
    "contrast.b",
    "contrast.metric",
    "prior.args",
    "model.args",
    "model.block.args",
    "optimizer.args",
    "objective.terms",
    "search",
    "grid",
)
# The weight of a match with only the last name of a dotted key, as when a key is written without its section.
LAST_NAME_MATCH_WEIGHT = 0.85
MESSAGES_BY_ERROR_TYPE = {"tuple_type": "should be a list, such as [1, 2]", "model_type": "should be a section of keys"}


def validate_settings[Model: BaseModel](settings_class: type[Model], values: Tree, error_suffix: str = "") -> Model:
    """Return `values` as an instance of `settings_class`. This reads no file, and resolves no component.

    Keys that the model's family ignores are accepted, since a stored arm may have them. Reconciliation rejects them in
    new arms.

    Raises:
        InputError: Some values are invalid. The message names each of their keys, and ends with `error_suffix`.
    """
    try:
        return settings_class.model_validate(values, context=ALLOW_IGNORED_KEYS)
    except ValidationError as error:
        # An invalid item also makes its list too short, so only the first error of each key is reported.
        messages: dict[str, str] = {}
        for details in error.errors():
            key = ".".join(name for name in details["loc"] if isinstance(name, str))
            if key not in messages:
                messages[key] = _format_error(key, details)
        raise InputError("; ".join(messages.values()) + error_suffix) from None


def _format_error(key: str, details: Mapping[str, Any]) -> str:
    value = details["input"]
    if details["type"] == "extra_forbidden":
        if isinstance(value, dict):
            key = next(iter(flatten_tree(value, f"{key}.")), key)
        return f"unknown key {key!r}; the nearest valid one is {_find_nearest_key(key)!r}"

    message = details["msg"].removeprefix("Value error, ").replace("Input should", "should")
    message = MESSAGES_BY_ERROR_TYPE.get(details["type"], message)
    if key:
        message = f"{key}: {message}"
    if not isinstance(value, dict):
        message += f", not {value!r:.80}"
    return message


def _find_nearest_key(unknown_key: str) -> str:
    def compute_similarity(valid_key: str) -> float:
        full_match = SequenceMatcher(None, unknown_key.lower(), valid_key).ratio()
        last_name_match = SequenceMatcher(None, unknown_key.lower(), valid_key.rpartition(".")[2]).ratio()
        return max(full_match, LAST_NAME_MATCH_WEIGHT * last_name_match)

    leaf_keys = flatten_tree(Recipe().model_dump() | StudySettings(name="study").model_dump())
    return max([*leaf_keys, *STRUCTURAL_KEYS], key=compute_similarity)
