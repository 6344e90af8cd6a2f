"""The answers of `zeroloop evaluate`: split each row into a prompt and a reference, and generate a prediction."""

from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from zeroloop.config import Settings, notice
from zeroloop.dataset.image_processor import Processor
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.report import collapse_image_tokens
from zeroloop.dataset.store import IGNORE_INDEX
from zeroloop.model.generation import AnswerDecoder, generate_answers
from zeroloop.model.inference import load_model
from zeroloop.model.row_losses import RowLoss
from zeroloop.model.stop_tokens import end_of_turn_ids, stop_also_at
from zeroloop.tools.eval_results import Prediction


@dataclass(frozen=True)
class Example:
    prompt_ids: list[int]  # all that precedes the row's last answer; empty if every token is a target
    reference_ids: list[int]  # that answer
    images: list[ImageRef] | None  # those in the prompt; None if the row has none at all


def predict(
    model_name: str,
    settings: Settings,
    tokenizer: PreTrainedTokenizerBase,
    processor: Processor | None,
    rows: list[RowLoss],
    max_new_tokens: int,
    batch_size: int,
    unsaved_stop_ids: list[int],
) -> list[Prediction]:
    """A line of predictions.jsonl for each row. The model is loaded only if there is something to generate."""
    examples = [split_row(row, processor) for row in rows]
    decoder = AnswerDecoder(tokenizer, settings.add_special_tokens, end_of_turn_ids(tokenizer, settings, None))
    predictions = [unanswered(row, example, decoder) for row, example in zip(rows, examples, strict=True)]
    if not max_new_tokens:
        return predictions
    with_prompt = [index for index, example in enumerate(examples) if example.prompt_ids]
    if len(with_prompt) < len(rows):
        notice(f"{len(rows) - len(with_prompt)} rows train every token, so they have no prompt and get no answer.")
    if not with_prompt:
        return predictions

    model = load_model(model_name, settings)
    stop_also_at(model.generation_config, unsaved_stop_ids)
    # Longest first: batches need little padding, and if memory is short, the first one fails.
    order = sorted(with_prompt, key=lambda index: -len(examples[index].prompt_ids))
    for start in tqdm(range(0, len(order), batch_size), "Generating", unit=" batches", delay=1, leave=False):
        indices = order[start : start + batch_size]
        prompts = [examples[index].prompt_ids for index in indices]
        images = [image for index in indices for image in examples[index].images or ()]
        answers = generate_answers(model, decoder, prompts, max_new_tokens, images)
        for index, answer in zip(indices, answers, strict=True):
            predictions[index]["prediction"] = answer
    return predictions


def split_row(row: RowLoss, processor: Processor | None) -> Example:
    start, end = last_answer_span(row["labels"])
    prompt_ids = row["input_ids"][:start]
    images = None
    if processor and row["images"]:
        row_images = [replace(ImageRef(**fields), processor=processor) for fields in row["images"]]
        images = processor.within({"input_ids": np.array(prompt_ids), "images": row_images})
    return Example(prompt_ids, row["input_ids"][start:end], images)


def last_answer_span(labels: list[int]) -> tuple[int, int]:
    """The start and the end of the last unbroken run of targets."""
    end = 1 + max(position for position, label in enumerate(labels) if label != IGNORE_INDEX)
    start = end - 1
    while start > 0 and labels[start - 1] != IGNORE_INDEX:
        start -= 1
    return start, end


def unanswered(row: RowLoss, example: Example, decoder: AnswerDecoder) -> Prediction:
    line = Prediction(
        prompt=decoder.tokenizer.decode(example.prompt_ids),
        reference=decoder.decode(example.reference_ids),
        prediction=None,
        loss=row["loss"] / row["trained"],
    )
    if example.images is not None:
        line["prompt"] = collapse_image_tokens(line["prompt"])  # shortens each run of image tokens to its count
        line["images"] = [image.name for image in example.images]
    return line
