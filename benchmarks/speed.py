"""Time the real train.py beside the Trainer, TRL with Liger, and Unsloth, on one GPU with random weights.

    python benchmarks/speed.py --data alpaca_en_demo.json --tokenizer FOLDER
    python benchmarks/speed.py --data ... --tokenizer ... --workloads A C --tools zeroloop --labels default "75 GiB"

The data is an Alpaca JSON array, and the tokenizer any ChatML one. workloads.py lists the workloads and their entries.
An entry that fails is recorded as failed, and the others go on. docs/benchmarks.md has the method.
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
from dataclasses import asdict, dataclass
from pathlib import Path

from job import IMPORTED_FILE, Job
from report import TOOLS, Result, table
from workloads import DEFAULT_WORKLOADS, SHORT, SHORT_ROWS, TIMED_WINDOWS, WORKLOADS, Entry, Options, Workload

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

DEFAULT_LABEL = "default"  # what --labels calls an entry that has no label
READY_FILE = "ready"
MAX_PROFILED_STEPS = 8
SORTED_RUN_WINDOWS = 1 + TIMED_WINDOWS  # an entry that sorts has a warm-up as long as each of its windows
CUDA_GRAPH_WARMUP_WINDOWS = 4  # enough for each padded length to have its graph
SUMMARY_PREFIXES = ("memory ", "fast ", "without ", "note")  # the lines of train.py's output that are kept
FAILURE_LOG_CHARACTERS = 2500


def main() -> None:
    args = parse_args()
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        contenders = [
            Contender(name, entry, scratch / f"{name}-{index}", args.unsloth_path)
            for name in args.workloads
            for index, entry in enumerate(entries_of(name))
            if is_selected(entry, args.tools, args.labels)
        ]
        # With --together, the processes do their imports while the inputs are being prepared.
        started_early = [contender for contender in contenders if args.together and contender.name != SHORT]
        for contender in started_early:
            contender.start()
        names = dict.fromkeys(contender.name for contender in contenders)
        inputs = {name: prepare_inputs(name, args.data.resolve(), args.tokenizer, scratch) for name in names}
        for contender in started_early:
            contender.wait_for(IMPORTED_FILE)

        pending = list(contenders)
        for group in groups_that_fit(contenders, args.together):
            delete_weights(scratch, keep=weight_folders(pending, inputs))
            write_missing_weights(weight_folders(group, inputs))
            # A group warms up at once. Then its members are timed one at a time, while the others wait.
            for contender in group:
                contender.send(contender.make_job(inputs[contender.name], args.profile))
            for contender in group:
                contender.wait_for(READY_FILE)
            for contender in group:
                results.append(contender.time_and_finish())
                pending.remove(contender)
                args.results.write_text(json.dumps(results))
    print(table(results))


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, SHORT],
        default=DEFAULT_WORKLOADS,
        help=f"default: {' '.join(DEFAULT_WORKLOADS)}",
    )
    parser.add_argument(
        "--tools", nargs="+", choices=TOOLS, default=set(TOOLS) - {"fp32"}, help="default: all but fp32"
    )
    parser.add_argument(
        "--labels", nargs="+", help=f"only the entries with these labels; `{DEFAULT_LABEL}` selects those without one"
    )
    parser.add_argument("--unsloth_path", help="a folder to put first on Unsloth's PYTHONPATH, for its older pins")
    parser.add_argument(
        "--together", type=float, default=0, metavar="GIB", help="warm up as many at once as fit; each is timed alone"
    )
    parser.add_argument("--profile", action="store_true", help="add the time in each of zeroloop's kernels")
    parser.add_argument("--results", type=Path, default=Path("results.json"), help="written after every entry")
    args = parser.parse_args()

    entries = [entry for name in args.workloads for entry in entries_of(name) if entry.tool in args.tools]
    known_labels = sorted({entry.label or DEFAULT_LABEL for entry in entries})
    for label in args.labels or []:
        if label not in known_labels:
            parser.error(f"No entry of these workloads and tools has the label {label!r}. Choose from {known_labels}.")
    return args


def workload_of(name: str) -> Workload:
    return WORKLOADS["A" if name == SHORT else name]


def entries_of(name: str) -> list[Entry]:
    entries = workload_of(name).entries
    return entries[:2] if name == SHORT else entries


def is_selected(entry: Entry, tools: list[str], labels: list[str] | None) -> bool:
    return entry.tool in tools and (labels is None or (entry.label or DEFAULT_LABEL) in labels)


@dataclass
class Inputs:
    """What all entries of a workload share."""

    settings: Options
    rows_file: Path
    total_steps: int

    @property
    def model_folder(self) -> Path:
        return Path(self.settings["model_name_or_path"])


def prepare_inputs(name: str, alpaca_file: Path, tokenizer_folder: Path, scratch: Path) -> Inputs:
    """Write a workload's model folder and its rows."""
    # These take seconds to import, so they wait until the early processes have been started.
    from inputs import write_long_rows, write_model
    from transformers import AutoTokenizer

    import data
    import model_setup
    from zeroloop.config import Settings
    from zeroloop.dataset.report import json_default

    workload = workload_of(name)
    model_folder = scratch / workload.model_name
    if not model_folder.exists():
        write_model(workload, tokenizer_folder, model_folder)
    dataset_file = alpaca_file
    if workload.rows != "alpaca":
        dataset_file = scratch / f"{name}.jsonl"
        write_long_rows(workload, alpaca_file, AutoTokenizer.from_pretrained(tokenizer_folder), dataset_file)
    settings = workload.zeroloop_settings(str(model_folder), str(dataset_file))
    settings["random_weights"] = workload.random_weights
    if name == SHORT:
        settings["max_samples"] = SHORT_ROWS
    else:
        settings["save_nothing"] = True

    # The peers get the rows already tokenized, in the order in which zeroloop takes them.
    data_settings = Settings(**settings | {"dataset": (str(dataset_file),), "preprocessing_num_workers": 1})
    dataset, _ = data.load(data_settings, model_setup.load_tokenizer(data_settings))
    total_steps = workload.total_steps
    peer_steps = total_steps
    if name == SHORT:
        total_steps = peer_steps = math.ceil(len(dataset) / workload.global_batch_size)
    elif any(entry.sorts_by_length for entry in workload.entries):
        peer_steps = SORTED_RUN_WINDOWS * workload.warmup_steps
    sequences = []
    for index in range(peer_steps):
        step = index % workload.distinct_steps + 1
        rows = data.rows_of_step(step, len(dataset), workload.global_batch_size, Settings.seed)
        sequences += [dataset[row][0] for row in rows]
    rows_file = scratch / f"{name}-rows.json"
    rows_file.write_text(json.dumps(sequences, default=json_default))
    return Inputs(settings, rows_file, total_steps)


