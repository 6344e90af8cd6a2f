"""The adapters' part of operations.py for a GPU.

No library draws a LoRA's dropout inside its product, or takes that product inside the MLP's activation. The tiles are
tuned on an H200, and fit the 99 KiB of shared memory that the smaller chips have.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from zeroloop.fast.operations import Around, Mask, Operations

WIDEST_ADAPTERS = 128  # ranks side by side that a kernel's registers hold


def padded(rank: int) -> int:
    """The narrowest side of a product on the tensor cores."""
    return max(16, triton.next_power_of_2(rank))


def keys_of(mask: Mask | None) -> tuple[Tensor | None, Tensor | None, int]:
    return (mask.rows, mask.columns, mask.threshold) if mask else (None, None, 0)


def sum_rows(partial: Tensor, total: Tensor | None, add: bool) -> None:
    """Atomics would do without the programs' partial sums, but not give the same sum twice."""
    if total is not None:
        # Never by the number of tokens, or a new size would compile a kernel while its graph is captured.
        tall, wide = (32, 128) if add and total.numel() < 2**16 else (8, 512)
        sum_rows_kernel[triton.cdiv(total.numel(), wide),](partial, total, len(partial), total.numel(), add, tall, wide)


class LoraKernels(Operations):
    def down(self, x: Tensor, down: Tensor, mask: Mask | None, scale: float) -> Tensor:
        if not mask or len(down) > WIDEST_ADAPTERS:
            return super().down(x, down, mask, scale)
        (tokens, width), count, rank = x.shape, len(mask.columns), len(down) // len(mask.columns)
        y = x.new_empty(tokens, len(down))
        down_kernel[triton.cdiv(tokens, 16), count](
            *(x, down, y, *keys_of(mask), tokens, scale),
            *(width, count, rank, 16, 4096 // padded(rank), padded(rank)),
            num_warps=1 if count > 1 and rank <= 16 else 4,
        )
        return y

    def down_backward(
        self, dy: Tensor, x: Tensor, down: Tensor, mask: Mask | None, scale: float, total: Tensor | None
    ) -> Tensor:
        if not mask or len(down) > WIDEST_ADAPTERS:
            return super().down_backward(dy, x, down, mask, scale, total)
        (tokens, width), count = x.shape, len(mask.columns)
        (tall, wide), programs = ((16, 128), 1056) if count == 1 else ((64, 64), 264)  # an H200 has 132 processors
        strips = triton.cdiv(width, wide)
        splits = max(1, min(triton.cdiv(tokens, 64), programs // strips, 32))
        dx, partial = torch.empty_like(x), x.new_empty((splits, down.numel()), dtype=torch.float32)
        down_backward_kernel[strips, splits](
            *(dy, x, down, dx, partial, *keys_of(mask), tokens, scale),
            *(width, count, len(down) // count, tall, wide, padded(len(down))),
        )
        sum_rows(partial, total, add=True)
        return dx

    def adapted_gate(self, both: Tensor, activation: str, around: Around) -> tuple[Tensor, Tensor]:
        tokens, (rank, width), splits = len(both), around.down.shape, 7
        y, low = both.new_empty(tokens, width), both.new_empty(tokens, rank)
        partial = both.new_empty((splits, low.numel()), dtype=torch.float32)
        adapted_gate_kernel[splits, triton.cdiv(tokens, 64)](
            *(both, around.lows, around.ups, around.down, y, partial, *keys_of(around.mask), tokens, around.scale),
            *(width, rank, activation != "silu", 64, 64, padded(rank)),
        )
        sum_rows(partial, low, add=False)
        return y, low

    def adapted_gate_backward(
        self, dy: Tensor, d_low: Tensor, both: Tensor, activation: str, around: Around, totals: Sequence[Tensor | None]
    ) -> Tensor:
        (rank, width), splits = around.down.shape, 5
        partials = [both.new_empty((splits, each.numel()), dtype=torch.float32) for each in (around.ups, around.down)]
        adapted_gate_backward_kernel[triton.cdiv(width, 64), splits](
            *(dy, d_low, both, around.lows, around.ups, around.down, *partials, *keys_of(around.mask)),
            *(len(both), around.scale, width, rank, activation != "silu", 32, 64, padded(rank)),
        )
        for partial, total in zip(partials, totals, strict=True):
            sum_rows(partial, total, add=True)
        return both


# fmt: off
@triton.jit(do_not_specialize=["threshold", "tokens"])
def down_kernel(
    x: tl.tensor, down: tl.tensor, y: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, threshold: int, tokens: int, scale: float,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, RANK: tl.constexpr, T: tl.constexpr, K: tl.constexpr, R: tl.constexpr,
) -> None:
    """A program takes T tokens through one adapter."""
    t, adapter, r = tl.program_id(0).to(tl.int64) * T + tl.arange(0, T), tl.program_id(1), tl.arange(0, R)
    row_keys = tl.load(rows + t, t < tokens)
    total = tl.zeros((T, R), tl.float32)
    for start in range(0, WIDTH, K):
        k = start + tl.arange(0, K)
        tile = tl.load(x + t[:, None] * WIDTH + k, (t[:, None] < tokens) & (k < WIDTH), 0)
        a = tl.load(down + (adapter * RANK + r) * WIDTH + k[:, None], (r < RANK) & (k[:, None] < WIDTH), 0)
        kept = row_keys[:, None] * tl.load(columns + adapter * WIDTH + k, k < WIDTH) >= threshold
        total = tl.dot(tl.where(kept, tile, 0), a, total)
    tl.store(y + t[:, None] * (COUNT * RANK) + adapter * RANK + r, total * scale, (t[:, None] < tokens) & (r < RANK))


@triton.jit(do_not_specialize=["threshold", "tokens"])
def down_backward_kernel(
    dy: tl.tensor, x: tl.tensor, down: tl.tensor, dx: tl.tensor, partial: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, threshold: int, tokens: int, scale: float,
    WIDTH: tl.constexpr, COUNT: tl.constexpr, RANK: tl.constexpr, T: tl.constexpr, K: tl.constexpr, R: tl.constexpr,
) -> None:
    """A program takes K columns of x through every adapter, for its share of the tokens."""
    k, split, r = tl.program_id(0) * K + tl.arange(0, K), tl.program_id(1), tl.arange(0, R)
    real = (r[:, None] < COUNT * RANK) & (k < WIDTH)
    a = tl.load(down + r[:, None] * WIDTH + k, real, 0)
    total = tl.zeros((K, R), tl.float32)
    for start in range(split * T, tokens, tl.num_programs(1) * T):
        t = (start + tl.arange(0, T)).to(tl.int64)
        inside = (t[:, None] < tokens) & (k < WIDTH)
        tile, row_keys = tl.load(x + t[:, None] * WIDTH + k, inside, 0), tl.load(rows + t, t < tokens)
        slopes = tl.load(dy + t[:, None] * (COUNT * RANK) + r, (t[:, None] < tokens) & (r < COUNT * RANK), 0)
        result = tl.zeros((T, K), tl.float32)
        for adapter in tl.static_range(COUNT):
            own = slopes if COUNT == 1 else tl.where(r // RANK == adapter, slopes, 0)
            kept = row_keys[:, None] * tl.load(columns + adapter * WIDTH + k, k < WIDTH) >= threshold
            result += tl.where(kept, tl.dot(own, a), 0)
            total = tl.dot(tl.trans(tl.where(kept, tile, 0)), own, total)
        tl.store(dx + t[:, None] * WIDTH + k, result * scale, inside)
    tl.store(partial + (split * COUNT * RANK + r[:, None]) * WIDTH + k, tl.trans(total) * scale, real)


@triton.jit
def activate(gate: tl.tensor, GELU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """SiLU or GELU, and its slope."""
    z, dz = gate, 1.0
    if GELU:  # (1 + tanh(z)) / 2 is sigmoid(2z)
        z, dz = 1.5957691216 * gate * (1 + 0.044715 * gate * gate), 1.5957691216 * (1 + 3 * 0.044715 * gate * gate)
    root = tl.rsqrt(1 + tl.exp2(z * -1.4426950409))  # tl.sigmoid takes twice the instructions
    share = root * root
    return gate * share, share + gate * share * (1 - share) * dz


@triton.jit(do_not_specialize=["threshold", "tokens"])
def adapted_gate_kernel(
    both: tl.tensor, lows: tl.tensor, ups: tl.tensor, down: tl.tensor, y: tl.tensor, partial: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, threshold: int, tokens: int, scale: float,
    WIDTH: tl.constexpr, RANK: tl.constexpr, GELU: tl.constexpr, T: tl.constexpr, K: tl.constexpr, R: tl.constexpr,
) -> None:
    """A program takes T tokens through its share of the columns."""
    split, r = tl.program_id(0), tl.arange(0, R)
    t = tl.program_id(1).to(tl.int64) * T + tl.arange(0, T)[:, None]
    thin, lows = (t < tokens) & (r < RANK), lows + t * 2 * RANK + r
    gate_low, up_low = tl.load(lows, thin, 0), tl.load(lows + RANK, thin, 0)
    if rows is not None:
        row_keys = tl.load(rows + t, t < tokens)
    total = tl.zeros((T, R), tl.float32)
    for start in tl.range(split * K, WIDTH, tl.num_programs(0) * K, num_stages=3):
        k = start + tl.arange(0, K)
        inside, real = (t < tokens) & (k < WIDTH), (r[:, None] < RANK) & (k < WIDTH)
        at, b = both + t * 2 * WIDTH + k, ups + k * RANK + r[:, None]
        gate = tl.dot(gate_low, tl.load(b, real, 0), tl.load(at, inside, 0).to(tl.float32))
        up = tl.dot(up_low, tl.load(b + WIDTH * RANK, real, 0), tl.load(at + WIDTH, inside, 0).to(tl.float32))
        gated = (activate(gate, GELU)[0] * up).to(y.dtype.element_ty)
        tl.store(y + t * WIDTH + k, gated, inside)
        if rows is not None:
            gated = tl.where(row_keys * tl.load(columns + k, k < WIDTH) >= threshold, gated, 0)
        total = tl.dot(gated, tl.trans(tl.load(down + r[:, None] * WIDTH + k, real, 0)), total)
    tl.store(partial + (split * tokens + t) * RANK + r, total * scale, thin)


@triton.jit(do_not_specialize=["threshold", "tokens"])
def adapted_gate_backward_kernel(
    dy: tl.tensor, d_low: tl.tensor, both: tl.tensor, lows: tl.tensor, ups: tl.tensor, down: tl.tensor,
    d_ups: tl.tensor, d_down: tl.tensor, rows: tl.tensor, columns: tl.tensor, threshold: int, tokens: int, scale: float,
    WIDTH: tl.constexpr, RANK: tl.constexpr, GELU: tl.constexpr, T: tl.constexpr, K: tl.constexpr, R: tl.constexpr,
) -> None:
    """A program takes K columns for its share of the tokens."""
    k, split, r = tl.program_id(0) * K + tl.arange(0, K), tl.program_id(1), tl.arange(0, R)
    wide = (k < WIDTH) | (WIDTH % K == 0)
    real, weights = wide[:, None] & (r < RANK), k[:, None] * RANK + r
    gate_b, up_b = tl.load(ups + weights, real, 0), tl.load(ups + WIDTH * RANK + weights, real, 0)
    a = tl.load(down + r[:, None] * WIDTH + k, wide & (r[:, None] < RANK), 0)
    if rows is not None:
        column_keys = tl.load(columns + k, wide)
    d_gate_b, d_up_b, d_a = tl.zeros((K, R), tl.float32), tl.zeros((K, R), tl.float32), tl.zeros((K, R), tl.float32)
    for start in tl.range(split * T, tokens, tl.num_programs(1) * T, num_stages=3):
        t = start + tl.arange(0, T)[:, None]
        inside, thin, pair = wide & (t < tokens), (t < tokens) & (r < RANK), t * 2 * RANK + r
        gate_low, up_low = tl.load(lows + pair, thin, 0), tl.load(lows + pair + RANK, thin, 0)
        slopes, row = tl.load(d_low + t * RANK + r, thin, 0), t.to(tl.int64) * WIDTH
        at = both + 2 * row + k
        gate = tl.dot(gate_low, tl.trans(gate_b), tl.load(at, inside, 0).to(tl.float32))
        up = tl.dot(up_low, tl.trans(up_b), tl.load(at + WIDTH, inside, 0).to(tl.float32))
        active, slope = activate(gate, GELU)
        gated, d_gated = active * up, tl.dot(slopes, a)
        if rows is not None:
            kept = tl.load(rows + t, t < tokens) * column_keys >= threshold
            gated, d_gated = tl.where(kept, gated, 0), tl.where(kept, d_gated, 0)
        d_gated = d_gated * scale + tl.load(dy + row + k, inside, 0)
        d_gate, d_up = (d_gated * up * slope).to(a.dtype), (d_gated * active).to(a.dtype)
        tl.store(at, d_gate, inside)
        tl.store(at + WIDTH, d_up, inside)
        d_a = tl.dot(tl.trans(gated.to(a.dtype)), slopes, d_a)
        d_gate_b, d_up_b = tl.dot(tl.trans(d_gate), gate_low, d_gate_b), tl.dot(tl.trans(d_up), up_low, d_up_b)
    tl.store(d_ups + 2 * split * WIDTH * RANK + weights, d_gate_b, real)
    tl.store(d_ups + (2 * split + 1) * WIDTH * RANK + weights, d_up_b, real)
    tl.store(d_down + (split * RANK + r) * WIDTH + k[:, None], d_a * scale, real)


@triton.jit(do_not_specialize=["count"])
def sum_rows_kernel(
    rows: tl.tensor, total: tl.tensor, count: int, width: int, ADD: tl.constexpr, C: tl.constexpr, K: tl.constexpr
) -> None:
    k, summed = tl.program_id(0) * K + tl.arange(0, K), tl.zeros((C, K), tl.float32)
    for start in range(0, count, C):
        c = (start + tl.arange(0, C)[:, None]).to(tl.int64)
        summed += tl.load(rows + c * width + k, (c < count) & (k < width), 0)
    result = tl.sum(summed, 0)
    tl.store(total + k, result + tl.load(total + k, k < width) if ADD else result, k < width)
# fmt: on
