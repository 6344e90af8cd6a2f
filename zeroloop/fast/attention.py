"""The first half of a fused layer: x + post_norm(self_attention(pre_norm(x)))."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import get_gradient_edge
from transformers import PreTrainedConfig

from zeroloop.fast.blocks import BackwardFn, Context
from zeroloop.fast.flat_parameters import GroupIndices, StackedWeight
from zeroloop.fast.linear import FusedLinear, fuse_linears
from zeroloop.fast.norm import Norm, fuse_norm
from zeroloop.model.attention import attend

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaAttention


class AttentionBlock:
    def __init__(
        self,
        module: "LlamaAttention",
        config: PreTrainedConfig,
        layer_index: int,
        pre_norm: Norm,
        post_norm: Norm,
        norm_offset: float,
        group_indices: GroupIndices,
        generator: torch.Generator,
    ) -> None:
        self.layer_type = config.layer_types[layer_index] if getattr(config, "layer_types", None) else "any"
        self.window = sliding_window(config, self.layer_type)
        self.softmax_scale = module.scaling
        self.head_dim = module.head_dim
        self.qkv_heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]

        self.pre_norm = pre_norm
        self.qkv_proj = fuse_linears([module.q_proj, module.k_proj, module.v_proj], group_indices, generator)
        self.q_norm = fuse_norm(getattr(module, "q_norm", None), norm_offset)
        self.k_norm = fuse_norm(getattr(module, "k_norm", None), norm_offset)
        self.o_proj = FusedLinear([module.o_proj], generator)
        self.post_norm = post_norm

    def weights(self) -> list[StackedWeight]:
        blocks = (self.pre_norm, self.qkv_proj, self.q_norm, self.k_norm, self.o_proj, self.post_norm)
        return [weight for block in blocks for weight in block.weights()]

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, BackwardFn]:
        """From [T, hidden] to [T, hidden]."""

        def recompute_normed() -> Tensor:
            return self.pre_norm.forward(x, context)[0]

        normed, pre_norm_backward = self.pre_norm.forward(x, context)
        qkv, qkv_proj_backward = self.qkv_proj.forward(normed, context, recompute_normed)
        # The query is [T, heads, head_dim]. The key and the value are [T, kv_heads, head_dim].
        query, key, value = qkv.view(len(x), -1, self.head_dim).split(self.qkv_heads, 1)
        query, q_norm_backward = self.q_norm.forward(query, context)
        key, k_norm_backward = self.k_norm.forward(key, context)
        cos, sin = context.rope_tables[self.layer_type]
        query, key = context.ops.apply_rope(query, key, cos, sin, inverse=False)
        if query.data_ptr() != qkv.data_ptr():
            # The query and the key are copies. A value that stayed a view would keep all of qkv alive.
            value = value.contiguous()

        # Attention itself goes through autograd, which knows the backward pass of each of torch's attention kernels.
        with torch.enable_grad():
            query, key, value = StartGraph.apply(x.new_empty(0).requires_grad_(), query, key, value)
            del normed, qkv
            qkv_edges = [get_gradient_edge(query), get_gradient_edge(key), get_gradient_edge(value)]
            kernel = context.ops.attention_kernel(query)
            attn_out = attend(query, key, value, context.packing, self.window, self.softmax_scale, kernel=kernel)
        del query, key, value

        output, o_proj_backward = self.o_proj.forward(attn_out.detach().flatten(1), context)
        output, post_norm_backward = self.post_norm.forward(output, context)
        output += x

        def backward_fn(grad_output: Tensor) -> Tensor:
            grad = post_norm_backward(grad_output)
            grad = o_proj_backward(grad)
            grad_query, grad_key, grad_value = torch.autograd.grad(attn_out, qkv_edges, grad.view_as(attn_out))
            del grad

            grad_query, grad_key = context.ops.apply_rope(grad_query, grad_key, cos, sin, inverse=True)
            grad_query = q_norm_backward(grad_query)
            grad_key = k_norm_backward(grad_key)
            grad = torch.cat((grad_query, grad_key, grad_value), 1).flatten(1)
            del grad_query, grad_key, grad_value

            grad = qkv_proj_backward(grad)
            return pre_norm_backward(grad, grad_residual=grad_output)

        return output, backward_fn


def sliding_window(config: PreTrainedConfig, layer_type: str) -> int | None:
    # Transformers' Llama ignores a sliding_window in its config, so this does too.
    if layer_type == "full_attention" or config.model_type == "llama":
        return None
    return getattr(config, "sliding_window", None)


class StartGraph(torch.autograd.Function):
    """Makes tensors require a gradient without making them leaves. Its backward pass is never run.

    The graph would keep leaves alive until the backward pass, even where attention saves padded copies instead of
    them. The only leaf here is `anchor`, an empty tensor that requires a gradient.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)
