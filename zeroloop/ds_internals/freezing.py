"""Keeping a parameter still when it is frozen in the middle of a run.

Plain PyTorch skips a parameter that has no gradient. ZeRO's optimizer sees only flat partitions, in which such a
parameter has a gradient of zero, so momentum and weight decay would go on moving it.
"""

from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from zeroloop.ds_internals.pieces import pieces_of
from zeroloop.ds_internals.zero_state import Partition, ZeroState


def hold_frozen_parameters(engine: DeepSpeedEngine) -> None:
    """Hook the torch optimizer, so that each of its steps leaves frozen parameters and their state as they were."""
    partitions = ZeroState(engine).partitions
    backups: list[tuple[Tensor, Tensor]] = []

    def back_up(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for partition in partitions:
            if partition.master.grad is None:  # DeepSpeed steps one partition at a time
                continue
            state = optimizer.state.get(partition.master, {}).values()
            moments = [value for value in state if isinstance(value, Tensor) and value.dim() > 0]
            for elements in frozen_slices(partition):
                for tensor in (partition.master.data, *moments):
                    backups.append((tensor[elements], tensor[elements].clone()))

    def restore(*_: Any) -> None:
        for view, backup in backups:
            view.copy_(backup)
        backups.clear()

    engine.basic_optimizer.register_step_pre_hook(back_up)
    engine.basic_optimizer.register_step_post_hook(restore)


def frozen_slices(partition: Partition) -> list[slice]:
    pieces = [piece for span in partition.spans for piece in pieces_of(span, flat_views={})]
    return [piece.in_partition for piece in pieces if piece.length and not piece.parameter.requires_grad]
