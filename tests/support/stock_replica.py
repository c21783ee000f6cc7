"""The blocks of `replica` as stock modules, as its authors build them: a reference for tests and `benchmarks.gpu`."""

from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from tabjepa.model.layers import enable_autocast, select_cells
from tabjepa.model.replica import network
from tabjepa.model.replica.blocks import Block, Stack
from tabjepa.model.rotary import compute_rotary_angles
from tabjepa.training.distributed import DistributedContext
from tabjepa.training.learner import Learner
from tabjepa.training.recipe import Recipe


class StockReplicaBlock(nn.Module):
    """A post-norm block with rotary positions, which takes a copy of the weights of `block`."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        hidden_width, width = block.mlp[0].weight.shape
        self.head_count = block.row.head_count
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.column = nn.MultiheadAttention(width, self.head_count, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(width, hidden_width), nn.GELU(), nn.Linear(hidden_width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        for parameter, source in zip(self.parameters(), block.parameters(), strict=True):
            parameter.data.copy_(source)

    def forward(self, x: Tensor, row_mask: Tensor | None, context_row_count: int | None, rotation: Tensor) -> Tensor:
        table_count, _, column_count, _ = x.shape
        query, key, value = self.qkv(x.flatten(0, 1)).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        query = _rotate_pairs(query, *rotation)
        key = _rotate_pairs(key, *rotation)
        attended = functional.scaled_dot_product_attention(query, key, value, row_mask)
        x = self.norms[0](x + self.out(attended.transpose(1, 2).reshape(x.shape)))
        columns = x.transpose(1, 2).flatten(0, 1)
        context = columns[:, :context_row_count]
        columns = self.norms[1](columns + self.column(columns, context, context, need_weights=False)[0])
        x = columns.unflatten(0, (table_count, column_count)).transpose(1, 2)
        return self.norms[2](x + self.mlp(x))


class StockReplicaStack(nn.Module):
    """A replacement for `stack`, with a copy of its weights. In bf16 it runs under autocast."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(StockReplicaBlock(block) for block in stack.blocks)

    def forward(
        self,
        x: Tensor,
        is_row_key: Tensor | None,
        context_row_count: int | None,
        context: None,
        query_indices: Tensor | None,
        skipped_column_count: int = 0,
    ) -> Tensor:
        _, _, column_count, width = x.shape
        dtype = x.dtype
        angles = compute_rotary_angles(column_count, width // self.blocks[0].head_count, x.device, torch.float32)
        rotation = torch.stack([angles.cos(), angles.sin()]).to(dtype)
        row_mask = None
        if is_row_key is not None:
            row_mask = is_row_key.flatten(0, 1)[:, None, None] | torch.eye(column_count, dtype=bool, device=x.device)
        with enable_autocast(x.device, dtype):
            for block in self.blocks:
                x = block(x, row_mask, context_row_count, rotation)
        return select_cells(x[:, :, skipped_column_count:], query_indices).to(dtype)


def _rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)


def build_stock_learner(recipe: Recipe, distributed: DistributedContext) -> Learner:
    """Return a learner with the initial weights of seed 0, whose blocks are stock modules."""

    def build_stack(*arguments: object) -> StockReplicaStack:
        stack = Stack(*arguments)
        with torch.random.fork_rng(devices=[]):
            return StockReplicaStack(stack)

    with mock.patch.object(network, "Stack", build_stack):
        return Learner(recipe, 0, distributed)
