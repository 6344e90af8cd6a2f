"""Simulate how evenly a step's rows are assigned to ranks, on the lengths of real rows.

    python benchmarks/balance.py alpaca.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

A step waits for its slowest rank, so each figure is how far that rank's cost lies above the mean. The rows are repeated
until every simulated step is a full one.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import data
from zeroloop.config import Settings
from zeroloop.dataset.packing import assign_micro_batches, cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64], help="the world sizes to simulate")
    parser.add_argument("--rows_per_rank", type=int, default=16)
    parser.add_argument("--micro_batch_tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    dataset, _ = data.load(Settings(dataset=(args.data,)), AutoTokenizer.from_pretrained(args.tokenizer))

    print("ranks  slowest over mean: average, worst step     round-robin: average   CPU ms a step and rank")
    for world_size in args.ranks:
        global_batch_size = world_size * args.rows_per_rank
        lengths = np.resize(dataset.lengths, global_batch_size * args.steps)
        balanced = []
        round_robin = []
        started = time.process_time()
        for step in range(1, args.steps + 1):
            step_lengths = lengths[data.rows_of_step(step, len(lengths), global_batch_size, Settings.seed)]
            balanced.append(imbalance(balanced_costs(step_lengths, world_size, args.micro_batch_tokens)))
            round_robin.append(imbalance(round_robin_costs(step_lengths, world_size)))
        cpu_ms = 1000 * (time.process_time() - started) / args.steps / world_size
        print(f"{world_size:5}{np.mean(balanced):28.2%}{max(balanced):12.2%}{np.mean(round_robin):25.1%}{cpu_ms:25.2f}")


def balanced_costs(lengths: np.ndarray, world_size: int, micro_batch_tokens: int) -> list[float]:
    """Each rank's cost under zeroloop's assignment."""
    costs = []
    for rank in range(world_size):
        micro_batches = assign_micro_batches(lengths, rank, world_size, micro_batch_tokens)
        costs.append(sum(cost(lengths[rows]).sum() for rows in micro_batches))
    return costs


def round_robin_costs(lengths: np.ndarray, world_size: int) -> list[float]:
    """Each rank's cost if it takes every n-th row, as under DistributedSampler."""
    return [cost(lengths[rank::world_size]).sum() for rank in range(world_size)]


def imbalance(rank_costs: list[float]) -> float:
    return float(max(rank_costs) / np.mean(rank_costs) - 1)


if __name__ == "__main__":
    main()