class Contender:
    """A process of contender.py. It imports, waits for its job, warms up, and waits to have the machine to itself."""

    process: subprocess.Popen[bytes]  # from `start` on

    def __init__(self, name: str, entry: Entry, folder: Path, unsloth_path: str | None) -> None:
        self.name = name  # the workload's
        self.entry = entry
        self.folder = folder
        self.unsloth_path = unsloth_path
        self.gib = math.inf if name == SHORT else entry.gib  # a process that is timed whole never shares the GPU
        self.started: float | None = None

    @property
    def loads_weights(self) -> bool:
        """Unsloth cannot build a model from its config alone."""
        return self.entry.tool == "unsloth" or not workload_of(self.name).random_weights

    def start(self) -> None:
        environment = dict(os.environ)
        if self.entry.tool == "unsloth" and self.unsloth_path:
            environment["PYTHONPATH"] = os.pathsep.join([self.unsloth_path, os.environ.get("PYTHONPATH", "")])
        if self.name == SHORT:  # as on a first run: no kernel is compiled yet, and no row tokenized
            for variable in ("TRITON_CACHE_DIR", "XDG_CACHE_HOME", "HF_HOME"):
                environment[variable] = str(self.folder / variable)
        self.folder.mkdir()
        self.started = time.time()
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, HERE / "contender.py", self.entry.tool],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
            )

    def make_job(self, inputs: Inputs, profile: bool) -> Job:
        workload = workload_of(self.name)
        job = Job(
            tool=self.entry.tool,
            settings=inputs.settings,
            options=self.entry.options,
            rows_file=str(inputs.rows_file),
            output_dir=str(self.folder / "run"),
            result_file=str(self.folder / "result.json"),
            ready_file=str(self.folder / READY_FILE),
            warmup_steps=workload.warmup_steps,
            window_steps=workload.window_steps,
            total_steps=inputs.total_steps,
        )
        if self.name == SHORT:  # it has no timed windows
            job.ready_file = None
            job.warmup_steps = job.total_steps
        elif self.entry.tool == "zeroloop":
            multiplier = self.entry.step_multiplier or workload.step_multiplier
            job.warmup_steps *= multiplier  # long enough to capture CUDA graphs for the usual sizes of step
            job.window_steps *= multiplier
            job.total_steps = job.last_timed_step
            if profile:  # the profiler starts at the end of the first extra step
                job.total_steps += 1 + min(job.window_steps, MAX_PROFILED_STEPS)
        elif self.entry.sorts_by_length:
            # The sampler sorts a quarter of the rows at a time. A shorter window would hold only long or short rows.
            job.window_steps = job.warmup_steps
            if "torch_compile_mode" in self.entry.options:
                job.warmup_steps *= CUDA_GRAPH_WARMUP_WINDOWS
            job.total_steps = job.last_timed_step
        return job

    def send(self, job: Job) -> None:
        if self.started is None:
            self.start()
        assert self.process.stdin is not None
        if self.process.poll() is None:
            self.process.stdin.write(json.dumps(asdict(job)).encode() + b"\n")

    def wait_for(self, file_name: str) -> None:
        """Until the process has made this file, or has exited."""
        while self.process.poll() is None and not (self.folder / file_name).exists():
            time.sleep(0.05)

    def time_and_finish(self) -> Result:
        """Let the process run its timed windows, and wait for it to exit."""
        assert self.started is not None
        self.process.communicate(b"\n")
        result: Result = {"workload": self.name, "tool": self.entry.tool, "label": self.entry.label}
        log = (self.folder / "log").read_text()
        if self.process.returncode:
            result["failure"] = f"{log[-FAILURE_LOG_CHARACTERS:]}\nExit status {self.process.returncode}"
            outcome = result["failure"]
        else:
            result |= json.loads((self.folder / "result.json").read_text())
            result["process"] = time.time() - self.started
            result["summary"] = [line for line in log.splitlines() if line.startswith(SUMMARY_PREFIXES)]
            outcome = str([round(speed) for speed in result["speeds"]])
        print(time.strftime("%X"), self.name, self.entry.tool, self.entry.label, outcome, flush=True)
        return result


