"""Making a forward pass on the meta device, whose tensors have no values, save what it would save on a GPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class LongLoopError(Exception):
    """The pass would take too long: an operation costs about 0.1 ms on the meta device, whatever its size."""


def sdpa_without_scores(
    query: Tensor,  # [batch, heads, length, head_dim]
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """On the meta device, SDPA would take its unfused path and save the scores. A GPU's kernels do not."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # SDPA makes an additive mask of it, at each call
        attn_mask = torch.empty_like(attn_mask, dtype=query.dtype)
    outputs = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, compute_log_sumexp=True
    )
    return outputs[0]


def grouped_mm_in_any_dtype(x: Tensor, matrices: Tensor, **options: Any) -> Tensor:
    """The meta kernel takes only bf16. A matmul with one expert's matrix has the same shape, and saves the same."""
    return x @ matrices[0]


def dropout_with_boolean_mask(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Except on a GPU, dropout saves a mask of the input's dtype."""
    return torch.native_dropout(x, p, train=True)[0] if p and training else x


def without_autocast() -> AbstractContextManager[object]:
    """`torch.autocast` refuses the meta device, even to turn itself off, as PEFT does around Llama 4's experts."""
    return patch.object(torch, "autocast", lambda *args, **kwargs: nullcontext())


STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.scaled_dot_product_attention: sdpa_without_scores,
    F.dropout: dropout_with_boolean_mask,
    torch._grouped_mm: grouped_mm_in_any_dtype,
    # Code that reads values sees zeros. So a batch has padding, and one expert gets all tokens.
    Tensor.__bool__: lambda tensor: False,
    Tensor.tolist: lambda tensor: torch.zeros_like(tensor, device="cpu").tolist(),
}


class MetaOperations(TorchFunctionMode):
    """Replaces the operations that cannot run on the meta device, and shows each result to `on_result`."""

    def __init__(self, on_result: Callable[[Tensor], None], max_indexings: float) -> None:
        """It raises LongLoopError once tensors have been indexed more than `max_indexings` times."""
        super().__init__()
        self.on_result = on_result
        self.max_indexings = max_indexings
        self.indexings = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__getitem__:
            self.indexings += 1
            if self.indexings > self.max_indexings:
                raise LongLoopError
        result = STAND_INS.get(func, func)(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.on_result(result)
        return result
