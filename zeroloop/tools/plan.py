"""`zeroloop plan`: estimate memory, communication, time and cost under each ZeRO config, from the model's config.

This file reads the flags. cost_model.py does the arithmetic, and plan_report.py formats the result.
"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from zeroloop.config import Settings, UserError, print_rank0, read_settings
from zeroloop.config.ds_config import check_settings_work_with, read_ds_config
from zeroloop.config.project import has_fast_package
from zeroloop.config.units import GIB
from zeroloop.config.verbosity import silence_libraries
from zeroloop.memory import stages
from zeroloop.memory.measurement import measured_shape
from zeroloop.model.device import DTYPES, choose_precision, measure_flops
from zeroloop.model.fusable import expects_fused_layers
from zeroloop.model.inference import load_config
from zeroloop.model.loading import explain_failure
from zeroloop.model.quantized_checkpoints import check_can_train
from zeroloop.run.expert_quantization import new_run_quantizes_experts
from zeroloop.run.schedule import make_schedule, requested_batch_size
from zeroloop.tools import cost_model, plan_report, project
from zeroloop.tools.cost_model import Estimate, Hardware, Workload
from zeroloop.tools.flags import Parser

DESCRIPTION = (
    "Estimate memory, communication, time and cost under each ZeRO config. It also takes a recipe and train.py's "
    "flags. It reads the model's config, but no weights and no data."
)
DEFAULT_ROW_TOKENS = 1024


def main(arguments: Sequence[str]) -> None:
    options, train_arguments = build_parser().parse_known_args(arguments)
    # The settings must name a dataset, though none is read.
    settings = read_settings(project.train_script().Settings, [*train_arguments, "--dataset", "unread"])
    silence_libraries()
    settings = settings.with_values(
        precision=resolve_precision(options, settings),
        fast_paths=settings.fast_paths and not settings.reference_mode and has_fast_package(),
    )
    hardware = read_hardware(options, settings.precision)
    workload = read_workload(options, settings, hardware.world_size)
    total_steps = count_steps(workload, options.rows)

    ds_config_files = stages.ds_config_files(project.root() / "ds_configs")
    estimates = estimate_each_config(ds_config_files, workload, hardware)
    automatic_choice = choose_as_training_does(ds_config_files, workload, hardware)
    sections = [
        plan_report.format_summary(workload, hardware, total_steps),
        plan_report.format_table(estimates, total_steps, options.price_per_hour),
        plan_report.format_advice(estimates, automatic_choice, hardware),
    ]
    print_rank0("\n\n".join(sections))


def build_parser() -> Parser:
    parser = Parser("plan", DESCRIPTION)
    add = parser.add_number
    add("--row_tokens", int, 1, None, f"Sequence length. Default: cutoff_len, or else {DEFAULT_ROW_TOKENS}.")
    add("--trained_tokens", int, 1, None, "Of a row's tokens, those in the loss (the answers). Default: all.")
    add("--rows", int, 1, None, "Rows in the dataset, to estimate the whole run's time.")
    add("--gpus", int, 1, None, "GPUs on each node. Default: this machine's, or 1 with --gpu_memory_gib.")
    add("--nodes", int, 1, 1, "The number of nodes.")
    add("--gpu_memory_gib", float, 1, None, "One GPU's memory. With this, the flags describe another machine.")
    add("--host_memory_gib", float, 1, None, "One node's CPU memory.")
    parser.add_argument("--unified", action="store_true", help="The GPU and the host share their memory.")
    add("--tflops", float, 0.001, None, "One GPU's matmul TFLOP/s, as `doctor` prints it. Default: measured here.")
    add("--link_gbps", float, 0.001, 100, "Bandwidth of the slowest link between ranks, in Gbit/s.")
    add("--price_per_hour", float, 0, None, "The price of all the nodes together.")
    return parser


def resolve_precision(options: Namespace, settings: Settings) -> str:
    if options.gpu_memory_gib:  # another machine's GPU is assumed to have bf16
        return "bf16" if settings.precision == "auto" else settings.precision
    return choose_precision(settings.precision, local_gpu())


def local_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise UserError("This machine has no GPU. Describe one, as with --gpus 2 --gpu_memory_gib 80 --tflops 700.")
    return torch.device("cuda", 0)


def read_hardware(options: Namespace, precision: str) -> Hardware:
    """The hardware that the flags describe. Without --gpu_memory_gib, this machine fills in what they leave out."""
    host_bytes = options.host_memory_gib * GIB if options.host_memory_gib else None
    flops_per_second = options.tflops * 1e12 if options.tflops else None
    if options.gpu_memory_gib:
        gpus_per_node = options.gpus or 1
        gpu_bytes = options.gpu_memory_gib * GIB
        unified_memory = options.unified
    else:
        device = local_gpu()
        gpu = torch.cuda.get_device_properties(device)
        gpus_per_node = options.gpus or torch.cuda.device_count()
        gpu_bytes = gpu.total_memory
        unified_memory = options.unified or bool(gpu.is_integrated)
        host_bytes = host_bytes or psutil.virtual_memory().total
        flops_per_second = flops_per_second or measure_flops(device, DTYPES[precision])
    return Hardware(
        gpus_per_node=gpus_per_node,
        nodes=options.nodes,
        gpu_bytes=gpu_bytes,
        host_bytes=host_bytes,
        unified_memory=unified_memory,
        flops_per_second=flops_per_second,
        link_bytes_per_second=options.link_gbps * 1e9 / 8,
    )


def read_workload(options: Namespace, settings: Settings, world_size: int) -> Workload:
    model_config = load_config(settings.model_name_or_path, settings)
    check_can_train(model_config, settings)
    row_tokens = options.row_tokens or settings.cutoff_len or DEFAULT_ROW_TOKENS
    with explain_failure(settings.model_name_or_path, "config"):
        settings = settings.with_values(quantize_experts=new_run_quantizes_experts(settings, model_config))
        shape = measured_shape(model_config, settings, row_tokens)
    target_tokens = options.trained_tokens or row_tokens
    if target_tokens > row_tokens:
        raise UserError(f"--trained_tokens is {target_tokens}, but a row has {row_tokens}. Raise --row_tokens.")
    return Workload(
        shape=shape,
        settings=settings,
        fusable=expects_fused_layers(model_config, settings),
        global_batch_size=requested_batch_size(settings, world_size),
        row_tokens=row_tokens,
        target_tokens=target_tokens,
    )


def count_steps(workload: Workload, dataset_rows: int | None) -> int | None:
    """None if neither --rows nor max_steps is given."""
    if not dataset_rows:
        return workload.settings.max_steps
    tokens_per_epoch = dataset_rows * workload.row_tokens
    return make_schedule(workload.settings, workload.global_batch_size, dataset_rows, tokens_per_epoch).total_steps


def estimate_each_config(files: list[Path], workload: Workload, hardware: Hardware) -> dict[str, Estimate]:
    """By name, for the files that these settings allow, and for the user's own `--deepspeed`."""
    settings = workload.settings
    ds_configs = {file.stem: read_ds_config(str(file)) for file in files}
    if settings.deepspeed:
        ds_configs[settings.deepspeed] = read_ds_config(settings.deepspeed)

    estimates = {}
    for name, ds_config in ds_configs.items():
        try:
            check_settings_work_with(ds_config, settings)
            estimates[name] = cost_model.estimate(ds_config, workload, hardware)
        except UserError:
            # A config that the settings rule out is left out of the table. With these two, training would refuse too.
            if name in ("zero1", settings.deepspeed):
                raise
    return estimates


def choose_as_training_does(files: list[Path], workload: Workload, hardware: Hardware) -> str:
    """The name of the config that training picks when `deepspeed` is not set."""
    problem = stages.FitProblem(
        shape=workload.shape,
        settings=workload.settings,
        fused=workload.fusable,
        longest_row=workload.row_tokens,
        world_size=hardware.world_size,
        budget=cost_model.gpu_budget(workload.settings, hardware),
        unified_memory=hardware.unified_memory,
    )
    return stages.first_that_fits(files, problem).stem
