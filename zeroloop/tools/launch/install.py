"""Prints the path of a Python that has the packages for one of launch.sh's commands. If none has, it builds .venv.

launch.sh runs: python -m zeroloop.tools.launch.install ROOT COMMAND. It reads the path from standard output, so
everything else goes to standard error. This runs before anything is installed, so it imports only the standard library.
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
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from zeroloop.distributed import driver
from zeroloop.tools.launch.gpus import visible_gpus

Requirements = dict[str, str]  # a package's name, and its line in pyproject.toml

PREFETCH_PACKAGES = ("datasets", "tqdm", "pyyaml", "hjson", "psutil", "chardet")
TORCH_PACKAGES = ("torch", "torchvision")  # their builds must match each other and the machine
TEST_EXTRAS = ("images", "4bit", "kernels", "plots", "monitors")
NON_INSTALLING_COMMANDS = ("stop", "status", "logs")
LAST_PYTHON_FILE = Path("runs", ".launch", "python")  # the Python of the latest `start` or `resume`

# Marker files in a virtual environment.
OWNED_MARKER = "made-by-launch.sh"  # only such an environment is ever deleted and rebuilt
UNFINISHED_MARKER = "unfinished"  # an install into it began, and has not finished

# The Python under inspection runs this. If it has our packages, it has `packaging`. If not, pip has a copy of that.
INSPECT_SCRIPT = """
import importlib.metadata, json, site, sys
try:
    from packaging.requirements import Requirement
except ImportError:
    try:
        from pip._vendor.packaging.requirements import Requirement
    except ImportError:
        Requirement = None

versions = {}
unmet = []
for name, line in json.loads(sys.argv[1]).items():
    try:
        versions[name] = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        unmet.append(name)
    else:
        if Requirement and not Requirement(line).specifier.contains(versions[name], prereleases=True):
            unmet.append(name)
