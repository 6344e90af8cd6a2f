"""Attention on packed sequences by plain matmuls, one tile of queries at a time, for what FlashAttention cannot take.

That is heads wider than 256, as in Gemma 4, and masks that are not causal, as among the tokens of Gemma's images.
SDPA's only kernel for such heads has a backward pass many times slower than these matmuls. The scores exist for one
tile at a time, and the backward pass computes them again.

Shapes: T tokens in the micro-batch, M queries and N keys in a tile, and G query heads for each key-value head.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from zeroloop.model.head import AutogradContext

MAX_TILE_QUERIES = 1024  # more would waste work above the diagonal, and fewer would take more launches
MIN_TILE_QUERIES = 16
TILE_SCORES = 2**26  # over all heads
KEY_MULTIPLE = 8  # cuBLAS is slow on rows that are not a multiple of 16 bytes

MaskFn = Callable[[Tensor, Tensor], Tensor]  # from query indices [M, 1] and key indices [1, N] to what is visible


@dataclass
class Tile:
    queries: slice
    keys: slice
    unmasked_keys: int  # all of its queries see this many of its keys, from the first


@dataclass
class TiledMask:
    """Which keys a query sees. They are always in its own sequence."""

    lengths: list[int]
    cu_seqlens: Tensor
    window: int | None = None
    mask_fn: MaskFn | None = None  # replaces the causal mask and the window

    def tiles(self, heads: int) -> Iterator[Tile]:
        """Short sequences share a tile, and a long one takes several."""
        size = min(MAX_TILE_QUERIES, max(MIN_TILE_QUERIES, TILE_SCORES // (heads * max(self.lengths))))
        tokens = sum(self.lengths)

        def tile(queries: slice, first_key: int, end_key: int, unmasked_keys: int = 0) -> Tile:
            end_key = min(tokens, end_key + (first_key - end_key) % KEY_MULTIPLE)
            return Tile(queries, slice(first_key, end_key), unmasked_keys)

        done = 0
        for start, end in pairwise(accumulate(self.lengths, initial=0)):
            if end - done <= size:
                continue
            if done < start:
                yield tile(slice(done, start), done, start)
                done = start
            if end - start <= size:
                continue
            for first in range(start, end, size):
                queries = slice(first, min(end, first + size))
                if self.mask_fn:
                    yield tile(queries, start, end)
                elif self.window:
                    yield tile(queries, max(start, first + 1 - self.window), queries.stop)
                else:
                    yield tile(queries, start, queries.stop, unmasked_keys=first - start)
            done = end
        if done < tokens:
            yield tile(slice(done, tokens), done, tokens)

    def hidden(self, tile: Tile, indices: Tensor, sequence_ids: Tensor) -> Tensor:
        """True where a query does not see a key, for the keys after the unmasked ones."""
        keys = slice(tile.keys.start + tile.unmasked_keys, tile.keys.stop)
        query_indices = indices[tile.queries, None]
        key_indices = indices[None, keys]
        hidden = sequence_ids[tile.queries, None] != sequence_ids[None, keys]
        if self.mask_fn:
            return hidden | ~self.mask_fn(query_indices, key_indices)
        hidden |= key_indices > query_indices
        if self.window:
            hidden |= key_indices <= query_indices - self.window
        return hidden


def tile_probabilities(query: Tensor, key: Tensor, mask: TiledMask, scale: float) -> Iterator[tuple[Tile, Tensor]]:
    """Each tile with its softmax in fp32: [kv_heads, M x G, N]. The inputs are as `TiledAttention` saves them."""
    kv_heads, tokens, group_size, _ = query.shape
    indices = torch.arange(tokens, device=query.device)
    sequence_ids = torch.searchsorted(mask.cu_seqlens, indices, right=True)
    for tile in mask.tiles(kv_heads * group_size):
        scores = matmul_to_fp32(query[:, tile.queries].flatten(1, 2), key[:, tile.keys].mT)
        if scale != 1:
            scores.mul_(scale)
        maskable = scores.unflatten(1, (-1, group_size))[..., tile.unmasked_keys :]
        maskable.masked_fill_(mask.hidden(tile, indices, sequence_ids)[:, None], -torch.inf)
        yield tile, scores.softmax(-1)


def matmul_to_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Scores that were rounded to 16 bits would be off by several percent after the exponential."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


def by_kv_head(heads: Tensor, kv_heads: int) -> Tensor:
    """From [T, heads, head_dim] to [kv_heads, T, G, head_dim], so that a group's queries share their matmuls."""
    return heads.unflatten(1, (kv_heads, -1)).transpose(0, 1).contiguous()


def by_token(groups: Tensor) -> Tensor:
    """The inverse of `by_kv_head`."""
    return groups.transpose(0, 1).flatten(1, 2)


class TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        query: Tensor,  # [T, heads, head_dim]
        key: Tensor,  # [T, kv_heads, head_dim]
        value: Tensor,  # [T, kv_heads, value_dim]
        mask: TiledMask,
        scale: float,
    ) -> Tensor:
        query = by_kv_head(query, kv_heads=key.shape[1])
        key = key.transpose(0, 1)
        value = value.transpose(0, 1)
        ctx.save_for_backward(query, key, value)
        ctx.mask = mask
        ctx.scale = scale

        attn_out = query.new_empty(*query.shape[:-1], value.shape[-1])
        for tile, probabilities in tile_probabilities(query, key, mask, scale):
            tile_out = attn_out[:, tile.queries]
            tile_out.copy_((probabilities.to(value.dtype) @ value[:, tile.keys]).view_as(tile_out))
        return by_token(attn_out).contiguous()

    @staticmethod
    def backward(ctx: AutogradContext, grad_attn_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        dtype = query.dtype
        grad_attn_out = by_kv_head(grad_attn_out, kv_heads=len(key))
        grad_query = torch.empty_like(query)
        grad_key = torch.zeros_like(key, dtype=torch.float32)
        grad_value = torch.zeros_like(value, dtype=torch.float32)

        for tile, probabilities in tile_probabilities(query, key, ctx.mask, ctx.scale):
            grad_tile_out = grad_attn_out[:, tile.queries].flatten(1, 2)  # [kv_heads, M x G, value_dim]
            grad_value[:, tile.keys] += matmul_to_fp32(probabilities.to(dtype).mT, grad_tile_out)
            grad = matmul_to_fp32(grad_tile_out, value[:, tile.keys].mT)
            grad = torch.ops.aten._softmax_backward_data(grad, probabilities, -1, torch.float32).to(dtype)
            grad_key[:, tile.keys] += matmul_to_fp32(grad.mT, query[:, tile.queries].flatten(1, 2))
            grad_tile_query = grad_query[:, tile.queries]
            grad_tile_query.copy_((grad @ key[:, tile.keys]).view_as(grad_tile_query))

        if ctx.scale != 1:
            grad_query.mul_(ctx.scale)
            grad_key.mul_(ctx.scale)
        return (
            by_token(grad_query),
            grad_key.transpose(0, 1).to(dtype),
            grad_value.transpose(0, 1).to(dtype),
            None,
            None,
        )
