"""The code's part of the cache key: hashes of every Python file that can change what `encode` returns."""

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path

from zeroloop.dataset.sources import hash_file
from zeroloop.dataset.tokenization import EncodeFunction

PIPELINE_FOLDER = Path(__file__).parent  # zeroloop/dataset
DECODING_FILE = Path(__file__).parents[1] / "config" / "text.py"


def code_hashes(encode: EncodeFunction) -> list[str]:
    """The hashes of this folder and its subfolders, of the file that defines `encode`, and of that file's imports."""
    files = set(PIPELINE_FOLDER.rglob("*.py")) | {DECODING_FILE} | user_files(encode)
    return sorted(hash_file(file) for file in files)


def user_files(encode: EncodeFunction) -> set[Path]:
    """The file that defines `encode`, and all that it imports from its own folder, directly or not."""
    encode_file = Path(inspect.getfile(encode)).resolve()
    project_folder = encode_file.parent
    files = {encode_file}

    # The module's globals show where its functions, classes and modules came from, however they were imported.
    for value in encode.__globals__.values():
        if file_name := getattr(inspect.getmodule(value), "__file__", None):
            file = Path(file_name).resolve()
            if file.parent == project_folder:
                files.add(file)

    # They do not show where a constant came from, so the import statements are followed too.
    unvisited = list(files)
    while unvisited:
        new_files = set(imported_files(unvisited.pop(), project_folder)) - files
        files |= new_files
        unvisited += new_files
    return files


def imported_files(file: Path, project_folder: Path) -> Iterator[Path]:
    """The files in and below `project_folder` that the import statements of `file` name."""
    if file.suffix != ".py":
        return
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from module_files(alias.name, project_folder)
        elif isinstance(node, ast.ImportFrom):
            is_relative = node.level > 0
            folder = file.parents[node.level - 1] if is_relative else project_folder
            for alias in node.names:  # each name may be a submodule
                dotted_name = f"{node.module}.{alias.name}" if node.module else alias.name
                yield from module_files(dotted_name, folder)


def module_files(dotted_name: str, folder: Path) -> Iterator[Path]:
    """The files that importing a.b.c from `folder` runs: those of a, a.b and a.b.c, as far as they exist."""
    parts = dotted_name.split(".")
    if parts[0] == "zeroloop":  # the files of it that decide the tokens are hashed anyway
        return
    for part in parts:
        for file in (folder / f"{part}.py", folder / part / "__init__.py"):
            if file.is_file():
                yield file
        folder = folder / part
