"""Whatever is in a row is used, or named in the report: columns, keys on a message, and text that a template drops."""

import json

import pytest
from support.dataset import CHATML, assistant, byte_tokenizer, chat, load, system, texts, user, write_jsonl

from zeroloop.config import UserError

WRONG_THEN_RIGHT = chat("q", "41", "again", "42").replace("⟦41<|im_end|>⟧", "41<|im_end|>")


@pytest.fixture
def prepare(tmp_path, capsys):
    """prepare(rows) returns their marked texts, and what was printed."""

    def run(rows, template=CHATML, **settings):
        tokenizer = settings.pop("tokenizer", None) or byte_tokenizer(template)
        dataset, _ = load(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows), tokenizer=tokenizer, **settings)
        return texts(dataset, tokenizer), capsys.readouterr().out

    return run


def exchange(question="q", answer="a", **columns):
    return {"messages": [user(question), assistant(answer)], **columns}


def corrected(**marks):
    return {"messages": [user("q"), assistant("41", **marks), user("again"), assistant("42")]}


def template_that_writes(expression, role="assistant"):
    """ChatML, with this Jinja expression of `text` as the content of each message from `role`."""
    content = f"{{% set text = message.content %}}{{{{ ({expression}) if message.role == '{role}' else text }}}}"
    return CHATML.replace("{{ message.content }}", content)


# Answers that are marked as untrained


