"""Time the real train.py beside the Trainer, TRL with Liger, and Unsloth, on one GPU with random weights.

    python benchmarks/speed.py --data alpaca_en_demo.json --tokenizer FOLDER

The data is an Alpaca JSON array, and the tokenizer any ChatML one. docs/benchmarks.md has the method.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from report import TOOLS, table
from workloads import SHORT, WORKLOADS, Entry, write_long_rows, write_model, write_weights, zeroloop_settings

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
SHORT_ROWS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, SHORT], default=[*WORKLOADS, SHORT])
    parser.add_argument(
        "--tools", nargs="+", choices=TOOLS, default=TOOLS.keys() - {"fp32"}, help="all but fp32, if left out"
    )
    parser.add_argument("--unsloth_path", help="a folder to put first on Unsloth's PYTHONPATH, for its older pins")
    parser.add_argument(
        "--together", type=float, default=0, metavar="GIB", help="warm up as many at once as fit; each is timed alone"
    )
    parser.add_argument("--profile", action="store_true", help="add the time in each of zeroloop's kernels")
    parser.add_argument("--results", type=Path, default=Path("results.json"), help="written after every entry")
    arguments = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        contenders = [
            Contender(name, entry, Path(scratch, f"{name}-{number}"), arguments)
            for name in arguments.workloads
            for number, entry in enumerate(WORKLOADS["A"].entries[:2] if name == SHORT else WORKLOADS[name].entries)
            if entry.tool in arguments.tools
        ]
        early = [each for each in contenders if arguments.together and each.name != SHORT]
        for contender in early:  # their imports overlap with the preparation
            contender.start()
        jobs = {name: prepare(name, arguments, Path(scratch)) for name in arguments.workloads}
        for contender in early:
            contender.wait_for("imported")
        for group in groups(contenders, arguments.together):
            for contender in group:
                contender.send(jobs[contender.name])
            for contender in group:
                contender.wait_for("ready")
            for contender in group:
                results.append(contender.finish())
                arguments.results.write_text(json.dumps(results))
    print(table(results))


class Contender:
    """A process of contender.py. It imports, waits for its job, warms up, and waits to have the machine to itself."""

    def __init__(self, name: str, entry: Entry, home: Path, arguments: argparse.Namespace) -> None:
        self.name, self.entry, self.home, self.arguments = name, entry, home, arguments
        self.gib = math.inf if name == SHORT else entry.gib
        self.process: Any = None

    def start(self) -> None:
        environment = dict(os.environ)
        if self.entry.tool == "unsloth" and self.arguments.unsloth_path:
            environment["PYTHONPATH"] = os.pathsep.join([self.arguments.unsloth_path, os.environ.get("PYTHONPATH", "")])
        if self.name == SHORT:  # as on a first run: no kernel is compiled yet, and no row tokenised
            environment |= {name: str(self.home / name) for name in ("TRITON_CACHE_DIR", "XDG_CACHE_HOME", "HF_HOME")}
        self.home.mkdir()
        self.started = time.time()
        with (self.home / "log").open("w") as log:
            command = [sys.executable, HERE / "contender.py", self.entry.tool]
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "bufsize": 0}
            self.process = subprocess.Popen(command, cwd=self.home, env=environment, **streams)

    def send(self, job: dict[str, Any]) -> None:
        job = job | vars(self.entry) | {"gate": self.name != SHORT and str(self.home / "ready")}
        job |= {"output": str(self.home / "run"), "result": str(self.home / "result.json")}
        if self.entry.tool == "zeroloop" and self.name != SHORT:
            stretch = WORKLOADS[self.name].stretch
            job["window"] *= stretch
            job["warm_up"] *= stretch  # long enough to meet, and capture, the usual sizes of step
            job["steps"] = job["warm_up"] + 3 * job["window"] + self.arguments.profile * (1 + min(job["window"], 8))
        elif self.entry.sorts:
            # The sampler sorts a quarter of the rows at a time. A shorter window would hold only long or short rows.
            job["window"] = job["warm_up"]
            job["warm_up"] *= 4 if "torch_compile_mode" in self.entry.options else 1  # until each length has its graph
            job["steps"] = job["warm_up"] + 3 * job["window"]
        if not self.process:
            self.start()
        if self.process.poll() is None:
            self.process.stdin.write(json.dumps(job).encode() + b"\n")

    def wait_for(self, sign: str) -> None:
        while self.process.poll() is None and not (self.home / sign).exists():
            time.sleep(0.05)

    def finish(self) -> dict[str, Any]:
        self.process.communicate(b"\n")
        result: dict[str, Any] = {"workload": self.name, "tool": self.entry.tool, "label": self.entry.label}
        log = (self.home / "log").read_text()
        if self.process.returncode:
            result["failure"] = f"{log[-2500:]}\nExit status {self.process.returncode}"
        else:
            result |= json.loads((self.home / "result.json").read_text()) | {"process": time.time() - self.started}
            result["summary"] = [line for line in log.splitlines() if line.startswith(("memory ", "fast ", "note"))]
        shown = result.get("failure") or [round(speed) for speed in result["speeds"]]
        print(time.strftime("%X"), self.name, self.entry.tool, self.entry.label, shown, flush=True)
        return result


def groups(contenders: list[Contender], room: float) -> Iterator[list[Contender]]:
    """Those that compile go first, so that their minutes of it overlap."""
    waiting = sorted(contenders, key=lambda each: (not each.entry.compiles, -each.gib) if room else 0)
    while waiting:
        group = [waiting.pop(0)]
        for contender in list(waiting):
            if sum(each.gib for each in (*group, contender)) <= room:
                group.append(contender)
                waiting.remove(contender)
        yield group


def prepare(name: str, arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """Write a workload's model and rows, and describe it."""
    import torch
    from transformers import AutoTokenizer

    import data
    import model_setup
    from zeroloop.config import Settings
    from zeroloop.dataset.report import as_json

    workload, tokenizer = WORKLOADS["A" if name == SHORT else name], AutoTokenizer.from_pretrained(arguments.tokenizer)
    model, source = scratch / workload.shape, arguments.data.resolve()
    if not model.exists():
        write_model(workload.shape, arguments.tokenizer, model)
    # All load the same weights. The 7B and 32B shapes are built on the device, though Unsloth insists on a file.
    on_device = workload.shape.endswith(("-7b", "-32b"))
    if not any(model.glob("*.safetensors")) and (not on_device or (name == "C" and "unsloth" in arguments.tools)):
        write_weights(model)
        torch.cuda.empty_cache()
    if workload.long:
        write_long_rows(source, tokenizer, workload, source := scratch / f"{name}.jsonl")
    settings = zeroloop_settings(workload, str(model), str(source)) | {"random_weights": on_device}
    settings |= {"max_samples": SHORT_ROWS} if name == SHORT else {"save_nothing": True}

    # The peers get the rows already tokenised, in the order in which zeroloop takes them.
    reading = Settings(**settings | {"dataset": (str(source),), "preprocessing_num_workers": 1})
    rows, _ = data.load(reading, model_setup.load_tokenizer(reading))
    batch = workload.rows_a_step
    steps = math.ceil(len(rows) / batch) if name == SHORT else workload.warm_up + 3 * workload.window
    most = 4 * workload.warm_up if name != SHORT and any(each.sorts for each in workload.entries) else steps
    numbers = [step % workload.fresh_steps + 1 for step in range(most)]
    order = [index for step in numbers for index in data.rows_of_step(step, len(rows), batch, Settings.seed)]
    (path := scratch / f"{name}-rows.json").write_text(json.dumps([rows[at][0] for at in order], default=as_json))
    return {
        "settings": settings,
        "rows": str(path),
        "steps": steps,
        "warm_up": steps if name == SHORT else workload.warm_up,
        "window": workload.window,
    }


if __name__ == "__main__":
    main()
