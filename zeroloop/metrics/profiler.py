"""torch.profiler over a few steps: a trace for each rank, and a table of the top operators."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from zeroloop.config import UserError, print_rank0

if TYPE_CHECKING:
    from zeroloop.run.training_run import Run

SKIPPED, WARMING, RECORDED = 1, 1, 3  # steps
STEPS = SKIPPED + WARMING + RECORDED


def start_profiler(run: "Run") -> torch.profiler.profile:
    if run.total_steps - run.step < STEPS:
        raise UserError(f"profile takes {STEPS} steps, and this run has fewer. Raise max_steps.")
    place = Path(run.settings.profile_dir).expanduser()
    trace = place / f"{run.first(time.strftime('%Y%m%d-%H%M%S'))}-rank{run.rank}.pt.trace.json"
    try:
        place.mkdir(parents=True, exist_ok=True)
        trace.touch()  # the profiler would only log its failure to write
        trace.unlink()
    except OSError as error:
        raise UserError(f"Cannot write to {place}: {error.strerror}. Choose another profile_dir.") from None

    def finish(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(trace))
        if run.rank == 0:
            print_rank0(top_operators(profiler.key_averages(), run.device.type == "cuda"))

    schedule = torch.profiler.schedule(wait=SKIPPED, warmup=WARMING, active=RECORDED, repeat=1)
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if run.device.type == "cuda" else [kinds.CPU]
    # There is one cycle, so `acc_events` only spares a warning that older cycles are dropped.
    profiler = torch.profiler.profile(activities=activities, schedule=schedule, on_trace_ready=finish, acc_events=True)
    profiler.start()
    return profiler


def top_operators(events: Iterable[Any], on_gpu: bool, count: int = 20) -> str:
    """By their own time, without that of what they call. On a GPU these are the kernels."""
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    rows = [
        (each.self_device_time_total if on_gpu else each.self_cpu_time_total, each.count, each.key)
        for each in events
        if each.device_type == kind and not each.is_user_annotation
    ]
    if not (total := sum(row[0] for row in rows)):
        return "The profiler recorded no operator. On a GPU it needs CUPTI, which nsys takes for itself."
    lines = [f"{'share':>6} {'ms a step':>10} {'calls':>7}  {'GPU kernel' if on_gpu else 'CPU operator'}"]
    for micros, calls, name in sorted(rows, reverse=True)[:count]:
        lines.append(f"{micros / total:6.1%} {micros / RECORDED / 1e3:10.2f} {calls / RECORDED:7.0f}  {name[:90]}")
    return "\n".join(lines)
