"""An import hook that resolves the former names in pickled estimators and stored MLflow models.

`pickle` and MLflow import a module by its stored name and look up an attribute of it. The hook serves each module that
no longer exists, and adds the former names to each module that still does. It offers no other name.
"""

import functools
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from tabjepa.migrations.pickle_table import CURRENT_PATHS

FORMER_MODULES = {path.partition(":")[0] for path in CURRENT_PATHS}
FORMER_PACKAGES = {module.rpartition(".")[0] for module in FORMER_MODULES}


class FormerNameFinder(MetaPathFinder):
    """Finds the modules that `CURRENT_PATHS` names, and their packages."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return a spec with a `FormerNameLoader`, or None for a module that stored data does not name."""
        if name not in FORMER_MODULES and name not in FORMER_PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        # A removed package that has left its `__pycache__` behind is found, but has no loader.
        if spec is None or spec.loader is None:
            return ModuleSpec(name, FormerNameLoader(None), is_package=name in FORMER_PACKAGES)
        if name in FORMER_MODULES:
            spec.loader = FormerNameLoader(spec.loader)
        return spec


class FormerNameLoader(Loader):
    """Gives a module a `__getattr__` for its former names, then runs `source_loader` if the module still exists."""

    def __init__(self, source_loader: Loader | None) -> None:
        self.source_loader = source_loader

    def exec_module(self, module: ModuleType) -> None:
        """Initialize `module`. Afterwards it refers to its own loader, from which tools read its source."""
        vars(module)["__getattr__"] = functools.partial(resolve_former_name, module.__name__)
        if self.source_loader is not None and module.__spec__ is not None:
            module.__spec__.loader = self.source_loader
            module.__loader__ = self.source_loader
            self.source_loader.exec_module(module)


def resolve_former_name(module_name: str, name: str) -> Any:
    """Return the object that replaces `name` of a module.

    Raises:
        AttributeError: If stored data does not use that name.
    """
    current_path = CURRENT_PATHS.get(f"{module_name}:{name}")
    if current_path is None:
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    return pkgutil.resolve_name(current_path)


def install_import_hook() -> None:
    """Install the hook. It has to run when `tabjepa` is imported, since `pickle.load` calls nothing else."""
    sys.meta_path.insert(0, FormerNameFinder())