def groups_that_fit(contenders: list[Contender], gpu_gib: float) -> Iterator[list[Contender]]:
    """Groups that can be on the GPU at once. With 0 GiB, each contender goes alone and in its order."""
    waiting = list(contenders)
    if gpu_gib:  # those that compile go first, so that their minutes of compiling overlap
        waiting.sort(key=lambda contender: (not contender.entry.compiles, -contender.gib))
    while waiting:
        group = [waiting.pop(0)]
        for contender in list(waiting):
            if sum(member.gib for member in group) + contender.gib <= gpu_gib:
                group.append(contender)
                waiting.remove(contender)
        yield group


# All workloads' weights together take over 100 GB, so each is on disk only from its first use to its last.


def weight_folders(contenders: list[Contender], inputs: dict[str, Inputs]) -> set[Path]:
    return {inputs[contender.name].model_folder for contender in contenders if contender.loads_weights}


def write_missing_weights(model_folders: set[Path]) -> None:
    import torch
    from inputs import write_weights

    for folder in model_folders:
        if not any(folder.glob("*.safetensors")):
            write_weights(folder)
            torch.cuda.empty_cache()


def delete_weights(scratch: Path, keep: set[Path]) -> None:
    for file in scratch.glob("*/*.safetensors"):
        if file.parent not in keep:
            file.unlink()


if __name__ == "__main__":
    main()
