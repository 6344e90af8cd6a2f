"""LoRA's dropout, with masks that are recomputed from random keys and never stored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def random_keys(shape: Sequence[int], device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Random odd int32 values. Multiplying by an odd number is a bijection modulo 2**32, so products stay uniform."""
    keys = torch.randint(-(2**31), 2**31, tuple(shape), dtype=torch.int32, device=device, generator=generator)
    return keys | 1


class DropoutMask(NamedTuple):
    """The dropout masks of the adapters that read one input x: [T, in_features].

    An adapter keeps x[t, k] if token_keys[t] * feature_keys[adapter, k] >= threshold, where the multiplication wraps
    around in int32. That costs one instruction per element, and the backward pass gets the same mask again.
    """

    token_keys: Tensor  # [T], drawn for each micro-batch
    feature_keys: Tensor  # [adapters, in_features], drawn once
    p: float  # the probability of dropping an element

    @property
    def threshold(self) -> int:
        """A fraction p of all int32 values lies below this."""
        return round(self.p * 2**32) - 2**31

    def keep_masks(self) -> Iterator[Tensor]:
        """For one adapter after another, which elements it keeps: [T, in_features]."""
        return (self.token_keys[:, None] * keys >= self.threshold for keys in self.feature_keys)
