"""The token cache: when it is reused, when it is invalidated, and what it stores for an edited data.py."""

import hashlib
import importlib.util
import json
import multiprocessing
import os
import shutil
import signal
import struct
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support.dataset import CHATML, byte_tokenizer, chat, load, marked, settings_for, texts, write_jsonl

import data
from zeroloop.config import Settings, UserError
from zeroloop.dataset import code_hashes, tokenization
from zeroloop.dataset.cache import tokenize_dataset
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.collation import collate

ROWS = [{"question": f"q{n}", "answer": "a" * (n + 1), "wrong": "w", "weight": n or 0.5} for n in range(6)]
END_OF_ENCODE = "    return [sequence]"


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def cache_misses(monkeypatch):
    """A list that gets an item each time that a dataset is tokenized."""
    folders = []
    write_dataset = tokenization.TokenizationJob.write_dataset

    def recording_write_dataset(job, folder):
        folders.append(folder)
        return write_dataset(job, folder)

    monkeypatch.setattr(tokenization.TokenizationJob, "write_dataset", recording_write_dataset)
    return folders


@pytest.fixture
def edited_data(tmp_path, monkeypatch):
    """edited_data(code) imports a copy of data.py in which `code` replaces the last line of `encode`."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(code):
        source = Path(data.__file__).read_text()
        assert source.count(END_OF_ENCODE) == 1
        (tmp_path / "my_data.py").write_text(source.replace(END_OF_ENCODE, code))
        spec = importlib.util.spec_from_file_location("my_data", tmp_path / "my_data.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return edit


def test_a_second_start_reuses_the_tokens_even_if_the_file_has_moved(tmp_path, path, cache_misses, capsys):
    first, _ = load(tmp_path, path, cutoff_len=24)
    report = capsys.readouterr().out
    copy = shutil.copy(path, tmp_path / "copy.jsonl")
    second, _ = load(tmp_path, copy, cutoff_len=24, learning_rate=1.0, seed=7)
    assert len(cache_misses) == 1
    assert second.fingerprint == first.fingerprint
    assert second.stop_ids == first.stop_ids
    assert capsys.readouterr().out == report.replace("rows.jsonl", "copy.jsonl")


def test_whatever_decides_the_tokens_invalidates_the_cache(tmp_path, path):
    dated = "{{ strftime_now('%Y') }}" + CHATML
    changes = [
        {},
        {"cutoff_len": 22},
        {"train_on_prompt": True},
        {"response_column": "wrong"},
        {"tokenizer": byte_tokenizer(ordinary=["aa"])},
        {"tokenizer": byte_tokenizer(dated)},
        {"tokenizer": byte_tokenizer(dated), "template_date": "2030-01-01"},
    ]
    fingerprints = [load(tmp_path, path, **change)[0].fingerprint for change in changes]

    # New content with the same size and modification time must be noticed too.
    before = path.stat()
    path.write_text(path.read_text().replace("q0", "Q0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    fingerprints.append(load(tmp_path, path)[0].fingerprint)
    assert len(set(fingerprints)) == len(changes) + 1


def test_an_edit_in_a_subfolder_of_the_pipeline_invalidates_the_cache(tmp_path, path, cache_misses, monkeypatch):
    load(tmp_path, path)
    pipeline_copy = shutil.copytree(code_hashes.PIPELINE_FOLDER, tmp_path / "dataset")
    monkeypatch.setattr(code_hashes, "PIPELINE_FOLDER", pipeline_copy)
    load(tmp_path, path)
    assert len(cache_misses) == 1  # an identical copy of the code has the same key

    with (pipeline_copy / "chat" / "masks.py").open("a") as file:
        file.write("# an edit\n")
    load(tmp_path, path)
    assert len(cache_misses) == 2
    assert len(list(tmp_path.glob(".cache/tokens/*"))) == 2  # a folder for each key


def test_an_edit_to_data_py_invalidates_the_cache_and_so_does_a_setting_that_it_reads(tmp_path, path, edited_data):
    @dataclass
    class SettingsWithScale(Settings):
        scale: float = 1.0

    def first_weight(expression, **values):
        module = edited_data(
            f"    return [sequence | {{'weight': np.full(len(sequence['labels']), {expression})}}]",
        )
        settings = settings_for(tmp_path, path, kind=SettingsWithScale, **values)
        dataset, _ = module.load(settings, byte_tokenizer())
        (sequence,) = dataset[0]
        return sequence["weight"][0]

    assert [first_weight("1"), first_weight("2")] == [1, 2]
    assert [first_weight("settings.scale", scale=scale) for scale in (3.0, 4.0)] == [3, 4]
    assert [first_weight("settings.seed", seed=seed) for seed in (5, 6)] == [5, 6]


def test_a_source_column_reaches_the_batch_though_only_some_of_its_values_are_fractions(tmp_path, path, edited_data):
    module = edited_data("    return [sequence | {'weight': np.full(len(sequence['labels']), record['weight'])}]")
    dataset, _ = module.load(settings_for(tmp_path, path), byte_tokenizer())
    assert collate(dataset[0] + dataset[2]).columns["weight"].tolist() == [0.5] * 2 + [2.0] * 4
    assert dataset[2][0]["weight"].dtype == np.float32


def test_a_row_can_hold_two_sequences(tmp_path, path, edited_data):
    wrong = "parse_example(record, settings, answer='wrong')"
    pair = f"    return [sequence, tokenize_and_mask({wrong}, chat_tokenizer, settings)]"
    tokenizer = byte_tokenizer()
    dataset, _ = edited_data(pair).load(settings_for(tmp_path, path), tokenizer)
    assert [marked(sequence, tokenizer) for sequence in dataset[2]] == [chat("q2", "aaa"), chat("q2", "w")]
    assert dataset.lengths[2] == 26 + 24
    assert dataset.num_targets[2] == 4 + 2
    assert dataset.longest == 29


def test_a_column_of_the_wrong_length_is_explained(tmp_path, path, edited_data):
    module = edited_data("    return [sequence | {'weight': np.ones(3)}]")
    with pytest.raises(UserError, match=r"weight: float64\[3\].*a number per token"):
        module.load(settings_for(tmp_path, path), byte_tokenizer())


def test_the_fingerprint_keeps_its_definition(tmp_path):
    """A resumed run is matched by its fingerprint, so a change here would stop saved runs from resuming."""
    dataset, _ = load(tmp_path, write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "c"}]))
    digests = b""
    for ids in ([64, 65, 257], [66, 257]):
        raw = struct.pack(f"<{len(ids)}i", *ids)
        digests += hashlib.sha256(b"input_ids %d\n%blabels %d\n%b" % (len(ids), raw, len(ids), raw)).digest()[:16]
    assert dataset.fingerprint == hashlib.sha256(digests).hexdigest()
    assert dataset.largest_id == 257
    assert dataset.stop_ids == {257}


DAMAGES = {
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-4]),
    "zeroed": lambda file: file.write_bytes(bytes(16) + file.read_bytes()[16:]),
    "one bit changed": lambda file: file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:]),
    "an empty object": lambda file: file.write_text("{}"),
    "an empty list": lambda file: file.write_text("[]"),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("name", ["column-input_ids", "column-labels", "lengths", "index", "metadata.json"])
def test_a_damaged_entry_is_made_again(tmp_path, path, name, cache_misses, capsys):
    tokenizer = byte_tokenizer()
    expected = texts(load(tmp_path, path, tokenizer=tokenizer)[0], tokenizer)
    (file,) = tmp_path.glob(f".cache/tokens/*/rows-*/{name}")
    for description, damage in DAMAGES.items():
        damage(file)
        assert texts(load(tmp_path, path, tokenizer=tokenizer)[0], tokenizer) == expected, description
        assert "was damaged, so the rows were tokenized again" in capsys.readouterr().out, description
    load(tmp_path, path, tokenizer=tokenizer)
    assert len(cache_misses) == 1 + len(DAMAGES)


def test_a_changed_value_in_the_metadata_is_not_believed(tmp_path, path):
    expected = load(tmp_path, path)[0].stop_ids
    (file,) = tmp_path.glob(".cache/tokens/*/rows-*/metadata.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"stop_ids": [1]}))
    assert load(tmp_path, path)[0].stop_ids == expected


def test_a_second_start_repeats_what_reading_the_files_had_to_say(tmp_path, cache_misses, capsys):
    path = tmp_path / "first.csv"
    path.write_text("My rows\nquestion,answer\nq,a\n")
    load(tmp_path, path)
    output = capsys.readouterr().out
    assert f"note: {path}, line 1" in output
    load(tmp_path, path.rename(tmp_path / "second.csv"))
    assert capsys.readouterr().out == output.replace("first.csv", "second.csv")
    assert len(cache_misses) == 1


def test_a_cache_that_cannot_be_written_is_explained(tmp_path, path):
    with pytest.raises(UserError, match=r"Cannot write the token cache.*token_cache_dir"):
        load(tmp_path, path, token_cache_dir=str(path))


def test_workers_give_the_rows_and_the_errors_of_one_process(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tokenization, "CHUNK_CHARACTERS", 300)
    path = write_jsonl(tmp_path / "a.jsonl", [*ROWS * 10, {"question": "q"}, *ROWS])
    rows_by_workers = {}
    report_by_workers = {}
    for num_workers in (1, 3):
        cache_dir = str(tmp_path / f"cache-{num_workers}")
        values = {"preprocessing_num_workers": num_workers, "token_cache_dir": cache_dir, "cutoff_len": 24}
        with pytest.raises(UserError, match=r"a\.jsonl, line 61"):
            load(tmp_path, path, **values)
        dataset, _ = load(tmp_path, path, skip_bad_rows=True, **values)
        rows_by_workers[num_workers] = texts(dataset)
        report_by_workers[num_workers] = capsys.readouterr().out
    assert rows_by_workers[1] == rows_by_workers[3]
    assert report_by_workers[1] == report_by_workers[3]
    assert len(rows_by_workers[1]) == 66


def test_a_killed_tokenization_leaves_no_cache_entry_and_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenization, "CHUNK_CHARACTERS", 300)
    path = write_jsonl(tmp_path / "a.jsonl", [*ROWS * 10, ROWS[0] | {"last": True}])
    settings = settings_for(tmp_path, path, preprocessing_num_workers=2)
    tokenizer = byte_tokenizer()
    kill_at_last_row = True
    read_end, write_end = os.pipe()  # the child and its workers inherit the write end

    def encode(record, chat_tokenizer, settings):
        if kill_at_last_row and "last" in record:
            os.kill(os.getppid(), signal.SIGKILL)  # this worker's parent, which the test started
            time.sleep(30)
            (tmp_path / "outlived").touch()
        return data.encode(record, chat_tokenizer, settings)

    child = multiprocessing.get_context("fork").Process(
        target=tokenize_dataset, args=(encode, ChatTokenizer(tokenizer, settings), settings)
    )
    child.start()
    os.close(write_end)
    assert os.read(read_end, 1) == b""  # returns when the child and all its workers have ended
    os.close(read_end)
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert not (tmp_path / "outlived").exists()
    assert list(tmp_path.glob(".cache/tokens/*/draft/index"))
    assert not list(tmp_path.glob(".cache/tokens/*/rows-*"))

    kill_at_last_row = False
    assert len(tokenize_dataset(encode, ChatTokenizer(tokenizer, settings), settings)) == 61
    assert not list(tmp_path.glob(".cache/tokens/*/draft"))


@pytest.mark.parametrize(
    ("statement", "files"),
    [
        ("from my_weight import WEIGHT", {"my_weight.py": "WEIGHT = {}"}),
        ("from my_outer import WEIGHT", {"my_outer.py": "from my_inner import WEIGHT", "my_inner.py": "WEIGHT = {}"}),
        ("from my_folder import inner; WEIGHT = inner.WEIGHT", {"my_folder/inner.py": "WEIGHT = {}"}),
        (
            "import my_package.outer; WEIGHT = my_package.WEIGHT",
            {
                "my_package/__init__.py": "from .inner import WEIGHT",
                "my_package/outer.py": "import my_package",
                "my_package/inner.py": "WEIGHT = {}",
            },
        ),
    ],
)
def test_an_edit_to_any_file_that_data_py_imports_invalidates_the_cache(
    tmp_path, path, edited_data, monkeypatch, statement, files
):
    monkeypatch.syspath_prepend(tmp_path)
    column = "{'weight': np.full(len(sequence['labels']), WEIGHT)}"
    module = edited_data(f"    {statement}\n    return [sequence | {column}]")
    for weight in (1, 2):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text.format(weight))
        importlib.invalidate_caches()
        dataset, _ = module.load(settings_for(tmp_path, path), byte_tokenizer())
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]
        assert dataset[0][0]["weight"][0] == weight


def test_tokenizing_again_to_the_same_tokens_keeps_the_fingerprint(tmp_path, path, edited_data, cache_misses):
    commented = edited_data("    return [sequence]  # a remark")
    dataset, _ = commented.load(settings_for(tmp_path, path), byte_tokenizer())
    assert dataset.fingerprint == load(tmp_path, path)[0].fingerprint
    assert len(cache_misses) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("{'labels': sequence['labels'] * 0.5}", "labels holds"),
        ("{'labels': np.maximum(sequence['labels'], -1)}", "labels holds -1"),
        ("{'input_ids': sequence['labels']}", "input_ids holds -100"),
        ("{'input_ids': [], 'labels': []}, sequence", "a number per token"),
    ],
)
def test_a_sequence_that_could_not_be_trained_is_explained_with_its_row(tmp_path, path, edited_data, change, cause):
    module = edited_data(f"    return [sequence | {change}]")
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 1: .*{cause}"):
        module.load(settings_for(tmp_path, path), byte_tokenizer())


def test_a_file_that_an_edit_fails_to_open_is_not_blamed_on_the_cache(tmp_path, path, edited_data):
    module = edited_data(f"    open({str(tmp_path / 'words.txt')!r})")
    with pytest.raises(UserError, match=r"line 1: data\.py cannot use .*words\.txt"):
        module.load(settings_for(tmp_path, path), byte_tokenizer())
