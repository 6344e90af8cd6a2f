"""A train.py that trains nothing and starts in a blink, but keeps its status, folder and lock as the real one does.

    --output_dir=D   --steps=N   --seconds=S (a step)   --gate=FILE (step 3 waits for it)
    --faults=crash@2,hang@4     what the last rank does on its first, second ... start, and at which step

Each rank appends what it was given to starts.jsonl in the working folder.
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

words = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
given = yaml.safe_load(Path(words[0]).read_text()) if words and words[0].endswith(".yaml") else {}
given |= dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
rank, ranks, first = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ["LOCAL_RANK"] == "0"
with open("starts.jsonl", "a+") as starts:
    starts.seek(0)
    earlier = sum(json.loads(line)["rank"] == rank for line in starts)
    me = {"rank": rank, "pid": os.getpid(), "time": time.time(), "words": words, "given": given}
    starts.write(json.dumps(me | {"environment": dict(os.environ)}) + "\n")
if "preview" in given:
    sys.exit(print("a preview"))

out, steps = Path(given.pop("output_dir", "out")).absolute(), int(given.get("steps", 5))
fault, _, at = [*given.get("faults", "").split(","), *[""] * earlier][earlier].partition("@")
status, asked = Status(first, str(out)), []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))


def end(state, message, exit_status=0):
    if first and message:
        print(f"error: {message}" if exit_status else message)
    status.end(state, message)
    sys.exit(exit_status)


def misbehave():
    if fault == "refuse":
        end(REFUSED, "No such setting.", 2)
    if fault == "memory":
        end(OUT_OF_MEMORY, "Out of memory.", 3)
    if fault == "litter":  # a helper that has left the session, and outlives its rank
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
        Path("helper").write_text(str(helper.pid))
    if fault in ("crash", "litter"):
        raise RuntimeError(f"a crash, with {os.environ.get('HF_TOKEN')}")
    if fault == "vanish":
        os._exit(0)
    if fault == "linger":  # an exception, and then a process that never gets through its exit
        status.end(RUNNING, "RuntimeError: NCCL error")
    while fault in ("hang", "linger"):
        time.sleep(1)


if at == "0":
    misbehave()
out.mkdir(parents=True, exist_ok=True)
if first:
    lock = folder.lock(out)
    folder.write_record(out, {"format": 1, "identity": {}, "given": given, "working_folder": os.getcwd()})
    folder.remember_as_latest(out)
    (out / STOP).unlink(missing_ok=True)
    status.paths.append(out / "status.json")
done = max(folder.checkpoint_steps(out), default=0) if first else 0
status.update(phase="training", step=done, total_steps=steps, last_checkpoint=f"checkpoint-{done}" if done else None)
status.write()
for step in range(done + 1, steps + 1):
    time.sleep(float(given.get("seconds", 0)))
    while step == 3 and "gate" in given and not Path(given["gate"]).exists() and not asked:
        asked += [True] * (out / STOP).exists()
        time.sleep(0.05)
    if at == str(step) and rank == ranks - 1:
        misbehave()
    if first:
        (out / f"checkpoint-{step}").mkdir()
        print(f"step {step} on rank {rank}")
    figures = {"loss": 1 / step, "tokens_per_second": 1234.0, "seconds_left": 3600.0 * (steps - step)}
    status.update(step=step, seconds_per_step=float(given.get("seconds", 0.01)), **figures)
    status.update(last_checkpoint=f"checkpoint-{step}")
    status.write()
    if asked:
        end(STOPPED, f"Stopped at step {step}.")
(out / folder.FINAL).mkdir(exist_ok=True)
end(FINISHED, "")
