"""One tool on one workload, in a process of its own. speed.py starts it as `contender.py TOOL`.

It imports the tool, reads its Job from stdin, and trains. Unsloth patches the other libraries as it is imported and
must come before them, so nothing at the top of this file imports torch.
"""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from job import IMPORTED_FILE, Job
from workloads import as_flags

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from stopwatch import Stopwatch
    from torch import Tensor

    from zeroloop.dataset.collation import Batch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

TOOL_IMPORTS = {  # the start-up time does not count these
    "zeroloop": ["train"],
    "trainer": ["transformers.trainer", "peft", "datasets"],
    "fp32": ["transformers.trainer", "peft", "datasets"],
    "trl": ["trl.trainer.sft_trainer", "liger_kernel.transformers"],
    "unsloth": ["unsloth"],
}


def main() -> None:
    tool = sys.argv[1]
    for module in TOOL_IMPORTS[tool]:
        importlib.import_module(module)
    from stopwatch import Stopwatch

    Path(IMPORTED_FILE).touch()
    job = Job(**json.loads(sys.stdin.readline()))
    stopwatch = Stopwatch(job)
    if tool == "zeroloop":
        run_zeroloop(job, stopwatch)
    else:
        from peers import run_peer

        run_peer(job, stopwatch)


def run_zeroloop(job: Job, stopwatch: Stopwatch) -> None:
    """The real train.py. Its loop calls `TrainingRun.log` once a step, so the stopwatch is attached there."""
    import train
    from zeroloop.run.training_run import TrainingRun

    original_log = TrainingRun.log
    total_flops = 0.0
    total_tokens = 0

    def log_and_time(
        run: TrainingRun,
        step: int,
        loss: Tensor,
        engine: DeepSpeedEngine,
        micro_batches: Sequence[Batch],
        **metrics: Tensor | float,
    ) -> None:
        nonlocal total_flops, total_tokens
        original_log(run, step, loss, engine, micro_batches, **metrics)
        throughput = run.metrics.throughput
        total_flops += throughput.last_step.flops
        total_tokens += throughput.last_step.tokens
        # Every tool's MFU is computed from these two.
        stopwatch.result["flops_a_token"] = total_flops / total_tokens
        stopwatch.result["peak_flops"] = throughput.peak_flops
        stopwatch.step(throughput.last_step.tokens, loss)

    TrainingRun.log = log_and_time
    train.main(as_flags(job.settings | job.options | {"max_steps": job.total_steps, "output_dir": job.output_dir}))


if __name__ == "__main__":
    main()
