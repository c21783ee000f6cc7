"""The JEPA predictor. The latent objective adds it to a network; it is defined here because checkpoints store it."""

import torch
from torch import Tensor, nn

from tabjepa.model.context import Context
from tabjepa.model.inputs import Cells
from tabjepa.model.layers import Linear
from tabjepa.model.settings import ModelSettings
from tabjepa.model.transformer.blocks import Stack
from tabjepa.model.transformer.embedding import ColumnEmbedding

MASK_TOKEN_STD = 0.5


class Predictor(nn.Module):
    """Predicts the target encoder's embeddings of hidden cells from the encoder's embeddings.

    With `settings.mask_tokens`, each hidden cell enters as a learned token plus its column's embedding, and is not a
    key, so hidden cells cannot attend to each other.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.mask_tokens = settings.mask_tokens
        if self.mask_tokens:
            self.token = nn.Parameter(MASK_TOKEN_STD * torch.randn(settings.width))
            self.column = ColumnEmbedding(settings)
        self.stack = Stack(settings, settings.predictor_layers)
        self.out = Linear(settings.width, settings.width, bias=True)

    def forward(
        self, cell_embeddings: Tensor, cells: Cells, query_indices: Tensor, context: Context | None = None
    ) -> Tensor:
        """Map `cell_embeddings` [B, R, C, D] to the predicted embeddings [M, D] of the cells at `query_indices`."""
        is_key = None
        if self.mask_tokens:
            tokens = (self.token + self.column(cells)).to(cell_embeddings.dtype)
            cell_embeddings = torch.where(cells.hidden[..., None], tokens, cell_embeddings)
            is_key = ~cells.hidden
        return self.out(self.stack(cell_embeddings, is_key, context, query_indices))
