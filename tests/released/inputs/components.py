"""One custom component of each kind. Together they use every name that the manual offers to custom code."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from torch import nn
from torch.nn import functional

from tabjepa import TableNetwork
from tabjepa.model.bins import Bins
from tabjepa.model.context import Context
from tabjepa.model.inputs import Cells, Scale
from tabjepa.model.interface import Reading
from tabjepa.model.transformer.blocks import Attention
from tabjepa.prior.table import takes_limits


@takes_limits
def sample_table(rng, rows, features, classes, noise=0.1):
    X = rng.standard_normal((rows, features))
    y = np.tanh(X @ rng.standard_normal(features)) + noise * rng.standard_normal(rows)
    if not classes:
        return X, y
    class_count = rng.integers(2, classes + 1)
    return X, np.searchsorted(np.quantile(y, np.arange(1, class_count) / class_count), y)


def sample_mask(rng, missing, batch_rng, max_fraction=0.4):
    return rng.random(missing.shape) < batch_rng.uniform(0.2, max_fraction)


def compute_huber_loss(batch, delta=1.0):
    return functional.huber_loss(batch.predictions, batch.truth, delta=delta, reduction="none")


class ProbeLoss(nn.Module):
    """A loss term with trained weights, a buffer that changes after each step, and a validation metric."""

    own_pass = True

    def __init__(self, network, decay=0.5):
        super().__init__()
        self.decay = decay
        self.probe = nn.Linear(network.settings.width, 1)
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, batch):
        assert isinstance(batch.reading, Reading)
        assert isinstance(batch.cells, Cells)
        assert isinstance(batch.network.bins, Bins)
        assert len(batch.logits) == len(batch.read)
        residuals = self.probe(batch.latents)[:, 0] + self.offset - batch.truth
        return residuals.square().sum() * (1 + batch.step / 100), len(batch.read)

    @torch.no_grad()
    def after_step(self, network):
        self.offset.lerp_(self.probe.weight.sum(), self.decay)

    def figures(self, network, batches, team):
        hidden_count = torch.zeros((), dtype=torch.float64, device=team.device)
        for batch in batches:
            hidden_count += (batch.cells.hidden.flatten()[batch.read]).sum()
        team.add_up(hidden_count)
        return {"hidden_count": float(hidden_count), "offset": float(self.offset)}


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, learning_rate, momentum=0.9):
        super().__init__(parameters.values(), {"lr": learning_rate, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                weight.sub_(average, alpha=group["lr"])


class ParallelBlock(nn.Module):
    def __init__(self, settings, gain=1.0):
        super().__init__()
        self.gain = gain
        self.row = Attention(settings, "row")
        self.column = Attention(settings, "column")
        self.mlp = make_mlp(settings.width, settings.mlp_ratio * settings.width, settings.width)
        self.norm = nn.LayerNorm(settings.width, elementwise_affine=False)

    def forward(self, x, is_key, context):
        normalized = self.norm(x)
        x = x + self.gain * (self.row(normalized, is_key) + self.column(normalized, is_key, context))
        x = x + self.mlp(self.norm(x))
        if context is None:
            return x
        assert isinstance(context, Context)
        context.keep(self, x)
        return x


@dataclass(frozen=True)
class WideScale(Scale):
    @classmethod
    def of(cls, values, hidden):
        standard = Scale.of(values, hidden)
        return cls(standard.mean, 1.5 * standard.deviation)


class PoolingNetwork(TableNetwork):
    scale = WideScale
    loss_names = ("shrinkage",)

    def __init__(self, settings, shrinkage=0.01):
        super().__init__(settings)
        self.shrinkage = shrinkage
        self.encoder = PoolingEncoder(settings)
        self.head = make_mlp(settings.width, settings.width, settings.bins)

    def read_out(self, cells, read, context=None):
        latents = self.latents(cells, read, context=context)
        return Reading(self.decode(latents, cells, read), latents, estimates=latents.square().mean(dim=1))

    def own_losses(self, reading, cells):
        return {"shrinkage": self.shrinkage * reading.estimates.sum()}


class PoolingEncoder(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.value_embedding = nn.Linear(2, settings.width)
        self.label_embedding = nn.Embedding(settings.max_classes, settings.width)
        self.column_embedding = nn.Linear(settings.code_width, settings.width)
        self.mlp = make_mlp(3 * settings.width, settings.width, settings.width)

    def forward(self, cells):
        unseen = cells.hidden | cells.missing
        x = self.value_embedding(torch.stack([cells.values, unseen.to(cells.values.dtype)], dim=-1))
        is_label = ~unseen[:, :, -1] & (cells.classes[:, None] > 0)
        target = torch.where(is_label[..., None], self.label_embedding(cells.labels), x[:, :, -1])
        x = torch.cat([x[:, :, :-1], target[:, :, None]], dim=2) + self.column_embedding(cells.codes)[:, None]
        row_means = x.mean(dim=2, keepdim=True).expand_as(x)
        column_means = x[:, : cells.context_rows].mean(dim=1, keepdim=True).expand_as(x)
        return self.mlp(torch.cat([x, row_means, column_means], dim=-1))


def make_mlp(input_width, hidden_width, output_width):
    return nn.Sequential(nn.Linear(input_width, hidden_width), nn.GELU(), nn.Linear(hidden_width, output_width))


def make_neighbors(task, count=5):
    return KNeighborsClassifier(count) if task == "classification" else KNeighborsRegressor(count)
