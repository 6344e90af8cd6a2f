"""operations.py for a GPU: Liger's kernels, and Triton for what Liger lacks, but for attention and the adapters.

Liger's rotation and its GeGLU need their inputs copied apart, which takes longer than the kernels. Its norm's backward
pass is several times slower than torch's, and its cross-entropy knows no scale on the logits.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from liger_kernel.ops import rms_norm, swiglu
from torch import Tensor

from zeroloop.fast.kernels.attention import TILES, TiledAttention
from zeroloop.fast.kernels.lora import LoraKernels, activate, sum_rows


class Kernels(LoraKernels):
    def norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
        y, _, scale, *_ = rms_norm.rms_norm_forward(x, weight, eps, offset, "gemma", None)  # "gemma": all in fp32
        return y, scale

    def norm_backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        offset: float,
        total: Tensor | None,
        skip: Tensor | None,
    ) -> Tensor:
        dx, rows, wide = torch.empty_like(x), scale.numel(), triton.next_power_of_2(len(weight))
        tall = max(1, 4096 // wide)
        programs = min(triton.cdiv(rows, tall), rows if total is None else 264)  # two for each of an H100's processors
        partial = None if total is None else x.new_empty((programs, len(weight)), dtype=torch.float32)
        given = dy, x, weight, scale, skip, dx, partial, rows, offset, len(weight), tall, wide
        norm_backward_kernel[programs,](*given, num_warps=min(16, tall * wide // 1024))
        if partial is not None:
            sum_rows(partial, total, add=True)
        return dx

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
        query, key = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key))
        heads, half = (query.shape[1], key.shape[1]), query.shape[2] // 2
        rotate_kernel[len(query),](
            *(query, key, cos.contiguous(), sin.contiguous(), *query.stride()[:2], *key.stride()[:2], back),
            *(*heads, half, *map(triton.next_power_of_2, (*heads, half))),
        )
        return query, key

    def attention_kernel(self, query: Tensor) -> Callable[..., Tensor] | None:
        hopper = torch.cuda.get_device_capability(query.device) == (9, 0)
        return TiledAttention.apply if hopper and query.shape[2] in TILES else None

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

    def score(self, logits: Tensor, targets: Tensor, scale: float, cap: float | None, slopes: bool) -> Tensor:
        result = logits.new_empty(len(logits), dtype=torch.float32)
        score_kernel[len(logits),](logits, targets, result, logits.shape[1], scale, cap, slopes, 8192, num_warps=16)
        return result


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    dy: tl.tensor, x: tl.tensor, weight: tl.tensor, scales: tl.tensor, skip: tl.tensor, dx: tl.tensor,
    partial: tl.tensor, rows: int, offset: float, WIDTH: tl.constexpr, T: tl.constexpr, K: tl.constexpr,
) -> None:
    """One pass, where torch's takes another for the weight's gradient and a third for what went around the block."""
    k, total = tl.arange(0, K), tl.zeros((T, K), tl.float32)
    factor = offset + tl.load(weight + k, k < WIDTH, 0).to(tl.float32)
    for start in range(tl.program_id(0) * T, rows, tl.num_programs(0) * T):
        t = (start + tl.arange(0, T)[:, None]).to(tl.int64)
        at, inside, scale = t * WIDTH + k, (t < rows) & (k < WIDTH), tl.load(scales + t, t < rows, 0)
        unit, slopes = tl.load(x + at, inside, 0).to(tl.float32) * scale, tl.load(dy + at, inside, 0).to(tl.float32)
        around = 0.0 if skip is None else tl.load(skip + at, inside)
        total += slopes * unit
        slopes *= factor
        tl.store(dx + at, scale * (slopes - unit * (tl.sum(slopes * unit, 1)[:, None] / WIDTH)) + around, inside)
    if partial is not None:
        tl.store(partial + tl.program_id(0) * WIDTH + k, tl.sum(total, 0), k < WIDTH)


@triton.jit
def turn(
    x: tl.tensor, stride: int, cos: tl.tensor, sin: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
) -> None:
    h, d = tl.arange(0, H)[:, None], tl.arange(0, D)
    x, inside = x + h.to(tl.int64) * stride + d, (h < HEADS) & (d < HALF)
    first, second = tl.load(x, inside), tl.load(x + HALF, inside)
    tl.debug_barrier()  # several threads hold the same element of a small tile, and must all have read it
    tl.store(x, first * cos - second * sin, inside)
    tl.store(x + HALF, second * cos + first * sin, inside)


@triton.jit
def rotate_kernel(
    query: tl.tensor, key: tl.tensor, cosines: tl.tensor, sines: tl.tensor,
    query_row: int, query_head: int, key_row: int, key_head: int, BACK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HALF: tl.constexpr, Q: tl.constexpr, K: tl.constexpr, D: tl.constexpr,
) -> None:
    """A program turns one token's heads where they lie."""
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    cos = tl.load(cosines + row * 2 * HALF + d, d < HALF).to(tl.float32)
    sin = tl.load(sines + row * 2 * HALF + d, d < HALF).to(tl.float32) * (-1 if BACK else 1)
    turn(query + row * query_row, query_head, cos, sin, QUERIES, HALF, Q, D)
    turn(key + row * key_row, key_head, cos, sin, KEYS, HALF, K, D)


@triton.jit
def gelu_gate_kernel(both: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BACK: tl.constexpr, K: tl.constexpr) -> None:
    """Forward it writes y. Back, y holds its gradient, and `both` is overwritten by its own."""
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * K + tl.arange(0, K)
    both, y, inside = both + row * 2 * WIDTH + k, y + row * WIDTH + k, k < WIDTH
    active, slope = activate(tl.load(both, inside).to(tl.float32), True)
    up = tl.load(both + WIDTH, inside).to(tl.float32)
    if BACK:
        dy = tl.load(y, inside).to(tl.float32)
        tl.store(both, dy * up * slope, inside)
        tl.store(both + WIDTH, dy * active, inside)
    else:
        tl.store(y, active * up, inside)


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
