"""The token cache: a dataset is tokenized once, and reused until anything that decides its tokens changes.

An entry is the folder tokens/KEY/rows-HASH. KEY covers what is known beforehand: the content of the data, the
tokenizer, the chat template, the code and the libraries. Which settings and image files matter is known only after
`encode` has run, so those are saved in the entry's metadata, and compared at each lookup.
"""

import hashlib
import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from zeroloop.checkpointing.atomic import commit_folder, draft_folder
from zeroloop.config import Settings, UserError
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.code_hashes import code_hashes
from zeroloop.dataset.image_files import file_stamp
from zeroloop.dataset.record import Json
from zeroloop.dataset.sources import Source, find_sources
from zeroloop.dataset.store import Metadata, TokenizedDataset, read_metadata
from zeroloop.dataset.tokenization import EncodeFunction, TokenizationJob

TOKENIZING_LIBRARIES = ("transformers", "tokenizers", "jinja2")


class CacheEntry(NamedTuple):
    folder: Path
    metadata: Metadata


def tokenize_dataset(
    encode: EncodeFunction, chat_tokenizer: ChatTokenizer, settings: Settings, is_eval: bool = False
) -> TokenizedDataset:
    """Run `encode(record, chat_tokenizer, settings)` over every row, or load the result from the cache.

    The rows are those of `settings.dataset`, or of `settings.eval_dataset` if `is_eval`.
    """
    names = settings.eval_dataset if is_eval else settings.dataset
    sources = [source for name in names for source in find_sources(name, settings, is_eval)]
    if settings.preview_file and any(source.is_same_file(settings.preview_file) for source in sources):
        raise UserError(f"preview_file is {settings.preview_file}, which would overwrite the data. Name another file.")

    key_folder = cache_root(settings) / cache_key(sources, encode, chat_tokenizer)
    media_folders = [source.media_folders(settings) for source in sources]
    try:
        entry = find_entry(key_folder, settings, media_folders)
        if entry is None:
            key_folder.mkdir(parents=True, exist_ok=True)
            with FileLock(key_folder / "lock"):  # several nodes may share this disk
                entry = find_entry(key_folder, settings, media_folders)  # another may have made it during the wait
                if entry is None:
                    entry = create_entry(key_folder, TokenizationJob(sources, encode, chat_tokenizer, settings))
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {key_folder.parent}: {error}. Make room, or set token_cache_dir."
        ) from None

    source_labels = [source.label for source in sources]
    return TokenizedDataset(entry.folder, entry.metadata, source_labels, chat_tokenizer.processor)


def cache_root(settings: Settings) -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = settings.token_cache_dir or os.environ.get("ZEROLOOP_CACHE") or user_cache / "zeroloop"
    return Path(folder).expanduser() / "tokens"


def cache_key(sources: list[Source], encode: EncodeFunction, chat_tokenizer: ChatTokenizer) -> str:
    return hash_json(
        {
            "data": [source.identity() for source in sources],
            "tokenizer": chat_tokenizer.identity,
            "function": encode.__qualname__,
            "code": code_hashes(encode),
            "libraries": [version(name) for name in TOKENIZING_LIBRARIES],
        }
    )


def hash_json(value: Json) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def find_entry(key_folder: Path, settings: Settings, media_folders: list[list[str]]) -> CacheEntry | None:
    for folder in sorted(key_folder.glob("rows-*")):
        metadata = read_metadata(folder)
        if metadata and is_up_to_date(metadata, settings, media_folders):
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
        shutil.rmtree(folder, ignore_errors=True)  # an entry that is damaged, or whose images have changed
        commit_folder(draft, folder)
    return CacheEntry(folder, metadata)
