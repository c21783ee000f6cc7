"""Checks for the optional dependencies that the package's extras install."""

import importlib.util

from tabjepa.errors import InputError


def require_extra(module: str, purpose: str, extra: str = "text") -> None:
    """Check that an optional dependency is installed, without importing it, which can take seconds.

    Args:
        module: The name of the dependency's top-level module.
        purpose: The feature that needs it, which starts the error message.
        extra: The extra of tabjepa that installs it.

    Raises:
        InputError: If `module` is not installed.
    """
    if importlib.util.find_spec(module) is None:
        raise InputError(f'{purpose} needs {module}; in a clone of tabjepa, run: pip install ".[{extra}]"')
