"""Locating a checkpoint, reading its `config.json` and copying its files, without importing torch."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tabjepa.components.code import SourceCode
from tabjepa.components.references import is_installed
from tabjepa.components.spec import iterate_components
from tabjepa.errors import CorruptFileError, InputError
from tabjepa.migrations.checkpoints import migrate_checkpoint_prior
from tabjepa.model.hub import HUB_PREFIX, download_from_hub
from tabjepa.model.resolvers import resolve_checkpoint_uri
from tabjepa.model.settings import ALLOW_IGNORED_KEYS, ModelSettings
from tabjepa.prior.settings import PriorSettings
from tabjepa.settings import Settings
from tabjepa.storage import Location

FORMAT_VERSION = 1
WEIGHTS_FILE_NAME = "model.safetensors"
CONFIG_FILE_NAME = "config.json"
CODE_DIRECTORY_NAME = "code"
SHIPPED_CHECKPOINTS = {name: Path(__file__).with_name(name) for name in ("default-1", "default-2")}
DEFAULT_CHECKPOINT_DIRECTORY = SHIPPED_CHECKPOINTS["default-2"]

CheckpointAddress = str | os.PathLike[str] | Location


class CheckpointConfig(Settings):
    """The contents of a checkpoint's `config.json`.

    Attributes:
        format_version: The version of the checkpoint format.
        model: The network's settings.
        training: A description of its training, such as the step, the seed, the prior and the recipe.
        weights_sha256: The digest of `model.safetensors`.
    """

    format_version: int
    model: ModelSettings
    training: dict[str, Any]
    weights_sha256: str

    @property
    def prior(self) -> PriorSettings:
        """The prior that the network was trained on, whose limits are the largest tables that it has seen."""
        return PriorSettings.model_validate(migrate_checkpoint_prior(self.training.get("prior", {})))


def locate_checkpoint(address: CheckpointAddress) -> Location:
    """Return the directory of a checkpoint, after downloading it if it is on the Hugging Face Hub or in MLflow.

    Args:
        address: A directory, an s3:// or hf:// address, a URI with a registered resolver, or the name of a shipped
            checkpoint, such as "default".
    """
    if not isinstance(address, str):
        return Location.from_address(address)
    if address == "default":
        return Location.from_address(DEFAULT_CHECKPOINT_DIRECTORY)
    if address in SHIPPED_CHECKPOINTS:
        return Location.from_address(SHIPPED_CHECKPOINTS[address])
    if address.startswith(HUB_PREFIX):
        return Location.from_address(download_from_hub(address))
    return Location.from_address(resolve_checkpoint_uri(address))


def pin_default_checkpoint(address: str, weights_sha256: str | None) -> str:
    """Replace the address "default" by the name of the shipped checkpoint with `weights_sha256`, if there is one.

    The default changes between releases, but work that started from its weights has to continue with them.
    """
    if address == "default":
        for name in SHIPPED_CHECKPOINTS:
            if read_checkpoint_config(name).weights_sha256 == weights_sha256:
                return name
    return address


def read_checkpoint_config(address: CheckpointAddress) -> CheckpointConfig:
    """Read the `config.json` of the checkpoint at `address`.

    Raises:
        InputError: If `address` is not a checkpoint, or the file is corrupt or has a newer format.
    """
    directory = locate_checkpoint(address)
    for file_name in (CONFIG_FILE_NAME, WEIGHTS_FILE_NAME):
        if directory.is_file() or not (directory / file_name).exists():
            raise InputError(f"{directory} is not a checkpoint directory: it has no {file_name}")
    config_file = directory / CONFIG_FILE_NAME
    stored = config_file.read_json()
    try:
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory} has checkpoint format {stored['format_version']}, and this tabjepa reads up to "
                f"{FORMAT_VERSION}; upgrade tabjepa"
            )
        return CheckpointConfig.model_validate(stored, context=ALLOW_IGNORED_KEYS)
    except (KeyError, TypeError, ValidationError) as error:
        raise CorruptFileError(f"{config_file} is corrupt, or from a newer tabjepa: {error}") from None


def register_checkpoint_code(directory: Location, settings: ModelSettings, trust_code: bool) -> None:
    """Make a checkpoint's custom network and block importable, from the source that is stored in `directory`.

    Raises:
        InputError: If `settings` has a custom component, and `trust_code` is false or its source is missing or changed.
    """
    code_directory = directory / CODE_DIRECTORY_NAME
    for _, spec in iterate_components(settings):
        if not spec.is_custom:
            continue
        if not trust_code:
            raise InputError(
                f"{directory} needs custom code, {spec.name}, and loading it would run that code. If you trust "
                f"{code_directory}, pass --trust-code; in Python, trust_code=True; in a study, trust_code: true"
            )
        source_code = SourceCode.read_from_store(code_directory, spec.sha256) if spec.sha256 else None
        if source_code is not None:
            source_code.register_in_process()
        elif not is_installed(spec.name):
            raise InputError(f"{directory} cannot be loaded: the code of {spec.name} is missing from {code_directory}")


def list_checkpoint_files(directory: Location) -> list[str]:
    """Return the relative paths of a checkpoint's files, with `config.json` last, since it marks a complete copy."""
    code_files = (directory / CODE_DIRECTORY_NAME).list_files()
    code_paths = [file.location.path.removeprefix(f"{directory.path}/") for file in code_files]
    return [*code_paths, WEIGHTS_FILE_NAME, CONFIG_FILE_NAME]


def copy_checkpoint(source: Location, destination: Location) -> None:
    """Copy the checkpoint directory `source` to `destination`."""
    for path in list_checkpoint_files(source):
        (destination / path).write_bytes((source / path).read_bytes())
