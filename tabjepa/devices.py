"""Detection of the CUDA GPUs that the installed torch can run on, and selection of a device.

The functions import torch when they are called, because the import takes seconds and planning seldom needs it.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from tabjepa.errors import InputError, NoUsableGpuError

if TYPE_CHECKING:
    import torch

DEVICE_NAMES = ("auto", "cpu", "cuda")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GpuInventory:
    """The GPUs that a process sees.

    Attributes:
        usable_indices: The CUDA indices of the GPUs that torch can run on.
        skip_reasons: Why each of the other GPUs is unusable, or why CUDA as a whole is.
    """

    usable_indices: tuple[int, ...] = ()
    skip_reasons: tuple[str, ...] = ()

    def require_gpu(self, requester: str, index: int | None = None) -> None:
        """Raise NoUsableGpuError unless GPU `index`, or by default any, is usable. `requester` starts the message."""
        is_usable = bool(self.usable_indices) if index is None else index in self.usable_indices
        if not is_usable:
            raise NoUsableGpuError(f"{requester}, but there is no usable GPU: {'; '.join(self.skip_reasons)}")


@cache
def detect_gpus() -> GpuInventory:
    """Return this process's GPU inventory, and log once why each GPU that is present is skipped."""
    import torch

    try:
        inventory = _inspect_cuda_devices()
    except (AssertionError, RuntimeError) as error:  # torch raises AssertionError if it was built without CUDA
        inventory = GpuInventory(skip_reasons=(" ".join(str(error).split()),))
    # The count comes from NVML, which also answers when CUDA cannot start.
    if torch.cuda.device_count():
        for reason in inventory.skip_reasons:
            logger.warning("Skipping a GPU: %s", reason)
    elif torch.backends.mps.is_available() or torch.xpu.is_available():
        logger.info("Skipping an Apple or Intel GPU: only CUDA devices are supported")
    return inventory


def select_device(requested: str, requester: str = "device is cuda") -> "torch.device":
    """Return the device for `requested`, one of DEVICE_NAMES. Only "auto" falls back to the CPU.

    The current CUDA device is preferred. If it is unusable, the first usable one becomes current, since compiled
    kernels launch on the current device.

    Raises:
        InputError: If `requested` is not in DEVICE_NAMES.
        NoUsableGpuError: If `requested` is "cuda" and no GPU is usable. `requester` starts the message.
    """
    import torch

    if requested not in DEVICE_NAMES:
        raise InputError(f"device is {requested!r}; it should be auto, cpu or cuda")
    if requested == "cpu":
        return torch.device("cpu")
    inventory = detect_gpus()
    if requested == "cuda":
        inventory.require_gpu(requester)
    if not inventory.usable_indices:
        return torch.device("cpu")
    index = torch.cuda.current_device()
    if index not in inventory.usable_indices:
        index = inventory.usable_indices[0]
        torch.cuda.set_device(index)
    return torch.device("cuda", index)


def is_capability_supported(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Return whether code built for `architectures`, such as "sm_90", runs on a GPU of this compute `capability`.

    A binary (sm_XY) runs on later minor versions of its major version, and PTX (compute_XY) on all later versions.
    The suffix "a" restricts either to exactly its version, and "f" to its major version. A build that lists no NVIDIA
    architecture, such as ROCm's, is assumed to support its devices.
    """
    matches = [re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name) for name in architectures]
    targets = [match.groups() for match in matches if match]
    for code_type, major, minor, suffix in targets:
        version = (int(major), int(minor))
        if suffix == "a":
            is_supported = capability == version
        elif suffix == "f" or code_type == "sm":
            is_supported = capability >= version and capability[0] == version[0]
        else:
            is_supported = capability >= version
        if is_supported:
            return True
    return not targets


def _inspect_cuda_devices() -> GpuInventory:
    """Check each visible GPU against the torch build. If CUDA cannot start, raise torch's error with the cause."""
    import torch

    if not torch.cuda.is_available():
        torch.cuda.init()
        return GpuInventory(skip_reasons=("torch.cuda.is_available() is False",))
    architectures = torch.cuda.get_arch_list()
    usable_indices = []
    skip_reasons = []
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if is_capability_supported((major, minor), architectures):
            usable_indices.append(index)
        else:
            skip_reasons.append(
                f"GPU {index} ({torch.cuda.get_device_name(index)}) has compute capability {major}.{minor}, "
                f"and torch {torch.__version__} is built for {', '.join(architectures)}"
            )
    return GpuInventory(tuple(usable_indices), tuple(skip_reasons))
