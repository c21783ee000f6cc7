"""Saving and loading checkpoints.

A checkpoint is a directory with `model.safetensors`, a versioned `config.json`, and the source of any custom components
in `code/`. It contains no pickle.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tabjepa.components.spec import write_source_code
from tabjepa.errors import CorruptFileError, InputError
from tabjepa.model.checkpoint_config import (
    CODE_DIRECTORY_NAME,
    CONFIG_FILE_NAME,
    FORMAT_VERSION,
    WEIGHTS_FILE_NAME,
    CheckpointAddress,
    locate_checkpoint,
    read_checkpoint_config,
    register_checkpoint_code,
)
from tabjepa.model.interface import TableNetwork, initialize_network
from tabjepa.model.settings import ModelSettings
from tabjepa.settings import Settings
from tabjepa.storage import Location


def save_checkpoint(
    directory: Location,
    settings: ModelSettings,
    weights: Mapping[str, Tensor],
    training: Mapping[str, Any],
    recipe: Settings | None = None,
) -> None:
    """Write a checkpoint. `config.json` is written last, so a directory that has it is complete.

    Args:
        directory: The checkpoint directory.
        settings: The network's settings.
        weights: The network's state dict.
        training: JSON values that describe its training, such as the step and the seed.
        recipe: The recipe that trained it, to be stored with the source of all its custom components.
    """
    serialized_weights = safetensors.torch.save(copy_tensors_for_storage(weights))
    (directory / WEIGHTS_FILE_NAME).write_bytes(serialized_weights)
    write_source_code(recipe or settings, directory / CODE_DIRECTORY_NAME)
    if recipe is not None:
        training = {**training, "recipe": recipe.model_dump(mode="json")}
    config = {
        "format_version": FORMAT_VERSION,
        "model": settings.model_dump(mode="json"),
        "training": dict(training),
        "weights_sha256": hashlib.sha256(serialized_weights).hexdigest(),
    }
    (directory / CONFIG_FILE_NAME).write_json(config)


def copy_tensors_for_storage(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU copies, since safetensors rejects tensors that share memory, as tied weights do."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def load_checkpoint(address: CheckpointAddress, trust_code: bool = False) -> TableNetwork:
    """Load a checkpoint's network on the CPU, in eval mode.

    Args:
        address: A directory, an s3:// or hf:// address, an MLflow URI, or the name of a shipped checkpoint, such as
            "default".
        trust_code: Whether a checkpoint with a custom network or block may run the Python files that it contains.

    Raises:
        InputError: If `address` is not a checkpoint, a file is corrupt, or it needs `trust_code`.
    """
    directory = locate_checkpoint(address)
    config = read_checkpoint_config(directory)
    register_checkpoint_code(directory, config.model, trust_code)
    weights_file = directory / WEIGHTS_FILE_NAME
    serialized_weights = weights_file.read_bytes()
    if hashlib.sha256(serialized_weights).hexdigest() != config.weights_sha256:
        raise CorruptFileError(f"{weights_file} is corrupt: its checksum differs from the one in {CONFIG_FILE_NAME}")
    network = initialize_network(config.model, seed=0)
    try:
        network.load_state_dict(safetensors.torch.load(serialized_weights))
    except RuntimeError as error:
        raise InputError(f"{directory / CONFIG_FILE_NAME} does not describe the stored weights: {error!r}") from None
    return network.eval()
