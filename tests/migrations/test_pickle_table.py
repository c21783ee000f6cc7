"""The table of pickled classes, and the import hook that serves it. `tests/released` loads the stored pickles."""

import importlib
import inspect
import pkgutil
import subprocess
import sys

import pytest

from tabjepa.migrations.pickle_table import CURRENT_PATHS, MIGRATIONS, MIGRATIONS_BY_CLASS

RESOLVE_FORMER_PATHS = """
import pkgutil
from tabjepa.migrations.pickle_table import CURRENT_PATHS

for path in CURRENT_PATHS:
    pkgutil.resolve_name(path)
"""


def test_each_path_names_module_that_defines_it():
    """A migration is found by its class's own module, so a re-exported path would silently never apply."""
    for path in MIGRATIONS_BY_CLASS:
        target = pkgutil.resolve_name(path)
        assert f"{target.__module__}:{target.__qualname__}" == path


def test_no_path_is_listed_twice():
    assert len(MIGRATIONS_BY_CLASS) == len(MIGRATIONS)
    assert len(CURRENT_PATHS) == sum(len(migration.former_paths) for migration in MIGRATIONS)


def test_every_former_path_resolves_in_new_process():
    process = subprocess.run([sys.executable, "-c", RESOLVE_FORMER_PATHS], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_no_former_attribute_name_is_reused():
    """An object that several estimators of one pickle share is upgraded once for each of them."""
    for migration in MIGRATIONS:
        assert not {*migration.renamed, *migration.removed} & {*migration.renamed.values(), *migration.added}


def test_hook_serves_no_other_names():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tabjepa.service.cluster")
    for module_name in ("tabjepa.inference.fills", "tabjepa.inference.views"):
        assert not hasattr(importlib.import_module(module_name), "PRACTICE_ROUNDS")


def test_module_with_former_names_keeps_its_source():
    module = importlib.import_module("tabjepa.inference.views")
    assert module.Budget is module.EnsembleBudget
    assert module.__loader__.get_source(module.__name__) == inspect.getsource(module)
