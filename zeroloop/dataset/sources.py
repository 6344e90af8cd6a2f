"""What a name in `dataset` stands for: files, a Hugging Face dataset, or an entry of dataset_info.json."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zeroloop.config import Settings, UserError, notice
from zeroloop.config.messages import did_you_mean
from zeroloop.config.text import read_text
from zeroloop.dataset.readers.files import SUFFIXES, numbered, read_file, suffix
from zeroloop.dataset.record import plain

# `datasets` leaves the result of each `map` or `shuffle` as a cache file beside the rows that it saved.
NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state)\.json|(readme|licen[cs]e|requirements)\.txt|cache-[0-9a-f]{16}.*\.arrow", re.I
)
HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.I)
# name, name:split or name:config:split. A slice has colons of its own, inside its brackets.
HUB_NAME = re.compile(r"([^:\[\]]+)(?::([^:\[\]]+))??(?::((?:[^:\[\]]|\[[^\]]*\])+))?")


@dataclass
class Source:
    """A file, or one split of a `datasets` dataset."""

    label: str
    dataset: Any = None
    names: dict[str, str] = field(default_factory=dict)  # dataset_info.json's `columns` and `tags`

    def rows(self, known: Collection[str]) -> Iterator[tuple[str, Any]]:
        if self.dataset is None:
            return read_file(Path(self.label), {*known, *self.names.values()})
        return numbered(undecoded(self.dataset))

    def folders(self, settings: Settings) -> list[str]:
        """Where a relative image path may start, in order. LLaMA-Factory's start beside dataset_info.json."""
        name = self.label if self.dataset is None else self.label.split(":")[0]
        own = name if os.path.isdir(name) else os.path.dirname(name) if self.dataset is None else os.curdir
        listed = settings.dataset_dir or ("data" if self.names else None)
        return [os.path.abspath(folder) for folder in (settings.media_dir, own, listed) if folder is not None]

    def is_at(self, path: str) -> bool:
        return os.path.exists(path) and os.path.exists(self.label) and os.path.samefile(path, self.label)

    def identity(self) -> list[Any]:
        """All that decides its rows, and nothing of where it lies."""
        if self.dataset is None:
            return [self.names, suffix(Path(self.label)), hash_file(Path(self.label))]
        files = [hash_file(Path(each["filename"])) for each in self.dataset.cache_files]
        return [self.names, str(self.dataset.split), files or self.dataset._fingerprint]


def undecoded(dataset: Any) -> Any:
    """The dataset with its images and other media as their files' paths and bytes. `cast` would copy all of it."""
    dataset = dataset.with_format(None)  # a copy, with features of its own
    waiting = [dataset.info.features]
    while waiting:
        feature = waiting.pop()
        if isinstance(feature, dict):
            waiting += feature.values()
        elif hasattr(feature, "feature"):
            waiting.append(feature.feature)
        elif type(feature).__name__ in ("Image", "Video", "Audio"):
            feature.decode = False
    return dataset


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    return digest.hexdigest()


