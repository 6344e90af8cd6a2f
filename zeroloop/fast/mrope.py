"""Qwen2.5-VL's rotary tables in Transformers 5.16, which leaves it to each attention layer to merge their axes."""

import torch
from torch import Tensor


def merge_mrope_axes(table: Tensor, sections: list[int]) -> Tensor:
    """[3, 1, T, head_dim] -> [1, T, head_dim]. Each half of a head has a section for time, height and width."""
    parts = table.split([*sections, *sections], dim=-1)
    return torch.cat([part[index % 3] for index, part in enumerate(parts)], dim=-1)
