"""Print the path of a Python that has the packages for a command, making .venv if none has.

This runs before anything is installed, so it imports only the standard library.
"""

import ast
import fcntl
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from zeroloop.tools.launch.gpus import visible_gpus

PREFETCH = ("datasets", "tqdm", "pyyaml", "hjson", "psutil")
TORCH = ("torch", "torchvision")  # built for each other, and for the machine
OURS, UNFINISHED = "made-by-launch.sh", "unfinished"  # marks in a virtual environment
LAST_PYTHON = Path("runs", ".launch", "python")

# Run by the Python in question. Any that has the packages has `packaging` too; others have pip's copy of it.
SURVEY = """
import importlib.metadata, json, site, sys
try:
    from packaging.requirements import Requirement
except ImportError:
    try:
        from pip._vendor.packaging.requirements import Requirement
    except ImportError:
        Requirement = None
versions, unmet = {}, []
for name, line in json.loads(sys.argv[1]).items():
    try:
        versions[name] = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        unmet.append(name)
    else:
        if Requirement and not Requirement(line).specifier.contains(versions[name], prereleases=True):
            unmet.append(name)
folders = [each for each in sys.path if each in (*site.getsitepackages(), site.getusersitepackages())]
print(json.dumps([versions, unmet, folders]))
"""


def main(root: Path, command: str) -> str:
    if not (root / "zeroloop").is_dir() or not (root / "pyproject.toml").is_file():
        return sys.executable  # zeroloop is installed in it, and pip brought the rest
    needed, optional = requirements(root, command)
    venv = root / (".venv-prefetch" if command == "prefetch" else ".venv")
    candidates = [Path(sys.executable), root / ".venv/bin/python", venv / "bin/python"]
    if command in ("resume", "stop", "status", "logs"):
        # At boot no environment is active, and a run must go on with the packages that it had.
        candidates += [Path(path.read_text()) for path in (LAST_PYTHON, root / LAST_PYTHON) if path.is_file()]
    if python := next((str(each) for each in candidates if is_ready(each, needed)), None):
        return python
    if command in ("stop", "status", "logs"):
        refuse(f"{sys.executable} lacks the packages, and no run was started here. Begin with: bash launch.sh start")
    fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX)  # a second set-up waits, and then finds the work done
    if not is_ready(venv / "bin/python", needed):
        install(root, venv, needed, optional)
    return str(venv / "bin/python")


def requirements(root: Path, command: str) -> tuple[dict[str, str], dict[str, str]]:
    """By name: what the command cannot do without, and what a new environment gets besides."""
    text = (root / "pyproject.toml").read_text()

    def listed(*keys: str) -> dict[str, str]:
        return {name_in(line): line for key in keys for line in read_list(text, key)}

    if command == "prefetch":
        return {name: line for name, line in listed("dependencies").items() if name in PREFETCH}, {}
    if command == "test":
        return listed("dependencies", "test"), listed("images", "4bit", "kernels", "plots", "monitors")
    return listed("dependencies"), listed("kernels") if visible_gpus() else {}


def read_list(toml: str, key: str) -> list[str]:
    """Python 3.10 reads no TOML, but a list of strings is spelt the same in both languages."""
    pieces = toml.partition(f"\n{key} = ")[2].split("]")
    for count in range(1, len(pieces)):
        with suppress(SyntaxError):  # that bracket was inside a string or a comment
            return ast.literal_eval("]".join(pieces[:count]) + "]")
    refuse(f"pyproject.toml has no list named {key}. Restore it.")