def find_sources(name: str, settings: Settings, held_out: bool) -> list[Source]:
    folder = Path(settings.dataset_dir or "data")  # where LLaMA-Factory keeps it
    entries = {} if Path(name).is_file() else registry(folder / "dataset_info.json")
    split = settings.eval_dataset_split if held_out else settings.dataset_split
    unsplit = f"The split {split} does not apply to {name}, which is read as it is. To use fewer rows, set max_samples."
    if name in entries:
        if split:
            notice(unsplit)
        return registered(name, entries[name], folder)
    for path in [Path(name), *([folder / name] if settings.dataset_dir else [])]:
        if (split or settings.dataset_config or (path / "dataset_dict.json").exists()) and path.is_dir():
            return [from_datasets(str(path), settings.dataset_config, split, held_out)]
        if files := files_at(path, held_out):
            if split and len(settings.eval_dataset if held_out else settings.dataset) == 1:
                raise UserError(unsplit)
            if split:  # it is meant for another of the names
                notice(unsplit)
            return [Source(str(file)) for file in files]
    parts = HUB_NAME.fullmatch(name)
    if parts and (
        Path(parts[1]).is_dir() or (re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", parts[1]) and not is_path(parts[1]))
    ):
        config = parts[2] or settings.dataset_config
        return [from_datasets(parts[1], config, parts[3] or split, held_out, did_you_mean(name, entries))]
    beside = [str(path) for parent in (Path(name).parent, folder) for path in parent.glob("*")]
    raise UserError(f"No data file matches {name}.{did_you_mean(name, [*beside, *entries]) or ' Check the path.'}")


def is_path(name: str) -> bool:
    """Whether a name that matches nothing was meant as a file, so that the Hub need not be asked."""
    return suffix(Path(name)) in (*SUFFIXES, ".xlsx", ".zip")


def files_at(path: Path, held_out: bool) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        visible = (each for each in path.rglob("*") if not re.search(r"(^|/)(\.|__)", str(each.relative_to(path))))
        found = [each for each in visible if suffix(each) in SUFFIXES and not NOT_DATA.fullmatch(each.name)]
        if not found:
            raise UserError(f"The folder {path} holds no data. Its files must end in one of {', '.join(SUFFIXES)}.")
        if not held_out and (doubtful := [each for each in found if HELD_OUT.search(str(each.relative_to(path)))]):
            notice(f"All of {path} is trained on, {min(doubtful)} too. To hold it out, name the files one by one.")
    else:
        found = [each for each in map(Path, glob.glob(str(path), recursive=True)) if not NOT_DATA.fullmatch(each.name)]
    # A link to nothing stays, so that reading it fails instead of leaving its rows out.
    return sorted((each for each in found if each.is_file() or not each.exists()), key=str)


def registry(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        entries = json.loads(read_text(path, "dataset list"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it.") from None
    return entries if isinstance(entries, dict) else {}


def registered(name: str, entry: Any, folder: Path) -> list[Source]:
    where = f"{name} in {folder / 'dataset_info.json'}"
    try:
        mapped = {**entry.get("columns", {}), **entry.get("tags", {})}
    except (AttributeError, TypeError):
        raise UserError(f"{where} must be an object, and so must its columns and tags.") from None
    names = {key: plain(value) for key, value in mapped.items() if value}
    if "kto_tag" in names:
        raise UserError(
            f"{where} marks some answers as unwanted (kto_tag). Save the wanted ones to a file, and name it."
        )
    if "num_samples" in entry:
        raise UserError(f"{where} sets num_samples. Remove it, and set max_samples instead.")
    if "hf_hub_url" in entry:
        sources = [
            from_datasets(entry["hf_hub_url"], entry.get("subset"), entry.get("split"), False, "", entry.get("folder"))
        ]
    elif "file_name" in entry:
        sources = [Source(str(file)) for file in files_at(folder / str(entry["file_name"]), True)]
    else:
        raise UserError(f"{where} has neither file_name nor hf_hub_url. Download the data, and give its file_name.")
    if not sources:
        raise UserError(
            f"{where} names {folder / str(entry['file_name'])}, which does not exist. Correct its file_name."
        )
    return [Source(source.label, source.dataset, names) for source in sources]


def from_datasets(
    name: str, config: str | None, split: str | None, held_out: bool, hint: str = "", folder: str | None = None
) -> Source:
    import datasets

    try:
        if Path(name, "dataset_dict.json").exists():
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, config, data_dir=folder, split=split)
    except Exception as error:  # `datasets` passes on the errors of the network, the Hub and each file format
        raise UserError(
            f"{name} is not a file here, and `datasets` cannot load it: {str(error).strip().rstrip('.')}."
            f"{hint or ' Check the name, the config, the split and the network.'}"
        ) from None
    if isinstance(found, datasets.DatasetDict):
        split = split or next((each for each in ("validation", "test") if held_out and each in found), "train")
        if split not in found:
            raise UserError(
                f"{name} has no split {split}, only {', '.join(found)}. Name one, as in {name}:{min(found)}."
            )
        found = found[split]
    return Source(":".join(filter(None, [name, config, split])), found)
