"""Operations on nested dictionaries of settings, and on dotted keys such as `stop.max_steps`."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from pydantic import BaseModel

Tree = dict[str, Any]

# These keys configure one component, and do not apply to another one that replaces it.
COMPONENT_SPECIFIC_KEYS = ("args", "sha256", "folder", "target")


def merge_trees(base: Tree, overrides: Tree) -> Tree:
    """Return `base` with `overrides` merged into it recursively.

    A section whose `name` is overridden with another value loses its `COMPONENT_SPECIFIC_KEYS`.
    """
    merged = dict(base)
    if "name" in base and "name" in overrides and base["name"] != overrides["name"]:
        merged = {key: value for key, value in base.items() if key not in COMPONENT_SPECIFIC_KEYS}
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merge_trees(merged[key], value)
        else:
            merged[key] = value
    return merged


def nest_value(dotted_key: str, value: Any) -> Tree:
    """Return the tree that holds only `value` at `dotted_key`, such as `{"a": {"b": 1}}` for `"a.b"` and 1."""
    for name in reversed(dotted_key.split(".")):
        value = {name: value}
    return value


def flatten_tree(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `tree` by dotted key, with `prefix` before each key."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            leaves |= flatten_tree(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def unflatten_tree(leaves: Mapping[str, Any]) -> Tree:
    """Return the tree that holds each value of `leaves` at its dotted key."""
    tree: Tree = {}
    for dotted_key, value in leaves.items():
        tree = merge_trees(tree, nest_value(dotted_key, value))
    return tree


def get_setting(settings: BaseModel, dotted_key: str) -> Any:
    """Return the value of `settings` at `dotted_key`."""
    return reduce(getattr, dotted_key.split("."), settings)


def replace_setting[Model: BaseModel](settings: Model, dotted_key: str, value: Any) -> Model:
    """Return a copy of `settings` with `value` at `dotted_key`. The copy is not validated."""
    name, _, inner_key = dotted_key.partition(".")
    if inner_key:
        value = replace_setting(getattr(settings, name), inner_key, value)
    return settings.model_copy(update={name: value})
