"""The `forward` methods that make a model's own modules run fused blocks.

Each runs its block only while a `BlockPass` is current. Otherwise, as in `generate`, it runs the module's own code.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from zeroloop.fast.block_autograd import BlockFunction, BlockGroup, CollectGrads
from zeroloop.fast.block_matching import epsilon_of
from zeroloop.fast.blocks import BackwardFn, Context, ForwardFn
from zeroloop.fast.dropout import random_keys
from zeroloop.fast.linear import FusedLinear, SeparateLinears
from zeroloop.fast.mlp import GatedMlp
from zeroloop.fast.norm import RMSNorm


@dataclass
class BlockPass:
    """What the blocks share during one micro-batch."""

    context: Context
    uses_dropout: bool
    links: dict[BlockGroup, Tensor] = field(default_factory=dict)  # the outputs of `CollectGrads`
    # The outputs of a shared matmul that their modules have not yet been asked for, each with the input that it is for.
    waiting_outputs: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def run(self, forward_fn: ForwardFn, x: Tensor, group: BlockGroup, has_adapters: bool = True) -> Tensor:
        """From [..., in_features] to [..., out_features]."""
        if group not in self.links and group.flat_parameters and torch.is_grad_enabled():
            # Autograd runs the newest node that is ready. Made this late, it runs as soon as its blocks are done.
            self.links[group] = CollectGrads.apply(self.context.flat_grads, *group.flat_parameters)
        tokens = x.reshape(-1, x.shape[-1]).contiguous()
        context = self.context
        if self.uses_dropout and has_adapters:
            context = replace(context, token_keys=random_keys([len(tokens)], x.device))
        output = BlockFunction.apply(tokens, self.links.get(group), forward_fn, context, group.flat_parameters)
        return output.view(*x.shape[:-1], output.shape[-1])


current_pass: ContextVar[BlockPass | None] = ContextVar("block_pass", default=None)


class ReplacedForward:
    """A callable that can take the place of a module's `forward`, and give it back."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous_forward: Callable[..., Tensor] | None = vars(module).get("forward")
        self.own_forward = module.forward

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.previous_forward:
            vars(self.module)["forward"] = self.previous_forward


class BlockForward(ReplacedForward, ABC):
    kind: str  # for the summary

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        block_pass = current_pass.get()
        if block_pass is None:
            return self.own_forward(*args, **kwargs)
        return self.forward(block_pass, *args, **kwargs)

    @abstractmethod
    def forward(self, block_pass: BlockPass, x: Tensor, /) -> Tensor: ...


class NormForward(BlockForward):
    kind = "norms"

    def __init__(self, module: nn.Module, offset: float, group: BlockGroup) -> None:
        super().__init__(module)
        self.group = group
        self.norm: RMSNorm | None = None
        if list(module.parameters()):
            self.norm = RMSNorm(module, offset)
            group.weights += self.norm.weights()

    def forward(self, block_pass: BlockPass, x: Tensor, /) -> Tensor:
        if self.norm is None:  # a norm without a weight does not know its width until it has an input
            with_ones = SimpleNamespace(weight=x.new_ones(x.shape[-1]), eps=epsilon_of(self.module))
            self.norm = RMSNorm(with_ones, offset=0.0)
        return block_pass.run(self.norm.forward, x, self.group, has_adapters=False)


class MlpForward(BlockForward):
    kind = "MLPs"

    def __init__(self, module: nn.Module, mlp: GatedMlp, group: BlockGroup) -> None:
        super().__init__(module)
        self.mlp = mlp
        self.group = group
        group.weights += mlp.weights()

    def forward(self, block_pass: BlockPass, x: Tensor, /) -> Tensor:
        return block_pass.run(self.run_mlp, x, self.group)

    def run_mlp(self, x: Tensor, context: Context) -> tuple[Tensor, BackwardFn]:
        return self.mlp.forward(x, context, recompute_input=lambda: x, needs_output=True)


class LinearForward(BlockForward):
    """For a linear layer and its `siblings`, itself included, which the model calls on the same input.

    The first to be called computes the outputs of all in one matmul, and the others pick theirs up.
    """

    kind = "linear layers"

    def __init__(
        self, module: nn.Module, siblings: Sequence[nn.Module], linear: FusedLinear | SeparateLinears, group: BlockGroup
    ) -> None:
        super().__init__(module)
        self.siblings = siblings
        self.out_features = [sibling.out_features for sibling in siblings]
        self.linear = linear
        self.group = group

    def forward(self, block_pass: BlockPass, x: Tensor, /) -> Tensor:
        if len(self.siblings) == 1:
            return block_pass.run(self.linear.forward, x, self.group)
        waiting = block_pass.waiting_outputs
        if self.module not in waiting or waiting[self.module][0] is not x:
            outputs = block_pass.run(self.linear.forward, x, self.group).split(self.out_features, -1)
            waiting.update((sibling, (x, output)) for sibling, output in zip(self.siblings, outputs, strict=True))
        return waiting.pop(self.module)[1]
