"""How much time checksums add to a save, through the real train.py.

    python benchmarks/checksums.py MODEL_FOLDER DATA_FILE [--rounds 3] [--scratch DIR] [train.py's flags]

It trains every weight of the model, from random values, and saves after each step. Half the saves skip the checksums
and do everything else, fsync included. The folder needs only the model's config and tokenizer. Each checkpoint is
deleted before the next, so the scratch folder needs room for one: 12 bytes a parameter.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import torch
from deepspeed import DeepSpeedEngine
from workloads import as_flags

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import checkpoint
import train
from zeroloop.checkpointing import checksums
from zeroloop.run.training_run import TrainingRun

USE_CHECKSUMS = (True, False, False, True)  # for successive saves, so that a drift in the disk's speed favours neither


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=3, help="saves of each kind")
    parser.add_argument("--scratch", default=".", help="a folder on the disk to measure")
    args, train_flags = parser.parse_known_args()

    original_save = checkpoint.save
    seconds: dict[bool, list[float]] = {True: [], False: []}  # by whether the save had checksums

    def timed_save(engine: DeepSpeedEngine, run: TrainingRun, step: int) -> None:
        use_checksums = USE_CHECKSUMS[(step - 1) % len(USE_CHECKSUMS)]
        if run.dist.device.type == "cuda":
            torch.cuda.synchronize()
        with mock.patch.object(checksums, "checksum", checksums.checksum if use_checksums else skip_checksum):
            started = time.perf_counter()
            original_save(engine, run, step)
            elapsed = time.perf_counter() - started
        seconds[use_checksums].append(elapsed)

        folder = run.folder.path / f"checkpoint-{step}"
        gigabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
        print(f"{gigabytes:.2f} GB {'with' if use_checksums else 'without'} checksums: {elapsed:.2f} s")
        shutil.rmtree(folder)

    with (
        tempfile.TemporaryDirectory(dir=args.scratch) as output_dir,
        mock.patch.object(checkpoint, "save", timed_save),
        mock.patch.object(checkpoint, "save_final", lambda engine, run, tokenizer: run.finish()),  # writes no final/
    ):
        settings = {
            "model_name_or_path": args.model,
            "dataset": args.data,
            "random_weights": True,
            "finetuning_type": "full",
            "max_samples": 64,
            "global_batch_size": 2,
            "max_steps": 2 * args.rounds,
            "save_steps": 1,
            "output_dir": output_dir,
        }
        train.main([*as_flags(settings), *train_flags])

    with_checksums = median(seconds[True])
    without = median(seconds[False])
    print(
        f"Median: {with_checksums:.2f} s with checksums, {without:.2f} s without, {with_checksums / without - 1:+.1%}"
    )


def skip_checksum(path: Path) -> str:
    return ""


if __name__ == "__main__":
    main()
