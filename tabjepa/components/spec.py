"""How settings name a component, and how that name is tied to one version of its source.

A component goes through three explicit steps:

1. Validating a `ComponentSpec` checks its syntax, and reads no file.
2. `resolve_components` reads its source, registers that in this process, and records the digest in the spec.
3. `collect_resources` returns that source for another process, which calls `register_in_process` before it loads
   the component. So no worker reads a file that may have changed.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol, Self

from pydantic import AfterValidator, BaseModel, Field, JsonValue, field_validator, model_validator

from tabjepa.components.code import SourceCode, get_registered_code
from tabjepa.components.references import (
    REFERENCE_PATTERN,
    compute_package_digest,
    get_top_package,
    is_installed,
    read_source_code,
    split_references,
)
from tabjepa.errors import ComponentError, InputError
from tabjepa.settings import Settings
from tabjepa.storage import Location

EXPONENT_NUMBER_PATTERN = r"[+-]?\d+\.?\d*[eE][+-]?\d\d?"


@dataclass(frozen=True)
class ComponentInterface:
    """One type of component, such as a prior or an optimizer.

    Attributes:
        noun: The type's name in messages.
        parameters: The names of the arguments that are passed by position, before the spec's `args`.
        built_in: The `module:OBJECT` of each built-in component, by its name.
    """

    noun: str
    parameters: tuple[str, ...]
    built_in: Mapping[str, str]

    def validate_name(self, name: str) -> str:
        """Return `name`, or raise `ValueError` unless it is a built-in name or a single reference."""
        is_reference = re.fullmatch(REFERENCE_PATTERN, name) and len(split_references(name)) == 1
        if name not in self.built_in and not is_reference:
            choices = [*map(repr, self.built_in), "FILE.py:OBJECT"]
            raise ValueError(f"should be {', '.join(choices)} or package.module:OBJECT")
        return name


class Resource(Protocol):
    """A picklable value that a process needs before it can use a resolved component."""

    def register_in_process(self) -> object:
        """Make the resource available in this process."""


def parse_exponent_numbers(value: Any) -> Any:
    """Convert strings such as "1e-3", which YAML does not parse as numbers, to floats, also within dicts and lists."""
    if isinstance(value, dict):
        return {key: parse_exponent_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [parse_exponent_numbers(item) for item in value]
    if isinstance(value, str) and re.fullmatch(EXPONENT_NUMBER_PATTERN, value):
        return float(value)
    return value


class ComponentSpec(Settings):
    """The base class of the settings that name a component. A subclass sets `interface`.

    If a subclass has no default `name`, a string is short for `{name: STRING}`.

    Attributes:
        name: A built-in name, `FILE.py:OBJECT` relative to the study file, or `package.module:OBJECT`.
        args: The component's keyword arguments.
        sha256: The digest of a custom component's source, or of a prior's real tables. It is filled in when the study
            is loaded.
    """

    interface: ClassVar[ComponentInterface]
    name: str
    args: Annotated[dict[str, JsonValue], AfterValidator(parse_exponent_numbers)] = Field(default={})
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, values: Any) -> Any:
        return {"name": values} if isinstance(values, str) and cls.model_fields["name"].is_required() else values

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        return cls.interface.validate_name(name)

    def __hash__(self) -> int:
        """Hash the name, digest and arguments. pydantic's hash would fail on the dict `args`."""
        return hash((self.name, self.sha256, json.dumps(self.args)))

    @property
    def is_custom(self) -> bool:
        """Whether the name is a reference, rather than a built-in name."""
        return ":" in self.name

    @property
    def reference(self) -> str:
        """The component as `FILE.py:OBJECT` or `package.module:OBJECT`."""
        return self.interface.built_in.get(self.name, self.name)

    @property
    def source_code(self) -> SourceCode | None:
        """The registered source. It is None for a component that is built in, installed or not yet registered."""
        return get_registered_code(self.sha256)

    def with_digest(self, sha256: str | None) -> Self:
        """Return a copy that names the version of the component with the digest `sha256`."""
        return self.model_copy(update={"sha256": sha256})

    def resolve_source(self) -> Self:
        """Return a copy with the digest of the component's source, which is read and registered.

        The digest identifies the source from then on, so a file's directory is dropped from the name. Call
        `resolve_components` instead, which skips specs that have a digest.
        """
        references = split_references(self.name)
        if not all(re.fullmatch(REFERENCE_PATTERN, reference) for reference in references):
            return self
        source_references = [reference for reference in references if not is_installed(reference)]
        if not source_references:
            return self.with_digest(self._compute_library_digest(get_top_package(self.name)))
        name = ",".join(reference.rpartition("/")[2] for reference in references)
        return self.model_copy(
            update={"name": name, "sha256": read_source_code(source_references).register_in_process()}
        )

    def get_resource(self) -> Resource | None:
        """Return what another process has to register before it uses this component, if anything."""
        return self.source_code

    @classmethod
    def _compute_library_digest(cls, package: str) -> str | None:
        return compute_package_digest(package)


