"""The modules that an existing adapter has weights for, so that a run which starts from it adapts the same ones."""

import json
from pathlib import Path

ADAPTER_WEIGHTS = "adapter_model.safetensors"
HEADER_SIZE_BYTES = 8  # a safetensors file starts with the size of its JSON header, as a little-endian uint64
# Laguna's shared MLP, as the model names it, and as its checkpoints and adapters do.
LAGUNA_MODULE_NAME = ".mlp.shared_experts."
LAGUNA_SAVED_NAME = ".mlp.shared_expert."


def used_targets(folder: Path, target_modules: list[str], exclude_modules: object) -> list[str]:
    """The names in PEFT's `target_modules` that the adapter has weights for.

    PEFT saves "all-linear" as the names of all linear layers, even those that `exclude_modules` kept from getting an
    adapter, such as a frozen vision tower's or a router's.
    """
    names = weight_names(folder)
    if not names:
        return target_modules
    names += [name.replace(LAGUNA_SAVED_NAME, LAGUNA_MODULE_NAME) for name in names]
    used = []
    for target in target_modules:
        has_weights = any(f".{target}.lora_" in name or name.endswith(f".{target}.weight") for name in names)
        # Release 0.1.0 took Mamba's excluded out_proj into lora_target, which is part of its runs' identity.
        is_excluded_out_proj = target == "out_proj" and target in str(exclude_modules)
        if has_weights or is_excluded_out_proj:
            used.append(target)
    return used


def weight_names(folder: Path) -> list[str]:
    """It is empty for pickled weights, and for a damaged file, which loading will report."""
    path = folder / ADAPTER_WEIGHTS
    try:
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(HEADER_SIZE_BYTES), "little")
            header = json.loads(file.read(min(header_size, path.stat().st_size)))
    except (OSError, ValueError, RecursionError):
        return []
    return list(header) if isinstance(header, dict) else []
