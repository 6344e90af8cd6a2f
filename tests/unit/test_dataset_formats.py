"""Every known row format gives the right conversation, and a malformed row gets a clear error."""

import json

import pytest
from support.dataset import (
    SHARED,
    assistant,
    byte_tokenizer,
    chat,
    encode,
    load,
    marked,
    needs_shared,
    system,
    texts,
    user,
)

from zeroloop.config import Settings
from zeroloop.dataset.formats import parse_example
from zeroloop.dataset.record import BadRow, Record

TOKENIZER = byte_tokenizer()


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


FORMATS = {
    "messages": ({"messages": [system("s"), user("q"), assistant("a")]}, chat("q", "a", system_prompt="s")),
    "spelling": ({"Messages ": [{"Role": " USER", "Content": "q", "name": None}, assistant("a")]}, chat("q", "a")),
    "bare list": ([user("q"), assistant("a")], chat("q", "a")),
    "in a cell": ({"messages": json.dumps([user("q"), assistant("a")])}, chat("q", "a")),
    "parts": (
        {"messages": [user([{"type": "text", "text": "q"}, {"type": "text", "value": "r"}]), assistant("a")]},
        chat("qr", "a"),
    ),
    "sharegpt": (
        {"system": "s", "conversations": sharegpt(("human", "q"), ("gpt", "a"))},
        chat("q", "a", system_prompt="s"),
    ),
    "alpaca": (
        {"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["h", "k"]], "text": "all"},
        chat("h", "k", "q\ni", "a", system_prompt="s"),
    ),
    "alpaca without input": ({"instruction": "q", "input": "", "output": "a", "system": ""}, chat("q", "a")),
    "numbers in history": ({"question": "q", "answer": "a", "history": [["1-1", 0]]}, chat("1-1", "0", "q", "a")),
    "input alone": ({"instruction": "", "input": "q", "output": "a"}, chat("q", "a")),
    "dolly": ({"instruction": "q", "context": "c", "response": "a", "category": 3}, chat("q\nc", "a")),
    "completion": ({"prompt": "q", "completion": "a"}, chat("q", "a")),
    "completion as messages": ({"prompt": [user("q")], "completion": [assistant("a")]}, chat("q", "a")),
    "question": ({"question": 0, "answer": False}, chat("0", "false")),
    "text": ({"text": "t", "id": 1}, "⟦t<|im_end|>⟧"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_detected_without_a_flag(name):
    row, expected = FORMATS[name]
    sequence, _ = encode(row, TOKENIZER)
    assert marked(sequence, TOKENIZER) == expected


@pytest.mark.parametrize(
    ("column_settings", "expected"),
    [
        ({"prompt_column": "Frage", "response_column": "antwort"}, chat("f", "w")),
        ({"query_column": "frage", "system_column": "antwort"}, chat("q\nf", "a", system_prompt="w")),
        ({"messages_column": "dialog"}, chat("d", "e")),
        ({"text_column": "frage"}, "⟦f<|im_end|>⟧"),
    ],
)
def test_settings_name_other_columns(column_settings, expected):
    row = {"frage": "f", "antwort": "w", "question": "q", "answer": "a", "dialog": [user("d"), assistant("e")]}
    sequence, _ = encode(row, TOKENIZER, **column_settings)
    assert marked(sequence, TOKENIZER) == expected


def test_two_columns_that_could_be_the_answer_are_reported():
    _, notes = encode({"problem": "q", "answer": "4", "solution": "2 + 2"}, TOKENIZER)
    assert notes == ["have both answer and solution; answer is used, unless response_column is set"]


def test_an_empty_question_is_reported():
    _, notes = encode({"question": " ", "answer": "a"}, TOKENIZER)
    assert notes == ["have an empty question"]


@pytest.mark.parametrize(
    ("row", "remark"),
    [
        ({"text": "t", "output": "a"}, "are plain text, without their output"),
        ({"text": "t", "prompt": "q"}, "are plain text, without their prompt"),
        ({"system": "s", "messages": [system("t"), user("q"), assistant("a")]}, "have two system messages"),
        ({"prompt": [user("q"), assistant("a"), user("r")], "completion": ""}, "have an empty answer"),
        ({"messages": [user("q"), assistant(" "), user("r"), assistant("a")]}, "have an empty answer"),
    ],
)
def test_a_part_that_is_left_out_or_empty_is_reported(row, remark):
    _, (note,) = encode(row, TOKENIZER)
    assert note.startswith(remark)


def test_a_column_is_found_in_any_case_however_it_is_asked_for():
    record = Record({"Weight ": 2})
    assert record["Weight"] == 2
    assert record.get("Weight") == 2
    assert "Weight" in record
    assert record.get("Other", 1) == 1


def test_the_answers_column_may_be_renamed_by_dataset_info_and_is_never_ignored():
    record = Record({"ask": "q", "good": "a"}, {"prompt": "ask", "chosen": "good"})
    assert parse_example(record, Settings(), answer="chosen").messages[-1]["content"] == "a"
    for settings in (Settings(), Settings(text_column="text")):
        with pytest.raises(BadRow, match="chosen has no question"):
            parse_example(Record({"text": "t", "chosen": "a"}), settings, answer="chosen")


@pytest.mark.parametrize("fields", [{"weight": 0}, {"reasoning_content": "r"}])
def test_a_call_is_not_joined_to_a_turn_that_would_lose_its_weight_or_reasoning(fields):
    call = {"from": "function_call", "value": '{"name": "add"}'} | fields
    with pytest.raises(BadRow, match="message 3 is a tool call with"):
        parse_example(Record({"conversations": [*sharegpt(("human", "q"), ("gpt", "So:")), call]}), Settings())


def test_sharegpt_calls_become_openai_calls():
    call = {"name": "add", "arguments": {"x": None}}
    turns = sharegpt(
        ("human", "q"), ("gpt", "So:"), ("function_call", json.dumps([call, call])), ("observation", "3"), ("gpt", "a")
    )
    conversation = parse_example(Record({"conversations": turns, "tools": '[{"name": "add"}]'}), Settings())
    assert conversation.tools == [{"type": "function", "function": {"name": "add"}}]
    for message in conversation.messages:
        del message["weight"]
    assert conversation.messages == [
        user("q"),
        assistant("So:", tool_calls=[{"type": "function", "function": call}] * 2),
        {"role": "tool", "content": "3"},
        assistant("a"),
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a"},
        {"prompt": "q", "chosen": [user("q"), assistant("a")]},
        {"chosen": [user("q"), assistant("a")]},
        {"chosen": [user("q"), assistant("a")], "text": "t"},
        {"conversations": sharegpt(("human", "q")), "chosen": {"from": "gpt", "value": "a"}},
    ],
)
def test_another_column_can_stand_in_for_the_answer(row):
    messages = parse_example(Record(row), Settings(), answer="chosen").messages
    assert [(message["role"], message["content"]) for message in messages] == [("user", "q"), ("assistant", "a")]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user("q"), {"role": "narrator", "content": "a"}], 'message 2 has the unknown role "narrator"'),
        ([{"content": "q"}], "message 1 has no role, only content"),
        ([user("q"), assistant(None)], "message 2 has no content"),
        ([assistant("a"), user("q")], "out of order: message 1, from the assistant, comes first"),
        ([user("q"), user("q"), assistant("a")], "out of order: message 2, from the user, follows one from the user"),
        ([user("q"), assistant("a"), assistant("b")], "out of order: message 3"),
        ([user("q"), system("s"), assistant("a")], "out of order: message 2"),
        ([user("q"), {"role": "tool", "content": "3"}, assistant("a")], "out of order: message 2"),
        ([user("q")], "no answer to train"),
        ([], "no answer to train"),
        ("hello", "messages must be JSON"),
        (["hello"], "message 1 must be an object"),
        ([user([{"type": "input_audio", "data": "a"}]), assistant("a")], "only text and images can be trained"),
        ([user("q"), assistant({"x": 1})], "must be text"),
        ([user("q"), assistant("a", weight="heavy")], 'weight of message 2 is "heavy"'),
        (
            [user("q"), assistant("", tool_calls=[{"name": "f", "arguments": "{x"}])],
            "arguments in message 2 must be JSON",
        ),
    ],
)
def test_a_malformed_conversation_is_explained(messages, cause):
    with pytest.raises(BadRow, match=cause):
        parse_example(Record({"messages": messages}), Settings())


