"""The tuned GPU path: Triton kernels, their PyTorch operators, and the activation layout that they read."""
