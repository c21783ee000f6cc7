"""The names, signatures, study keys, commands and flags of the release are all still there. Additions are allowed."""

import json
import pkgutil

import numpy as np
import pandas as pd
import pytest

import tabjepa
from tests.released.introspection import describe_parameters, list_command_flags, list_fields
from tests.released.support import FIXTURE_DIRECTORY
from tests.support.helpers import run_cli

SURFACE = json.loads((FIXTURE_DIRECTORY / "02389b7" / "public-surface.json").read_text())
POSITIONAL_KINDS = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def assert_accepts_released_calls(function, released_parameters):
    """Each released parameter keeps its name, default and position, and no new one is required."""
    parameters = describe_parameters(function)
    parameters_by_name = {parameter["name"]: parameter for parameter in parameters}
    for index, released in enumerate(released_parameters):
        assert released["name"] in parameters_by_name, function
        current = parameters_by_name.pop(released["name"])
        if "default" in released:
            assert current.get("default") == released["default"], (function, current)
        if released["kind"] in POSITIONAL_KINDS:
            assert (parameters.index(current), current["kind"]) == (index, released["kind"]), (function, current)
    for added in parameters_by_name.values():
        assert "default" in added or added["kind"].startswith("VAR_"), (function, added)


@pytest.mark.parametrize("path", SURFACE["objects"])
def test_object_keeps_import_path_members_and_signatures(path):
    released = SURFACE["objects"][path]
    target = pkgutil.resolve_name(path)
    if "bases" in released:
        assert set(released["bases"]) <= {base.__name__ for base in target.__mro__}
    if "parameters" in released:
        assert_accepts_released_calls(target, released["parameters"])
    for name, parameters in released["members"].items():
        assert hasattr(target, name) or name in list_fields(target)
        if parameters is not None:
            assert_accepts_released_calls(getattr(target, name), parameters)


@pytest.mark.parametrize("class_name", SURFACE["fitted_attributes"])
def test_estimator_keeps_fitted_attributes(class_name):
    estimator = getattr(tabjepa, class_name)().fit(pd.DataFrame({"x": np.arange(12.0)}), np.arange(12) % 2)
    assert [name for name in SURFACE["fitted_attributes"][class_name] if not hasattr(estimator, name)] == []


def test_bundled_studies_keep_their_names():
    """A study has to be found before its unknown key is reported, which is much faster than planning it."""
    errors = {name: run_cli("plan", name, "--set", "unknown_key=1").stderr for name in SURFACE["bundled_studies"]}
    assert [name for name, error in errors.items() if "unknown_key" not in error] == []
    assert "unknown_key" not in run_cli("plan", "no-such-study", "--set", "unknown_key=1").stderr


def test_every_study_key_is_accepted():
    result = run_cli("plan", FIXTURE_DIRECTORY / "every-key.yaml")
    assert result.exit_code == 0, result.stderr


def test_commands_keep_their_flags():
    flags = list_command_flags(lambda command: run_cli(*command, "--help").stdout, [])
    for command, released_flags in SURFACE["commands"].items():
        assert command in flags
        assert set(released_flags) <= set(flags[command]), command
