"""Each operation, in plain PyTorch and as a Triton kernel, against autograd in float64.

The kernels are checked by running this file as a script: in bf16 on a GPU, or in fp32 in Triton's interpreter.
Each check is given `randn(*shape)`, which draws a tensor of that device and dtype.
"""

import os
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from zeroloop.fast.dropout import DropoutMask, random_keys
from zeroloop.fast.operations import GluAdapters, TorchOps
from zeroloop.model.head import score_in_torch

ACTIVATIONS = {"silu": F.silu, "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh")}
DROPOUT_P = 0.25
SCALING = 3.0


def assert_close(result, expected, dtype):
    relative_error = (result.double() - expected).norm() / expected.norm()
    assert relative_error < (1e-5 if dtype == torch.float32 else 6e-3), relative_error


def float64_leaf(tensor):
    return tensor.double().requires_grad_()


def random_dropout(num_tokens, num_adapters, width, device):
    """A DropoutMask, and the elements that it should keep, computed in int64: [adapters, tokens, width]."""
    token_keys = random_keys([num_tokens], device)
    feature_keys = random_keys([num_adapters, width], device)
    hashes = (token_keys.long()[:, None] * feature_keys.long()[:, None] + 2**31) % 2**32
    return DropoutMask(token_keys, feature_keys, DROPOUT_P), hashes >= int(DROPOUT_P * 2**32)


def check_rms_norm(ops, randn):
    for offset, shape in [(0.0, (601, 1536)), (1.0, (37, 3, 24))]:
        x = randn(*shape)
        weight = randn(shape[-1])
        grad_output = randn(*shape)
        grad_residual = randn(*shape)
        x64 = float64_leaf(x)
        weight64 = float64_leaf(weight)
        expected = F.rms_norm(x64, shape[-1:], offset + weight64, 1e-6)
        expected_grad_x, expected_grad_weight = torch.autograd.grad(expected, (x64, weight64), grad_output.double())

        output, rstd = ops.rms_norm(x, weight, 1e-6, offset)
        assert_close(output, expected, x.dtype)

        grad_weight = 10 * weight  # the gradient must be added to what the buffer holds
        grad_x = ops.rms_norm_backward(grad_output, x, weight, rstd, offset, grad_weight, None)
        assert_close(grad_x, expected_grad_x, x.dtype)
        assert_close(grad_weight, 10 * weight + expected_grad_weight, x.dtype)

        for buffer in (grad_weight, None):  # a trained weight, and a frozen one
            grad_x = ops.rms_norm_backward(grad_output, x, weight, rstd, offset, buffer, grad_residual)
            assert_close(grad_x, expected_grad_x + grad_residual, x.dtype)


def rotated_as_complex_numbers(x, angles):
    rotated = torch.complex(*x.double().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)[:, None]
    return torch.cat((rotated.real, rotated.imag), -1)


def check_rope(ops, randn):
    query, key, value = randn(37, 10, 24).split([6, 2, 2], 1)
    original_value = value.clone()
    angles = randn(37, 12).double()
    cos = angles.cos().repeat(1, 2).to(query.dtype)
    sin = angles.sin().repeat(1, 2).to(query.dtype)
    for inverse in (False, True):
        if inverse:
            key = key.mT.contiguous().mT  # the layout in which some attention kernels return their gradients
        expected_query = rotated_as_complex_numbers(query, -angles if inverse else angles)
        expected_key = rotated_as_complex_numbers(key, -angles if inverse else angles)
        rotated_query, rotated_key = ops.apply_rope(query, key, cos, sin, inverse)
        assert_close(rotated_query, expected_query, query.dtype)
        assert_close(rotated_key, expected_key, query.dtype)
    assert torch.equal(value, original_value)


def check_glu(ops, randn):
    width = 4864
    for name, activation in ACTIVATIONS.items():
        gate_up = randn(37, 2 * width)
        grad_output = randn(37, width)
        gate_up64 = float64_leaf(gate_up)
        expected = activation(gate_up64[:, :width]) * gate_up64[:, width:]
        (expected_grad,) = torch.autograd.grad(expected, gate_up64, grad_output.double())
        assert_close(ops.glu(gate_up, name), expected, gate_up.dtype)
        assert_close(ops.glu_backward(grad_output, gate_up, name), expected_grad, gate_up.dtype)


