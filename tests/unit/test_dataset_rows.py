"""Rows other than one for each conversation: split documents, several rows from `encode`, and rows of token ids."""

import json

import pytest
from support.dataset import assistant, byte_tokenizer, chat, load, settings_for, texts, user, write_jsonl
from tokenizers import processors

import data
from zeroloop.config import UserError
from zeroloop.dataset.cache import tokenize_dataset
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.record import Record
from zeroloop.dataset.report import preview_rows, print_dataset_report
from zeroloop.dataset.sources import Source
from zeroloop.dataset.tokenization import TokenizationJob

DOCUMENTS = ["".join(chr(97 + index % 26) for index in range(length)) for length in range(1, 31)]


def sequences(dataset):
    return [{name: values.tolist() for name, values in dataset[index][0].items()} for index in range(len(dataset))]


def load_rows(tmp_path, rows, **settings):
    return load(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows), **settings)[0]


# stage: pt


@pytest.mark.parametrize("cutoff_len", [2, 8])
@pytest.mark.parametrize("adds_bos", [False, True])
def test_pretraining_makes_every_token_a_target_exactly_once(tmp_path, capsys, adds_bos, cutoff_len):
    tokenizer = byte_tokenizer()
    if adds_bos:
        bos = [("<bos>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=bos)
    rows = [{"text": text} for text in DOCUMENTS]
    split = sequences(load_rows(tmp_path, rows, tokenizer=tokenizer, stage="pt", cutoff_len=cutoff_len))

    whole = [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in DOCUMENTS]
    assert [label for row in split for label in row["labels"][1:]] == [token for ids in whole for token in ids[1:]]
    assert max(len(row["input_ids"]) for row in split) == cutoff_len
    assert all((row["input_ids"][0] == tokenizer.bos_token_id) == adds_bos for row in split)
    report = capsys.readouterr().out
    assert f"30 kept, 0 dropped. They make {len(split)} rows" in report
    assert "loses" not in report


def test_a_row_without_bos_starts_with_the_last_token_of_the_one_before(tmp_path):
    dataset = load_rows(tmp_path, [{"text": "abcdefg"}], stage="pt", cutoff_len=4)
    assert texts(dataset) == ["⟦abcd⟧", "⟦defg⟧", "⟦g<|im_end|>⟧"]


def test_without_pretraining_the_report_gives_the_share_that_is_lost(tmp_path, capsys):
    load_rows(tmp_path, [{"text": "a" * 29}, {"text": "a" * 9}], cutoff_len=10)
    assert (
        "cutoff_len loses 50% of the tokens (20 of 40). Raise it to 30 to keep all; stage: pt"
        in capsys.readouterr().out
    )


def test_turns_that_mask_history_drops_count_as_lost(tmp_path, capsys):
    row = {"messages": [user("q"), assistant("a"), user("r"), assistant("b")]}
    assert texts(load_rows(tmp_path, [row], cutoff_len=30, mask_history=True)) == [chat("r", "b")]
    assert "cutoff_len loses 50% of the tokens (23 of 46)" in capsys.readouterr().out


def test_pretraining_prefers_text_and_trains_a_conversation_as_usual(tmp_path, capsys):
    pair = {"question": "q", "answer": "a"}
    dataset = load_rows(tmp_path, [pair | {"text": "plain"}, pair], stage="pt")
    assert texts(dataset) == ["⟦plain<|im_end|>⟧", chat("q", "a")]
    report = capsys.readouterr().out
    assert "1 are conversations, which stage pt trains as sft does" in report
    assert "column question (1), column answer (1)" in report


# Several rows from one record


def encode_each_answer(record, chat_tokenizer, settings):
    examples = [data.parse_example(record, settings, answer=name) for name in ("short", "long")]
    return [[data.tokenize_and_mask(example, chat_tokenizer, settings)] for example in examples]


def test_encode_can_make_several_rows_of_a_record(tmp_path, capsys):
    rows = [{"question": question, "short": "a", "long": "aaa"} for question in "qr"]
    settings = settings_for(tmp_path, write_jsonl(tmp_path / "rows.jsonl", rows))
    dataset = tokenize_dataset(encode_each_answer, ChatTokenizer(byte_tokenizer(), settings), settings)
    assert texts(dataset) == [chat("q", "a"), chat("q", "aaa"), chat("r", "a"), chat("r", "aaa")]
    print_dataset_report(dataset, None)
    report = capsys.readouterr().out
    assert "2 kept, 0 dropped. They make 4 rows" in report
    assert "Not used" not in report


@pytest.mark.parametrize("copy", [lambda record: {**record}, lambda record: record | {}, Record])
def test_columns_that_encode_reads_from_a_copy_are_not_called_unused(copy):
    record = Record({"question": "q", "answer": "a"})
    assert record.unused_fields() == ["column question", "column answer"]
    assert copy(record) == {"question": "q", "answer": "a"}
    assert record.unused_fields() == []


# Rows of token ids


def test_the_preview_file_trains_as_the_rows_that_it_came_from(tmp_path):
    rows = [{"messages": [user("q"), assistant("a", loss=False), user("r"), assistant("b")]}, {"text": "plain"}]
    original = load_rows(tmp_path, rows)
    preview_file = tmp_path / "preview.jsonl"
    preview_rows(original, byte_tokenizer(), settings_for(tmp_path, preview_file=str(preview_file)))
    again, _ = load(tmp_path, preview_file)
    assert sequences(again) == [json.loads(line) for line in preview_file.read_text().splitlines()]
    assert again.fingerprint == original.fingerprint
    assert again.stop_ids == original.stop_ids


def test_token_rows_train_as_they_are(tmp_path):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
        {"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0]},
    ]
    every, last = ({"input_ids": [5, 6, 7], "labels": labels} for labels in ([5, 6, 7], [-100, -100, 7]))
    assert sequences(load_rows(tmp_path, rows)) == [every, last, last, every]


def test_token_rows_can_be_cells_of_a_table(tmp_path):
    (tmp_path / "rows.csv").write_text('input_ids,labels,text\n"[5, 6]","[-100, 6]",\n"[7, 8]",,\n,,ab\n')
    dataset, _ = load(tmp_path, tmp_path / "rows.csv")
    assert [row["labels"] for row in sequences(dataset)[:2]] == [[-100, 6], [7, 8]]
    assert texts(dataset)[2] == "⟦ab<|im_end|>⟧"


def test_long_token_rows_are_read_a_few_at_a_time(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [5] * 10_000}] * 6)
    job = TokenizationJob([Source(str(path))], data.encode, None, settings_for(tmp_path, path))
    assert max(len(chunk) for chunk in job.read_chunks()) == 2


