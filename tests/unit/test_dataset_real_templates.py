"""Every real chat template that `trl` ships, against its generation tags and against what inference is shown."""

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
WANT_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")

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
    class Stopped(datetime.datetime):
        @classmethod
        def now(cls):
            return cls.fromisoformat(Settings().template_date)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Stopped)


def tokenizer_for(source):
    markers = re.findall(r"<[|\uff5c][^<>\s'\"{}]+>|<\w+\|>|<\w+_of_\w+>|</assistant>|</s>|\[/?[A-Z_]{4,}\]", source)
    return byte_tokenizer(source, sorted(set(markers)), eos="<eos>")


def as_given(name, messages):
    """The messages as a user of this template hands them to `apply_chat_template`."""
    messages = [each | ({"thinking": "Ours3"} if "reasoning_content" in each else {}) for each in messages]
    if name in WANT_PARTS:
        return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return messages


def prepared(name, kind, tokenizer):
    """The sequence, and whether the template had a place for everything. None if it has none for reasoning."""
    row = {"messages": CONVERSATIONS[kind], "tools": TOOLS if kind == "tools" else None}
    try:
        sequence, notes = encode(row, tokenizer)
    except BadRow as error:
        assert kind == "reasoning" and "drop_reasoning" in str(error)
        assert "Ours3" not in tokenizer.apply_chat_template(as_given(name, row["messages"]), tokenize=False)
        return None, False
    return sequence, not any("instead" in note for note in notes)


@pytest.mark.parametrize("name", NAMES)
def test_the_answers_are_trained_from_where_generation_would_start(name):
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text())
    for kind, messages in CONVERSATIONS.items():
        sequence, untouched = prepared(name, kind, tokenizer)
        if sequence is None:
            continue
        spans, text = trained_texts(sequence, tokenizer), tokenizer.decode(sequence["input_ids"])
        written = repr([messages, TOOLS if kind == "tools" else None])
        assert len(spans) == 2, kind
        assert set(re.findall(r"(?:Ours|Theirs)\d", text)) == set(re.findall(r"(?:Ours|Theirs)\d", written)), kind
        assert set(re.findall(r"(?:Ours|Theirs)\d", "".join(spans))) == set(re.findall(r"Ours\d", written)), kind
        assert spans[0].endswith(tuple(tokenizer.get_added_vocab())), kind
        if not untouched:
            continue
        given, tools = as_given(name, messages), TOOLS if kind == "tools" else None
        assert sequence["input_ids"].tolist() == tokenizer.apply_chat_template(given, tools=tools)["input_ids"], kind
        prompt = tokenizer.apply_chat_template(given[:-1], tools=tools, tokenize=False, add_generation_prompt=True)
        if text.startswith(prompt):
            assert text[len(prompt) :].startswith(spans[-1]), kind


@pytest.mark.parametrize("name", [name for name in NAMES if (FOLDER / f"{name}_training.jinja").exists()])
def test_the_trained_text_is_what_the_generation_tags_enclose(name):
    """The original is masked where it writes the same text as its tagged copy, and otherwise the copy is."""
    source, tagged = (FOLDER / f"{name}.jinja").read_text(), (FOLDER / f"{name}_training.jinja").read_text()
    tokenizers, compared = [tokenizer_for(source), tokenizer_for(tagged)], 0
    for kind, messages in CONVERSATIONS.items():
        for tokenizer in tokenizers:
            sequence, untouched = prepared(name, kind, tokenizer)
            if not untouched or (name, kind) in TAGS_DIFFER:
                break
            (text,), (ranges,) = render_jinja_template(
                [as_given(name, messages)],
                tools=TOOLS if kind == "tools" else None,
                chat_template=tagged,
                return_assistant_tokens_mask=True,
                **tokenizer.special_tokens_map,
            )
            if tokenizer is tokenizers[1] or text == tokenizer.decode(sequence["input_ids"]):
                expected = comparable(name, enclosed(text, ranges))
                assert comparable(name, trained_texts(sequence, tokenizer)) == expected, kind
                compared += 1
                break
    assert compared


@pytest.mark.parametrize("name", NAMES)
def test_typing_a_templates_markers_adds_none_to_the_ids(name):
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text())
    markers = tokenizer.get_added_vocab()

    def markers_in(question):
        sequence, _ = encode({"messages": [user(question), assistant("Ours1")]}, tokenizer)
        assert question in tokenizer.decode(sequence["input_ids"])
        return [index for index in sequence["input_ids"] if index in markers.values()], trained_texts(
            sequence, tokenizer
        )

    assert markers_in("assistant".join(sorted(markers))) == markers_in("Theirs1")


def enclosed(text, ranges):
    """The tagged stretches, with those that touch made one."""
    spans, reached = [], None
    for start, end in ranges:
        if start < end:
            spans.append((spans.pop() if start == reached else "") + text[start:end])
            reached = end
    return spans


def comparable(name, spans):
    """Without the separator after a turn, and without a <think> that the generation prompt supplies."""
    spans = [span.removesuffix("<eos>") if name.startswith("phi") else span for span in spans]
    if name.startswith(("nemotron", "deepseekv4")):  # their tags disagree from turn to turn
        spans = [re.sub(r"^(<think>)?(</think>)?", "", span) for span in spans]
    return [span.rstrip("\n").removeprefix("\n") for span in spans]