site_dirs = [path for path in sys.path if path in (*site.getsitepackages(), site.getusersitepackages())]
print(json.dumps({"versions": versions, "unmet": unmet, "site_dirs": site_dirs}))
"""


@dataclass
class InstalledPackages:
    """What INSPECT_SCRIPT found in one Python, for the requirements that it was asked about."""

    versions: dict[str, str]  # of those that are installed
    unmet: list[str]  # those that are missing, or whose version is out of range
    site_dirs: list[str]


def find_or_install_python(root: Path, command: str) -> str:
    is_checkout = (root / "zeroloop").is_dir() and (root / "pyproject.toml").is_file()
    if not is_checkout:
        return sys.executable  # zeroloop was installed with pip, which brought its dependencies

    required, optional = read_requirements(root, command)
    venv = root / (".venv-prefetch" if command == "prefetch" else ".venv")
    venv_python = venv / "bin/python"
    candidates = [Path(sys.executable), root / ".venv/bin/python", venv_python]
    if command == "resume" or command in NON_INSTALLING_COMMANDS:
        # At boot no environment is active, and a run has to continue with the packages that it had.
        for path in (LAST_PYTHON_FILE, root / LAST_PYTHON_FILE):
            if path.is_file():
                candidates.append(Path(os.fsdecode(path.read_bytes())))
    for python in candidates:
        if has_packages(python, required):
            return str(python)

    if command in NON_INSTALLING_COMMANDS:
        fail(f"{sys.executable} lacks the packages, and no run was started here. Begin with: bash launch.sh start")
    # The lock is held until this process exits. A concurrent launch.sh waits here, and then finds the install done.
    fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_EX)
    if not has_packages(venv_python, required):
        install(root, venv, required, optional)
    return str(venv_python)


def read_requirements(root: Path, command: str) -> tuple[Requirements, Requirements]:
    """Return what the command requires, and the optional packages that a new environment gets as well."""
    pyproject = (root / "pyproject.toml").read_text()

    def read(*keys: str) -> Requirements:
        return {package_name(line): line for key in keys for line in read_toml_list(pyproject, key)}

    if command == "test":
        return read("dependencies", "test"), read(*TEST_EXTRAS)
    required = read("dependencies")
    if command == "prefetch":
        return {name: line for name, line in required.items() if name in PREFETCH_PACKAGES}, {}
    optional = read("kernels") if visible_gpus() else {}
    return required, optional


def read_toml_list(toml: str, key: str) -> list[str]:
    """Python 3.10 has no tomllib, but a TOML list of strings is also a Python literal."""
    _, _, after_key = toml.partition(f"\n{key} = ")
    for bracket in re.finditer(r"\]", after_key):
        with suppress(SyntaxError):  # this bracket is inside a string or a comment, so try the next
            return ast.literal_eval(after_key[: bracket.end()])
    fail(f"pyproject.toml has no list named {key}. Restore it.")


def package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def inspect_python(python: Path, requirements: Requirements) -> InstalledPackages | None:
    """Returns None if that Python does not run."""
    command = [str(python), "-c", INSPECT_SCRIPT, json.dumps(requirements)]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    except (OSError, ValueError, subprocess.CalledProcessError):  # ValueError: a zeroed LAST_PYTHON_FILE
        return None
    last_line = output.splitlines()[-1]  # a sitecustomize may print before it
    return InstalledPackages(**json.loads(last_line))


def has_packages(python: Path, required: Requirements) -> bool:
    if (python.parent.parent / UNFINISHED_MARKER).exists():
        return False
    installed = inspect_python(python, required)
    return installed is not None and not installed.unmet


def install(root: Path, venv: Path, required: Requirements, optional: Requirements) -> None:
    """Install into `venv`, creating it if need be. A torch that is already installed is reused, and never replaced."""
    venv_python = venv / "bin/python"
    for_training = "torch" in required
    from_scratch = must_create_venv(venv)

    torch_requirements = {}
    if for_training:
        torch_requirements = {"torchvision": "torchvision", "torch": required["torch"]}
    base_python = Path(sys.executable) if from_scratch else venv_python
    existing = inspect_python(base_python, torch_requirements)
    if existing is None:
        fail(f"{venv_python} does not run. Delete {venv}, and start again.")
    torch_version = existing.versions.get("torch")
    if torch_version and "torch" in existing.unmet:
        fail(
            f"{base_python} has torch {torch_version}, and zeroloop needs {required['torch']}. An installed torch is "
            "never replaced: upgrade it, or name a Python without one, as in PYTHON=/path/to/python bash launch.sh "
            "start."
        )

    # Chosen before anything is written, since the machine may turn out to need another driver first.
    torch_pins = choose_torch_build().pins if for_training and not torch_version else ()

    beside_torch = f", beside torch {torch_version}" if torch_version else ""
    print_to_stderr(f"Installing into {venv}{beside_torch}. This happens once.")
    if from_scratch:
        create_venv(venv, inherited_site_dirs=existing.site_dirs if torch_version else [])
    (venv / UNFINISHED_MARKER).touch()

    constraints = (root / "constraints.txt").read_text().splitlines()
    if torch_version and f"torch=={torch_version}" not in constraints:
        # Pin the torch that is there instead of ours, and add no torchvision, which would not match it.
        constraints = [line for line in constraints if package_name(line) not in TORCH_PACKAGES]
        constraints += [f"{name}=={version}" for name, version in existing.versions.items()]
        optional = {name: line for name, line in optional.items() if name not in TORCH_PACKAGES}
    elif torch_pins:
        constraints = [line for line in constraints if package_name(line) not in TORCH_PACKAGES]
        constraints += torch_pins
    pip_arguments = list((required | optional).values())
    if for_training:
        pip_arguments += ["-e", str(root)]
    pip_install(venv, pip_arguments, constraints)

    (venv / UNFINISHED_MARKER).unlink()
    if for_training:
        print_to_stderr(f"Installed. For `python train.py` and the `zeroloop` command: source {venv}/bin/activate")


def choose_torch_build() -> driver.TorchBuild:
    """The newest build that this machine's driver and GPUs can run. It exits if they can run none."""
    if driver.cpu_was_asked_for():
        return driver.DEFAULT_BUILD
    if failure := driver.driver_failure():
        fail(f"{failure} Nothing was installed. {driver.CPU_FIX}")
    hardware = driver.Hardware.query()
    build = hardware.best_build()
    if build is None:
        fail(f"{hardware.advice()} Nothing was installed. {driver.CPU_FIX}")
    if build.pins:
        reason = hardware.why_not(driver.DEFAULT_BUILD)
        print_to_stderr(f"note: {reason} So this installs the CUDA {build.cuda} build, {build.pins[0]}.")
    return build


