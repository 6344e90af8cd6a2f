"""`cache_dir`: where models and datasets from the Hugging Face Hub are downloaded to, and looked for."""

import os
import sys
from pathlib import Path


def use_cache_dir(cache_dir: str | None) -> None:
    """Make it this process's default, so that every `from_pretrained` and `load_dataset` uses it, a user's own too."""
    if not cache_dir:
        return
    folder = os.path.abspath(os.path.expanduser(cache_dir))
    os.environ["HF_HUB_CACHE"] = folder
    os.environ["HF_DATASETS_CACHE"] = folder

    # The libraries read these variables when they are imported, which may have happened already.
    if hub_constants := sys.modules.get("huggingface_hub.constants"):
        vars(hub_constants)["HF_HUB_CACHE"] = folder
    if datasets_config := sys.modules.get("datasets.config"):
        vars(datasets_config)["HF_DATASETS_CACHE"] = Path(folder)
