"""The collectives and bytes between two ranks in a step, for each ZeRO stage, with LoRA and in full.

    unshare --net --map-root-user sh -c 'ip link set lo up && python benchmarks/traffic.py'

It reads the kernel's count for the loopback interface, so run it where nothing else uses that, as above.
With a GPU, both ranks share it and NCCL takes them for two nodes. Without one, they use gloo.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import deepspeed  # noqa: E402
import psutil  # noqa: E402
import torch  # noqa: E402
from deepspeed import DeepSpeedEngine  # noqa: E402
from support import harness  # noqa: E402

import train  # noqa: E402
from zeroloop.dataset.collation import Batch  # noqa: E402
from zeroloop.ds_internals.instrumentation import COLLECTIVES, wrap_method  # noqa: E402
from zeroloop.run.training_run import TrainingRun  # noqa: E402

MODEL_SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
WORLD_SIZE = 2
ROWS_PER_RANK = 4
LAYOUTS = list(product(("lora", "full"), (1, 2, 3)))  # finetuning_type and ZeRO stage
MICRO_BATCH_TOKENS = (10_000, 1)  # a rank's rows all in one micro-batch, and each in its own
FIRST_PORT = 29600
BF16_BYTES = 2


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        harness.save_tiny_model(folder / "model", **MODEL_SIZES)
        harness.write_rows(folder / "rows.jsonl", harness.conversations(1) * 40)
        torch.multiprocessing.spawn(train_in_every_layout, (folder,), WORLD_SIZE)

        print("| | Stage | MB a rank sends, 1 micro-batch | 4 | Trained weights, MB | All weights, MB | Calls, 1 | 4 |")
        print("|---|---|--:|--:|--:|--:|---|---|")
        for finetuning_type, stage in LAYOUTS:
            files = [result_file(folder, finetuning_type, stage, tokens) for tokens in MICRO_BATCH_TOKENS]
            packed, separate = [json.loads(file.read_text()) for file in files]
            sizes = [packed["sent"], separate["sent"], packed["trained_weights"], packed["all_weights"]]
            cells = " | ".join(f"{size / 1e6:.2f}" for size in sizes)
            print(f"| {finetuning_type} | {stage} | {cells} | {packed['calls']} | {separate['calls']} |")


def result_file(folder: Path, finetuning_type: str, stage: int, micro_batch_tokens: int) -> Path:
    return folder / f"{finetuning_type}-{stage}-{micro_batch_tokens}.json"


def train_in_every_layout(rank: int, folder: Path) -> None:
    """One process does all of a rank's runs, since its imports take longer than a run."""
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(WORLD_SIZE), MASTER_ADDR="127.0.0.1")
    os.environ.update(NCCL_HOSTID=f"node{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    for port, ((finetuning_type, stage), tokens) in enumerate(product(LAYOUTS, MICRO_BATCH_TOKENS), FIRST_PORT):
        os.environ["MASTER_PORT"] = str(port)
        file = result_file(folder, finetuning_type, stage, tokens)
        flags = harness.flags(
            model_name_or_path=folder / "model",
            dataset=folder / "rows.jsonl",
            output_dir=file.with_suffix(""),
            finetuning_type=finetuning_type,
            deepspeed=ROOT / "ds_configs" / f"zero{stage}.json",
            micro_batch_tokens=tokens,
            global_batch_size=WORLD_SIZE * ROWS_PER_RANK,
            precision="bf16",
            max_steps=4,
            save_nothing=True,
        )
        with counting_bytes_sent(rank, file):
            train.main(flags)
        # DeepSpeed would reuse its process group, which the run has destroyed.
        deepspeed.comm.comm.cdb = None
        deepspeed.utils.groups._WORLD_GROUP = None


@contextmanager
def counting_bytes_sent(rank: int, file: Path) -> Iterator[None]:
    """Inside it, train.py reads the loopback counter after every step. Rank 0 writes the result to `file`."""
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
        torch.get_device_module(engine.device).synchronize()
        run.dist.barrier()
        readings.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
        run.dist.barrier()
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
            file.write_text(json.dumps(result))

    with wrappers, mock.patch.object(TrainingRun, "log", log_and_count):
        yield


if __name__ == "__main__":
    main()
