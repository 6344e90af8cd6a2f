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

from report import table
from workloads import WORKLOADS, Entry, write_long_rows, write_model, write_weights, zeroloop_settings

HERE = Path(__file__).resolve().parent
SHORT, SHORT_ROWS = "short", 200  # workload A for one epoch, timed as a whole process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, SHORT], default=[*WORKLOADS, SHORT])
    parser.add_argument("--tools", nargs="+", default=["zeroloop", "trainer", "trl", "unsloth"])
    parser.add_argument("--unsloth_path", help="a folder to put first on Unsloth's PYTHONPATH, for its older pins")
    parser.add_argument(
        "--together", type=float, default=0, metavar="GIB", help="start as many at once as fit; each is timed alone"
    )
    parser.add_argument("--profile", action="store_true", help="add the time in each of zeroloop's kernels")
    parser.add_argument("--results", type=Path, default=Path("results.json"), help="written after every entry")
    arguments = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        jobs = describe_jobs(arguments, Path(scratch))
        for group in groups(jobs, arguments.together):
            for result in run(group, arguments.unsloth_path):
                results.append(result)
                arguments.results.write_text(json.dumps(results))
    print(table(results))


def describe_jobs(arguments: argparse.Namespace, scratch: Path) -> list[dict[str, Any]]:
    sys.path.insert(0, str(HERE.parent))
    import torch
    from transformers import AutoTokenizer

    import data
    from zeroloop.config import Settings

    jobs, tokenizer = [], AutoTokenizer.from_pretrained(arguments.tokenizer)
    for name in arguments.workloads:
        workload = WORKLOADS["A" if name == SHORT else name]
        entries = [Entry("zeroloop", "", math.inf), *workload.entries[1:2]] if name == SHORT else workload.entries
        entries = [entry for entry in entries if entry.tool in arguments.tools]
        model, source = scratch / workload.shape, arguments.data.resolve()
        if not model.exists():
            write_model(workload.shape, arguments.tokenizer, model)
        # All load the same weights, but for the 7B shape, where only Unsloth insists on a file.
        on_device = "7b" in workload.shape
        if not any(model.glob("*.safetensors")) and (not on_device or "unsloth" in {each.tool for each in entries}):
            write_weights(model)
            torch.cuda.empty_cache()
        if workload.long:
            write_long_rows(source, tokenizer, workload.cutoff, source := scratch / f"{name}.jsonl")
        settings = zeroloop_settings(workload, str(model), str(source)) | {"random_weights": on_device}
        settings |= {"max_samples": SHORT_ROWS} if name == SHORT else {"save_nothing": True}

        # The peers get the rows already tokenised, in the order in which zeroloop takes them.
        rows, _ = data.load(Settings(**settings | {"dataset": (str(source),)}), tokenizer)
        steps = workload.warm_up + 3 * workload.window
        steps = math.ceil(len(rows) / workload.rows_a_step) if name == SHORT else steps
        order = [
            index
            for step in range(steps)
            for index in data.rows_of_step(step + 1, len(rows), workload.rows_a_step, Settings.seed)
        ]
        listed = [{key: values.tolist() for key, values in rows[index][0].items()} for index in order]
        (scratch / f"{name}-rows.json").write_text(json.dumps(listed))

        for entry in entries:
            stretch, home = (
                workload.stretch if entry.tool == "zeroloop" and name != SHORT else 1,
                scratch / str(len(jobs)),
            )
            home.mkdir()
            job = {"workload": name, **vars(entry), "settings": settings, "rows": str(scratch / f"{name}-rows.json")}
            job |= {
                "steps": steps * stretch,
                "warm_up": workload.warm_up * stretch,
                "window": workload.window * stretch,
            }
            if arguments.profile and entry.tool == "zeroloop" and name != SHORT:
                job["steps"] += 1 + min(job["window"], 8)
            job |= {"output": str(home / "run"), "result": str(home / "result.json")}
            job |= {"gate": None, "gib": math.inf} if name == SHORT else {"gate": str(home / "ready")}
            jobs.append(job)
    return jobs


def groups(jobs: list[dict[str, Any]], room: float) -> Iterator[list[dict[str, Any]]]:
    """Unsloth's entries go first, so that their minutes of compiling overlap."""
    waiting = sorted(jobs, key=lambda job: (job["tool"] != "unsloth", -job["gib"])) if room else list(jobs)
    while waiting:
        group = [waiting.pop(0)]
        for job in list(waiting):
            if sum(each["gib"] for each in (*group, job)) <= room:
                group.append(job)
                waiting.remove(job)
        yield group


def run(group: list[dict[str, Any]], unsloth_path: str | None) -> Iterator[dict[str, Any]]:
    """All start and warm up, and wait. Then one at a time has the machine for its timed windows."""
    processes = []
    for job in group:
        home, environment = Path(job["result"]).parent, dict(os.environ)
        if job["tool"] == "unsloth" and unsloth_path:
            environment["PYTHONPATH"] = os.pathsep.join([unsloth_path, os.environ.get("PYTHONPATH", "")])
        if job["workload"] == SHORT:  # as on a first run: no kernel is compiled yet, and no row tokenised
            environment |= {"TRITON_CACHE_DIR": str(home / "triton"), "HF_HOME": str(home / "hub")}
            environment["XDG_CACHE_HOME"] = str(home / "cache")
        job["started"] = time.time()
        (home / "job.json").write_text(json.dumps(job))
        with (home / "log").open("w") as log:
            command = [sys.executable, HERE / "contender.py", "job.json"]
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            processes.append(subprocess.Popen(command, cwd=home, env=environment, **streams))
    for job, process in zip(group, processes, strict=True):
        while job["gate"] and process.poll() is None and not Path(job["gate"]).exists():
            time.sleep(0.1)
    for job, process in zip(group, processes, strict=True):
        process.communicate(b"\n")
        result = {key: job[key] for key in ("workload", "tool", "label")} | {"process": time.time() - job["started"]}
        log_text = (Path(job["result"]).parent / "log").read_text()
        if process.returncode:
            result["failure"] = log_text[-1500:]
        else:
            result |= json.loads(Path(job["result"]).read_text())
            result["summary"] = [
                line for line in log_text.splitlines() if line.startswith(("memory ", "fast ", "note"))
            ]
        print(
            job["workload"],
            job["tool"],
            job["label"],
            result.get("failure") or [round(x) for x in result["speeds"]],
            flush=True,
        )
        yield result


if __name__ == "__main__":
    main()
