"""A micro-batch: sequences laid end to end, with no padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

UNTRAINED = -100


@dataclass
class Batch:
    """T tokens in S sequences, of which N are predicted and trained."""

    input_ids: Tensor  # [T]
    position_ids: Tensor  # [T], from 0 in each sequence
    boundaries: Tensor  # [S + 1], where each sequence starts, and then T
    trained: Tensor  # [N], the positions whose next token is trained
    targets: Tensor  # [N], those next tokens
    sequence: Tensor  # [N], which sequence each belongs to
    columns: dict[str, Tensor]  # [N] each: your own per-token columns, at the targets
    lengths: list[int]  # [S], on the host so that reading them never waits for the device
    filler: bool = False  # stands in on a rank with nothing to do
    images: dict[str, Tensor] = field(default_factory=dict)  # the processor's tensors, which stay on the host

    @property
    def weight(self) -> float:
        """What to multiply its loss by."""
        return 0.0 if self.filler else 1.0

    @classmethod
    def of(cls, sequences: Sequence[Mapping[str, Any]], filler: bool = False) -> "Batch":
        """Join sequences, each with `input_ids`, unshifted `labels` any other per-token arrays, and any `images`."""
        lengths = [len(sequence["input_ids"]) for sequence in sequences]
        boundaries = np.cumsum([0, *lengths])
        pictures = [picture for sequence in sequences for picture in sequence.get("images", ())]
        names = [name for name in sequences[0] if name != "images"]
        joined = {name: np.concatenate([sequence[name] for sequence in sequences]) for name in names}
        input_ids, labels = joined.pop("input_ids"), joined.pop("labels")
        position_ids = np.arange(len(input_ids)) - np.repeat(boundaries[:-1], lengths)
        at = np.flatnonzero((labels != UNTRAINED) & (position_ids > 0))  # nothing predicts a sequence's first token
        return cls(
            input_ids=torch.from_numpy(input_ids).long(),
            position_ids=torch.from_numpy(position_ids),
            boundaries=torch.from_numpy(boundaries).int(),
            trained=torch.from_numpy(at - 1),
            targets=torch.from_numpy(labels[at]).long(),
            sequence=torch.from_numpy(np.searchsorted(boundaries, at, side="right") - 1),
            columns={name: torch.from_numpy(values[at]) for name, values in joined.items()},
            lengths=lengths,
            filler=filler,
            images=pictures[0].processor.pixels(pictures) if pictures else {},
        )

    def to(self, device: torch.device) -> "Batch":
        def move(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: move(item) for name, item in value.items()}
            if isinstance(value, Tensor) and device.type == "cuda" and not value.is_cuda:
                return value.pin_memory().to(device, non_blocking=True)  # a pageable copy would wait for the GPU
            return value

        names = [each.name for each in fields(self) if each.name != "images"]
        return replace(self, **{name: move(getattr(self, name)) for name in names})
