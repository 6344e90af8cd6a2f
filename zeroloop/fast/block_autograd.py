"""Running a fused block in the middle of a forward pass that autograd records.

A block adds its weights' gradients to a flat buffer (see blocks.py), and autograd must hand that buffer to DeepSpeed
once, when all blocks have written to it. So the flat parameters enter the graph through one `CollectGrads` node, whose
empty output is an input of every block. Autograd runs that node's backward pass only after all of theirs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from zeroloop.fast.blocks import Context, ForwardFn
from zeroloop.fast.flat_parameters import FlatGrads, StackedWeight
from zeroloop.model.head import AutogradContext


@dataclass(eq=False)
class BlockGroup:
    """The blocks whose gradients DeepSpeed receives together: those of all layers, or in a large model of one."""

    weights: list[StackedWeight] = field(default_factory=list)
    flat_parameters: list[nn.Parameter] = field(default_factory=list)  # one for each optimizer group


class CollectGrads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, flat_grads: FlatGrads, *flat_parameters: Tensor) -> Tensor:
        ctx.flat_grads = flat_grads
        ctx.flat_parameters = flat_parameters
        ctx.set_materialize_grads(False)
        return flat_parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: AutogradContext, grad_link: None) -> tuple[Tensor | None, ...]:
        # Popping leaves autograd with the only reference to each gradient, so it can use it as `.grad` without a copy.
        return None, *(ctx.flat_grads.pop(flat) for flat in ctx.flat_parameters)


class BlockFunction(torch.autograd.Function):
    """One block as a node of autograd's graph. `link` is the output of its group's `CollectGrads`, if it has one."""

    @staticmethod
    def forward(
        ctx: AutogradContext,
        x: Tensor,
        link: Tensor | None,
        forward_fn: ForwardFn,
        context: Context,
        flat_parameters: Sequence[Tensor],
    ) -> Tensor:
        output, backward_fn = forward_fn(x.detach(), context)
        # `backward_fn` holds the block's activations, and gradient checkpointing frees and recomputes only what is
        # saved as a tensor. So it rides on the storage of a saved tensor, and lives exactly as long as that does.
        carrier = torch.empty(1, device="cpu")
        vars(carrier.untyped_storage())["backward_fn"] = backward_fn
        ctx.save_for_backward(carrier, x)  # x too, so that autograd notices if the model overwrites it
        ctx.flat_grads = context.flat_grads
        ctx.flat_parameters = flat_parameters
        return output.detach()  # a kernel may return a view, which the model would not be allowed to modify in place

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        carrier, _ = ctx.saved_tensors
        backward_fn = vars(carrier.untyped_storage()).pop("backward_fn", None)
        if backward_fn is None:
            raise RuntimeError("Fused blocks allow one backward pass for each forward pass. Set fast_paths to false.")
        for flat in ctx.flat_parameters:
            if flat not in ctx.flat_grads:
                ctx.flat_grads[flat] = torch.zeros_like(flat)
        return backward_fn(grad_output.contiguous()), None, None, None, None