def check_lora_a(ops, randn):
    for num_tokens, width, num_adapters, rank in [
        (333, 1536, 3, 16),
        (70, 200, 2, 4),
        (130, 320, 1, 16),
        (33, 128, 2, 64),
    ]:
        x = randn(num_tokens, width)
        lora_a = randn(num_adapters * rank, width)
        grad_output = randn(num_tokens, num_adapters * rank)
        dropout, keep = random_dropout(num_tokens, num_adapters, width, x.device)
        x64 = float64_leaf(x)
        lora_a64 = float64_leaf(lora_a)
        per_adapter = (x64 * keep) @ lora_a64.view(num_adapters, rank, width).mT  # [adapters, tokens, rank]
        expected = SCALING * per_adapter.transpose(0, 1).flatten(1)
        expected_grad_x, expected_grad_a = torch.autograd.grad(expected, (x64, lora_a64), grad_output.double())

        assert_close(ops.lora_a_forward(x, lora_a, dropout, SCALING), expected, x.dtype)
        grad_a = lora_a.clone()
        assert_close(ops.lora_a_backward(grad_output, x, lora_a, dropout, SCALING, grad_a), expected_grad_x, x.dtype)
        assert_close(grad_a, lora_a + expected_grad_a, x.dtype)


def check_lora_glu(ops, randn):
    for num_tokens, width, rank, activation, has_dropout in [
        (333, 1040, 16, "silu", True),
        (70, 200, 4, "gelu_pytorch_tanh", True),
        (65, 256, 32, "silu", False),
    ]:
        gate_up = randn(num_tokens, 2 * width)
        lora_hidden = randn(num_tokens, 2 * rank)
        lora_b = randn(2 * width, rank) / 4
        down_a = randn(rank, width)
        grad_output = randn(num_tokens, width)
        grad_down_hidden = randn(num_tokens, rank) / 8
        dropout, keep = random_dropout(num_tokens, 1, width, gate_up.device)

        gate_up64, lora_b64, down_a64 = map(float64_leaf, (gate_up, lora_b, down_a))
        gate, up = (gate_up64 + lora_hidden.double() @ torch.block_diag(*lora_b64.chunk(2)).T).chunk(2, 1)
        expected_output = ACTIVATIONS[activation](gate) * up
        dropped = expected_output * keep[0] if has_dropout else expected_output
        expected_down_hidden = SCALING * dropped @ down_a64.T
        expected_grad_gate_up, expected_grad_b, expected_grad_a = torch.autograd.grad(
            (expected_output, expected_down_hidden),
            (gate_up64, lora_b64, down_a64),
            (grad_output.double(), grad_down_hidden.double()),
        )

        adapters = GluAdapters(lora_hidden, lora_b, down_a, dropout if has_dropout else None, SCALING)
        output, down_hidden = ops.lora_glu(gate_up, activation, adapters)
        grad_b = 100 * lora_b
        grad_a = 100 * down_a
        grad_gate_up = ops.lora_glu_backward(
            grad_output, grad_down_hidden, gate_up, activation, adapters, grad_b, grad_a
        )
        assert_close(output, expected_output, gate_up.dtype)
        assert_close(down_hidden, expected_down_hidden, gate_up.dtype)
        assert_close(grad_gate_up, expected_grad_gate_up, gate_up.dtype)
        assert_close(grad_b, 100 * lora_b + expected_grad_b, gate_up.dtype)
        assert_close(grad_a, 100 * down_a + expected_grad_a, gate_up.dtype)


def check_score(score, randn):
    for vocab_size, scale, softcap in [(20_001, 1.0, None), (264, 0.5, 3.0)]:
        logits = 4 * randn(9, vocab_size)
        targets = torch.randint(vocab_size, (9,), device=logits.device)
        logits64 = float64_leaf(logits)
        final_logits = softcap * torch.tanh(scale * logits64 / softcap) if softcap else scale * logits64
        expected = -F.cross_entropy(final_logits, targets, reduction="none")
        (expected_grad_logits,) = torch.autograd.grad(expected.sum(), logits64)
        for write_grad in (False, True):
            assert_close(score(logits, targets, scale, softcap, write_grad), expected, torch.float32)
        assert_close(logits, expected_grad_logits, logits.dtype)


def packed_causal_mask(lengths, window):
    blocks = [torch.ones(length, length).tril() for length in lengths]
    if window:
        blocks = [block.triu(1 - window) for block in blocks]
    return torch.block_diag(*blocks).bool()


