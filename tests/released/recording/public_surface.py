"""Records the public surface of 02389b7. Runs with that release's package on the path, and may use its internals."""

import inspect
import json
import pkgutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from tabjepa.training.settings import Recipe

import tabjepa.text
from tabjepa.study.files import BUNDLED
from tabjepa.study.settings import StudySettings, flatten
from tests.released.introspection import describe_parameters, list_command_flags, list_fields
from tests.released.observations import FITTED_ATTRIBUTES
from tests.released.recording.commands import run_command

EVERY_KEY_STUDY = Path(__file__).parents[1] / "every-key.yaml"
# For None, every member without a leading underscore that tabjepa defines is public.
PUBLIC_MEMBERS: dict[str, list[str] | None] = {
    "tabjepa:TabJEPAClassifier": ["fit", "predict", "predict_proba", "embed"],
    "tabjepa:TabJEPARegressor": ["fit", "predict", "predict_quantiles", "predict_interval", "embed"],
    "tabjepa:TabJEPAImputer": ["fit", "transform", "embed"],
    "tabjepa:TableNetwork": None,
    "tabjepa.model.interface:TableNetwork": [],
    "tabjepa.model.interface:Reading": None,
    "tabjepa.model.inputs:Cells": None,
    "tabjepa.model.inputs:Scale": None,
    "tabjepa.model.bins:Bins": None,
    "tabjepa.model.context:Context": None,
    "tabjepa.model.transformer.blocks:Attention": ["forward"],
    "tabjepa.prior.table:takes_limits": [],
    "tabjepa:InputError": [],
    "tabjepa.errors:ReadingWarning": [],
} | {f"tabjepa.text:{name}": ["fit", "transform"] for name in tabjepa.text.__all__}
PUBLIC_BASES = ("BaseEstimator", "Module", "ValueError", "UserWarning", "Warning", "tuple")
# Resolved when a study is loaded, so that a file has no reason to set them. The stored study directories hold them.
FILLED_IN_KEYS = ("sha256", "earlier")


def describe_object(path: str, member_names: list[str] | None) -> dict[str, Any]:
    target = pkgutil.resolve_name(path)
    if member_names is None:
        member_names = [name for name in dict.fromkeys([*list_fields(target), *vars(target)]) if name[0] != "_"]
    description: dict[str, Any] = {"members": {}}
    if inspect.isclass(target):
        description["bases"] = [base.__name__ for base in target.__mro__ if base.__name__ in PUBLIC_BASES]
    if not (inspect.isclass(target) and issubclass(target, BaseException)):
        description["parameters"] = describe_parameters(target)
    for name in member_names:
        member = getattr(target, name, None)
        description["members"][name] = describe_parameters(member) if inspect.isroutine(member) else None
    return description


def list_fitted_attributes() -> dict[str, list[str]]:
    X = pd.DataFrame({"x": np.arange(12.0)})
    attributes = {}
    for name in ("TabJEPAClassifier", "TabJEPARegressor", "TabJEPAImputer"):
        estimator = getattr(tabjepa, name)().fit(X, np.arange(12) % 2)
        attributes[name] = [key for key in (*FITTED_ATTRIBUTES, "text_trials_") if hasattr(estimator, key)]
    return attributes


def validate_every_key_study() -> None:
    """Raise unless this release accepts `every-key.yaml`, and that file sets each of its settings."""
    run_command("plan", EVERY_KEY_STUDY)
    study = yaml.safe_load(EVERY_KEY_STUDY.read_text())
    written_keys = {key for section in (study, *study["arms"].values()) for key in flatten(section)}
    for key in flatten(StudySettings(name="keys").model_dump() | Recipe().model_dump()):
        is_written = any(f"{written}.".startswith(f"{key}.") for written in written_keys)
        if not (is_written or key.endswith(FILLED_IN_KEYS)):
            raise RuntimeError(f"{EVERY_KEY_STUDY.name} does not set {key}")


def main() -> None:
    """Takes the commit, and the path of the JSON file to write."""
    validate_every_key_study()
    surface = {
        "objects": {path: describe_object(path, member_names) for path, member_names in PUBLIC_MEMBERS.items()},
        "fitted_attributes": list_fitted_attributes(),
        "bundled_studies": sorted(str(path.relative_to(BUNDLED).with_suffix("")) for path in BUNDLED.rglob("*.yaml")),
        "commands": list_command_flags(lambda command: run_command(*command, "--help"), []),
    }
    Path(sys.argv[2]).write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    main()
