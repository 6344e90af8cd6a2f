"""Time the preparation of tokens, beside TRL's SFTTrainer on the same cores.

    python benchmarks/prepare.py alpaca.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

The Alpaca rows are repeated, each with its own number, into a JSON array of `--rows` rows. Every case runs in a fresh
process, and is timed after its imports and its tokenizer have loaded. CPU time includes the worker processes.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

CASES = ("zeroloop", "again", "trl", "tenfold", "long", "turns")
LONG_ROW = 102  # Alpaca rows in one long row, which makes about 18,000 tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="an Alpaca JSON array")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--rows", type=int, default=85_000)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="`again` must follow `zeroloop`")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        measure(given.measure, given.data, given.tokenizer)
        return
    source = json.loads(given.data.read_text(encoding="utf-8"))
    print("case            rows        tokens  wall s   CPU s  CPU us/token  peak GiB (main, worker)")
    with tempfile.TemporaryDirectory() as folder:
        for case in given.cases:
            path = Path(folder, "rows.json")
            with path.open("w") as file:
                for index, row in enumerate(rows_for(case, source, given.rows)):
                    file.write(("," if index else "[") + json.dumps(row) + "\n")
                file.write("]")
            command = [sys.executable, __file__, str(path), "--tokenizer", given.tokenizer, "--measure", case]
            done = subprocess.run(command, capture_output=True, text=True)
            print(done.stderr if done.returncode else done.stdout.splitlines()[-1], flush=True)


def rows_for(case: str, source: list[dict[str, str]], count: int) -> Iterator[dict[str, Any]]:
    numbered = zip(range(count * (10 if case == "tenfold" else 1)), itertools.cycle(source))
    pairs = ((f"{number}. {row['instruction']}\n{row['input']}".strip(), row["output"]) for number, row in numbered)
    while group := list(itertools.islice(pairs, LONG_ROW if case in ("long", "turns") else 1)):
        if case == "long":  # one long question and answer, where `turns` has many short ones
            group = [("\n".join(question for question, _ in group), "\n".join(answer for _, answer in group))]
        turns = (turn for pair in group for turn in zip(("user", "assistant"), pair, strict=True))
        yield {"messages": [{"role": role, "content": content} for role, content in turns]}


def measure(case: str, path: Path, name: str) -> None:
    from transformers import AutoTokenizer

    work = (with_trl if case == "trl" else with_zeroloop)(path, AutoTokenizer.from_pretrained(name))
    started, used = time.perf_counter(), sum(os.times()[:4])
    count = work()
    wall, cpu = time.perf_counter() - started, sum(os.times()[:4]) - used
    peaks = [resource.getrusage(who).ru_maxrss / 2**20 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    rows, tokens = count()
    times = f"{wall:8.1f}{cpu:8.1f}{1e6 * cpu / tokens:14.2f}"
    print(f"{case:10}{rows:>10,}{tokens:>14,}{times}  {peaks[0]:.2f}, {peaks[1]:.2f}")


# Does what is timed, and returns a way to count the rows and tokens afterwards.
Work = Callable[[], Callable[[], tuple[int, int]]]


def with_zeroloop(path: Path, tokenizer: Any) -> Work:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import data
    from zeroloop.config import Settings

    def work() -> Callable[[], tuple[int, int]]:
        rows, _ = data.load(
            Settings(dataset=(str(path),), cutoff_len=32768, token_cache_dir=str(path.parent)), tokenizer
        )
        return lambda: (len(rows), int(rows.lengths.sum()))

    return work


def with_trl(path: Path, tokenizer: Any) -> Work:
    from datasets import load_dataset
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    config = SFTConfig(
        str(path.parent / "trl"),
        max_length=32768,
        assistant_only_loss=True,
        dataset_num_proc=len(os.sched_getaffinity(0)),
        use_cpu=True,
        bf16=False,
        report_to=[],
    )

    def work() -> Callable[[], tuple[int, int]]:
        rows = load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "datasets"))
        prepared = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset
        return lambda: (len(prepared), sum(len(ids) for part in prepared.iter(1000) for ids in part["input_ids"]))

    return work


if __name__ == "__main__":
    main()
