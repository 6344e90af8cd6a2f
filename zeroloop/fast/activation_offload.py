"""Layer inputs that wait on the host between the forward and backward passes."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class HostStack:
    """Last in, first out. Each copy runs beside the next layer's arithmetic, so at most two are on the device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, side_stream(device)
        self.waiting: list[Tensor] = []
        self.moving: Tensor | None = None  # held until its copy is done, so that its memory is not reused

    def meet(self) -> None:
        main = torch.cuda.current_stream(self.device)
        main.wait_stream(self.stream)
        self.stream.wait_stream(main)

    def push(self, x: Tensor) -> Callable[[], Tensor]:
        self.meet()
        self.waiting.append(torch.empty(x.shape, dtype=x.dtype, pin_memory=True))
        with torch.cuda.stream(self.stream):
            self.waiting[-1].copy_(x, non_blocking=True)
        self.moving = x
        return self.pop

    def pop(self) -> Tensor:
        self.meet()
        x, self.moving = self.moving, None
        self.waiting.pop()
        if self.waiting:
            self.moving = torch.empty_like(self.waiting[-1], device=self.device)
            with torch.cuda.stream(self.stream):
                self.moving.copy_(self.waiting[-1], non_blocking=True)
        assert x is not None
        return x