@dataclass(frozen=True)
class ComponentResources:
    """The source files and data locations that some resolved settings need in another process. It is picklable."""

    resources: tuple[Resource, ...] = ()

    def register_in_process(self) -> None:
        """Make the resources available in this process. This runs no custom code, and may be repeated."""
        for resource in self.resources:
            resource.register_in_process()


def resolve_components[Value](settings: Value) -> Value:
    """Return a copy of `settings` in which each `ComponentSpec` without a digest is resolved.

    This reads the source of custom components and the files of real tables. Call it on the settings that a user wrote,
    before they are loaded, compared, hashed or stored.

    Args:
        settings: Any settings, or a dict, tuple or dataclass of them.

    Raises:
        ComponentError: If a file or package is missing or invalid. The message starts with the component's key.
    """

    def resolve_spec(key: str, spec: ComponentSpec) -> ComponentSpec:
        try:
            return spec if spec.sha256 else spec.resolve_source()
        except InputError as error:
            raise ComponentError(f"{key}: {error}" if key else str(error)) from None

    return map_components(settings, resolve_spec)


def collect_resources(settings: object) -> ComponentResources:
    """Return the resources of the resolved components in `settings`, as this process has registered them."""
    resources = {spec.sha256: spec.get_resource() for _, spec in iterate_components(settings)}
    return ComponentResources(tuple(resource for resource in resources.values() if resource is not None))


def write_source_code(settings: object, store: Location) -> None:
    """Write the registered source of each custom component in `settings` to the directory `store`."""
    code_by_digest = {spec.sha256: spec.source_code for _, spec in iterate_components(settings)}
    for source_code in code_by_digest.values():
        if source_code is not None:
            source_code.write_to_store(store)


def iterate_components(settings: object, key: str = "") -> Iterator[tuple[str, ComponentSpec]]:
    """Yield each `ComponentSpec` within settings, dicts, tuples and dataclasses, with its dotted key below `key`."""
    if isinstance(settings, ComponentSpec):
        yield key, settings
    for name, child in _get_children(settings).items():
        yield from iterate_components(child, f"{key}.{name}".lstrip("."))


def map_components(settings: Any, transform: Callable[[str, ComponentSpec], ComponentSpec], key: str = "") -> Any:
    """Return `settings` with each `ComponentSpec` replaced by `transform(dotted_key, spec)`, innermost first."""
    children = _get_children(settings)
    mapped = {name: map_components(child, transform, f"{key}.{name}".lstrip(".")) for name, child in children.items()}
    changes = {name: child for name, child in mapped.items() if child is not children[name]}
    if changes:
        if isinstance(settings, BaseModel):
            settings = settings.model_copy(update=changes)
        elif isinstance(settings, dict):
            settings = mapped
        elif isinstance(settings, tuple):
            settings = tuple(mapped.values())
        else:
            settings = dataclasses.replace(settings, **changes)
    return transform(key, settings) if isinstance(settings, ComponentSpec) else settings


def _get_children(value: Any) -> dict[Any, Any]:
    if isinstance(value, BaseModel | dict):
        return dict(value)
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}
