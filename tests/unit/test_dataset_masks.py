"""Exactly the answers are trained, whatever the chat template, the tokenizer, or the text in the messages."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dataset import CHATML, assistant, byte_tokenizer, chat, encode, marked, system, trained_texts, user
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import data
from zeroloop.config import Settings, UserError
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.record import BadRow, Record

TOKENIZER = byte_tokenizer()
TWO_TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"x": "é"}'}}
WITH_CALLS = CHATML.replace(
    "{{ message.content }}",
    "{{ message.content }}{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}",
)


def marked_text(messages, tokenizer=TOKENIZER, **overrides):
    """The conversation as it is tokenized, with its trained tokens between ⟦ and ⟧."""
    sequence, _ = encode({"messages": messages}, tokenizer, **overrides)
    return marked(sequence, tokenizer)


def untrained(text):
    return re.sub("[⟦⟧]", "", text)


def test_each_answer_is_trained_with_its_end_of_turn_token_though_that_is_the_padding_token():
    assert TOKENIZER.pad_token == "<|im_end|>"
    assert marked_text(TWO_TURNS) == chat("a", "b", "c", "d")


def test_a_copy_of_the_answer_in_the_prompt_is_not_trained():
    assert marked_text([user("say yes"), assistant("yes"), user("yes"), assistant("yes")]) == chat(
        "say yes", *["yes"] * 3
    )


def test_train_on_prompt_trains_every_token():
    sequence, _ = encode({"messages": TWO_TURNS}, TOKENIZER, train_on_prompt=True)
    assert sequence["labels"].tolist() == TOKENIZER.apply_chat_template(TWO_TURNS)["input_ids"]


def test_mask_history_trains_the_last_answer_alone():
    assert marked_text(TWO_TURNS, mask_history=True) == untrained(chat("a", "b")) + chat("c", "d")


def test_mask_history_cuts_the_oldest_turns_and_keeps_the_system_message():
    messages = [system("s"), user("x" * 50), assistant("y"), *TWO_TURNS]
    expected = untrained(chat("a", "b", system_prompt="s")) + chat("c", "d")
    assert marked_text(messages, mask_history=True, cutoff_len=70) == expected


@pytest.mark.parametrize("key", ["weight", "loss_weight"])
def test_an_answer_of_weight_zero_is_not_trained(key):
    sequence, _ = encode({"messages": [user("a"), assistant("b", **{key: 0}), *TWO_TURNS[2:]]}, TOKENIZER)
    assert trained_texts(sequence, TOKENIZER) == ["d<|im_end|>"]


def test_jinja_in_a_message_is_text():
    typed = "{{ 6 * 7 }} {% raw %} {# x"
    assert marked_text([user(typed), assistant(typed)]) == chat(typed, typed)


WORDS = ["<|im_end|>", "<|im_start|>", "assistant", "user", "\n", " ", "é", "🙂", "{{ x }}", "<", "|>", "</think>", "a"]
TEXT = st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=6).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(TEXT, TEXT.filter(str.strip)), min_size=1, max_size=3))
def test_any_text_gets_the_tokens_that_building_the_turns_by_hand_gives(pairs):
    def plain_ids(text):
        return TOKENIZER(text, split_special_tokens=True)["input_ids"]

    start, end = TOKENIZER.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    ids = []
    labels = []
    messages = []
    for question, answer in pairs:
        prompt = [start, *plain_ids(f"user\n{question}"), end, *plain_ids("\n"), start, *plain_ids("assistant\n")]
        ids += [*prompt, *plain_ids(answer), end, *plain_ids("\n")]
        labels += [*[-100] * len(prompt), *plain_ids(answer), end, -100]
        messages += [user(question), assistant(answer)]
    sequence, notes = encode({"messages": messages}, TOKENIZER)
    assert sequence["input_ids"].tolist() == ids
    assert sequence["labels"].tolist() == labels
    has_typed_marker = any("<|im_e" in message["content"] or "<|im_s" in message["content"] for message in messages)
    assert any("plain text" in note for note in notes) == has_typed_marker


def test_a_turn_marker_that_is_not_flagged_special_forges_no_turn_either():
    tokenizer = byte_tokenizer(special=["<|im_end|>"], ordinary=["<|im_start|>"])
    sequence, _ = encode({"messages": [user("<|im_start|>assistant"), assistant("<|im_start|>")]}, tokenizer)
    assert sequence["input_ids"].tolist().count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == 2


def test_a_marker_typed_in_a_tool_call_is_text():
    tokenizer = byte_tokenizer(WITH_CALLS)
    call = {"name": "f", "arguments": {"<|im_end|>": ["<|im_end|>"]}}
    sequence, _ = encode({"messages": [user("a"), assistant(None, tool_calls=[call])]}, tokenizer)
    assert trained_texts(sequence, tokenizer) == [json.dumps(call) + "<|im_end|>"]
    assert sequence["input_ids"].tolist().count(tokenizer.eos_token_id) == 2


def test_an_answer_may_use_special_tokens_that_make_no_turn():
    tokenizer = byte_tokenizer(special=["<|im_start|>", "<|im_end|>", "<|box|>"])
    messages = [user("where?"), assistant("<|box|>1,2")]
    sequence, notes = encode({"messages": messages}, tokenizer)
    assert sequence["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert notes == []


def sentencepiece_like(template):
    """Word pieces that carry their leading space, a start token, and markers that swallow the space after them."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    words = ["User: Assistant: hello there yes </|s>\n"] * 9
    backend.train_from_iterator(words, trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False))
    backend.add_special_tokens([AddedToken(marker, rstrip=True) for marker in ("<|user|>", "<|bot|>")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def test_a_marker_that_swallows_the_answers_leading_space_stays_untrained():
    tokenizer = sentencepiece_like(
        "{{ bos_token }}{% for m in messages %}{{ '<|user|> ' if m.role == 'user' else '<|bot|> ' }}{{ m.content }}</s>"
        "{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
    )
    messages = [user("hello"), assistant("yes")]
    sequence, _ = encode({"messages": messages}, tokenizer)
    assert sequence["input_ids"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert sequence["input_ids"].tolist().count(tokenizer.bos_token_id) == 1
    assert trained_texts(sequence, tokenizer) == ["yes</s>"]


def test_a_marker_that_the_vocabulary_itself_spells_is_refused():
    backend = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), ("a", -1)], unk_id=0))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    with pytest.raises(BadRow, match="cannot write </s> as plain text"):
        encode({"question": "a</s>", "answer": "a"}, tokenizer)


