"""Selects each step's mask policy, and turns the mask that a policy proposes into a valid one."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.random import Generator

from tabjepa.components.loading import bind_component, describe_value, make_component_error
from tabjepa.randomness import Purpose, Stream
from tabjepa.training.recipe import MaskingSettings, Policy, PolicySettings

MIN_CONTEXT_ROW_COUNT = 8
MIN_QUERY_ROW_COUNT = 2
# The stream and step of a table that is masked outside any run.
DEFAULT_BATCH_ID = (Stream(0), 0)


def sample_policy(masking: MaskingSettings, stream: Stream, step: int) -> Policy:
    """Return the mask policy of `step`, which counts from 1: the warm-up's, or a uniformly random one."""
    if step <= masking.warmup_steps:
        return masking.warmup_policy
    index = stream.make_generator(Purpose.POLICY, step).integers(len(masking.policies))
    return masking.policies[index]


def sample_context_row_count(masking: MaskingSettings, stream: Stream, step: int, row_count: int) -> int | None:
    """Return how many rows at the top of each table of `step` are context rows, which are never hidden.

    The result is None if `masking.context_share` is unset, so that cells of any row may be hidden.
    """
    if masking.context_share is None:
        return None
    context_fraction = stream.make_generator(Purpose.CONTEXT, step).uniform(*masking.context_share)
    context_row_count = max(int(row_count * context_fraction), MIN_CONTEXT_ROW_COUNT)
    return min(context_row_count, row_count - MIN_QUERY_ROW_COUNT)


def sample_mask(
    rng: Generator,
    policy: Policy,
    missing: np.ndarray,
    masking: MaskingSettings,
    batch_id: tuple[Stream, int] = DEFAULT_BATCH_ID,
    context_row_count: int = 0,
) -> np.ndarray:
    """Select the cells of one table to hide.

    Args:
        rng: The table's generator.
        policy: Proposes the mask.
        missing: [rows, columns] booleans: the missing cells. The target is the last column.
        masking: Provides the arguments of built-in policies.
        batch_id: The stream and step of the table's batch.
        context_row_count: The number of rows at the top that the policy does not see, and that stay visible.

    Returns:
        [rows, columns] booleans. At least one cell is hidden, no missing cell is, and no column loses all its values.
    """
    hidden = np.zeros_like(missing)
    hidden[context_row_count:] = call_policy(rng, policy, missing[context_row_count:], masking, batch_id)
    hidden &= ~missing
    is_fully_hidden = (hidden | missing).all(axis=0) & hidden.any(axis=0)
    for column in np.flatnonzero(is_fully_hidden):
        hidden_rows = np.flatnonzero(hidden[:, column])
        hidden[rng.choice(hidden_rows), column] = False
    if not hidden.any():
        hidden[rng.integers(context_row_count, len(missing)), -1] = True
    return hidden


def call_policy(
    rng: Generator,
    policy: Policy,
    missing: np.ndarray,
    masking: MaskingSettings,
    batch_id: tuple[Stream, int] = DEFAULT_BATCH_ID,
) -> np.ndarray:
    """Return the mask that `policy` proposes, unchanged. The arguments are those of `sample_mask`.

    A policy with a parameter named `batch_rng` gets a generator that starts in the same state for all tables of a step.

    Raises:
        ComponentError: If the policy does not return booleans of the shape of `missing`.
    """
    function = _bind_policy(policy, masking)
    keywords = {}
    if "batch_rng" in function.keywords:
        stream, step = batch_id
        keywords["batch_rng"] = stream.make_generator(Purpose.BATCH_MASK, step)
    hidden = function(rng, missing.copy(), **keywords)
    if not (isinstance(hidden, np.ndarray) and hidden.shape == missing.shape and hidden.dtype == bool):
        raise make_component_error(
            get_policy_spec(policy),
            f"returned {describe_value(hidden)}, but should return a NumPy array of booleans with the shape of "
            f"`missing`, {list(missing.shape)}",
        )
    return hidden


def get_policy_spec(policy: Policy) -> PolicySettings:
    """Return `policy`, which may be just the name of a built-in one, as a component specification."""
    return PolicySettings(name=policy) if isinstance(policy, str) else policy


@lru_cache(maxsize=64)
def _bind_policy(policy: Policy, masking: MaskingSettings) -> partial[Any]:
    spec = get_policy_spec(policy)
    defaults = {} if spec.is_custom else {"share": masking.share, "target_share": masking.target_share}
    return bind_component(spec, batch_rng=None, **defaults)
