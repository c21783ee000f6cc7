"""Write the generated pages of docs/reference from the code: `python -m scripts.generate_reference`."""

import inspect
import pkgutil
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path

import docstring_parser
import typer
import yaml
from pydantic import BaseModel

import tabjepa
import tabjepa.text
from tabjepa.cli import app
from tabjepa.study.settings import StudySettings
from tabjepa.training.recipe import Recipe

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Generated from the code by `python -m scripts.generate_reference`. Edit the docstrings instead. -->"
API_SECTIONS = {
    "Studies": [
        "tabjepa.load_study",
        "tabjepa.run_study",
        "tabjepa.load_results",
        "tabjepa.load_checkpoint",
        "tabjepa.Study",
        "tabjepa.StudyResults",
    ],
    "Estimators": ["tabjepa.TabJEPAClassifier", "tabjepa.TabJEPARegressor", "tabjepa.TabJEPAImputer"],
    "Text features": [f"tabjepa.text.{name}" for name in tabjepa.text.__all__],
    "Custom components": [
        "tabjepa.TableNetwork",
        "tabjepa.model.interface.Reading",
        "tabjepa.model.inputs.Cells",
        "tabjepa.model.inputs.Scale",
        "tabjepa.model.bins.Bins",
        "tabjepa.model.context.Context",
        "tabjepa.model.transformer.blocks.Attention",
        "tabjepa.training.objectives.terms.ForwardPass",
        "tabjepa.training.distributed.DistributedContext",
        "tabjepa.prior.table.takes_limits",
    ],
    "Errors": ["tabjepa.TabJEPAError", "tabjepa.InputError", "tabjepa.RunError", "tabjepa.errors.ReadingWarning"],
}
# Of these classes, custom code may rely on the listed members only.
STABLE_MEMBERS = {
    "tabjepa.Study": {"runs"},
    "tabjepa.training.distributed.DistributedContext": {"add_up"},
    "tabjepa.model.transformer.blocks.Attention": {"forward"},
}
INTERNAL_MEMBER_PATTERN = r"_.*|set_\w+_request|validate_model|get_version|bytes_held"
SHAPE_LEGEND = (
    "In tensor shapes, a batch has B tables of R rows and C columns, with the target column last. M of its cells are "
    "queried, and D is `model.width`."
)


def format_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a Markdown table, or an empty string if there is no row."""
    header = list(header)
    lines = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    if not lines:
        return ""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])


def join_blocks(blocks: Iterable[str | None]) -> str:
    return "\n\n".join(filter(None, blocks))


def render_command(name: str, command: typing.Any) -> Iterator[str]:
    """Yield the sections of a command, or of all commands in a group."""
    if hasattr(command, "commands"):
        for subcommand_name, subcommand in command.commands.items():
            yield from render_command(f"{name} {subcommand_name}", subcommand)
        return
    rows = []
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        label = ", ".join([*parameter.opts, *parameter.secondary_opts]) if is_option else parameter.metavar
        has_default = parameter.default is not None and parameter.default is not False
        default = "required" if parameter.required else f"`{parameter.default}`" if has_default else ""
        rows.append([f"`{label}`", default, parameter.help or ""])
    yield from [f"## {name}", inspect.cleandoc(command.help), format_table(["argument", "default", "meaning"], rows)]


def render_cli_page() -> str:
    introduction = "`tabjepa COMMAND --help` prints the same. [Study files](study-files.md) lists the exit codes."
    return join_blocks(["# Command line", introduction, *render_command("tabjepa", typer.main.get_command(app))])


def get_field_descriptions(settings_class: type[BaseModel]) -> dict[str, str]:
    """Return the `Attributes` entries of the docstrings of a class and its bases."""
    descriptions = {}
    for base in reversed(settings_class.__mro__):
        if base.__module__.startswith("tabjepa"):
            docstring = docstring_parser.google.parse(base.__doc__ or "")
            descriptions |= {entry.arg_name: entry.description for entry in docstring.params}
    return descriptions


def find_settings_class(annotation: typing.Any) -> type[BaseModel] | None:
    """Return the settings class within a type such as `tuple[NodeGroup, ...] | None`, if there is one."""
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(find_settings_class, typing.get_args(annotation))), None)


def format_default(settings_class: type[BaseModel], name: str, section_default: object) -> str:
    """Return a key's default as YAML. That of its section takes precedence, since a validator may have set it."""
    field = settings_class.model_fields[name]
    if isinstance(section_default, BaseModel):
        value = getattr(section_default, name)
    elif field.is_required():
        return ""
    else:
        value = field.default
    if isinstance(value, tuple):
        value = [getattr(item, "name", item) for item in value]
    return f"`{yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}`"


