"""Memory, traffic, time and cost under each ZeRO config, from the model's config alone."""

import math
from collections.abc import Sequence
from typing import Any

import psutil
import torch

from zeroloop.config import Settings, UserError, print_rank0, read_settings
from zeroloop.config.ds_config import check_settings_work_with, read_ds_config
from zeroloop.config.units import GIB
from zeroloop.config.verbosity import silence_libraries
from zeroloop.memory import stages
from zeroloop.model.device import DTYPES, choose_precision, measure_flops
from zeroloop.model.generation import load_config
from zeroloop.model.inspection import planned_shape, why_not_fusable
from zeroloop.model.loading import explain_failure
from zeroloop.run.schedule import requested_batch_size
from zeroloop.tools import cost_model as costs
from zeroloop.tools import project
from zeroloop.tools.cost_model import Cost, Machine, Work
from zeroloop.tools.flags import Parser

USUAL_TOKENS = 1024


def main(arguments: Sequence[str]) -> None:
    options, rest = parser().parse_known_args(arguments)
    settings = read_settings(project.script().Settings, [*rest, "--dataset", "unread"])
    silence_libraries()
    machine = machine_of(options, settings)
    work = work_of(options, settings, machine)
    configs = {file.stem: read_ds_config(str(file)) for file in stages.ds_config_files(project.root() / "ds_configs")}
    configs |= {settings.deepspeed: read_ds_config(settings.deepspeed)} if settings.deepspeed else {}
    found = {}
    for name, ds_config in configs.items():
        try:
            check_settings_work_with(ds_config, settings)
            found[name] = costs.estimate(ds_config, work, machine)
        except UserError:  # these settings rule it out
            if name in ("zero1", settings.deepspeed):
                raise
    steps = settings.max_steps or math.ceil(settings.num_train_epochs * math.ceil((options.rows or 0) / work.rows))
    print_rank0(
        "\n\n".join([heading(work, machine, steps), table(found, steps, options), advice(found, work, machine)])
    )


def parser() -> Parser:
    flags = Parser("plan", f"{__doc__} It also takes a recipe and train.py's flags, and reads no data.")
    flags.add_number("--row_tokens", int, 1, None, f"Tokens in a row. Default: cutoff_len, or else {USUAL_TOKENS}.")
    flags.add_number("--trained_tokens", int, 1, None, "Of those, the ones in answers. Default: all.")
    flags.add_number("--rows", int, 1, None, "Rows in the dataset, for the whole run's time.")
    flags.add_number("--gpus", int, 1, None, "On each node. Default: those here; 1 on a described machine.")
    flags.add_number("--nodes", int, 1, 1, "Nodes.")
    flags.add_number("--gpu_memory_gib", float, 1, None, "Of one GPU. With this, the machine is a described one.")
    flags.add_number("--host_memory_gib", float, 1, None, "Of one node.")
    flags.add_argument("--unified", action="store_true", help="The GPU and the host share their memory.")
    flags.add_number("--tflops", float, 0.001, None, "One GPU's rate, as `doctor` prints it. Default: measured here.")
    flags.add_number("--link_gbps", float, 0.001, 100, "Gigabits a second over the slowest link between ranks.")
    flags.add_number("--price_per_hour", float, 0, None, "Of all the nodes together.")
    return flags


def machine_of(options: Any, settings: Any) -> Machine:
    """The one that the flags describe, or this one. Resolves the precision."""
    gpus, gpu, unified = 1, (options.gpu_memory_gib or 0) * GIB, options.unified
    host, flops = (options.host_memory_gib or 0) * GIB or None, (options.tflops or 0) * 1e12 or None
    if gpu:
        settings.precision = "bf16" if settings.precision == "auto" else settings.precision
    elif torch.cuda.is_available():
        device = torch.device("cuda", 0)
        settings.precision, card = choose_precision(settings.precision, device), torch.cuda.get_device_properties(0)
        gpus, gpu, unified = torch.cuda.device_count(), card.total_memory, unified or bool(card.is_integrated)
        host, flops = host or psutil.virtual_memory().total, flops or measure_flops(device, DTYPES[settings.precision])
    else:
        raise UserError("This machine shows no GPU. Describe one, as with --gpus 2 --gpu_memory_gib 80 --tflops 700.")
    return Machine(options.gpus or gpus, options.nodes, gpu, host, unified, flops, options.link_gbps * 1e9 / 8)