def name_in(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def survey(python: Path, wanted: dict[str, str]) -> tuple[dict[str, str], list[str], list[str]] | None:
    """The versions that a Python has, the names that it lacks, and its package folders. None if it does not run."""
    try:
        answer = subprocess.check_output([python, "-c", SURVEY, json.dumps(wanted)], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    return json.loads(answer.splitlines()[-1])


def is_ready(python: Path, needed: dict[str, str]) -> bool:
    found = None if (python.parent.parent / UNFINISHED).exists() else survey(python, needed)
    return found is not None and not found[1]


def install(root: Path, venv: Path, needed: dict[str, str], optional: dict[str, str]) -> None:
    python, trains = venv / "bin/python", "torch" in needed
    torch = {"torchvision": "torchvision", "torch": needed["torch"]} if trains else {}
    # pip leaves a package that it was unpacking half there, and would later take it for whole.
    fresh = not venv.exists() or not any(venv.iterdir())
    fresh = fresh or ((venv / OURS).exists() and ((venv / UNFINISHED).exists() or survey(python, {}) is None))
    holder = Path(sys.executable) if fresh else python
    kept, unmet, folders = survey(holder, torch) or refuse(f"{python} does not run. Delete {venv}, and start again.")
    if "torch" in kept and "torch" in unmet:
        refuse(
            f"{holder} has torch {kept['torch']}, and zeroloop needs {needed['torch']}. An installed torch is never "
            "replaced: upgrade it, or name a Python without one, as in PYTHON=/path/to/python bash launch.sh start."
        )
    keeps = "torch" in kept
    tell(f"Installing into {venv}{', beside torch ' + kept['torch'] if keeps else ''}. This happens once.")
    if fresh:
        create(venv, inherited=folders if keeps else [])
    (venv / UNFINISHED).touch()

    pins = (root / "constraints.txt").read_text().splitlines()
    if keeps and not any(line == f"torch=={kept['torch']}" for line in pins):
        pins = [line for line in pins if name_in(line) not in TORCH] + [f"{name}=={v}" for name, v in kept.items()]
        optional = {name: line for name, line in optional.items() if name not in TORCH}
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*pins, sep="\n", file=constraints, flush=True)
        pip = [python, "-m", "pip"] if any(venv.glob("lib/*/site-packages/pip")) else borrowed_pip(python)
        wanted = [*(needed | optional).values(), *(["-e", str(root)] if trains else [])]
        if subprocess.run([*pip, "install", "-c", constraints.name, *wanted], stdout=sys.stderr).returncode:
            refuse("pip failed, for the reason above. Check the network and the disk, and give the same command again.")
    (venv / UNFINISHED).unlink()
    if trains:
        tell(f"Installed. For `python train.py` and the `zeroloop` command: source {venv}/bin/activate")


def create(venv: Path, inherited: list[str]) -> None:
    venv.mkdir(exist_ok=True)
    for mark in (OURS, UNFINISHED):  # they stay while the rest goes, in case this is interrupted too
        (venv / mark).touch()
    for old in venv.iterdir():
        if old.is_dir() and not old.is_symlink():
            shutil.rmtree(old)
    (venv / ".gitignore").write_text("*\n")
    # Debian ships ensurepip apart, and installing it takes sudo.
    without_pip = [] if importlib.util.find_spec("ensurepip") else ["--without-pip"]
    if subprocess.run([sys.executable, "-m", "venv", *without_pip, venv], stdout=sys.stderr).returncode:
        refuse(f"Python could not make {venv}, for the reason above.")
    # --system-site-packages would miss a torch that lies in another virtual environment.
    lines = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in inherited)
    (next(venv.glob("lib/*/site-packages")) / "inherited.pth").write_text(lines)


def borrowed_pip(python: Path) -> list[str | Path]:
    if not importlib.util.find_spec("pip"):
        refuse(f"{sys.executable} has neither ensurepip nor pip. Install python3-venv, or name another as PYTHON.")
    return [sys.executable, "-m", "pip", "--python", python]


def tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def refuse(text: str) -> NoReturn:
    tell(f"error: {text}")
    raise SystemExit(2)


if __name__ == "__main__":
    try:
        print(main(Path(sys.argv[1]), sys.argv[2]))
    except KeyboardInterrupt:
        tell("The set-up was interrupted. The same command begins it again.")
        raise SystemExit(130) from None
    except OSError as error:
        refuse(f"Cannot set up: {error}. Make the folder writable, or activate a Python that has the packages.")
