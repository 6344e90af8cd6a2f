"""The load-balancing loss of a mixture of experts."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from zeroloop.config import UserError
from zeroloop.dataset.collation import Batch


def summed_router_loss(
    model: PreTrainedModel, router_logits: Sequence[Tensor], starts: Sequence[int], batch: Batch
) -> Tensor:
    """The model's own balancing loss of each sequence alone, counted once for each of that sequence's targets.

    Taken over a whole micro-batch, it would depend on how the rows were split. `router_logits` has a [tokens, experts]
    tensor for each layer, in which the sequences begin at `starts`.
    """
    balancing_loss = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
    if balancing_loss is None or not hasattr(model, "num_experts_per_tok"):
        raise UserError(
            f"The router loss of {type(model).__name__} cannot be taken for each row alone. "
            "Set output_router_logits to false in the model's config.json."
        )
    losses = []
    for start, length in zip(starts, batch.lengths, strict=True):
        own_logits = tuple(layer_logits[start : start + length] for layer_logits in router_logits)
        losses.append(balancing_loss(own_logits, model.num_experts, model.num_experts_per_tok))
    return model.router_aux_loss_coef * torch.stack(losses).float()[batch.sequence_ids].sum()
