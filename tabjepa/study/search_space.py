"""Search spaces and grids, which expand lists and ranges of settings into trials and arms."""

import itertools
import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, JsonValue, model_validator

from tabjepa.components.spec import parse_exponent_numbers
from tabjepa.errors import InputError
from tabjepa.settings import Integer, Number, Seed, Settings
from tabjepa.study.trees import Tree, merge_trees, unflatten_tree

# All trials must share these sections to be comparable, or else the section does not affect the weights.
UNSEARCHABLE_SECTIONS = ("stop", "validation", "probe", "init_from", "checkpoints", "compute")
MAX_TRIAL_COUNT = 256
# The random combinations that are drawn for each trial, to replace duplicates.
REPLACEMENT_DRAWS_PER_TRIAL = 16


class TuningSettings(Settings):
    """The budget of each arm that has a `search`.

    Attributes:
        trials: The maximum number of trials of each search.
        seed: The seed of the trials, and of the choice of their values. It must be neither 0 nor a seed of the study.
    """

    trials: Annotated[Integer, Field(ge=2, le=MAX_TRIAL_COUNT)] = 12
    seed: Seed = 1_000_000


class Range(Settings):
    """An interval of values to search. They are integers if both bounds are.

    Attributes:
        low: The smallest value.
        high: The largest value.
        log: Whether the values are evenly spaced on a logarithmic scale.
    """

    low: Integer | Number
    high: Integer | Number
    log: bool = False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low should be below high, and above 0 on a log scale")
        return self

    def generate_values(self, count: int) -> list[Any]:
        """Return `count` evenly spaced values, including both bounds. Those between have 4 significant digits."""
        values = np.geomspace(self.low, self.high, count) if self.log else np.linspace(self.low, self.high, count)
        is_integer = isinstance(self.low, int) and isinstance(self.high, int)
        interior = [round(value) if is_integer else float(f"{value:.4g}") for value in values[1:-1]]
        return [self.low, *interior, self.high]


class SearchSpace(TuningSettings):
    """The search of one arm.

    Attributes:
        lists: The values to choose from, by dotted key.
        ranges: The intervals to cover, by dotted key.
    """

    lists: dict[str, Annotated[list[JsonValue], Field(min_length=1)]]
    ranges: dict[str, Range]

    @cached_property
    def trial_values(self) -> list[dict[str, Any]]:
        """The values of each trial, by dotted key.

        These are all combinations if they fit in the budget, or else a Latin hypercube that includes both bounds of
        each range.
        """
        if not self.ranges and math.prod(map(len, self.lists.values())) <= self.trials:
            combinations = itertools.product(*self.lists.values())
            return [dict(zip(self.lists, combination, strict=True)) for combination in combinations]

        rng = np.random.default_rng(self.seed)
        candidates = self._sample_latin_hypercube(rng)
        if not self.ranges:
            # Lists that are paired at random can give a combination twice, so others are drawn to replace it.
            for _ in range(REPLACEMENT_DRAWS_PER_TRIAL * self.trials):
                candidates.append({key: choices[rng.integers(len(choices))] for key, choices in self.lists.items()})
        unique_candidates = {repr(candidate): candidate for candidate in candidates}
        return list(unique_candidates.values())[: self.trials]

    def _sample_latin_hypercube(self, rng: np.random.Generator) -> list[dict[str, Any]]:
        columns = {key: interval.generate_values(self.trials) for key, interval in self.ranges.items()}
        for key, choices in self.lists.items():
            indices = rng.permutation(max(self.trials, len(choices)))
            columns[key] = [choices[index % len(choices)] for index in indices]
        for key in list(columns)[1:]:
            columns[key] = [columns[key][index] for index in rng.permutation(len(columns[key]))]
        return [{key: column[index] for key, column in columns.items()} for index in range(self.trials)]

    def find_boundary_keys(self, trial_values: Mapping[str, Any]) -> list[str]:
        """Return the numeric keys at which `trial_values` is an extreme, so that the optimum may lie outside."""
        boundary_keys = []
        for key, value in trial_values.items():
            searched = [trial[key] for trial in self.trial_values]
            is_numeric = all(type(item) in (int, float) for item in searched)
            if is_numeric and len(set(searched)) > 2 and value in (min(searched), max(searched)):
                boundary_keys.append(key)
        return boundary_keys


def parse_dimensions(section: Any, section_key: str, prefix: str = "") -> dict[str, Any]:
    """Return the lists and ranges of a `search` or `grid` section, by dotted key.

    Args:
        section: The section's content.
        section_key: The section's own key, for error messages.
        prefix: The path from the top of the section to `section`, in recursive calls.
    """
    is_range = isinstance(section, dict) and prefix and ("low" in section or "high" in section)
    if is_range or isinstance(section, list):
        return {prefix.rstrip("."): parse_exponent_numbers(section)}
    if not isinstance(section, dict):
        key = f"{section_key}.{prefix}".rstrip(".")
        raise InputError(f"{key} should be a list, or a range such as {{low: 1, high: 8}}")
    dimensions: dict[str, Any] = {}
    for key in sorted(section):
        if section[key] is not None:
            dimensions |= parse_dimensions(section[key], section_key, f"{prefix}{key}.")
    return dimensions


def split_search_dimensions(dimensions: Mapping[str, Any], section_key: str) -> Tree:
    """Return the `lists` and `ranges` of a `SearchSpace`, or raise InputError for a key that cannot be searched."""
    for key, dimension in dimensions.items():
        if key.partition(".")[0] in UNSEARCHABLE_SECTIONS:
            raise InputError(f"{section_key}.{key} cannot be searched, since all trials must share it")
        if re.search(r"\w:\w", repr(dimension)) and ".args." not in key:
            raise InputError(f"{section_key}.{key} lists custom components. Give each an arm, or use grid")
    lists = {key: dimension for key, dimension in dimensions.items() if isinstance(dimension, list)}
    ranges = {key: dimension for key, dimension in dimensions.items() if key not in lists}
    return {"lists": lists, "ranges": ranges}


def expand_grid(arm: str, overrides: Tree, grid: Any) -> dict[str, Tree]:
    """Return the overrides of one arm for each combination in `grid`, named after `arm` and the combination's values.

    An empty grid gives `arm` itself.
    """
    section_key = f"arms.{arm}.grid"
    dimensions = parse_dimensions(grid, section_key)
    for key, dimension in dimensions.items():
        if not isinstance(dimension, list) or not dimension:
            raise InputError(f"{section_key}.{key} should be a list of values")
    arm_count = math.prod(map(len, dimensions.values()))
    if arm_count > MAX_TRIAL_COUNT:
        raise InputError(f"{section_key} makes {arm_count} arms, and the limit is {MAX_TRIAL_COUNT}")

    arms = {}
    for combination in itertools.product(*dimensions.values()):
        name = "-".join([arm, *map(_format_name_suffix, combination)])
        arms[name] = merge_trees(overrides, unflatten_tree(dict(zip(dimensions, combination, strict=True))))
    if len(arms) < arm_count:
        raise InputError(f"{section_key} has values that would give two arms the same name")
    return arms


def _format_name_suffix(value: Any) -> str:
    """Return `value` in characters that an arm's name allows. Of `FILE.py:OBJECT`, only the object is kept."""
    return re.sub(r"[^A-Za-z0-9-]+", "_", str(value).rpartition(":")[2]).strip("_")
