"""This rank's share of the master weights and optimizer state, described by the model's own parameter names.

Names are what lets a checkpoint load with another world size, ZeRO stage or precision, with or without flat parameters.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from peft import PeftModel
from torch import Tensor, nn

from zeroloop.checkpointing.checksums import digest
from zeroloop.checkpointing.manifest import Manifest
from zeroloop.checkpointing.shard_index import Piece, ShardEntry, ShardIndex
from zeroloop.config import UserError, notice
from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals.parameters import full_shape, is_sharded
from zeroloop.ds_internals.zero_state import Partition, Span, ZeroState

# For each flat parameter that the optimizer holds: the model's parameters that are views of it, with their offsets.
FlatViews = Mapping[nn.Parameter, Sequence[tuple[nn.Parameter, int]]]

ADAMS = {"Adam", "AdamW", "DeepSpeedCPUAdam", "FusedAdam"}  # they all keep the same state


class Shard(NamedTuple):
    partition: Partition
    pieces: list[Piece]


class Shards:
    """Every rank calls every method."""

    def __init__(self, engine: DeepSpeedEngine, model: nn.Module, flat_views: FlatViews, dist: DistContext) -> None:
        """`model` is the Transformers or PEFT model, whose parameter names are used."""
        self.zero = ZeroState(engine)
        self.model = model
        self.flat_views = flat_views
        self.dist = dist
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.shapes: dict[str, list[int]] = {}  # of all trained parameters, on any rank
        self.shards = []
        for partition in self.zero.partitions:
            pieces = [piece for span in partition.spans for piece in self.pieces_in(span)]
            self.shards.append(Shard(partition, pieces))

        facts = self.zero.layout_facts()
        for partition, pieces in self.shards:
            master = partition.master
            facts.append((partition.group, master.numel(), str(master.dtype), master.device.type, pieces))
        self.layout = digest(dist.all_gather_object(facts))

        if not self.zero.writes_default_format:
            raise UserError(
                "The DeepSpeed config changes the checkpoints' format. Remove its `checkpoint` section and "
                "`elastic_checkpoint`: a checkpoint resumes on other hardware without them."
            )

    def pieces_in(self, span: Span) -> Iterator[Piece]:
        """The parts of the model's parameters that lie in the span. It also notes their shapes."""
        for parameter, offset in self.flat_views.get(span.parameter, [(span.parameter, 0)]):
            name = self.names[parameter]
            shape = full_shape(parameter)
            self.shapes[name] = list(shape)
            start = max(span.start, offset)
            end = min(span.start + span.length, offset + shape.numel())
            if start < end:
                yield Piece(name, start - offset, span.offset + start - span.start, end - start)

    def has_layout_of(self, manifest: Manifest) -> bool:
        """Whether this engine is laid out like the one that saved the checkpoint, so that DeepSpeed can load it."""
        return manifest["layout"] == self.layout and not self.zero.on_nvme

    @torch.no_grad()
    def weights_are_finite(self, dtype: torch.dtype) -> bool:
        """Whether every trained weight, on any rank, is finite in the working precision `dtype`."""
        extremes: list[Tensor] = []
        for partition, pieces in self.shards:
            with self.zero.swapped_in(partition):
                for piece in pieces:  # the padding between them may hold anything
                    extremes += partition.master[piece.offset : piece.offset + piece.length].aminmax()
        devices = {extreme.device for extreme in extremes}  # with partial offload, there are two
        stacks = [torch.stack([extreme for extreme in extremes if extreme.device == device]) for device in devices]
        is_finite = all(stack.to(dtype).isfinite().all() for stack in stacks)
        return all(self.dist.all_gather_object(is_finite))

    # Saving

    def extra_state(self) -> dict[str, Any]:
        """What training changes besides the master weights and the optimizer state."""
        return {"buffers": self.tensors_without_masters(), "loss_scaler": self.zero.loss_scale_state()}

    def tensors_without_masters(self) -> dict[str, Tensor]:
        """What neither the master weights nor the base model's files hold: buffers, and frozen parts of an adapter."""
        tensors = {name: buffer.cpu() for name, buffer in self.trained_buffers().items()}
        frozen = {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if name not in self.shapes and (".lora_" in name or ".modules_to_save." in name)
        }
        if frozen:
            tensors |= {name: tensor.float() for name, tensor in self.gather_to_cpu(frozen, keep=True).items()}
        return tensors

    def trained_buffers(self) -> dict[str, Tensor]:
        """The persistent buffers of trained modules, such as a router's running bias."""
        buffers = {}
        for prefix, module in self.model.named_modules():
            own_parameters = module.named_parameters(prefix, recurse=False)
            if isinstance(self.model, PeftModel) and not any(name in self.shapes for name, _ in own_parameters):
                continue
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                    buffers[name] = buffer
        return buffers

    def finish_saving(self, draft: Path) -> tuple[list[Path], list[ShardEntry]]:
        """Write the shards that live on NVMe. Returns this rank's files (the model file first) and index entries."""
        zero = self.zero
        files = [zero.model_file(draft)] if zero.writes_model_file else []
        files.append(zero.optimizer_file(draft))
        entries = []
        for partition, pieces in self.shards:
            if zero.on_nvme:
                files.append(self.save_nvme_partition(partition, draft))
                entry = ShardEntry(file=files[-1].name, weights=["weights"], state=["state"], pieces=pieces)
            else:
                entry = ShardEntry(
                    file=zero.optimizer_file(draft).name,
                    weights=zero.saved_weights_keys(partition),
                    state=zero.saved_state_keys(partition),
                    pieces=pieces,
                )
            entries.append(entry)
        return files, entries

    def save_nvme_partition(self, partition: Partition, draft: Path) -> Path:
        path = draft / f"nvme_rank_{self.dist.rank}_shard_{partition.index}.pt"
        with self.zero.swapped_in(partition) as state:
            # They are views of the swap buffer, all of which would be saved without the clones.
            clones = {name: value.clone() if isinstance(value, Tensor) else value for name, value in state.items()}
            torch.save({"weights": partition.master.detach().clone(), "state": clones}, path)
        return path

    # Loading

    @torch.no_grad()
    def load_by_name(self, index: ShardIndex) -> None:
        """Copy this rank's pieces out of a checkpoint of any layout."""
        optimizers = {index.optimizer_name, self.zero.optimizer_name}
        load_state = len(optimizers) == 1 or optimizers <= ADAMS
        if not load_state:
            notice(
                f"The checkpoint's optimizer is {index.optimizer_name}, "
                f"so {self.zero.optimizer_name} starts with fresh state."
            )
        for partition, pieces in self.shards:
            with self.zero.swapped_in(partition) as state:
                index.read_into(partition.master, pieces)
                saved_state = index.sample_state(pieces) if load_state else {}
                for name, value in saved_state.items():
                    if not isinstance(value, Tensor) or value.dim() == 0:
                        state[name] = self.copy_scalar(name, value, partition)
                        continue
                    if name not in state:
                        state[name] = torch.zeros_like(partition.master)
                    index.read_into(state[name], pieces, name)
                self.zero.master_weights_changed(partition)

    def copy_scalar(self, name: str, value: Tensor | float, partition: Partition) -> Tensor | float:
        """Optimizers update scalars in place, so each partition gets a copy, in the form that its optimizer expects."""
        if name != "step":
            return value.to(partition.master.device, copy=True) if isinstance(value, Tensor) else value
        optimizer = self.zero.optimizer_of(partition)
        library = type(optimizer).__module__.partition(".")[0]
        if library == "deepspeed":
            return int(value)
        if library != "torch" and not isinstance(value, Tensor):
            return value
        group = optimizer.param_groups[partition.group]
        on_device = group.get("fused") or group.get("capturable")
        return torch.tensor(float(value), dtype=torch.float32, device=partition.master.device if on_device else "cpu")

    @torch.no_grad()
    def load_extra_state(self, extra_state: dict[str, Any]) -> None:
        for name, buffer in self.trained_buffers().items():
            buffer.copy_(extra_state["buffers"].get(name, buffer))
        self.zero.load_loss_scale_state(extra_state["loss_scaler"])

    # Whole tensors, on the CPU. A rank that passes keep=False takes part in the collectives, and gets nothing.

    @torch.no_grad()
    def gather_master_weights(self, keep: bool) -> dict[str, Tensor]:
        """The trained parameters in fp32, and the `tensors_without_masters`."""
        weights = {name: torch.zeros(shape) for name, shape in self.shapes.items()} if keep else {}
        pieces_by_rank = self.dist.all_gather_object([shard.pieces for shard in self.shards])
        for rank, pieces_by_shard in enumerate(pieces_by_rank):
            for shard_index, pieces in enumerate(pieces_by_shard):
                if not pieces:
                    continue
                flat = self.broadcast_master(rank, shard_index, max(piece.offset + piece.length for piece in pieces))
                if keep:
                    for name, start, offset, length in pieces:
                        weights[name].view(-1)[start : start + length] = flat[offset : offset + length]

        for alias, parameter in self.model.named_parameters(remove_duplicate=False):  # tied weights have several names
            if self.names[parameter] in weights:
                weights[alias] = weights[self.names[parameter]]
        others = self.tensors_without_masters()
        return weights | others if keep else {}

    def broadcast_master(self, rank: int, shard_index: int, length: int) -> Tensor:
        flat = torch.empty(length)
        if rank == self.dist.rank:
            partition = self.shards[shard_index].partition
            with self.zero.swapped_in(partition):
                flat.copy_(partition.master[:length])
        if self.dist.world_size > 1:
            torch.distributed.broadcast(flat, rank, group=self.dist.host_group)
        return flat

    @torch.no_grad()
    def gather_working_weights(self, keep: bool) -> dict[str, Tensor]:
        """The model's whole state dict, in the working precision."""
        return self.gather_to_cpu(self.model.state_dict(keep_vars=True), keep)

    def gather_to_cpu(self, tensors: Mapping[str, Tensor], keep: bool) -> dict[str, Tensor]:
        """Under ZeRO-3, only one tensor at a time is gathered on the GPU."""
        # Tied names get one copy, which is how Transformers knows to save it once.
        distinct = {id(tensor): tensor for tensor in tensors.values()}
        copies = {}
        with self.zero.all_parameters_partitioned():
            for key, tensor in distinct.items():
                with deepspeed.zero.GatheredParameters([tensor]) if is_sharded(tensor) else nullcontext():
                    if keep:
                        copies[key] = tensor.detach().to("cpu", copy=True).contiguous()
        return {name: copies[id(tensor)] for name, tensor in tensors.items()} if keep else {}