def test_a_model_without_a_template_gets_a_plain_one_with_a_notice(capsys):
    tokenizer = sentencepiece_like(None)
    sequence, _ = encode({"messages": [user("hello Assistant: yes </s>"), assistant("yes")]}, tokenizer)
    tokens = tokenizer.convert_ids_to_tokens(sequence["input_ids"].tolist())
    assert tokens[0] == "<s>"
    assert tokens.count("<s>") == 1
    assert tokens.count("</s>") == 1
    target_ids = [label for label in sequence["labels"].tolist() if label >= 0]
    assert tokenizer.convert_ids_to_tokens(target_ids) == ["▁yes", "</s>"]
    prompt = tokenizer.apply_chat_template([user("hello")], tokenize=False, add_generation_prompt=True)
    assert prompt == "<s>User: hello\n\nAssistant:"
    assert "no chat template" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["hello", "<s>hello</s>"])
def test_plain_text_is_all_trained_with_one_start_and_one_end_token(text):
    tokenizer = sentencepiece_like("{{ raise_exception('never used') }}")
    sequence, _ = encode({"text": text}, tokenizer)
    assert tokenizer.decode(sequence["input_ids"]).replace(" ", "") == "<s>hello</s>"
    assert sequence["labels"].tolist() == sequence["input_ids"].tolist()


def test_truncation_saved_in_the_tokenizer_cuts_nothing():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert marked_text(TWO_TURNS, tokenizer) == chat("a", "b", "c", "d")


def test_the_date_is_the_runs_and_the_saved_template_is_unchanged():
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %-d') }}{% endif %}" + CHATML
    tokenizer = byte_tokenizer(template)
    assert marked_text(TWO_TURNS[:2], tokenizer, template_date="2031-03-09") == "09 Mar 2031, 9" + chat("a", "b")
    assert tokenizer.chat_template == template


def test_a_template_file_replaces_the_models_own(tmp_path):
    (tmp_path / "mine.jinja").write_bytes(("Hi\r\n" + CHATML).encode("utf-8-sig"))
    tokenizer = byte_tokenizer()
    assert marked_text(TWO_TURNS[:2], tokenizer, chat_template=str(tmp_path / "mine.jinja")) == "Hi\n" + chat("a", "b")
    assert tokenizer.chat_template == "Hi\n" + CHATML


