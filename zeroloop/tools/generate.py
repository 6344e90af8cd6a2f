"""Answer one prompt, or chat, in the template that the model was trained with."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import TextStreamer

from zeroloop.config import UserError
from zeroloop.config.verbosity import silence_libraries
from zeroloop.dataset.chat.template import LAST, said
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.formats import Conversation
from zeroloop.dataset.image_placeholders import PLACEHOLDER
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.record import BadRow
from zeroloop.model.generation import complete, load_saved, load_tokenizer
from zeroloop.tools import saved_model as trained
from zeroloop.tools.export import as_folder
from zeroloop.tools.flags import Parser


def main(arguments: Sequence[str]) -> None:
    parser = Parser("generate", __doc__)
    trained.add_flags(parser)
    parser.add_argument("--prompt", help="Answer this, and end. Without it, each line of input is a turn of one chat.")
    parser.add_argument("--system", help="A system message.")
    parser.add_argument("--image", action="append", default=[], help="Show this with the first question. Repeatable.")
    parser.add_number("--max_new_tokens", int, 1, 512, "The longest answer.")
    parser.add_number("--temperature", float, 0, 0.0, "Sample at this temperature; 0 takes the likeliest token.")
    parser.add_number("--seed", int, 0, None, "Makes sampling repeatable.")
    options = parser.parse_args(arguments)
    if options.prompt is not None and not options.prompt.strip():
        raise UserError("--prompt is empty. Give a question, or leave the flag out to chat.")
    silence_libraries()
    source = trained.find(options)
    with as_folder(source) as name:
        encoder = ChatTokenizer(load_tokenizer(name, source.settings), source.settings)
        source.settings.precision = "auto"  # a run in bf16 would crawl on most CPUs
        chat(load_saved(name, source.settings), encoder, options)


def chat(model: Any, encoder: ChatTokenizer, options: Any) -> None:
    torch.manual_seed(torch.seed() if options.seed is None else options.seed % 2**64)
    how: dict[str, Any] = {"do_sample": True, "temperature": options.temperature} if options.temperature else {}
    how["streamer"] = TextStreamer(encoder.tokenizer, skip_prompt=True, skip_special_tokens=True)
    messages = [said("system", options.system)] if options.system else []
    images = options.image
    for question in [options.prompt] if options.prompt else typed_lines():
        if images and PLACEHOLDER not in question:
            question = PLACEHOLDER * len(images) + question
        messages.append(said("user", question, images=images) if images else said("user", question))
        images, (prompt, how["pictures"]) = [], prompt_of(messages, encoder)
        (answer,) = complete(model, encoder.tokenizer, [prompt], encoder.stop_ids, options.max_new_tokens, **how)
        messages.append(said("assistant", answer.strip()))


def prompt_of(messages: list[dict[str, Any]], encoder: ChatTokenizer) -> tuple[list[int], list[ImageRef]]:
    """The very tokens and images that would precede an answer in training. It teaches `encoder` what ends one."""
    weighted = [message | {"weight": 1} for message in (*messages, LAST)]
    try:
        rendered = encoder.render(Conversation(weighted, [], lambda _: None))
        input_ids, answers = encoder.tokenize(rendered)
    except BadRow as error:
        raise UserError(f"Cannot make a prompt of this: {error}") from None
    return input_ids[: answers[-1].start].tolist(), rendered.images


def typed_lines() -> Iterator[str]:
    if terminal := sys.stdin.isatty():
        print("Type a message, and Enter. Ctrl-D ends the chat.")
    while True:
        try:
            line = input("\n> " if terminal else "")
        except EOFError:
            return
        if line.strip():
            yield line.strip()
