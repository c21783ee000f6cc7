"""The `arms` section of a study: the names of the arms, `like`, and the inheritance of grids and searches."""

import logging
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from tabjepa.errors import InputError
from tabjepa.study.search_space import expand_grid, parse_dimensions
from tabjepa.study.trees import Tree, flatten_tree, merge_trees, unflatten_tree

# `\w` lacks the vowel signs of many scripts.
ARM_NAME_PATTERN = r"[^\W_](?:[\w-]|[^\x00-\xa0\s]){0,63}"
MAX_ARM_NAME_BYTES = 200
SPACE_SECTIONS = ("grid", "search")

logger = logging.getLogger(__name__)


def parse_arms(section: Any, source_description: str) -> dict[str, Tree]:
    """Return the overrides of each arm in an `arms` section, except the arms that are set to false.

    Raises:
        InputError: No arm is left, or an arm's name or overrides are invalid.
    """
    arms = {}
    if isinstance(section, dict):
        arms = {arm: overrides for arm, overrides in section.items() if overrides is not False}
    if not arms:
        raise InputError(
            f"{source_description} needs `arms`: a section with one entry per arm, such as `arms: {{ds: {{}}}}`"
        )
    for arm, overrides in arms.items():
        _validate_arm_name(_restore_dotted_name(arm, overrides))
        if not isinstance(overrides, dict | None):
            raise InputError(f"arms.{arm} should be a section of keys, not {overrides!r:.80}")
    _validate_distinct_names(arms)
    return {arm: overrides or {} for arm, overrides in arms.items()}


def _restore_dotted_name(arm: str, overrides: Any) -> str:
    """Return the name as it was written. `lr0.001` is parsed as `lr0` with the key `001`, which no setting has."""
    if isinstance(overrides, dict):
        for key in overrides:
            if key[:1].isdigit():
                return f"{arm}.{key}"
    return arm


def _validate_arm_name(arm: str) -> None:
    if not (re.fullmatch(ARM_NAME_PATTERN, arm) and arm.isprintable() and len(arm.encode()) <= MAX_ARM_NAME_BYTES):
        raise InputError(f"the arm name {arm!r} is used as a directory name, so use up to 64 letters, digits, - and _")


def _validate_distinct_names(arms: Collection[str]) -> None:
    """Reject names that some file systems would map to one directory."""
    if len({unicodedata.normalize("NFKC", arm).casefold() for arm in arms}) < len(arms):
        raise InputError(f"arm names must differ by more than letter case: {', '.join(arms)}")


def resolve_like(arm: str, arms: Mapping[str, Tree], descendants: tuple[str, ...] = ()) -> Tree:
    """Return the overrides of `arm`, merged over those of the arm that its `like` names."""
    overrides = dict(arms[arm])
    template = overrides.pop("like", None)
    if template is None:
        return overrides
    chain = (*descendants, arm)
    if not isinstance(template, str) or template not in arms or template in chain:
        raise InputError(f"arms.{arm}.like should name another arm that is not itself like {arm}, not {template!r}")
    return merge_trees(resolve_like(template, arms, chain), overrides)


def expand_arms(arms: Mapping[str, Tree], study_tree: Tree) -> dict[str, Tree]:
    """Replace each arm that has a grid with one arm per combination, and give every arm a `search` section.

    Args:
        arms: The overrides of each arm.
        study_tree: The study's top-level values, whose `grid` and `search` the arms inherit.
    """
    study_spaces = {section: parse_dimensions(study_tree.get(section) or {}, section) for section in SPACE_SECTIONS}
    expanded_arms: dict[str, Tree] = {}
    for arm, overrides in arms.items():
        overrides = _inherit_spaces(arm, overrides, study_spaces)
        grid = overrides.pop("grid")
        for name, grid_overrides in expand_grid(arm, overrides, grid).items():
            _validate_arm_name(name)
            if name in expanded_arms:
                raise InputError(f"a grid makes the arm {name}, but another arm has that name")
            expanded_arms[name] = grid_overrides
    _validate_distinct_names(expanded_arms)
    return expanded_arms


def _inherit_spaces(arm: str, overrides: Tree, study_spaces: Mapping[str, Tree]) -> Tree:
    """Add the dimensions of the study's grid and search, for the keys that the arm does not set or vary itself."""
    fixed_keys = flatten_tree({key: value for key, value in overrides.items() if key not in SPACE_SECTIONS}).keys()
    arm_keys = set(fixed_keys)
    for section in SPACE_SECTIONS:
        arm_keys.update(parse_dimensions(overrides.get(section) or {}, f"arms.{arm}.{section}"))

    spaces = {}
    for section, dimensions in study_spaces.items():
        for key in sorted(dimensions.keys() & fixed_keys):
            logger.warning("the arm %s overrides %s, so the study's %s does not vary it there", arm, key, section)
        inherited = unflatten_tree({key: dimension for key, dimension in dimensions.items() if key not in arm_keys})
        spaces[section] = merge_trees({section: inherited}, overrides)[section] or {}

    shared_keys = parse_dimensions(spaces["grid"], "grid").keys() & parse_dimensions(spaces["search"], "search").keys()
    if shared_keys:
        raise InputError(f"{min(shared_keys)} is in both the grid and the search of the arm {arm}. Remove it from one")
    return overrides | spaces
