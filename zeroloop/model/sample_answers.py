"""The `show_answers` setting: print the model's answers to a few eval prompts, before and after training."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from zeroloop.config import Settings, UserError, notice, print_rank0
from zeroloop.config.terminal import printable
from zeroloop.dataset.collation import IGNORE_INDEX
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.model import vocabulary
from zeroloop.model.generation import AnswerDecoder, generate_answers
from zeroloop.model.inference import load_model
from zeroloop.model.loading import Tokenizer, text_tokenizer
from zeroloop.model.publishing import saved_end_of_turn_ids
from zeroloop.model.stop_tokens import end_of_turn_ids, stop_also_at

MAX_NEW_TOKENS = 64
MAX_PROMPT_CHARACTERS = 120  # only the end of a longer prompt is printed


@dataclass(frozen=True)
class Prompt:
    input_ids: list[int]
    images: list[ImageRef]


def show_answers(
    settings: Settings, run_folder: Path, tokenizer: Tokenizer, eval_dataset: TokenizedDataset | None
) -> None:
    """Load the base model and then final/, and print what each answers. Only one rank calls this."""
    final = run_folder / "final"
    if not eval_dataset or settings.random_weights or not final.exists():
        notice("show_answers needs an eval dataset, a model with real weights and final/, so it shows nothing.")
        return
    unset_hf_deepspeed_config()  # under ZeRO-3, this rank would otherwise load a shard and wait for the others
    tokenizer = text_tokenizer(tokenizer)
    count = min(settings.show_answers, len(eval_dataset))
    prompts = [first_prompt(eval_dataset, index) for index in range(count)]
    input_ids = [prompt.input_ids for prompt in prompts]
    images = [image for prompt in prompts for image in prompt.images]
    decoder = AnswerDecoder(tokenizer, settings.add_special_tokens, eval_dataset.stop_ids)

    def answers_of(model_name: str) -> list[str]:
        model = load_model(model_name, settings)
        if eval_dataset.largest_id >= vocabulary.vocabulary_size(model):  # model_setup.py has added tokens
            vocabulary.resize_embeddings(model, eval_dataset.largest_id + 1)
        if saved_end_of_turn_ids(final) is None:  # the first release's checkpoint.py saves no end-of-turn token
            stop_also_at(model.generation_config, end_of_turn_ids(tokenizer, settings, eval_dataset.stop_ids))
        return generate_answers(model, decoder, input_ids, MAX_NEW_TOKENS, images)

    try:
        answers_before = answers_of(settings.model_name_or_path)
        answers_after = answers_of(str(final))
    except (UserError, torch.OutOfMemoryError) as error:
        # The engine still holds its memory. The run is finished, and must not fail over this.
        reason = error if isinstance(error, UserError) else "a second model does not fit in memory."
        notice(f"No answers are shown: {reason} To get some, run: zeroloop generate {run_folder}")
        return

    for prompt, before, after in zip(prompts, answers_before, answers_after, strict=True):
        prompt_text = tokenizer.decode(prompt.input_ids, skip_special_tokens=True)
        print_comparison(prompt_text, prompt.images, before, after)


def first_prompt(dataset: TokenizedDataset, index: int) -> Prompt:
    """The tokens before the row's first target, and the images among them."""
    sequence = dataset[index][0]
    first_target = int(np.argmax(sequence["labels"] != IGNORE_INDEX))
    input_ids = sequence["input_ids"][: max(1, first_target)]
    images = sequence.get("images") or []
    if images:
        images = images[0].processor.within({"input_ids": input_ids, "images": images})
    return Prompt(input_ids.tolist(), images)


def print_comparison(prompt_text: str, images: list[ImageRef], before: str, after: str) -> None:
    prompt_text = one_line(" | ".join(line for line in prompt_text.splitlines() if line.strip()))
    if len(prompt_text) > MAX_PROMPT_CHARACTERS:
        prompt_text = "..." + prompt_text[-MAX_PROMPT_CHARACTERS:]
    lines = [""]
    if images:
        lines.append(f"images  {', '.join(image.name for image in images)}")
    lines.append(f"prompt  {prompt_text}")
    lines.append(f"before  {one_line(before)}")
    lines.append(f"after   {one_line(after)}")
    print_rank0(printable("\n".join(lines)))


def one_line(text: str) -> str:
    return " ".join(text.split())
