"""Each parameter's gradient norm. Under ZeRO, `parameter.grad` is None, a flat parameter's, or one rank's share."""

import torch
from deepspeed import DeepSpeedEngine

from zeroloop.ds_internals.gradients import gradient_shards, loss_scale
from zeroloop.ds_internals.pieces import pieces_of
from zeroloop.model.log_prob_model import LogProbModel


@torch.no_grad()
def grad_norms(engine: DeepSpeedEngine) -> dict[str, float]:
    """The L2 norm of each trained parameter's whole gradient, before clipping, by its name in `engine.module.model`.

    Call it on all ranks, after the step's last `engine.backward` and before `engine.step`. All get the same result.
    """
    model: LogProbModel = engine.module
    names = {parameter: name for name, parameter in model.model.named_parameters() if parameter.requires_grad}
    indices = {parameter: index for index, parameter in enumerate(names)}
    squares = torch.zeros(len(names), device=model.dist.device)
    scale = loss_scale(engine)
    for span, gradient in gradient_shards(engine):
        for piece in pieces_of(span, model.flat_views):
            if piece.length and piece.parameter in indices:
                norm = torch.linalg.vector_norm(gradient[piece.in_partition], dtype=torch.float32) / scale
                squares[indices[piece.parameter]] += norm.square().to(squares.device)
    torch.distributed.all_reduce(squares)
    return dict(zip(names.values(), squares.sqrt().tolist(), strict=True))
