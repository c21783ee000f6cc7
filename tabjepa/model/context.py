"""The cache through which a fitted model's test rows attend to its training rows."""

from dataclasses import dataclass, field, is_dataclass
from typing import Any

from torch import Tensor, nn


@dataclass
class Context:
    """What each layer has computed of the context rows, such as their keys and values in a column attention.

    The first pass that is given a context fills it. The rows of later passes attend to the cached values instead of
    to each other, so test rows never affect each other.

    Attributes:
        stored: The cached values of each layer.
    """

    stored: dict[nn.Module, tuple[Any, ...]] = field(default_factory=dict)

    def keep(self, layer: nn.Module, *values: Any) -> tuple[Any, ...]:
        """Cache `values` if this is the first call for `layer`, and return the values of that first call.

        An attention layer calls it as `keys, values = context.keep(self, keys, values)`.
        """
        return self.stored.setdefault(layer, values)

    def bytes_held(self) -> int:
        """Return the size in bytes of the cached tensors, including those in lists, tuples and dataclasses."""
        return _count_tensor_bytes(list(self.stored.values()))


def _count_tensor_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(_count_tensor_bytes, value))
    if is_dataclass(value):
        return sum(map(_count_tensor_bytes, vars(value).values()))
    return 0
