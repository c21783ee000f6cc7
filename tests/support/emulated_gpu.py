"""An emulated GPU: tensors that report the meta device and compute on the CPU.

As on CUDA, `numpy()` fails on such a tensor, and so does an operation that mixes it with a CPU tensor.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

EMULATED_GPU = torch.device("meta")
aten = torch.ops.aten
# CUDA accepts CPU tensors as the source of a copy, and as indices.
MIXED_DEVICE_OPERATIONS = (aten.copy_, aten.index, aten.index_put_)


class EmulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=EMULATED_GPU
        )
        tensor.cpu_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run_operation(operation, args, kwargs or {})


def run_operation(operation, args, kwargs):
    """Run `operation` on the CPU, and wrap its outputs if they belong on the emulated GPU."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_on_gpu = any(isinstance(tensor, EmulatedTensor) for tensor in tensors)
    has_cpu_input = any(tensor.is_cpu and tensor.dim() for tensor in tensors)
    if is_on_gpu and has_cpu_input and operation.overloadpacket not in MIXED_DEVICE_OPERATIONS:
        raise RuntimeError(f"Expected all tensors to be on the same device in {operation}")
    if kwargs.get("device") is not None:
        is_on_gpu = kwargs["device"] == EMULATED_GPU
        kwargs = kwargs | {"device": torch.device("cpu")}
    args, kwargs = tree_map_only(EmulatedTensor, lambda tensor: tensor.cpu_values, (args, kwargs))
    outputs = operation(*args, **kwargs)
    return tree_map_only(torch.Tensor, EmulatedTensor, outputs) if is_on_gpu else outputs


class FactoryDispatchMode(TorchDispatchMode):
    """Intercepts the operations that create a tensor on the emulated GPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if kwargs and kwargs.get("device") == EMULATED_GPU:
            return run_operation(operation, args, kwargs)
        return operation(*args, **kwargs or {})


class LiteralFunctionMode(TorchFunctionMode):
    """Intercepts the calls that turn Python values into a tensor without dispatching."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == EMULATED_GPU:
            return function(*args, **kwargs | {"device": "cpu"}).to(EMULATED_GPU)
        if function is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            return function(*args[:2], torch.tensor(args[2], dtype=args[0].dtype))
        return function(*args, **kwargs)
