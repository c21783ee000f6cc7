"""Networks whose kernel layers estimate the target, and whose transformer reads those estimates and blends them."""

import re
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from tabjepa.model.context import Context
from tabjepa.model.inputs import Cells
from tabjepa.model.interface import Reading, TableNetwork
from tabjepa.model.kernel.blend import Blend
from tabjepa.model.kernel.encoder import CellEncoder
from tabjepa.model.kernel.inputs import KernelScale
from tabjepa.model.kernel.regression import KernelEstimates, KernelStack, encode_targets
from tabjepa.model.settings import ModelSettings
from tabjepa.model.transformer.network import Transformer

# Added to a table's error in the kernel loss. Otherwise a table without noise would outweigh all others.
TABLE_ERROR_OFFSET = 0.03


class KernelNetwork(Transformer):
    """The `transformer` network with `settings.kernels`, which read fixed basis functions."""

    scale = KernelScale
    inference_dtype = torch.float64  # the kernel layers magnify rounding errors
    ignores_order = True
    takes_overview = True
    loss_names = ("kernel",)

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.kernels = KernelStack(settings)
        self.blend = Blend(settings)
        if settings.blend:
            # The head starts at zero, since the blended distribution is a far better start than a random one.
            for parameter in (*self.head.out.parameters(), self.head.label.weight):
                nn.init.zeros_(parameter)

    def read_out(self, cells: Any, read: Tensor, context: Context | None = None) -> Reading:
        """Run the kernel layers and then the transformer, on `KernelCells`."""
        return self._run_transformer(self.encoder, self.kernels(cells, context), cells, read, context)

    def own_losses(self, reading: Reading, cells: Cells) -> dict[str, Tensor]:
        """Return the kernel loss, without which the kernel layers train poorly."""
        return {"kernel": compute_kernel_loss(reading.estimates, cells)}

    def _run_transformer(
        self, encoder: nn.Module, estimates: KernelEstimates, cells: Any, query_indices: Tensor, context: Context | None
    ) -> Reading:
        latents = encoder(cells, query_indices, context=context, hints=self.blend.compute_hints(estimates, cells))
        logits = self.head(latents, cells, query_indices)
        if self.settings.blend:
            logits = logits + self.blend(latents, estimates, cells, query_indices)
        return Reading(logits, latents, estimates)


class EncodedKernelNetwork(KernelNetwork):
    """The `transformer` network with `settings.kernels` and `settings.learned_features`.

    Attributes:
        encoder: The `CellEncoder` that computes the kernel layers' basis functions. A latent loss trains this module.
        reader: The transformer's encoder.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.reader = self.encoder
        self.encoder = CellEncoder(settings)  # type: ignore[assignment]

    def read_out(self, cells: Any, read: Tensor, context: Context | None = None) -> Reading:
        """Compute the learned basis functions, then run the kernel layers and the transformer."""
        basis = cast(CellEncoder, self.encoder).compute_basis(cells, context)
        estimates = self.kernels(replace(cells, basis=basis), context)
        return self._run_transformer(self.reader, estimates, cells, read, context)

    def inherited(self, trained: TableNetwork) -> dict[str, Tensor]:
        """Return the weights of `trained`, which may be a `KernelNetwork` with fixed basis functions.

        The untrained encoder reproduces those functions, so the predictions are then unchanged.
        """
        if isinstance(trained, EncodedKernelNetwork):
            return trained.state_dict()
        weights = {re.sub(r"^encoder\.", "reader.", name): weight for name, weight in trained.state_dict().items()}
        return weights | self.encoder.state_dict(prefix="encoder.")

    def compute_in(self, dtype: torch.dtype, *, recompute: bool = False, compiled: bool = False) -> None:
        """Configure the forward pass, and make the transformer embed cells in `dtype`."""
        super().compute_in(dtype, recompute=recompute, compiled=compiled)
        self.reader.dtype = dtype


def compute_kernel_loss(estimates: KernelEstimates, cells: Cells) -> Tensor:
    """Sum over hidden targets the layers' mean squared error, each relative to its leave-one-out error on the table."""
    squared_errors = (estimates.scores - encode_targets(cells)[:, :, None]).square().sum(dim=-1)
    relative_errors = (squared_errors / (estimates.errors[:, None] + TABLE_ERROR_OFFSET)).mean(dim=-1)
    return (relative_errors * cells.hidden[..., -1]).sum()
