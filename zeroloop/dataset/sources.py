"""Resolving a name in `dataset` to its sources: files, a Hugging Face dataset, or an entry of dataset_info.json.

dataset_info.json is LLaMA-Factory's list of named datasets. Nothing here imports torch.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from zeroloop.config import Settings, UserError, notice
from zeroloop.config.messages import did_you_mean
from zeroloop.config.text import read_text
from zeroloop.config.urls import refuse_url, without_urls
from zeroloop.dataset.readers.arrow_reader import number_rows
from zeroloop.dataset.readers.files import data_suffix, read_file
from zeroloop.dataset.readers.listing import list_data_files
from zeroloop.dataset.readers.text import BLOCK_BYTES, SUFFIXES
from zeroloop.dataset.record import ColumnMap, Json, excerpt, normalize_name

if TYPE_CHECKING:
    from datasets import Dataset

DEFAULT_DATASET_DIR = "data"  # where LLaMA-Factory keeps dataset_info.json
# What is read of an entry in that file. A row's own columns show its `formatting`, and whether it is a `ranking`.
ENTRY_KEYS = {"file_name", "hf_hub_url", "subset", "split", "folder", "columns", "tags", "num_samples"}
ENTRY_KEYS |= {"formatting", "ranking"}

EVAL_FILE_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.I)
# name, name:split or name:config:split. A split may have a slice, with colons of its own: train[10:20].
DATASET_SPEC = re.compile(r"(?P<name>[^:\[\]]+)(?::(?P<config>[^:\[\]]+))??(?::(?P<split>(?:[^:\[\]]|\[[^\]]*\])+))?")
HUB_REPO_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass
class Source:
    """A data file, or one split of a Hugging Face dataset."""

    label: str  # the file's path, or name:config:split
    hf_dataset: Dataset | None = None  # None for a file
    column_map: ColumnMap = field(default_factory=dict)
    num_samples: int | None = None  # of its entry in dataset_info.json, over all of that entry's files
    part_index: int = 0  # which name in `dataset` or `eval_dataset` it belongs to

    def rows(self, known_columns: Collection[str], released_rules: bool = False) -> Iterator[tuple[str, Json]]:
        """Yield (location, row). A malformed row is yielded as a BadRow."""
        if self.hf_dataset is None:
            return read_file(Path(self.label), {*known_columns, *self.column_map.values()}, released_rules)
        return number_rows(without_media_decoding(self.hf_dataset))

    def media_folders(self, settings: Settings) -> list[str]:
        """The folders in which a relative image path is looked up, in order."""
        folders = []
        if settings.media_dir is not None:
            folders.append(settings.media_dir)

        if self.hf_dataset is None:
            folders.append(os.path.dirname(self.label))
        else:
            name = self.label.split(":")[0]
            folders.append(name if os.path.isdir(name) else os.curdir)

        # In LLaMA-Factory, image paths are relative to the folder of dataset_info.json.
        if settings.dataset_dir or self.column_map:
            folders.append(settings.dataset_dir or DEFAULT_DATASET_DIR)
        return [os.path.abspath(folder) for folder in folders]

    def is_same_file(self, path: str) -> bool:
        return os.path.exists(path) and os.path.exists(self.label) and os.path.samefile(path, self.label)

    def identity(self) -> list[Json]:
        """This source's part of the cache key. It covers the content and not the path, so a moved file still hits."""
        if self.hf_dataset is None:
            path = Path(self.label)
            return [self.column_map, data_suffix(path), hash_file(path)]
        file_hashes = [hash_file(Path(file["filename"])) for file in self.hf_dataset.cache_files]
        return [self.column_map, str(self.hf_dataset.split), file_hashes or self.hf_dataset._fingerprint]


def find_sources(name: str, settings: Settings, is_eval: bool, released_rules: bool = False) -> list[Source]:
    """Resolve one name. An entry of dataset_info.json is tried first, then a local path, then the Hugging Face Hub."""
    refuse_url(name, "eval_dataset" if is_eval else "dataset")
    dataset_dir = Path(settings.dataset_dir or DEFAULT_DATASET_DIR)
    split = settings.eval_dataset_split if is_eval else settings.dataset_split
    split_does_not_apply = (
        f"The split {split} does not apply to {name}, which is read as it is. To use fewer rows, set max_samples."
    )

    dataset_info = {} if Path(name).is_file() else read_dataset_info(dataset_dir / "dataset_info.json")
    if name in dataset_info:
        if split:
            notice(split_does_not_apply)
        return sources_from_dataset_info(name, dataset_info[name], dataset_dir, released_rules)

    local_paths = [Path(name)]
    if settings.dataset_dir:
        local_paths.append(dataset_dir / name)
    for path in local_paths:
        needs_datasets = split or settings.dataset_config or (path / "dataset_dict.json").exists()
        if needs_datasets and path.is_dir():
            return [load_hf_dataset(str(path), settings.dataset_config, split, is_eval=is_eval)]
        if files := find_files(path, released_rules, warn_of_eval_files=not is_eval):
            if split:
                all_names = settings.eval_dataset if is_eval else settings.dataset
                if len(all_names) == 1:
                    raise UserError(split_does_not_apply)
                notice(split_does_not_apply)  # the split may be meant for one of the other names
            return [Source(str(file)) for file in files]

    spec = DATASET_SPEC.fullmatch(name)
    if spec and (Path(spec["name"]).is_dir() or could_be_on_hub(spec["name"])):
        config = spec["config"] or settings.dataset_config
        hint = did_you_mean(name, dataset_info)
        return [load_hf_dataset(spec["name"], config, spec["split"] or split, is_eval=is_eval, hint=hint)]

    nearby_files = [str(path) for folder in (Path(name).parent, dataset_dir) for path in folder.glob("*")]
    hint = did_you_mean(name, [*nearby_files, *dataset_info]) or " Check the path."
    raise UserError(f"No data file matches {name}.{hint}")


