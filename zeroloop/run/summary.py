"""The few lines that say what is about to run, and which fast paths are on."""

from collections import defaultdict

import torch

from zeroloop.config import Settings, print_rank0
from zeroloop.config.units import GIB
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.memory.planning import MicroBatchPlan
from zeroloop.model import lora_targets
from zeroloop.model.log_prob_model import LogProbModel
from zeroloop.run.schedule import Schedule


def print_summary(
    model: LogProbModel,
    plan: MicroBatchPlan,
    settings: Settings,
    schedule: Schedule,
    train_dataset: TokenizedDataset,
    eval_dataset: TokenizedDataset | None,
) -> None:
    shape = model.shape
    method = f"LoRA of rank {settings.lora_rank}" if settings.finetuning_type == "lora" else "full"
    eval_rows = len(eval_dataset) if eval_dataset else 0
    paths_on, paths_off = describe_fast_paths(model, plan)
    lines = {
        "model": f"{settings.model_name_or_path}, {describe_precision(settings)}",
        "trained": f"{shape.trained:,} of {shape.parameters:,} parameters ({method})",
        "adapted": describe_adapters(model, settings),
        "data": f"{len(train_dataset):,} rows, {train_dataset.lengths.sum():,} tokens; {eval_rows:,} rows held out",
        "steps": (
            f"{schedule.total_steps:,}, each of {schedule.global_batch_size} rows; "
            f"peak learning rate {settings.learning_rate:g}"
        ),
        "ranks": describe_ranks(model.dist.device, plan, settings),
        "memory": describe_memory(plan, shape.layers),
        "fast": paths_on,
        "without": paths_off,
        "output": str(settings.output_dir),
    }
    print_rank0("\n".join(f"{name:8} {text}" for name, text in lines.items() if text))


def describe_adapters(model: LogProbModel, settings: Settings) -> str:
    text = lora_targets.describe(model.base)
    if text and settings.peft_lora_targets:
        text += " (PEFT's own choice, under peft_lora_targets)"
    return text


def describe_precision(settings: Settings) -> str:
    text: str = settings.precision
    if settings.quantization_bit:
        text += " over 4-bit weights"
    if settings.optimizer_precision == "bf16":
        text += ", with bf16 optimizer state"
    return text


def describe_ranks(device: torch.device, plan: MicroBatchPlan, settings: Settings) -> str:
    layout = plan.layout
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    text = f"{layout.world_size} x {device_name}, ZeRO-{layout.stage}"
    offloaded = {"optimizer": layout.offload_optimizer, "weights": layout.offload_parameters}
    if any(offloaded.values()):
        text += f", {' and '.join(name for name, is_offloaded in offloaded.items() if is_offloaded)} offloaded"
    if not settings.deepspeed:
        text += " (chosen to fit)"
    return text


def describe_memory(plan: MicroBatchPlan, layers: int) -> str:
    text = (
        f"about {plan.peak_bytes / GIB:.1f} GiB, bounded by micro_batch_tokens = {plan.max_tokens:,} "
        f"and not by the batch size; {plan.memory.recomputed_layers} of {layers} layers recomputed"
    )
    if plan.memory.offload_inputs:
        text += ", inputs on the host"
    return text


def describe_fast_paths(model: LogProbModel, plan: MicroBatchPlan) -> tuple[str, str]:
    """Those that are on; and those that are off, grouped by their reason."""
    why_not = model.why_not
    reasons = {
        "sequence packing": why_not.packing and f"rows are padded, as {why_not.packing}",
        "fused layers, flat parameters": why_not.fused_layers,
        "kernels": why_not.kernels,
        "CUDA graphs": plan.why_no_cuda_graphs,
    }
    if model.blocks and model.blocks.kinds:
        reasons[f"fused blocks ({', '.join(model.blocks.kinds)})"] = None
        reasons["fused layers"] = reasons.pop("fused layers, flat parameters")
    for name, reason in (("fused blocks", why_not.fused_blocks), ("delta net kernels", why_not.delta_net_kernels)):
        if reason:
            reasons[name] = reason
    if model.dist.device.type == "cuda":
        reasons["step without host sync"] = why_not.async_step

    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name)
    paths_on = names_by_reason.pop(None, [])
    paths_off = [f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items()]
    return ", ".join(paths_on), "; ".join(paths_off)
