"""Fetch a job's model and datasets, so that it then trains with HF_HUB_OFFLINE=1. Nothing here imports torch.

zeroloop prefetch [recipe.yaml] [--setting value ...]
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import fields, make_dataclass
from pathlib import Path

import yaml

from zeroloop.config import Settings, UserError, notice, print_rank0, read_settings
from zeroloop.config.parse import split_arguments
from zeroloop.config.text import read_text
from zeroloop.dataset.sources import find_sources
from zeroloop.run.identity import WEIGHTS
from zeroloop.tools import cli, project

# Configs, tokenizers, templates and remote code. A repository often holds its weights in several more formats.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


def main(arguments: Sequence[str]) -> None:
    settings = read_settings(with_own_settings(arguments), arguments, project.root() / "recipes" / "quickstart.yaml")
    print_rank0(f"model  {fetch_model(settings.model_name_or_path, weights=not settings.random_weights)}")
    for names, held_out in ((settings.dataset, False), (settings.eval_dataset, True)):
        for name in names:
            # Finding a dataset on the Hub downloads and prepares it, just as training would.
            print_rank0(f"data   {', '.join(source.label for source in find_sources(name, settings, held_out))}")
    print_rank0("All is here. Training now works with HF_HUB_OFFLINE=1, given the same Hugging Face cache.")


def with_own_settings(arguments: Sequence[str]) -> type[Settings]:
    """A train.py may add settings, but importing it takes torch. So any that is unknown here is let through."""
    recipe, flags = split_arguments(arguments)
    try:
        content = yaml.load(read_text(recipe, "recipe"), yaml.BaseLoader) if recipe else {}
    except yaml.YAMLError:
        content = {}  # read_settings says what is wrong with it
    keys = [key.strip().lower().replace("-", "_") for key in content] if isinstance(content, dict) else []
    unknown = {name for name in (*keys, *flags) if name.isidentifier()} - {"help", *(f.name for f in fields(Settings))}
    if unknown:
        notice(f"Left for train.py to read: {', '.join(sorted(unknown))}.")
    return make_dataclass("Own", [(name, str | tuple[str, ...] | bool, "") for name in unknown], bases=(Settings,))


def fetch_model(name: str, weights: bool) -> Path:
    import huggingface_hub

    def fetch(patterns: list[str]) -> Path:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))

    if Path(name).is_dir():
        return Path(name)
    try:
        folder = fetch(SMALL_FILES)
        for whole in WEIGHTS if weights else ():
            index = folder / f"{whole}.index.json"
            files = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index.exists() else [whole]
            folder = fetch(files)
            if all((folder / file).exists() for file in files):
                return folder
    except Exception as error:  # the Hub's client passes on those of the network and the disk
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UserError(
            f"{name} is not a folder here, and cannot be fetched: {reason}. "
            "Check the name, the network and the disk; a gated model needs HF_TOKEN."
        ) from None
    if weights:
        raise UserError(f"{name} has no {' or '.join(WEIGHTS)}. Name a model in Transformers' format.")
    return folder


if __name__ == "__main__":  # as launch.sh starts it
    cli.main(["prefetch", *sys.argv[1:]])
