"""The bytes that cross between two CPU ranks in a step, for each ZeRO stage, with LoRA and in full.

    unshare --net --map-root-user sh -c 'ip link set lo up && python benchmarks/traffic.py'

It reads the kernel's count for the loopback interface, so run it where nothing else uses that, as above.
"""

import json
import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", HF_DEACTIVATE_ASYNC_LOAD="1")
SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}


def count_steps(rank: int) -> None:
    from zeroloop.run import Run

    log, counts = Run.log, []

    def counted(run: Run, step: int, loss: Any, engine: Any, batches: Any) -> None:
        log(run, step, loss, engine, batches)
        torch.distributed.barrier()
        counts.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
        torch.distributed.barrier()
        if step == run.total_steps and not rank:
            sent = median(after - before for before, after in pairwise(counts[1:])) / run.ranks
            Path("sent.json").write_text(
                json.dumps([sent, engine.module.shape.trained, engine.module.shape.parameters])
            )

    Run.log = counted


def main() -> None:
    from support.harness import conversations, run_train, save_tiny_model, write_rows

    print("| | Stage | MB a rank sends, 1 micro-batch | 4 micro-batches | Trained weights, MB | All weights, MB |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        settings = {"model_name_or_path": save_tiny_model(folder / "model", **SIZES), "precision": "bf16"}
        settings |= {"dataset": write_rows(folder / "rows.jsonl", conversations(1) * 40), "global_batch_size": 8}
        settings |= {"max_steps": 5, "save_nothing": True}
        for tuning in ("lora", "full"):
            for stage in (1, 2, 3):
                cells = []
                for tokens in (10_000, 1):
                    layout = {"deepspeed": ROOT / "ds_configs" / f"zero{stage}.json", "micro_batch_tokens": tokens}
                    run_train(folder, 2, count_steps, finetuning_type=tuning, **settings | layout).succeeded()
                    sent, *elements = json.loads((folder / "sent.json").read_text())
                    cells.append(sent)
                cells += [2 * each for each in elements]
                print(f"| {tuning} | {stage} | {' | '.join(f'{each / 1e6:.2f}' for each in cells)} |", flush=True)


if __name__ == "__main__":
    main()
