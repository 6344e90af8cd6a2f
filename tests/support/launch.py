"""A folder as a user has it, with launch.sh and a train.py, and ways to watch what is started from it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 300  # seconds; only a test that fails ever waits this long
LAYOUT = ("MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK", "NPROC_PER_NODE")


def wait_for(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain\n{explain()}"
        time.sleep(0.05)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    """A command in a session of its own, whose output can be read while it runs."""

    def __init__(self, words, **options):
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self.file, "stderr": self.file}
        words = ["/usr/bin/env", "--default-signal", *map(str, words)]  # a parent such as nohup ignores some
        self.process = subprocess.Popen(words, start_new_session=True, **streams, **options)

    @property
    def output(self):
        return os.pread(self.file.fileno(), 2**24, 0).decode(errors="replace")

    def shows(self, text):
        wait_for(lambda: self.process.poll() is not None or text in self.output, lambda: self.output)
        assert text in self.output, self.output
        return self

    def ends(self, status=0):
        wait_for(lambda: self.process.poll() is not None, lambda: self.output)
        assert self.process.returncode == status, self.output
        return self.output

    def is_refused(self, *phrases):
        output = self.ends(2)
        assert "Traceback" not in output and output.count("error: ") == 1, output
        assert all(phrase in output for phrase in phrases), output


class Project:
    """Everything started from it carries a mark of the test's own, by which what is left over can be found."""

    def __init__(self, folder, real=False):
        self.folder, self.mark = folder, uuid.uuid4().hex
        (folder / "bin").mkdir(parents=True)
        for name in ("launch.sh", *(("train.py", "model_setup.py", "data.py", "checkpoint.py") if real else ())):
            shutil.copy(ROOT / name, folder)
        if not real:
            shutil.copy(ROOT / "tests" / "support" / "launch_stand_in.py", folder / "train.py")
        self.environment = {name: value for name, value in os.environ.items() if name not in LAYOUT} | {
            "PYTHON": sys.executable,
            "PYTHONPATH": str(ROOT),
            "PATH": os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "ZEROLOOP_CACHE": str(folder / "cache"),
            "ZEROLOOP_RETRY_SECONDS": "0.05",
            "PYTHON_TEST_MARK": self.mark,  # DeepSpeed too passes on what begins with PYTHON
        }

    def run(self, *words, cwd=None, **variables):
        environment = {k: str(v) for k, v in (self.environment | variables).items() if v is not None}
        return Command(words, cwd=cwd or self.folder, env=environment)

    def launch(self, *words, **options):
        return self.run("bash", self.folder / "launch.sh", *words, **options)

    def program(self, name, script):
        """Put a shell script in the place of a program."""
        (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def starts(self):
        path = self.folder / "starts.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def processes(self, word=""):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("PYTHON_TEST_MARK") == self.mark and word in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill_everything(self):
        """As a power cut does: all are frozen first, so that none sees another go."""
        while found := self.processes():
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in found:
                    with suppress(psutil.Error):
                        action(process)
            time.sleep(0.05)
