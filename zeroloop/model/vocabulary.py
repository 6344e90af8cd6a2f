"""`add_special_tokens`: new tokens in the tokenizer, and their rows in the embeddings and the LM head.

Nothing here draws a random number that lasts, so the rows are the same on every rank, ZeRO stage and start.
"""

from collections.abc import Sequence

import deepspeed
import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from zeroloop.config import Settings, UserError
from zeroloop.model.loading import Tokenizer, explain_failure, hub_options, text_tokenizer

UNTRAINED_SIMILARITY = 0.999
ROWS_PER_CHUNK = 4096  # for work in fp32, which would otherwise copy the whole matrix


def add_special_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> None:
    """A token that the tokenizer has already keeps its id."""
    tokenizer = text_tokenizer(tokenizer)
    added_before = tokenizer.get_added_vocab()
    missing = [token for token in dict.fromkeys(tokens) if token not in added_before]
    if missing:
        tokenizer.add_special_tokens({"extra_special_tokens": missing}, replace_extra_special_tokens=False)


def ids_of(tokenizer: Tokenizer, tokens: Sequence[str]) -> list[int]:
    return sorted(text_tokenizer(tokenizer).convert_tokens_to_ids(list(set(tokens))))


def original_tokenizer(name: str, settings: Settings) -> PreTrainedTokenizerBase:
    """The tokenizer of the model `name`, without the run's tokens."""
    with explain_failure(name, "tokenizer"):
        return AutoTokenizer.from_pretrained(name, **hub_options(settings))


@torch.no_grad()
def initialize_tokens(model: PreTrainedModel, tokenizer: Tokenizer, settings: Settings) -> None:
    """Give each of `add_special_tokens` a row to start from, unless the model has trained one for it.

    That row is the mean of the rows of the token's spelling: `<`, `tool` and `>` for `<tool>`. So different tokens
    start apart, and none starts with a higher logit than the model's own tokens have.
    Under ZeRO-3, call this while HfDeepSpeedConfig is alive.
    """
    original = original_tokenizer(model.name_or_path or settings.model_name_or_path, settings)
    original_vocabulary = original.get_vocab()
    token_ids = {token: text_tokenizer(tokenizer).convert_tokens_to_ids(token) for token in settings.add_special_tokens}
    old_size = vocabulary_size(model)
    resize_embeddings(model, max(old_size, max(token_ids.values()) + 1))

    head_weight = model.get_output_embeddings().weight
    weights = embedding_weights(model)
    with deepspeed.zero.GatheredParameters(weights, modifier_rank=0):
        # All are judged before any is changed, since untrained rows are recognized by their likeness to each other.
        untrained = [
            token
            for token, token_id in token_ids.items()
            if token not in original_vocabulary or token_id >= old_size or looks_untrained(head_weight, token_id)
        ]
        for token in untrained:
            spelling = original.encode(token, add_special_tokens=False, split_special_tokens=True)
            for weight in weights:
                weight[token_ids[token]] = weight[spelling].cpu().float().mean(0)


@torch.no_grad()
def resize_embeddings(model: PreTrainedModel, size: int) -> None:
    """New rows are the mean of the old ones. Transformers' own default is that, plus a trace of noise."""
    old_size = vocabulary_size(model)
    if size == old_size:
        return
    check_has_one_embedding_table(model)
    model.resize_token_embeddings(size, mean_resizing=False)
    if size < old_size:
        return
    parameters = embedding_weights(model)
    bias = model.get_output_embeddings().bias
    if bias is not None:
        parameters.append(bias)
    with deepspeed.zero.GatheredParameters(parameters, modifier_rank=0):
        for parameter in parameters:
            sums = [chunk.float().sum(0) for chunk in parameter[:old_size].split(ROWS_PER_CHUNK)]
            parameter[old_size:] = torch.stack(sums).sum(0) / old_size


def check_has_one_embedding_table(model: PreTrainedModel) -> None:
    """Gemma 3n and Gemma 4 look each token up in a second table, whose new rows no adapter would hold."""
    for name, module in model.named_modules():
        if name.endswith("embed_tokens_per_layer") and isinstance(module, nn.Embedding):
            raise UserError(
                f"This model's vocabulary cannot grow, since it has a second table of embeddings, {name}. "
                "In add_special_tokens, name tokens that its tokenizer has in reserve, such as <unused0>."
            )


def vocabulary_size(model: PreTrainedModel) -> int:
    return model.config.get_text_config().vocab_size


def embedding_weights(model: PreTrainedModel) -> list[nn.Parameter]:
    """The weights of the embeddings and of the LM head. That is one weight if they are tied."""
    return list(dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]))


def embedding_layer_names(model: PreTrainedModel) -> tuple[str, str]:
    """The full names of the embeddings and of the LM head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def looks_untrained(head_weight: Tensor, token_id: int) -> bool:
    """Whether the token's row is zero, or points the same way as another token's.

    Tokens that pre-training never saw all got the same gradient, so their rows in the head end up almost equal.
    """
    row = head_weight[token_id].float()
    similarities = [torch.cosine_similarity(chunk.float(), row[None]) for chunk in head_weight.split(ROWS_PER_CHUNK)]
    return bool((torch.cat(similarities) > UNTRAINED_SIMILARITY).sum() > 1 or not row.any())
