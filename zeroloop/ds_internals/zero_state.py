"""One view of a live engine's master weights and optimizer state, whatever the ZeRO stage.

Every stage gives a rank a few flat tensors of master weights, each with optimizer state of the same length. The stages
differ in what they call these partitions, and in how they cut parameters into them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn

from zeroloop.ds_internals.stage3 import local_shard, members_of

OptimizerState = dict[str, Any]  # for Adam: exp_avg and exp_avg_sq, as long as the partition, and step
KeyPath = list[str | int]  # the keys that lead to a value in a saved file

LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
CURRENT_SETTINGS = ("clip_grad", "loss_scaler", "dynamic_loss_scale", "overflow")


class Span(NamedTuple):
    """Elements `start` to `start + length` of the flattened `parameter` lie in a partition from `offset`.

    The range may reach past either end of the parameter, or miss it altogether.
    """

    parameter: nn.Parameter
    start: int
    offset: int
    length: int


@dataclass
class Partition:
    index: int
    master: Tensor  # flat
    group: int  # the optimizer's parameter group
    spans: list[Span]


class ZeroState:
    def __init__(self, engine: DeepSpeedEngine) -> None:
        self.engine = engine
        self.zero = engine.optimizer  # DeepSpeed's wrapper of the torch optimizer
        self.rank: int = engine.global_rank
        self.is_stage3: bool = engine.zero_optimization_stage() == 3
        self.on_nvme: bool = engine.zero_nvme_offload_optimizer()
        self.optimizer_name = type(self.zero.optimizer).__name__
        self.partitions = list(self.stage3_partitions() if self.is_stage3 else self.stage12_partitions())

    def stage3_partitions(self) -> Iterator[Partition]:
        """Every rank holds an equal slice of every parameter."""
        zero = self.zero
        for index, parameters in enumerate(zero.fp16_groups):
            spans = []
            for parameter in parameters:
                _, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
                for member, member_offset in members_of(parameter):
                    length = len(local_shard(member))
                    spans.append(Span(member, self.rank * length, offset + member_offset, length))
            yield Partition(index, zero.fp32_partitioned_groups_flat[index], zero.sub_group_to_group_id[index], spans)

    def stage12_partitions(self) -> Iterator[Partition]:
        """A group's working weights are views of one flat tensor, which is cut evenly between the ranks."""
        zero = self.zero
        if hasattr(zero, "bf16_groups"):
            groups = zip(zero.bf16_groups, zero.bf16_groups_flat, zero.fp32_groups_flat_partition, strict=True)
        else:
            groups = zip(zero.bit16_groups, zero.bit16_groups_flat, zero.single_partition_of_fp32_groups, strict=True)
        for index, (parameters, flat, master) in enumerate(groups):
            length = master.numel()
            start = flat.storage_offset() + self.rank * length
            spans = [Span(parameter, start - parameter.storage_offset(), 0, length) for parameter in parameters]
            yield Partition(index, master, index, spans)

    def layout_facts(self) -> list[object]:
        """What must be equal, besides the partitions, for `load_checkpoint` to work. Manifests hold their digest."""
        return [
            type(self.zero).__name__,
            self.engine.zero_optimization_stage(),
            self.optimizer_name,
            deepspeed.__version__,
            self.engine.fp16_enabled(),
            self.engine.bfloat16_enabled(),
            self.on_nvme,
            *((group.get("fused"), group.get("capturable")) for group in self.zero.optimizer.param_groups),
        ]

    def optimizer_of(self, partition: Partition) -> torch.optim.Optimizer:
        return self.zero._sub_group_optimizer(partition.index) if self.is_stage3 else self.zero.optimizer

    @contextmanager
    def swapped_in(self, partition: Partition) -> Iterator[OptimizerState]:
        """Its optimizer state. Under NVMe offload, that and its master weights are in memory only inside this block."""
        on_nvme = self.is_stage3 and self.zero._swappable_optimizer_subgroup(partition.index)
        if on_nvme:
            self.zero._optimizer_states_and_gradient_swap_in(partition.index)
        yield self.optimizer_of(partition).state[partition.master]
        if on_nvme:
            self.zero._optimizer_states_and_gradient_swap_out(partition.index)

    @contextmanager
    def all_parameters_partitioned(self) -> Iterator[None]:
        """ZeRO-3 keeps small parameters gathered. This releases them, and gathers them afresh afterwards."""
        if self.is_stage3:
            self.zero.checkpoint_event_prologue()
        yield
        if self.is_stage3:
            self.zero.checkpoint_event_epilogue()

    # Saving

    @property
    def writes_default_format(self) -> bool:
        engine = self.engine
        default_writer = getattr(engine.checkpoint_engine, "zipfile_serialization", False)
        return default_writer and not engine.zero_elastic_checkpoint() and not engine.load_universal_checkpoint()

    @property
    def writes_model_file(self) -> bool:
        """Whether this rank writes a model_states file, which holds the client state."""
        return self.is_stage3 or self.rank == 0

    @contextmanager
    def without_working_weights(self) -> Iterator[None]:
        """Keep them out of `save_checkpoint`: trained ones follow from the masters, frozen ones from the base model.

        DeepSpeed's exclude_frozen_parameters still saves a tied frozen head, and the state of 4-bit weights.
        """
        engine = self.engine
        engine.module_state_dict = lambda *args, **kwargs: {}
        # DeepSpeed would copy its NVMe swap files, which a fresh engine ignores, and then silently diverges.
        engine.zero_nvme_offload_optimizer = lambda: False
        engine.save_non_zero_checkpoint = self.writes_model_file  # even under use_node_local_storage
        try:
            yield
        finally:
            del engine.module_state_dict, engine.zero_nvme_offload_optimizer

    def model_file(self, checkpoint: Path) -> Path:
        return Path(self.engine._get_ckpt_name(str(checkpoint.parent), checkpoint.name))

    def optimizer_file(self, checkpoint: Path) -> Path:
        return Path(self.engine._get_zero_ckpt_name(str(checkpoint.parent), checkpoint.name))

    def saved_weights_keys(self, partition: Partition) -> KeyPath:
        name = "fp32_flat_groups" if self.is_stage3 else "single_partition_of_fp32_groups"
        return ["optimizer_state_dict", name, partition.index]

    def saved_state_keys(self, partition: Partition) -> KeyPath:
        name = "optimizer_state_dict" if self.is_stage3 else "base_optimizer_state"
        return ["optimizer_state_dict", name, "state", partition.index]

    def loss_scale_state(self) -> dict[str, float]:
        """fp16's dynamic loss scale. Empty if there is none."""
        scaler = getattr(self.zero, "loss_scaler", None)
        if not getattr(scaler, "dynamic", False):
            return {}
        return {name: getattr(scaler, name) for name in LOSS_SCALE_FIELDS}

    # Loading

    def load_loss_scale_state(self, state: dict[str, float]) -> None:
        if self.loss_scale_state():
            vars(self.zero.loss_scaler).update(state)

    @contextmanager
    def keeping_hyperparameters(self) -> Iterator[None]:
        """`load_checkpoint` would overwrite the current weight decay, betas, clipping and loss scaler by saved ones."""
        zero = self.zero
        groups = [{key: value for key, value in group.items() if key != "params"} for group in zero.param_groups]
        attributes = {name: getattr(zero, name) for name in CURRENT_SETTINGS if hasattr(zero, name)}
        yield
        for group, options in zip(zero.param_groups, groups, strict=True):
            group.update(options)
        for name, value in attributes.items():
            setattr(zero, name, value)

    def master_weights_changed(self, partition: Partition) -> None:
        """Call it inside `swapped_in`. ZeRO-3 copies master weights to working weights one partition at a time."""
        if self.is_stage3:
            self.zero._reassign_or_swap_out_partitioned_parameters(partition.index)

    def refresh_working_weights(self) -> None:
        """Make the working weights follow the master weights, as the end of a step does."""
        if self.is_stage3:
            self.zero.checkpoint_event_prologue()
            self.zero.checkpoint_event_epilogue()
        else:
            self.zero.update_lp_params()
