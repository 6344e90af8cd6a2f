"""A stand-in for train.py. It trains nothing and starts fast, but keeps a status, folder and lock as the real one does.

    --output_dir=D
    --steps=N
    --seconds=S               the time of one step
    --gate=FILE               step 3 waits until this file exists, or until the run is asked to stop
    --faults=crash@2,hang@4   what goes wrong on the first start, the second and so on, and at which step.
                              It happens on the last rank, or for step 0 on every rank, before the run folder exists.
    --preview                 print one line and exit, without a status

Each rank appends its arguments and environment to starts.jsonl in the working folder.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import yaml

from zeroloop.config.exit_states import FINISHED, OUT_OF_MEMORY, REFUSED, RUNNING, STOPPED
from zeroloop.run import folder
from zeroloop.run.status import STOP, Status

GATED_STEP = 3


def read_settings(arguments):
    settings = {}
    if arguments and arguments[0].endswith(".yaml"):
        settings = yaml.safe_load(Path(arguments[0]).read_text())
    for argument in arguments:
        if argument.startswith("--"):
            name, _, value = argument.removeprefix("--").partition("=")
            settings[name] = value
    return settings


def record_start(rank, arguments, settings):
    """Append to starts.jsonl. Returns how often this rank was started before."""
    record = {
        "rank": rank,
        "pid": os.getpid(),
        "time": time.time(),
        "arguments": arguments,
        "settings": settings,
        "environment": dict(os.environ),
    }
    with open("starts.jsonl", "a+") as starts:
        starts.seek(0)
        earlier_starts = sum(json.loads(line)["rank"] == rank for line in starts)
        starts.write(json.dumps(record) + "\n")
    return earlier_starts


class StandIn:
    def __init__(self, settings, rank, earlier_starts):
        self.output_dir = Path(settings.pop("output_dir", "out")).absolute()
        settings.pop("start_over", None)  # it is never saved with the run
        self.settings = settings
        self.total_steps = int(settings.get("steps", 5))
        self.rank = rank
        self.is_last_rank = rank == int(os.environ["WORLD_SIZE"]) - 1
        self.is_local_rank0 = os.environ["LOCAL_RANK"] == "0"

        faults = settings.get("faults", "").split(",")
        fault = faults[earlier_starts] if earlier_starts < len(faults) else ""
        self.fault, _, self.fault_step = fault.partition("@")

        self.status = Status(self.is_local_rank0, str(self.output_dir))
        self.stop_requested = False
        signal.signal(signal.SIGTERM, self.request_stop)
        signal.signal(signal.SIGUSR1, self.request_stop)

    def request_stop(self, *_):
        self.stop_requested = True

    def train(self):
        if self.fault_step == "0":
            self.inject_fault()
        start_step = self.open_run_folder()
        last_checkpoint = f"checkpoint-{start_step}" if start_step else None
        self.report(phase="training", step=start_step, total_steps=self.total_steps, last_checkpoint=last_checkpoint)

        for step in range(start_step + 1, self.total_steps + 1):
            time.sleep(float(self.settings.get("seconds", 0)))
            if step == GATED_STEP and "gate" in self.settings:
                self.wait_at_gate()
            if self.fault_step == str(step) and self.is_last_rank:
                self.inject_fault()
            # Read before the step shows, so that a signal sent on seeing it always stops the next step.
            is_stopping = self.stop_requested
            if self.is_local_rank0:
                (self.output_dir / f"checkpoint-{step}").mkdir()
                print(f"step {step} on rank {self.rank}")
            self.report(
                step=step,
                loss=1 / step,
                tokens_per_second=1234.0,
                seconds_per_step=float(self.settings.get("seconds", 0.01)),
                seconds_left=3600.0 * (self.total_steps - step),
                last_checkpoint=f"checkpoint-{step}",
            )
            if is_stopping:
                self.exit(STOPPED, f"Stopped at step {step}.")
        self.save_final()
        self.exit(FINISHED, "")

    def save_final(self):
        """The least that counts as a whole model."""
        final = self.output_dir / folder.FINAL
        final.mkdir(exist_ok=True)
        (final / "config.json").write_text("{}")
        (final / "pytorch_model.bin").write_text("weights")

    def open_run_folder(self):
        """Returns the step to resume from."""
        self.output_dir.mkdir(parents=True, exist_ok=True)
        if not self.is_local_rank0:
            return 0
        self.lock = folder.lock(self.output_dir)  # held for as long as the file stays open
        record = {"format": 1, "identity": {}, "given": self.settings, "working_folder": os.getcwd()}
        folder.write_record(self.output_dir, record)
        folder.remember_as_latest(self.output_dir)
        (self.output_dir / STOP).unlink(missing_ok=True)
        self.status.paths.append(self.output_dir / "status.json")
        return max(folder.checkpoint_steps(self.output_dir), default=0)

    def report(self, **fields):
        self.status.update(**fields)
        self.status.write()

    def wait_at_gate(self):
        while not Path(self.settings["gate"]).exists() and not self.stop_requested:
            if (self.output_dir / STOP).exists():
                self.request_stop()
            time.sleep(0.05)

    def inject_fault(self):
        if self.fault == "refuse":
            self.exit(REFUSED, "No such setting.", exit_status=2)
        if self.fault == "memory":
            self.exit(OUT_OF_MEMORY, "Out of memory.", exit_status=3)
        if self.fault == "orphan":  # a crash that leaves behind a child process in another session
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
            Path("orphan.pid").write_text(str(child.pid))
        if self.fault in ("crash", "orphan"):
            raise RuntimeError(f"a crash, with {os.environ.get('HF_TOKEN')}")
        if self.fault == "vanish":  # exit status 0, but no final status
            os._exit(0)
        if self.fault == "linger":  # an exception, after which the process hangs instead of exiting
            self.status.end(RUNNING, "RuntimeError: NCCL error")
        while self.fault in ("hang", "linger"):
            time.sleep(1)

    def exit(self, state, message, exit_status=0):
        if self.is_local_rank0 and message:
            print(f"error: {message}" if exit_status else message)
        self.status.end(state, message)
        sys.exit(exit_status)


def main():
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank")]
    settings = read_settings(arguments)
    rank = int(os.environ["RANK"])
    earlier_starts = record_start(rank, arguments, settings)
    if "preview" in settings:
        print("a preview")
        return
    StandIn(settings, rank, earlier_starts).train()


if __name__ == "__main__":
    main()
