"""The head's log-softmax at the targets, and its gradient, in place. Liger's cross-entropy cannot scale the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 8192
NUM_WARPS = 16


def score_in_triton(logits: Tensor, targets: Tensor, scale: float, softcap: float | None, write_grad: bool) -> Tensor:
    """The twin of the head's `score_in_torch`: each target's log-probability [N], from logits [N, vocabulary].

    With `write_grad`, each row of logits is overwritten by the gradient of that row's log-probability.
    """
    num_rows, vocab_size = logits.shape
    log_probs = logits.new_empty(num_rows, dtype=torch.float32)
    log_prob_kernel[(num_rows,)](
        logits,
        targets,
        log_probs,
        VOCAB_SIZE=vocab_size,
        SCALE=scale,
        SOFTCAP=softcap,
        WRITE_GRAD=write_grad,
        BLOCK_V=BLOCK_SIZE,
        num_warps=NUM_WARPS,
    )
    return log_probs


@triton.jit
def log_prob_kernel(
    logits_ptr: tl.tensor,  # [N, VOCAB_SIZE], overwritten if WRITE_GRAD
    targets_ptr: tl.tensor,  # [N]
    log_probs_ptr: tl.tensor,  # [N], written
    VOCAB_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WRITE_GRAD: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program takes one row of logits: an online softmax finds its logsumexp, and a second pass its gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCAB_SIZE
    target = tl.load(targets_ptr + row)

    running_max = float("-inf")
    running_sum = 0.0
    for start_v in range(0, VOCAB_SIZE, BLOCK_V):
        offs_v = start_v + tl.arange(0, BLOCK_V)
        mask = offs_v < VOCAB_SIZE
        logits = scale_and_softcap(tl.load(logits_ptr + offs_v, mask=mask), SCALE, SOFTCAP)
        logits = tl.where(mask, logits, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(logits))
        running_sum = running_sum * tl.exp(running_max - new_max) + tl.sum(tl.exp(logits - new_max))
        running_max = new_max
    lse = running_max + tl.log(running_sum)
    tl.store(log_probs_ptr + row, scale_and_softcap(tl.load(logits_ptr + target), SCALE, SOFTCAP) - lse)

    if WRITE_GRAD:
        tl.debug_barrier()  # every thread must have read the target's logit before one of them overwrites it
        for start_v in range(0, VOCAB_SIZE, BLOCK_V):
            offs_v = start_v + tl.arange(0, BLOCK_V)
            mask = offs_v < VOCAB_SIZE
            logits = scale_and_softcap(tl.load(logits_ptr + offs_v, mask=mask), SCALE, SOFTCAP)
            one_hot = tl.where(offs_v == target, 1.0, 0.0)
            grad_logits = SCALE * (one_hot - tl.exp(logits - lse))
            if SOFTCAP is not None:
                grad_logits *= 1 - logits * logits / (SOFTCAP * SOFTCAP)  # the derivative of tanh
            tl.store(logits_ptr + offs_v, grad_logits, mask=mask)


@triton.jit
def scale_and_softcap(raw_logits: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    """SOFTCAP * tanh(SCALE * raw_logits / SOFTCAP) in fp32, or only the scaling if SOFTCAP is None."""
    logits = raw_logits.to(tl.float32) * SCALE
    if SOFTCAP is not None:
        logits = SOFTCAP * (2 * tl.sigmoid(2 * logits / SOFTCAP) - 1)  # tanh(u) = 2 * sigmoid(2 * u) - 1
    return logits