def could_be_on_hub(name: str) -> bool:
    """A name with a data file's suffix is a mistyped path, so the Hub is not asked for it."""
    is_file_name = data_suffix(Path(name)) in (*SUFFIXES, ".xls", ".zip")
    return bool(HUB_REPO_ID.fullmatch(name)) and not is_file_name


def find_files(path: Path, released_rules: bool, warn_of_eval_files: bool) -> list[Path]:
    """The data files that a file name, a folder or a glob pattern stands for, sorted."""
    files = list_data_files(path, released_rules)
    if path.is_dir():
        eval_files = [file for file in files if EVAL_FILE_NAME.search(str(file.relative_to(path)))]
        if eval_files and warn_of_eval_files:
            notice(f"All of {path} is trained on, {min(eval_files)} too. To hold it out, name the files one by one.")
    return files


def read_dataset_info(path: Path) -> dict[str, Json]:
    """The entries of dataset_info.json by name, or none if there is no such file."""
    if not path.is_file():
        return {}
    try:
        entries = json.loads(read_text(path, "dataset list"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Fix it.") from None
    return entries if isinstance(entries, dict) else {}


def sources_from_dataset_info(name: str, entry: Json, dataset_dir: Path, released_rules: bool) -> list[Source]:
    entry_label = f"{name} in {dataset_dir / 'dataset_info.json'}"
    try:
        columns_and_tags = {**entry.get("columns", {}), **entry.get("tags", {})}
    except (AttributeError, TypeError):
        raise UserError(f"{entry_label} must be an object, and so must its columns and tags.") from None
    column_map = {key: normalize_name(value) for key, value in columns_and_tags.items() if value}
    if "kto_tag" in column_map:
        raise UserError(
            f"{entry_label} marks some answers as unwanted (kto_tag). Save the wanted ones to a file, and name it."
        )
    num_samples = entry.get("num_samples")
    if num_samples is not None and (type(num_samples) is not int or num_samples < 1):
        raise UserError(f"{entry_label} has num_samples {excerpt(num_samples)}. Give a whole number of rows, from 1.")
    refuse_url(entry.get("hf_hub_url", entry.get("file_name")), entry_label)
    if unused_keys := [key for key, value in entry.items() if key not in ENTRY_KEYS and value is not None]:
        notice(f"These keys of {entry_label} are not used: {', '.join(unused_keys)}.")

    if "hf_hub_url" in entry:
        source = load_hf_dataset(
            entry["hf_hub_url"], entry.get("subset"), entry.get("split"), data_dir=entry.get("folder")
        )
        return [replace(source, column_map=column_map, num_samples=num_samples)]
    if "file_name" in entry:
        path = dataset_dir / str(entry["file_name"])
        files = find_files(path, released_rules, warn_of_eval_files=False)
        if not files:
            raise UserError(f"{entry_label} names {path}, which does not exist. Correct its file_name.")
        return [Source(str(file), column_map=column_map, num_samples=num_samples) for file in files]
    raise UserError(f"{entry_label} has neither file_name nor hf_hub_url. Download the data, and give its file_name.")


def load_hf_dataset(
    name: str,
    config: str | None,
    split: str | None,
    *,
    is_eval: bool = False,
    data_dir: str | None = None,
    hint: str = "",
) -> Source:
    """Load one split with `datasets`, from the Hub or a folder. If that fails, `hint` ends the error message."""
    import datasets  # slow to import, and not needed for plain files

    try:
        if Path(name, "dataset_dict.json").exists():
            dataset = datasets.load_from_disk(name)
        else:
            dataset = datasets.load_dataset(name, config, data_dir=data_dir, split=split)
    except Exception as error:  # `datasets` passes on the errors of the network, the Hub and each file format
        reason = without_urls(str(error)).strip().rstrip(".")  # a download's URL may be signed
        hint = hint or " Check the name, the config, the split and the network."
        raise UserError(f"{name} is not a file here, and `datasets` cannot load it: {reason}.{hint}") from None

    if isinstance(dataset, datasets.DatasetDict):
        split = split or default_split(dataset, is_eval)
        if split not in dataset:
            raise UserError(
                f"{name} has no split {split}, only {', '.join(dataset)}. Name one, as in {name}:{min(dataset)}."
            )
        dataset = dataset[split]
    label = ":".join(part for part in (name, config, split) if part)
    return Source(label, dataset)


def default_split(splits: Collection[str], is_eval: bool) -> str:
    if is_eval:
        for split in ("validation", "test"):
            if split in splits:
                return split
    return "train"


def without_media_decoding(dataset: Dataset) -> Dataset:
    """A view of the dataset that gives images and other media as paths and bytes. `cast` would copy all the data."""
    dataset = dataset.with_format(None)  # a shallow copy with its own features, which are then safe to change
    features = [dataset.info.features]
    while features:
        feature = features.pop()
        if isinstance(feature, dict):
            features += feature.values()
        elif hasattr(feature, "feature"):  # a list of some feature
            features.append(feature.feature)
        elif type(feature).__name__ in ("Image", "Video", "Audio"):
            feature.decode = False
    return dataset


def hash_file(path: Path) -> str:
    sha256 = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                sha256.update(block)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    return sha256.hexdigest()
