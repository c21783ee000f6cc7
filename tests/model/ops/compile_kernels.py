"""Compile every Triton kernel ahead of time for the compute capability in the first argument, such as 90.

It needs no GPU, and prints one JSON line for each kernel.
"""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tabjepa.model.ops.attention import compute_attention
from tabjepa.training.optimizers.fused import FusedAdamWScheduleFree

# The dtype, the head width, the length of a sequence and its kind.
CASES = [
    (torch.bfloat16, 32, 60, "row"),
    (torch.bfloat16, 32, 600, "column"),
    (torch.float32, 6, 10, "row"),
    (torch.bfloat16, 128, 600, "column"),
]
launch_kernel = JITFunction.run


def compile_kernel(kernel, *arguments, warmup, **keywords):
    """Stand in for a launch. Triton binds and specializes the arguments as usual, and stops after compiling."""
    compiled = launch_kernel(kernel, *arguments, warmup=True, **keywords)
    sizes = {"binary_bytes": len(compiled.asm["cubin"]), "shared_bytes": compiled.metadata.shared}
    print(json.dumps({"kernel": kernel.__name__, **sizes}))


def launch_all_kernels():
    for dtype, head_width, length, within in CASES:
        qkv = torch.zeros(2 * length, 3 * 2 * head_width, dtype=dtype, requires_grad=True)
        is_key = torch.ones(2, length, dtype=torch.bool)
        compute_attention(qkv, is_key, 2, within, within == "row", within == "row").sum().backward()
    parameter = torch.zeros(3)
    optimizer = FusedAdamWScheduleFree([parameter])
    optimizer.fused = True
    optimizer.train()
    for _ in range(2):
        parameter.grad = torch.ones(3)
        optimizer.step()


if __name__ == "__main__":
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(JITFunction, "run", compile_kernel):
        launch_all_kernels()
