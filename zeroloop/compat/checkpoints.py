"""The released `Shards` and `Checkpoint`, as facades of `zeroloop.checkpointing`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from zeroloop.checkpointing import shards as current_shards
from zeroloop.checkpointing import verification
from zeroloop.checkpointing.manifest import write_manifest
from zeroloop.checkpointing.replication import copy_file, mirrored_files
from zeroloop.checkpointing.saved import SavedCheckpoint, checkpoints_on_any_node, local_checkpoints
from zeroloop.checkpointing.sealing import seal
from zeroloop.checkpointing.shard_index import Piece
from zeroloop.compat.aliases import alias
from zeroloop.compat.run import Run
from zeroloop.ds_internals.zero_state import Span, ZeroState


class Shard(current_shards.Shard):
    number = alias("partition.index")
    master = alias("partition.master")
    group = alias("partition.group")


class ZeroStateAndOptimizer(ZeroState):
    """The released `Shards.zero` was DeepSpeed's optimizer itself, so any other attribute is read from that."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.zero, name)


class Shards(current_shards.Shards):
    stage3 = alias("zero.is_stage3")
    on_nvme = alias("zero.on_nvme")
    optimizer = alias("zero.optimizer_name")
    without_frozen_weights = alias("zero.without_working_weights")
    keeping_hyperparameters = alias("zero.keeping_hyperparameters")
    extras = current_shards.Shards.extra_state
    buffers = current_shards.Shards.trained_buffers
    fill = current_shards.Shards.load_by_name
    beside_the_masters = current_shards.Shards.tensors_without_masters
    describe = current_shards.Shards.finish_saving
    gathered = current_shards.Shards.gather_to_cpu

    def __init__(self, engine: Any, run: Run) -> None:
        super().__init__(engine, engine.module.model, engine.module.flat_views, run.dist)
        self.engine = engine
        self.run = run
        self.zero = ZeroStateAndOptimizer(engine)
        self.shards = [Shard(*shard) for shard in self.shards]

    def spans(self) -> Iterator[tuple[torch.Tensor, int, list[Span]]]:
        for partition in self.zero.partitions:
            yield partition.master, partition.group, partition.spans

    def cut(self, parameter: torch.nn.Parameter, first: int, offset: int, count: int) -> Iterator[Piece]:
        return self.pieces_in(Span(parameter, first, offset, count))

    def resident(self, shard: Shard) -> AbstractContextManager[Any]:
        return self.zero.swapped_in(shard.partition)

    def save_swapped(self, shard: Shard, draft: Path) -> Path:
        return self.save_nvme_partition(shard.partition, draft)

    def place_scalar(self, name: str, value: Any, shard: Shard) -> Any:
        return self.copy_scalar(name, value, shard.partition)

    def finish_loading(self, extras: dict[str, Any]) -> None:
        self.load_extra_state(extras)
        self.zero.refresh_working_weights()

    def master_weights(self) -> dict[str, torch.Tensor]:
        self.run.current.check_usable(self)
        return self.gather_master_weights(self.run.keeps_folder)

    def working_weights(self) -> dict[str, torch.Tensor]:
        self.run.current.check_usable(self)
        return self.gather_working_weights(self.run.keeps_folder)


class Checkpoint(SavedCheckpoint):
    fault = SavedCheckpoint.file_fault

    @classmethod
    def all_in(cls, place: Path) -> list["Checkpoint"]:
        return [cls(checkpoint.path) for checkpoint in local_checkpoints(place)]

    @classmethod
    def on_any_node(cls, run: Run) -> list["Checkpoint"]:
        return [cls(checkpoint.path) for checkpoint in checkpoints_on_any_node(run.lifecycle.folder)]

    def differences(self, run: Run) -> list[str]:
        return run.current.differences_from(self.manifest)

    def seal(self, shards: Shards, step: int) -> None:
        run = shards.run.current
        self.manifest = seal(self.path, shards, run.folder, run.manifest_fields(step, shards))

    def verify(self, shards: Shards) -> str | None:
        run = shards.run.current
        return verification.verify(self, shards, run.folder, run.why_not_resume_from)

    def fits(self, shards: Shards) -> bool:
        return shards.has_layout_of(self.manifest)

    def mirrored(self) -> list[str]:
        return mirrored_files(self.manifest)

    def write_manifest(self) -> None:
        write_manifest(self.path, self.manifest)

    def send(self, run: Run, name: str, sender: int, receivers: set[int]) -> None:
        copy_file(self, name, sender, receivers, run.lifecycle.folder)

    def explain_loss(self, run: Run, lost: list[tuple[int, str, str]]) -> str:
        faults = [verification.FileFault(*fault) for fault in lost]
        verification.refuse_if_on_other_nodes(self, faults, run.dist)
        return verification.describe_lost_files(self, faults, run.dist)

    def check_parameters(self, shards: Shards) -> None:
        verification.check_same_parameters(self, shards)
