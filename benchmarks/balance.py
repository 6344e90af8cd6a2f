"""Simulate how evenly rows are dealt to ranks, on the lengths of real rows.

    python benchmarks/balance.py alpaca.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

A step waits for its slowest rank, so each figure is that rank's cost over the mean, less one. The rows are repeated
until every simulated step is a full one.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1]))

import data
from zeroloop.config import Settings
from zeroloop.dataset.packing import assign_micro_batches, cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--rows_per_rank", type=int, default=16)
    parser.add_argument("--micro_batch_tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=100)
    given = parser.parse_args()
    rows, _ = data.load(Settings(dataset=(given.data,)), AutoTokenizer.from_pretrained(given.tokenizer))
    print("ranks  slowest over mean: average, worst step   dealt in turn: average   CPU ms to deal a step")
    for ranks in given.ranks:
        size = ranks * given.rows_per_rank
        lengths = np.resize(rows.lengths, size * given.steps)
        dealt, in_turn, started = [], [], time.process_time()
        for step in range(1, given.steps + 1):
            chosen = lengths[data.rows_of_step(step, len(lengths), size, seed=42)]
            hands = [assign_micro_batches(chosen, rank, ranks, given.micro_batch_tokens) for rank in range(ranks)]
            dealt.append(excess([sum(cost(chosen[part]).sum() for part in hand) for hand in hands]))
            in_turn.append(excess([cost(chosen[rank::ranks]).sum() for rank in range(ranks)]))
        each = 1000 * (time.process_time() - started) / given.steps / ranks
        print(f"{ranks:5}{np.mean(dealt):28.2%}{max(dealt):12.2%}{np.mean(in_turn):25.1%}{each:24.2f}")


def excess(costs: list[float]) -> float:
    return float(max(costs) / np.mean(costs) - 1)


if __name__ == "__main__":
    main()
