"""Shortcuts for the three slow parts of Qwen's vision tower.

- It loops over its attention windows in Python. One variable-length FlashAttention call replaces the loop.
- Its patch embedding is a 3-D convolution, which is replaced by the matmul that it amounts to.
- Its MLPs can have a width that the fastest matmul kernels do not take, so they are padded.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from zeroloop.config.messages import notice
from zeroloop.model.attention import has_varlen
from zeroloop.model.probe import differs, distance, hooked, nudge

MODEL_TYPES = ("qwen2_5_vl", "qwen3_vl")
# The tower passes all windows at once, with their cu_seqlens, only to an implementation with "flash" in its name.
ATTN_IMPLEMENTATION = "zeroloop_flash_windows"
WIDTH_MULTIPLE = 8  # the fastest matmul kernels need this, and Qwen2.5-VL's width of 3,420 is no multiple of it

# How far the shortcuts may move the tower's output, relative to its size.
FP32_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 0.1  # or twice the tower's own rounding noise, if that is more

Pixels = dict[str, Tensor]  # the image processor's output
ForwardOverrides = dict[nn.Module, Callable[[Tensor], Tensor]]


def use_shortcuts(tower: PreTrainedModel, image_features: Callable[[Pixels], Tensor], pixels: Pixels) -> None:
    """Install the shortcuts, and remove them again if they change `image_features(pixels)`."""
    expected = image_features(pixels)
    nudged_pixels = {name: nudge(values) for name, values in pixels.items()}
    noise = distance(image_features(nudged_pixels), expected)
    tolerance = FP32_TOLERANCE if expected.dtype == torch.float32 else max(HALF_PRECISION_TOLERANCE, 2 * noise)

    original_implementation = tower.config._attn_implementation
    AttentionInterface.register(ATTN_IMPLEMENTATION, attend_within_windows)
    tower.config._attn_implementation = ATTN_IMPLEMENTATION
    overrides = forward_overrides(tower)
    for module, forward in overrides.items():
        vars(module)["forward"] = forward

    if differs(image_features(pixels), expected, tolerance):
        notice("The vision tower gives another result with its windows side by side, so it takes them one by one.")
        tower.config._attn_implementation = original_implementation
        for module in overrides:
            del vars(module)["forward"]


def attend_within_windows(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: int | Tensor,
    scaling: float,
    dropout: float,
    **unused: object,
) -> tuple[Tensor, None]:
    """Each patch attends to its whole window, and to nothing else. The signature is Transformers' attention interface.

    Takes [1, heads, patches, head_dim], and returns [1, patches, heads, head_dim].
    """
    if has_varlen(query.device, query.dtype, query.shape[-1]):
        query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
        max_seqlen = int(max_length_q)
        attn_out = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            cum_seq_q=cu_seq_lens_q,
            cum_seq_k=cu_seq_lens_q,
            max_q=max_seqlen,
            max_k=max_seqlen,
            dropout_p=dropout,
            is_causal=False,
            return_debug_mask=False,
            scale=scaling,
        )[0]
        return attn_out[None], None

    lengths = cu_seq_lens_q.diff().tolist()
    windows = zip(query.split(lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True)
    attn_outs = [F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=scaling) for q, k, v in windows]
    return torch.cat(attn_outs, 2).transpose(1, 2), None


def forward_overrides(tower: PreTrainedModel) -> ForwardOverrides:
    overrides: ForwardOverrides = {}
    # Trained blocks are not padded, because autograd would save a padded copy of every weight.
    if not any(parameter.requires_grad for parameter in tower.blocks.parameters()):
        for block in tower.blocks:
            overrides |= widened(block.mlp)
    convolution = tower.patch_embed.proj
    if type(convolution) is nn.Conv3d:
        overrides[convolution] = partial(convolution_as_matmul, convolution)
    return overrides


def convolution_as_matmul(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """The convolution's kernel is as large as a patch, so it has a single position to visit."""
    return F.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def widened(mlp: nn.Module) -> ForwardOverrides:
    """Forward functions that pad a gated MLP's intermediate width with zeros, which leaves its output unchanged."""
    modules = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    plain_linears = [module for module in modules if type(module) is nn.Linear and not hooked(module)]
    if len(plain_linears) < len(modules):
        return {}
    gate_proj, up_proj, down_proj = plain_linears
    padding = -gate_proj.out_features % WIDTH_MULTIPLE
    if not padding:
        return {}
    return {
        gate_proj: partial(padded_linear, gate_proj, extra_outputs=padding),
        up_proj: partial(padded_linear, up_proj, extra_outputs=padding),
        down_proj: partial(padded_linear, down_proj, extra_inputs=padding),
    }


def padded_linear(linear: nn.Linear, x: Tensor, extra_inputs: int = 0, extra_outputs: int = 0) -> Tensor:
    bias = None if linear.bias is None else F.pad(linear.bias, (0, extra_outputs))
    weight = F.pad(linear.weight, (0, extra_inputs, 0, extra_outputs))
    return F.linear(x, weight, bias)
