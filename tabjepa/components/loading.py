"""Loading the function or class that a `ComponentSpec` names, and attributing its errors to a file and line."""

import contextlib
import copy
import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tabjepa.components.code import PACKAGE_PREFIX, get_custom_file_path
from tabjepa.components.references import compute_package_digest, get_module_name, get_top_package, is_file_reference
from tabjepa.components.spec import ComponentSpec
from tabjepa.errors import ComponentError


def load_component(spec: ComponentSpec) -> Any:
    """Return the function or class that `spec` names. A custom component's file runs once in each process.

    Raises:
        ComponentError: If its source is unavailable or has changed, fails to import, or lacks the object.
    """
    module_name = _get_import_name(spec)
    with wrap_component_errors(spec):
        module = importlib.import_module(module_name)
    source_name, _, object_name = spec.reference.rpartition(":")
    component = getattr(module, object_name, None)
    if not callable(component):
        members = vars(module).items()
        defined_names = [name for name, value in members if getattr(value, "__module__", None) == module.__name__]
        raise ComponentError(
            f"{source_name} has no function or class {object_name}; it has {', '.join(defined_names) or 'none'}"
        )
    return component


def _get_import_name(spec: ComponentSpec) -> str:
    """Return the name under which to import the version of the module that `spec.sha256` identifies."""
    module_name = get_module_name(spec.reference)
    top_package = get_top_package(spec.reference)
    if spec.source_code is not None:
        parent_package = spec.source_code.get_package_name(top_package)
        return f"{parent_package}.{module_name}" if parent_package else module_name
    if is_file_reference(spec.reference):
        if spec.sha256 is None:
            raise ComponentError(f"{spec.name} is unresolved; pass its settings through resolve_components first")
        raise ComponentError(f"the code of {spec.name} with the digest {spec.sha256} is not registered in this process")
    if spec.is_custom and spec.sha256 is not None and spec.sha256 != compute_package_digest(top_package):
        raise ComponentError(f"the installed package {top_package} has changed since {spec.name} was first used")
    return module_name


def get_signature(target: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `target`, even if its annotations use names imported only under `TYPE_CHECKING`.

    From Python 3.14, `inspect.signature` evaluates deferred annotations, and raises NameError for such names.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(target, annotation_format=Format.FORWARDREF)
    return inspect.signature(target)


def bind_component(spec: ComponentSpec, **optional_arguments: Any) -> partial[Any]:
    """Load a component and bind its keyword arguments, which leaves the positional parameters of its interface.

    Args:
        spec: The component. A copy of its `args` is bound.
        **optional_arguments: Each is bound if the component has a parameter of that name, and `spec.args` lacks it.

    Raises:
        ComponentError: If the component cannot be loaded, or its signature does not accept these arguments.
    """
    component = load_component(spec)
    signature = get_signature(component)
    arguments = {name: value for name, value in optional_arguments.items() if name in signature.parameters}
    arguments |= copy.deepcopy(spec.args)
    try:
        signature.bind(*spec.interface.parameters, **arguments)
    except TypeError as error:
        passed = ", ".join([*spec.interface.parameters, *(f"{name}=..." for name in spec.args)])
        parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
        declared = ", ".join(map(str, parameters))
        raise make_component_error(spec, f"takes ({declared}), but is called with ({passed}): {error}") from None
    return partial(component, **arguments)


def make_component_error(spec: ComponentSpec, problem: str) -> ComponentError:
    """Return an error that names the component and its location, followed by `problem`, such as "returned a list"."""
    object_name = spec.name.rpartition(":")[2]
    return ComponentError(f"{format_source_location(spec)}the {spec.interface.noun} {object_name} {problem}")


def format_source_location(spec: ComponentSpec) -> str:
    """Return the message prefix "FILE, line N: " for a custom component's definition, or "" for a built-in one."""
    if not spec.is_custom:
        return ""
    component = inspect.unwrap(load_component(spec))
    try:
        filename = inspect.getfile(component)
        _, line_number = inspect.getsourcelines(component)
    except (OSError, TypeError):  # a callable that is neither a function nor a class
        return f"{spec.name.rpartition(':')[0]}: "
    return f"{get_custom_file_path(filename) or filename}, line {line_number}: "


@contextlib.contextmanager
def wrap_component_errors(*specs: ComponentSpec) -> Iterator[None]:
    """Convert any exception to a `ComponentError` that names its innermost line of custom code, or else `specs`."""
    try:
        yield
    except ComponentError:
        raise
    except Exception as error:
        location = _find_custom_line(error, specs)
        location = location or " or ".join(f"the {spec.interface.noun} {spec.name}" for spec in specs)
        raise ComponentError(f"{location}: {_describe_exception(error)}") from error


def _find_custom_line(error: Exception, specs: Sequence[ComponentSpec]) -> str | None:
    """Return "FILE, line N" for the innermost frame of `error` in registered code or in a package of `specs`."""
    custom_packages = {get_top_package(spec.name) for spec in specs if spec.is_custom}
    for frame, line_number in reversed(list(traceback.walk_tb(error.__traceback__))):
        filename = frame.f_code.co_filename
        custom_path = get_custom_file_path(filename)
        if custom_path or frame.f_globals.get("__name__", "").partition(".")[0] in custom_packages:
            return f"{custom_path or filename}, line {line_number}"
    return None


def _describe_exception(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        package = re.sub(rf"{PACKAGE_PREFIX}\w+\.", "", error.name or "")
        return f"needs {package}, which is not installed; install it here and on every node"
    return " ".join([f"{type(error).__name__}:", *str(error).split(), *getattr(error, "__notes__", ())])


def describe_value(value: object) -> str:
    """Describe a component's return value for an error message: its type, and for an array its shape and dtype."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{type(value).__name__} of shape {list(value.shape)} and type {value.dtype}"
    return "None" if value is None else f"a {type(value).__name__}"