def render_settings(settings_class: type[BaseModel], prefix: str = "", section_default: object = None) -> Iterator[str]:
    """Yield the table of a class's keys, followed by a section for each nested class."""
    descriptions = get_field_descriptions(settings_class)
    rows = []
    sections = []
    for name, field in settings_class.model_fields.items():
        key = prefix + name
        nested_class = find_settings_class(field.annotation)
        is_section = isinstance(field.default, BaseModel)
        if not is_section:
            rows.append([f"`{key}`", format_default(settings_class, name, section_default), descriptions[name]])
        # These two repeat the keys of `prior`.
        if nested_class is not None and key not in ("validation.prior", "prior.mix"):
            introduction = descriptions[name] if is_section else f"The keys within an entry of `{key}`."
            sections += [f"### {key}", introduction, *render_settings(nested_class, f"{key}.", field.default)]
    yield from [format_table(["key", "default", "meaning"], rows), *sections]


def render_configuration_page() -> str:
    return join_blocks(
        [
            "# Configuration",
            "These are the settings of a study. [Study files](study-files.md) explains the keys that combine them: "
            "`extends`, `base`, `arms`, `like`, `search` and `grid`.",
            "## Settings of a study",
            *render_settings(StudySettings),
            "## Settings of an arm",
            docstring_parser.google.parse(Recipe.__doc__).long_description,
            *render_settings(Recipe),
        ]
    )


def render_docstring(documented: object) -> Iterator[str | None]:
    """Yield the blocks of a Google-style docstring."""
    docstring = docstring_parser.google.parse(inspect.getdoc(documented) or "")
    yield from [docstring.short_description, docstring.long_description]
    for section, heading in (("param", "parameter"), ("attribute", "attribute")):
        rows = [[f"`{entry.arg_name}`", entry.description] for entry in docstring.params if entry.args[0] == section]
        yield format_table([heading, "meaning"], rows)
    if docstring.returns:
        yield f"Returns: {docstring.returns.description}"
    for error in docstring.raises:
        yield f"Raises `{error.type_name}`: {error.description}"
    for example in docstring.examples:
        yield f"```pycon\n{example.description}\n```"


def format_signature(name: str, function: typing.Any) -> str:
    """Return the call signature without annotations, whose text depends on the versions of libraries."""
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"`{name}{inspect.Signature(plain)}`"


def render_object(path: str) -> Iterator[str | None]:
    """Yield the section of a function, or of a class with the public members that this package defines."""
    target = pkgutil.resolve_name(":".join(path.rsplit(".", 1)))
    yield f"### {path}"
    is_class = inspect.isclass(target)
    if not is_class or "Args:" in target.__doc__:
        yield format_signature(target.__name__, target)
    yield from render_docstring(target)
    if not is_class:
        return
    bases = [base for base in target.__mro__ if base.__module__.startswith("tabjepa")]
    for name in dict.fromkeys(name for base in bases for name in vars(base)):
        member = getattr(target, name, None)
        is_listed = name in STABLE_MEMBERS.get(path, {name}) and not re.fullmatch(INTERNAL_MEMBER_PATTERN, name)
        if is_listed and (inspect.isfunction(member) or inspect.ismethod(member)):
            yield from [f"#### {format_signature(f'{target.__name__}.{name}', member)}", *render_docstring(member)]
        elif is_listed and hasattr(member, "__get__") and type(member).__name__.endswith("property"):
            yield from [f"#### `{target.__name__}.{name}`", *render_docstring(member)]


def render_api_page() -> str:
    blocks = [
        "# Python API",
        "The names on this page are stable, and all others are internal.",
        SHAPE_LEGEND,
    ]
    for title, paths in API_SECTIONS.items():
        blocks += [f"## {title}", *(block for path in paths for block in render_object(path))]
    return join_blocks(blocks)


def render_pages() -> dict[Path, str]:
    """Return the text of each generated page, by its path."""
    pages = {
        "cli.md": render_cli_page(),
        "configuration.md": render_configuration_page(),
        "python-api.md": render_api_page(),
    }
    return {REFERENCE_DIRECTORY / name: f"{NOTICE}\n\n{text}\n" for name, text in pages.items()}


if __name__ == "__main__":
    for page_path, page_text in render_pages().items():
        page_path.write_text(page_text)
