"""Each operation, in plain torch and as a GPU kernel, against autograd in float64."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from zeroloop.compute.blocks import random_keys
from zeroloop.compute.operations import Mask, Operations


def close(result, expected, dtype):
    error = (result.double() - expected).norm() / expected.norm()
    assert error < (1e-5 if dtype == torch.float32 else 6e-3), error


def check_norm(operations, draw):
    for offset, shape in [(0.0, (37, 1536)), (1.0, (37, 3, 24))]:
        x, weight, dy = draw(*shape), draw(shape[-1]), draw(*shape)
        x64, weight64 = x.double().requires_grad_(), weight.double().requires_grad_()
        expected = F.rms_norm(x64, shape[-1:], offset + weight64, 1e-6)
        slopes = torch.autograd.grad(expected, (x64, weight64), dy.double())
        y, scale = operations.norm(x, weight, 1e-6, offset)
        results = y, *operations.norm_backward(dy, x, weight, scale, offset, True)
        for result, wanted in zip(results, (expected, *slopes), strict=True):
            close(result, wanted, x.dtype)


def check_rotate(operations, draw):
    query, key, _ = draw(37, 10, 24).split([6, 2, 2], 1)
    angles = draw(37, 12).double()
    cos, sin = (each.repeat(1, 2).to(query.dtype) for each in (angles.cos(), angles.sin()))
    for back in (False, True):
        turn = torch.polar(torch.ones_like(angles), -angles if back else angles)[:, None]
        expected = [torch.complex(*each.double().chunk(2, -1)) * turn for each in (query, key)]
        for result, wanted in zip(operations.rotate(query, key, cos, sin, back), expected, strict=True):
            close(result, torch.cat((wanted.real, wanted.imag), -1), query.dtype)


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


CHECKS = [check_norm, check_rotate, check_gate, check_down, check_score]


@pytest.mark.parametrize("check", CHECKS)
def test_plain_torch(check):
    torch.manual_seed(0)
    check(Operations(), torch.randn)


def test_kernels(gpu_environment):
    subprocess.run([sys.executable, __file__], env=gpu_environment, check=True)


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
    from zeroloop.compute.kernels import Kernels

    for each in CHECKS:
        each(Kernels(), lambda *shape: torch.randn(shape, device="cuda", dtype=torch.bfloat16))
