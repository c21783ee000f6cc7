"""The source files of custom components, as immutable values that are identified by a digest and imported from memory.

The code that runs is therefore always the code that was hashed, and one process can hold several versions of a file.
"""

import ast
import builtins
import hashlib
import importlib.util
import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import PurePath
from types import ModuleType
from typing import Any, Self

from tabjepa.errors import ComponentError, CorruptFileError
from tabjepa.storage import Location

# Custom modules are imported within a package named this plus a digest. Pickles contain those names.
PACKAGE_PREFIX = "tabjepa_own_"
SHORT_DIGEST_LENGTH = 16
LIBRARY_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})

_registered_code: dict[str, "SourceCode"] = {}


@dataclass(frozen=True)
class SourceCode:
    """A set of Python source files.

    Attributes:
        files: The content of each file, by its POSIX path relative to the directory that it is imported from.
    """

    files: Mapping[str, bytes]

    @cached_property
    def sha256(self) -> str:
        """The digest of all paths and contents."""
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()

    @classmethod
    def read_from_store(cls, store: Location, sha256: str) -> Self | None:
        """Read the files that `write` stored under the digest `sha256`, or return None if there are none.

        Raises:
            CorruptFileError: If the stored files have another digest.
        """
        directory = get_code_directory(store, sha256)
        locations = [file.location for file in directory.list_files() if file.location.name.endswith(".py")]
        if not locations:
            return None
        code = cls({location.path.removeprefix(f"{directory.path}/"): location.read_bytes() for location in locations})
        if code.sha256 != sha256:
            raise CorruptFileError(f"the code in {directory} is corrupt, or was edited after it was copied there")
        return code

    def write_to_store(self, store: Location) -> None:
        """Write the files to their digest's directory within `store`, skipping those that are there unchanged."""
        directory = get_code_directory(store, self.sha256)
        for path, source in self.files.items():
            file = directory / path
            if not file.exists() or file.read_bytes() != source:
                file.write_bytes(source)

    def register_in_process(self) -> str:
        """Make the files importable in this process, without running them, and return their digest."""
        if _importer not in sys.meta_path:
            sys.meta_path.insert(0, _importer)
        if self.sha256 not in _registered_code:
            _registered_code.update({code.sha256: code for code in (*self._dependencies.values(), self)})
        return self.sha256

    def get_package_name(self, top_module: str) -> str | None:
        """Return the package that `top_module` is imported within, or None if it is not one of these files.

        The name has the digest of only that module's dependencies, so components that import the same file share it.
        """
        dependencies = self._dependencies.get(top_module)
        return None if dependencies is None else PACKAGE_PREFIX + dependencies.sha256

    @cached_property
    def _dependencies(self) -> dict[str, "SourceCode"]:
        """For each top-level module, its files and those that it imports, directly or indirectly."""
        imports: dict[str, set[str]] = {get_top_module(path): set() for path in self.files}
        for path, source in self.files.items():
            imports[get_top_module(path)] |= find_imports(path, source) & imports.keys()
        dependencies = {}
        for top_module in imports:
            reachable = _find_reachable(top_module, imports)
            files = {path: source for path, source in self.files.items() if get_top_module(path) in reachable}
            dependencies[top_module] = SourceCode(files)
        return dependencies


def _find_reachable(start: str, edges: Mapping[str, set[str]]) -> set[str]:
    reachable = {start}
    pending = [start]
    while pending:
        discovered = edges[pending.pop()] - reachable
        reachable |= discovered
        pending.extend(discovered)
    return reachable


def get_top_module(path: str) -> str:
    """Return the top-level module or package that contains the source file at the relative `path`."""
    return path.partition("/")[0].removesuffix(".py")


def find_imports(path: str, source: bytes) -> set[str]:
    """Return the top-level modules that the absolute import statements of `source` name.

    Raises:
        ComponentError: If `source` is not valid Python. The message names `path`.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise ComponentError(f"{path}, line {getattr(error, 'lineno', 1)}: not valid Python: {error.args[0]}") from None
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.append(str(node.module))
    return {module.partition(".")[0] for module in modules}


def is_library(top_module: str, path: str | None) -> bool:
    """Return whether `top_module`, found at `path`, is a library that every node has, rather than custom code."""
    if path is None or top_module == "tabjepa" or top_module in sys.stdlib_module_names:
        return True
    return not LIBRARY_DIRECTORY_NAMES.isdisjoint(PurePath(path).parts)


def get_registered_code(sha256: str | None) -> SourceCode | None:
    """Return the code with the digest `sha256`, or None if this process has not registered it."""
    return None if sha256 is None else _registered_code.get(sha256)


def get_code_directory(store: Location, sha256: str) -> Location:
    """Return the directory within `store` for the code with the digest `sha256`."""
    return store / sha256[:SHORT_DIGEST_LENGTH]


def get_custom_file_path(filename: str) -> str | None:
    """Return the user's relative path for the `filename` of a traceback, or None if that is not custom code."""
    return filename.partition("/")[2] if filename.startswith(PACKAGE_PREFIX) else None


class _SourceCodeImporter(MetaPathFinder, Loader):
    """Imports each registered `SourceCode` as a package."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if not package.startswith(PACKAGE_PREFIX):
            return None
        code = get_registered_code(package.removeprefix(PACKAGE_PREFIX))
        if code is None:
            return None
        stem = module.replace(".", "/")
        is_package = not module or any(file_path.startswith(f"{stem}/") for file_path in code.files)
        file_path = f"{stem}/__init__.py" if is_package else f"{stem}.py"
        if not is_package and file_path not in code.files:
            return None
        return ModuleSpec(name, self, loader_state=(code, file_path), is_package=is_package)

    def exec_module(self, module: Any) -> None:
        code, file_path = module.__spec__.loader_state
        source = importlib.util.decode_source(code.files.get(file_path, b""))
        filename = f"{PACKAGE_PREFIX}{code.sha256[:SHORT_DIGEST_LENGTH]}/{file_path}"
        module.__file__ = filename
        module.__builtins__ = vars(builtins) | {"__import__": _make_import_function(code, file_path)}
        # Tracebacks and `inspect` read the source from this cache, since no such file exists.
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), vars(module))


def _make_import_function(code: SourceCode, file_path: str) -> Callable[..., ModuleType]:
    """Return an `__import__` that takes the modules of `code` from memory, and allows only libraries besides."""

    def import_module(
        name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        if level:
            return __import__(name, globals, locals, fromlist, level)
        top_module = name.partition(".")[0]
        package = code.get_package_name(top_module)
        if package is not None:
            module = __import__(f"{package}.{name}", globals, locals, fromlist)
            return module if fromlist else sys.modules[f"{package}.{top_module}"]
        module = __import__(name, globals, locals, fromlist)
        path = getattr(module, "__file__", None)
        if not (top_module.startswith(PACKAGE_PREFIX) or is_library(top_module, path)):
            raise ImportError(f"{path} would be neither hashed nor sent; put it beside {file_path} or on PYTHONPATH")
        return module

    return import_module


_importer = _SourceCodeImporter()
