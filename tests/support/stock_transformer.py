"""The transformer's blocks as stock fp32 modules: the reference for tests, and the baseline of `benchmarks.step`."""

import torch
from torch import Tensor, nn

from tabjepa.model.transformer.blocks import Attention, Block, Stack


class StockBlock(nn.Module):
    """A pre-norm block of row attention, column attention and an MLP, with a copy of the weights of `block`."""

    def __init__(self, block: Block, need_weights: bool) -> None:
        super().__init__()
        self.need_weights = need_weights
        self.row = _copy_attention(block.row)
        self.column = _copy_attention(block.column)
        self.norm = nn.LayerNorm(block.expand.in_features, elementwise_affine=False)
        self.mlp = nn.Sequential(_copy_linear(block.expand), nn.GELU(), _copy_linear(block.contract))

    def forward(self, x: Tensor, is_key: Tensor | None) -> Tensor:
        x = x + self._apply_attention(self.row, self.norm(x), is_key)
        is_column_key = None if is_key is None else is_key.mT
        x = x + self._apply_attention(self.column, self.norm(x).transpose(1, 2), is_column_key).transpose(1, 2)
        return x + self.mlp(self.norm(x))

    def _apply_attention(self, attention: nn.MultiheadAttention, x: Tensor, is_key: Tensor | None) -> Tensor:
        sequences = x.flatten(0, 1)
        mask = None if is_key is None else ~is_key.flatten(0, 1)
        output, _ = attention(sequences, sequences, sequences, key_padding_mask=mask, need_weights=self.need_weights)
        return output.view(x.shape)


class StockStack(nn.Module):
    """A replacement for `stack`, with a copy of its weights."""

    def __init__(self, stack: Stack, need_weights: bool = False) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(StockBlock(block, need_weights) for block in stack.blocks)

    def forward(
        self, x: Tensor, is_key: Tensor | None = None, context: None = None, query_indices: Tensor | None = None
    ) -> Tensor:
        for block in self.blocks:
            x = block(x, is_key)
        x = nn.functional.layer_norm(x, x.shape[-1:])
        return x if query_indices is None else x.flatten(0, 2)[query_indices]


@torch.no_grad()
def _copy_attention(attention: Attention) -> nn.MultiheadAttention:
    stock = nn.MultiheadAttention(attention.out.in_features, attention.heads, bias=False, batch_first=True)
    stock.in_proj_weight.copy_(attention.qkv.weight)
    stock.out_proj.weight.copy_(attention.out.weight)
    return stock


def _copy_linear(layer: nn.Linear) -> nn.Linear:
    stock = nn.Linear(layer.in_features, layer.out_features, bias=False)
    stock.load_state_dict(layer.state_dict())
    return stock
