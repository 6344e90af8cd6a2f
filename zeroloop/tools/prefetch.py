"""Download a job's model and datasets, so that it then trains with HF_HUB_OFFLINE=1. Nothing here imports torch.

zeroloop prefetch [recipe.yaml] [--setting value ...]
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import fields, make_dataclass
from pathlib import Path

from zeroloop.config import Settings, UserError, notice, print_rank0, read_settings
from zeroloop.config.parse import split_arguments
from zeroloop.config.recipe import load_recipe
from zeroloop.dataset.sources import find_sources
from zeroloop.run.identity import WEIGHTS
from zeroloop.tools import cli, project

# Configs, tokenizers, templates and remote code. Weights are named one by one, since a repository often has them in
# several formats.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


def main(arguments: Sequence[str]) -> None:
    quick_start = project.root() / "recipes" / "quickstart.yaml"
    settings = read_settings(permissive_settings_class(arguments), arguments, quick_start)
    model_folder = fetch_model(
        settings.model_name_or_path, settings.model_revision, with_weights=not settings.random_weights
    )
    print_rank0(f"model  {model_folder}")
    for name in settings.dataset:
        fetch_dataset(name, settings, is_eval=False)
    for name in settings.eval_dataset:
        fetch_dataset(name, settings, is_eval=True)
    print_rank0("Everything is downloaded. With the same Hugging Face cache, training works with HF_HUB_OFFLINE=1.")


def permissive_settings_class(arguments: Sequence[str]) -> type[Settings]:
    """Settings, plus a field for every unknown flag or recipe key.

    The user's train.py may add settings, but importing it to find out would import torch.
    """
    recipe, flags = split_arguments(arguments)
    recipe_keys = load_recipe(Path(recipe)) if recipe else {}
    given = {name for name in (*recipe_keys, *flags) if name.isidentifier()}
    known = {"help", *(field.name for field in fields(Settings))}
    unknown = sorted(given - known)
    if unknown:
        notice(f"Unknown settings, left for train.py to read: {', '.join(unknown)}.")
    extra_fields = [(name, str | tuple[str, ...] | bool | dict, "") for name in unknown]
    return make_dataclass("PermissiveSettings", extra_fields, bases=(Settings,))


def fetch_dataset(name: str, settings: Settings, is_eval: bool) -> None:
    sources = find_sources(name, settings, is_eval)  # downloads and prepares a Hub dataset, just as training would
    print_rank0(f"data   {', '.join(source.label for source in sources)}")


def fetch_model(name: str, revision: str | None, with_weights: bool) -> Path:
    """Returns the model's folder."""
    if Path(name).is_dir():
        return Path(name)
    try:
        commit = resolve_commit(name, revision)
        folder = download(name, commit, SMALL_FILES)
        if not with_weights:
            return folder
        for weights_name in WEIGHTS:
            files = weight_files(folder, weights_name)
            folder = download(name, commit, files)
            if all((folder / file).exists() for file in files):
                return folder
    except Exception as error:  # the Hub's client lets all kinds of network and disk errors through
        message = str(error).strip() or type(error).__name__
        reason = message.splitlines()[0].rstrip(".")
        raise UserError(
            f"{name} is not a folder here, and cannot be fetched: {reason}. "
            "Check the name, the network and the disk; a gated model needs HF_TOKEN."
        ) from None
    raise UserError(f"{name} has no {' or '.join(WEIGHTS)}. Name a model in Transformers' format.")


def weight_files(folder: Path, weights_name: str) -> list[str]:
    """The shards that the index of `weights_name` lists, or else that one file."""
    index = folder / f"{weights_name}.index.json"
    if not index.exists():
        return [weights_name]
    weight_map = json.loads(index.read_text())["weight_map"]
    return sorted(set(weight_map.values()))


def resolve_commit(repository: str, revision: str | None) -> str:
    """The commit that training will load, found as Transformers finds it. A mirror's listing may name another."""
    import huggingface_hub

    config_file = huggingface_hub.hf_hub_download(repository, "config.json", revision=revision)
    return Path(config_file).parent.name  # the cache keeps it in snapshots/<commit>/


def download(repository: str, commit: str, patterns: list[str]) -> Path:
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(repository, revision=commit, allow_patterns=patterns))


if __name__ == "__main__":  # launch.sh runs `python -m zeroloop.tools.prefetch`
    cli.main(["prefetch", *sys.argv[1:]])
