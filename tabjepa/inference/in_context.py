"""One forward pass over the context rows, followed by passes over any query rows that attend to them."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from sklearn.utils import gen_batches
from torch import Tensor

from tabjepa.devices import select_device
from tabjepa.errors import InputError
from tabjepa.model.context import Context
from tabjepa.model.inputs import Cells, get_hidden_indices
from tabjepa.model.interface import TableNetwork
from tabjepa.randomness import Purpose, Stream

MAX_CHUNK_CELLS = 32_768
MAX_CHUNK_ROWS = 1_024
# With `widen_support`, the most extreme target lies at most this far towards the edge of the bins.
MAX_SUPPORT_FRACTION = 0.92

# Maps cells and the flat indices [M] of the hidden ones to an output [M, ...].
type CellFunction = Callable[[Cells, Tensor], Tensor]


def prepare_for_inference(network: TableNetwork, device: str = "auto") -> TableNetwork:
    """Return a frozen copy of `network` in its `inference_dtype`, on `device` ("auto", "cpu" or "cuda")."""
    dtype = network.inference_dtype
    prepared = copy.deepcopy(network).to(select_device(device), dtype)
    prepared.compute_in(dtype)
    return prepared.requires_grad_(False).eval()


class EncodedContext:
    """Context rows that a network has encoded once, for any number of queries.

    Args:
        network: The network, as `prepare_for_inference` returns it.
        features: The context's features [rows, columns], with NaN in missing cells.
        target: The context's class ids or target values [rows].
        class_count: The number of classes, or 0 for regression.
        widen_support: Whether to rescale a regression's target where the bins would not reach its most extreme value.

    Attributes:
        context: What each layer has stored of the context rows.
        scale: The standardization that was fitted on the context rows.
        target_mean: The target value that a standardized prediction of 0 stands for.
        target_std: The target's unit after standardization. It is 0 for a constant target, which is predicted exactly.
    """

    def __init__(
        self,
        network: TableNetwork,
        features: np.ndarray,
        target: np.ndarray,
        class_count: int,
        widen_support: bool = False,
    ) -> None:
        self.network = network
        self.class_count = class_count
        self.context = Context()
        values = np.column_stack([features, target]).astype(np.float64)
        is_hidden = np.zeros(values.shape, dtype=bool)
        self.scale = network.scale.of(values, is_hidden)
        if widen_support:
            max_deviation = np.abs(target - self.scale.mean[-1]).max()
            min_std = max_deviation / (MAX_SUPPORT_FRACTION * network.settings.support)
            self.scale.deviation[-1] = max(self.scale.deviation[-1], min_std)
        self.column_codes = self.scale.codes(Stream(0).make_generator(Purpose.CODES), network.settings)
        target_varies = np.nanmax(target) > np.nanmin(target)
        self.target_std = float(self.scale.deviation[-1] if target_varies else 0)
        self.target_mean = float(self.scale.mean[-1] if target_varies else np.nanmax(target))
        cells = self.make_cells(values, is_hidden)
        with torch.no_grad():
            network(cells, get_hidden_indices(cells), self.context)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the class probabilities [rows, classes], or a regression's means [rows]."""
        if self.class_count:
            return self._map_target_cells(features, self._compute_class_probabilities)
        return self._map_target_cells(features, self._compute_means) * self.target_std + self.target_mean

    def predict_mean_and_quantiles(self, features: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return each row's mean and its quantiles at `levels` [rows, 1 + levels], from one forward pass."""

        def compute_standardized(cells: Cells, query_indices: Tensor) -> Tensor:
            bins = self.network.bins
            logits = self.network(cells, query_indices, self.context)
            means = bins.point_prediction(logits, cells, query_indices)
            return torch.column_stack([means, bins.quantiles(logits, levels)])

        return self._map_target_cells(features, compute_standardized) * self.target_std + self.target_mean

    def embed(self, features: np.ndarray) -> np.ndarray:
        """Return the vectors [rows, width] from which the head would predict each row's target."""
        return self._map_target_cells(features, self._compute_latents)

    @torch.no_grad()
    def map_hidden_cells(self, values: np.ndarray, is_hidden: np.ndarray, function: CellFunction) -> np.ndarray:
        """Apply `function` to query rows, a chunk at a time, and concatenate its outputs.

        Args:
            values: The query rows [rows, columns], with the target in the last column.
            is_hidden: The cells to hide from the network [rows, columns].
            function: Computes the output for the hidden cells of one chunk.

        Returns:
            The outputs in float64, in the order of `values[is_hidden]`.

        Raises:
            InputError: If an output is not finite.
        """
        chunk_row_count = max(1, min(MAX_CHUNK_ROWS, MAX_CHUNK_CELLS // len(self.column_codes)))
        chunk_outputs = []
        for rows in gen_batches(len(values), chunk_row_count):
            cells = self.make_cells(np.where(is_hidden[rows], 0, values[rows]), is_hidden[rows])
            chunk_outputs.append(function(cells, get_hidden_indices(cells)).double().cpu().numpy())
        outputs = np.concatenate(chunk_outputs)
        if not np.isfinite(outputs).all():
            raise InputError("the checkpoint's output is not finite; its weights are corrupt or have diverged")
        return outputs

    def make_cells(self, values: np.ndarray, is_hidden: np.ndarray) -> Cells:
        """Return rows [rows, columns] as the network's input, standardized like the context and on its device."""
        cells = self.scale.cells(values, is_hidden, self.class_count, self.column_codes, self.network.settings)
        cells = cells.to(next(self.network.parameters()).device)
        return cells.double() if self.network.dtype == torch.float64 else cells

    def _map_target_cells(self, features: np.ndarray, function: CellFunction) -> np.ndarray:
        values = np.column_stack([features, np.zeros(len(features))])
        is_hidden = np.zeros(values.shape, dtype=bool)
        is_hidden[:, -1] = True
        return self.map_hidden_cells(values, is_hidden, function)

    def _compute_class_probabilities(self, cells: Cells, query_indices: Tensor) -> Tensor:
        logits = self.network(cells, query_indices, self.context)
        return self.network.bins.class_probabilities(logits, cells, self.class_count)

    def _compute_means(self, cells: Cells, query_indices: Tensor) -> Tensor:
        logits = self.network(cells, query_indices, self.context)
        return self.network.bins.point_prediction(logits, cells, query_indices)

    def _compute_latents(self, cells: Cells, query_indices: Tensor) -> Tensor:
        return self.network.read_out(cells, query_indices, self.context).latents
