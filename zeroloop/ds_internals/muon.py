"""DeepSpeed's Muon, as one update rule on every ZeRO stage.

DeepSpeed orthogonalizes inside each stage's own code, and only the parameters that its config has tagged. Most stages
then clip the orthogonalized update instead of the gradient, and ZeRO 1 and 2 keep the momentum in a layout of their
own. So the stage would change the run, and a checkpoint could not move to other hardware.

Here ZeRO sees an ordinary optimizer: it reduces and clips the gradient, and hands over flat shards. The momentum is
elementwise, so it is sharded like Adam's. Only DeepSpeed's Newton-Schulz iteration needs each matrix whole.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam
from deepspeed.runtime.zero.muon.original_muon import adam_update, muon_update
from torch import Tensor

from zeroloop.config import UserError
from zeroloop.ds_internals.parameters import full_shape
from zeroloop.ds_internals.pieces import FlatViews, ParameterPiece, pieces_of
from zeroloop.ds_internals.zero_state import ZeroState

__all__ = ["MuonWithAuxAdam", "ShardedMuon", "connect_muon", "is_tagged_for_zero", "shard_muon"]

ParameterGroup = dict[str, Any]
ADAMW_CLASSES = ("AdamW", "FusedAdam", "DeepSpeedCPUAdam")


class Matrices(NamedTuple):
    """The matrices of one partition."""

    shared: list[ParameterPiece]  # cut between ranks; every rank lists them all, in the same order
    own: list[ParameterPiece]  # wholly on this rank


class ShardedMuon(torch.optim.Optimizer):
    """Muon for the groups with `use_muon`, and AdamW for the others. The groups are those of `MuonWithAuxAdam`."""

    device: torch.device  # `connect_muon` sets it

    def __init__(self, groups: Iterable[ParameterGroup]) -> None:
        super().__init__(groups, {})
        self.matrices: dict[Tensor, Matrices] = {}  # by the partition's master weights

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for master in group["params"]:
                if master.grad is None:
                    continue
                update = self.muon_direction(master, group) if group["use_muon"] else self.adam_direction(master, group)
                master.mul_(1 - group["lr"] * group["weight_decay"])
                master.add_(update, alpha=-group["lr"])

    def moment(self, master: Tensor, name: str) -> Tensor:
        state = self.state[master]
        if name not in state:
            state[name] = torch.zeros_like(master)
        return state[name]

    def adam_direction(self, master: Tensor, group: ParameterGroup) -> Tensor:
        state = self.state[master]
        state["step"] = state.get("step", 0) + 1
        exp_avg = self.moment(master, "exp_avg")
        exp_avg_sq = self.moment(master, "exp_avg_sq")
        return adam_update(master.grad, exp_avg, exp_avg_sq, state["step"], group["betas"], group["eps"])

    def muon_direction(self, master: Tensor, group: ParameterGroup) -> Tensor:
        if master not in self.matrices:
            raise UserError("Muon does not know its matrices. Call connect_muon after deepspeed.initialize.")
        assert master.grad is not None
        momentum = self.moment(master, "momentum_buffer")
        momentum.lerp_(master.grad, 1 - group["momentum"])
        update = master.grad.lerp(momentum, group["momentum"])  # Nesterov's

        # The collectives come first, so that no rank waits while another works on its own matrices.
        matrices = self.matrices[master]
        for piece in matrices.shared:
            self.orthogonalize(update, piece, group["ns_method"], is_shared=True)
        for piece in matrices.own:
            self.orthogonalize(update, piece, group["ns_method"], is_shared=False)
        return update

    def orthogonalize(self, update: Tensor, piece: ParameterPiece, ns_method: str, is_shared: bool) -> None:
        """Replace this rank's piece of one matrix in `update` by that piece of the orthogonalized matrix."""
        matrix = torch.zeros(full_shape(piece.parameter), device=self.device)
        matrix.view(-1)[piece.in_parameter].copy_(update[piece.in_partition])
        if is_shared:
            torch.distributed.all_reduce(matrix)
        if not piece.length:
            return
        # With beta=0 it only orthogonalizes and scales. Compiling it would need a compiler, and time for each shape.
        with torch.compiler.set_stance("force_eager"):
            matrix = muon_update(matrix, torch.zeros_like(matrix), beta=0.0, ns_method=ns_method)
        update[piece.in_partition].copy_(matrix.reshape(-1)[piece.in_parameter])


def shard_muon(optimizer: MuonWithAuxAdam) -> ShardedMuon:
    """An optimizer with the same groups and options."""
    auxiliary = optimizer.aux_optimizer
    if not optimizer.adam_w_mode or (auxiliary is not None and type(auxiliary).__name__ not in ADAMW_CLASSES):
        raise UserError("Muon runs only with AdamW for its other parameters. Remove adam_optimizer and adam_w_mode.")
    for group in optimizer.param_groups:
        group.pop("fused", None)  # an auxiliary optimizer's option, which would promise torch's fused step
        for parameter in group["params"]:
            if group["use_muon"] and len(full_shape(parameter)) < 2:
                raise UserError(
                    f"A group with use_muon has a parameter of shape {list(full_shape(parameter))}, but Muon needs "
                    "matrices. Put biases and norm weights in a group with use_muon=False."
                )
            if getattr(parameter, "muon_num_heads", None):
                raise UserError("Muon cannot orthogonalize each head apart here. Remove muon_num_heads.")
            vars(parameter).pop("use_muon", None)  # with this tag, ZeRO would orthogonalize too
    return ShardedMuon(optimizer.param_groups)


def is_tagged_for_zero(optimizer: MuonWithAuxAdam) -> bool:
    """Whether ZeRO's own code will orthogonalize. Without the tags, the Muon groups would get plain SGD."""
    parameters = [parameter for group in optimizer.param_groups if group["use_muon"] for parameter in group["params"]]
    return all(getattr(parameter, "use_muon", False) for parameter in parameters)


def connect_muon(engine: DeepSpeedEngine, flat_views: FlatViews) -> None:
    """Tell a `ShardedMuon` where its matrices lie in ZeRO's partitions. Any other optimizer is left alone."""
    optimizer = engine.basic_optimizer
    if not isinstance(optimizer, ShardedMuon):
        return
    optimizer.device = engine.device
    for partition in ZeroState(engine).partitions:
        if not optimizer.param_groups[partition.group]["use_muon"]:
            continue
        pieces = [piece for span in partition.spans for piece in pieces_of(span, flat_views)]
        holders = torch.tensor([int(piece.length > 0) for piece in pieces], device=engine.device)
        torch.distributed.all_reduce(holders)
        matrices = Matrices(shared=[], own=[])
        for piece, num_holders in zip(pieces, holders.tolist(), strict=True):
            if num_holders > 1:
                matrices.shared.append(piece)
            elif piece.length:
                matrices.own.append(piece)
        optimizer.matrices[partition.master] = matrices
