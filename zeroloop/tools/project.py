"""The root files: finding them, running them and copying them out."""

import importlib
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zeroloop.config import UserError, print_rank0
from zeroloop.config.project import SHIPPED_PROJECT
from zeroloop.run.identity import ROOT_FILES
from zeroloop.tools.flags import Parser

COPIED = (*ROOT_FILES, "launch.sh", "hostfile.example", "ds_configs", "recipes", "examples/edits")


def root() -> Path:
    """The working folder if it holds a copy of the loop, whose edits must never be ignored; else the original."""
    here = Path.cwd()
    ours = all((here / name).is_file() for name in ROOT_FILES) and b"zeroloop" in (here / "train.py").read_bytes()
    return here if ours else SHIPPED_PROJECT


def script() -> Any:
    """train.py, which imports its neighbours by their bare names."""
    sys.path.insert(0, str(root()))
    return importlib.import_module("train")


def shipped(name: str) -> Any:
    """One of the root files as it ships with this release, whatever copy the working folder holds."""
    sys.path.insert(0, str(SHIPPED_PROJECT))
    return importlib.import_module(name)


def train(arguments: Sequence[str]) -> None:
    script().main(arguments)


def init(arguments: Sequence[str]) -> None:
    parser = Parser("init", "Copy the loop, with configs, recipes and example edits, to a folder. Overwrites nothing.")
    parser.add_argument("folder", metavar="DIR", type=Path)
    target = parser.parse_args(arguments).folder.expanduser()
    found = (path for name in COPIED for path in (SHIPPED_PROJECT / name, *sorted((SHIPPED_PROJECT / name).rglob("*"))))
    copies = {
        target / path.relative_to(SHIPPED_PROJECT): path for path in found if path.is_file() and path.suffix != ".pyc"
    }
    try:
        if taken := [str(new) for new, old in copies.items() if new.exists() and new.read_bytes() != old.read_bytes()]:
            raise UserError(f"This would overwrite {', '.join(taken)}. Choose another folder, or move that away.")
        for new, old in copies.items():
            if not new.exists():
                new.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(old, new)  # without its mode, since an install may be read-only
    except OSError as error:
        raise UserError(f"Cannot write {error.filename or target}: {error.strerror}. Choose another folder.") from None
    print_rank0(f"{target} holds {', '.join(COPIED)}, as they are now in {SHIPPED_PROJECT}.")
    print_rank0(
        f"Edit them freely. In that folder, this trains: PYTHON={shlex.quote(sys.executable)} bash launch.sh start"
    )
