"""torch.profiler over a few steps: a trace for each rank, and a table of the operators that take the most time."""

import time
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.autograd.profiler_util import FunctionEventAvg
from torch.profiler import ProfilerActivity

from zeroloop.config import UserError, print_rank0
from zeroloop.distributed.context import DistContext

SKIPPED_STEPS = 1
WARMUP_STEPS = 1
RECORDED_STEPS = 3
PROFILED_STEPS = SKIPPED_STEPS + WARMUP_STEPS + RECORDED_STEPS
TABLE_ROWS = 20


def start_profiler(profile_dir: str, steps_left: int, dist: DistContext) -> torch.profiler.profile:
    """Call the profiler's `step()` after each training step."""
    if steps_left < PROFILED_STEPS:
        raise UserError(f"profile takes {PROFILED_STEPS} steps, and this run has fewer. Raise max_steps.")
    folder = Path(profile_dir).expanduser()
    timestamp = dist.broadcast_object(time.strftime("%Y%m%d-%H%M%S"))
    trace = folder / f"{timestamp}-rank{dist.rank}.pt.trace.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        trace.touch()  # the profiler would only log its failure to write
        trace.unlink()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another profile_dir.") from None

    on_gpu = dist.device.type == "cuda"

    def write_results(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(trace))
        if dist.rank == 0:
            print_rank0(top_operators(profiler.key_averages(), on_gpu))

    profiler = torch.profiler.profile(
        activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU],
        schedule=torch.profiler.schedule(wait=SKIPPED_STEPS, warmup=WARMUP_STEPS, active=RECORDED_STEPS, repeat=1),
        on_trace_ready=write_results,
        acc_events=True,  # there is only one cycle, so this merely silences a warning that older cycles are dropped
    )
    profiler.start()
    return profiler


def top_operators(events: Iterable[FunctionEventAvg], on_gpu: bool) -> str:
    """Sorted by self time. On a GPU, the operators are its kernels."""
    device_type = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    operators = []
    for event in events:
        if event.device_type == device_type and not event.is_user_annotation:
            microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            operators.append((microseconds, event.count, str(event.key)))
    total = sum(microseconds for microseconds, _, _ in operators)
    if not total:
        return "The profiler recorded no operator. On a GPU it needs CUPTI, which nsys takes for itself."

    lines = [f"{'share':>6} {'ms a step':>10} {'calls':>7}  {'GPU kernel' if on_gpu else 'CPU operator'}"]
    for microseconds, calls, name in sorted(operators, reverse=True)[:TABLE_ROWS]:
        milliseconds = microseconds / RECORDED_STEPS / 1e3
        lines.append(f"{microseconds / total:6.1%} {milliseconds:10.2f} {calls / RECORDED_STEPS:7.0f}  {name[:90]}")
    return "\n".join(lines)