def check_attention(randn):
    """Sequences that end inside a tile and on its edge, that have one token or none, and more than 32 of them."""
    from zeroloop.fast.kernels.attention import PackedFlashAttention

    for head_dim, qkv_heads, lengths, window in [
        (64, [6, 2, 2], [70, 1, 57, 0, 200, 3], None),
        (128, [2, 2, 2], [3, 1, 2] * 12 + [150, 0, 0], None),
        (128, [2, 1, 1], [290, 30], 66),
        (256, [2, 1, 1], [20, 260], 130),
    ]:
        qkv = randn(sum(lengths), sum(qkv_heads), head_dim).requires_grad_()
        grad_output = randn(sum(lengths), qkv_heads[0], head_dim)
        cu_seqlens = torch.tensor([0, *lengths], device=qkv.device).cumsum(0).int()
        qkv64 = qkv.double()
        query, key, value = qkv64.transpose(0, 1).split(qkv_heads)
        mask = packed_causal_mask(lengths, window).to(qkv.device)
        expected = F.scaled_dot_product_attention(query, key, value, mask, scale=0.1, enable_gqa=True).transpose(0, 1)
        (expected_grad_qkv,) = torch.autograd.grad(expected, qkv64, grad_output.double())

        attn_out = PackedFlashAttention.apply(*qkv.split(qkv_heads, 1), cu_seqlens, window, 0.1)
        assert_close(attn_out, expected, qkv.dtype)
        (grad_qkv,) = torch.autograd.grad(attn_out, qkv, grad_output)
        for grad, expected_grad in zip(
            grad_qkv.split(qkv_heads, 1), expected_grad_qkv.split(qkv_heads, 1), strict=True
        ):
            assert_close(grad, expected_grad, qkv.dtype)


def check_causal_conv(randn):
    from zeroloop.fast.kernels.causal_conv import CausalConv

    lengths = [1, 2, 30, 3, 1, 28, 34]  # sequences begin on both sides of the kernel's blocks of 32
    widths = (24, 520)
    x = randn(sum(lengths), sum(widths) + 8)[:, 8:].requires_grad_()
    position_ids = torch.cat([torch.arange(length) for length in lengths]).to(x.device)
    grad_output = randn(*x.shape)
    for is_trained in (True, False):
        weight = randn(sum(widths), 4).requires_grad_(is_trained)
        x64 = float64_leaf(x.detach())
        weight64 = float64_leaf(weight.detach())
        sequences = [
            F.conv1d(F.pad(part.T, (3, 0)), weight64[:, None], groups=len(weight)) for part in x64.split(lengths)
        ]
        expected = F.silu(torch.cat(sequences, 1).T)
        expected_grads = torch.autograd.grad(expected, (x64, weight64), grad_output.double())

        output = torch.cat(CausalConv.apply(x, weight, position_ids, widths), 1)
        assert_close(output, expected, x.dtype)
        grads = torch.autograd.grad(output, (x, weight) if is_trained else x, grad_output)
        for grad, expected_grad in zip(grads, expected_grads, strict=False):
            assert_close(grad, expected_grad, x.dtype)


def check_accumulate(device):
    from zeroloop.fast.kernels.optimizer import accumulate

    buffer = torch.randn(5000, device=device)
    grad = torch.randn(50, 100, device=device).half()
    expected = buffer + grad.flatten()
    accumulate(buffer, grad)
    assert torch.equal(buffer, expected)


def adamw_in_mid_run(weight, exp_avg, exp_avg_sq, steps_done, **options):
    optimizer = torch.optim.AdamW([weight], lr=0.1, eps=0.01, weight_decay=0.3, **options)
    optimizer.state[weight] = {
        "step": torch.tensor(float(steps_done), device=weight.device),
        "exp_avg": exp_avg.to(weight, copy=True),
        "exp_avg_sq": exp_avg_sq.to(weight, copy=True),
    }
    return optimizer


def step_as_if_on_gpu(optimizer):
    """The replaced step leaves CPU tensors to torch, but the interpreter's tensors must reach the kernel."""
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        optimizer.step()


