"""The convention that every fused block follows, and the context that the blocks share. Read this file first.

The fused layers have hand-written backward passes. Each block's `forward` returns its output together with the function
that runs its backward pass:

    output, backward_fn = block.forward(x, context)
    grad_input = backward_fn(grad_output)

`backward_fn` also accumulates the gradients of the block's trained weights into `context.flat_grads`. A larger block
calls its parts' backward functions in reverse order, and decoder.py hands the outermost one to autograd.

`backward_fn` is a closure, and the tensors that it mentions are the block's saved activations. They are freed when it
is dropped. So mentioning one more tensor in it raises peak memory, and so can keeping one under a local name: that is
why this code rebinds names and uses `del`.

Shapes: T is the number of tokens in the packed micro-batch, and r is the LoRA rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from zeroloop.fast.flat_parameters import FlatGrads
from zeroloop.fast.operations import TorchOps
from zeroloop.model.attention import Packing

BackwardFn = Callable[[Tensor], Tensor]  # from grad_output to grad_input
InputFn = Callable[[], Tensor]  # returns a block's input in the backward pass, from memory or by recomputing it
RopeTables = dict[str, tuple[Tensor, Tensor]]  # for each layer type, cos and sin: [T, head_dim]


@dataclass
class Context:
    """What all blocks share during the forward and backward passes of one micro-batch."""

    ops: TorchOps  # or its subclass with Triton kernels
    packing: Packing
    rope_tables: RopeTables
    token_keys: Tensor | None  # [T], the random keys of LoRA's dropout; None turns dropout off
    lora_enabled: bool
    selective_recompute: bool  # recompute the norms' and the activation's outputs instead of saving them
    flat_grads: FlatGrads = field(default_factory=dict)
    is_first_tile: bool = True  # the first tile overwrites a weight matrix's gradient, and later tiles add to it
    adds_to_grads: bool = False  # `flat_grads` hold earlier micro-batches' gradients, so the first tile adds too

    def for_tile(self, tile: slice) -> "Context":
        """The context for a slice of the tokens. A checkpointed layer runs its MLP one such tile at a time."""
        token_keys = None if self.token_keys is None else self.token_keys[tile]
        return replace(self, token_keys=token_keys, selective_recompute=False, is_first_tile=tile.start == 0)

    def save_or_recompute(self, x: Tensor, recompute_fn: InputFn | None) -> InputFn:
        """A function that returns x in the backward pass. Under selective recomputation it does not keep x alive."""
        if recompute_fn and self.selective_recompute:
            return recompute_fn
        return lambda: x


ForwardFn = Callable[[Tensor, Context], tuple[Tensor, BackwardFn]]
