"""The root files (train.py and its neighbours): finding them, `zeroloop train`, and `zeroloop init`."""

import importlib
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from zeroloop.config import UserError, print_rank0
from zeroloop.config.project import SHIPPED_PROJECT
from zeroloop.run.identity import ROOT_FILES
from zeroloop.tools.flags import Parser

COPIED = (*ROOT_FILES, "launch.sh", "hostfile.example", "ds_configs", "recipes", "examples/edits")
INIT_DESCRIPTION = "Copy the training loop, with configs, recipes and example edits, to a folder. Overwrites nothing."


def root() -> Path:
    """The working folder if it holds a copy of the root files, so that edits count. Otherwise the shipped ones'."""
    working_folder = Path.cwd()
    has_root_files = all((working_folder / name).is_file() for name in ROOT_FILES)
    # Another project may have files of the same names.
    if has_root_files and b"zeroloop" in (working_folder / "train.py").read_bytes():
        return working_folder
    return SHIPPED_PROJECT


def train_script() -> ModuleType:
    """The train.py in `root()`."""
    return import_root_file("train", root())


def shipped(name: str) -> ModuleType:
    """A root file as it ships with this release, whatever copy the working folder holds."""
    return import_root_file(name, SHIPPED_PROJECT)


def import_root_file(name: str, folder: Path) -> ModuleType:
    sys.path.insert(0, str(folder))  # the root files import each other by their bare names
    return importlib.import_module(name)


def train(arguments: Sequence[str]) -> None:
    train_script().main(arguments)


def init(arguments: Sequence[str]) -> None:
    parser = Parser("init", INIT_DESCRIPTION)
    parser.add_argument("folder", metavar="DIR", type=Path)
    target = parser.parse_args(arguments).folder.expanduser()
    try:
        copy_project(target)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename or target}: {error.strerror}. Choose another folder.") from None
    python = shlex.quote(sys.executable)
    print_rank0(f"Copied {', '.join(COPIED)} from {SHIPPED_PROJECT} to {target}.")
    print_rank0(f"Edit them freely. To train, run this in that folder: PYTHON={python} bash launch.sh start")


def copy_project(target: Path) -> None:
    """Copy the files that `target` lacks. If any that it has differs from ours, copy nothing."""
    sources = {target / file.relative_to(SHIPPED_PROJECT): file for file in shipped_files()}
    conflicts = [
        str(destination)
        for destination, source in sources.items()
        if destination.exists() and destination.read_bytes() != source.read_bytes()
    ]
    if conflicts:
        raise UserError(f"This would overwrite {', '.join(conflicts)}. Choose another folder, or move that away.")
    for destination, source in sources.items():
        if not destination.exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination)  # without its permissions, since an install may be read-only


def shipped_files() -> list[Path]:
    paths = []
    for name in COPIED:
        path = SHIPPED_PROJECT / name
        paths += [path, *sorted(path.rglob("*"))]
    return [path for path in paths if path.is_file() and path.suffix != ".pyc"]
