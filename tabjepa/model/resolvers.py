"""The registry of checkpoint URI schemes that packages above `model` implement, such as MLflow's.

This module imports only the standard library, so that `import tabjepa` can register resolvers at no cost.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

# Downloads the checkpoint that a URI names, and returns its local directory.
CheckpointResolver = Callable[[str], Path]

_resolvers_by_prefix: dict[str, CheckpointResolver] = {}


def register_checkpoint_resolver(prefixes: Iterable[str], resolver: CheckpointResolver) -> None:
    """Make `resolver` handle every checkpoint address that starts with one of `prefixes`."""
    _resolvers_by_prefix.update(dict.fromkeys(prefixes, resolver))


def resolve_checkpoint_uri(address: str) -> str:
    """Return the local directory of the checkpoint at `address`, or `address` itself if no resolver handles it."""
    for prefix, resolver in _resolvers_by_prefix.items():
        if address.startswith(prefix):
            return str(resolver(address))
    return address