def check_adamw(device, dtype):
    """Against torch's own AdamW in float64: with clipping, with a skipped step, and early and late in a run."""
    from zeroloop.fast.kernels.optimizer import replace_adamw_step

    for betas, steps_done in [((0.9, 0.999), 1), ((0.0, 0.95), 1), ((0.9, 0.999), 27), ((0.9, 0.999), 5000)]:
        weight = torch.randn(5001, device=device, dtype=dtype)
        exp_avg = torch.randn_like(weight)
        exp_avg_sq = torch.randn_like(weight).square()
        weight64 = weight.double()
        optimizer = adamw_in_mid_run(weight, exp_avg, exp_avg_sq, steps_done, betas=betas, fused=True)
        reference = adamw_in_mid_run(weight64, exp_avg, exp_avg_sq, steps_done, betas=betas, fused=False)
        replace_adamw_step(optimizer)
        torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)  # a scheduler must be able to wrap the new step

        for grad_scale, found_inf in [(None, None), (4.0, 1.0), (4.0, 0.0)]:
            grad = torch.randn_like(weight) * (torch.nan if found_inf else 1)
            weight.grad = grad.clone()
            weight64.grad = grad.double() / (grad_scale or 1)
            if grad_scale:
                scalars = torch.tensor([grad_scale, found_inf], device=device)
                optimizer.grad_scale, optimizer.found_inf = scalars.unbind()
            step_as_if_on_gpu(optimizer)
            if not found_inf:
                reference.step()
                assert torch.equal(weight.grad, grad)  # so the kernel ran: torch's step would have divided it in place
        assert_close(weight, weight64, dtype)
        for name, expected in reference.state[weight64].items():
            assert_close(optimizer.state[weight][name], expected, dtype)

    for register_hook in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        hook = mock.Mock(return_value=None)
        with register_hook(hook):
            step_as_if_on_gpu(optimizer)
        hook.assert_called_once()


def check_a_shard_beyond_32_bits():
    from zeroloop.fast.kernels.optimizer import accumulate, adamw_update

    weight = torch.zeros(2**31 + 5, device="cuda", dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    accumulate(weight, weight.grad)  # every weight becomes 1
    state = {
        "step": torch.zeros((), device="cuda"),
        "exp_avg": torch.zeros_like(weight),
        "exp_avg_sq": torch.zeros_like(weight),
    }
    group = {"lr": 0.25, "betas": (0.9, 0.99), "eps": 0, "weight_decay": 0}
    adamw_update(weight, state, group, grad_scale=None, found_inf=None)
    assert weight.min() == weight.max() == 0.75  # Adam's first step moves each weight by the learning rate


OPS_CHECKS = [check_rms_norm, check_rope, check_glu, check_lora_a, check_lora_glu]


@pytest.mark.parametrize("check", OPS_CHECKS)
def test_plain_torch(check):
    torch.manual_seed(0)
    check(TorchOps(), torch.randn)


def test_score_in_plain_torch():
    torch.manual_seed(0)
    check_score(score_in_torch, torch.randn)


def test_kernels(gpu_environment):
    subprocess.run([sys.executable, __file__], env=gpu_environment, check=True)


@pytest.mark.slow
def test_kernels_in_tritons_interpreter():
    pytest.importorskip("liger_kernel")
    pytest.importorskip("triton", minversion="3.8")  # the interpreter of 3.6 fails with NumPy 2.4
    # The script gets this import path, so that it tests this checkout even if another one is installed.
    python_path = os.pathsep.join(sys.path)
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": python_path}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def test_dropout_masks_are_independent():
    torch.manual_seed(0)
    width = 512
    num_tokens = 4096
    cpu = torch.device("cpu")
    dropout = DropoutMask(random_keys([num_tokens], cpu), random_keys([2, width], cpu), p=0.1)
    # With an input of ones and identity matrices for A, the output is the two adapters' masks.
    masks = TorchOps().lora_a_forward(torch.ones(num_tokens, width), torch.eye(width).repeat(2, 1), dropout, 1.0)
    assert masks.mean().item() == pytest.approx(0.9, abs=0.001)
    for variables in (masks.T, masks[:1024]):  # between the features of both adapters, and between tokens
        correlations = torch.corrcoef(variables).fill_diagonal_(0)
        num_samples = variables.shape[1]
        assert correlations.std().item() == pytest.approx(num_samples**-0.5, rel=0.05)


def check_all_kernels():
    from zeroloop.fast.kernels.cross_entropy import score_in_triton
    from zeroloop.fast.kernels.operations import TritonOps

    on_gpu = not os.environ.get("TRITON_INTERPRET")
    device = "cuda" if on_gpu else "cpu"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    ops = TritonOps()
    if not on_gpu:
        ops.rms_norm = TorchOps().rms_norm  # Liger's launcher queries the GPU

    def randn(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    torch.manual_seed(0)
    for check in OPS_CHECKS:
        check(ops, randn)
    check_score(score_in_triton, randn)
    check_attention(randn)
    check_causal_conv(randn)
    check_accumulate(device)
    check_adamw(device, torch.float32)
    if on_gpu:
        check_adamw(device, dtype)
        free_bytes, _ = torch.cuda.mem_get_info()
        if free_bytes > 20 * 2**30:
            check_a_shard_beyond_32_bits()


if __name__ == "__main__":
    check_all_kernels()
