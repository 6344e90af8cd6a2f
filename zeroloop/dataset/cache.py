"""The token cache: a dataset is tokenized once, and reused until anything that decides its tokens changes.

An entry is the folder tokens/KEY/rows-HASH. KEY covers what is known beforehand: the content of the data, the
tokenizer, the chat template, the code and the libraries. Which settings and image files matter is known only after
`encode` has run, so those are saved in the entry's metadata, and compared at each lookup. So are the checksums of its
files: a damaged entry is made again.
"""

import hashlib
import json
import os
import re
import shutil
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from zeroloop.checkpointing.atomic import commit_folder, draft_folder
from zeroloop.config import Settings, UserError, notice
from zeroloop.config.terminal import printable
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.chat.turns import any_of
from zeroloop.dataset.code_hashes import code_hashes
from zeroloop.dataset.image_files import file_stamp
from zeroloop.dataset.record import Json
from zeroloop.dataset.released_rules import tokenize_as_the_run_began
from zeroloop.dataset.sampling import note_max_samples, with_num_samples_at_most
from zeroloop.dataset.sources import Source, find_sources
from zeroloop.dataset.store import Metadata, Part, TokenizedDataset, has_intact_files, read_metadata
from zeroloop.dataset.tokenization import EncodeFunction, TokenizationJob

TOKENIZING_LIBRARIES = ("transformers", "tokenizers", "jinja2", "chardet")


class CacheEntry(NamedTuple):
    folder: Path
    metadata: Metadata


def tokenize_dataset(
    encode: EncodeFunction, chat_tokenizer: ChatTokenizer, settings: Settings, is_eval: bool = False
) -> TokenizedDataset:
    """Run `encode(record, chat_tokenizer, settings)` over every row, or load the result from the cache.

    The rows are those of `settings.dataset`, or of `settings.eval_dataset` if `is_eval`.
    """

    def tokenize(released_rules: bool) -> TokenizedDataset:
        sources, parts = find_parts(settings, is_eval, released_rules)
        job = TokenizationJob(sources, encode, chat_tokenizer, settings, released_rules)
        entry = find_or_create_entry(job, settings)
        return TokenizedDataset(entry.folder, entry.metadata, parts, chat_tokenizer.processor, released_rules)

    try:
        dataset = tokenize_as_the_run_began(tokenize, settings, is_eval)
    except UserError as error:  # it may quote a row, a column's name or a file's
        raise UserError(printable(str(error))) from None

    note_max_samples(dataset, settings, is_eval)
    return with_num_samples_at_most(dataset, settings.seed) if is_eval else dataset


def find_parts(settings: Settings, is_eval: bool, released_rules: bool) -> tuple[list[Source], list[Part]]:
    """All the sources in order, and which of them each name stands for."""
    sources = []
    parts = []
    for index, name in enumerate(settings.eval_dataset if is_eval else settings.dataset):
        own_sources = find_sources(name, settings, is_eval, released_rules)
        num_samples = own_sources[0].num_samples
        if num_samples and settings.max_samples_per_dataset:
            num_samples = min(num_samples, settings.max_samples_per_dataset)
        sources += [replace(source, part_index=index) for source in own_sources]
        parts.append(Part(name, [source.label for source in own_sources], num_samples))

    if settings.preview_file and any(source.is_same_file(settings.preview_file) for source in sources):
        raise UserError(f"preview_file is {settings.preview_file}, which would overwrite the data. Name another file.")
    return sources, parts


def find_or_create_entry(job: TokenizationJob, settings: Settings) -> CacheEntry:
    key_folder = cache_root(settings) / cache_key(job)
    try:
        entry = find_entry(key_folder, settings, job.media_folders)
        if not entry:
            key_folder.mkdir(parents=True, exist_ok=True)
            with FileLock(key_folder / "lock"):  # several nodes may share this disk, and one may have made it meanwhile
                entry = find_entry(key_folder, settings, job.media_folders)
                if not entry:
                    return create_entry(key_folder, job)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {key_folder.parent}: {error}. Make room, or set token_cache_dir."
        ) from None
    repeat_notices(entry.metadata, job.sources)
    return entry


def repeat_notices(metadata: Metadata, sources: list[Source]) -> None:
    """Say again what reading the files had to say. They may have been moved or renamed since."""
    new_labels = dict(zip(metadata["source_labels"], (source.label for source in sources), strict=True))
    for text in metadata["notices"]:
        notice(re.sub(any_of(new_labels), lambda match: new_labels[match[0]], text, count=1))


def cache_root(settings: Settings) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = settings.token_cache_dir or os.environ.get("ZEROLOOP_CACHE") or user_cache / "zeroloop"
    return Path(folder).expanduser() / "tokens"


def cache_key(job: TokenizationJob) -> str:
    return hash_json(
        {
            "data": [source.identity() for source in job.sources],
            "parts": [source.part_index for source in job.sources],
            "tokenizer": job.chat_tokenizer.identity,
            "function": job.encode.__qualname__,
            "code": code_hashes(job.encode),
            "released_rules": job.released_rules,
            "libraries": [version(name) for name in TOKENIZING_LIBRARIES],
        }
    )


def hash_json(value: Json) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def find_entry(key_folder: Path, settings: Settings, media_folders: list[list[str]]) -> CacheEntry | None:
    for folder in sorted(key_folder.glob("rows-*")):
        metadata = read_metadata(folder)
        if metadata and is_up_to_date(metadata, settings, media_folders) and has_intact_files(folder, metadata):
            return CacheEntry(folder, metadata)
    return None


def is_up_to_date(metadata: Metadata, settings: Settings, media_folders: list[list[str]]) -> bool:
    """Whether the settings and the image files that tokenizing read are still the same."""
    for name, saved_value in metadata["settings_read"].items():
        if repr(getattr(settings, name, None)) != saved_value:
            return False
    if metadata["media_folders"] not in (None, media_folders):
        return False
    return all(file_stamp(path) == saved_stamp for path, saved_stamp in metadata["image_stamps"].items())


def create_entry(key_folder: Path, job: TokenizationJob) -> CacheEntry:
    """Tokenize into a draft folder, and then rename it, so that a killed process leaves no half-written entry."""
    with draft_folder(key_folder / "draft") as draft:
        metadata = job.write_dataset(draft)
        entry_hash = hash_json([metadata["settings_read"], metadata["media_folders"]])
        folder = key_folder / f"rows-{entry_hash}"
        if folder.exists() and is_damaged(folder):
            notice(f"The token cache's entry {folder} was damaged, so the rows were tokenized again.")
        shutil.rmtree(folder, ignore_errors=True)  # an entry that is damaged, or whose images have changed
        commit_folder(draft, folder)
    return CacheEntry(folder, metadata)


def is_damaged(folder: Path) -> bool:
    metadata = read_metadata(folder)
    return not metadata or not has_intact_files(folder, metadata)
