"""Many parameters as views of a few flat ones. On short steps, DeepSpeed's work for each parameter is half the time."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from zeroloop.config.messages import UserError

ALIGNMENT = 64  # elements; cuBLAS and Triton are fastest on aligned addresses
Gradients = dict[Tensor, Tensor]  # for each flat parameter


class Joined:
    """Parameters stacked along their first axis in one piece of memory, such as the query, key and value weights.

    They stay in the model under their own names, as views of `value`.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], overwritten: bool = False) -> None:
        self.parameters = list(parameters)
        self.overwritten = overwritten  # its gradient is, by each backward pass, and so need not start from zero
        self.flat: nn.Parameter | None = None  # what the optimizer holds in their place, if they are trained
        self.offset = 0
        self.point_at(torch.cat([each.data for each in parameters]) if len(parameters) > 1 else parameters[0].data)

    def point_at(self, value: Tensor) -> None:
        self.value = value
        for each, part in zip(self.parameters, value.split([len(each) for each in self.parameters]), strict=True):
            each.data = part

    def within(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.value.numel()].view(self.value.shape)

    def follow(self) -> None:
        """Point at the flat parameter again, which DeepSpeed moves into a buffer of its own."""
        if self.flat is not None:
            self.point_at(self.within(self.flat.data))

    def gradient(self, gradients: Gradients) -> Tensor | None:
        """Where to add the gradient, or None if frozen."""
        return None if self.flat is None else self.within(gradients[self.flat])


def group_numbers(optimizer: torch.optim.Optimizer) -> dict[Tensor, int]:
    groups = enumerate(optimizer.param_groups)
    return {each: number for number, group in groups for each in group["params"] if each.requires_grad}


def flatten(pieces: Iterable[Joined], optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    """Replace the trained pieces by one flat parameter in each of the optimizer's groups."""
    numbers, pieces, flats = group_numbers(optimizer), list(pieces), []
    for number, group in enumerate(optimizer.param_groups):
        members = [piece for piece in pieces if numbers.get(piece.parameters[0]) == number]
        if not members:
            continue
        size = 0
        for piece in members:
            piece.offset = size
            size += math.ceil(piece.value.numel() / ALIGNMENT) * ALIGNMENT
        flat = nn.Parameter(members[0].value.new_zeros(size))
        for piece in members:
            piece.within(flat.data).copy_(piece.value)
            piece.flat = flat
            piece.follow()
        replaced = {each for piece in members for each in piece.parameters}
        for each in replaced:
            each.register_hook(refuse_stray_gradient)
        group["params"] = [flat, *(each for each in group["params"] if each not in replaced)]
        flats.append(flat)
    return flats


def refuse_stray_gradient(_: Tensor) -> None:
    raise UserError(
        "The loss reaches a layer's weight other than through engine(batch). The optimizer holds flat copies of those "
        "weights and would miss that gradient. Set fast_paths to false."
    )
