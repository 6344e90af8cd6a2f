"""Prepared rows are kept under a key of all that made them, so that an edit is never served stale tokens."""

import ast
import hashlib
import inspect
import json
import os
import shutil
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from zeroloop.config import Settings, UserError
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.images import stamp
from zeroloop.dataset.sources import find_sources, hash_file
from zeroloop.dataset.store import TokenizedDataset, read_facts
from zeroloop.dataset.workers import Encode, Job, write_rows


def tokenize_dataset(
    encode: Encode, encoder: ChatTokenizer, settings: Settings, held_out: bool = False
) -> TokenizedDataset:
    """The rows of `dataset`, or of `eval_dataset`, through `encode(record, encoder, settings)` or from the cache."""
    names = settings.eval_dataset if held_out else settings.dataset
    sources = [source for name in names for source in find_sources(name, settings, held_out)]
    if settings.preview_file and any(source.is_at(settings.preview_file) for source in sources):
        raise UserError(f"preview_file is {settings.preview_file}, which would overwrite the data. Name another file.")
    libraries = [version(name) for name in ("transformers", "tokenizers", "jinja2")]
    key = digest([[source.identity() for source in sources], encoder.identity, code_of(encode), libraries])
    root = cache_root(settings) / key
    folders = [source.folders(settings) for source in sources]
    try:
        found = look_up(root, settings, folders)
        if not found:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / "lock"):  # nodes may share this disk
                found = look_up(root, settings, folders) or fill(root, Job(sources, encode, encoder, settings))
    except OSError as error:
        raise UserError(
            f"Cannot keep the tokens in {root.parent}: {error}. Make room, or set token_cache_dir."
        ) from None
    folder, facts = found
    return TokenizedDataset(folder, facts | {"sources": [source.label for source in sources]}, encoder.processor)


def cache_root(settings: Settings) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (
        Path(settings.token_cache_dir or os.environ.get("ZEROLOOP_CACHE") or home / "zeroloop").expanduser() / "tokens"
    )


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def code_of(encode: Encode) -> list[str]:
    """The digests of this folder, of the file that defines `encode`, and of the user's files that it imports."""
    own = Path(inspect.getfile(encode)).resolve()
    loaded = (getattr(inspect.getmodule(value), "__file__", None) for value in encode.__globals__.values())
    found = {own, *(path for name in loaded if name and (path := Path(name).resolve()).parent == own.parent)}
    waiting = list(found)
    while waiting:
        new = set(imported_by(waiting.pop(), own.parent)) - found
        found |= new
        waiting += new
    return [encode.__qualname__, *sorted(map(hash_file, {*found, *Path(__file__).parent.rglob("*.py")}))]


def imported_by(path: Path, home: Path) -> Iterator[Path]:
    """The files in and below `home` that a file's imports name. Its globals cannot say whence a constant came."""
    for node in ast.walk(ast.parse(path.read_bytes(), path)) if path.suffix == ".py" else ():
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            place, parts = path.parents[level - 1] if level else home, f"{module}.{alias.name}".strip(".").split(".")
            for part in parts if parts[0] != "zeroloop" else ():
                yield from filter(Path.is_file, (place / f"{part}.py", place / part / "__init__.py"))
                place /= part


def look_up(root: Path, settings: Settings, folders: list[list[str]]) -> tuple[Path, dict[str, Any]] | None:
    """The entry that was made with the same values of every setting that its making read, and the same images."""
    for folder in sorted(root.glob("rows-*")):
        facts = read_facts(folder)
        if (
            facts
            and all(repr(getattr(settings, name, None)) == value for name, value in facts["settings"].items())
            and facts["folders"] in (None, folders)
            and all(stamp(path) == was for path, was in facts["files"].items())
        ):
            return folder, facts
    return None


def fill(root: Path, job: Job) -> tuple[Path, dict[str, Any]]:
    """Write under a name that no reader looks for, so that a killed preparation leaves nothing half-valid."""
    partial = root / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        facts = write_rows(job, partial)
        folder = root / f"rows-{digest([facts['settings'], facts['folders']])}"
        shutil.rmtree(folder, ignore_errors=True)  # a damaged entry, or one whose images have changed
        return partial.rename(folder), facts
    finally:
        shutil.rmtree(partial, ignore_errors=True)
