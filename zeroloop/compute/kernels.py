"""operations.py for a GPU: Liger's kernels, and Triton for what Liger lacks.

No library draws a LoRA's dropout inside its product. Liger's GeGLU needs its two halves copied apart, which takes
four times as long as the kernel, and its cross-entropy knows no scale on the logits.
"""

import torch
import triton
import triton.language as tl
from liger_kernel.ops import rms_norm, rope, swiglu
from torch import Tensor

from zeroloop.compute.operations import Mask, Operations

WIDEST_ADAPTERS = 128  # ranks side by side that a kernel's registers hold


class Kernels(Operations):
    def norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
        y, _, scale, *_ = rms_norm.rms_norm_forward(x, weight, eps, offset, "gemma", None)  # "gemma": all in fp32
        return y, scale

    def norm_backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, scale: Tensor, offset: float, trained: bool
    ) -> tuple[Tensor, Tensor | None]:
        # Torch's own is several times faster than Liger's, whose few programs each walk many rows.
        rows, weight = scale.view(*x.shape[:-1], 1), weight + offset if offset else weight
        return torch.ops.aten._fused_rms_norm_backward(dy, x, x.shape[-1:], rows, weight, [True, trained])

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
        turn = rope.rope_backward if back else rope.rope_forward
        query, key, *_ = turn(query[None].transpose(1, 2), key[None].transpose(1, 2), cos, sin)
        return query[0].transpose(0, 1), key[0].transpose(0, 1)

    def gate(self, both: Tensor, activation: str) -> Tensor:
        if activation == "silu":
            return swiglu.swiglu_fused_gate_up_forward(both)[1]
        y = both.new_empty(len(both), both.shape[1] // 2)
        gelu_gate_kernel[len(y), triton.cdiv(y.shape[1], 1024)](both, y, y.shape[1], False, 1024)
        return y

    def gate_backward(self, dy: Tensor, both: Tensor, activation: str) -> Tensor:
        if activation == "silu":
            return swiglu.swiglu_fused_gate_up_backward(both, dy, in_place=True)
        gelu_gate_kernel[len(dy), triton.cdiv(dy.shape[1], 1024)](both, dy, dy.shape[1], True, 1024)
        return both

    def down(self, x: Tensor, down: Tensor, mask: Mask, scale: float) -> Tensor:
        if len(down) > WIDEST_ADAPTERS:
            return super().down(x, down, mask, scale)
        (tokens, width), count, rank = x.shape, len(mask.columns), len(down) // len(mask.columns)
        y = x.new_empty(tokens, len(down))
        block = max(16, triton.next_power_of_2(rank))
        down_kernel[triton.cdiv(tokens, 16), count](
            *(x, down, mask.rows, mask.columns, y, tokens, mask.threshold, scale),
            *(width, count, rank, 16, 4096 // block, block),
        )
        return y

    def down_backward(
        self, dy: Tensor, x: Tensor, down: Tensor, mask: Mask, scale: float, total: Tensor | None
    ) -> Tensor:
        if len(down) > WIDEST_ADAPTERS:
            return super().down_backward(dy, x, down, mask, scale, total)
        (tokens, width), count = x.shape, len(mask.columns)
        # Tuned on an H200, where 1,056 programs fill the chip eight times.
        (tall, wide), programs = ((16, 128), 1056) if count == 1 else ((64, 64), 264)
        strips = triton.cdiv(width, wide)
        splits = max(1, min(triton.cdiv(tokens, 64), programs // strips, 32))
        dx, partial = torch.empty_like(x), x.new_empty((splits, down.numel()), dtype=torch.float32)
        down_backward_kernel[strips, splits](
            *(dy, x, down, mask.rows, mask.columns, dx, partial, tokens, mask.threshold, scale),
            *(width, count, len(down) // count, tall, wide, max(16, triton.next_power_of_2(len(down)))),
        )
        if total is not None:
            add_rows_kernel[triton.cdiv(down.numel(), 256),](partial, total, splits, down.numel(), 32, 256)
        return dx

    def score(self, logits: Tensor, targets: Tensor, scale: float, cap: float | None, slopes: bool) -> Tensor:
        result = logits.new_empty(len(logits), dtype=torch.float32)
        score_kernel[len(logits),](logits, targets, result, logits.shape[1], scale, cap, slopes, 8192, num_warps=16)
        return result


# fmt: off
@triton.jit(do_not_specialize=["tokens", "threshold"])
def down_kernel(
    x: tl.tensor, down: tl.tensor, rows: tl.tensor, columns: tl.tensor, y: tl.tensor,
    tokens: int, threshold: int, scale: float,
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


@triton.jit(do_not_specialize=["tokens", "threshold"])
def down_backward_kernel(
    dy: tl.tensor, x: tl.tensor, down: tl.tensor, rows: tl.tensor, columns: tl.tensor, dx: tl.tensor,
    partial: tl.tensor, tokens: int, threshold: int, scale: float,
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


@triton.jit(do_not_specialize=["count"])
def add_rows_kernel(
    rows: tl.tensor, total: tl.tensor, count: int, WIDTH: tl.constexpr, C: tl.constexpr, K: tl.constexpr
) -> None:
    """total += rows.sum(0), for at most C rows. Atomics would do without it, but not give the same sum twice."""
    c, k = tl.arange(0, C)[:, None], tl.program_id(0) * K + tl.arange(0, K)
    summed = tl.sum(tl.load(rows + c * WIDTH + k, (c < count) & (k < WIDTH), 0), 0)
    tl.store(total + k, tl.load(total + k, k < WIDTH) + summed, k < WIDTH)


@triton.jit
def gelu_gate_kernel(both: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BACK: tl.constexpr, K: tl.constexpr) -> None:
    """Forward it writes y. Back, y holds its gradient, and `both` is overwritten by its own."""
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * K + tl.arange(0, K)
    both, y, inside = both + row * 2 * WIDTH + k, y + row * WIDTH + k, k < WIDTH
    gate, up = tl.load(both, inside).to(tl.float32), tl.load(both + WIDTH, inside).to(tl.float32)
    share = tl.sigmoid(1.5957691216 * gate * (1 + 0.044715 * gate * gate))  # (1 + tanh(z)) / 2 is sigmoid(2z)
    if BACK:
        dy = tl.load(y, inside).to(tl.float32)
        slope = share + gate * share * (1 - share) * 1.5957691216 * (1 + 3 * 0.044715 * gate * gate)
        tl.store(both, dy * up * slope, inside)
        tl.store(both + WIDTH, dy * gate * share, inside)
    else:
        tl.store(y, gate * share * up, inside)


@triton.jit
def capped(logits: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    values = logits.to(tl.float32) * SCALE
    if CAP is not None:
        values = CAP * (2 * tl.sigmoid(2 * values / CAP) - 1)  # tanh
    return values


@triton.jit
def score_kernel(
    logits: tl.tensor, targets: tl.tensor, result: tl.tensor,
    VOCABULARY: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, SLOPES: tl.constexpr, V: tl.constexpr,
) -> None:
    """A program takes one row of logits: a pass for the normaliser, and a pass to write the slopes."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    target = tl.load(targets + row)
    top, total = float("-inf"), 0.0
    for start in range(0, VOCABULARY, V):
        v = start + tl.arange(0, V)
        values = tl.where(v < VOCABULARY, capped(tl.load(logits + v, v < VOCABULARY), SCALE, CAP), float("-inf"))
        higher = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
        top = higher
    normaliser = top + tl.log(total)
    tl.store(result + row, capped(tl.load(logits + target), SCALE, CAP) - normaliser)
    if SLOPES:
        tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
        for start in range(0, VOCABULARY, V):
            v = start + tl.arange(0, V)
            values = capped(tl.load(logits + v, v < VOCABULARY), SCALE, CAP)
            slope = SCALE * (tl.where(v == target, 1.0, 0.0) - tl.exp(values - normaliser))
            if CAP is not None:
                slope *= 1 - values * values / (CAP * CAP)
            tl.store(logits + v, slope, v < VOCABULARY)
# fmt: on
