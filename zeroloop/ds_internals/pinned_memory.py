"""Pinning offloaded tensors at their own size.

Torch rounds each pinned allocation up to a power of two, so the 61 GiB of a 32B model would take over 100 GiB of host
memory.
"""

import ctypes
import math
import mmap
from collections.abc import Sequence

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

MIN_BYTES = 2**24  # smaller tensors waste little, and come faster from torch's cache


class PinnedPages(mmap.mmap):
    """Anonymous memory that is registered with CUDA for as long as it lives."""

    address: int | None = None

    def register(self) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        cudart = torch.cuda.cudart()
        torch.cuda.check_error(cudart.cudaHostRegister(address, len(self), 0))
        self.unregister = cudart.cudaHostUnregister  # kept here, since at exit `torch` may be gone before this is
        self.address = address

    def __del__(self) -> None:
        if self.address is not None:
            self.unregister(self.address)


def empty_pinned(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    num_bytes = math.prod(shape) * dtype.itemsize
    if num_bytes < MIN_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    pages = PinnedPages(-1, num_bytes)
    pages.register()
    return torch.frombuffer(pages, dtype=dtype).view(shape).detach()


def pin_without_rounding_up() -> None:
    accelerator = get_accelerator()
    accelerator._torch_empty_pinned = lambda template, shape: empty_pinned(shape, template.dtype)
    accelerator._torch_pin_memory = lambda tensor: empty_pinned(tensor.shape, tensor.dtype).copy_(tensor.detach())