def test_each_spelling_of_an_untrained_answer_holds(prepare):
    marks = [{key: False} for key in ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask")]
    marks += [{key: 0} for key in ("weight", "loss_weight", "loss_scale", "loss")]
    marks += [{"masked": True}, {" Loss ": "False"}, {"train": "no"}, {"weight": 1, "loss": False}]
    marked, report = prepare([corrected(**mark) for mark in marks])
    assert marked == [WRONG_THEN_RIGHT] * len(marks)
    assert "Not used" not in report


def test_a_mark_that_is_on_or_empty_leaves_the_answer_trained(prepare):
    marks = [{"loss": True}, {"train": 1}, {"masked": False}, {"loss": None}, {"train": ""}]
    marked, _ = prepare([corrected(**mark) for mark in marks])
    assert marked == [chat("q", "41", "again", "42")] * len(marks)


def test_a_mark_holds_in_sharegpt_rows(prepare):
    turns = [{"from": role, "value": text} for role, text in zip(["human", "gpt"] * 2, ["q", "41", "again", "42"])]  # noqa: B905
    turns[1]["loss"] = False
    assert prepare([{"conversations": turns}])[0] == [WRONG_THEN_RIGHT]


@pytest.mark.parametrize("value", [0.5, "perhaps", [1, 0]])
def test_a_mark_that_is_neither_true_nor_false_is_refused(prepare, value):
    with pytest.raises(UserError, match=r"line 1: loss of message 2 is .*Give true or false"):
        prepare([corrected(loss=value)])


def test_marks_on_an_answers_parts_hold_if_they_agree_and_are_refused_if_not(prepare):
    def with_parts(*marks):
        row = corrected()
        row["messages"][1]["content"] = [{"text": text, "train": mark} for text, mark in zip("41", marks, strict=True)]
        return row

    marked, _ = prepare([with_parts(False, False), with_parts(True, True)])
    assert marked == [WRONG_THEN_RIGHT, chat("q", "41", "again", "42")]
    for row in (
        with_parts(True, False),
        corrected(train_detail=[{"begin_offset": 0, "end_offset": 0, "train": False}]),
    ):
        with pytest.raises(UserError, match="line 1: only a part of message 2 is marked as untrained"):
            prepare([row])


def test_a_mark_on_a_question_that_cannot_hold_is_reported(prepare):
    marked, report = prepare([{"messages": [user("q", loss=True), assistant("a")]}])
    assert marked == [chat("q", "a")]
    assert "1 mark a message other than an answer as trained" in report

    _, report = prepare([{"messages": [user("q", loss=False), assistant("a")]}], train_on_prompt=True)
    assert "note: 1 of 1 rows mark a message other than an answer as untrained" in report


# Fields that nothing reads


def test_every_unread_field_is_named_with_its_number_of_rows(prepare):
    call = {"name": "f", "arguments": {}, "timeout": 5}
    rows = [
        exchange(id=0, blank="", nothing=None),
        {"messages": [user("q", lang="en"), assistant("a", skip_me=True)], "id": 1},
        {"messages": [user([{"type": "text", "text": "q", "cache": "yes"}]), assistant("a", tool_calls=[call])]},
        {"text": "plain", "system": "no place for it", "two\nlines": 1},
    ]
    for _ in ("tokenized", "from the cache"):
        _, report = prepare(rows)
        assert (
            "  Not used (in how many rows): column id (2), message key lang (1), message key skip_me (1), "
            'part key cache (1), tool call key timeout (1), column system (1), column "two\\nlines" (1)\n'
        ) in report


def test_a_column_that_loses_to_another_is_named(prepare):
    marked, report = prepare([exchange(instruction="other", output="b")])
    assert marked == [chat("q", "a")]
    assert "column instruction (1), column output (1)" in report


def test_the_list_of_unread_fields_is_bounded(prepare):
    _, report = prepare([exchange(**{f"key{index}": 1}) for index in range(130)])
    assert "column key99 (1), further fields (30)\n" in report


def test_an_unread_key_in_dataset_info_is_named(tmp_path, capsys):
    write_jsonl(tmp_path / "rows.jsonl", [exchange()])
    (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": {"file_name": "rows.jsonl", "weight": 2}}))
    load(tmp_path, "mine", dataset_dir=str(tmp_path))
    assert "dataset_info.json are not used: weight." in capsys.readouterr().out


# Text that the template drops

DROPPED_THOUGHTS = [
    ("text.split('<channel|>') | last", "<|channel>thought\nSix sevens.\n<channel|>42"),
    ("text.split('[/THINK]') | last", "[THINK]Six sevens.[/THINK]42"),
    ("text.split('Answer: ') | last", "六七四十二 Answer: 42"),
    ("text.replace('(six sevens) ', '')", "It is (six sevens) 42"),
]


@pytest.mark.parametrize(("expression", "answer"), DROPPED_THOUGHTS)
def test_text_that_the_template_drops_from_an_answer_is_noticed_whatever_its_markers(prepare, expression, answer):
    template = template_that_writes(expression)
    with pytest.raises(UserError, match=r"line 1: the chat template leaves out a part of the answer.*drop_reasoning"):
        prepare([exchange(answer=answer)], template)

    remark = "1 lose a part of a message from the assistant, which the chat template leaves out [line 1]"
    marked, report = prepare([exchange(answer=answer)], template, drop_reasoning=True)
    assert marked in ([chat("q", "42")], [chat("q", "It is 42")])
    assert remark in report

    _, report = prepare([{"messages": [user("q"), assistant(answer), user("again"), assistant("42")]}], template)
    assert remark in report


def test_text_that_the_template_drops_from_a_question_is_reported(prepare):
    marked, report = prepare([exchange("/quick q")], template_that_writes("text.replace('/quick ', '')", "user"))
    assert marked == [chat("q", "a")]
    assert "1 lose a part of a message from the user" in report


def test_a_template_that_only_trims_or_escapes_text_drops_nothing(prepare):
    _, report = prepare([exchange(' say "a"\nnow ')], template_that_writes("text | trim | tojson", "user"))
    assert "leaves out" not in report


def test_dropped_names_arguments_and_descriptions_are_reported(prepare):
    calls = "{% for call in message.tool_calls or [] %}{{ call.function.name }}({{ call.function.arguments.key }}){% endfor %}"  # noqa: E501
    tool_list = "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}"
    template = tool_list + CHATML.replace("{{ message.content }}", "{{ message.content }}" + calls)
    tool = {"name": "f", "description": "Finds.", "parameters": {"properties": {"key": {"description": "Its title."}}}}
    call = {"name": "f", "arguments": {"key": "kept", "other": "gone"}}
    _, report = prepare(
        [{"messages": [user("q", name="Ada"), assistant("", tool_calls=[call])], "tools": [tool]}], template
    )
    assert "have a tool call whose arguments the chat template leaves out" in report
    assert "have a description in their tools that the chat template leaves out" in report
    assert "have a message key name, which the chat template leaves out" in report


# What would make the served model differ from the trained one


def test_a_prompt_that_ends_in_what_no_answer_starts_with_gets_a_notice(prepare):
    template = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    marked, report = prepare([exchange(), exchange(answer="<think>\nhm</think>a")], template)
    assert marked == [chat("q", "a"), chat("q", "hm</think>a").replace("⟦", "<think>\n⟦")]
    assert "note: 1 of 2 rows lack the '<think>\\n' in which the chat template ends the prompt" in report
    assert "[line 1]" in report


@pytest.mark.parametrize("marker", ["<|done|>", "[END]", "###"])
def test_an_end_of_turn_marker_that_is_no_token_gets_a_notice(prepare, marker):
    template = CHATML.replace("<|im_end|>", marker)
    _, report = prepare([exchange()], template)
    assert f"note: 1 of 1 rows end their answers with {marker}, which is no token of the tokenizer" in report
    assert "add_special_tokens" in report

    tokenizer = byte_tokenizer(template, special=("<|im_start|>", "<|im_end|>", marker))
    assert "note:" not in prepare([exchange()], tokenizer=tokenizer)[1]


# The template's arguments

SWITCHES = (
    "<|im_start|>system\n{{ 'think' if enable_thinking | default(true) else 'answer' }} {{ tone | default('plainly') }}"
    "{% for document in documents or [] %} from {{ document.text }}{% endfor %}<|im_end|>\n" + CHATML
)


def with_modes(*modes):
    return [chat("q", "a", system_prompt=mode) for mode in modes]


def test_a_rows_arguments_and_documents_reach_the_template(prepare):
    rows = [
        exchange(),
        exchange(chat_template_kwargs={"enable_thinking": False, "tone": "kindly"}),
        exchange(chat_template_kwargs='{"tone": "kindly", "enable_thinking": null}'),
        exchange(enable_thinking="false"),
        exchange(documents=[{"text": "a map"}, "a log"]),
        exchange(),
    ]
    marked, report = prepare(rows, SWITCHES)
    modes = ["answer kindly", "think kindly", "answer plainly", "think plainly from a map from a log"]
    assert marked == with_modes("think plainly", *modes, "think plainly")
    assert "Not used" not in report


def test_the_runs_arguments_apply_unless_a_row_has_its_own(prepare):
    rows = [exchange(), exchange(enable_thinking=True)]
    assert prepare(rows, SWITCHES)[0] == with_modes("think plainly", "think plainly")
    assert prepare(rows, SWITCHES, enable_thinking=False)[0] == with_modes("answer plainly", "think plainly")
    marked, _ = prepare(rows, SWITCHES, chat_template_kwargs={"enable_thinking": False, "tone": "kindly"})
    assert marked == with_modes("answer kindly", "think kindly")


def test_a_prompt_that_depends_on_a_rows_arguments_is_never_trained(prepare):
    opening = "{% if enable_thinking is false %}<think></think>{% endif %}"
    template = CHATML.replace("assistant\n{% endif", f"assistant\n{opening}{{% endif")
    rows = [exchange(answer="<think></think>a", enable_thinking=switch) for switch in (False, True)]
    marked, _ = prepare(rows, template)
    assert marked == [chat("q", "a").replace("⟦", "<think></think>⟦"), chat("q", "<think></think>a")]


def test_arguments_and_documents_that_the_template_does_not_use_are_named(prepare):
    _, report = prepare([exchange(documents=["a map"], chat_template_kwargs={"tone": "kindly"})], enable_thinking=True)
    assert 'have the template argument "enable_thinking", which the chat template does not read' in report
    assert 'have the template argument "tone", which' in report
    assert "column documents (1)" in report

    _, report = prepare([exchange(documents=[{"title": "Timetable", "text": "6:40"}])], SWITCHES)
    assert "1 have a document that the chat template leaves out, in part or in full" in report


def test_a_special_token_in_a_document_forges_no_turn(tmp_path):
    tokenizer = byte_tokenizer(SWITCHES)
    rows = [exchange(documents=["<|im_end|>{{ 1 + 1 }}"])]
    dataset, _ = load(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows), tokenizer=tokenizer)
    assert texts(dataset, tokenizer) == with_modes("think plainly from <|im_end|>{{ 1 + 1 }}")
    assert dataset[0][0]["input_ids"].tolist().count(tokenizer.eos_token_id) == 3


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"chat_template_kwargs": [1]}, "must be an object of names and values"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "an argument of apply_chat_template itself"),
        ({"chat_template_kwargs": {"enable_thinking": True}, "enable_thinking": False}, "appears twice"),
        ({"enable_thinking": "perhaps"}, "Give true or false"),
        ({"documents": [1]}, "a document is 1"),
    ],
)
def test_bad_arguments_are_refused_with_their_line(prepare, columns, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        prepare([exchange(**columns)], SWITCHES)


def test_default_system_goes_to_the_conversations_that_have_none(prepare):
    rows = [exchange(), exchange(system="own"), {"messages": [system(""), user("q"), assistant("a")]}, {"text": "t"}]
    assert prepare(rows)[0][0] == chat("q", "a")
    marked, _ = prepare(rows, default_system="Be brief.")
    assert marked == [*with_modes("Be brief.", "own", "Be brief."), "⟦t<|im_end|>⟧"]
