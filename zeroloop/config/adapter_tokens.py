"""The tokens whose embeddings an existing adapter has trained, so that a run which starts from it trains them too."""

import json
from pathlib import Path

from zeroloop.config.messages import UserError
from zeroloop.config.text import read_text

TokenIndices = list[int] | dict[str, list[int]] | None  # PEFT's trainable_token_indices: one list, or one by layer


def trained_token_ids(indices: TokenIndices) -> list[int]:
    if isinstance(indices, dict):
        return sorted({token_id for layer_ids in indices.values() for token_id in layer_ids})
    return sorted(indices or ())


def trained_tokens(folder: Path, indices: TokenIndices) -> tuple[str, ...]:
    """In the order of their ids, so that adding them to the base model's tokenizer gives them the same ids again."""
    file = folder / "tokenizer.json"
    try:
        added_tokens = json.loads(read_text(file, "adapter's tokenizer"))["added_tokens"]
        token_of_id = {token["id"]: token["content"] for token in added_tokens}
        return tuple(token_of_id[token_id] for token_id in trained_token_ids(indices))
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"The adapter in {folder} trains tokens that are not among the added tokens of its {file.name}. "
            "Merge it into its base model, and train that."
        ) from None
