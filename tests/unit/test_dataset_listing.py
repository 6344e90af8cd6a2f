"""Each file of a folder is read, or named as passed over."""

import lzma
import os

import openpyxl
import pytest
from support.dataset import chat, load, texts

from zeroloop.config import UserError
from zeroloop.dataset.readers.listing import list_data_files


def create(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"question,answer\n{name},a\n")


def names_in(folder, **options):
    return [str(path.relative_to(folder)) for path in list_data_files(folder, **options)]


@pytest.fixture
def folder(tmp_path):
    create(tmp_path, "set/a.csv", "elsewhere/d.csv")
    workbook = openpyxl.Workbook()
    workbook.active.append(["question", "answer"])
    workbook.active.append(["book", "a"])
    workbook.save(tmp_path / "set" / "b.xlsx")
    (tmp_path / "set" / "c.jsonl.xz").write_bytes(lzma.compress(b'{"question": "packed", "answer": "a"}'))
    (tmp_path / "set" / "linked").symlink_to(tmp_path / "elsewhere")
    return tmp_path / "set"


def test_workbooks_compressed_files_and_linked_subfolders_are_read(tmp_path, folder, capsys):
    dataset, _ = load(tmp_path, folder)
    assert texts(dataset) == [chat(question, "a") for question in ("set/a.csv", "book", "packed", "elsewhere/d.csv")]
    assert "Passed over" not in capsys.readouterr().out


def test_whatever_is_not_read_is_named(folder, capsys):
    clutter = ["old.xls", "more/rows.zip", "README.txt", "state.json", "~$b.xlsx", ".hidden.csv", "__MACOSX/a.csv"]
    create(folder, *clutter, "odd\x1b[2J.bak", *(f"images/{number}.png" for number in range(11)))
    (folder / "unmounted").symlink_to("/no/such/folder")
    assert names_in(folder) == ["a.csv", "b.xlsx", "c.jsonl.xz", "linked/d.csv"]
    output = capsys.readouterr().out
    for name in [*clutter[:-1], "__MACOSX", "11 files images/*.png", "unmounted (a broken link)", r"odd\x1b[2J.bak"]:
        assert name in output


def test_no_link_makes_a_folder_count_twice_or_brings_in_its_neighbours(tmp_path, capsys):
    create(tmp_path, "set/v2/a.csv", "neighbour.csv")
    for name, target in {"latest": "v2", "v2/loop": "..", "up": ".."}.items():
        (tmp_path / "set" / name).symlink_to(target)
    assert names_in(tmp_path / "set") == ["v2/a.csv"]
    assert "latest, up, v2/loop (a link" in capsys.readouterr().out


def test_a_pattern_names_the_matches_that_are_not_read(tmp_path, capsys):
    create(tmp_path, "a.json", "dataset_info.json", "more/b.json")
    assert list_data_files(tmp_path / "*") == [tmp_path / "a.json"]
    output = capsys.readouterr().out
    assert "dataset_info.json (not data" in output
    assert "more (not a file)" in output


def test_files_that_differ_only_in_their_suffix_may_be_copies(tmp_path, capsys):
    create(tmp_path, "part.1.csv", "part.2.csv", "more/part.1.csv")
    list_data_files(tmp_path)
    assert capsys.readouterr().out == ""
    create(tmp_path, "part.2.jsonl.xz")
    assert len(list_data_files(tmp_path)) == 4
    assert f"part.2.csv and {tmp_path}/part.2.jsonl.xz are each read" in capsys.readouterr().out


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.jsonl")
    with pytest.raises(UserError, match="is a pipe"):
        list_data_files(tmp_path / "a.jsonl")


def test_a_folder_without_data_is_refused(tmp_path):
    create(tmp_path, "a.docx")
    with pytest.raises(UserError, match="holds no data"):
        list_data_files(tmp_path)


def test_a_run_of_the_first_release_keeps_its_files(folder, capsys):
    assert names_in(folder, released_rules=True) == ["a.csv"]
    assert "b.xlsx, c.jsonl.xz, linked/d.csv (not read when this run began)" in capsys.readouterr().out