def must_create_venv(venv: Path) -> bool:
    """Whether it is missing or empty, or is a broken one that launch.sh made."""
    if not venv.exists() or not any(venv.iterdir()):
        return True
    if not (venv / OWNED_MARKER).exists():
        return False
    # An interrupted pip can leave a package half unpacked, and would later take it for installed.
    was_interrupted = (venv / UNFINISHED_MARKER).exists()
    return was_interrupted or inspect_python(venv / "bin/python", {}) is None


def create_venv(venv: Path, inherited_site_dirs: list[str]) -> None:
    venv.mkdir(exist_ok=True)
    # The markers are written first and outlast the clean-up, in case that is interrupted too.
    (venv / OWNED_MARKER).touch()
    (venv / UNFINISHED_MARKER).touch()
    for path in venv.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
    (venv / ".gitignore").write_text("*\n")

    command = [sys.executable, "-m", "venv"]
    if not importlib.util.find_spec("ensurepip"):  # Debian packages it separately, and installing it needs sudo
        command.append("--without-pip")
    if subprocess.run([*command, str(venv)], stdout=sys.stderr).returncode != 0:
        fail(f"Python could not make {venv}, for the reason above.")

    # A .pth file, because --system-site-packages would miss a torch that is in another virtual environment.
    pth_lines = [f"import site; site.addsitedir({site_dir!r})\n" for site_dir in inherited_site_dirs]
    site_packages = next(venv.glob("lib/*/site-packages"))
    (site_packages / "inherited.pth").write_text("".join(pth_lines))


def pip_install(venv: Path, arguments: list[str], constraints: list[str]) -> None:
    if not any(venv.glob("lib/*/site-packages/pip")):
        add_pip(venv)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints_file:
        constraints_file.write("\n".join(constraints) + "\n")
        constraints_file.flush()
        run_pip(str(venv / "bin/python"), "install", "-c", constraints_file.name, *arguments)


def add_pip(venv: Path) -> None:
    """Have this Python's pip put one in the environment. Its --python would do, but Ubuntu 22.04's pip lacks that."""
    if not importlib.util.find_spec("pip"):
        fail(f"{sys.executable} has neither ensurepip nor pip. Install python3-venv, or name another as PYTHON.")
    site_packages = next(venv.glob("lib/*/site-packages"))
    run_pip(sys.executable, "install", "--target", str(site_packages), "pip")


def run_pip(python: str, *arguments: str) -> None:
    if subprocess.run([python, "-m", "pip", *arguments], stdout=sys.stderr).returncode != 0:
        fail("pip failed, for the reason above. If that is the network or the disk, fix it and run this command again.")


def print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def fail(message: str) -> NoReturn:
    """Exit as a UserError does. That class is not used, since importing it needs third-party packages."""
    print_to_stderr(f"error: {message}")
    raise SystemExit(2)


if __name__ == "__main__":
    try:
        print(find_or_install_python(root=Path(sys.argv[1]), command=sys.argv[2]))
    except KeyboardInterrupt:
        print_to_stderr("The set-up was interrupted. The same command begins it again.")
        raise SystemExit(130) from None  # the shell's exit status for SIGINT
    except OSError as error:
        fail(f"Cannot set up: {error}. Make the folder writable, or activate a Python that has the packages.")
