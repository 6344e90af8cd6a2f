"""Which of the model's own parameters lie in a stretch of a ZeRO partition."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from zeroloop.ds_internals.parameters import full_shape
from zeroloop.ds_internals.zero_state import Span

# For each flat parameter that the optimizer holds: the model's parameters that are views of it, with their offsets.
FlatViews = Mapping[nn.Parameter, Sequence[tuple[nn.Parameter, int]]]


class ParameterPiece(NamedTuple):
    """The part of one of the model's parameters that this rank holds. Both slices are empty if it holds none."""

    parameter: nn.Parameter
    in_parameter: slice  # of the flattened parameter
    in_partition: slice

    @property
    def length(self) -> int:
        return self.in_parameter.stop - self.in_parameter.start


def pieces_of(span: Span, flat_views: FlatViews) -> Iterator[ParameterPiece]:
    """A piece for each of the model's parameters in `span.parameter`, so every rank lists the same parameters."""
    for parameter, offset in flat_views.get(span.parameter, [(span.parameter, 0)]):
        start = max(span.start, offset)
        end = min(span.start + span.length, offset + full_shape(parameter).numel())
        if start >= end:
            yield ParameterPiece(parameter, slice(0, 0), slice(0, 0))
            continue
        shift = span.offset - span.start
        yield ParameterPiece(parameter, slice(start - offset, end - offset), slice(start + shift, end + shift))
