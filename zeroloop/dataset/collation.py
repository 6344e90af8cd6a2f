"""Collation: sequences become one packed micro-batch, with no padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zeroloop.dataset.store import IGNORE_INDEX


@dataclass
class Batch:
    """A micro-batch of T tokens in S packed sequences. N of the tokens are targets: they count in the loss."""

    input_ids: Tensor  # [T]
    position_ids: Tensor  # [T], restarting at 0 in each sequence
    cu_seqlens: Tensor  # [S + 1], int32: where each sequence starts, and then T
    target_positions: Tensor  # [N], the positions whose next token is a target
    targets: Tensor  # [N], those next tokens
    sequence_ids: Tensor  # [N], which sequence each target belongs to
    columns: dict[str, Tensor]  # [N] each: your own per-token columns, at the targets
    lengths: list[int]  # [S], on the host, so that reading them causes no host sync
    filler: bool = False  # a copy of some row, for a rank that has no rows left in this step
    images: dict[str, Tensor] = field(default_factory=dict)  # the image processor's output; it stays on the host

    @property
    def weight(self) -> float:
        """The factor for this micro-batch's loss: 0 for filler, otherwise 1."""
        return 0.0 if self.filler else 1.0

    def to(self, device: torch.device) -> "Batch":
        return replace(
            self,
            input_ids=move(self.input_ids, device),
            position_ids=move(self.position_ids, device),
            cu_seqlens=move(self.cu_seqlens, device),
            target_positions=move(self.target_positions, device),
            targets=move(self.targets, device),
            sequence_ids=move(self.sequence_ids, device),
            columns={name: move(column, device) for name, column in self.columns.items()},
        )


def move(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda" or tensor.is_cuda:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)  # a copy from pageable memory would wait for the GPU


def collate(sequences: Sequence[Mapping[str, Any]], filler: bool = False) -> Batch:
    """Pack sequences. Each has `input_ids`, unshifted `labels`, any other per-token arrays, and any `images`."""
    lengths = [len(sequence["input_ids"]) for sequence in sequences]
    cu_seqlens = np.cumsum([0, *lengths])
    names = [name for name in sequences[0] if name != "images"]
    columns = {name: np.concatenate([sequence[name] for sequence in sequences]) for name in names}
    input_ids = columns.pop("input_ids")
    labels = columns.pop("labels")
    position_ids = np.arange(len(input_ids)) - np.repeat(cu_seqlens[:-1], lengths)

    # A sequence's first token is never a target, since nothing comes before it to predict it.
    target_indices = np.flatnonzero((labels != IGNORE_INDEX) & (position_ids > 0))
    sequence_ids = np.searchsorted(cu_seqlens, target_indices, side="right") - 1

    images = [image for sequence in sequences for image in sequence.get("images", ())]
    return Batch(
        input_ids=torch.from_numpy(input_ids).long(),
        position_ids=torch.from_numpy(position_ids),
        cu_seqlens=torch.from_numpy(cu_seqlens).int(),
        target_positions=torch.from_numpy(target_indices - 1),
        targets=torch.from_numpy(labels[target_indices]).long(),
        sequence_ids=torch.from_numpy(sequence_ids),
        columns={name: torch.from_numpy(values[target_indices]) for name, values in columns.items()},
        lengths=lengths,
        filler=filler,
        images=images[0].processor.pixels(images) if images else {},
    )
