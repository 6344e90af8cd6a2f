"""Each operation, in plain torch and as a GPU kernel, against autograd in float64."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from zeroloop.fast.blocks import random_keys
from zeroloop.fast.operations import Around, Mask, Operations


def close(result, expected, dtype):
    error = (result.double() - expected).norm() / expected.norm()
    assert error < (1e-5 if dtype == torch.float32 else 6e-3), error


def check_norm(operations, draw):
    for offset, shape in [(0.0, (601, 1536)), (1.0, (37, 3, 24))]:
        x, weight, dy, skip = draw(*shape), draw(shape[-1]), draw(*shape), draw(*shape)
        x64, weight64 = x.double().requires_grad_(), weight.double().requires_grad_()
        expected = F.rms_norm(x64, shape[-1:], offset + weight64, 1e-6)
        dx, d_weight = torch.autograd.grad(expected, (x64, weight64), dy.double())
        (y, scale), total = operations.norm(x, weight, 1e-6, offset), 10 * weight
        close(y, expected, x.dtype)
        close(operations.norm_backward(dy, x, weight, scale, offset, total, None), dx, x.dtype)
        close(total, 10 * weight + d_weight, x.dtype)
        for trained in (total, None):
            close(operations.norm_backward(dy, x, weight, scale, offset, trained, skip), dx + skip, x.dtype)


def check_rotate(operations, draw):
    query, key, value = draw(37, 10, 24).split([6, 2, 2], 1)
    untouched = value.clone()
    angles = draw(37, 12).double()
    cos, sin = (each.repeat(1, 2).to(query.dtype) for each in (angles.cos(), angles.sin()))
    for back in (False, True):
        key = key.mT.contiguous().mT if back else key  # as some attention kernels leave their gradients
        turn = torch.polar(torch.ones_like(angles), -angles if back else angles)[:, None]
        expected = [torch.complex(*each.double().chunk(2, -1)) * turn for each in (query, key)]
        for result, wanted in zip(operations.rotate(query, key, cos, sin, back), expected, strict=True):
            close(result, torch.cat((wanted.real, wanted.imag), -1), query.dtype)
    assert torch.equal(value, untouched)


def check_gate(operations, draw):
    for name, activation in [("silu", F.silu), ("gelu_pytorch_tanh", lambda x: F.gelu(x, approximate="tanh"))]:
        both, dy = draw(37, 2 * 4864), draw(37, 4864)
        both64 = both.double().requires_grad_()
        expected = activation(both64[:, :4864]) * both64[:, 4864:]
        (slope,) = torch.autograd.grad(expected, both64, dy.double())
        close(operations.gate(both, name), expected, dy.dtype)
        close(operations.gate_backward(dy, both, name), slope, dy.dtype)


def check_down(operations, draw):
    for tokens, width, count, rank in [(333, 1536, 3, 16), (70, 200, 2, 4), (130, 320, 1, 16), (33, 128, 2, 64)]:
        x, down, dy = draw(tokens, width), draw(count * rank, width), draw(tokens, count * rank)
        rows, columns = random_keys([tokens], x.device), random_keys([count, width], x.device)
        signed = (rows.long()[:, None] * columns.long()[:, None] + 2**31) % 2**32  # [count, tokens, width]
        x64, down64 = x.double().requires_grad_(), down.double().requires_grad_()
        products = (x64 * (signed >= 2**30)) @ down64.view(count, rank, width).mT
        expected = 3.0 * products.transpose(0, 1).flatten(1)
        slopes = torch.autograd.grad(expected, (x64, down64), dy.double())
        given, total = (x, down, Mask(rows, columns, 0.25), 3.0), down.clone()
        results = operations.down(*given), operations.down_backward(dy, *given, total), total
        for result, wanted in zip(results, (expected, slopes[0], down + slopes[1]), strict=True):
            close(result, wanted, x.dtype)


def check_adapted_gate(operations, draw):
    gelu = "gelu_pytorch_tanh"
    for tokens, width, rank, name, dropout in [
        (333, 1040, 16, "silu", 1),
        (70, 200, 4, gelu, 1),
        (65, 256, 32, "silu", 0),
    ]:
        both, lows, ups, down = (
            draw(tokens, 2 * width),
            draw(tokens, 2 * rank),
            draw(2 * width, rank) / 4,
            draw(rank, width),
        )
        dy, d_low = draw(tokens, width), draw(tokens, rank) / 8
        rows, columns = random_keys([tokens], both.device), random_keys([1, width], both.device)
        kept = (rows.long()[:, None] * columns.long() + 2**31) % 2**32 >= dropout * 2**30
        leaves = [each.double().requires_grad_() for each in (both, lows, ups, down)]
        gate, up = (leaves[0] + leaves[1] @ torch.block_diag(*leaves[2].chunk(2)).T).chunk(2, 1)
        gated = (F.gelu(gate, approximate="tanh") if name == gelu else F.silu(gate)) * up
        expected = gated, 3.0 * (gated * kept) @ leaves[3].T
        slopes = torch.autograd.grad(expected, leaves, (dy.double(), d_low.double()))
        given = both, name, Around(lows, ups, down, Mask(rows, columns, 0.25) if dropout else None, 3.0)
        totals = [100 * each for each in (ups, down)]
        wanted = *expected, slopes[0], totals[0] + slopes[2], totals[1] + slopes[3]
        results = *operations.adapted_gate(*given), operations.adapted_gate_backward(dy, d_low, *given, totals)
        for result, each in zip((*results, *totals), wanted, strict=True):
            close(result, each, both.dtype)


def check_score(operations, draw):
    for vocabulary, scale, cap in [(20_001, 1.0, None), (264, 0.5, 3.0)]:
        logits = 4 * draw(9, vocabulary)
        targets = torch.randint(vocabulary, (9,), device=logits.device)
        logits64 = logits.double().requires_grad_()
        values = cap * torch.tanh(scale * logits64 / cap) if cap else scale * logits64
        expected = -F.cross_entropy(values, targets, reduction="none")
        (slope,) = torch.autograd.grad(expected.sum(), logits64)
        close(operations.score(logits, targets, scale, cap, False), expected, torch.float32)
        close(operations.score(logits, targets, scale, cap, True), expected, torch.float32)
        close(logits, slope, logits.dtype)


def check_attention(draw):
    """Sequences that end inside a tile and on its edge, of one token and of none, and more of them than a warp has."""
    from zeroloop.fast.kernels.attention import TiledAttention

    for size, heads, lengths, window in [
        (64, [6, 2, 2], [70, 1, 57, 0, 200, 3], None),
        (128, [2, 2, 2], [3, 1, 2] * 12 + [150, 0, 0], None),
        (128, [2, 1, 1], [290, 30], 66),
        (256, [2, 1, 1], [20, 260], 130),
    ]:
        qkv, dy = draw(sum(lengths), sum(heads), size).requires_grad_(), draw(sum(lengths), heads[0], size)
        cu_seqlens = torch.tensor([0, *lengths], device=qkv.device).cumsum(0).int()
        mixed = TiledAttention.apply(*qkv.split(heads, 1), cu_seqlens, window, 0.1)
        qkv64, ones = qkv.double(), [torch.ones(length, length).tril().triu(1 - (window or 999)) for length in lengths]
        given = *qkv64.transpose(0, 1).split(heads), torch.block_diag(*ones).to(qkv.device, torch.bool)
        expected = F.scaled_dot_product_attention(*given, scale=0.1, enable_gqa=True).transpose(0, 1)
        close(mixed, expected, dy.dtype)
        (slopes,), (wanted,) = torch.autograd.grad(mixed, qkv, dy), torch.autograd.grad(expected, qkv64, dy.double())
        for result, each in zip(slopes.split(heads, 1), wanted.split(heads, 1), strict=True):
            close(result, each, dy.dtype)


def check_update(device, dtype):
    """Against torch's own AdamW in float64: clipped, with a skipped step, and early and late in a run."""
    from zeroloop.fast.kernels import optimizer as update_kernels

    total, part = torch.randn(5000, device=device), torch.randn(50, 100, device=device).half()
    expected = total + part.flatten()
    update_kernels.accumulate(total, part)
    assert torch.equal(total, expected)

    for betas, done in [((0.9, 0.999), 1), ((0.0, 0.95), 1), ((0.9, 0.999), 27), ((0.9, 0.999), 5000)]:
        options = {"lr": 0.1, "betas": betas, "eps": 0.01, "weight_decay": 0.3}
        start, mean, square = (torch.randn(5001, device=device, dtype=dtype) for _ in range(3))
        weights, optimizers = [start.clone(), start.double()], []
        for weight in weights:
            optimizers.append(torch.optim.AdamW([weight], **options, fused=weight is weights[0]))
            moments = {"exp_avg": mean.to(weight, copy=True), "exp_avg_sq": square.square().to(weight)}
            optimizers[-1].state[weight] = {"step": torch.tensor(float(done), device=device), **moments}
        ours, theirs = optimizers
        update_kernels.replace_adamw_step(ours)
        torch.optim.lr_scheduler.ConstantLR(ours, factor=1)  # which wraps the step
        for divisor, skip in [(None, None), (4.0, 1.0), (4.0, 0.0)]:
            weights[0].grad = torch.randn_like(start) * (torch.nan if skip else 1)
            weights[1].grad, before = weights[0].grad.double() / (divisor or 1), weights[0].grad.clone()
            if divisor:
                ours.grad_scale, ours.found_inf = torch.tensor([divisor, skip], device=device).unbind()
            with mock.patch.object(torch.Tensor, "is_cuda", True):
                ours.step()
            if not skip:
                theirs.step()
                assert torch.equal(weights[0].grad, before)  # torch's own would have divided it
        close(weights[0], weights[1], dtype)
        for name, each in theirs.state[weights[1]].items():
            close(ours.state[weights[0]][name], each, dtype)

    own = ours.register_step_pre_hook, ours.register_step_post_hook
    for register in (*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        hook = mock.Mock(return_value=None)
        with register(hook), mock.patch.object(torch.Tensor, "is_cuda", True):
            ours.step()
        hook.assert_called_once()


def check_a_shard_beyond_32_bits():
    from zeroloop.fast.kernels import optimizer as update_kernels

    weight, mean, square = (torch.zeros(2**31 + 5, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    weight.grad = torch.ones_like(weight)
    update_kernels.accumulate(weight, weight.grad)
    state = {"step": torch.zeros((), device="cuda"), "exp_avg": mean, "exp_avg_sq": square}
    update_kernels.adamw(weight, state, {"lr": 0.25, "betas": (0.9, 0.99), "eps": 0, "weight_decay": 0}, None, None)
    assert weight.min() == weight.max() == 0.75  # Adam's first step is as long as the rate


CHECKS = [check_norm, check_rotate, check_gate, check_down, check_adapted_gate, check_score]


@pytest.mark.parametrize("check", CHECKS)
def test_plain_torch(check):
    torch.manual_seed(0)
    check(Operations(), torch.randn)


def test_kernels(gpu_environment):
    subprocess.run([sys.executable, __file__], env=gpu_environment, check=True)


def test_kernels_in_tritons_interpreter():
    pytest.importorskip("liger_kernel")
    pytest.importorskip("triton", minversion="3.8")  # the interpreter of 3.6 fails with NumPy 2.4
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_dropout_masks_are_independent():
    torch.manual_seed(0)
    width, tokens, cpu = 512, 4096, torch.device("cpu")
    rows, columns = random_keys([tokens], cpu), random_keys([2, width], cpu)
    kept = Operations().down(torch.ones(tokens, width), torch.eye(width).repeat(2, 1), Mask(rows, columns, 0.1), 1.0)
    assert kept.mean().item() == pytest.approx(0.9, abs=0.001)
    for masks in (kept.T, kept[:1024]):  # between columns, the two adapters' included, and between tokens
        correlations = torch.corrcoef(masks).fill_diagonal_(0)
        assert correlations.std().item() == pytest.approx(masks.shape[1] ** -0.5, rel=0.05)


if __name__ == "__main__":
    from zeroloop.fast.kernels.operations import Kernels

    kernels, place = Kernels(), {"device": "cuda", "dtype": torch.bfloat16}
    if os.environ.get("TRITON_INTERPRET"):
        kernels.norm, place = Operations().norm, {}  # Liger's asks the GPU about itself
    torch.manual_seed(0)
    for each in CHECKS:
        each(kernels, lambda *shape: torch.randn(shape, **place))
    check_attention(lambda *shape: torch.randn(shape, **place))
    for dtype in {torch.float32, place.get("dtype", torch.float32)}:
        check_update(place.get("device", "cpu"), dtype)
    if place and torch.cuda.mem_get_info()[0] > 20 * 2**30:
        check_a_shard_beyond_32_bits()
