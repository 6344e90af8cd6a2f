"""A Llama-like decoder layer with a hand-written backward pass. blocks.py explains the convention.

Writing the backward pass by hand lets a layer share one matmul between query, key and value, accumulate gradients
straight into flat buffers, and choose which activations to save and which to recompute.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from zeroloop.fast.attention import AttentionBlock
from zeroloop.fast.blocks import BackwardFn, Context, InputFn
from zeroloop.fast.flat_parameters import GroupIndices, StackedWeight
from zeroloop.fast.mlp import GatedMlp, MlpBlock
from zeroloop.fast.norm import NoNorm, Norm, fuse_norm
from zeroloop.memory.estimate import TILE_TOKENS
from zeroloop.model.fusable import activation_of

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer


class FusedLayer:
    def __init__(
        self, layer: "LlamaDecoderLayer", config: PreTrainedConfig, layer_index: int, group_indices: GroupIndices
    ) -> None:
        """`layer` may be of any architecture that is built like Llama's. Its weights are shared, not copied."""
        # Gemma has a norm after each half as well as before it, and its norms multiply by 1 + weight.
        has_sandwich_norms = hasattr(layer, "pre_feedforward_layernorm")
        norm_offset = 1.0 if has_sandwich_norms else 0.0

        def norm(name: str) -> Norm:
            return fuse_norm(getattr(layer, name, None), norm_offset)

        generator = torch.Generator().manual_seed(layer_index)  # for the feature keys of LoRA's dropout
        self.attention_block = AttentionBlock(
            layer.self_attn,
            config,
            layer_index,
            pre_norm=norm("input_layernorm"),
            post_norm=norm("post_attention_layernorm") if has_sandwich_norms else NoNorm(),
            norm_offset=norm_offset,
            group_indices=group_indices,
            generator=generator,
        )
        self.mlp_block = MlpBlock(
            GatedMlp(layer.mlp, activation_of(config), group_indices, generator),
            pre_norm=norm("pre_feedforward_layernorm" if has_sandwich_norms else "post_attention_layernorm"),
            post_norm=norm("post_feedforward_layernorm"),
        )

    def weights(self) -> list[StackedWeight]:
        return self.attention_block.weights() + self.mlp_block.weights()

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, BackwardFn]:
        """From [T, hidden] to [T, hidden], saving activations for the backward pass."""
        hidden, attention_backward = self.attention_block.forward(x, context)
        output, mlp_backward = self.mlp_block.forward(hidden, context)
        backward_fns = [attention_backward, mlp_backward]

        def backward_fn(grad: Tensor) -> Tensor:
            # Popping frees the MLP's saved activations before attention's backward pass needs the memory.
            while backward_fns:
                grad = backward_fns.pop()(grad)
            return grad

        return output, backward_fn

    def forward_without_saving(self, x: Tensor, context: Context) -> Tensor:
        """The output alone. The MLP runs in place, one tile at a time, so its wide tensors never exist in full."""
        hidden = self.attention_block.forward(x, context)[0]
        for tile in token_tiles(len(x)):
            self.mlp_block.forward(hidden[tile], context.for_tile(tile), out=hidden[tile])
        return hidden

    def forward_checkpointed(self, x: Tensor, context: Context, get_input: InputFn) -> tuple[Tensor, BackwardFn]:
        """Gradient checkpointing: the backward pass recomputes the layer from `get_input()`, which must return x."""

        def backward_fn(grad_output: Tensor) -> Tensor:
            hidden, attention_backward = self.attention_block.forward(get_input(), context)
            grad_hidden = hidden  # the same memory: each tile's gradient overwrites that tile's input
            for tile in token_tiles(len(hidden)):
                grad_hidden[tile] = self.mlp_block.recompute_and_backward(
                    hidden[tile], grad_output[tile], context.for_tile(tile)
                )
            return attention_backward(grad_hidden)

        return self.forward_without_saving(x, context), backward_fn


def token_tiles(num_tokens: int) -> list[slice]:
    return [slice(start, start + TILE_TOKENS) for start in range(0, num_tokens, TILE_TOKENS)]
