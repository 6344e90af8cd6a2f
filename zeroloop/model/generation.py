"""Generating answers to a batch of tokenized prompts, with Transformers' own `generate`."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from zeroloop.config import UserError
from zeroloop.dataset.images import ImageRef
from zeroloop.model.loading import HFModel
from zeroloop.model.stop_tokens import as_list

# Many models ship with a repetition penalty, which would punish the repeated quotes and keys of JSON.
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}


class AnswerDecoder:
    """Decodes without special tokens, except those that the run added: they may be the very answer, such as <yes>."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, added_tokens: Collection[str], stop_ids: Collection[int]
    ) -> None:
        self.tokenizer = tokenizer
        self.hidden_ids = {
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and (token.content not in added_tokens or token_id in stop_ids)
        }

    def decode(self, token_ids: Sequence[int] | int) -> str:
        if isinstance(token_ids, int):  # Transformers' TextStreamer passes one after each newline
            token_ids = [token_ids]
        return self.tokenizer.decode([token_id for token_id in token_ids if token_id not in self.hidden_ids])


def eos_ids_of(model: HFModel) -> list[int]:
    """Where Transformers stops, and so where whoever receives the model will see it stop."""
    return as_list(model.generation_config.eos_token_id)


def generate_answers(
    model: HFModel,
    decoder: AnswerDecoder,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    images: Sequence[ImageRef] = (),
    **generate_options: object,
) -> list[str]:
    """Each prompt's continuation, up to an EOS of the generation config. It is greedy unless the options say otherwise.

    `images` are those of all the prompts, in order.
    """
    text_config = model.config.get_text_config()
    prompt_length = max(len(prompt) for prompt in prompts)
    max_new_tokens = limit_to_context(text_config, prompt_length, max_new_tokens)
    if getattr(text_config, "output_router_logits", False):
        text_config.output_router_logits = False  # an MoE's load-balancing loss fails with a KV cache

    eos_ids = eos_ids_of(model)
    pad_id = eos_ids[0] if eos_ids else 0
    input_ids, attention_mask = pad_left(prompts, pad_id, model.device)  # both (batch, prompt_length)
    options = GREEDY | generate_options | image_inputs(model, images, input_ids)
    output_ids = model.generate(  # (batch, prompt_length + new tokens)
        input_ids=input_ids,
        attention_mask=attention_mask,
        max_new_tokens=max_new_tokens,
        pad_token_id=pad_id,
        **options,
    )
    return [decoder.decode(without_padding(row, eos_ids)) for row in output_ids[:, prompt_length:].tolist()]


def without_padding(answer_ids: list[int], eos_ids: list[int]) -> list[int]:
    """An answer that ends before the others in its batch is padded after its EOS."""
    end = next((position for position, token_id in enumerate(answer_ids) if token_id in eos_ids), len(answer_ids))
    return answer_ids[: end + 1]


def limit_to_context(text_config: PreTrainedConfig, prompt_length: int, max_new_tokens: int) -> int:
    """Learned position embeddings end at the context length. RoPE has no such hard limit."""
    context_length = getattr(text_config, "max_position_embeddings", None)
    if getattr(text_config, "rope_parameters", None) or not context_length:
        return max_new_tokens
    if prompt_length >= context_length:
        raise UserError(
            f"A prompt has {prompt_length} tokens, and the model has only {context_length} positions. Shorten it."
        )
    return min(max_new_tokens, context_length - prompt_length)


def pad_left(prompts: Sequence[list[int]], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns `input_ids` and `attention_mask`."""
    length = max(len(prompt) for prompt in prompts)
    input_ids = []
    attention_mask = []
    for prompt in prompts:
        padding = length - len(prompt)
        input_ids.append([pad_id] * padding + prompt)
        attention_mask.append([0] * padding + [1] * len(prompt))
    return torch.tensor(input_ids, device=device), torch.tensor(attention_mask, device=device)


def image_inputs(model: HFModel, images: Sequence[ImageRef], input_ids: Tensor) -> dict[str, Tensor]:
    """`pixel_values` and whatever else the model's processor makes, on the model's device and in its dtype."""
    if not images:
        return {}
    inputs = {}
    for name, tensor in images[0].processor.pixels(images, input_ids).items():
        dtype = model.dtype if tensor.is_floating_point() else tensor.dtype
        inputs[name] = tensor.to(model.device, dtype)
    return inputs
