"""Tiled attention equals SDPA on each sequence alone, in its output and gradients, however the tiles fall."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from zeroloop.model import tiled_attention
from zeroloop.model.tiled_attention import TiledAttention, TiledMask

SCALE = 0.7
MASKS = {  # for each: what is visible, and TiledMask's arguments
    "causal": (lambda query, key: key <= query, {}),
    "window": (lambda query, key: (key <= query) & (query - key < 5), {"window": 5}),
    "blocks": (lambda query, key: key // 7 <= query // 7, {"mask_fn": lambda query, key: key // 7 <= query // 7}),
}


@pytest.mark.parametrize("lengths", [[1], [16], [3, 4, 50, 1, 16, 17, 2, 9, 9, 5], [40, 33]])
@pytest.mark.parametrize("mask_name", MASKS)
def test_equals_sdpa(monkeypatch, mask_name, lengths):
    monkeypatch.setattr(tiled_attention, "MAX_TILE_QUERIES", 16)
    visible, options = MASKS[mask_name]
    torch.manual_seed(0)
    tokens = sum(lengths)
    inputs = [torch.randn(tokens, heads, width, requires_grad=True) for heads, width in ((6, 8), (2, 8), (2, 4))]
    grad_output = torch.randn(tokens, 6, 4)

    outputs = []
    for indices in torch.arange(tokens).split(lengths):
        query, key, value = (tensor[indices].transpose(0, 1) for tensor in inputs)
        mask = visible(indices[:, None], indices[None])
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=SCALE, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    expected = torch.cat(outputs)

    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    result = TiledAttention.apply(*inputs, TiledMask(lengths, cu_seqlens, **options), SCALE)
    torch.testing.assert_close(result, expected)
    gradients = torch.autograd.grad(result, inputs, grad_output)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, grad_output), atol=1e-4, rtol=1e-4)


def test_a_long_row_does_not_enlarge_the_scores_of_a_tile():
    heads, length = 32, 100_000
    tiles = list(TiledMask([length], torch.tensor([0, length])).tiles(heads))
    scores = [heads * len(range(length)[tile.queries]) * len(range(length)[tile.keys]) for tile in tiles]
    assert max(scores) <= tiled_attention.TILE_SCORES
