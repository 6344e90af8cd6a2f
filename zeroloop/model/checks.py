"""Checks before the first step, for mistakes that would otherwise crash late or spoil the result in silence."""

import deepspeed
import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.utils.other import TrainableTokensWrapper
from transformers import PreTrainedConfig

from zeroloop.config import Settings, UserError, notice
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.model.loading import HFModel, Tokenizer, text_tokenizer
from zeroloop.model.vocabulary import looks_untrained

MAX_CONTEXT = 2**20  # for a tokenizer that states no limit, Transformers gives 1e30


def check_has_vocabulary(tokenizer: Tokenizer, model_name: str) -> None:
    """Transformers makes an empty tokenizer when its files are missing."""
    tokenizer = text_tokenizer(tokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"The model {model_name} has no tokenizer. Add its tokenizer.json and tokenizer_config.json.")


def choose_cutoff_len(settings: Settings, model_config: PreTrainedConfig, tokenizer: Tokenizer) -> int:
    """`cutoff_len`, or else the model's context length. Only rotary positions can go beyond that."""
    text_config = model_config.get_text_config()
    context = getattr(text_config, "max_position_embeddings", None)
    context = context or min(text_tokenizer(tokenizer).model_max_length, MAX_CONTEXT)
    cutoff_len = settings.cutoff_len or context
    if cutoff_len > context:
        if not getattr(text_config, "rope_parameters", None):
            name = settings.model_name_or_path
            raise UserError(f"cutoff_len is {cutoff_len}, but {name} has only {context} positions. Lower it.")
        notice(f"cutoff_len is {cutoff_len}, beyond the {context} tokens that the model was made for.")
    return cutoff_len


def check_token_ids(model_config: PreTrainedConfig, *datasets: TokenizedDataset | None) -> None:
    vocab_size = model_config.get_text_config().vocab_size
    largest_id = max(dataset.largest_id for dataset in datasets if dataset)
    if largest_id >= vocab_size:
        raise UserError(
            f"The rows hold token {largest_id}, but the model has embeddings for only {vocab_size}. "
            "Use the model's own tokenizer, and name new tokens in add_special_tokens."
        )


def check_trainable(model: HFModel, stop_ids: set[int]) -> None:
    """For a LoRA run: the adapter must hold all that is trained, and be able to learn the end-of-turn tokens."""
    if isinstance(model, PeftModel):
        check_adapter_holds_trained_weights(model)
        warn_if_it_cannot_learn_to_stop(model, stop_ids)


def check_adapter_holds_trained_weights(model: PeftModel) -> None:
    """PEFT saves only its own weights. Any other that is trained would be missing from final/."""
    adapter = get_peft_model_state_dict(model, model.state_dict(keep_vars=True), save_embedding_layers=False)
    saved = set(adapter.values())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in saved:
            raise UserError(f"{name} is trained, but an adapter cannot hold it. Name its module in additional_target.")


@torch.no_grad()
def warn_if_it_cannot_learn_to_stop(model: PeftModel, stop_ids: set[int]) -> None:
    """A base model's chat tokens were never trained, so their rows in the head are almost equal.

    With a frozen head, adapters cannot tell these tokens apart, and the model never ends its turn.
    """
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        stop_ids = stop_ids - set(head.token_adapter.token_indices[model.active_adapter])
        head = head.original_module
    if any(parameter.requires_grad for parameter in head.parameters()):
        return
    with deepspeed.zero.GatheredParameters([head.weight]):
        untrained = next((token for token in sorted(stop_ids) if looks_untrained(head.weight, token)), None)
    if untrained is not None:
        notice(
            f"The end-of-turn token ({untrained}) looks untrained in this model, and LoRA leaves it frozen, so "
            "the result may never stop. Train it by naming it in --add_special_tokens, or use an instruct model."
        )
