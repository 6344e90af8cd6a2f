"""Qwen's vision tower without its slow spots: a Python loop over attention windows, a 3-D convolution, odd widths."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from zeroloop.config.messages import notice
from zeroloop.model.attention import has_varlen
from zeroloop.model.probe import differs, distance, hooked, nudge

# The tower hands over all windows at once, with their boundaries, only to an implementation with "flash" in its name.
IMPLEMENTATION = "zeroloop_flash_windows"
FAMILIES = ("qwen2_5_vl", "qwen3_vl")


def attend_within_windows(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """All three are [1, heads, patches, size]. A patch sees its whole window, and nothing else."""
    edges, scale, dropout = options["cu_seq_lens_q"], options["scaling"], options["dropout"]
    if has_varlen(query.device, query.dtype, query.shape[-1]):
        query, key, value = (each[0].transpose(0, 1).contiguous() for each in (query, key, value))
        longest = int(options["max_length_q"])
        mixed = torch.ops.aten._flash_attention_forward(
            query, key, value, edges, edges, longest, longest, dropout, False, False, scale=scale
        )[0]
        return mixed[None], None
    lengths = edges.diff().tolist()
    windows = zip(*(each.split(lengths, 2) for each in (query, key, value)), strict=True)
    parts = [F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=scale) for q, k, v in windows]
    return torch.cat(parts, 2).transpose(1, 2), None


def padded_product(linear: Any, inputs: int, outputs: int, x: Tensor) -> Tensor:
    bias = None if linear.bias is None else F.pad(linear.bias, (0, outputs))
    return F.linear(x, F.pad(linear.weight, (0, inputs, 0, outputs)), bias)


def widened(mlp: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Forward passes that add zeros to a gated MLP's width. The fastest products need a multiple of 8, unlike 3,420."""
    linears: list[Any] = [getattr(mlp, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    if any(type(each) is not nn.Linear or hooked(each) for each in linears) or not (
        extra := -linears[0].out_features % 8
    ):
        return {}
    sides = (0, extra), (0, extra), (extra, 0)
    return {linear: partial(padded_product, linear, *side) for linear, side in zip(linears, sides, strict=True)}


def use_shortcuts(tower: Any, features: Callable[[dict[str, Tensor]], Tensor], pixels: dict[str, Tensor]) -> None:
    """Keep them only if the tower's `features` of these pixels stay what they were."""
    expected, convolution, before = features(pixels), tower.patch_embed.proj, tower.config._attn_implementation
    noise = distance(features({name: nudge(each) for name, each in pixels.items()}), expected)
    AttentionInterface.register(IMPLEMENTATION, attend_within_windows)
    tower.config._attn_implementation = IMPLEMENTATION
    trained = any(each.requires_grad for each in tower.blocks.parameters())  # the way back would keep the padded copies
    forwards = {} if trained else dict(pair for block in tower.blocks for pair in widened(block.mlp).items())
    if type(convolution) is nn.Conv3d:  # its kernel is as large as its input, which makes it a matrix product
        forwards[convolution] = lambda x: F.linear(x.flatten(1), convolution.weight.flatten(1), convolution.bias)
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    if differs(features(pixels), expected, 1e-3 if expected.dtype == torch.float32 else max(0.1, 2 * noise)):
        notice("The vision tower gives another result with its windows side by side, so it takes them one by one.")
        tower.config._attn_implementation = before
        for module in forwards:
            del vars(module)["forward"]
