"""A run that release 0.1.0 began goes on with the rows that it began with, and a new run gets today's."""

import json
from pathlib import Path
from runpy import run_path

import pytest
from support.dataset import CHATML, assistant, byte_tokenizer, load, settings_for, user, write_jsonl

from zeroloop.config import UserError

EXCHANGE = {"messages": [user("q"), assistant("a")]}
CORRECTED = {"messages": [user("q"), assistant("41", loss=False), user("again"), assistant("42")]}
THINKS_UNLESS_TOLD = "{{ 'think' if enable_thinking | default(true) }}{{ documents or '' }}" + CHATML
DROPS_THOUGHT = CHATML.replace("message.content", "message.content.split('<channel|>') | last")


def marked_answer(folder):
    return [write_jsonl(folder / "rows.jsonl", [CORRECTED])], {}


def template_arguments(folder):
    rows = [EXCHANGE | {"chat_template_kwargs": {"enable_thinking": False}}, EXCHANGE | {"documents": ["a map"]}]
    return [write_jsonl(folder / "rows.jsonl", rows)], {"tokenizer": byte_tokenizer(THINKS_UNLESS_TOLD)}


def dropped_thought(folder):
    rows = [EXCHANGE, {"question": "q", "answer": "six sevens<channel|>42"}]
    return [write_jsonl(folder / "rows.jsonl", rows)], {
        "tokenizer": byte_tokenizer(DROPS_THOUGHT),
        "skip_bad_rows": True,
    }


def skipped_token_row(folder):
    return [write_jsonl(folder / "rows.jsonl", [EXCHANGE, {"input_ids": [5, 6]}])], {"skip_bad_rows": True}


def file_named_twice(folder):
    path = write_jsonl(folder / "rows.jsonl", [{"text": f"row {index}"} for index in range(8)])
    return [path, path], {"val_size": 3}


def code_page(folder):
    (folder / "rows.csv").write_text(
        "question,answer\nGdzie leży Łódź?,W środkowej Polsce mieszkają ludzie\n", "cp1250"
    )
    return [folder / "rows.csv"], {}


def linked_subfolder(folder):
    for name in ("rows", "elsewhere"):
        (folder / name).mkdir()
        write_jsonl(folder / name / "part.jsonl", [{"text": name}])
    (folder / "rows" / "link").symlink_to(folder / "elsewhere")
    return [folder / "rows"], {}


# What `data.load` of release 0.1.0 gave as the training rows' fingerprint. Never regenerate these with later code.
FINGERPRINTS = {
    marked_answer: "ad9079f51e56ddc59507111714a00323160a76be90014262d58c17997d379938",
    template_arguments: "50a56eb1979d24a1339c4e010c1f7dc45e3e403e1c7c6f463e381dbd73cbcb39",
    dropped_thought: "f2754018e35a74866338cf7b00ff51949e228076dccb7d49bf899dd6ce0d1187",
    skipped_token_row: "659320e00120eb746555b719f8402444bc71050a7476ff60144c13d10b9241de",
    file_named_twice: "e6dff1fafbb71b29f484b8d95c1b6750aeeecad0a1a09099ece6d19d075a8885",
    code_page: "31427d7153c4f008e80dc9dda1805445ed165ecce78bfd0a0bca9ca86624bfb5",
    linked_subfolder: "bb987c6af4caf0a810e2b7082a6202310f81413bee48f70c79417df9cd943aca",
}


def begin_run(folder, fingerprint, **record):
    """As much of a run's folder as the data pipeline looks at."""
    (folder / "checkpoint-1").mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"identity": {"dataset": fingerprint}, **record}))
    return str(folder)


@pytest.mark.parametrize("case", FINGERPRINTS, ids=lambda case: case.__name__)
def test_a_run_of_the_release_keeps_its_rows(tmp_path, case, capsys):
    names, settings = case(tmp_path)
    assert load(tmp_path, *names, **settings)[0].fingerprint != FINGERPRINTS[case]
    assert "0.1.0" not in capsys.readouterr().out

    output_dir = begin_run(tmp_path / "out", FINGERPRINTS[case])
    assert load(tmp_path, *names, output_dir=output_dir, **settings)[0].fingerprint == FINGERPRINTS[case]
    assert "note: This run keeps the training tokens with which zeroloop 0.1.0 began it" in capsys.readouterr().out


def test_it_keeps_rows_that_a_new_run_refuses(tmp_path):
    names, settings = dropped_thought(tmp_path)
    settings["skip_bad_rows"] = False
    with pytest.raises(UserError, match="leaves out a part of the answer"):
        load(tmp_path, *names, **settings)
    output_dir = begin_run(tmp_path / "out", FINGERPRINTS[dropped_thought])
    assert len(load(tmp_path, *names, output_dir=output_dir, **settings)[0]) == 2


def test_it_keeps_its_held_out_rows(tmp_path):
    (path,), _ = marked_answer(tmp_path)
    plain = write_jsonl(tmp_path / "plain.jsonl", [EXCHANGE])
    output_dir = begin_run(tmp_path / "out", load(tmp_path, plain)[0].fingerprint, held_out=FINGERPRINTS[marked_answer])
    train, held_out = load(tmp_path, plain, eval_dataset=(str(path),), output_dir=output_dir)
    assert held_out.fingerprint == FINGERPRINTS[marked_answer]
    assert not train.released_rules


def test_only_a_start_that_goes_on_with_that_run_gets_its_rules(tmp_path):
    (path,), _ = marked_answer(tmp_path)
    output_dir = begin_run(tmp_path / "out", FINGERPRINTS[marked_answer])
    assert load(tmp_path, path, resume_from_checkpoint=f"{output_dir}/checkpoint-1")[0].released_rules
    assert not load(tmp_path, path, output_dir=output_dir, start_over=True)[0].released_rules

    write_jsonl(path, [CORRECTED, EXCHANGE])
    assert not load(tmp_path, path, output_dir=output_dir)[0].released_rules


@pytest.mark.parametrize("settings", [{"stage": "pt"}, {"interleave_probs": (1.0,)}])
def test_the_released_data_py_refuses_what_it_would_ignore(tmp_path, settings):
    released_load = run_path(str(Path(__file__).parents[1] / "compat" / "released" / "data.py"))["load"]
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "plain"}])
    with pytest.raises(UserError, match=r"This data\.py is that of zeroloop 0\.1\.0"):
        released_load(settings_for(tmp_path, path, **settings), byte_tokenizer())