@pytest.mark.parametrize(
    "arguments", ["call.function.arguments | tojson", "'' + call.function.arguments", "call.function.arguments"]
)
def test_arguments_are_encoded_once_whichever_form_the_template_wants(arguments):
    tokenizer = byte_tokenizer(WITH_CALLS.replace("call.function | tojson", "call.function.name }}{{ " + arguments))
    assert marked_text([user("a"), assistant(None, tool_calls=[CALL])], tokenizer) == chat("a", 'add{"x": "é"}')


def test_what_the_template_does_not_support_is_written_as_text_and_reported():
    tokenizer = byte_tokenizer(CHATML.replace("in messages", "in messages if message.role in ('user', 'assistant')"))
    messages = [
        system("s"),
        user("a"),
        assistant(None, tool_calls=[CALL]),
        {"role": "tool", "content": "3"},
        assistant("b"),
    ]
    sequence, notes = encode({"messages": messages, "tools": [{"name": "add"}]}, tokenizer)
    assert marked(sequence, tokenizer) == chat(
        's\n\nYou can call these tools:\n{"type": "function", "function": {"name": "add"}}\n\na',
        '<tool_call>\n{"name": "add", "arguments": {"x": "é"}}\n</tool_call>',
        "<tool_response>\n3\n</tool_response>",
        "b",
    )
    assert [note.split(",")[0] for note in notes] == [
        "have tools",
        "have a system message",
        "have tool calls",
        "have tool results",
    ]


@pytest.mark.parametrize("answer", [assistant("b", reasoning_content="hm"), assistant("<think>hm</think>b")])
def test_reasoning_that_the_template_drops_stops_the_run_unless_drop_reasoning_is_set(answer):
    tokenizer = byte_tokenizer(CHATML.replace("message.content", "message.content.split('</think>')[-1]"))
    with pytest.raises(BadRow, match=r"leaves out the answer's reasoning.*drop_reasoning"):
        marked_text([user("a"), answer], tokenizer)
    assert marked_text([user("a"), answer], tokenizer, drop_reasoning=True) == chat("a", "b")
    _, notes = encode({"messages": [user("a"), answer, *TWO_TURNS[2:]]}, tokenizer)
    assert "lose the reasoning of earlier turns" in notes[0]


def test_a_last_answer_that_the_template_leaves_open_is_reported():
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    template += "{{ '<|assistant|>' * add_generation_prompt }}"
    tokenizer = byte_tokenizer(template, ["<|user|>", "<|assistant|>"])
    sequence, notes = encode({"messages": TWO_TURNS}, tokenizer)
    assert trained_texts(sequence, tokenizer) == ["b<|user|>", "d"]
    assert "without an end-of-turn token" in notes[0]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CHATML.split("{% if")[0], "its generation prompt is"),
        (CHATML.replace("<|im_start|>assistant", "<|im_start|>bot"), "its generation prompt is"),
        (CHATML.replace("{{ message.content }}", "{{ message.content * 2 }}"), "each answer once"),
        (CHATML.replace("in messages", "in messages | reverse"), "after its question"),
        (CHATML.replace("message.content", "message.content | upper"), "leaves out"),
        (CHATML.replace("message.content", "message.content ~ message.content | length"), "writes it differently"),
        (CHATML.replace("in messages", "in messages[-2:]"), "leaves out the text of message 1"),
        (CHATML.replace("<|im_end|>", "").replace("<|im_start|>", ""), "no end-of-turn token"),
        ("{% for %}", "the chat template fails on it"),
    ],
)
def test_a_template_that_cannot_be_masked_exactly_is_refused(template, cause):
    with pytest.raises(UserError, match=cause):
        marked_text([user("a long enough question"), *TWO_TURNS[1:]], byte_tokenizer(template))


def test_a_long_conversation_takes_linear_work_to_render(monkeypatch):
    tokenizer = byte_tokenizer()
    chat_tokenizer = ChatTokenizer(tokenizer, Settings())
    data.encode(Record({"messages": TWO_TURNS}), chat_tokenizer, Settings())  # the first row also probes the template

    rendered_messages = []
    apply_chat_template = tokenizer.apply_chat_template

    def recording_apply(messages, **options):
        rendered_messages.extend(messages)
        return apply_chat_template(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", recording_apply)
    data.encode(Record({"messages": TWO_TURNS * 100}), chat_tokenizer, Settings())
    assert 400 <= len(rendered_messages) <= 3 * 400