def test_a_row_with_a_video_is_not_trained_without_it():
    with pytest.raises(BadRow, match="the row has videos"):
        parse_example(Record({"question": "<video>", "answer": "a", "videos": ["a.mp4"]}), Settings())


def test_a_named_column_that_is_missing_is_explained():
    with pytest.raises(BadRow, match="the row has no antwort, only question, answer"):
        parse_example(Record({"question": "q", "answer": "a"}), Settings(response_column="antwort"))


def read_examples(path):
    text = path.read_text()
    if path.suffix == ".json":
        return json.loads(text)
    return [json.loads(line) for line in text.split("\n") if line]


def last_answer(example):
    turns = example.get("messages") or example.get("conversations") or [example]
    last_turn = turns[-1]
    key = next(key for key in ("output", "response", "answer", "text", "content", "value") if key in last_turn)
    answer = last_turn[key]
    return answer[0]["value"] if isinstance(answer, list) else answer


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "alpaca_en_demo.json",
        "c4_demo.jsonl",
        "dolly_first100.jsonl",
        "glaive_toolcall_en_demo.json",
        "gsm8k_train.jsonl",
        "lf_v1_sft_demo.jsonl",
        "oasst_dolly_format.jsonl",
        "sharegpt_dummy_conversation.json",
        "toy_chat_fine_tuning.jsonl",
    ],
)
def test_real_datasets_are_kept_whole_and_their_last_answer_is_trained(tmp_path, name):
    examples = read_examples(SHARED / name)
    dataset, _ = load(tmp_path, SHARED / name)
    assert len(dataset) == len(examples)
    for index in range(0, len(dataset), 13):
        (text,) = texts(dataset.select([index]))
        assert f"⟦{last_answer(examples[index])}<|im_end|>⟧" in text
