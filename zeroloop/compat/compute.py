"""The released `zeroloop.compute`, which is now `zeroloop.model`, `zeroloop.memory` and `zeroloop.fast`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft import PeftModel
from torch import Tensor, nn

from zeroloop.compat.aliases import alias
from zeroloop.compat.ds_config import released_ds_config
from zeroloop.compat.operations import Operations
from zeroloop.compat.run import Run
from zeroloop.config.ds_config import DsConfig, zero_stage
from zeroloop.config.project import has_fast_package
from zeroloop.dataset import collation
from zeroloop.ds_internals.parameters import full_shape
from zeroloop.memory import planning, stages
from zeroloop.memory.device import configure_allocator
from zeroloop.memory.optimizer_groups import split_large_groups
from zeroloop.memory.trial import try_heaviest_micro_batch
from zeroloop.model import row_losses, sample_answers
from zeroloop.model.attention import Packing
from zeroloop.model.checks import check_adapter_holds_trained_weights
from zeroloop.model.device import DTYPES, choose_common_precision, measure_flops
from zeroloop.model.inspection import count_flops
from zeroloop.model.loading import (
    auto_class,
    explain_failure,
    four_bits,
    from_pretrained,
    frozen_parts,
    gather_experts_together,
    keep_4bit_weights_trainable,
    load_processor,
    random_model,
    takes_images,
)
from zeroloop.model.log_prob_model import LogProbModel, LogProbOutput
from zeroloop.model.optimizers import check_elementwise
from zeroloop.model.router_loss import summed_router_loss
from zeroloop.model.saving import forget_unused_renamings
from zeroloop.run.summary import print_summary

__all__ = [
    "DTYPES",
    "Batch",
    "Model",
    "Output",
    "auto_class",
    "choose_ds_config",
    "explain_failure",
    "four_bits",
    "from_pretrained",
    "frozen_parts",
    "gather_experts_together",
    "load_processor",
    "prepare",
    "random_model",
    "show_answers",
    "takes_images",
    "write_losses",
]

RENAMED_FIELDS = {"boundaries": "cu_seqlens", "trained": "target_positions", "sequence": "sequence_ids"}


class Output(NamedTuple):
    log_probs: Tensor
    router_loss: Tensor


@dataclass
class Batch:
    input_ids: Tensor
    position_ids: Tensor
    boundaries: Tensor
    trained: Tensor
    targets: Tensor
    sequence: Tensor
    columns: dict[str, Tensor]
    lengths: list[int]
    filler: bool = False
    images: dict[str, Tensor] = field(default_factory=dict)

    weight = collation.Batch.weight

    @classmethod
    def of(cls, sequences: Sequence[Mapping[str, Any]], filler: bool = False) -> "Batch":
        return cls(**released_fields(collation.collate(sequences, filler)))

    def to(self, device: torch.device) -> "Batch":
        return Batch(**released_fields(current_batch(self).to(device)))


def released_fields(batch: collation.Batch) -> dict[str, Any]:
    return {name: getattr(batch, RENAMED_FIELDS.get(name, name)) for name in Batch.__dataclass_fields__}


def current_batch(batch: Batch | collation.Batch) -> collation.Batch:
    if isinstance(batch, collation.Batch):
        return batch
    return collation.Batch(
        **{RENAMED_FIELDS.get(name, name): getattr(batch, name) for name in Batch.__dataclass_fields__}
    )


class Model(LogProbModel):
    device = alias("dist.device")
    flats = alias("flat_parameters")
    routed = alias("has_router_loss")
    no_packing = alias("why_not.packing")
    no_fusing = alias("why_not.fused_layers")
    no_kernels = alias("why_not.kernels")
    agreed = alias("dist.first_not_none")

    def __init__(self, model: Any, optimizer: torch.optim.Optimizer, run: Run) -> None:
        super().__init__(model, run.settings, run.dist, sharded=zero_stage(run.ds_config) == 3)
        if isinstance(model, PeftModel):
            check_adapter_holds_trained_weights(model)
        keep_4bit_weights_trainable(model)
        forget_unused_renamings(self.base)
        self.peak_flops = measure_flops(run.device, self.base.dtype)
        self.uses_fast_paths = run.settings.fast_paths and has_fast_package()
        if self.uses_fast_paths:
            from zeroloop import fast

            fast.fuse_layers(self, optimizer, run.total_tokens)
        check_elementwise(optimizer)
        if not self.sharded:
            split_large_groups(optimizer)
        run.model = self

    def start(self, images: bool = True) -> None:
        self.finish_setup(images)
        if self.uses_fast_paths:
            from zeroloop import fast

            fast.speed_up_vision_tower(self)

    def forward(self, batch: Batch | collation.Batch) -> Output:  # type: ignore[override]
        output = super().forward(current_batch(batch))
        return Output(output.log_probs, output.router_loss)

    def mismatch(self) -> str | None:
        return self.probe_current_path(backward=False)

    def decode(self, batch: Batch, packing: Packing) -> tuple[Tensor, Any]:
        return self.packed_hidden_states(current_batch(batch), packing)

    def padded(self, batch: Batch) -> tuple[Tensor, Any]:
        logits, _, router_logits = self.padded_logits(current_batch(batch))
        return -F.cross_entropy(logits.float(), batch.targets, reduction="none"), router_logits

    def options(self, batch: Batch, input_ids: Tensor) -> dict[str, Any]:
        return self.extra_inputs(current_batch(batch), input_ids)

    def router_loss(self, router_logits: Sequence[Tensor], starts: Sequence[int], batch: Batch) -> Tensor:
        return summed_router_loss(self.base, router_logits, starts, current_batch(batch))

    @property
    def operations(self) -> Operations:
        return Operations(self)

    @property
    def names(self) -> dict[nn.Parameter, str]:
        return {parameter: name for name, parameter in self.model.named_parameters()}

    def members(self, parameter: nn.Parameter) -> list[tuple[str, int, tuple[int, ...]]]:
        names = self.names
        views = self.flat_views.get(parameter, [(parameter, 0)])
        return [(names[member], offset, tuple(full_shape(member))) for member, offset in views]

    def flops(self, batch: Batch) -> float:
        return count_flops(self.shape, batch.lengths, len(batch.targets))


def choose_ds_config(run: Run, model_config: Any, rows: Any) -> DsConfig:
    settings = run.settings
    budget = run.current.memory_budget
    settings.precision = choose_common_precision(settings.precision, run.dist)
    configure_allocator(run.device, budget, settings)
    if settings.deepspeed:
        return released_ds_config(settings.deepspeed, settings)
    problem = stages.FitProblem.on_device(
        model_config, settings, int(rows.lengths.max()), run.ranks, run.device, budget
    )
    return released_ds_config(str(stages.first_that_fits(stages.ds_config_files(), problem)), settings)


def prepare(engine: Any, run: Run, rows: Any, held_out: Any) -> None:
    model: Model = engine.module
    settings = run.settings
    if model.uses_fast_paths:
        from zeroloop import fast

        fast.speed_up_step(engine, settings)
    model.start(images=rows.has_images or bool(held_out and held_out.has_images))

    schedule = run.current.schedule
    budget = run.current.memory_budget
    plan = planning.plan_micro_batches(
        model, settings, run.ds_config, rows, held_out, schedule.global_batch_size, budget
    )
    model.apply_plan(plan.memory)
    settings.micro_batch_tokens = plan.max_tokens
    run.padded = plan.padded
    print_summary(model, plan, settings, schedule, rows, held_out)
    if run.device.type == "cuda":
        try_heaviest_micro_batch(engine, rows, plan)


def show_answers(run: Run, tokenizer: Any, held_out: Any) -> None:
    if run.settings.show_answers and run.rank == 0:
        sample_answers.show_answers(run.settings, run.folder, tokenizer, held_out)


def write_losses(settings: Any, rows: Any, summed_loss: Callable[[Output, Batch], Tensor]) -> None:
    def released_loss(output: LogProbOutput, batch: collation.Batch) -> Tensor:
        return summed_loss(Output(output.log_probs, output.router_loss), Batch(**released_fields(batch)))

    row_losses.write_losses(settings, rows, released_loss)
