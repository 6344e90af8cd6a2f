"""Sorting tokens by expert, and multiplying each by its own expert's matrix.

Shapes: T tokens, each routed to K of the E experts, make S = T x K assignments.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

ALIGNMENT_BYTES = 16  # torch's grouped matmul wants each row of a matrix to begin at a multiple of this


class Routing:
    """The assignments of tokens to experts, sorted by expert. Nothing here waits for the GPU."""

    def __init__(self, top_k_index: Tensor, num_experts: int) -> None:
        self.top_k = top_k_index.shape[-1]
        self.sorted_experts, self.order = top_k_index.flatten().int().sort(stable=True)  # both [S]
        self.sorted_tokens = self.order // self.top_k
        expert_ids = torch.arange(num_experts, dtype=torch.int32, device=top_k_index.device)
        self.ends = torch.searchsorted(self.sorted_experts, expert_ids, right=True, out_int32=True)  # [E]

    @cached_property
    def inverse_order(self) -> Tensor:
        return self.order.argsort()

    def dispatch(self, hidden: Tensor) -> Tensor:
        """[T, hidden] to [S, hidden]: a copy of each token for each of its experts."""
        return hidden.index_select(0, self.sorted_tokens)

    def combine(self, rows: Tensor) -> Tensor:
        """[S, hidden] to [T, hidden]: the sum over each token's experts."""
        return rows.index_select(0, self.inverse_order).unflatten(0, (-1, self.top_k)).sum(1)


# Dispatching and combining are each other's backward pass. Autograd's own would add atomically, which is slow, and
# rounds differently from run to run.


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        return routing.dispatch(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.routing.combine(grad), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        return routing.combine(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.routing.dispatch(grad), None


def at_aligned_address(matrices: Tensor) -> Tensor:
    """A view of one of ZeRO's flat buffers can begin anywhere. Kernels then refuse it, or load single elements."""
    return matrices.clone() if matrices.data_ptr() % ALIGNMENT_BYTES else matrices


def grouped_matmul(x: Tensor, matrices: Tensor, routing: Routing) -> Tensor:
    """Each row of x [S, in] times its expert's one of matrices [E, in, out]: [S, out]."""
    is_aligned = all(size * x.element_size() % ALIGNMENT_BYTES == 0 for size in matrices.shape[1:])
    if x.is_cuda and is_aligned and torch.cuda.get_device_capability(x.device) >= (8, 0):
        # Pre-releases of torch 2.10 lack F.grouped_mm.
        return torch._grouped_mm(x, at_aligned_address(matrices), offs=routing.ends)
    groups = x.tensor_split(routing.ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])
