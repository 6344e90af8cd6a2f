"""The cache is hit whenever it may be, never when it may not, and holds what an edited data.py makes."""

import hashlib
import importlib.util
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
from zeroloop.dataset import cache, workers
from zeroloop.dataset.cache import tokenize_dataset
from zeroloop.dataset.chat.tokenizer import ChatTokenizer
from zeroloop.dataset.collation import collate

ROWS = [{"question": f"q{n}", "answer": "a" * (n + 1), "wrong": "w", "worth": n or 0.5} for n in range(6)]


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def preparations(monkeypatch):
    done, real = [], cache.write_rows
    monkeypatch.setattr(cache, "write_rows", lambda *given: done.append(1) or real(*given))
    return done


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Imports a copy of data.py with one passage replaced."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(old, new):
        source = Path(data.__file__).read_text()
        assert source.count(old) == 1
        (tmp_path / "my_data.py").write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location("my_data", tmp_path / "my_data.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return edit


def test_a_second_start_reuses_the_tokens_wherever_the_file_lies(tmp_path, path, preparations, capsys):
    first, _ = load(tmp_path, path, cutoff_len=24)
    report = capsys.readouterr().out
    second, _ = load(tmp_path, shutil.copy(path, tmp_path / "copy.jsonl"), cutoff_len=24, learning_rate=1.0, seed=7)
    assert (len(preparations), second.fingerprint, second.stop_ids) == (1, first.fingerprint, first.stop_ids)
    assert capsys.readouterr().out == report.replace("rows.jsonl", "copy.jsonl")


def test_whatever_decides_the_tokens_renews_them(tmp_path, path):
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
    before = path.stat()
    path.write_text(path.read_text().replace("q0", "Q0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len({*fingerprints, load(tmp_path, path)[0].fingerprint}) == len(changes) + 1


def test_an_edit_to_data_py_renews_the_tokens_and_so_does_a_setting_that_it_reads(tmp_path, path, edited):
    @dataclass
    class Mine(Settings):
        scale: float = 1.0

    def first_worth(expression, **values):
        module = edited(
            "    return [sequence]",
            f"    return [sequence | {{'worth': np.full(len(sequence['labels']), {expression})}}]",
        )
        return module.load(settings_for(tmp_path, path, kind=Mine, **values), byte_tokenizer())[0][0][0]["worth"][0]

    assert [first_worth("1"), first_worth("2")] == [1, 2]
    assert [first_worth("settings.scale", scale=scale) for scale in (3.0, 4.0)] == [3, 4]
    assert [first_worth("settings.seed", seed=seed) for seed in (5, 6)] == [5, 6]


def test_a_source_column_reaches_the_batch_though_only_some_of_its_values_are_fractions(tmp_path, path, edited):
    module = edited(
        "    return [sequence]", "    return [sequence | {'worth': np.full(len(sequence['labels']), record['worth'])}]"
    )
    rows, _ = module.load(settings_for(tmp_path, path), byte_tokenizer())
    assert collate(rows[0] + rows[2]).columns["worth"].tolist() == [0.5] * 2 + [2.0] * 4
    assert rows[2][0]["worth"].dtype == np.float32


def test_a_row_can_hold_two_sequences(tmp_path, path, edited):
    pair = "    return [sequence, label(recognise(record, settings, answer='wrong'), encoder, settings)]"
    tokenizer = byte_tokenizer()
    rows, _ = edited("    return [sequence]", pair).load(settings_for(tmp_path, path), tokenizer)
    assert [marked(sequence, tokenizer) for sequence in rows[2]] == [chat("q2", "aaa"), chat("q2", "w")]
    assert (rows.lengths[2], rows.num_targets[2], rows.longest) == (26 + 24, 4 + 2, 29)


def test_a_column_of_the_wrong_length_is_explained(tmp_path, path, edited):
    module = edited("    return [sequence]", "    return [sequence | {'worth': np.ones(3)}]")
    with pytest.raises(UserError, match=r"worth: float64\[3\].*a number per token"):
        module.load(settings_for(tmp_path, path), byte_tokenizer())


def test_the_fingerprint_keeps_its_definition(tmp_path):
    """Saved runs are recognised by it, so a change here strands them."""
    rows, _ = load(tmp_path, write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "c"}]))
    digests = b""
    for ids in ([64, 65, 257], [66, 257]):
        raw = struct.pack(f"<{len(ids)}i", *ids)
        digests += hashlib.sha256(b"input_ids %d\n%blabels %d\n%b" % (len(ids), raw, len(ids), raw)).digest()[:16]
    assert (rows.fingerprint, rows.largest_id, rows.stop_ids) == (hashlib.sha256(digests).hexdigest(), 257, {257})


def test_a_damaged_entry_is_made_again(tmp_path, path):
    expected = texts(load(tmp_path, path)[0])
    (column,) = tmp_path.glob(".cache/tokens/*/rows-*/column-labels")
    column.write_bytes(column.read_bytes()[:-4])
    assert texts(load(tmp_path, path)[0]) == expected


