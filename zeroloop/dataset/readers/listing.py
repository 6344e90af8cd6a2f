"""Which files a folder or a glob pattern stands for. Each file is either read, or named in a notice as passed over."""

import glob
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

from zeroloop.config import UserError, notice
from zeroloop.dataset.readers.files import data_suffix
from zeroloop.dataset.readers.released import was_listed
from zeroloop.dataset.readers.text import SUFFIXES

# Files that have a data file's suffix but are not data. `datasets` writes a cache-*.arrow for each `map` or `shuffle`,
# and Excel keeps a ~$*.xlsx beside an open workbook.
NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|(readme|licen[cs]e|requirements)\.txt|cache-[0-9a-f]{16}.*\.arrow"
    r"|~\$.*\.xlsx",
    re.IGNORECASE,
)
HIDDEN_PREFIXES = (".", "__")
MAX_NAMED_FILES = 10  # with one suffix; more, such as a dataset's images, are named by a pattern and counted

# Each path that was found, with the reason why it is passed over, or None if it is read.
Listing = Iterator[tuple[Path, str | None]]


def list_data_files(path: Path, released_rules: bool = False) -> list[Path]:
    """The data files that a file name, a folder or a glob pattern stands for, sorted."""
    if path.is_file():
        return [path]
    is_folder = path.is_dir()
    if path.exists() and not is_folder:
        raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    files = []
    passed_over = defaultdict(list)
    for found, reason in walk_folder(path) if is_folder else match_pattern(path):
        if reason is None and released_rules and is_folder and not was_listed(found, path):
            reason = "not read when this run began"
        if reason is None:
            files.append(found)
        else:
            passed_over[reason].append(found.relative_to(path) if is_folder else found)

    if passed_over:
        groups = [f"{describe_files(paths)} ({reason})" for reason, paths in sorted(passed_over.items())]
        notice(f"Passed over in {path}: {'; '.join(groups)}.")
    if is_folder and not files:
        raise UserError(f"The folder {path} holds no data. Its files must end in one of {', '.join(SUFFIXES)}.")
    note_possible_copies(files)
    return sorted(files, key=str)


def note_possible_copies(files: list[Path]) -> None:
    """A workbook often lies beside its export, and a compressed file beside its content."""
    files_by_stem = defaultdict(list)
    for file in sorted(files):
        if data_suffix(file) in SUFFIXES:  # a pattern's rows.1 and rows.2 are shards
            stem = file.name.lower().rpartition(data_suffix(file))[0]
            files_by_stem[file.parent, stem].append(file)
    for same_stem in files_by_stem.values():
        if len(same_stem) > 1:
            names = " and ".join(quoted_if_unprintable(str(file)) for file in same_stem)
            notice(f"{names} are each read. If they hold the same rows, name the files by a pattern such as '*.csv'.")
            return


def walk_folder(root: Path) -> Listing:
    """Everything below `root`, through links too. A folder with several names is listed once, by its real one."""
    visited = set(root.resolve().parents)  # a link that leads upwards would bring in the folder's neighbours
    pending = deque([root])
    while pending:
        folder = pending.popleft()
        if folder.resolve() in visited:
            yield folder, "a link to a folder that is read already, or that holds this one"
            continue
        visited.add(folder.resolve())
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            yield folder, f"cannot be opened: {error.strerror}"
            continue

        for path in paths:
            if path.name.startswith(HIDDEN_PREFIXES):
                yield path, "hidden"
            elif os.path.isdir(path) and path.is_symlink():
                pending.append(path)
            elif os.path.isdir(path):
                pending.appendleft(path)
            elif data_suffix(path) in SUFFIXES:
                yield path, reason_to_pass_over(path)
            elif os.path.exists(path):
                yield path, "not a format that is read"
            else:
                yield path, "a broken link"


def match_pattern(pattern: Path) -> Listing:
    """The pattern is the user's own choice of files, so their suffixes do not matter."""
    matches = [Path(match) for match in glob.glob(str(pattern), recursive=True)]
    parents = {parent for match in matches for parent in match.parents}
    for path in matches:
        if path not in parents:  # `**` matches the folders as well as the files in them
            yield path, reason_to_pass_over(path)


def reason_to_pass_over(path: Path) -> str | None:
    if NOT_DATA.fullmatch(path.name):
        return "not data, by its name"
    # A broken link is kept, so that reading it fails.
    if os.path.exists(path) and not os.path.isfile(path):
        return "not a file"
    return None


def describe_files(paths: list[Path]) -> str:
    paths_by_suffix = defaultdict(list)
    for path in sorted(paths):
        paths_by_suffix[path.suffix].append(path)

    names = []
    for suffix, group in paths_by_suffix.items():
        if len(group) <= MAX_NAMED_FILES:
            names += [quoted_if_unprintable(str(path)) for path in group]
        else:
            pattern = os.path.join(os.path.commonpath(group), f"*{suffix}")
            names.append(f"{len(group):,} files {quoted_if_unprintable(pattern)}")
    return ", ".join(names)


def quoted_if_unprintable(name: str) -> str:
    """A file's name may hold a line break, a terminal escape, or bytes that are not text."""
    return name if name.isprintable() else repr(name)
