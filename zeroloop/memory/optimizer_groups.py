"""Keeping the optimizer's parameter groups small enough for ZeRO's step."""

from typing import Any

import torch

GROUP_ELEMENTS = 2**28  # the most in one group, unless a single parameter has more
SUB_GROUP_ELEMENTS = 200_000_000  # ZeRO-3 splits the groups itself, into shards of about this size


def split_large_groups(optimizer: torch.optim.Optimizer) -> None:
    """Replace each large parameter group by several with the same options.

    ZeRO 1 and 2 join a group into one tensor and copy it whole during a step, which can take more memory than is left.
    """
    new_groups: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        elements = 0
        for index, parameter in enumerate(group["params"]):
            if index == 0 or elements + parameter.numel() > GROUP_ELEMENTS:
                new_groups.append({**group, "params": []})
                elements = 0
            new_groups[-1]["params"].append(parameter)
            elements += parameter.numel()
    optimizer.param_groups[:] = new_groups
