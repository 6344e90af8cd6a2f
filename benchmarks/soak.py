"""Kill a run again and again, and check that it ends exactly where an unbroken one does.

    python benchmarks/soak.py [--kills 100] [--ranks 2] [--stage 2] [--seed 0]

It trains a tiny Llama's adapters on the CPU, with dropout, through the real train.py. The ranks are forked from this
process, which has imported everything, so a restart costs a second and not twenty. The seed decides which ranks each
kill hits, and when: during start-up, or at some point in the steps and the save that follow a random step.
"""

import argparse
import gc
import math
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
# Forking is safe only from a process that has started no threads and no CUDA.
os.environ.update(OMP_NUM_THREADS="1", HF_DEACTIVATE_ASYNC_LOAD="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch  # noqa: E402
from support import harness  # noqa: E402

import train  # noqa: E402
from zeroloop.checkpointing.manifest import PARTIAL  # noqa: E402
from zeroloop.run.training_run import TrainingRun  # noqa: E402

FORK = multiprocessing.get_context("fork")
OUTPUT = Path("output.txt")  # of all ranks and all attempts, in the scratch folder
SAVE_STEPS = 2
STEPS_PER_KILL = 4
SPARE_STEPS = 10  # no kill is aimed at the last steps, where the run could finish first
START_UP_KILL_PROBABILITY = 0.2
MAX_GRACE_SECONDS = 0.1  # for which the other ranks outlive those that were killed
NOT_STARTED = -1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=2, help="the world size")
    parser.add_argument("--stage", type=int, default=2, help="the ZeRO stage")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        passed = soak(Path(folder), args.kills, args.ranks, args.stage, args.seed)
    sys.exit(0 if passed else 1)


class Attempt:
    """One start of train.py on all ranks."""

    def __init__(self, flags: list[str], world_size: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.step = FORK.RawValue("i", NOT_STARTED)  # in shared memory: the last step that a rank has finished
        self.processes = [
            FORK.Process(target=self.run_rank, args=(flags, rank, world_size)) for rank in range(world_size)
        ]
        gc.freeze()  # a collection would copy every page of the parent
        for process in self.processes:
            process.start()

    def run_rank(self, flags: list[str], rank: int, world_size: int) -> None:
        output = os.open(OUTPUT, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(output, sys.stdout.fileno())
        os.dup2(output, sys.stderr.fileno())
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self.port))
        original_log = TrainingRun.log

        def publish_step_and_log(run: TrainingRun, step: int, *args: object, **metrics: object) -> None:
            self.step.value = step
            original_log(run, step, *args, **metrics)

        TrainingRun.log = publish_step_and_log
        train.main(flags)

    def wait_for_step(self, step: float) -> float:
        """Wait until that step is done or the run has ended. Returns the seconds waited."""
        started = time.monotonic()
        while self.step.value < step and any(process.is_alive() for process in self.processes):
            if self.has_failed():
                self.kill(self.processes)
                exit_with_output("A rank failed by itself")
            time.sleep(0.001)
        if self.has_failed():
            exit_with_output("The run failed by itself")
        return time.monotonic() - started

    def wait_for_end(self) -> None:
        self.wait_for_step(math.inf)

    def has_failed(self) -> bool:
        return any(process.exitcode for process in self.processes)

    def kill(self, victims: Sequence[BaseProcess], grace_seconds: float = 0) -> bool:
        """Kill the victims and then the other ranks, as a supervisor would. Returns whether a victim was running."""
        for process in victims:
            process.kill()
        time.sleep(grace_seconds)
        for process in self.processes:
            process.kill()
            process.join()
        return any(process.exitcode == -signal.SIGKILL for process in victims)


def exit_with_output(message: str) -> NoReturn:
    sys.exit(f"{message}:\n{OUTPUT.read_text()[-3000:]}")


def soak(folder: Path, kills: int, world_size: int, stage: int, seed: int) -> bool:
    total_steps = STEPS_PER_KILL * kills + 2 * SPARE_STEPS
    flags = harness.flags(
        model_name_or_path=harness.save_tiny_model(folder / "model"),
        dataset=harness.write_rows(folder / "rows.jsonl", harness.conversations(22)),
        deepspeed=harness.write_ds_config(folder, stage),
        token_cache_dir=folder / "cache",
        max_steps=total_steps,
        global_batch_size=4,
        lora_dropout=0.1,
        logging_steps=1,
        save_steps=SAVE_STEPS,
        save_total_limit=2,
    )

    # The unbroken run is the reference. It also measures the two spans of time that kills are spread over.
    unbroken = folder / "unbroken"
    attempt = Attempt([*flags, f"--output_dir={unbroken}"], world_size)
    start_up_seconds = attempt.wait_for_step(1)
    seconds_between_saves = SAVE_STEPS * attempt.wait_for_step(total_steps) / total_steps
    attempt.wait_for_end()

    broken = folder / "broken"
    broken_flags = [*flags, f"--output_dir={broken}"]
    rng = random.Random(seed)
    kill_steps = sorted(rng.randrange(1, total_steps - SPARE_STEPS) for _ in range(kills))
    kills_by_phase = Counter[str]()
    while kills_by_phase.total() < kills:
        attempt = Attempt(broken_flags, world_size)
        if rng.random() < START_UP_KILL_PROBABILITY:
            time.sleep(rng.random() * start_up_seconds)
        else:
            attempt.wait_for_step(kill_steps[kills_by_phase.total()])
            time.sleep(rng.random() * seconds_between_saves)
        victims = rng.sample(attempt.processes, rng.randint(1, world_size))
        if attempt.kill(victims, grace_seconds=MAX_GRACE_SECONDS * rng.random()):
            kills_by_phase[interrupted_phase(attempt, broken)] += 1
    Attempt(broken_flags, world_size).wait_for_end()

    print(f"{kills} kills: " + ", ".join(f"{count} in {phase}" for phase, count in kills_by_phase.most_common()))
    checks = compare_runs(unbroken, broken, total_steps)
    for description, passed in checks.items():
        print(f"{'ok    ' if passed else 'FAILED'}  {description}")
    return all(checks.values())


def interrupted_phase(attempt: Attempt, output_dir: Path) -> str:
    if attempt.step.value == NOT_STARTED:
        return "start-up"
    if any(output_dir.glob(f"{PARTIAL}/*")):
        return "a save or a pruning"
    return "a step"


def compare_runs(unbroken: Path, broken: Path, total_steps: int) -> dict[str, bool]:
    """Each check's description, and whether it passed."""
    expected = harness.final_weights(unbroken)
    actual = harness.final_weights(broken)
    same_names = actual.keys() == expected.keys()
    same_weights = same_names and all(torch.equal(actual[name], expected[name]) for name in expected)
    logged_steps = harness.logged(broken, "current_steps")
    return {
        f"all {len(expected)} tensors bit-identical": same_weights,
        f"each of {total_steps} steps logged once": logged_steps == list(range(1, total_steps + 1)),
        "every logged loss identical": harness.logged(broken) == harness.logged(unbroken),
        "no checkpoint was ever found damaged": "Passing over" not in OUTPUT.read_text(),
    }


if __name__ == "__main__":
    main()
