"""The tables that the delta net's kernels read from a `Packing`."""

from itertools import accumulate

import pytest
import torch

from zeroloop.model.attention import Packing

LENGTHS = [1, 64, 65, 3, 129]


def packing_of(lengths, knows_lengths):
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return Packing(cu_seqlens, max(lengths), lengths if knows_lengths else None)


@pytest.mark.parametrize("knows_lengths", [True, False])
def test_position_ids(knows_lengths):
    position_ids = packing_of([*LENGTHS, 0], knows_lengths).position_ids(sum(LENGTHS))
    assert position_ids.tolist() == [position for length in LENGTHS for position in range(length)]


def test_chunks():
    chunks = packing_of(LENGTHS, knows_lengths=True).chunks(sum(LENGTHS), 64)
    assert chunks.tolist() == [[0, 0], [1, 0], [2, 0], [2, 1], [3, 0], [4, 0], [4, 1], [4, 2]]


@pytest.mark.parametrize("lengths", [LENGTHS, [*LENGTHS, 0, 0], [1, 65, 1, 129], [256]])
def test_without_the_lengths_the_spare_chunks_hold_no_token(lengths):
    real = packing_of(lengths, knows_lengths=True).chunks(sum(lengths), 64).tolist()
    chunks = packing_of(lengths, knows_lengths=False).chunks(sum(lengths), 64).tolist()
    assert chunks[: len(real)] == real
    assert all(64 * index >= lengths[sequence] for sequence, index in chunks[len(real) :])
