"""The collectives and bytes between two CPU ranks in a step, for each ZeRO stage, with LoRA and in full.

    unshare --net --map-root-user sh -c 'ip link set lo up && python benchmarks/traffic.py'

It reads the kernel's count for the loopback interface, so run it where nothing else uses that, as above.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
# The ranks are forked, which is safe only from a process that has started no threads and no CUDA.
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", HF_DEACTIVATE_ASYNC_LOAD="1")

import deepspeed  # noqa: E402
import psutil  # noqa: E402
import torch  # noqa: E402
from deepspeed import DeepSpeedEngine  # noqa: E402
from support import harness  # noqa: E402

from zeroloop.dataset.collation import Batch  # noqa: E402
from zeroloop.ds_internals.instrumentation import COLLECTIVES, wrap_method  # noqa: E402
from zeroloop.run.training_run import TrainingRun  # noqa: E402

MODEL_SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
WORLD_SIZE = 2
ROWS_PER_RANK = 4
MICRO_BATCH_TOKENS = (10_000, 1)  # a rank's rows all in one micro-batch, and each in its own
BF16_BYTES = 2
RESULT_FILE = "sent.json"  # rank 0 writes it in its working folder


def main() -> None:
    print("| | Stage | MB a rank sends, 1 micro-batch | 4 | Trained weights, MB | All weights, MB | Calls, 1 | 4 |")
    print("|---|---|--:|--:|--:|--:|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = harness.save_tiny_model(folder / "model", **MODEL_SIZES)
        dataset = harness.write_rows(folder / "rows.jsonl", harness.conversations(1) * 40)

        def measure(finetuning_type: str, stage: int, micro_batch_tokens: int) -> dict[str, Any]:
            harness.run_train(
                folder,
                WORLD_SIZE,
                before=count_bytes_sent,
                model_name_or_path=model,
                dataset=dataset,
                finetuning_type=finetuning_type,
                deepspeed=ROOT / "ds_configs" / f"zero{stage}.json",
                micro_batch_tokens=micro_batch_tokens,
                global_batch_size=WORLD_SIZE * ROWS_PER_RANK,
                precision="bf16",
                max_steps=4,
                save_nothing=True,
            ).succeeded()
            return json.loads((folder / RESULT_FILE).read_text())

        for finetuning_type in ("lora", "full"):
            for stage in (1, 2, 3):
                packed, separate = [measure(finetuning_type, stage, tokens) for tokens in MICRO_BATCH_TOKENS]
                sizes = [packed["sent"], separate["sent"], packed["trained_weights"], packed["all_weights"]]
                cells = " | ".join(f"{size / 1e6:.2f}" for size in sizes)
                print(
                    f"| {finetuning_type} | {stage} | {cells} | {packed['calls']} | {separate['calls']} |", flush=True
                )


def count_bytes_sent(rank: int) -> None:
    """Runs in each rank before train.py, and makes it read the loopback counter after every step."""
    original_log = TrainingRun.log
    readings = []
    calls: Counter[str] = Counter()
    wrappers = ExitStack()

    def count_call(name: str) -> nullcontext[None]:
        calls[name] += 1
        return nullcontext()

    def log_and_count(
        run: TrainingRun, step: int, loss: torch.Tensor, engine: DeepSpeedEngine, micro_batches: list[Batch]
    ) -> None:
        original_log(run, step, loss, engine, micro_batches)
        # Between the barriers, every rank has finished this step and none has begun the next.
        torch.distributed.barrier()
        readings.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
        torch.distributed.barrier()
        if step == run.schedule.total_steps - 1:
            for name in COLLECTIVES:
                wrappers.enter_context(wrap_method(deepspeed.comm.comm.cdb, name, partial(count_call, name)))
        if step == run.schedule.total_steps and rank == 0:
            bytes_per_step = [after - before for before, after in pairwise(readings[1:])]  # two steps warm up
            shape = engine.module.shape
            result = {
                "sent": median(bytes_per_step) / run.dist.world_size,
                "calls": ", ".join(f"{count} {name}" for name, count in sorted(calls.items())),  # of the last step
                "trained_weights": BF16_BYTES * shape.trained,
                "all_weights": BF16_BYTES * shape.parameters,
            }
            Path(RESULT_FILE).write_text(json.dumps(result))

    TrainingRun.log = log_and_count


if __name__ == "__main__":
    main()
