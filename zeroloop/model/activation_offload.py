"""Activation offloading: checkpointed layers' inputs wait in pinned host memory until the backward pass."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

FetchFn = Callable[[], Tensor]


@functools.cache
def copy_stream(device: torch.device) -> torch.cuda.Stream | torch.cpu.Stream:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


class OffloadStack:
    """One forward pass pushes the layers' inputs, and its backward pass fetches them in reverse order.

    Each copy runs on a second stream while a layer computes, so at most two inputs are on the GPU at a time.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams = torch.get_device_module(device)
        self.copy_stream = copy_stream(device)
        self.host_tensors: list[Tensor] = []
        # The source or the destination of the copy in progress, by its index. Holding it stops the allocator from
        # reusing its memory before that copy is done.
        self.in_flight: dict[int, Tensor] = {}

    def push(self, x: Tensor) -> FetchFn:
        """Start copying x to the host. Returns the function that gets it back."""
        x = x.detach()  # its graph will refer to this stack, and a cycle would outlive the step
        self.join_streams()
        index = len(self.host_tensors)
        self.host_tensors.append(torch.empty(x.shape, dtype=x.dtype, pin_memory=x.is_cuda))
        with self.streams.stream(self.copy_stream):
            self.host_tensors[index].copy_(x, non_blocking=True)
        self.in_flight = {index: x}
        return partial(self.fetch, index)

    def fetch(self, index: int) -> Tensor:
        """Return an input, which is on the GPU already, and start prefetching the one below it."""
        if index not in self.in_flight:  # a second backward pass, after `retain_graph`
            self.join_streams()
            self.prefetch(index)
        self.join_streams()
        x = self.in_flight.pop(index)
        if index > 0:
            self.prefetch(index - 1)
        return x

    def prefetch(self, index: int) -> None:
        x = torch.empty_like(self.host_tensors[index], device=self.device)
        with self.streams.stream(self.copy_stream):
            x.copy_(self.host_tensors[index], non_blocking=True)
        self.in_flight = {index: x}

    def join_streams(self) -> None:
        """Make each stream wait for the work queued on the other. The host does not wait."""
        compute_stream = self.streams.current_stream(self.device)
        compute_stream.wait_stream(self.copy_stream)
        self.copy_stream.wait_stream(compute_stream)


def offload_inputs_of(layers: Sequence[nn.Module]) -> None:
    """The same for Transformers' own layers, once they are checkpointed.

    Transformers can do this itself, but it copies on the compute stream, which then waits.
    """
    stack: OffloadStack | None = None

    def checkpoint_with_offload(
        checkpoint: Callable[..., Any], is_first: bool, layer_fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal stack
        hidden = args[0] if args else None
        if not isinstance(hidden, Tensor) or not torch.is_grad_enabled():
            return checkpoint(layer_fn, *args, **kwargs)
        if is_first or stack is None:
            stack = OffloadStack(hidden.device)
        # Autograd keeps the hooks until the backward pass, so they get the input's address and not the input.
        with saved_tensors_hooks(partial(pack, stack, hidden.data_ptr()), lambda fetch: fetch()):
            return checkpoint(layer_fn, *args, **kwargs)

    for layer in layers:
        checkpoint = vars(layer)["_gradient_checkpointing_func"]
        vars(layer)["_gradient_checkpointing_func"] = partial(checkpoint_with_offload, checkpoint, layer is layers[0])


def pack(stack: OffloadStack, input_address: int, saved: Tensor) -> FetchFn:
    """A layer's other arguments, such as a mask, are shared with the next layers. Moving them would free nothing."""
    return stack.push(saved) if saved.data_ptr() == input_address else saved.detach
