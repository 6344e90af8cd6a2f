"""A file as people really save it gives the rows of a clean one, and a bad one is named with its line."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dataset import chat, load, texts, write_jsonl

from zeroloop.config import UserError
from zeroloop.dataset.readers import json_reader
from zeroloop.dataset.readers.files import read_file
from zeroloop.dataset.record import MAX_ROW_CHARACTERS

PAIRS = [("Café, s\u2019il vous plaît?", "007"), ('Say "NA";\nthen stop', "NA"), ("  spaced ", "1.50")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [chat(*pair) for pair in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=2)
ZSTD = pyarrow.Codec("zstd")
GOOD_LINE = '{"question": "q", "answer": "a"}\n'


def table(rows=PAIRS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


SAVED_FILES = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined-boms.jsonl": "".join("\ufeff" + line + "\n" for line in JSONL.splitlines()),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-unmarked.jsonl": JSONL.encode("utf-16-be"),
    "windows.jsonl": JSONL.replace("\n", "\r\n").encode("cp1252"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "array.jsonl": ARRAY,
    "lines.json": JSONL,
    "one-line.JSON": json.dumps(ROWS),
    "wrapped.json": json.dumps({"data": ROWS}),
    "wrapped-with-notes.json": json.dumps({"version": 2, "data": ROWS, "count": 3}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "keys.jsonl": JSONL.replace('"question"', '" Question "').replace('"answer"', '"ANSWER"'),
    "nulls.jsonl": JSONL.replace("{", '{"messages": null, "system": null, '),
    "mixed.jsonl": "\n".join(json.dumps(row | {"id": id}) for row, id in zip(ROWS, [1, "x", {}], strict=True)),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "zipped.jsonl.xz": lzma.compress(JSONL.encode()),
    "zipped.json.bz2": bz2.compress(ARRAY.encode("utf-16")),
    "zipped.csv.zst": ZSTD.compress(table().encode(), asbytes=True),
    "two-frames.jsonl.zst": b"".join(ZSTD.compress(line, asbytes=True) for line in JSONL.encode().splitlines(True)),
    "unzipped.jsonl.gz": JSONL,
    "fenced.json": f"```json\n{ARRAY}\n```",
    "fenced.csv": f"```csv\n{table()}```",
    "no-suffix": JSONL,
    "clean.csv": table(),
    "excel.csv": table(delimiter=";").replace("\n", "\r\n").encode("cp1252"),
    "bom.csv": table().encode("utf-8-sig"),
    "title.csv": "sep=,\nQuestions, as of May\n,\n" + table() + ",\n\n",
    "header.csv": table([("1", *pair, "") for pair in PAIRS], ("", " Question", "ANSWER ", "")),
    "joined.csv": table(PAIRS[:1]) + table(PAIRS[1:]),
    "swapped.csv": table(PAIRS[:1]) + table([pair[::-1] for pair in PAIRS[1:]], ("Answer", "Question")),
    "tabs.tsv": table(delimiter="\t"),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "zipped.csv.gz": gzip.compress(table().encode()),
}


def load_texts(tmp_path, path, **overrides):
    dataset, _ = load(tmp_path, path, **overrides)
    return texts(dataset)


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", SAVED_FILES)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    path = save(tmp_path, name, SAVED_FILES[name])
    assert load_texts(tmp_path, path) == EXPECTED


def write_stream(content, path):
    with pyarrow.ipc.new_stream(path, content.schema) as writer:
        writer.write_table(content)


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.parquet", pyarrow.parquet.write_table), ("a.arrow", pyarrow.feather.write_feather), ("a.arrow", write_stream)],
)
def test_arrow_files_give_the_rows_without_the_null_keys_that_arrow_adds(tmp_path, name, write):
    rows = [{"question": "q", "call": {"x": 1}}, {"question": "r", "call": {"y": 2}}]
    write(pyarrow.Table.from_pylist(rows), str(tmp_path / name))
    assert list(read_file(tmp_path / name, ())) == [("row 1", rows[0]), ("row 2", rows[1])]


def test_a_text_file_has_a_row_a_line(tmp_path):
    path = save(tmp_path, "a.txt", "One, two. \r\n\r\n  Three\r\n")
    assert load_texts(tmp_path, path) == ["⟦One, two.<|im_end|>⟧", "⟦  Three<|im_end|>⟧"]


def test_quotes_are_text_in_a_tsv_that_does_not_quote(tmp_path):
    path = save(tmp_path, "a.tsv", 'question\tanswer\n"Hi" she said\t5" long\n"open\tb\n')
    assert load_texts(tmp_path, path) == [chat('"Hi" she said', '5" long'), chat('"open', "b")]


VALUES = st.recursive(
    st.text(max_size=30) | st.integers() | st.booleans(), lambda inner: st.lists(inner, max_size=3), max_leaves=4
)
DETERMINISTIC = settings(max_examples=80, derandomize=True, deadline=None, database=None)


@DETERMINISTIC
@given(
    st.lists(st.dictionaries(st.text(max_size=5), VALUES, max_size=3), max_size=5),
    st.sampled_from([None, 0, 2]),
    st.booleans(),
    st.integers(64, 200),
)
def test_json_rows_and_their_lines_survive_any_layout_and_block_size(rows, indent, as_array, block_size):
    row_texts = [json.dumps(row, indent=indent, ensure_ascii=not as_array) for row in rows]
    text = "[" + ",\n".join(row_texts) + "]" if as_array else "\n".join(row_texts)
    expected = []
    line_number = 1
    for row, row_text in zip(rows, row_texts, strict=True):
        expected.append((line_number, row))
        line_number += row_text.count("\n") + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "BLOCK_CHARACTERS", block_size)
        assert list(json_reader.read_json(io.StringIO(text))) == expected


CELL = st.text('ab,;|\t"\n é0', max_size=8).map(lambda text: text + "x")


@DETERMINISTIC
@given(
    st.lists(st.tuples(CELL, CELL), max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_cells_survive_any_delimiter_and_encoding(tmp_path_factory, pairs, delimiter, encoding):
    path = save(tmp_path_factory.getbasetemp(), "cells.csv", table(pairs, delimiter=delimiter).encode(encoding))
    assert [tuple(row.values()) for _, row in read_file(path, {"question", "answer"})] == pairs


@DETERMINISTIC
@given(st.integers(1, len(ARRAY) - 1))
def test_an_array_cut_anywhere_is_noticed(cut):
    try:
        rows = [row for _, row in json_reader.read_json(io.StringIO(ARRAY[:cut]))]
    except UserError as error:
        rows = [error]
    assert isinstance(rows[-1], UserError)
    assert rows[:-1] == ROWS[: len(rows) - 1]


BAD_FILES = {
    "cut.jsonl": (GOOD_LINE + '{"question": "q", "ans\n' + GOOD_LINE, "line 2: the row is cut short"),
    "cut-at-comma.jsonl": (GOOD_LINE + '{"question": "q",\n' + GOOD_LINE, "line 2: the row is cut short"),
    "cut.json": (ARRAY[:-30], "line 10: the row is cut short"),
    "unclosed.json": (ARRAY[:-1], "line 14: the file ends before its array"),
    "empty.jsonl": ("", "is empty"),
    "empty.json": (" []\n", "is empty"),
    "empty.csv": ("question,answer\n", "is empty"),
    "columns.jsonl": (
        GOOD_LINE + '{"frage": 1, "antwort": 2}',
        r"line 2: the row's columns \(frage, antwort\).*prompt_column",
    ),
    "columns.csv": ("frage;antwort\na;b\n", r"line 2: the row's columns \(frage, antwort\)"),
    "unasked.jsonl": ('{"instruction": null, "input": "", "output": "a"}', "line 1: the row has no instruction"),
    "scalar.jsonl": (GOOD_LINE + "17\n", "line 2: a row must be an object.* 17"),
    "twice.jsonl": ('{"question": "q", "answer": "a", "answer": "b"}', "line 1: 'answer' appears twice"),
    "twice.csv": ("question,answer,Answer\nq,a,b\n", "line 2: 'answer' appears twice"),
    "cells.csv": ('question,answer\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells, but the header has 2"),
    "quote.csv": ('question,answer\na,"b\nc,d\n', "line 2: .*quotes do not pair up"),
    "damaged.jsonl": (JSONL.encode() * 200 + b'{"text": "a\xffb"}', r"line 601: a character is damaged.*a\?b"),
    "surrogate.jsonl": ('{"text": "a\\ud83d"}', "line 1: a character is damaged"),
    "picture.csv": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "is not text"),
    "cut.jsonl.xz": (lzma.compress(JSONL.encode())[:-30], "damaged or cut short"),
    "cut.jsonl.bz2": (bz2.compress(JSONL.encode())[:-12], "damaged or cut short"),
    "cut.jsonl.zst": (ZSTD.compress(JSONL.encode(), asbytes=True)[:-12], "damaged or cut short"),
    "noise.jsonl.xz": (lzma.compress(b"")[:6] + bytes(range(99)), "damaged or cut short"),
    "noise.jsonl.zst": (b"\x28\xb5\x2f\xfd" + b"\xff" * 99, "damaged or cut short"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "damaged or cut short"),
    "cut.parquet": (b"PAR1abcdefgh", "damaged or cut short"),
    "pointer.json": ("version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    "book.xlsx": (b"PK\x03\x04\x14\0\0\0\x08\0\0\0!\0", "not an Excel workbook"),
    "deep.jsonl": ('{"a": ' + "[" * 101 + "]" * 101 + "}", "line 1: .*limit of 100 levels"),
    "deeper.jsonl": ('{"a": ' + "[" * 100_000, "line 1: .*limit of 100 levels"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_line_and_what_was_found(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(UserError, match=message) as caught:
        load(tmp_path, save(tmp_path, name, content))
    assert name in str(caught.value)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n"), ("a.txt", "")])
def test_a_row_past_the_size_limit_is_refused(tmp_path, name, start):
    with pytest.raises(UserError, match="longer than the limit of 16,777,216"):
        load(tmp_path, save(tmp_path, name, start + "a" * (MAX_ROW_CHARACTERS + 1)))


def test_bad_rows_can_be_skipped_and_are_counted(tmp_path, capsys):
    lines = JSONL.splitlines()
    path = save(
        tmp_path,
        "a.jsonl",
        "\n".join([lines[0], '{"question": [', lines[1], "oops", "{}", " " + lines[2][:9], " " + lines[2]]),
    )
    assert load_texts(tmp_path, path, skip_bad_rows=True) == EXPECTED
    report = capsys.readouterr().out
    assert "3 kept, 4 dropped" in report
    assert "4 dropped as malformed [line 2 (the row is cut short" in report
    with pytest.raises(UserError, match="line 2"):  # the cache entry made with skip_bad_rows is not used without it
        load(tmp_path, path)


def test_one_broken_row_of_an_indented_array_is_skipped_alone(tmp_path):
    path = save(tmp_path, "a.json", ARRAY.replace('"NA"', "NA?"))
    assert load_texts(tmp_path, path, skip_bad_rows=True) == [EXPECTED[0], EXPECTED[2]]


def test_an_empty_file_among_others_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"b\.jsonl is empty"):
        load(tmp_path, write_jsonl(tmp_path / "a.jsonl", ROWS), save(tmp_path, "b.jsonl", "\n"), skip_bad_rows=True)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (table([("Name three:\ninput,output,context\n.", "a")]), [chat("Name three:\ninput,output,context\n.", "a")]),
        ('text\n"One\nquestion,answer\nmore"\n', ["⟦One\nquestion,answer\nmore<|im_end|>⟧"]),
        ("Text\n\n" + table(), EXPECTED),
    ],
)
def test_a_line_inside_a_cell_is_not_taken_for_the_header(tmp_path, content, expected):
    path = save(tmp_path, "a.csv", content)
    assert load_texts(tmp_path, path) == expected


@pytest.mark.parametrize("keys", [("role", "content"), ("content", "role"), ("value", "from")])
def test_a_line_may_be_a_bare_list_of_messages_with_its_keys_in_any_order(tmp_path, keys):
    turns = [("user", 'say "}" \\'), ("assistant", "a")]
    messages = []
    for role, text in turns:
        values = {"role": role, "from": role, "content": text, "value": text}
        messages.append({key: values[key] for key in keys})
    path = write_jsonl(tmp_path / "a.jsonl", [messages] * 2)
    assert load_texts(tmp_path, path) == [chat('say "}" \\', "a")] * 2
