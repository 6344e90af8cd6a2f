"""Time tokenizing a dataset, beside TRL's SFTTrainer on the same cores.

    python benchmarks/prepare.py alpaca.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

The Alpaca rows are repeated, each with its own number, into a JSON array of `--rows` rows. The cases:

    zeroloop  those rows, with an empty token cache
    again     the same, from the cache that `zeroloop` filled
    trl       the same, by SFTTrainer
    tenfold   ten times as many rows
    long      the same text, in rows of one long question and one long answer
    turns     the same text, in rows of many short turns

Every case runs in a fresh process, and is timed after its imports and its tokenizer have loaded. CPU time includes the
worker processes.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # each case imports only what it uses, since its peak memory is measured
    from transformers import PreTrainedTokenizerBase

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

Messages = list[dict[str, str]]

CASES = ("zeroloop", "again", "trl", "tenfold", "long", "turns")
EXCHANGES_IN_LONG_ROW = 102  # which makes about 18,000 tokens
CUTOFF_LEN = 32768
KIB_PER_GIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="an Alpaca JSON array")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--rows", type=int, default=85_000)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="`again` must follow `zeroloop`")
    parser.add_argument("--measure", help=argparse.SUPPRESS)  # how this script starts itself for one case
    args = parser.parse_args()
    if args.measure:
        measure(args.measure, args.data, args.tokenizer)
        return

    alpaca_rows = json.loads(args.data.read_text(encoding="utf-8"))
    print("case            rows        tokens  wall s   CPU s  CPU us/token  peak GiB (main, worker)")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.json")
        for case in args.cases:
            write_json_array(path, conversations(case, alpaca_rows, args.rows))
            command = [sys.executable, __file__, str(path), "--tokenizer", args.tokenizer, "--measure", case]
            process = subprocess.run(command, capture_output=True, text=True)
            print(process.stderr if process.returncode else process.stdout.splitlines()[-1], flush=True)


def conversations(case: str, alpaca_rows: list[dict[str, str]], row_count: int) -> Iterator[Messages]:
    if case == "tenfold":
        row_count *= 10
    exchanges = (
        (f"{number}. {row['instruction']}\n{row['input']}".strip(), row["output"])
        for number, row in zip(range(row_count), itertools.cycle(alpaca_rows))
    )
    exchanges_per_row = EXCHANGES_IN_LONG_ROW if case in ("long", "turns") else 1
    while row_exchanges := list(itertools.islice(exchanges, exchanges_per_row)):
        if case == "long":
            questions, answers = zip(*row_exchanges, strict=True)
            row_exchanges = [("\n".join(questions), "\n".join(answers))]
        messages = []
        for question, answer in row_exchanges:
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": answer})
        yield messages


def write_json_array(path: Path, rows: Iterable[Messages]) -> None:
    """A row at a time, so that they are never all in memory."""
    with path.open("w") as file:
        file.write("[")
        for index, messages in enumerate(rows):
            if index:
                file.write(",")
            file.write(json.dumps({"messages": messages}) + "\n")
        file.write("]")


@dataclass
class Usage:
    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    main_peak_gib: float = 0.0
    worker_peak_gib: float = 0.0


@contextmanager
def measure_usage() -> Iterator[Usage]:
    """The result is filled in when the block ends."""
    usage = Usage()
    wall_start = time.perf_counter()
    cpu_start = cpu_seconds()
    yield usage
    usage.wall_seconds = time.perf_counter() - wall_start
    usage.cpu_seconds = cpu_seconds() - cpu_start
    usage.main_peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / KIB_PER_GIB
    usage.worker_peak_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / KIB_PER_GIB


def cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def measure(case: str, path: Path, tokenizer_name: str) -> None:
    """Run one case, and print its line of the table."""
    from transformers import AutoTokenizer

    tokenize = tokenize_with_trl if case == "trl" else tokenize_with_zeroloop
    usage, rows, tokens = tokenize(path, AutoTokenizer.from_pretrained(tokenizer_name))
    cpu_us_per_token = 1e6 * usage.cpu_seconds / tokens
    print(
        f"{case:10}{rows:>10,}{tokens:>14,}{usage.wall_seconds:8.1f}{usage.cpu_seconds:8.1f}{cpu_us_per_token:14.2f}"
        f"  {usage.main_peak_gib:.2f}, {usage.worker_peak_gib:.2f}"
    )


def tokenize_with_zeroloop(path: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[Usage, int, int]:
    """Returns what it took, and the counts of rows and tokens."""
    import data
    from zeroloop.config import Settings

    settings = Settings(dataset=(str(path),), cutoff_len=CUTOFF_LEN, token_cache_dir=str(path.parent))
    with measure_usage() as usage:
        dataset, _ = data.load(settings, tokenizer)
    return usage, len(dataset), int(dataset.lengths.sum())


def tokenize_with_trl(path: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[Usage, int, int]:
    """SFTTrainer tokenizes in its constructor, which needs a model. A tiny one will do."""
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig(
        str(path.parent / "trl"),
        max_length=CUTOFF_LEN,
        assistant_only_loss=True,
        dataset_num_proc=len(os.sched_getaffinity(0)),
        use_cpu=True,
        bf16=False,
        report_to=[],
    )
    with measure_usage() as usage:
        rows = load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "datasets"))
        dataset = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset
    tokens = sum(len(input_ids) for batch in dataset.iter(1000) for input_ids in batch["input_ids"])
    return usage, len(dataset), tokens


if __name__ == "__main__":
    main()
