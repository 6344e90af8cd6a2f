"""`zeroloop generate`: answer one prompt, or chat, in the chat template that the model was trained with."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

import torch
from transformers import TextStreamer

from zeroloop.config import UserError
from zeroloop.config.verbosity import silence_libraries
from zeroloop.dataset.chat.template import LAST_ANSWER, make_message
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.formats import Conversation, Message
from zeroloop.dataset.image_placeholders import IMAGE_PLACEHOLDER
from zeroloop.dataset.images import ImageRef
from zeroloop.dataset.record import BadRow
from zeroloop.model.generation import AnswerDecoder, eos_ids_of, generate_answers
from zeroloop.model.inference import load_model, load_tokenizer
from zeroloop.model.loading import HFModel
from zeroloop.model.stop_tokens import stop_also_at
from zeroloop.tools.export import as_pretrained
from zeroloop.tools.flags import Parser
from zeroloop.tools.saved_model import add_model_arguments, open_saved_model

DESCRIPTION = "Answer one prompt, or chat, in the chat template that the model was trained with."


def main(arguments: Sequence[str]) -> None:
    options = build_parser().parse_args(arguments)
    if options.prompt is not None and not options.prompt.strip():
        raise UserError("--prompt is empty. Give a question, or leave the flag out to chat.")
    silence_libraries()
    source = open_saved_model(options)
    with as_pretrained(source) as name:
        settings = source.settings.with_values(precision="auto")  # training's bf16 would be very slow on most CPUs
        tokenizer = load_tokenizer(name, settings)
        chat_tokenizer = ChatTokenizer(tokenizer, settings)
        model = load_model(name, settings)
        stop_also_at(model.generation_config, source.unsaved_stop_ids(tokenizer))
        decoder = AnswerDecoder(chat_tokenizer.tokenizer, settings.add_special_tokens, eos_ids_of(model))
        chat(model, chat_tokenizer, decoder, options)


def build_parser() -> Parser:
    parser = Parser("generate", DESCRIPTION)
    add_model_arguments(parser)
    parser.add_argument("--prompt", help="Answer this, and exit. Without it, each line of input is a turn of one chat.")
    parser.add_argument("--system", help="A system message.")
    parser.add_argument("--image", action="append", default=[], help="An image for the first question. Repeatable.")
    parser.add_number("--max_new_tokens", int, 1, 512, "The most tokens in an answer.")
    parser.add_number("--temperature", float, 0, 0.0, "The sampling temperature; 0 is greedy decoding.")
    parser.add_number("--seed", int, 0, None, "Makes sampling repeatable.")
    return parser


def chat(model: HFModel, chat_tokenizer: ChatTokenizer, decoder: AnswerDecoder, options: Namespace) -> None:
    """Answer --prompt, or else each line of input. The streamer prints the answers."""
    if options.seed is None:
        torch.seed()
    else:
        torch.manual_seed(options.seed % 2**64)  # torch takes no larger seed
    generate_options = {"streamer": TextStreamer(decoder, skip_prompt=True)}
    if options.temperature:
        generate_options |= {"do_sample": True, "temperature": options.temperature}

    messages = [make_message("system", options.system)] if options.system else []
    questions = [options.prompt] if options.prompt else read_questions()
    for turn, question in enumerate(questions):
        image_files = options.image if turn == 0 else []
        messages.append(user_message(question, image_files))
        prompt, images = tokenize_prompt(messages, chat_tokenizer)
        (answer,) = generate_answers(model, decoder, [prompt], options.max_new_tokens, images, **generate_options)
        messages.append(make_message("assistant", answer.strip()))


def user_message(question: str, image_files: list[str]) -> Message:
    """The images go where the question says <image>, or else before it."""
    if not image_files:
        return make_message("user", question)
    if IMAGE_PLACEHOLDER not in question:
        question = IMAGE_PLACEHOLDER * len(image_files) + question
    return make_message("user", question, images=image_files)


def tokenize_prompt(messages: list[Message], chat_tokenizer: ChatTokenizer) -> tuple[list[int], list[ImageRef]]:
    """Exactly the tokens and images that would precede the next answer in training.

    So it tokenizes the conversation with a dummy answer, and cuts that off.
    """
    with_dummy_answer = [message | {"weight": 1} for message in (*messages, LAST_ANSWER)]
    try:
        rendered = chat_tokenizer.render(Conversation(with_dummy_answer, [], lambda _: None))
        input_ids, answer_spans = chat_tokenizer.tokenize(rendered)
    except BadRow as error:
        raise UserError(f"Cannot make a prompt of this: {error}") from None
    return input_ids[: answer_spans[-1].start].tolist(), rendered.images


def read_questions() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    interactive = sys.stdin.isatty()
    if interactive:
        print("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            return
        if line:
            yield line
