"""The interface through which training and inference use a network, and the functions that build one."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tabjepa.components.loading import bind_component, load_component, make_component_error
from tabjepa.model.bins import Bins
from tabjepa.model.block_stack import BlockStack
from tabjepa.model.context import Context
from tabjepa.model.inputs import Cells, Scale
from tabjepa.model.layers import enable_autocast, select_cells, to_full_precision
from tabjepa.model.predictor import Predictor
from tabjepa.model.settings import ModelSettings


class Reading(NamedTuple):
    """The output of one forward pass of a network, for M queried cells.

    Attributes:
        logits: The head's output, [M, bins].
        latents: The head's input, [M, D].
        estimates: Any other result of the pass that the network's `own_losses` or `predicted_from` needs.
    """

    logits: Tensor
    latents: Tensor
    estimates: Any = None


class TableNetwork(nn.Module):
    """The base class of every network, built-in or custom.

    A subclass takes `(settings, **args)` and sets `encoder` and `head`. That is enough for training, the latent loss,
    probes, scoring and the estimators. Every other attribute and method may be overridden, for speed or for another
    design.

    A batch has B tables of R rows and C columns, with the target last, and D is `settings.width`. In every method:

    - `cells` is the batch. It includes the values of hidden cells, which must not affect any prediction.
    - `read` holds the flat indices [M] into [B, R, C] of the cells to compute outputs for.
    - `context` is None in training. In inference, a first call on the training rows fills it, and later calls on test
      rows attend to it.

    Attributes:
        encoder: Maps `Cells` to an embedding of each cell, [B, R, C, D]. Hidden cells reach it as zeros.
        head: Maps the embeddings [M, D] of the queried cells to logits [M, settings.bins].
        predictor: The result of `new_predictor`, or None if `settings.predictor_layers` is 0.
        settings: The `model` section of the recipe.
        scale: The class that converts a table to this network's `Cells`.
        dtype: The precision of the forward pass, which `compute_in` sets.
        inference_dtype: The precision in which the estimators run the network.
        ignores_order: Whether predictions are invariant to the order of columns and classes. The estimators then do
            not average over orders.
        takes_overview: Whether the estimators blend its predictions with one kernel regression on all rows.
        loss_names: The keys of the result of `own_losses`.
    """

    scale: ClassVar[type[Scale]] = Scale
    inference_dtype: ClassVar[torch.dtype] = torch.float32
    ignores_order: ClassVar[bool] = False
    takes_overview: ClassVar[bool] = False
    loss_names: ClassVar[tuple[str, ...]] = ()
    encoder: nn.Module
    head: nn.Module
    dtype = torch.float32

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.predictor: nn.Module | None = None

    @property
    def bins(self) -> Bins:
        """The conversion between cells and the head's logits."""
        return Bins(self.settings)

    def forward(self, cells: Cells, read: Tensor, context: Context | None = None) -> Tensor:
        """Return the logits [M, bins] of the cells at `read`."""
        return self.read_out(cells, read, context).logits

    def read_out(self, cells: Cells, read: Tensor, context: Context | None = None) -> Reading:
        """Run the forward pass, and return the logits of the cells at `read` with the head's input.

        The head reads the encoder's embeddings, or the predictor's if `settings.head_reads` is "predictor".
        """
        if self.settings.head_reads == "predictor":
            latents = self.predict_latents(cells, read, context)
        else:
            latents = self.latents(cells, read, context=context)
        return Reading(self.decode(latents, cells, read), latents)

    def latents(
        self,
        cells: Cells,
        read: Tensor | None = None,
        *,
        context: Context | None = None,
        visible_only: bool = False,
        encoder: nn.Module | None = None,
    ) -> Tensor:
        """Encode `cells`.

        This implementation calls `encoder(cells.masked())`, under autocast in bf16. Such an encoder has no cache, so
        with a `context` the training rows are encoded again, above the test rows.

        Args:
            cells: The batch.
            read: The cells whose embeddings to return. None is all cells.
            context: The cache of the training rows.
            visible_only: Whether to exclude hidden cells from the keys of attention. This implementation ignores it.
            encoder: A copy of `self.encoder` to use instead, such as the latent loss's target encoder.

        Returns:
            The embeddings [M, D], or [B, R, C, D] if `read` is None.
        """
        encoder = encoder or self.encoder
        cells = cells.masked()
        context_row_count = 0
        if context is not None:
            (context_cells,) = context.keep(encoder, cells)
            if context_cells is not cells:
                cells = context_cells.followed_by(cells)
                context_row_count = context_cells.values.shape[1]
        with enable_autocast(cells.values.device, self.dtype):
            return select_cells(encoder(cells)[:, context_row_count:], read).to(self.dtype)

    def decode(self, latents: Tensor, cells: Cells, read: Tensor) -> Tensor:
        """Map `latents` [M, D] to logits [M, bins], in at least fp32, with -inf for classes that a table lacks."""
        logits = self.head(to_full_precision(latents))
        return self.bins.without_absent_classes(logits, cells, read)

    def own_losses(self, reading: Reading, cells: Cells) -> dict[str, Tensor]:
        """Return the network's auxiliary losses, which training minimizes together with the value loss.

        Args:
            reading: The result of `read_out` for the hidden cells.
            cells: The batch.

        Returns:
            A scalar for each of `loss_names`. Each is a sum, which training divides by the number of hidden cells.
        """
        return {}

    def compute_in(self, dtype: torch.dtype, *, recompute: bool = False, compiled: bool = False) -> None:
        """Configure how the forward pass runs. The weights keep their dtype.

        Args:
            dtype: The precision of the activations.
            recompute: Whether the backward pass runs each block again, instead of storing its activations.
            compiled: Whether to compile each block. Like `recompute`, it applies to `BlockStack` modules.
        """
        self.dtype = dtype
        for module in self.modules():
            if isinstance(module, BlockStack):
                module.recompute = recompute
                module.compiled = compiled

    def freeze_as(self, trained: "TableNetwork") -> None:
        """Become a probe of `trained`: copy and freeze all its weights except the head's, so only the head learns."""
        trained_weights = trained.state_dict()
        # The copy unties any weights that the head shares with the encoder.
        self.head = copy.deepcopy(self.head)
        weights = {
            name: weight if name.startswith("head.") else trained_weights[name]
            for name, weight in self.state_dict().items()
        }
        self.load_state_dict(weights)
        self.requires_grad_(False).eval()
        self.head.requires_grad_(True).train()

    def start_as(self, trained: "TableNetwork") -> None:
        """Start a later training stage: load the weights of `inherited(trained)`, except the predictor's."""
        weights = self.inherited(trained)
        self.load_state_dict({name: weight for name, weight in weights.items() if not name.startswith("predictor.")})

    def inherited(self, trained: "TableNetwork") -> dict[str, Tensor]:
        """Return the weights of `trained` as a state dict of this network. Override it if the architectures differ."""
        return trained.state_dict()

    def new_predictor(self) -> nn.Module:
        """Build an untrained predictor, which the caller stores as `self.predictor`.

        Returns:
            A module that maps `(embeddings [B, R, C, D], cells, read, context)` to predicted embeddings [M, D].
        """
        return Predictor(self.settings)

    def predictor_input(self, cells: Cells, context: Context | None = None) -> Tensor:
        """Return the predictor's input [B, R, C, D]. With `settings.context_split`, no cell attends to a hidden one."""
        return self.latents(cells, visible_only=self.settings.context_split, context=context)

    def predict_latents(self, cells: Cells, read: Tensor, context: Context | None = None) -> Tensor:
        """Run the encoder and the predictor, and return the predicted embeddings [M, D] of the cells at `read`."""
        assert self.predictor is not None
        return self.predictor(self.predictor_input(cells, context), cells, read, context)

    @property
    def one_pass(self) -> bool:
        """Whether the latent loss reuses the head's pass through `predicted_from`, instead of `predict_latents`."""
        return self.settings.head_reads == "predictor"

    def predicted_from(self, reading: Reading, cells: Cells, read: Tensor) -> Tensor:
        """Return the predicted embeddings [M, D] from `reading`, the result of `read_out`. It requires `one_pass`."""
        return reading.latents


def get_network_class(settings: ModelSettings) -> type[TableNetwork]:
    """Import the network class that `settings` names.

    Raises:
        ComponentError: If it is not a subclass of `TableNetwork`.
    """
    network_class = load_component(settings)
    if not (isinstance(network_class, type) and issubclass(network_class, TableNetwork)):
        raise make_component_error(settings, "should be a subclass of tabjepa.TableNetwork")
    return network_class


def build_network(settings: ModelSettings) -> TableNetwork:
    """Build a network without a predictor, drawing its initial weights from torch's global generator."""
    get_network_class(settings)
    return bind_component(settings)(settings)


def initialize_network(settings: ModelSettings, seed: int) -> TableNetwork:
    """Build a network from `seed`, with all the weights that its checkpoint holds, including the predictor's."""
    with seed_torch(seed):
        network = build_network(settings)
        if settings.predictor_layers:
            network.predictor = network.new_predictor()
    return network


@contextlib.contextmanager
def seed_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators for the CPU and for `device`, and restore their states on exit."""
    is_gpu = device is not None and device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if is_gpu else []):
        torch.default_generator.manual_seed(seed)
        if is_gpu:
            torch.cuda.manual_seed(seed)
        yield
