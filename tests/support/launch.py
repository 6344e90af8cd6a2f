"""A user's project folder, with launch.sh and a train.py, and ways to watch the commands that are run in it."""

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
PATIENCE = 180  # seconds; only a failing test ever waits this long
POLL_SECONDS = 0.05
MAX_OUTPUT_BYTES = 2**24
LAYOUT_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK", "NPROC_PER_NODE")
ROOT_FILES = ("train.py", "model_setup.py", "data.py", "checkpoint.py")


def wait_for(condition, explain=lambda: ""):
    """Poll until `condition()` is true, and return its value. `explain()` goes into the message on a timeout."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(POLL_SECONDS)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def attempt_folder_of(process):
    """The folder in which a supervised rank reports its status. None for any other process."""
    with suppress(psutil.Error, KeyError):
        folder = Path(process.environ()["ZEROLOOP_STATUS"]).parent
        if folder.name.startswith("zeroloop-"):
            return folder
    return None


class Command:
    """A running command, in a session of its own. Its stdout and stderr can be read while it runs."""

    def __init__(self, arguments, cwd, env):
        self.output_file = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            # Signal handling is reset, since a parent such as nohup would pass on the signals that it ignores.
            ["/usr/bin/env", "--default-signal", *map(str, arguments)],
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self.output_file,
            stderr=self.output_file,
            start_new_session=True,
        )

    @property
    def output(self):
        return os.pread(self.output_file.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")

    def shows(self, text):
        """Wait until it has printed `text`."""
        wait_for(lambda: self.process.poll() is not None or text in self.output, lambda: self.output)
        assert text in self.output, self.output
        return self

    def ends(self, status=0):
        """Wait until it exits, check its exit status, and return its output."""
        wait_for(lambda: self.process.poll() is not None, lambda: self.output)
        assert self.process.returncode == status, self.output
        return self.output

    def is_refused(self, *phrases):
        """Check that it ends as a user's mistake should: with status 2, one error message and no traceback."""
        output = self.ends(2)
        assert "Traceback" not in output, output
        assert output.count("error: ") == 1, output
        assert all(phrase in output for phrase in phrases), output


class Project:
    """A folder with launch.sh, and either the real root files or the stand-in for train.py.

    Every process started from it has a unique PYTHON_TEST_MARK in its environment, by which leftovers are found.
    """

    def __init__(self, folder, real=False):
        self.folder = folder
        self.mark = uuid.uuid4().hex
        (folder / "bin").mkdir(parents=True)
        shutil.copy(ROOT / "launch.sh", folder)
        if real:
            for name in ROOT_FILES:
                shutil.copy(ROOT / name, folder)
        else:
            shutil.copy(ROOT / "tests" / "support" / "launch_stand_in.py", folder / "train.py")

        inherited = {name: value for name, value in os.environ.items() if name not in LAYOUT_VARIABLES}
        self.environment = inherited | {
            "PYTHON": sys.executable,
            "PYTHONPATH": str(ROOT),
            "PYTHONDONTWRITEBYTECODE": None,  # each command starts several Pythons, which would all compile zeroloop
            "PIP_COMPILE": "false",
            "PATH": os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "ZEROLOOP_CACHE": str(folder / "cache"),
            "ZEROLOOP_RETRY_SECONDS": "0.05",
            "PYTHON_TEST_MARK": self.mark,  # DeepSpeed's launcher also forwards names that begin with PYTHON
        }

    def run(self, *arguments, cwd=None, **variables):
        """Start a command with extra environment variables. A value of None unsets one."""
        environment = self.environment | variables
        environment = {name: str(value) for name, value in environment.items() if value is not None}
        return Command(arguments, cwd=cwd or self.folder, env=environment)

    def launch(self, *arguments, **options):
        return self.run("bash", self.folder / "launch.sh", *arguments, **options)

    def program(self, name, script):
        """Put a shell script first on PATH, in the place of a program."""
        path = self.folder / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def starts(self):
        """One record for each time that a rank of the stand-in was started."""
        path = self.folder / "starts.jsonl"
        if not path.exists():
            return []
        return [json.loads(line) for line in path.read_text().splitlines()]

    def processes(self, text=""):
        """This project's processes whose command line contains `text`."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("PYTHON_TEST_MARK") == self.mark and text in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill_everything(self):
        """Simulate a power cut. All are suspended first, so that none can react to another's death."""
        while processes := self.processes():
            attempt_folders = {folder for process in processes if (folder := attempt_folder_of(process))}
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.Error):
                        action(process)
            time.sleep(POLL_SECONDS)
            for folder in attempt_folders:  # a power cut would empty /dev/shm too
                shutil.rmtree(folder, ignore_errors=True)