def test_a_cache_that_cannot_be_written_is_explained(tmp_path, path):
    with pytest.raises(UserError, match=r"Cannot keep the tokens.*token_cache_dir"):
        load(tmp_path, path, token_cache_dir=str(path))


def test_workers_give_the_rows_and_the_errors_of_one_process(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workers, "CHUNK_CHARACTERS", 300)
    path = write_jsonl(tmp_path / "a.jsonl", [*ROWS * 10, {"question": "q"}, *ROWS])
    outcomes = []
    for count in (1, 3):
        values = {"preprocessing_num_workers": count, "token_cache_dir": str(tmp_path / str(count)), "cutoff_len": 24}
        with pytest.raises(UserError, match=r"a\.jsonl, line 61"):
            load(tmp_path, path, **values)
        outcomes.append((texts(load(tmp_path, path, skip_bad_rows=True, **values)[0]), capsys.readouterr().out))
    assert outcomes[0] == outcomes[1]
    assert len(outcomes[0][0]) == 66


def test_a_killed_preparation_leaves_nothing_half_valid_and_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "CHUNK_CHARACTERS", 300)
    path = write_jsonl(tmp_path / "a.jsonl", [*ROWS * 10, ROWS[0] | {"last": True}])
    settings, fatal, tokenizer = settings_for(tmp_path, path, preprocessing_num_workers=2), [True], byte_tokenizer()
    still_alive, held_by_children = os.pipe()

    def encode(record, encoder, settings):
        if fatal and "last" in record:
            os.kill(os.getppid(), signal.SIGKILL)  # this worker's parent, which the test started
            time.sleep(30)
            (tmp_path / "outlived").touch()
        return data.encode(record, encoder, settings)

    child = multiprocessing.get_context("fork").Process(
        target=tokenize_dataset, args=(encode, ChatTokenizer(tokenizer, settings), settings)
    )
    child.start()
    os.close(held_by_children)
    assert os.read(still_alive, 1) == b""  # returns when the last of them has ended
    os.close(still_alive)
    child.join()
    assert child.exitcode == -signal.SIGKILL and not (tmp_path / "outlived").exists()
    assert list(tmp_path.glob(".cache/tokens/*/partial/index"))
    fatal.clear()
    assert len(tokenize_dataset(encode, ChatTokenizer(tokenizer, settings), settings)) == 61
    assert not list(tmp_path.glob(".cache/tokens/*/partial"))


@pytest.mark.parametrize(
    ("statement", "files"),
    [
        ("from my_worth import WORTH", {"my_worth.py": "WORTH = {}"}),
        ("from my_outer import WORTH", {"my_outer.py": "from my_inner import WORTH", "my_inner.py": "WORTH = {}"}),
        ("from my_folder import inner; WORTH = inner.WORTH", {"my_folder/inner.py": "WORTH = {}"}),
        (
            "import my_package.outer; WORTH = my_package.WORTH",
            {
                "my_package/__init__.py": "from .inner import WORTH",
                "my_package/outer.py": "import my_package",
                "my_package/inner.py": "WORTH = {}",
            },
        ),
    ],
)
def test_an_edit_to_any_file_that_data_py_imports_renews_the_tokens(
    tmp_path, path, edited, monkeypatch, statement, files
):
    monkeypatch.syspath_prepend(tmp_path)
    column = "{'worth': np.full(len(sequence['labels']), WORTH)}"
    module = edited("    return [sequence]", f"    {statement}\n    return [sequence | {column}]")
    for worth in (1, 2):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text.format(worth))
        importlib.invalidate_caches()
        rows, _ = module.load(settings_for(tmp_path, path), byte_tokenizer())
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]
        assert rows[0][0]["worth"][0] == worth


def test_renewed_tokens_are_the_same_run(tmp_path, path, edited, preparations):
    commented = edited("    return [sequence]", "    return [sequence]  # a remark")
    rows, _ = commented.load(settings_for(tmp_path, path), byte_tokenizer())
    assert rows.fingerprint == load(tmp_path, path)[0].fingerprint and len(preparations) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("{'labels': sequence['labels'] * 0.5}", "labels holds"),
        ("{'labels': np.maximum(sequence['labels'], -1)}", "labels holds -1"),
        ("{'input_ids': sequence['labels']}", "input_ids holds -100"),
        ("{'input_ids': [], 'labels': []}, sequence", "a number per token"),
    ],
)
def test_a_sequence_that_could_not_be_trained_is_explained_with_its_row(tmp_path, path, edited, change, cause):
    module = edited("    return [sequence]", f"    return [sequence | {change}]")
    with pytest.raises(UserError, match=rf"rows\.jsonl, line 1: .*{cause}"):
        module.load(settings_for(tmp_path, path), byte_tokenizer())


def test_a_file_that_an_edit_fails_to_open_is_not_blamed_on_the_cache(tmp_path, path, edited):
    module = edited("    return [sequence]", f"    open({str(tmp_path / 'words.txt')!r})")
    with pytest.raises(UserError, match=r"line 1: data\.py cannot use .*words\.txt"):
        module.load(settings_for(tmp_path, path), byte_tokenizer())
