"""Kill a run again and again, and check that it ends exactly where an unbroken one does.

    python benchmarks/soak.py [--kills 100] [--ranks 2] [--stage 2] [--seed 0]

It trains a tiny Llama's adapters on the CPU, with dropout, through the real train.py. The ranks are forked from this
process, which has imported everything, so a restart costs a second and not twenty. The seed draws each kill's victims
and its moment: a share of the start-up's time, or a step and a share of the time that two steps and a save take.
"""

import argparse
import gc
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
# Forking is safe only from a process that has started no threads and no CUDA.
os.environ.update(OMP_NUM_THREADS="1", HF_DEACTIVATE_ASYNC_LOAD="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

import torch  # noqa: E402
from support import harness  # noqa: E402

import train  # noqa: E402
from zeroloop.run import Run  # noqa: E402

FORK = multiprocessing.get_context("fork")


class Attempt:
    """One start of the ranks."""

    def __init__(self, arguments: list[str], ranks: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.step = FORK.RawValue("i", -1)  # until training begins
        self.ranks = [FORK.Process(target=self.rank, args=(arguments, rank, ranks)) for rank in range(ranks)]
        gc.freeze()  # a collection would copy every page of the parent
        for process in self.ranks:
            process.start()

    def rank(self, arguments: list[str], rank: int, ranks: int) -> None:
        log = os.open("output.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": self.port}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
        log_step = Run.log

        def log_and_tell(run: Run, step: int, *rest: Any, **metrics: Any) -> None:
            self.step.value = step
            log_step(run, step, *rest, **metrics)

        Run.log = log_and_tell
        train.main(arguments)

    def wait_for(self, step: float) -> float:
        began = time.monotonic()
        while self.step.value < step and any(process.is_alive() for process in self.ranks):
            if any(process.exitcode for process in self.ranks):
                self.kill(self.ranks)
                sys.exit(f"A rank failed by itself:\n{Path('output.txt').read_text()[-3000:]}")
            time.sleep(0.001)
        if any(process.exitcode for process in self.ranks):
            sys.exit(f"The run failed by itself:\n{Path('output.txt').read_text()[-3000:]}")
        return time.monotonic() - began

    def kill(self, victims: list[Any], grace: float = 0) -> bool:
        """Whether a victim was still alive. The others follow after a moment, as under a supervisor."""
        for process in victims:
            process.kill()
        time.sleep(grace)
        for process in self.ranks:
            process.kill()
            process.join()
        return any(process.exitcode == -9 for process in victims)


def soak(options: argparse.Namespace, folder: Path) -> bool:
    steps, draw = 4 * options.kills + 20, random.Random(options.seed)
    settings = harness.flags(
        model_name_or_path=harness.save_tiny_model(folder / "model"),
        dataset=harness.write_rows(folder / "rows.jsonl", harness.conversations(22)),
        deepspeed=harness.write_ds_config(folder, options.stage),
        token_cache_dir=folder / "cache",
        max_steps=steps,
        global_batch_size=4,
        lora_dropout=0.1,
        logging_steps=1,
        save_steps=2,
        save_total_limit=2,
    )
    unbroken, broken = folder / "unbroken", folder / "broken"
    attempt = Attempt([*settings, f"--output_dir={unbroken}"], options.ranks)
    start_up, cycle = attempt.wait_for(1), 2 * attempt.wait_for(steps) / steps
    attempt.wait_for(float("inf"))

    met = Counter[str]()
    targets = sorted(draw.randrange(1, steps - 10) for _ in range(options.kills))
    while (kills := met.total()) < options.kills:
        attempt = Attempt([*settings, f"--output_dir={broken}"], options.ranks)
        early, share = draw.random() < 0.2, draw.random()
        if not early:
            attempt.wait_for(targets[kills])
        time.sleep(share * (start_up if early else cycle))
        victims = draw.sample(attempt.ranks, draw.randint(1, options.ranks))
        if attempt.kill(victims, grace=0.1 * draw.random()):
            saving = any(broken.glob(".partial/*"))
            met["start-up" if attempt.step.value < 0 else "a save or a pruning" if saving else "a step"] += 1
    Attempt([*settings, f"--output_dir={broken}"], options.ranks).wait_for(float("inf"))

    expected, found = harness.final_weights(unbroken), harness.final_weights(broken)
    checks = {
        f"all {len(expected)} tensors bit-identical": found.keys() == expected.keys()
        and all(torch.equal(found[name], tensor) for name, tensor in expected.items()),
        f"each of {steps} steps logged once": harness.logged(broken, "current_steps") == list(range(1, steps + 1)),
        "every logged loss identical": harness.logged(broken) == harness.logged(unbroken),
        "no checkpoint was ever found damaged": "Passing over" not in (folder / "output.txt").read_text(),
    }
    print(f"{met.total()} kills: " + ", ".join(f"{count} in {moment}" for moment, count in met.most_common()))
    for check, passed in checks.items():
        print(f"{'ok    ' if passed else 'FAILED'}  {check}")
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"kills": 100, "ranks": 2, "stage": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(not soak(options, Path(folder)))


if __name__ == "__main__":
    main()
