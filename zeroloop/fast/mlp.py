"""A fused layer's gated MLP, whose middle is the widest tensor of the layer and so the dearest to pass over."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from zeroloop.fast.blocks import Back, Pass, Projection, project
from zeroloop.fast.flat_parameters import Joined
from zeroloop.fast.operations import Around
from zeroloop.memory.estimate import GATE_RANK


class Mlp:
    def __init__(self, mlp: Any, activation: str, groups: dict[Tensor, int], generator: torch.Generator) -> None:
        self.first = project([mlp.gate_proj, mlp.up_proj], groups, generator)
        self.second, self.activation = Projection([mlp.down_proj], generator), activation
        ranks = {each.rank if isinstance(each, Projection) else 0 for each in (self.first, self.second)}
        frozen = not any(each.requires_grad for name, each in mlp.named_parameters() if "lora_" not in name)
        self.adapted = frozen and len(ranks) == 1 and 0 < max(ranks) <= GATE_RANK

    def pieces(self) -> Iterator[Joined]:
        yield from self.first.pieces()
        yield from self.second.pieces()

    def __call__(self, x: Tensor, now: Pass, again: Callable[[], Tensor], wanted: bool) -> tuple[Tensor, Back]:
        """The arguments are those of a `Projection`."""
        if self.adapted and now.adapters:
            return self.with_adapters_in_the_gate(x, now, again, wanted)
        both, first_back = self.first(x, now, again)

        def gated() -> Tensor:
            return now.operations.gate(both, self.activation)

        y, second_back = self.second(gated(), now, gated, wanted)
        return y, lambda dy: first_back(now.operations.gate_backward(second_back(dy), both, self.activation))

    def with_adapters_in_the_gate(
        self, x: Tensor, now: Pass, again: Callable[[], Tensor], wanted: bool
    ) -> tuple[Tensor, Back]:
        """The adapters' products that touch the middle share the activation's one pass over it, each way.

        The way back finds the gate's output again, so that is not kept.
        """
        first, second = self.first, self.second
        assert isinstance(first, Projection) and first.up and second.down
        recall, ups, down, last = now.recall(x, again), first.up, second.down, second.diagonal()
        around, both = Around(first.lower(x, now), ups.value, *second.first_half(now)), first.output(x)
        middle, low = now.operations.adapted_gate(both, self.activation, around)
        y = second.output(middle, low, last) if wanted else x.new_empty(0)

        def back(dy: Tensor) -> Tensor:
            d_low, totals = second.lift_back(dy, low, last, now), [each.gradient(now.gradients) for each in (ups, down)]
            d_both = now.operations.adapted_gate_backward(
                dy @ second.matrix(dy), d_low, both, self.activation, around, totals
            )
            return first.lower_back(d_both @ first.diagonal(), recall(), now).addmm_(d_both, first.matrix(dy))

        return y, back
