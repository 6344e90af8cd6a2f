"""How much time checksums add to a save, through the real train.py.

    python benchmarks/checksums.py MODEL_FOLDER DATA_FILE [--rounds 3] [--scratch DIR] [train.py's flags]

It trains every weight of the model, from random values, and saves after each step: with checksums, and with
the same save, syncs included, but none. The folder needs only the model's config and tokenizer. Each checkpoint is
deleted before the next, so the scratch folder needs room for one: 12 bytes a parameter.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import checkpoint
import train
from zeroloop.checkpointing import checksums


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=3, help="saves of each kind")
    parser.add_argument("--scratch", default=".", help="a folder on the disk to measure")
    options, flags = parser.parse_known_args()
    save, checksum = checkpoint.save, checksums.checksum
    seconds: dict[bool, list[float]] = {True: [], False: []}

    def timed_save(engine: Any, run: Any, step: int) -> None:
        checked = step % 4 in (0, 1)  # with, without, without, with: a drift in the disk's speed favours neither
        if run.device.type == "cuda":
            torch.cuda.synchronize()
        with mock.patch.object(checksums, "checksum", checksum if checked else lambda path: ""):
            start = time.perf_counter()
            save(engine, run, step)
            seconds[checked].append(time.perf_counter() - start)
        saved = run.folder / f"checkpoint-{step}"
        size = sum(path.stat().st_size for path in saved.iterdir())
        print(f"{size / 1e9:.2f} GB {'with' if checked else 'without'} checksums: {seconds[checked][-1]:.2f} s")
        shutil.rmtree(saved)

    with (
        tempfile.TemporaryDirectory(dir=options.scratch) as scratch,
        mock.patch.object(checkpoint, "save", timed_save),
        mock.patch.object(checkpoint, "save_final", lambda engine, run, tokenizer: setattr(run, "finished", True)),
    ):
        settings = {
            "model_name_or_path": options.model,
            "dataset": options.data,
            "random_weights": True,
            "finetuning_type": "full",
            "max_samples": 64,
            "global_batch_size": 2,
            "max_steps": 2 * options.rounds,
            "save_steps": 1,
            "output_dir": scratch,
        }
        train.main([*(f"--{name}={value}" for name, value in settings.items()), *flags])
    checked, unchecked = statistics.median(seconds[True]), statistics.median(seconds[False])
    print(f"Median: {checked:.2f} s with checksums, {unchecked:.2f} s without, {checked / unchecked - 1:+.1%}")


if __name__ == "__main__":
    main()
