"""Keyed randomness.

Each draw is a function of (purpose, stream, step, position). No generator state lasts from one step to the next, so a
run resumes from its step number alone, and any worker can make any draw.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """What a generator's draws are used for. The values are part of every key, so changing one changes every run."""

    SHAPE = 1
    TABLE = 2
    MISSING = 3
    POLICY = 4
    MASK = 5
    CODES = 6
    SPLIT = 7
    CLASSES = 8
    TORCH = 9
    BATCH_MASK = 10
    CONTEXT = 11
    ROWS = 12
    SOURCE = 13
    REUSE = 14


@dataclass(frozen=True)
class Stream:
    """Identifies a sequence of batches.

    Attributes:
        seed: The seed of the run, or of the validation.
        held_out: Whether the batches are for validation. Such a stream shares no key with any training stream.
        stage: The number of training stages that precede the one that uses the stream.
    """

    seed: int
    held_out: bool = False
    stage: int = 0

    def make_generator(self, purpose: Purpose, step: int = 0, position: int = 0) -> np.random.Generator:
        """Return a new generator for `purpose`, for the table at index `position` in the batch of `step`."""
        # All keys have the same length, because NumPy pads shorter ones with zeros, which would make them collide.
        return np.random.default_rng([int(purpose), 2 * self.stage + self.held_out, self.seed, step, position])


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a number between `low` and `high` whose logarithm is uniformly distributed."""
    return float(low * (high / low) ** rng.random())
