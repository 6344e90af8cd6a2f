"""A run that release 0.1.0 began keeps the rows that it read from its files, while a new run gets today's."""

import json
import lzma

import pytest
from support.dataset import chat, load, texts, write_jsonl

POLISH = "Pociąg z Łodzi spóźnił się o pięć minut."
# The files of a folder, the pairs that 0.1.0 read from them, and the right pairs.
FOLDERS = {
    "code page": (
        {"a.csv": f"question,answer\nq,{POLISH}\n".encode("cp1250")},
        [("q", POLISH.encode("cp1250").decode("cp1252"))],
        [("q", POLISH)],
    ),
    "second header": (
        {"a.csv": b"question,answer\nanswer,question\na,q\n"},
        [("answer", "question"), ("a", "q")],
        [("q", "a")],
    ),
    "file passed over": (
        {"a.csv": b"question,answer\nq,a\n", "b.csv.xz": lzma.compress(b"question,answer\nr,b\n")},
        [("q", "a")],
        [("q", "a"), ("r", "b")],
    ),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_only_a_run_of_the_first_release_reads_files_as_that_did(tmp_path, name):
    files, released_pairs, right_pairs = FOLDERS[name]
    (tmp_path / "set").mkdir()
    for file_name, content in files.items():
        (tmp_path / "set" / file_name).write_bytes(content)

    rows = [{"question": question, "answer": answer} for question, answer in released_pairs]
    recorded, _ = load(tmp_path, write_jsonl(tmp_path / "recorded.jsonl", rows))
    (tmp_path / "old" / "final").mkdir(parents=True)
    (tmp_path / "old" / "run.json").write_text(json.dumps({"identity": {"dataset": recorded.fingerprint}}))

    for run, pairs in (("old", released_pairs), ("new", right_pairs)):
        dataset, _ = load(tmp_path, tmp_path / "set", output_dir=str(tmp_path / run))
        assert texts(dataset) == [chat(*pair) for pair in pairs]
