"""A Llama-like decoder layer with its backward pass written out.

That lets it join the query, key and value products, add gradients straight into flat buffers, and choose what to
keep and what to compute again.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from zeroloop.fast.blocks import Back, Norm, Pass, Projection, project
from zeroloop.fast.flat_parameters import Joined
from zeroloop.fast.mlp import Mlp
from zeroloop.memory.estimate import TILE_TOKENS
from zeroloop.model.attention import attend
from zeroloop.model.fusable import activation_of


class NoNorm:
    def pieces(self) -> Iterator[Joined]:
        return iter(())

    def __call__(self, x: Tensor, now: Pass) -> tuple[Tensor, Callable[..., Tensor]]:
        return x, lambda dy, skip=None: dy if skip is None else dy + skip


class Entrance(torch.autograd.Function):
    """Where autograd's part begins. Leaves would do, but stay in memory even when attention keeps padded copies."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.detach() for each in tensors)


class Layer:
    def __init__(self, layer: Any, config: Any, number: int, groups: dict[Tensor, int]) -> None:
        attention = layer.self_attn
        self.kind = config.layer_types[number] if getattr(config, "layer_types", None) else "any"
        unbounded = (
            self.kind == "full_attention" or config.model_type == "llama"
        )  # which ignores a window in its config
        self.window = None if unbounded else getattr(config, "sliding_window", None)
        self.head_size, self.scale = attention.head_dim, attention.scaling
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]

        # Gemma has a norm after each block as well, and stores each norm's weight less one.
        self.sandwich = hasattr(layer, "pre_feedforward_layernorm")

        def norm(owner: Any, name: str, present: bool = True) -> Norm | NoNorm:
            return Norm(getattr(owner, name), float(self.sandwich)) if present and hasattr(owner, name) else NoNorm()

        generator = torch.Generator().manual_seed(number)
        self.before_attention = norm(layer, "input_layernorm")
        self.qkv = project([attention.q_proj, attention.k_proj, attention.v_proj], groups, generator)
        self.query_norm, self.key_norm = norm(attention, "q_norm"), norm(attention, "k_norm")
        self.output = Projection([attention.o_proj], generator)
        self.after_attention = norm(layer, "post_attention_layernorm", self.sandwich)
        self.before_mlp = norm(layer, "pre_feedforward_layernorm" if self.sandwich else "post_attention_layernorm")
        self.products = Mlp(layer.mlp, activation_of(config), groups, generator)
        self.after_mlp = norm(layer, "post_feedforward_layernorm")

    def pieces(self) -> Iterator[Joined]:
        return (piece for block in vars(self).values() if hasattr(block, "pieces") for piece in block.pieces())

    def __call__(self, x: Tensor, now: Pass) -> tuple[Tensor, Back]:
        middle, attention_back = self.attention(x, now)
        y, mlp_back = self.mlp(middle, now)
        backs = [attention_back, mlp_back]

        def back(dy: Tensor) -> Tensor:
            while backs:  # popped, so that what the MLP kept is freed before attention needs the room
                dy = backs.pop()(dy)
            return dy

        return y, back

    def checkpointed(self, x: Tensor, now: Pass, recall: Callable[[], Tensor]) -> tuple[Tensor, Back]:
        """The same, keeping nothing: the way back starts again from `recall()`, which must give x."""
        tiles = [slice(start, start + TILE_TOKENS) for start in range(0, len(x), TILE_TOKENS)]
        y = self.attention(x, now)[0]
        for tile in tiles:
            self.mlp(y[tile], now.tile(tile), out=y[tile])

        def back(dy: Tensor) -> Tensor:
            middle, attention_back = self.attention(recall(), now)
            for tile in tiles:  # each tile's gradient replaces its input
                middle[tile] = self.mlp(middle[tile], now.tile(tile), wanted=False)[1](dy[tile])
            return attention_back(middle)

        return y, back

    def attention(self, x: Tensor, now: Pass) -> tuple[Tensor, Back]:
        normed, norm_back = self.before_attention(x, now)
        qkv, qkv_back = self.qkv(normed, now, again=lambda: self.before_attention(x, now)[0])
        query, key, value = qkv.view(len(x), -1, self.head_size).split(self.heads, 1)
        query, query_back = self.query_norm(query, now)
        key, key_back = self.key_norm(key, now)
        query, key = now.operations.rotate(query, key, *now.rotary[self.kind], back=False)
        if query.data_ptr() != qkv.data_ptr():  # the values alone would keep all three in memory
            value = value.contiguous()
        with torch.enable_grad():  # torch knows the way back through each of its attention kernels
            query, key, value = Entrance.apply(x.new_empty(0).requires_grad_(), query, key, value)
            del normed, qkv
            edges = [get_gradient_edge(each) for each in (query, key, value)]
            kernel = now.operations.attention_kernel(query)
            mixed = attend(query, key, value, now.packing, self.window, self.scale, kernel=kernel)
        del query, key, value
        y, output_back = self.output(mixed.detach().flatten(1), now)
        y, after_back = self.after_attention(y, now)

        def back(dy: Tensor) -> Tensor:
            dq, dk, dv = torch.autograd.grad(mixed, edges, output_back(after_back(dy)).view_as(mixed))
            dq, dk = now.operations.rotate(dq, dk, *now.rotary[self.kind], back=True)
            d_qkv = torch.cat((query_back(dq), key_back(dk), dv), 1).flatten(1)
            del dq, dk, dv
            return norm_back(qkv_back(d_qkv), dy)

        return y.add_(x), back

    def mlp(self, x: Tensor, now: Pass, wanted: bool = True, out: Tensor | None = None) -> tuple[Tensor, Back]:
        """If only the way back is `wanted`, the last product is skipped."""
        normed, norm_back = self.before_mlp(x, now)
        y, products_back = self.products(normed, now, lambda: self.before_mlp(x, now)[0], wanted or self.sandwich)
        y, after_back = self.after_mlp(y, now)

        def back(dy: Tensor) -> Tensor:
            return norm_back(products_back(after_back(dy)), dy)

        return torch.add(y, x, out=y if out is None else out) if wanted else y, back
