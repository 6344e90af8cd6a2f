"""The first thing that a user runs."""

import json
import re
import shutil

import pytest
from support import launch as launch_support
from support.launch import ROOT, Project

NUMBERS = "zero one two three four five six seven eight nine".split()  # noqa: SIM905


def bookings(name):
    rows = map(json.loads, (ROOT / "recipes" / "quickstart" / name).read_text().splitlines())
    return [(row["messages"][-2]["content"], json.loads(row["messages"][-1]["content"])) for row in rows]


def test_every_answer_follows_from_its_request_and_the_held_out_names_are_new():
    trained, held_out = bookings("train.jsonl"), bookings("held_out.jsonl")
    for request, answer in trained + held_out:
        assert all(answer[key] in request for key in ("name", "day", "time")), request
        assert re.search(rf"\b{NUMBERS[answer['guests']]}\b", request, re.I), request
    assert not {answer["name"] for _, answer in trained} & {answer["name"] for _, answer in held_out}


@pytest.mark.slow
def test_start_with_no_arguments_teaches_what_the_base_model_cannot_do(tmp_path, monkeypatch):
    monkeypatch.setattr(launch_support, "PATIENCE", 1800)
    project = Project(tmp_path, real=True)
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    try:
        output = project.launch("start").ends()
    finally:
        project.kill_everything()
    before, after = (re.findall(rf"^{when} +(.*)", output, re.M) for when in ("before", "after"))
    assert [json.loads(answer) for answer in after] == [answer for _, answer in bookings("held_out.jsonl")[:3]]
    assert len(before) == 3 and not any("{" in answer for answer in before)
