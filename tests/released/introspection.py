"""Describes Python objects and commands as JSON values, for the recorder and the test of the public surface."""

import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any


def describe_parameters(function: Any) -> list[dict[str, str]]:
    """Return the name and kind of each parameter, and the `repr` of its default if it has one."""
    descriptions = []
    for parameter in inspect.signature(function).parameters.values():
        description = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            description["default"] = repr(parameter.default)
        descriptions.append(description)
    return descriptions


def list_fields(cls: type) -> list[str]:
    """Return the fields of a dataclass, which need not be attributes of the class itself."""
    return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def list_command_flags(get_help: Callable[[list[str]], str], command: list[str]) -> dict[str, list[str]]:
    """Return the flags that `--help` lists for `command` and for each command below it."""
    sections = re.split(r"^(\w+):$", get_help(command), flags=re.MULTILINE)
    bodies = dict(zip(sections[1::2], sections[2::2], strict=True))
    option_terms = re.findall(r"^  (-\S+(?:(?:, | / )-\S+)*)", bodies["Options"], re.MULTILINE)
    flags = {" ".join(["tabjepa", *command]): re.findall(r"-[\w-]+", " ".join(option_terms))}
    for name in re.findall(r"^  (\S+)", bodies.get("Commands", ""), re.MULTILINE):
        flags |= list_command_flags(get_help, [*command, name])
    return flags