def test_long_token_rows_are_cut_or_split_like_text(tmp_path):
    rows = [{"input_ids": [1, 2, 3, 4, 5]}]
    assert [row["input_ids"] for row in sequences(load_rows(tmp_path, rows, cutoff_len=3))] == [[1, 2, 3]]
    split = load_rows(tmp_path, rows, cutoff_len=3, stage="pt")
    assert [row["input_ids"] for row in sequences(split)] == [[1, 2, 3], [3, 4, 5]]


def test_a_row_with_its_text_beside_its_ids_trains_the_text(tmp_path, capsys):
    assert texts(load_rows(tmp_path, [{"question": "q", "answer": "a", "input_ids": [5, 6]}])) == [chat("q", "a")]
    assert "note: 1 of 1 rows have both text and input_ids, and the text is used" in capsys.readouterr().out


def test_shifted_labels_and_foreign_ids_get_a_notice(tmp_path, capsys):
    load_rows(tmp_path, [{"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, {"input_ids": [5, 9000]}])
    report = capsys.readouterr().out
    assert "have labels that differ from their input_ids; give them unshifted" in report
    assert "have ids beyond this tokenizer's 259, so another one made them [line 2]" in report


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 6], "labels": [6]}, "1 labels for 2 input_ids"),
        ({"input_ids": [5, 6], "labels": 1}, "labels must be a list"),
        ({"input_ids": [5, 6], "labels": [-1, 6]}, "labels holds -1"),
        ({"input_ids": [[5, 6]]}, r"input_ids holds \[5, 6\]"),
        ({"input_ids": [5, 6.5]}, "input_ids holds 6.5"),
        ({"input_ids": [5, 2**40]}, f"input_ids holds {2**40}"),
    ],
)
def test_malformed_token_rows_are_refused_with_their_line(tmp_path, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        load_rows(tmp_path, [row])
