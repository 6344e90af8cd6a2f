"""Triton kernels. Each has a plain PyTorch twin in the folder above."""
