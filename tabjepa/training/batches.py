"""Conversion of a prior's tables into the masked micro-batches that a network reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tabjepa.model.inputs import Cells, get_hidden_indices, send_to_device
from tabjepa.model.interface import get_network_class
from tabjepa.prior.sampling import BatchKey, make_batch
from tabjepa.prior.settings import PriorSettings
from tabjepa.prior.table import Table
from tabjepa.randomness import Purpose, Stream
from tabjepa.training.masking import sample_context_row_count, sample_mask, sample_policy
from tabjepa.training.recipe import STEP_LIMIT, MaskingSettings, Policy, Recipe


@dataclass(frozen=True)
class MicroBatch:
    """Masked tables of one shape, which go through the network together.

    Attributes:
        cells: B tables of R rows and C columns.
        read: [M] the hidden cells, as flat indices into [B, R, C]. They are found on the host, because finding them
            on a GPU would make the host wait for their number.
        position: The index of the first table in the step's whole batch.
    """

    cells: Cells
    read: Tensor
    position: int = 0

    @classmethod
    def from_cells(cls, cells: Cells, position: int = 0) -> Self:
        """Create a micro-batch that reads all hidden cells of `cells`."""
        return cls(cells, get_hidden_indices(cells), position)

    def to(self, device: torch.device) -> Self:
        """Return this micro-batch on `device`, without waiting for the transfer."""
        return type(self)(self.cells.to(device), send_to_device(self.read, device), self.position)

    def pin_memory(self) -> Self:
        """Return a copy in page-locked memory, from which a GPU can copy asynchronously."""
        pinned: dict[str, Any] = {name: tensor.pin_memory() for name, tensor in self.cells.tensors().items()}
        return type(self)(replace(self.cells, **pinned), self.read.pin_memory(), self.position)


def mask_batch(
    tables: Sequence[Table],
    positions: range,
    stream: Stream,
    step: int,
    policy: Policy,
    masking: MaskingSettings,
    recipe: Recipe,
) -> list[MicroBatch]:
    """Mask and standardize some tables of a batch, and group them by shape, so that nothing is padded.

    Args:
        tables: The whole batch.
        positions: The indices of the tables to use, such as one worker's shard.
        stream: With `step` and a table's position, determines that table's mask and column codes.
        step: The number of the batch in `stream`.
        policy: The mask policy.
        masking: The masking settings, which for a validation are not `recipe.masking`.
        recipe: Provides the model's settings and the size of a micro-batch.

    Returns:
        Micro-batches that each have at most `compute.micro_batch_cells` cells, or else a single table.
    """
    model = recipe.model
    scale_class = get_network_class(model).scale
    tables_by_shape: dict[tuple[int, ...], dict[int, Cells]] = {}
    for position in positions:
        values = tables[position].values
        context_row_count = sample_context_row_count(masking, stream, step, len(values))
        mask_rng = stream.make_generator(Purpose.MASK, step, position)
        hidden = sample_mask(mask_rng, policy, np.isnan(values), masking, (stream, step), context_row_count or 0)
        scale = scale_class.of(values[:context_row_count], hidden[:context_row_count])
        codes = scale.codes(stream.make_generator(Purpose.CODES, step, position), model)
        cells = scale.cells(values, hidden, tables[position].class_count, codes, model)
        tables_by_shape.setdefault(values.shape, {})[position] = replace(cells, context_rows=context_row_count)

    max_cell_count = recipe.compute.resolve_micro_batch_cells()
    micro_batches = []
    for (row_count, column_count), cells_by_position in tables_by_shape.items():
        max_table_count = max(1, max_cell_count // (row_count * column_count))
        for group in batched(cells_by_position, max_table_count):
            cells = Cells.concatenate([cells_by_position[position] for position in group])
            micro_batches.append(MicroBatch.from_cells(cells, group[0]))
    return micro_batches


def make_sample_batches(
    recipe: Recipe, step: int, row_count: int, feature_count: int, classification_share: float
) -> list[MicroBatch]:
    """Return two tables of the default prior, which is fast, masked as `recipe` masks them after its warm-up."""
    prior = PriorSettings(
        batch_size=2,
        rows=(row_count, row_count),
        features=(feature_count, feature_count),
        classification_share=classification_share,
        max_classes=recipe.prior.max_classes,
        missing_share=0.5,
    )
    stream = Stream(0)
    tables = make_batch(BatchKey(prior, stream, step))
    policy = sample_policy(recipe.masking, stream, STEP_LIMIT + step)
    return mask_batch(tables, range(len(tables)), stream, step, policy, recipe.masking, recipe)
