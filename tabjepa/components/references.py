"""Parsing references of the form `FILE.py:OBJECT` or `package.module:OBJECT`, and finding their source unexecuted."""

import hashlib
import importlib.util
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tabjepa.components.code import SourceCode, find_imports, get_top_module, is_library
from tabjepa.errors import ComponentError

FILE_REFERENCE_PATTERN = r".+\.py:[^\W\d]\w*"
REFERENCE_PATTERN = rf"(?:{FILE_REFERENCE_PATTERN}|[^\W\d][\w.]*:[^\W\d]\w*)"
MAX_SOURCE_MEBIBYTES = 4


def split_references(name: str) -> list[str]:
    """Split `name` at a comma that follows an object's name and joins two references. Other commas are in a path."""
    match = re.fullmatch(r"(.+:\w+),(.+:\w+)", name)
    return list(match.groups()) if match else [name]


def is_file_reference(reference: str) -> bool:
    """Return whether `reference` has the form `FILE.py:OBJECT`."""
    return re.fullmatch(FILE_REFERENCE_PATTERN, reference) is not None


def get_module_name(reference: str) -> str:
    """Return the dotted module name of `reference`, which for a file is its name without directory and suffix."""
    return reference.rpartition(":")[0].rpartition("/")[2].removesuffix(".py")


def get_top_package(reference: str) -> str:
    """Return the first segment of the module name of `reference`."""
    return get_module_name(reference).partition(".")[0]


def is_installed(reference: str) -> bool:
    """Return whether `reference` has no source to send to other nodes: it names a library, or no module at all."""
    return not is_file_reference(reference) and _find_source_root(get_top_package(reference)) is None


def read_source_code(references: Sequence[str]) -> SourceCode:
    """Read the files of `references`, and every module that they import from anywhere but an installed library.

    Raises:
        ComponentError: If a file is missing or is not valid Python, or the files are too large.
    """
    files: dict[str, bytes] = {}
    for reference in references:
        directory = None
        if is_file_reference(reference):
            file = Path(reference.rpartition(":")[0]).expanduser()
            if not file.is_file():
                raise ComponentError(f"there is no file {file}")
            if "." in get_module_name(reference):
                raise ComponentError(f"{file} cannot be imported, since its name has a second dot; rename it")
            directory = file.parent
        _add_module_files(get_top_package(reference), directory, files)
    return SourceCode(files)


@cache
def compute_package_digest(package: str) -> str | None:
    """Return the digest of an installed package's Python files, or None for tabjepa, whose digest each run records.

    Raises:
        ComponentError: If `package` is not installed.
    """
    if package == "tabjepa":
        return None
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ComponentError(f"the package {package} is not installed")
    directories = spec.submodule_search_locations or ()
    files = [file for directory in directories for file in sorted(Path(directory).rglob("*.py"))]
    if not files and spec.origin and spec.has_location:
        files = [Path(spec.origin)]
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _add_module_files(top_module: str, directory: Path | None, files: dict[str, bytes]) -> None:
    """Add a custom module, or all files of a custom package, to `files`, and then do so for its imports."""
    if top_module in map(get_top_module, files):
        return
    root = _find_source_root(top_module, directory)
    if root is None:
        return
    module_file = root / f"{top_module}.py"
    is_single_file = module_file.is_file() and not (root / top_module / "__init__.py").is_file()
    added_paths = []
    for file in [module_file] if is_single_file else sorted((root / top_module).rglob("*.py")):
        if file.stat().st_size + sum(map(len, files.values())) > MAX_SOURCE_MEBIBYTES * 2**20:
            raise ComponentError(
                f"with {file}, the component's source exceeds {MAX_SOURCE_MEBIBYTES} MiB; install it as a package"
            )
        path = file.relative_to(root).as_posix()
        files[path] = file.read_bytes()
        added_paths.append(path)
    for path in added_paths:
        for imported_module in sorted(find_imports(path, files[path])):
            _add_module_files(imported_module, root, files)


def _find_source_root(top_module: str, directory: Path | None = None) -> Path | None:
    """Return the directory that contains `top_module`, or None if it is a library or does not exist.

    A module or regular package in `directory` takes precedence over `sys.path`, and a namespace package does not.
    """
    if top_module in ("tabjepa", "__main__"):
        return None
    candidates = (f"{top_module}.py", f"{top_module}/__init__.py")
    if directory is not None and any((directory / candidate).is_file() for candidate in candidates):
        return directory
    spec = importlib.util.find_spec(top_module)
    if spec is None:
        return directory if directory is not None and (directory / top_module).is_dir() else None
    path = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return None if path is None or is_library(top_module, path) else Path(path).parent
