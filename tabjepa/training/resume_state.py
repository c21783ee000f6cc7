"""Resume states: all that a run needs to continue to the same bits, in one checksummed safetensors file.

Nothing is pickled. Values other than tensors are stored as JSON, in the bytes of a tensor.
"""

import hashlib
import json
import logging
from collections import deque
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from tabjepa.errors import CorruptFileError, InputError
from tabjepa.model.checkpoint import copy_tensors_for_storage
from tabjepa.storage import Location
from tabjepa.training.early_stopping import has_stopped, select_periodic_validations
from tabjepa.training.recipe import StopSettings
from tabjepa.training.run_directory import STEP_PREFIX, format_step_name, parse_step_name

FORMAT_VERSION = 2
FILE_SUFFIX = ".safetensors"
TRAINER_STATE_KEY = "progress"
CHECKSUM_KEY = "sha256"
logger = logging.getLogger(__name__)


@dataclass
class TrainerState:
    """The part of a run's state that is not tensors. The field names are keys in the stored files.

    Attributes:
        step: The number of completed steps.
        seconds: The training time, without the time spent waiting for tables.
        history: The metrics of each validation.
        interval: Sums since the last validation: of each training metric, "steps" and "waiting_seconds".
        optimizer: The JSON values from `Learner.export_state`, as of the latest resume state.
        flops: The estimated floating-point operations of all steps.
        counted: The samples of the run's `FlopEstimator`.
    """

    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    interval: dict[str, float] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    flops: float = 0.0
    counted: list[list[float]] = field(default_factory=list)


def save_resume_state(directory: Location, state: TrainerState, tensors: dict[str, Tensor], keep_count: int) -> None:
    """Write a resume state into `directory`, and delete all but the latest `keep_count` up to its step."""
    tensors = copy_tensors_for_storage(tensors)
    state_json = json.dumps({"format_version": FORMAT_VERSION, **asdict(state)})
    tensors[TRAINER_STATE_KEY] = _encode_bytes(state_json.encode())
    tensors[CHECKSUM_KEY] = _encode_bytes(_compute_checksum(tensors))
    file = directory / (format_step_name(state.step) + FILE_SUFFIX)
    file.write_bytes(safetensors.torch.save(tensors))
    # States of later steps can only be corrupt ones that this run has fallen back from. It will overwrite them.
    names = [name for name in _list_file_names(directory) if parse_step_name(name) <= state.step]
    for name in names[:-keep_count]:
        (directory / name).remove_recursively()


def load_resume_state(file: Location) -> tuple[TrainerState, dict[str, Tensor]]:
    """Return the trainer's state and the tensors that `save_resume_state` wrote to `file`.

    Raises:
        CorruptFileError: If the file cannot be parsed, or its checksum does not match.
        InputError: If the file has a later format version.
    """
    try:
        tensors = safetensors.torch.load(file.read_bytes())
    except SafetensorError as error:
        raise CorruptFileError(f"{file} is corrupt: {error}") from None
    checksum = tensors.pop(CHECKSUM_KEY, None)
    if checksum is None or _decode_bytes(checksum) != _compute_checksum(tensors):
        raise CorruptFileError(f"{file} is corrupt: its checksum does not match")
    values = json.loads(_decode_bytes(tensors.pop(TRAINER_STATE_KEY)))
    if values.pop("format_version") > FORMAT_VERSION:
        raise InputError(f"{file} was written by a newer tabjepa; upgrade to resume it")
    return TrainerState(**values), tensors


def find_latest_resume_state(directory: Location, stop: StopSettings) -> Location | None:
    """Return the latest valid resume state in `directory` that a run with the limits `stop` can use, or None."""
    for name in reversed(_list_file_names(directory)):
        try:
            state, _ = load_resume_state(directory / name)
        except CorruptFileError as error:
            logger.warning("%s. The run repeats the steps since the previous resume state.", error)
            continue
        # A history with the extra validation at a limit must not continue, since a longer run never makes that one.
        is_periodic = select_periodic_validations(state.history, stop) == state.history
        if is_periodic or has_stopped(state.history, stop):
            return directory / name
    return None


def encode_state_dict(value: Any, tensors: dict[str, Tensor], path: str) -> Any:
    """Split a `state_dict()` into named tensors and a JSON value, so that it needs no pickling.

    Args:
        value: The state, or any part of it.
        tensors: Receives the tensors and NumPy arrays in `value`, under names that start with `path`.
        path: The name of `value`, which must be unique in `tensors`.

    Returns:
        A JSON value from which `decode_state_dict` restores `value`. Scalars and lists stand for themselves. All else
        becomes an object whose only key is a type tag.

    Raises:
        TypeError: If `value` contains an object of an unsupported type.
    """
    match value:
        case Tensor():
            tensors[path] = value
            return {"tensor": path}
        case np.ndarray() | np.generic():
            tensors[path] = torch.from_numpy(np.array(value))
            return {"array": path}
        case dict():
            keys = encode_state_dict(list(value), tensors, f"{path}/keys")
            return {"dict": [keys, encode_state_dict(list(value.values()), tensors, path)]}
        case list():
            return [encode_state_dict(item, tensors, f"{path}/{index}") for index, item in enumerate(value)]
        case tuple():
            return {"tuple": encode_state_dict(list(value), tensors, path)}
        case deque():
            return {"deque": [encode_state_dict(list(value), tensors, path), value.maxlen]}
        case bool() | int() | float() | str() | None:
            return value
    raise TypeError(
        f"a state_dict() may hold tensors, numbers, text, lists and dicts, but not a {type(value).__name__}"
    )


def decode_state_dict(encoded: Any, tensors: dict[str, Tensor]) -> Any:
    """Invert `encode_state_dict`. The result shares no memory with `tensors`."""
    match encoded:
        case {"tensor": path}:
            return tensors[path].clone()
        case {"array": path}:
            return tensors[path].numpy().copy()[()]  # the index turns an array without dimensions into a scalar
        case {"dict": [keys, values]}:
            return dict(zip(decode_state_dict(keys, tensors), decode_state_dict(values, tensors), strict=True))
        case {"tuple": items}:
            return tuple(decode_state_dict(items, tensors))
        case {"deque": [items, max_length]}:
            return deque(decode_state_dict(items, tensors), max_length)
        case list():
            return [decode_state_dict(item, tensors) for item in encoded]
    return encoded


def _list_file_names(directory: Location) -> list[str]:
    """Return the names of the resume states in `directory`, in the order of their steps."""
    return [name for name in directory.list_names() if name.startswith(STEP_PREFIX) and name.endswith(FILE_SUFFIX)]


def _encode_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _decode_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def _compute_checksum(tensors: dict[str, Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.digest()
