"""Where each trained number lies in a live engine, whatever the ZeRO stage.

Every stage gives a rank a few flat tensors of master weights, each with optimizer state of the same length. A piece
says which part of which original parameter lies where in one of them. That is all that another layout needs to know.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor

from zeroloop.checkpointing.checksums import digest
from zeroloop.checkpointing.shard_index import Index, Piece
from zeroloop.config import UserError, notice

if TYPE_CHECKING:
    from zeroloop.run.training_run import Run

SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
ADAMS = {"Adam", "AdamW", "DeepSpeedCPUAdam", "FusedAdam"}


@dataclass
class Shard:
    number: int
    master: Tensor
    group: int
    pieces: list[Piece]


class Shards:
    """This rank's part of the master weights and the optimizer's state. Every rank calls every method."""

    def __init__(self, engine: Any, run: "Run") -> None:
        self.engine, self.run, self.zero = engine, run, engine.optimizer
        self.stage3, self.on_nvme = engine.zero_optimization_stage() == 3, engine.zero_nvme_offload_optimizer()
        self.shapes: dict[str, list[int]] = {}
        self.shards = [
            Shard(number, master, group, [piece for span in spans for piece in self.cut(*span)])
            for number, (master, group, spans) in enumerate(self.spans())
        ]
        inner = self.zero.optimizer
        self.optimizer = type(inner).__name__
        kinds = [type(self.zero).__name__, engine.zero_optimization_stage(), self.optimizer, deepspeed.__version__]
        kinds += [engine.fp16_enabled(), engine.bfloat16_enabled(), self.on_nvme]
        kinds += [(group.get("fused"), group.get("capturable")) for group in inner.param_groups]
        kinds += [(s.group, s.master.numel(), str(s.master.dtype), s.master.device.type, s.pieces) for s in self.shards]
        self.layout = digest(run.gather(kinds))
        other_writer = not getattr(engine.checkpoint_engine, "zipfile_serialization", False)
        if other_writer or engine.zero_elastic_checkpoint() or engine.load_universal_checkpoint():
            raise UserError(
                "The DeepSpeed config changes the checkpoints' format. Remove its `checkpoint` section and "
                "`elastic_checkpoint`: a checkpoint resumes on other hardware without them."
            )

    def spans(self) -> Iterator[tuple[Tensor, int, list[tuple[Tensor, int, int, int]]]]:
        """Each flat tensor, its group, and for each parameter: its first element here, that one's place, a count."""
        zero, rank = self.zero, self.run.rank
        if self.stage3:  # every rank holds a slice of every parameter
            for number, parameters in enumerate(zero.fp16_groups):
                places = [zero.grad_position[zero.get_param_id(parameter)][1:] for parameter in parameters]
                spans = [(p, rank * size, offset, size) for p, (offset, size) in zip(parameters, places, strict=True)]
                yield zero.fp32_partitioned_groups_flat[number], zero.sub_group_to_group_id[number], spans
            return
        # A group's working weights are views of one tensor, which is cut evenly between the ranks.
        if hasattr(zero, "bf16_groups"):
            groups, flats, masters = zero.bf16_groups, zero.bf16_groups_flat, zero.fp32_groups_flat_partition
        else:
            groups, flats, masters = zero.bit16_groups, zero.bit16_groups_flat, zero.single_partition_of_fp32_groups
        for number, (parameters, flat, master) in enumerate(zip(groups, flats, masters, strict=True)):
            size = master.numel()
            start = flat.storage_offset() + rank * size
            yield master, number, [(p, start - p.storage_offset(), 0, size) for p in parameters]

    def cut(self, parameter: Tensor, first: int, offset: int, count: int) -> Iterator[Piece]:
        """The original parameters within elements `first` to `first + count` of one that the optimizer holds."""
        for name, start, shape in self.engine.module.members(parameter):
            self.shapes[name] = list(shape)
            low, high = max(first, start), min(first + count, start + torch.Size(shape).numel())
            if low < high:
                yield Piece(name, low - start, offset + low - first, high - low)

    @contextmanager
    def resident(self, shard: Shard) -> Iterator[dict[str, Any]]:
        """A shard's optimizer state. Under NVMe offload, this and the master weights are in memory only meanwhile."""
        swapped = self.stage3 and self.zero._swappable_optimizer_subgroup(shard.number)
        if swapped:
            self.zero._optimizer_states_and_gradient_swap_in(shard.number)
        yield (self.zero._sub_group_optimizer(shard.number) if self.stage3 else self.zero.optimizer).state[shard.master]
        if swapped:
            self.zero._optimizer_states_and_gradient_swap_out(shard.number)

    # Saving

    @contextmanager
    def without_frozen_weights(self) -> Iterator[None]:
        """Keep the working weights out of save_checkpoint. Trained ones follow from their masters.

        DeepSpeed's exclude_frozen_parameters still saves a tied frozen head and the state of 4-bit weights.
        """
        engine = self.engine
        engine.module_state_dict = lambda *_, **__: {}
        engine.zero_nvme_offload_optimizer = lambda: False  # `describe` writes that state in a form that resumes
        engine.save_non_zero_checkpoint = self.stage3 or self.run.rank == 0  # even under use_node_local_storage
        try:
            yield
        finally:
            del engine.module_state_dict, engine.zero_nvme_offload_optimizer

    def extras(self) -> dict[str, Any]:
        """What training changes besides the shards."""
        scaler = getattr(self.zero, "loss_scaler", None)
        dynamic = {name: getattr(scaler, name) for name in SCALER} if getattr(scaler, "dynamic", False) else {}
        return {"buffers": self.beside_the_masters(), "loss_scaler": dynamic}

    def beside_the_masters(self) -> dict[str, Tensor]:
        """What else the base model's files do not give: buffers, and any part of an adapter that was frozen."""
        frozen = {
            name: each
            for name, each in self.engine.module.model.named_parameters()
            if not each.requires_grad and (".lora_" in name or ".modules_to_save." in name)
        }
        adapters = {name: each.float() for name, each in self.gathered(frozen, True).items()} if frozen else {}
        return {name: each.cpu() for name, each in self.buffers().items()} | adapters

    def buffers(self) -> dict[str, Tensor]:
        """The persistent buffers of trained modules, such as a router's running bias."""
        found, full = {}, self.run.settings.finetuning_type == "full"
        for prefix, module in self.engine.module.model.named_modules():
            for name, buffer in module.named_buffers(prefix, recurse=False):
                trained = full or any(own in self.shapes for own, _ in module.named_parameters(prefix, recurse=False))
                if trained and name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                    found[name] = buffer
        return found

    def describe(self, draft: Path) -> tuple[list[Path], list[dict[str, Any]]]:
        """The files that this rank has written to a checkpoint, the model's first, and its entries in the index."""
        model, optimizer = (
            Path(name(str(draft.parent), draft.name))
            for name in (self.engine._get_ckpt_name, self.engine._get_zero_ckpt_name)
        )
        files, entries = [model, optimizer] if self.stage3 or self.run.rank == 0 else [optimizer], []
        masters = "fp32_flat_groups" if self.stage3 else "single_partition_of_fp32_groups"
        states = "optimizer_state_dict" if self.stage3 else "base_optimizer_state"
        for shard in self.shards:
            entry = {
                "file": optimizer.name,
                "weights": ["optimizer_state_dict", masters, shard.number],
                "state": ["optimizer_state_dict", states, "state", shard.number],
            }
            if self.on_nvme:
                files.append(self.save_swapped(shard, draft))
                entry = {"file": files[-1].name, "weights": ["weights"], "state": ["state"]}
            entries.append(entry | {"pieces": shard.pieces})
        return files, entries

    def save_swapped(self, shard: Shard, draft: Path) -> Path:
        """DeepSpeed copies its NVMe swap files, but a fresh engine ignores the optimizer's, and silently diverges."""
        path = draft / f"nvme_rank_{self.run.rank}_shard_{shard.number}.pt"
        with self.resident(shard) as state:
            # Cloned, or the whole swap buffer that they are views of would be saved.
            copies = {name: value.clone() if isinstance(value, Tensor) else value for name, value in state.items()}
            torch.save({"weights": shard.master.detach().clone(), "state": copies}, path)
        return path

    # Loading

    @contextmanager
    def keeping_hyperparameters(self) -> Iterator[None]:
        """load_checkpoint brings back the saved decay, betas, clipping and loss scaling, over the current settings."""
        zero = self.zero
        groups = [{key: value for key, value in group.items() if key != "params"} for group in zero.param_groups]
        kept = ("clip_grad", "loss_scaler", "dynamic_loss_scale", "overflow")
        before = {name: getattr(zero, name) for name in kept if hasattr(zero, name)}
        yield
        for group, current in zip(zero.param_groups, groups, strict=True):
            group.update(current)
        for name, value in before.items():
            setattr(zero, name, value)

    @torch.no_grad()
    def fill(self, index: Index) -> None:
        """Copy this rank's pieces out of a checkpoint of any layout."""
        # DeepSpeed's Adam for the CPU and torch's keep the same state.
        same = index.optimizer == self.optimizer or {index.optimizer, self.optimizer} <= ADAMS
        if not same:
            notice(f"The checkpoint's optimizer is {index.optimizer}, so {self.optimizer} starts with fresh state.")
        for shard in self.shards:
            with self.resident(shard) as state:
                index.read_into(shard.master, shard.pieces)
                for name, value in index.state_near(shard.pieces).items() if same else ():
                    if not isinstance(value, Tensor) or value.dim() == 0:
                        state[name] = self.place_scalar(name, value, shard)
                        continue
                    if name not in state:
                        state[name] = torch.zeros_like(shard.master)
                    index.read_into(state[name], shard.pieces, name)
                if self.stage3:
                    self.zero._reassign_or_swap_out_partitioned_parameters(shard.number)

    def place_scalar(self, name: str, value: Any, shard: Shard) -> Any:
        """A copy for each shard, since the optimizer counts in place, on the device where torch would load it."""
        if name != "step":
            return value.to(shard.master.device, copy=True) if isinstance(value, Tensor) else value
        inner = self.zero._sub_group_optimizer(shard.number) if self.stage3 else self.zero.optimizer
        if type(inner).__module__.startswith("deepspeed."):
            return int(value)
        if not isinstance(value, Tensor) and not type(inner).__module__.startswith("torch."):
            return value
        group = inner.param_groups[shard.group]
        device = shard.master.device if group.get("fused") or group.get("capturable") else "cpu"
        return torch.tensor(float(value), dtype=torch.float32, device=device)

    @torch.no_grad()
    def finish_loading(self, extras: dict[str, Any]) -> None:
        """Restore the extras, and make the working weights from the masters, as the end of a step does."""
        for name, buffer in self.buffers().items():
            buffer.copy_(extras["buffers"].get(name, buffer))
        if getattr(getattr(self.zero, "loss_scaler", None), "dynamic", False):
            vars(self.zero.loss_scaler).update(extras["loss_scaler"])
        if self.stage3:  # small parameters stay gathered, and must be gathered anew
            self.zero.checkpoint_event_prologue()
            self.zero.checkpoint_event_epilogue()
        else:
            self.zero.update_lp_params()

    # Whole tensors, on the CPU of the ranks that keep the folder; the other ranks get nothing

    @torch.no_grad()
    def master_weights(self) -> dict[str, Tensor]:
        """The trained parameters in fp32, with what an adapter or a model needs beside them."""
        run, model = self.run, self.engine.module.model
        whole = {name: torch.zeros(shape) for name, shape in self.shapes.items() if run.keeps_folder}
        for rank, shards in enumerate(run.gather([shard.pieces for shard in self.shards])):
            for number, pieces in enumerate(shards):
                flat = torch.empty(max((piece.offset + piece.length for piece in pieces), default=0))
                if rank == run.rank:
                    with self.resident(self.shards[number]):
                        flat.copy_(self.shards[number].master[: len(flat)])
                if run.ranks > 1 and pieces:
                    dist.broadcast(flat, rank, group=run.peers.group)
                for name, start, offset, count in pieces if whole else ():
                    whole[name].view(-1)[start : start + count] = flat[offset : offset + count]
        names = list(model.named_parameters(remove_duplicate=False))
        tied = {id(parameter): whole[name] for name, parameter in names if name in whole}
        whole |= {name: tied[id(parameter)] for name, parameter in names if id(parameter) in tied}
        return whole | {name: each for name, each in self.beside_the_masters().items() if run.keeps_folder}

    @torch.no_grad()
    def working_weights(self) -> dict[str, Tensor]:
        """The model's state dict."""
        return self.gathered(self.engine.module.model.state_dict(keep_vars=True), self.run.keeps_folder)

    def gathered(self, tensors: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
        """Copies on the CPU, for a rank that would `keep` them. Under ZeRO-3, one at a time is gathered."""
        copies: dict[int, Tensor] = {}  # tied names get one tensor, which is how Transformers knows to save it once
        if self.stage3:
            self.zero.checkpoint_event_prologue()
        for tensor in {id(tensor): tensor for tensor in tensors.values()}.values():
            with deepspeed.zero.GatheredParameters([tensor]) if hasattr(tensor, "ds_id") else nullcontext():
                if keep:
                    copies[id(tensor)] = tensor.detach().to("cpu", copy=True).contiguous()
        if self.stage3:
            self.zero.checkpoint_event_epilogue()
        return {name: copies[id(tensor)] for name, tensor in tensors.items() if copies}
