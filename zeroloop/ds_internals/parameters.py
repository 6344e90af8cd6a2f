"""Under ZeRO-3 a parameter's own tensor is empty between uses. DeepSpeed keeps its real size in attributes."""

import torch
from torch import Tensor


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def full_shape(parameter: Tensor) -> torch.Size:
    """The parameter's shape, whether or not it is sharded."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))
