"""The latent loss of the JEPA recipe: equation 2 of "A JEPA Recipe for Tabular Foundation Models".

    L = latent_weight * L_latent + value_weight * L_value

    L_latent = 1 / (D * M) * sum over hidden cells of || predicted - stop_gradient(LayerNorm(z_full - z_masked)) ||^2

A batch has M hidden cells, and an embedding has D dimensions. `predicted` is the predictor's output for a hidden cell.
`z_full` and `z_masked` are the target encoder's embeddings of that cell in the full table and in the masked table. The
target encoder's weights are an exponential moving average (EMA) of the online encoder's.

`compute_latent_target` and `compute_latent_loss` below are the sum in L_latent, and `terms.compute_value_loss` is the
one in L_value (equation 1). `Learner` applies the two weights, and divides by M.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tabjepa.model.inputs import Cells
from tabjepa.model.interface import TableNetwork
from tabjepa.model.layers import apply_layer_norm
from tabjepa.training.batches import MicroBatch
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.objectives.embedding_statistics import EmbeddingStatistics
from tabjepa.training.objectives.terms import ForwardPass, LossSum


@torch.no_grad()
def compute_latent_target(
    network: TableNetwork, target_encoder: nn.Module, cells: Cells, query_indices: Tensor, target_type: str
) -> Tensor:
    """Return stop_gradient(LayerNorm(z_full - z_masked)) of equation 2, as [M, D] in fp32.

    Args:
        network: The online network.
        target_encoder: Runs in place of the network's encoder.
        cells: The masked tables.
        query_indices: [M] the hidden cells, as flat indices.
        target_type: "difference" as in the paper, or "full" to subtract nothing from z_full.
    """
    target = network.latents(cells.unmasked(), query_indices, encoder=target_encoder).float()
    if target_type == "difference":
        target = target - network.latents(cells, query_indices, encoder=target_encoder).float()
    return apply_layer_norm(target)


def compute_latent_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the sum of || predicted - target ||^2 / D of equation 2, over the rows of two tensors [M, D]."""
    return functional.mse_loss(predicted.float(), target, reduction="sum") / target.shape[1]


class LatentLoss(nn.Module):
    """The latent loss as a loss term, with the same interface as a custom one.

    Attributes:
        target_encoder: The EMA of the network's encoder.
        own_pass: Whether the predictor needs another pass through the encoder than the value head.
    """

    def __init__(
        self,
        network: TableNetwork,
        target_type: str = "difference",
        ema_decay: float = 0.996,
        rank_cells: int | None = None,
    ) -> None:
        """Copy the encoder of `network`, and add a predictor to `network`.

        The predictor belongs to the network, and so to its checkpoints, because a head or the imputer may read it.

        Args:
            network: The online network.
            target_type: `objective.latent_target`.
            ema_decay: `objective.ema_decay`.
            rank_cells: `validation.rank_cells`.
        """
        super().__init__()
        self.target_type = target_type
        self.ema_decay = ema_decay
        self.rank_cells = rank_cells
        self.target_encoder = copy.deepcopy(network.encoder).requires_grad_(False).eval()
        network.predictor = network.new_predictor()
        self.own_pass = not network.one_pass
        self._ema_updater: EmaUpdater | None = None

    def forward(self, batch: ForwardPass) -> LossSum:
        """Return the latent loss, summed over the hidden cells of `batch`."""
        network = batch.network
        target = compute_latent_target(network, self.target_encoder, batch.cells, batch.read, self.target_type)
        if self.own_pass:
            predicted = network.predict_latents(batch.cells, batch.read)
        else:
            predicted = network.predicted_from(batch.reading, batch.cells, batch.read)
        return LossSum(compute_latent_loss(predicted, target))

    def after_step(self, network: TableNetwork) -> None:
        """Move the target encoder toward the encoder of `network`."""
        if self._ema_updater is None:  # not in __init__, since moving modules to a device may replace their tensors
            self._ema_updater = EmaUpdater(self.target_encoder, network.encoder, self.ema_decay)
        self._ema_updater.update_target()

    @torch.no_grad()
    def figures(
        self, network: TableNetwork, batches: Sequence[MicroBatch], distributed: DistributedContext
    ) -> dict[str, float]:
        """Return the validation metrics, over all workers' `batches`.

        Returns:
            "latent_loss", and two signs of a collapse, for both the targets and the predictor's outputs: the mean
            pairwise cosine ("target_cosine", "predictor_cosine") and the effective rank ("target_rank",
            "predictor_rank"). With `rank_cells`, the ranks are those of a centered sample of about that many cells.
        """
        device = distributed.device
        names = ("target", "predictor")
        statistics = {name: EmbeddingStatistics(network.settings.width, device) for name in names}
        sample_statistics = {name: EmbeddingStatistics(network.settings.width, device) for name in names}
        cell_counts = [len(batch.read) for batch in batches]
        total_cell_count = distributed.all_reduce_scalar(sum(cell_counts))
        sample_size = (self.rank_cells or 0) * sum(cell_counts) / total_cell_count  # this worker's part of the sample
        order = torch.randperm(sum(cell_counts), generator=torch.Generator().manual_seed(0))
        sample_masks = (order < sample_size).to(device).split(cell_counts)

        loss = torch.zeros((), dtype=torch.float64, device=device)
        for batch, is_sampled in zip(batches, sample_masks, strict=False):
            target = compute_latent_target(network, self.target_encoder, batch.cells, batch.read, self.target_type)
            predicted = network.predict_latents(batch.cells, batch.read)
            loss += compute_latent_loss(predicted, target)
            for name, embeddings in zip(names, (target, predicted), strict=True):
                statistics[name].add_embeddings(embeddings)
                sample_statistics[name].add_embeddings(embeddings[is_sampled])

        distributed.add_up(loss)
        metrics = {"latent_loss": float(loss) / total_cell_count}
        for name in names:
            distributed.add_up(statistics[name].sums)
            distributed.add_up(sample_statistics[name].sums)
            metrics[f"{name}_cosine"] = statistics[name].compute_mean_cosine()
            if self.rank_cells:
                metrics[f"{name}_rank"] = sample_statistics[name].compute_effective_rank(centered=True)
            else:
                metrics[f"{name}_rank"] = statistics[name].compute_effective_rank()
        return metrics


class EmaUpdater:
    """Keeps a target module at the exponential moving average of an online module of the same structure.

    The modules are traversed only once, because a traversal at each step would delay a GPU's next kernels.
    """

    def __init__(self, target: nn.Module, online: nn.Module, decay: float) -> None:
        """Pair the parameters and buffers of `target` and `online`. `decay` is the weight of the old average."""
        self._average_parameters = get_ema_multi_avg_fn(decay)
        self._target_parameters = list(target.parameters())
        self._online_parameters = list(online.parameters())
        # Buffers are looked up by name at each update, since a module may assign a new tensor to one.
        self._buffer_owners: list[tuple[nn.Module, nn.Module, str]] = []
        for path, _ in target.named_buffers():
            module_path, _, name = path.rpartition(".")
            self._buffer_owners.append((target.get_submodule(module_path), online.get_submodule(module_path), name))

    @torch.no_grad()
    def update_target(self) -> None:
        """Set each target parameter to decay * target + (1 - decay) * online, and copy the online buffers."""
        self._average_parameters(self._target_parameters, self._online_parameters, None)
        for target_module, online_module, name in self._buffer_owners:
            getattr(target_module, name).copy_(getattr(online_module, name))
