"""Three methods that impute the missing cells of a numeric table.

A row's imputed values depend only on that row and on the context.
"""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from torch import Tensor

from tabjepa.inference.ensemble import InContextClassifier, InContextRegressor
from tabjepa.inference.in_context import EncodedContext
from tabjepa.inference.views import EnsembleBudget
from tabjepa.model.bins import compute_bin_centers
from tabjepa.model.inputs import Cells
from tabjepa.model.interface import TableNetwork
from tabjepa.model.layers import apply_layer_norm

# The latents' decoders are fitted on this many copies of the held-out rows, each with this fraction of cells hidden.
DECODER_MASK_COUNT = 8
DECODER_MASK_FRACTION = 0.2
MIN_DECODER_EXAMPLES = 8
DECODER_RIDGE_PENALTIES = np.logspace(0, 4, 9)
MAX_STEP_SIZE_ROWS = 256


class Imputer(Protocol):
    """Imputes rows that have the columns of the table on which it was fitted."""

    def impute_missing(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of `values` [rows, columns] with each NaN replaced."""


class ColumnwiseImputer:
    """Predicts each column in turn as the target, with the rows in which it is observed as the context.

    Args:
        network: The network, as `prepare_for_inference` returns it.
        values: The training rows [rows, columns], with NaN in missing cells.
        is_categorical: Whether each column holds the codes of categories [columns].
        budget: The ensemble of each column's model.
    """

    def __init__(
        self, network: TableNetwork, values: np.ndarray, is_categorical: np.ndarray, budget: EnsembleBudget
    ) -> None:
        self.network = network
        self.values = values
        self.is_categorical = is_categorical
        self.budget = budget
        self._column_models: dict[int, InContextClassifier | InContextRegressor] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes without the encoded contexts."""
        return vars(self) | {"_column_models": {}}

    def impute_missing(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of `values` [rows, columns] with each NaN replaced."""
        imputed = values.copy()
        self.impute_columns(values, np.ones(values.shape[1], dtype=bool), imputed)
        return imputed

    def impute_columns(self, values: np.ndarray, is_selected: np.ndarray, output: np.ndarray) -> None:
        """Predict the missing cells of `values` in the columns that `is_selected` marks, and write them to `output`."""
        is_missing = np.isnan(values)
        for column in np.flatnonzero(is_missing.any(axis=0) & is_selected).tolist():
            rows = is_missing[:, column]
            output[rows, column] = self._get_column_model(column).predict(np.delete(values[rows], column, axis=1))

    def _get_column_model(self, column: int) -> InContextClassifier | InContextRegressor:
        """Return a column's model, which is fitted on first use, since most columns never need one."""
        if column not in self._column_models:
            observed = self.values[~np.isnan(self.values[:, column])]
            model_class = InContextClassifier if self.is_categorical[column] else InContextRegressor
            model = model_class(self.network, self.budget)
            self._column_models[column] = model.fit(np.delete(observed, column, axis=1), observed[:, column])
        return self._column_models[column]


class ValueHeadImputer:
    """Hides all missing cells of a row in one forward pass, and takes the value head's mean for each.

    Args:
        network: The network, as `prepare_for_inference` returns it.
        values: The context rows [rows, columns], with NaN in missing cells.
    """

    def __init__(self, network: TableNetwork, values: np.ndarray) -> None:
        self.network = network
        self.encoded = EncodedContext(network, values[:, :-1], values[:, -1], class_count=0)

    def impute_missing(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of `values` [rows, columns] with each NaN replaced."""
        is_missing = np.isnan(values)
        _, columns = is_missing.nonzero()
        scale = self.encoded.scale
        imputed = values.copy()
        imputed[is_missing] = (
            self._predict_standardized(values, is_missing) * scale.deviation[columns] + scale.mean[columns]
        )
        return imputed

    def _predict_standardized(self, values: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
        """Return the standardized value of each hidden cell, in the order of `values[is_hidden]`."""

        def compute_means(cells: Cells, query_indices: Tensor) -> Tensor:
            probabilities = self.network(cells, query_indices, self.encoded.context).softmax(dim=-1)
            bin_centers = compute_bin_centers(self.network.settings, query_indices.device)
            return probabilities @ bin_centers.to(probabilities.dtype)

        return self.encoded.map_hidden_cells(values, is_hidden, compute_means)


class LatentImputer(ValueHeadImputer):
    """Decodes the predictor's latents with one ridge regression per column.

    The regressions are fitted on cells that are hidden at random in a third of the rows. The rest are the context.

    Args:
        network: A network with a predictor, as `prepare_for_inference` returns it.
        values: The training rows [rows, columns], with NaN in missing cells.
        round_count: The number of rounds over which a row's missing cells are divided. Each round's latents are added
            to the cell embeddings, where later rounds attend to them. No value is decoded in between.
        seed: Seeds the split of the rows and the masks.

    Attributes:
        step_size: The factor with which a latent is added to its cell's embedding.
        decoders: The regression of each column that had enough examples, by the column's index.
    """

    def __init__(self, network: TableNetwork, values: np.ndarray, round_count: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        held_out_rows, context_rows = np.split(rng.permutation(values), [len(values) // 3])
        is_empty_column = np.isnan(context_rows).all(axis=0)
        context_rows[0] = np.where(is_empty_column, np.nanmean(values, axis=0), context_rows[0])
        super().__init__(network, context_rows)
        self.round_count = round_count
        self.step_size = 0.0
        self.decoders: dict[int, RidgeCV] = {}
        self._encode_predictor_context(context_rows)
        self._fit_decoders(np.tile(held_out_rows, (DECODER_MASK_COUNT, 1)), rng)

    @torch.no_grad()
    def _encode_predictor_context(self, context_rows: np.ndarray) -> None:
        cells = self.encoded.make_cells(context_rows, np.zeros(context_rows.shape, dtype=bool))
        no_queries = torch.zeros(0, dtype=torch.long, device=cells.values.device)
        self.network.predict_latents(cells, no_queries, self.encoded.context)

    def _fit_decoders(self, values: np.ndarray, rng: np.random.Generator) -> None:
        is_observed = ~np.isnan(values)
        is_hidden = (rng.random(values.shape) < DECODER_MASK_FRACTION) | ~is_observed
        if not (is_hidden & is_observed).any():
            return
        self.step_size = self._estimate_step_size(values, is_hidden & is_observed)
        latents = self._predict_latents(values, is_hidden)
        _, columns = is_hidden.nonzero()
        standardized = ((values - self.encoded.scale.mean) / self.encoded.scale.deviation)[is_hidden]
        for column in range(values.shape[1]):
            is_example = (columns == column) & is_observed[is_hidden]
            if is_example.sum() >= MIN_DECODER_EXAMPLES:
                decoder = RidgeCV(alphas=DECODER_RIDGE_PENALTIES)
                self.decoders[column] = decoder.fit(latents[is_example], standardized[is_example])

    def _predict_standardized(self, values: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
        latents = self._predict_latents(values, is_hidden)
        _, columns = is_hidden.nonzero()
        standardized = np.zeros(len(columns))  # A column without a decoder gets its mean.
        for column in self.decoders.keys() & set(columns):
            standardized[columns == column] = self.decoders[column].predict(latents[columns == column])
        return standardized

    @torch.no_grad()
    def _estimate_step_size(self, values: np.ndarray, is_hidden: np.ndarray) -> float:
        """Return how far observing a cell moves its embedding. A normalized latent gives only a direction."""
        rows = np.flatnonzero(is_hidden.any(axis=1))[:MAX_STEP_SIZE_ROWS]
        cells = self.encoded.make_cells(values[rows], is_hidden[rows])
        difference = self._embed_cells(cells.unmasked()) - self._embed_cells(cells)
        return float(difference[cells.hidden].std())

    def _embed_cells(self, cells: Cells) -> Tensor:
        return self.network.predictor_input(cells, self.encoded.context)

    def _predict_latents(self, values: np.ndarray, is_hidden: np.ndarray) -> np.ndarray:
        return self.encoded.map_hidden_cells(values, is_hidden, self._predict_latents_in_rounds)

    def _predict_latents_in_rounds(self, cells: Cells, query_indices: Tensor) -> Tensor:
        assert self.network.predictor is not None
        cell_embeddings = self._embed_cells(cells)
        hidden_ranks = cells.hidden.cumsum(dim=-1) - 1
        hidden_counts = cells.hidden.sum(dim=-1, keepdim=True).clamp(min=1)
        cell_rounds = (hidden_ranks * self.round_count // hidden_counts).where(cells.hidden, -1)
        latents = cell_embeddings.new_zeros(len(query_indices), cell_embeddings.shape[-1])
        for round_index in range(self.round_count):
            is_current_cell = cell_rounds == round_index
            is_current_query = is_current_cell.flatten()[query_indices]
            pending_cells = replace(cells, hidden=cell_rounds >= round_index)
            latents[is_current_query] = self.network.predictor(
                cell_embeddings, pending_cells, query_indices[is_current_query], self.encoded.context
            )
            updated = cell_embeddings[is_current_cell] + self.step_size * latents[is_current_query]
            cell_embeddings[is_current_cell] = apply_layer_norm(updated)
        return latents


@dataclass(frozen=True)
class MixedTypeImputer:
    """Imputes numbers with one method and categories column by column.

    The other methods predict a mean, and the mean of two levels' codes may be the code of a third level.
    """

    numeric_imputer: Imputer
    categorical_imputer: ColumnwiseImputer

    def impute_missing(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of `values` [rows, columns] with each NaN replaced."""
        imputed = self.numeric_imputer.impute_missing(values)
        self.categorical_imputer.impute_columns(values, self.categorical_imputer.is_categorical, imputed)
        return imputed
