"""The pickle format of the estimators.

A pickle holds a format version, the network's settings, its weights as CPU tensors, and the estimator's other
attributes. It names no `nn.Module` class of tabjepa and no device: the network is built again on loading.
"""

import io
import logging
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tabjepa.components.code import SourceCode
from tabjepa.components.spec import ComponentSpec, iterate_components, map_components
from tabjepa.errors import InputError
from tabjepa.inference.in_context import prepare_for_inference
from tabjepa.migrations.pickled_estimators import upgrade_estimator_attributes
from tabjepa.model.inputs import Scale
from tabjepa.model.interface import TableNetwork, initialize_network
from tabjepa.model.settings import ALLOW_IGNORED_KEYS, ModelSettings

# Increase this, and add a migration, whenever a class that a pickle names or one of its attributes changes.
FORMAT_VERSION = 1
# The fitted attributes that refer to the network, or to contexts that it has encoded.
NETWORK_DEPENDENT_ATTRIBUTES = ("ensemble_", "_imputer")
# These are not copied. A Scale prepares tables on the host, so its tensors stay on the CPU on any device.
SHARED_TYPES = (np.ndarray, Scale, type, FunctionType)

logger = logging.getLogger(__name__)


@dataclass
class PickleHeader:
    """The first entry of a pickled state, which takes effect before `pickle` looks up any class in the other entries.

    Every format version must keep this class's import path and `format_version`.

    Attributes:
        format_version: The `FORMAT_VERSION` of the release that wrote the pickle.
        source_files: For each custom component of the network, the contents of its files by their paths.
    """

    format_version: int
    source_files: list[dict[str, bytes]]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Reject a newer format, and make the custom components importable."""
        if state["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"the estimator was pickled in format {state['format_version']}, and this version of tabjepa reads "
                f"formats up to {FORMAT_VERSION}; upgrade tabjepa"
            )
        vars(self).update(state)
        for files in self.source_files:
            SourceCode(files).register_in_process()


class ModuleReference(NamedTuple):
    """Stands in for the submodule of the network that has this qualified name. The network's own name is empty."""

    name: str


def pack_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the state to pickle for an estimator with these `attributes`, which are not modified."""
    if "network_" not in attributes:
        return {"header": PickleHeader(FORMAT_VERSION, []), "attributes": dict(attributes)}
    attributes = dict(attributes)
    network = attributes.pop("network_")
    source_codes = [spec.source_code for _, spec in iterate_components(network.settings)]
    references = {module: ModuleReference(name) for name, module in network.named_modules()}
    return {
        "header": PickleHeader(FORMAT_VERSION, [dict(code.files) for code in source_codes if code is not None]),
        "network_settings": network.settings.model_dump(mode="json"),
        "network_weights": {name: tensor.cpu() for name, tensor in network.state_dict().items()},
        "attributes": attributes | _copy_network_dependents(attributes, references, torch.device("cpu")),
    }


def unpack_state(state: dict[str, Any], estimator_class: type) -> dict[str, Any]:
    """Return the attributes of an unpickled estimator.

    Its network is on the device that its `device` parameter selects in this process, or else on the CPU.

    Args:
        state: What `pack_state` returned, or the state that a release without a format version wrote.
        estimator_class: The class of the estimator.
    """
    if not isinstance(state.get("header"), PickleHeader):
        state = pack_state(upgrade_estimator_attributes(state, estimator_class))
    attributes = state["attributes"]
    if "network_settings" not in state:
        return attributes
    network = _build_network(state["network_settings"], state["network_weights"])
    try:
        network = prepare_for_inference(network, attributes["device"])
    except InputError as error:
        logger.warning("Loading %s on the CPU: %s", estimator_class.__name__, error)
        network = prepare_for_inference(network, "cpu")
    modules = {ModuleReference(name): module for name, module in network.named_modules()}
    device = next(network.parameters()).device
    return attributes | _copy_network_dependents(attributes, modules, device) | {"network_": network}


def _build_network(stored_settings: dict[str, Any], weights: dict[str, Tensor]) -> TableNetwork:
    settings = ModelSettings.model_validate(stored_settings, context=ALLOW_IGNORED_KEYS)
    network = initialize_network(map_components(settings, _unpin_installed_package), seed=0)
    network.load_state_dict(weights)
    return network


def _unpin_installed_package(_key: str, spec: ComponentSpec) -> ComponentSpec:
    """Accept any version of an installed component, as `pickle` does for the classes of every other library."""
    return spec.with_digest(None) if spec.source_code is None else spec


def _copy_network_dependents(
    attributes: dict[str, Any], substitutes: Mapping[Any, Any], device: torch.device
) -> dict[str, Any]:
    """Return a copy of the `NETWORK_DEPENDENT_ATTRIBUTES` among `attributes`.

    The copy holds what a pickle would, so caches that `__getstate__` drops are never transferred.

    Args:
        attributes: An estimator's attributes.
        substitutes: The replacement of each `nn.Module` or `ModuleReference`.
        device: The device of the copy's tensors.
    """
    stream = io.BytesIO()
    pickler = _LeafReplacingPickler(stream, substitutes, device)
    pickler.dump({name: attributes[name] for name in NETWORK_DEPENDENT_ATTRIBUTES if name in attributes})
    stream.seek(0)
    return _LeafRestoringUnpickler(stream, pickler.replacements).load()


class _LeafReplacingPickler(pickle.Pickler):
    """Writes an object graph's structure to `stream`, and keeps its leaves in `replacements`, by the original's id."""

    def __init__(self, stream: io.BytesIO, substitutes: Mapping[Any, Any], device: torch.device) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.substitutes = substitutes
        self.device = device
        self.replacements: dict[int, Any] = {}
        self.originals: list[Any] = []  # Keeps temporary objects alive, so that their ids are not reused.

    def persistent_id(self, value: Any) -> int | None:
        if id(value) in self.replacements:
            return id(value)
        if isinstance(value, nn.Module | ModuleReference) and value in self.substitutes:
            replacement = self.substitutes[value]
        elif isinstance(value, Tensor):
            replacement = value.detach().to(self.device)
        elif isinstance(value, SHARED_TYPES):
            replacement = value
        else:
            return None
        self.originals.append(value)
        self.replacements[id(value)] = replacement
        return id(value)


class _LeafRestoringUnpickler(pickle.Unpickler):
    """Rebuilds the object graph in `stream` around the leaves in `replacements`."""

    def __init__(self, stream: io.BytesIO, replacements: dict[int, Any]) -> None:
        super().__init__(stream)
        self.replacements = replacements

    def persistent_load(self, original_id: int) -> Any:
        return self.replacements[original_id]
