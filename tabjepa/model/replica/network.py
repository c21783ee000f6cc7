"""The encoder, head and predictor of the paper's authors. One pass of the encoder feeds the head and the predictor."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabjepa.model.context import Context
from tabjepa.model.inputs import Cells
from tabjepa.model.interface import Reading, TableNetwork
from tabjepa.model.layers import Linear, select_cells, to_full_precision
from tabjepa.model.replica.blocks import BlockOptions, Stack
from tabjepa.model.replica.inputs import ReplicaBins, ReplicaScale
from tabjepa.model.settings import ModelSettings

TOKEN_INIT_STD = 0.02


def _make_learned_tokens(*shape: int) -> nn.Parameter:
    return nn.Parameter(TOKEN_INIT_STD * torch.randn(shape))


class Encoder(nn.Module):
    """A linear embedding of each value, learned CLS columns, and a stack of blocks.

    Attributes:
        unseen: The embedding [D] of a hidden or missing cell.
        cls_embedding: The embeddings [cls_column_count, D] that precede each row's cells.
    """

    def __init__(self, settings: ModelSettings, cls_column_count: int, options: BlockOptions) -> None:
        super().__init__()
        self.rotary = options.rotary
        self.embedding = Linear(1, settings.width, bias=True)
        self.unseen = _make_learned_tokens(settings.width)
        self.cls_embedding = _make_learned_tokens(cls_column_count, settings.width) if cls_column_count else None
        self.stack = Stack(settings, settings.layers, options)

    def forward(
        self,
        cells: Cells,
        query_indices: Tensor | None,
        context: Context | None,
        visible_keys_only: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        """Embed `cells` as [B, R, C, D] in `dtype`, or as [M, D] for the flat `query_indices`.

        With `visible_keys_only`, no other cell of its row attends to a hidden or missing cell.
        """
        is_unseen = cells.hidden | cells.missing
        value_embeddings = self.embedding(cells.values.masked_fill(is_unseen, 0)[..., None])
        x = torch.where(is_unseen[..., None], self.unseen, value_embeddings)
        if not self.rotary:
            x = x + cells.codes[:, None]
        if self.cls_embedding is not None:
            x = torch.cat([self.cls_embedding.expand(*x.shape[:2], -1, -1), x], dim=2)
        cls_column_count = x.shape[2] - is_unseen.shape[2]
        is_row_key = ~functional.pad(is_unseen, (cls_column_count, 0)) if visible_keys_only else None
        return self.stack(x.to(dtype), is_row_key, cells.context_rows, context, query_indices, cls_column_count)


class Predictor(nn.Module):
    """The latent loss's predictor: a stack of blocks and a linear layer.

    Attributes:
        token: With `model.mask_tokens`, the embedding [D] that replaces each hidden or missing cell's.
    """

    def __init__(self, settings: ModelSettings, options: BlockOptions) -> None:
        super().__init__()
        self.token = _make_learned_tokens(settings.width) if settings.mask_tokens else None
        self.stack = Stack(settings, settings.predictor_layers, options)
        self.out = Linear(settings.width, settings.width, bias=True)

    def forward(self, cell_embeddings: Tensor, cells: Cells, read: Tensor, context: Context | None = None) -> Tensor:
        """Predict the latent targets [M, D] at the flat indices `read`, from `cell_embeddings` [B, R, C, D]."""
        if self.token is not None:
            is_unseen = cells.hidden | cells.missing
            cell_embeddings = torch.where(is_unseen[..., None], self.token.to(cell_embeddings.dtype), cell_embeddings)
        return self.out(self.stack(cell_embeddings, None, cells.context_rows, context, read))


class Replica(TableNetwork):
    """The `replica` family.

    Args:
        settings: The `model` section of a recipe.
        cls_columns: The number of learned columns that precede each row's cells.
        rotary: Whether rotary positions identify columns. Otherwise a random code is added to each column's cells.
        pre_norm: Whether layer normalization precedes each sublayer, instead of following its residual connection.
    """

    scale = ReplicaScale

    def __init__(
        self, settings: ModelSettings, cls_columns: int = 4, rotary: bool = True, pre_norm: bool = False
    ) -> None:
        super().__init__(settings)
        hidden_width = settings.mlp_ratio * settings.width
        self.block_options = BlockOptions(rotary, pre_norm)
        self.encoder = Encoder(settings, cls_columns, self.block_options)
        self.head = nn.Sequential(
            Linear(settings.width, hidden_width, bias=True), nn.GELU(), Linear(hidden_width, settings.bins, bias=True)
        )

    @property
    def bins(self) -> ReplicaBins:
        """The meaning of the head's logits."""
        return ReplicaBins(self.settings)

    @property
    def one_pass(self) -> bool:
        """True: the head and the predictor share one pass of the encoder."""
        return True

    def latents(
        self,
        cells: Cells,
        read: Tensor | None = None,
        *,
        context: Context | None = None,
        visible_only: bool = False,
        encoder: nn.Module | None = None,
    ) -> Tensor:
        """Embed `cells`, ignoring `visible_only`: `context_split` masks all online passes and no target pass."""
        visible_keys_only = encoder is None and self.settings.context_split
        return (encoder or self.encoder)(cells, read, context, visible_keys_only, self.dtype)

    def read_out(self, cells: Cells, read: Tensor, context: Context | None = None) -> Reading:
        """Run the encoder and the head. In training with a predictor, `estimates` holds all cells' embeddings."""
        if self.predictor is None or self.settings.head_reads == "predictor" or not self.training:
            return super().read_out(cells, read, context)
        cell_embeddings = self.latents(cells, context=context)
        latents = select_cells(cell_embeddings, read)
        return Reading(self.decode(latents, cells, read), latents, cell_embeddings)

    def decode(self, latents: Tensor, cells: Cells, read: Tensor) -> Tensor:
        """Map `latents` [M, D] to logits [M, bins], with the last layer in full precision."""
        expand, activate, project = self.head.children()
        return project(to_full_precision(activate(expand(latents))))

    def new_predictor(self) -> nn.Module:
        """Build a predictor from the encoder's kind of block."""
        return Predictor(self.settings, self.block_options)

    def predicted_from(self, reading: Reading, cells: Cells, read: Tensor) -> Tensor:
        """Return the predictor's output [M, D], reusing the embeddings in `reading` where it has them."""
        if self.settings.head_reads == "predictor":
            return reading.latents
        assert self.predictor is not None
        cell_embeddings = self.latents(cells) if reading.estimates is None else reading.estimates
        return self.predictor(cell_embeddings, cells, read)