def work_of(options: Any, settings: Settings, machine: Machine) -> Work:
    config = load_config(settings.model_name_or_path, settings)
    with explain_failure(settings.model_name_or_path, "config"):
        shape = planned_shape(config, settings)
    rows = requested_batch_size(settings, machine.ranks)
    tokens = options.row_tokens or settings.cutoff_len or USUAL_TOKENS
    if (options.trained_tokens or 0) > tokens:
        raise UserError(f"--trained_tokens is {options.trained_tokens}, but a row has {tokens}. Raise --row_tokens.")
    fusable = settings.fast_paths and not why_not_fusable(config)
    return Work(shape, settings, fusable, rows, tokens, options.trained_tokens or tokens)


def heading(work: Work, machine: Machine, steps: int) -> str:
    settings, shape = work.settings, work.shape
    hardware = (
        f"{machine.nodes} x {machine.gpus} GPUs of {machine.gpu_bytes / GIB:.0f} GiB" + ", unified" * machine.unified
    )
    hardware += f", {machine.flops / 1e12:.0f} TFLOP/s" if machine.flops else ""
    hardware += f", linked at {machine.link_bytes * 8 / 1e9:g} Gbit/s" if machine.ranks > 1 else ""
    lines = {
        "model": f"{settings.model_name_or_path}, {settings.precision}"
        + " over 4-bit weights" * bool(settings.quantization_bit),
        "trained": f"{shape.trained:,} of {shape.parameters:,} parameters ({settings.finetuning_type})",
        "steps": f"{f'{steps:,}' if steps else 'each'} of {work.rows} rows of {work.tokens:,} tokens",
        "machine": hardware,
        "checkpoint": f"{costs.checkpoint_bytes(work) / GIB:,.2f} GiB under every config",
    }
    return "\n".join(f"{name:11}{text}" for name, text in lines.items())


def table(found: dict[str, Cost], steps: int, options: Any) -> str:
    rows = [
        ["config", "GPU", "least", "host", "traffic", "micro-", "layers", "step", "run", "cost", ""],
        ["", "GiB", "GiB", "GiB", "GiB/step", "batch", "redone", "est.", "est.", "est.", ""],
    ]
    for name, cost in found.items():
        hours, price = (cost.seconds or 0) * steps / 3600, options.price_per_hour
        sizes = [f"{each / GIB:,.1f}" for each in (cost.peak, cost.least, cost.host, cost.traffic)]
        times = [f"{cost.seconds:,.2f} s" if cost.seconds else "-", f"{hours:,.2f} h" if hours else "-"]
        money = f"{hours * price:,.2f}" if hours and price is not None else "-"
        rows.append(
            [name, *sizes, f"{cost.plan.tokens:,}", str(cost.plan.recomputed_layers), *times, money, cost.verdict]
        )
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths), last]).rstrip() for name, *cells, last in rows
    ]
    return "\n".join(lines)


def advice(found: dict[str, Cost], work: Work, machine: Machine) -> str:
    budget, settings = costs.budget_of(work, machine), work.settings
    problem = stages.FitProblem(work.shape, settings, work.fusable, work.tokens, machine.ranks, budget, machine.unified)
    chosen = stages.first_that_fits(stages.ds_config_files(project.root() / "ds_configs"), problem).stem
    best = next(
        (name for name in (chosen, *found) if name in stages.FASTEST_FIRST and found[name].verdict == "fits"), None
    )
    if best is None:
        lines = ["Nothing fits. Try more GPUs, shorter rows, LoRA, --quantization_bit 4 or --optimizer_precision bf16."]
    elif best == chosen:
        lines = [f"Recommended: {best}, which training chooses by itself when `deepspeed` is not set."]
    else:
        lines = [f"Recommended: {best}. Train with --deepspeed ds_configs/{best}.json."]
    if machine.unified:
        lines.append("Memory is unified: GPU and host add up, so offload frees nothing.")
    if best in ("zero1", "zero2") and "zero3" in found and found["zero3"].traffic > found[best].traffic:
        lines.append("The weights fit on each GPU, so ZeRO-3 only adds traffic.")
    lines.append("Times are rough estimates." if machine.flops else "For an estimate of the time, give --tflops.")
    return "\n".join(lines)
