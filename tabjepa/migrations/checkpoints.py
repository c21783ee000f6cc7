"""Readers of the `config.json` of checkpoints that earlier releases wrote."""

from collections.abc import Mapping
from typing import Any


def migrate_checkpoint_prior(prior: Mapping[str, Any]) -> dict[str, Any]:
    """Add the version to the stored settings of a prior that predates versions, and so is version 1."""
    return {"version": 1, **prior}
