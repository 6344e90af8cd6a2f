"""Activation offloading: checkpointed layers' inputs wait in pinned host memory until the backward pass."""

import functools

import torch
from torch import Tensor

from zeroloop.fast.blocks import InputFn


@functools.cache
def copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class OffloadStack:
    """The forward pass pushes the layers' inputs, and the backward pass pops them in reverse order.

    Each copy runs on a second stream while a layer computes, so at most two inputs are on the GPU at a time.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copy_stream = copy_stream(device)
        self.host_tensors: list[Tensor] = []
        # The top of the stack on the GPU: the source or the destination of the copy in progress. Holding it stops the
        # allocator from reusing its memory before that copy is done.
        self.in_flight: Tensor | None = None

    def push(self, x: Tensor) -> InputFn:
        """Start copying x to the host. Returns the function that gets it back."""
        self.join_streams()
        host_tensor = torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
        self.host_tensors.append(host_tensor)
        with torch.cuda.stream(self.copy_stream):
            host_tensor.copy_(x, non_blocking=True)
        self.in_flight = x
        return self.pop

    def pop(self) -> Tensor:
        """Return the top input, which is on the GPU already, and start prefetching the one below it."""
        self.join_streams()
        x = self.in_flight
        assert x is not None
        self.in_flight = None
        self.host_tensors.pop()
        if self.host_tensors:
            self.in_flight = torch.empty_like(self.host_tensors[-1], device=self.device)
            with torch.cuda.stream(self.copy_stream):
                self.in_flight.copy_(self.host_tensors[-1], non_blocking=True)
        return x

    def join_streams(self) -> None:
        """Make each stream wait for the work queued on the other. The host does not wait."""
        compute_stream = torch.cuda.current_stream(self.device)
        compute_stream.wait_stream(self.copy_stream)
        self.copy_stream.wait_stream(compute_stream)
