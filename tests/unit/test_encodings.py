"""Every kind of file is decoded alike, and a guess is said."""

import re
import subprocess
import sys

import pytest
from support.harness import ROOT

from zeroloop.config import UserError
from zeroloop.config.text import read_text
from zeroloop.dataset.readers.files import read_file

POLISH = "Pociąg z Łodzi spóźnił się o pięć minut."
SENTENCES = [
    ("cp1250", POLISH),
    ("cp1250", "Vlak do Plzně přijede později, než řekli."),
    ("cp1251", "Поезд из Казани опоздал на пять минут."),
    ("cp1252", "Der Zug nach Köln hält heute länger in Gießen."),
    ("cp1252", "Le train a déjà quitté la gare, où il était à l\u2019heure."),
    ("cp1252", "The ticket costs £12, and it\u2019s cheaper than the coach."),
    ("cp1253", "Το τρένο για την Πάτρα άργησε πέντε λεπτά."),  # noqa: RUF001
    ("cp932", "京都行きの電車は五分遅れています。"),
    ("gbk", "开往上海的火车晚点了五分钟，请大家耐心等待。"),  # noqa: RUF001
    ("cp949", "부산으로 가는 기차가 오 분 늦었습니다."),
    *((name, POLISH) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
]


def texts_in(path, **options):
    return [row["text"] for _, row in read_file(path, {"text"}, **options)]


@pytest.mark.parametrize(("encoding", "sentence"), SENTENCES)
def test_datasets_and_configs_give_the_text_that_was_saved(tmp_path, capsys, encoding, sentence):
    path = tmp_path / "a.csv"
    path.write_bytes(f"text\r\n{sentence}\r\n".encode(encoding))
    assert texts_in(path) == [sentence]
    assert read_text(path, "template") == f"text\n{sentence}\n"
    assert capsys.readouterr().out.count("is not valid UTF-8") == (0 if encoding.startswith("utf") else 2)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1250"])
def test_the_first_accented_letter_may_come_late(tmp_path, encoding):
    path = tmp_path / "a.txt"
    path.write_bytes((("plain " * 200 + "\n") * 300 + POLISH).encode(encoding))
    assert texts_in(path)[-1] == POLISH


@pytest.mark.parametrize(
    "line", ["\x1b[31mred\x1b[0m", "GIF89a is a format", "1 +AGEAYgBj- ~{<:Ky2;S{#,~}", "<meta charset=koi8-r> é"]
)
def test_utf8_stays_utf8_whatever_it_says(tmp_path, capsys, line):
    path = tmp_path / "a.txt"
    path.write_bytes(line.encode())
    assert texts_in(path) == [line]
    assert capsys.readouterr().out == ""


def test_the_notice_quotes_a_dataset_and_never_a_config(tmp_path, capsys):
    path = tmp_path / "a.txt"
    path.write_bytes(POLISH.encode("cp1250"))
    texts_in(path)
    assert "Windows-1250, as in 'Pociąg z Łodzi" in capsys.readouterr().out
    read_text(path, "recipe")
    assert "Poci" not in capsys.readouterr().out


def test_utf8_with_an_early_stray_byte_is_not_misread_in_silence(tmp_path, capsys):
    path = tmp_path / "a.txt"
    path.write_bytes(POLISH.encode() + b"\nstray \xff\n")
    misread, _ = texts_in(path)
    assert re.search(f"not valid UTF-8.*as in '{re.escape(misread[:8])}", capsys.readouterr().out)


def test_a_binary_file_is_no_config(tmp_path):
    (tmp_path / "a.yaml").write_bytes(bytes(range(256)))
    with pytest.raises(UserError, match="is not text"):
        read_text(tmp_path / "a.yaml", "recipe")


def test_a_run_of_the_first_release_keeps_its_code_page(tmp_path, capsys):
    path = tmp_path / "a.txt"
    path.write_bytes(POLISH.encode("cp1250"))
    assert texts_in(path, released_rules=True) == [POLISH.encode("cp1250").decode("cp1252")]
    assert "read as cp1252" in capsys.readouterr().out


def test_the_launcher_and_prefetch_import_no_reader_library_and_no_torch():
    script = "import sys, zeroloop.tools.launch.commands, zeroloop.tools.prefetch; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"torch", "chardet", "openpyxl", "backports.zstd"} & set(imported)
