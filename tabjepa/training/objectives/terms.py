"""The input and the output of a loss term, and the value loss (equation 1 of the paper).

In the shapes, B tables have R rows and C columns, M of their cells are hidden, and D is `model.width`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from tabjepa.model.inputs import Cells
from tabjepa.model.interface import Reading, TableNetwork


@dataclass
class ForwardPass:
    """A loss term's `batch` argument: a micro-batch, and the network's output on it, which the terms share.

    Attributes:
        network: The network.
        cells: The masked tables.
        read: [M] the hidden cells, as flat indices into [B, R, C].
        step: The training step, from 1.
    """

    network: TableNetwork
    cells: Cells
    read: Tensor
    step: int = 0

    @cached_property
    def reading(self) -> Reading:
        """The network's output at the hidden cells. The first access runs the network."""
        return self.network.read_out(self.cells, self.read)

    @property
    def logits(self) -> Tensor:
        """[M, bins] the head's output. The logits of classes that a table lacks are -inf."""
        return self.reading.logits

    @property
    def latents(self) -> Tensor:
        """[M, D] the head's input, in fp32."""
        return self.reading.latents.float()

    @property
    def predictions(self) -> Tensor:
        """[M] the means of the predicted distributions, on the standardized scale."""
        return self.network.bins.point_prediction(self.logits, self.cells, self.read)

    @property
    def truth(self) -> Tensor:
        """[M] the true values of the hidden cells, on the standardized scale."""
        return self.network.bins.true_values(self.cells, self.read)


class LossSum(NamedTuple):
    """A term's loss on one micro-batch, before averaging.

    A step divides the sum of all totals by the sum of all counts, so its loss does not depend on how the batch is
    split over workers and micro-batches.

    Attributes:
        total: The summed loss, as a scalar.
        count: The number of items in the sum. None stands for the number of hidden cells.
    """

    total: Tensor
    count: Tensor | float | None = None  # type: ignore[assignment]  # shadows tuple.count


def compute_value_loss(batch: ForwardPass) -> LossSum:
    """Return the cross-entropy between the head's logits and the true bins of the hidden cells (equation 1)."""
    true_bins = batch.network.bins.true_bins(batch.cells, batch.read)
    return LossSum(functional.cross_entropy(batch.logits, true_bins, reduction="sum"))
