"""Upgrades the attributes of an estimator that was pickled before pickles had a format version.

When this runs, the import hook has already resolved each class name, so the objects have their current classes and
their former attributes.
"""

import functools
from typing import Any

from pydantic import BaseModel
from torch import nn

from tabjepa.inference.imputers import ColumnwiseImputer, Imputer, MixedTypeImputer
from tabjepa.migrations.pickle_table import MIGRATIONS_BY_CLASS
from tabjepa.model.settings import ALLOW_IGNORED_KEYS, ModelSettings

# It matches both the package and the modules of custom components.
PACKAGE_PREFIX = "tabjepa"


class StoredSettings:
    """Holds the fields of pickled pydantic settings whose class no longer exists, without validating them."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take the fields from pydantic's state."""
        vars(self).update(state["__dict__"])


def upgrade_estimator_attributes(attributes: dict[str, Any], estimator_class: type) -> dict[str, Any]:
    """Return an unpickled estimator's attributes in their current form. The objects in them are upgraded in place.

    Of `network_`, only the settings, the weights and the tree of submodules are valid afterwards. The caller builds a
    new network from those.
    """
    attributes = dict(attributes)
    if "network_" in attributes:
        network = attributes["network_"]
        network.settings = ModelSettings.model_validate(_dump_settings(network.settings), context=ALLOW_IGNORED_KEYS)
    if "_fill" in attributes:
        attributes["_fill"] = _upgrade_imputer(attributes["_fill"])
    _upgrade_attributes(attributes, estimator_class)
    _upgrade_object_graph(attributes, visited_ids=set())
    return attributes


def _dump_settings(value: Any) -> Any:
    if isinstance(value, BaseModel | StoredSettings):
        return {name: _dump_settings(field) for name, field in vars(value).items()}
    return value


def _upgrade_imputer(imputer: Any) -> Imputer:
    """Convert a `StoredColumnwiseImputer`, or a partial of its `of_categories` with the imputer of numbers."""
    if isinstance(imputer, functools.partial):
        bound_method: Any = imputer.func
        (numeric_imputer,) = imputer.args
        return MixedTypeImputer(numeric_imputer, _upgrade_columnwise_imputer(bound_method.__self__))
    return _upgrade_columnwise_imputer(imputer)


def _upgrade_columnwise_imputer(imputer: Any) -> ColumnwiseImputer:
    imputer.__class__ = ColumnwiseImputer
    return imputer


def _upgrade_object_graph(value: Any, visited_ids: set[int]) -> None:
    """Upgrade each instance of tabjepa's classes that can be reached from `value`, except the network's modules."""
    if id(value) in visited_ids or isinstance(value, nn.Module):
        return
    if isinstance(value, dict):
        children = list(value.values())
    elif isinstance(value, list | tuple):
        children = list(value)
    elif any(base.__module__.startswith(PACKAGE_PREFIX) for base in type(value).__mro__):
        _upgrade_attributes(vars(value), type(value))
        children = list(vars(value).values())
    else:
        return
    visited_ids.add(id(value))
    for child in children:
        _upgrade_object_graph(child, visited_ids)


def _upgrade_attributes(attributes: dict[str, Any], instance_class: type) -> None:
    """Apply the migration of `instance_class` and of each of its bases. Current attributes are left unchanged."""
    for base in instance_class.__mro__:
        migration = MIGRATIONS_BY_CLASS.get(f"{base.__module__}:{base.__qualname__}")
        if migration is None:
            continue
        for name in migration.removed:
            attributes.pop(name, None)
        for former_name, name in migration.renamed.items():
            if former_name in attributes:
                attributes[name] = attributes.pop(former_name)
        for name, default in migration.added.items():
            attributes.setdefault(name, default)
