"""Masks on every chat template that `trl` ships, checked against its generation tags and the inference prompt.

In the conversations, the assistant's words are Ours0, Ours1 and so on, and all others are Theirs0, Theirs1 and so on.
"""

import datetime
import importlib.util
import re
from pathlib import Path

import pytest
from support.dataset import assistant, byte_tokenizer, encode, system, trained_texts, user
from transformers.utils.chat_template_utils import render_jinja_template

from zeroloop.config import Settings
from zeroloop.dataset.record import BadRow

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
NEED_CONTENT_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Theirs0", "parameters": SCHEMA}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Ours0"}}}
RESULT = {"role": "tool", "content": "Theirs3", "name": "weather", "tool_call_id": "call00001"}
CONVERSATIONS = {
    "turns": [user("Theirs1"), assistant("Ours1"), user("Theirs2"), assistant("Ours2")],
    "system": [system("Theirs0"), user("Theirs1 \n"), assistant("Ours1\n"), user("Theirs2"), assistant("Ours2")],
    "tools": [user("Theirs1"), assistant("", tool_calls=[CALL]), RESULT, assistant("Ours1")],
    "reasoning": [user("Theirs1"), assistant("Ours1"), user("Theirs2"), assistant("Ours2", reasoning_content="Ours3")],
}
# Where the tags leave out what the model must write after its generation prompt, or take in more than the turn.
TAGS_DIFFER = {
    ("laguna", "reasoning"): "the tags leave the reasoning untrained",
    ("laguna_v2", "reasoning"): "the tags leave the reasoning untrained",
    ("qwen3_5_nothink", "reasoning"): "the tags leave the reasoning untrained",
    ("gemma4_v10", "reasoning"): "the tags take in the thought channel's header, which the prompt supplies",
    ("diffusion_gemma", "tools"): "the tags leave out a header that the prompt does not supply",
}


@pytest.fixture(autouse=True)
def clock_at_the_template_date(monkeypatch):
    class FrozenDatetime(datetime.datetime):
        @classmethod
        def now(cls):
            return cls.fromisoformat(Settings().template_date)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", FrozenDatetime)


def tokenizer_for(source):
    markers = re.findall(r"<[|\uff5c][^<>\s'\"{}]+>|<\w+\|>|<\w+_of_\w+>|</assistant>|</s>|\[/?[A-Z_]{4,}\]", source)
    return byte_tokenizer(source, sorted(set(markers)), eos="<eos>")


def template_input(name, messages):
    """The messages as a user of this template passes them to `apply_chat_template`."""
    converted = [dict(message) for message in messages]
    for message in converted:
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]
        if name in NEED_CONTENT_PARTS:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return converted


def tools_for(kind):
    return TOOLS if kind == "tools" else None


def encode_conversation(name, kind, tokenizer):
    """Returns the sequence, and whether the template supported all of it, with no fallback.

    The sequence is None if the template drops the reasoning.
    """
    row = {"messages": CONVERSATIONS[kind], "tools": tools_for(kind)}
    try:
        sequence, notes = encode(row, tokenizer)
    except BadRow as error:
        assert kind == "reasoning"
        assert "drop_reasoning" in str(error)
        assert "Ours3" not in tokenizer.apply_chat_template(template_input(name, row["messages"]), tokenize=False)
        return None, False
    return sequence, not any("instead" in note for note in notes)


def words_in(text):
    return set(re.findall(r"(?:Ours|Theirs)\d", text))


@pytest.mark.parametrize("name", NAMES)
def test_the_answers_are_trained_from_where_generation_would_start(name):
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text())
    for kind, messages in CONVERSATIONS.items():
        sequence, is_supported = encode_conversation(name, kind, tokenizer)
        if sequence is None:
            continue
        tools = tools_for(kind)
        spans = trained_texts(sequence, tokenizer)
        text = tokenizer.decode(sequence["input_ids"])
        all_words = words_in(repr([messages, tools]))
        assert len(spans) == 2, kind
        assert words_in(text) == all_words, kind
        assert words_in("".join(spans)) == {word for word in all_words if word.startswith("Ours")}, kind
        assert spans[0].endswith(tuple(tokenizer.get_added_vocab())), kind
        if not is_supported:
            continue

        inputs = template_input(name, messages)
        assert sequence["input_ids"].tolist() == tokenizer.apply_chat_template(inputs, tools=tools)["input_ids"], kind
        prompt = tokenizer.apply_chat_template(inputs[:-1], tools=tools, tokenize=False, add_generation_prompt=True)
        if text.startswith(prompt):
            assert text[len(prompt) :].startswith(spans[-1]), kind


@pytest.mark.parametrize("name", [name for name in NAMES if (FOLDER / f"{name}_training.jinja").exists()])
def test_the_trained_text_is_what_the_generation_tags_enclose(name):
    """The original template is tested where it renders the same text as its tagged copy. Elsewhere the copy is."""
    tagged_template = (FOLDER / f"{name}_training.jinja").read_text()
    original_tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text())
    tagged_tokenizer = tokenizer_for(tagged_template)
    num_compared = 0
    for kind, messages in CONVERSATIONS.items():
        for tokenizer in (original_tokenizer, tagged_tokenizer):
            sequence, is_supported = encode_conversation(name, kind, tokenizer)
            if not is_supported or (name, kind) in TAGS_DIFFER:
                break
            (text,), (ranges,) = render_jinja_template(
                [template_input(name, messages)],
                tools=tools_for(kind),
                chat_template=tagged_template,
                return_assistant_tokens_mask=True,
                **tokenizer.special_tokens_map,
            )
            if tokenizer is tagged_tokenizer or text == tokenizer.decode(sequence["input_ids"]):
                expected = comparable(name, tagged_texts(text, ranges))
                assert comparable(name, trained_texts(sequence, tokenizer)) == expected, kind
                num_compared += 1
                break
    assert num_compared


@pytest.mark.parametrize("name", NAMES)
def test_typing_a_templates_markers_adds_none_to_the_ids(name):
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text())
    markers = tokenizer.get_added_vocab()

    def markers_and_answers(question):
        sequence, _ = encode({"messages": [user(question), assistant("Ours1")]}, tokenizer)
        assert question in tokenizer.decode(sequence["input_ids"])
        marker_ids = [token_id for token_id in sequence["input_ids"] if token_id in markers.values()]
        return marker_ids, trained_texts(sequence, tokenizer)

    assert markers_and_answers("assistant".join(sorted(markers))) == markers_and_answers("Theirs1")


def tagged_texts(text, ranges):
    """The texts between generation tags. Ranges that touch are merged."""
    spans = []
    previous_end = None
    for start, end in ranges:
        if start >= end:
            continue
        if start == previous_end:
            spans[-1] += text[start:end]
        else:
            spans.append(text[start:end])
        previous_end = end
    return spans


def comparable(name, spans):
    """Without the separator after a turn, and without a <think> that the generation prompt supplies."""
    if name.startswith("phi"):
        spans = [span.removesuffix("<eos>") for span in spans]
    if name.startswith(("nemotron", "deepseekv4")):  # their tags disagree from turn to turn
        spans = [re.sub(r"^(<think>)?(</think>)?", "", span) for span in spans]
    return [span.rstrip("\n").removeprefix("\n") for span in spans]
