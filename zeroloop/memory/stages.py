"""Choosing among the files in ds_configs/, for a run that names no DeepSpeed config."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from zeroloop.config import Settings
from zeroloop.config.ds_config import DsConfig, offloads, read_ds_config, zero_stage
from zeroloop.config.project import SHIPPED_PROJECT
from zeroloop.memory import estimate, search
from zeroloop.memory.device import has_unified_memory
from zeroloop.memory.estimate import TrainingLayout
from zeroloop.memory.measurement import measured_shape
from zeroloop.memory.search import Machine, RowLengths
from zeroloop.model.fusable import expects_fused_layers
from zeroloop.model.inspection import ModelShape

FASTEST_FIRST = ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")


@dataclass(frozen=True)
class FitProblem:
    """A job and the hardware that it must fit."""

    shape: ModelShape
    settings: Settings
    fused: bool  # whether the fused layers will apply
    longest_row: int
    world_size: int
    budget: float  # bytes of one GPU
    unified_memory: bool = False

    def layout(self, ds_config: DsConfig) -> TrainingLayout:
        return TrainingLayout.of(ds_config, self.settings, self.world_size, self.fused, self.shape)

    @classmethod
    def on_device(
        cls,
        model_config: PreTrainedConfig,
        settings: Settings,
        longest_row: int,
        world_size: int,
        device: torch.device,
        budget: float,
    ) -> "FitProblem":
        return cls(
            shape=measured_shape(model_config, settings, longest_row),
            settings=settings,
            fused=expects_fused_layers(model_config, settings),
            longest_row=longest_row,
            world_size=world_size,
            budget=budget if device.type == "cuda" else math.inf,  # a CPU has nowhere to offload to
            unified_memory=has_unified_memory(device),
        )


def ds_config_files(folder: Path | None = None) -> list[Path]:
    """The candidates, fastest first. Where `folder` lacks one, the file that ships with zeroloop stands in."""
    files = []
    for name in FASTEST_FIRST:
        shipped = SHIPPED_PROJECT / "ds_configs" / f"{name}.json"
        files.append(folder / shipped.name if folder and (folder / shipped.name).is_file() else shipped)
    return files


def first_that_fits(files: list[Path], problem: FitProblem) -> Path:
    """The first file under which the longest row fits in memory, or else the last one that can help at all."""
    configs = {file: read_ds_config(str(file)) for file in files}
    candidates = [file for file in files if can_help(configs[file], problem)] or files[:1]
    return next((file for file in candidates if fits(configs[file], problem)), candidates[-1])


def can_help(ds_config: DsConfig, problem: FitProblem) -> bool:
    """Whether the config works with these settings, and can save memory on this hardware."""
    stage = zero_stage(ds_config)
    if stage == 3 and estimate.loading_bytes(problem.shape, problem.layout(ds_config)) > problem.budget:
        return False
    if offloads(ds_config, "optimizer"):
        return problem.settings.optimizer_precision != "bf16" and not problem.unified_memory
    return stage <= 1 or problem.world_size > 1  # one rank has nobody to shard with


def fits(ds_config: DsConfig, problem: FitProblem) -> bool:
    layout = problem.layout(ds_config)
    one_row = RowLengths(problem.longest_row, problem.longest_row, problem.longest_row)
    machine = Machine(unified_memory=problem.unified_memory)
    plan = search.fit(problem.shape, layout, problem.settings, problem.budget, one_row, machine)
    return estimate.peak_bytes(problem.shape, layout, plan) <= search.usable(problem.budget, layout)
