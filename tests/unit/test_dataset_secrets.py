"""What is printed about the data neither gives away a secret nor commands the terminal."""

import json

import pytest
from support.dataset import assistant, byte_tokenizer, load, settings_for, user, write_jsonl

from zeroloop.config import Settings, UserError, read_settings
from zeroloop.config.messages import exit_on_user_error
from zeroloop.config.urls import refuse_urls_in_flags
from zeroloop.dataset.report import preview_rows

SECRET = "s3cr3tvalue"
URLS = [
    f"https://data.invalid/rows.jsonl?sig={SECRET}",
    f"https://me:{SECRET}@data.invalid/rows.jsonl",
    f"s3://bucket.invalid/{SECRET}/rows.jsonl",
    f"https://data.invalid/a,b.jsonl?sig={SECRET}",
    f"data.invalid/rows.jsonl?sig={SECRET}",
    f"me:{SECRET}@data.invalid/rows.jsonl",
]
# A new window title, a cleared screen in its 7-bit and its 8-bit form, an overwritten line, and reversed text.
ESCAPES = "\x1b]0;x\x07\x1b[2J\x9b2J\r\u202e"
SHOWN = r"\x1b]0;x\x07\x1b[2J\x9b2J\r\u202e"


@pytest.mark.parametrize("setting", ["dataset", "eval_dataset", "chat_template"])
def test_a_url_is_refused_before_anything_is_saved_and_never_repeated(setting, capsys):
    for url in URLS:
        flags = {"model_name_or_path": "model", "dataset": "rows.jsonl", setting: url}
        with pytest.raises(UserError, match=f"{setting} names a URL") as refusal:
            read_settings(Settings, [f"--{name}={value}" for name, value in flags.items()])
        assert SECRET not in str(refusal.value) + capsys.readouterr().out


def test_the_launcher_refuses_a_url_only_where_data_is_named():
    for url in URLS:
        for arguments in (["--dataset", url], ["recipe.yaml", f"--eval-dataset={url}", "--seed", "1"]):
            with pytest.raises(UserError, match="dataset names a URL"):
                refuse_urls_in_flags(arguments)
        refuse_urls_in_flags(["--dataset", "org/name:train[:5]", "--default_system", url])


@pytest.mark.parametrize("key", ["file_name", "hf_hub_url", "script_url"])
def test_a_url_in_dataset_info_is_never_repeated(tmp_path, key, capsys):
    for url in URLS:
        (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": {key: url}}))
        with pytest.raises(UserError, match=r"names a URL|has neither file_name") as refusal:
            load(tmp_path, "mine", dataset_dir=str(tmp_path))
        assert SECRET not in str(refusal.value) + capsys.readouterr().out


def test_a_url_in_a_row_is_not_quoted_nor_kept_in_the_cache(tmp_path, capsys):
    bad_row = {"messages": [user([{"type": "audio_url", "audio_url": URLS[1]}]), assistant("a")]}
    load(tmp_path, write_jsonl(tmp_path / "rows.jsonl", [bad_row, {"text": "fine"}]), skip_bad_rows=True)
    report = capsys.readouterr().out
    assert "https://***" in report
    assert SECRET not in report + "".join(path.read_text() for path in (tmp_path / ".cache").rglob("*.json"))


def assert_shown_and_not_obeyed(output):
    assert SHOWN in output
    assert all(character.isprintable() for character in output.replace("\n", ""))


def test_escapes_in_a_row_are_trained_as_they_are_and_shown_in_the_preview(tmp_path, capsys):
    tokenizer = byte_tokenizer()
    dataset, _ = load(tmp_path, write_jsonl(tmp_path / "rows.jsonl", [{"text": "a" + ESCAPES, ESCAPES + "key": 1}]))
    preview_rows(dataset, tokenizer, settings_for(tmp_path, preview=1))
    assert tokenizer.decode(dataset[0][0]["input_ids"][1:-1]) == ESCAPES
    assert_shown_and_not_obeyed(capsys.readouterr().out)


def test_escapes_in_a_files_name_are_shown_in_notices_and_errors(tmp_path, capsys):
    folder = tmp_path / "rows"
    folder.mkdir()
    path = write_jsonl(folder / f"{ESCAPES}-test.jsonl", [{"text": "fine"}])
    load(tmp_path, folder)
    output = capsys.readouterr().out
    assert "note: All of" in output
    assert_shown_and_not_obeyed(output)

    write_jsonl(path, [{ESCAPES + "key": 1}])
    with pytest.raises(SystemExit), exit_on_user_error():
        load(tmp_path, path)
    assert_shown_and_not_obeyed(capsys.readouterr().err)
