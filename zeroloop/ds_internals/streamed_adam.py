"""Adam on the GPU for a group whose state lives on the host. The state passes through the GPU in chunks.

Adam on a CPU is bound by the host's memory bandwidth, and leaves the link to the GPU mostly idle. So offloaded_step.py
gives half of the groups to this module, and both halves are updated at the same time.
"""

from collections.abc import Sequence
from itertools import cycle

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from torch import Tensor

STREAMED_CHUNK_ELEMENTS = 2**24
STREAMED_CHUNKS_IN_FLIGHT = 2


def can_stream(zero: ZeROOptimizer, group: int) -> bool:
    """A group's first update makes its state, and so runs on the host."""
    optimizer = zero.optimizer
    is_fused_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and optimizer.param_groups[group]["fused"]
    has_state = optimizer.state.get(zero.single_partition_of_fp32_groups[group])
    return bool(is_fused_adam and has_state and zero.cpu_offload_pin_memory)


def split_evenly(sizes: Sequence[int]) -> tuple[list[int], list[int]]:
    """The indices of `sizes`, in two lists with about the same total. The first has the largest."""
    halves: tuple[list[int], list[int]] = ([], [])
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lighter_half = min(halves, key=lambda half: sum(sizes[member] for member in half))
        lighter_half.append(index)
    return halves


class StreamedAdam:
    def __init__(self, zero: ZeROOptimizer, device: torch.device) -> None:
        self.zero = zero
        self.optimizer = zero.optimizer
        self.device = device
        self.device_module = torch.get_device_module(device)  # a CPU's streams do nothing
        # The link carries both directions at once, so one stream's chunk goes back while the other's arrives.
        self.streams = [self.device_module.Stream() for _ in range(STREAMED_CHUNKS_IN_FLIGHT)]

    def wait_for_gradients(self) -> None:
        """Call it once the kernels that make the gradients have been launched."""
        for stream in self.streams:
            stream.wait_stream(self.device_module.current_stream())

    def launch_update(self, group: int, gradient: Tensor, working_weights: Tensor) -> None:
        """Update the group's master weights, its state and `working_weights`. Synchronize before reading them."""
        master = self.zero.single_partition_of_fp32_groups[group]
        state = self.optimizer.state[master]
        moment_names = [name for name in state if name != "step"]
        self.pin(state, moment_names)

        for start, stream in zip(range(0, len(master), STREAMED_CHUNK_ELEMENTS), cycle(self.streams)):
            chunk = slice(start, start + STREAMED_CHUNK_ELEMENTS)
            with self.device_module.stream(stream):
                weights = self.upload(master.data[chunk])
                weights.grad = gradient[chunk]
                chunk_state = {name: self.upload(state[name][chunk]) for name in moment_names}
                chunk_state["step"] = torch.full((), float(state["step"]), device=self.device)
                self.step_chunk(group, weights, chunk_state)

                working_weights[chunk].copy_(weights)
                master.data[chunk].copy_(weights, non_blocking=True)
                for name in moment_names:
                    state[name][chunk].copy_(chunk_state[name], non_blocking=True)
                del weights, chunk_state  # the stream's next chunk reuses their memory
        state["step"] += 1

    def pin(self, state: dict[str, Tensor], moment_names: list[str]) -> None:
        """Torch makes the state in pageable memory, as does loading a checkpoint. A copy to that blocks the host."""
        for name in moment_names:
            if self.device.type == "cuda" and not state[name].is_pinned():
                state[name] = get_accelerator().pin_memory(state[name])
                self.zero._relink_hp_params_optimizer_state()  # its views would keep the old tensor alive

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True, copy=True)

    def step_chunk(self, group: int, weights: Tensor, state: dict[str, Tensor]) -> None:
        """The optimizer's own step, with the chunk as its only parameter."""
        optimizer = self.optimizer
        all_groups = optimizer.param_groups
        optimizer.param_groups = [all_groups[group] | {"params": [weights]}]
        optimizer.state[weights] = state
        try:
            optimizer.step()
        finally:
            optimizer.param_groups = all_groups
            del optimizer.state[weights]
