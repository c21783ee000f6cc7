"""Reading study files, dictionaries and `--set` overrides into trees of settings, which are not yet validated."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from tabjepa.components.references import FILE_REFERENCE_PATTERN, split_references
from tabjepa.errors import InputError
from tabjepa.study.trees import Tree, merge_trees, nest_value

MAX_FILE_BYTES = 2**20
BUNDLED_STUDY_DIRECTORY = Path(__file__).parents[1] / "jobs"
DICTIONARY_DESCRIPTION = "the study dictionary"


def find_study_file(name: Path, directory: Path = Path()) -> Path:
    """Return the file `name` in `directory`, or else the bundled study of that name, such as `two-cores/control`."""
    for path in (directory / name, BUNDLED_STUDY_DIRECTORY / f"{name}.yaml"):
        if path.is_file():
            return path
    raise InputError(
        f"{directory / name}: no such study file. The bundled studies are {', '.join(list_bundled_studies())}"
    )


def list_bundled_studies() -> list[str]:
    """Return the names of the studies that are installed with the package."""
    paths = BUNDLED_STUDY_DIRECTORY.rglob("*.yaml")
    return sorted(str(path.relative_to(BUNDLED_STUDY_DIRECTORY).with_suffix("")) for path in paths)


def read_study_tree(source: Path | Tree, first_edition: bool = False) -> Tree:
    """Return the settings of a study, merged over those of all the files that it extends.

    Args:
        source: A study file, or a tree whose relative paths start at the working directory.
        first_edition: Whether to apply each file's `formerly` section, which holds the values of the first release.
    """
    return _read_with_parents(source, descendants=(), base_file=None, first_edition=first_edition)


def _read_with_parents(
    source: Path | Tree, descendants: tuple[Path, ...], base_file: Path | None, first_edition: bool
) -> Tree:
    """Follow the `extends` chain from `source`. `base_file` replaces the file at the root of that chain."""
    if isinstance(source, Path):
        if source.resolve() in descendants:
            raise InputError(f"{source} extends itself")
        tree = _read_study_file(source)
        directory = source.parent
        chain = (*descendants, source.resolve())
    else:
        tree = dict(source)
        directory = Path()
        chain = descendants

    first_edition_values = tree.pop("formerly", None)
    if first_edition and isinstance(first_edition_values, dict):
        tree = merge_trees(tree, first_edition_values)
    tree = resolve_relative_paths(tree, directory)

    parent_name = tree.pop("extends", None)
    base_name = tree.pop("base", None)
    if parent_name is None:
        if base_name is not None:
            raise InputError(f"{describe_source(source)} sets `base` without `extends`")
        if base_file is None:
            return tree
        return _read_with_parents(base_file, descendants, None, first_edition)

    if base_file is None and base_name is not None:
        base_file = find_study_file(Path(str(base_name)), directory)
    parent_file = find_study_file(Path(str(parent_name)), directory)
    inherited = _read_with_parents(parent_file, chain, base_file, first_edition)
    inherited.pop("name", None)
    return merge_trees(inherited, tree)


def _read_study_file(path: Path) -> Tree:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB for a study file")
    tree = _parse_yaml(path.read_bytes(), str(path), _StudyLoader)
    if not isinstance(tree, dict):
        raise InputError(f"{path} should hold keys and values, such as `seeds: [0]`")
    return tree


def describe_source(source: Path | Tree) -> str:
    """Return how messages refer to a study file or dictionary."""
    return str(source) if isinstance(source, Path) else DICTIONARY_DESCRIPTION


def normalize_python_value(value: Any, expand_dotted_keys: bool = True) -> Any:
    """Return a copy of `value` with the types and the nesting that the equivalent study file would have."""
    if isinstance(value, Mapping):
        section: Tree = {}
        for key, item in value.items():
            if expand_dotted_keys:
                item = normalize_python_value(item, expand_dotted_keys=not _is_inside_args(str(key)))
                section = merge_trees(section, nest_value(str(key), item))
            else:
                section[key] = normalize_python_value(item, expand_dotted_keys=False)
        return section
    if isinstance(value, list | tuple | range):
        return [normalize_python_value(item, expand_dotted_keys) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def resolve_relative_paths(value: Any, directory: Path) -> Any:
    """Prefix `directory` to each component file and table directory in `value`, so that they survive any merge."""
    if isinstance(value, dict):
        section = {
            key: item if key == "args" else resolve_relative_paths(item, directory) for key, item in value.items()
        }
        if isinstance(section.get("folder"), str):
            section["folder"] = _join_path(directory, section["folder"])
        return section
    if isinstance(value, list):
        return [resolve_relative_paths(item, directory) for item in value]
    if isinstance(value, str) and re.search(r"\.py:\w", value):
        return ",".join(
            _join_path(directory, reference) if re.fullmatch(FILE_REFERENCE_PATTERN, reference) else reference
            for reference in split_references(value)
        )
    return value


def _join_path(directory: Path, path: str) -> str:
    return str(directory / Path(path).expanduser())


def parse_override(override: str) -> Tree:
    """Return the tree of one `--set KEY=VALUE`, whose key is dotted and whose value is YAML."""
    key, separator, value = override.partition("=")
    key = key.strip()
    if not separator or not key:
        raise InputError(f"--set takes KEY=VALUE, not {override!r}")
    loader = yaml.SafeLoader if _is_inside_args(key) else _StudyLoader
    return nest_value(key, _parse_yaml(value, f"--set {key}", loader))


def _is_inside_args(dotted_key: str) -> bool:
    """Return whether the value at `dotted_key` is passed to a component, so that dots in its keys are literal."""
    return dotted_key == "args" or "args" in dotted_key.split(".")[1:]


class _StudyLoader(yaml.SafeLoader):
    """A YAML loader that reads keys as strings, expands dotted keys, and rejects duplicate keys."""

    def construct_section(self, node: yaml.MappingNode) -> Tree:
        seen_keys = []
        for key, _ in node.value:
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
            seen_keys.append(key.value)
        self.flatten_mapping(node)
        section: Tree = {}
        for key, value in node.value:
            dotted_key = str(key.value)
            loader = yaml.SafeLoader("") if _is_inside_args(dotted_key) else self
            section = merge_trees(section, nest_value(dotted_key, loader.construct_object(value, deep=True)))
        return section


_StudyLoader.add_constructor("tag:yaml.org,2002:map", _StudyLoader.construct_section)


def _parse_yaml(content: bytes | str, description: str, loader: type[yaml.SafeLoader]) -> Any:
    try:
        return yaml.load(content, loader)
    except yaml.YAMLError as error:
        raise InputError(f"{description} is not valid YAML: {error}") from None
