"""Metrics on held-out tables of the prior.

The tables, the masks and the scale of the values belong to the study, so they are the same for every arm and seed.
"""

import torch

from tabjepa.model.interface import TableNetwork, seed_torch
from tabjepa.training.batches import MicroBatch, mask_batch
from tabjepa.training.data_loader import BatchSource, iterate_tables
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.objectives.objective import Objective
from tabjepa.training.objectives.terms import ForwardPass, compute_value_loss
from tabjepa.training.recipe import TARGET_COLUMN_PREFIX, Recipe


class Validator:
    """Holds one worker's shard of the held-out tables. The metrics cover all shards, so all workers get the same.

    Attributes:
        batches: The tables on the device, masked for each of two tasks: "cells" with the policies of
            `validation.masking`, and "target" with only the target column hidden.
    """

    def __init__(self, recipe: Recipe, source: BatchSource, distributed: DistributedContext, seed: int = 0) -> None:
        """Fetch the held-out tables from `source`, and mask them. The run's `seed` matters only with `per_seed`."""
        self.recipe = recipe
        self.distributed = distributed
        self.batches: dict[str, list[MicroBatch]] = {"cells": [], "target": []}
        masking = recipe.validation.masking
        stream = recipe.validation.make_stream(seed)
        held_out_recipe = recipe.model_copy(update={"prior": recipe.validation_prior})
        steps = range(recipe.validation.batches)
        for step, tables in enumerate(iterate_tables(source, held_out_recipe, stream, steps)):
            positions = distributed.get_shard_indices(len(tables))
            policies = {"cells": masking.policies[step % len(masking.policies)], "target": "target"}
            for task, policy in policies.items():
                batches = mask_batch(tables, positions, stream, step, policy, masking, recipe)
                self.batches[task] += [batch.to(distributed.device) for batch in batches]

    def compute_metrics(
        self, network: TableNetwork, objective: Objective | None = None, step: int = 0
    ) -> dict[str, float]:
        """Evaluate `network`. Every worker must call this.

        Args:
            network: The network, in evaluation mode.
            objective: Adds the metrics of its loss terms, on the "cells" task.
            step: The training step, which custom loss terms may read.

        Returns:
            "value_mse", "constant_mse" (the mean predictor's) and "value_loss" on the "cells" task, the same three
            with the prefix "target_column_" on the "target" task, and the objective's metrics.
        """
        with seed_torch(self.distributed.rank, self.distributed.device):
            metrics = self._compute_value_metrics(network, "cells")
            for name, value in self._compute_value_metrics(network, "target").items():
                metrics[TARGET_COLUMN_PREFIX + name] = value
            if objective is not None:
                metrics = objective.compute_metrics(network, self.batches["cells"], self.distributed, step) | metrics
        return metrics

    @torch.no_grad()
    def _compute_value_metrics(self, network: TableNetwork, task: str) -> dict[str, float]:
        support = self.recipe.validation_support
        # Over hidden cells: their count, true values, squared true values, squared errors and losses.
        sums = torch.zeros(5, dtype=torch.float64, device=self.distributed.device)
        for batch in self.batches[task]:
            forward_pass = ForwardPass(network, batch.cells, batch.read)
            truth = network.bins.true_values(batch.cells, batch.read, support)
            errors = network.bins.point_prediction(forward_pass.logits, batch.cells, batch.read, support) - truth
            sums[:4] += torch.stack([torch.ones_like(truth), truth, truth**2, errors**2]).double().sum(dim=1)
            sums[4] += compute_value_loss(forward_pass).total
        self.distributed.add_up(sums)
        mean, mean_square, mse, loss = (sums[1:] / sums[0]).tolist()
        return {"value_mse": mse, "constant_mse": mean_square - mean**2, "value_loss": loss}
