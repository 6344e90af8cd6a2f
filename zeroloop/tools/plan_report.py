"""What `zeroloop plan` prints: a summary of the job, a table with a row for each ZeRO config, and a recommendation."""

from zeroloop.config.units import GIB
from zeroloop.memory.stages import FASTEST_FIRST
from zeroloop.tools.cost_model import Estimate, Hardware, Workload, checkpoint_bytes

TABLE_HEADER = [
    ["config", "GPU", "min GPU", "host", "traffic", "micro-batch", "recomputed", "step", "run", "cost", ""],
    ["", "GiB", "GiB", "GiB", "GiB/step", "tokens", "layers", "est.", "est.", "est.", ""],
]
UNKNOWN = "-"
SECONDS_PER_HOUR = 3600


def format_summary(workload: Workload, hardware: Hardware, total_steps: int | None) -> str:
    settings = workload.settings
    shape = workload.shape
    model = f"{settings.model_name_or_path}, {settings.precision}"
    if shape.in_4bit:
        model += " over 4-bit weights"
    steps = f"{total_steps:,}" if total_steps else "each"
    lines = {
        "model": model,
        "trained": f"{shape.trained:,} of {shape.parameters:,} parameters ({settings.finetuning_type})",
        "steps": f"{steps} of {workload.global_batch_size} rows of {workload.row_tokens:,} tokens",
        "machine": format_hardware(hardware),
        "checkpoint": f"{checkpoint_bytes(workload) / GIB:,.2f} GiB under every config",
    }
    return "\n".join(f"{label:11}{text}" for label, text in lines.items())


def format_hardware(hardware: Hardware) -> str:
    parts = [f"{hardware.nodes} x {hardware.gpus_per_node} GPUs of {hardware.gpu_bytes / GIB:.0f} GiB"]
    if hardware.unified_memory:
        parts.append("unified")
    if hardware.flops_per_second:
        parts.append(f"{hardware.flops_per_second / 1e12:.0f} TFLOP/s")
    if hardware.world_size > 1:
        parts.append(f"linked at {hardware.link_bytes_per_second * 8 / 1e9:g} Gbit/s")
    return ", ".join(parts)


def format_table(estimates: dict[str, Estimate], total_steps: int | None, price_per_hour: float | None) -> str:
    rows = list(TABLE_HEADER)
    for name, estimate in estimates.items():
        sizes = (estimate.gpu_bytes, estimate.min_gpu_bytes, estimate.host_bytes, estimate.traffic_bytes)
        rows.append(
            [
                name,
                *(f"{size / GIB:,.1f}" for size in sizes),
                f"{estimate.plan.tokens:,}",
                str(estimate.plan.recomputed_layers),
                *time_and_cost_cells(estimate.step_seconds, total_steps, price_per_hour),
                estimate.verdict,
            ]
        )
    return align_columns(rows)


def time_and_cost_cells(step_seconds: float | None, total_steps: int | None, price_per_hour: float | None) -> list[str]:
    """A step's time, the run's time and the run's cost."""
    if not step_seconds:
        return [UNKNOWN, UNKNOWN, UNKNOWN]
    step_time = f"{step_seconds:,.2f} s"
    if not total_steps:
        return [step_time, UNKNOWN, UNKNOWN]
    hours = step_seconds * total_steps / SECONDS_PER_HOUR
    cost = UNKNOWN if price_per_hour is None else f"{hours * price_per_hour:,.2f}"
    return [step_time, f"{hours:,.2f} h", cost]


def align_columns(rows: list[list[str]]) -> str:
    """The first and the last column are text, aligned left. Those between are numbers, aligned right."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for name, *numbers, verdict in rows:
        cells = [number.rjust(width) for number, width in zip(numbers, widths[1:-1], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *cells, verdict]).rstrip())
    return "\n".join(lines)


def format_advice(estimates: dict[str, Estimate], automatic_choice: str, hardware: Hardware) -> str:
    """`automatic_choice` is what training would pick. It judges by GPU memory alone, so it may not fit the host."""
    fitting = [name for name in FASTEST_FIRST if name in estimates and estimates[name].verdict == "fits"]
    if automatic_choice in fitting:
        best = automatic_choice
        lines = [f"Recommended: {best}, which training chooses by itself when `deepspeed` is not set."]
    elif fitting:
        best = fitting[0]
        lines = [f"Recommended: {best}. Train with --deepspeed ds_configs/{best}.json."]
    else:
        best = None
        lines = ["Nothing fits. Try more GPUs, shorter rows, LoRA, --quantization_bit 4 or --optimizer_precision bf16."]

    if hardware.unified_memory:
        lines.append("Memory is unified: GPU and host add up, so offload frees nothing, and training leaves it out.")
    zero3 = estimates.get("zero3")
    if best in ("zero1", "zero2") and zero3 and zero3.traffic_bytes > estimates[best].traffic_bytes:
        lines.append("The weights fit on each GPU, so ZeRO-3 only adds traffic.")
    if hardware.flops_per_second:
        lines.append("Times are rough estimates.")
    else:
        lines.append("For an estimate of the time, give --tflops.")
    return "\n".join(lines)
