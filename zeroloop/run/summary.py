"""The few lines that say what is about to run, and which fast paths apply."""

from typing import Any

import torch

from zeroloop.config.messages import print_rank0
from zeroloop.memory.estimate import GIB, MemoryPlan, TrainingLayout
from zeroloop.model.device import Job
from zeroloop.model.log_prob_model import LogProbModel


def summarise(
    model: LogProbModel,
    run: Job,
    rows: Any,
    held_out: Any,
    layout: TrainingLayout,
    plan: MemoryPlan,
    why_not: dict[str, Any],
    peak: float,
) -> None:
    """`why_not` has the fast paths that the model does not decide on, each with None or the reason why it is off."""
    settings, shape = run.settings, model.shape
    method = f"LoRA of rank {settings.lora_rank}" if settings.finetuning_type == "lora" else "full"
    precision = settings.precision + " over 4-bit weights" * layout.quantised
    precision += ", with bf16 optimizer state" * (settings.optimizer_precision == "bf16")
    device = torch.cuda.get_device_name(run.device) if run.device.type == "cuda" else "CPU"
    offloaded = ["optimizer"] * layout.offload_optimizer + ["weights"] * layout.offload_parameters
    recomputed = f"{plan.recomputed} of {shape.layers} layers recomputed" + ", inputs on the host" * plan.offload
    lines = {
        "model": f"{settings.model_name_or_path}, {precision}",
        "trained": f"{shape.trained:,} of {shape.parameters:,} parameters ({method})",
        "data": f"{len(rows):,} rows, {rows.lengths.sum():,} tokens; {len(held_out or ()):,} rows held out",
        "steps": f"{run.total_steps:,}, each of {settings.global_batch_size} rows; "
        f"peak rate {settings.learning_rate:g}",
        "ranks": f"{run.ranks} x {device}, ZeRO-{layout.stage}"
        + (f", {' and '.join(offloaded)} offloaded" if offloaded else "")
        + ("" if settings.deepspeed else " (chosen to fit)"),
        "memory": f"about {peak / GIB:.1f} GiB, bounded by micro_batch_tokens = {settings.micro_batch_tokens:,} "
        f"and not by the batch size; {recomputed}",
    }
    paths = {
        "rows end to end": model.no_packing and f"rows are padded, as {model.no_packing}",
        "fused layers, flat parameters": model.no_fusing,
        "kernels": model.no_kernels,
        **why_not,
    }
    lines["fast"] = ", ".join(name for name, reason in paths.items() if not reason)
    lines["without"] = "; ".join(
        f"{', '.join(name for name in paths if paths[name] == reason)} ({reason})"
        for reason in dict.fromkeys(filter(None, paths.values()))
    )
    lines["output"] = str(settings.output_dir)
    print_rank0("\n".join(f"{name:8} {text}" for name, text in lines.items() if text))
