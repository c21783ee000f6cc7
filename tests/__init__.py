import os

# Before torch loads. On tables this small, threads spend their time waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

KERNEL_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if KERNEL_DEVICE.type == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported
