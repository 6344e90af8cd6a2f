"""What the log holds: its own fields, and a user's metrics from training and from evaluation."""

import json

import numpy as np
import pytest
import torch
from support.harness import byte_tokenizer, conversations, logged, write_rows
from support.reference import encode, mean_loss, plain_loop
from support.runs import BATCH, RATE, ROWS, Job, patch, stop_at

import train
from data import rows_of_step
from zeroloop.config import UserError
from zeroloop.metrics.fields import OWN_FIELDS, check_metrics, eval_fields
from zeroloop.metrics.monitors import chart_tag
from zeroloop.run.evaluations import log_names
from zeroloop.run.training_run import TrainingRun

HELD_OUT = conversations(3, seed=5)
STEPS = 4


def add_metrics(evaluate, engine, dataset, run, plan):
    shares = evaluate(engine, dataset, run, plan)
    only_on_rank1 = {"rare": 0.5} if run.dist.rank == 1 else {}
    return shares | {"twice": 2 * shares["loss"], "ranks": 1} | only_on_rank1


@pytest.fixture(scope="module")
def job(tmp_path_factory, models):
    """On two ranks under ZeRO-3, stopped in the middle of a log line and resumed."""
    folder = tmp_path_factory.mktemp("log")
    job = Job(folder, models(), ranks=2, stage=3, max_steps=STEPS, logging_steps=2)
    files = [write_rows(folder / "first.jsonl", HELD_OUT[:1]), write_rows(folder / "eval_rest.jsonl", HELD_OUT[1:])]
    job.settings |= {"eval_dataset": ",".join(map(str, files)), "eval_on_each_dataset": True}
    job.run(stop_at(3))
    job.run(patch(train, "evaluate", add_metrics))
    return job


def test_an_evaluation_s_metrics_are_summed_over_the_ranks_for_all_rows_and_for_each_dataset(job):
    _, _, trained = plain_loop(job.model, ROWS, STEPS, BATCH, RATE, lora={})
    expected = {"current_steps": STEPS}
    for prefix, rows in {"eval": HELD_OUT, "eval_first": HELD_OUT[:1], "eval_eval_rest": HELD_OUT[1:]}.items():
        loss = mean_loss(trained, [encode(byte_tokenizer(), messages) for messages in rows]).item()
        expected |= {f"{prefix}_loss": loss, f"{prefix}_twice": 2 * loss, f"{prefix}_ranks": 2, f"{prefix}_rare": 0.5}
    line = json.loads((job.out / "trainer_log.jsonl").read_text().splitlines()[-1])
    assert line == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/math.jsonl.gz", "org/set.v2", "alpaca_en"], ["math", "org/set.v2", "alpaca_en"]),
        (["a/test.jsonl", "b/test.jsonl"], ["a/test.jsonl", "b/test.jsonl"]),
    ],
)
def test_each_dataset_has_its_own_name_in_the_log(tmp_path, monkeypatch, names, expected):
    monkeypatch.chdir(tmp_path)
    for file in (tmp_path / name for name in names if ".jsonl" in name):
        file.parent.mkdir()
        file.touch()
    assert log_names(names) == expected


def test_the_log_counts_the_tokens_seen(job):
    lengths = np.array([encode(byte_tokenizer(), messages)[0].numel() for messages in ROWS])
    seen = np.cumsum([lengths[rows_of_step(step, len(ROWS), BATCH, 42)].sum() for step in range(1, STEPS + 1)])
    assert logged(job.out, "num_input_tokens_seen") == [seen[1], seen[3]]


def test_each_of_the_log_s_own_fields_is_refused_as_a_metric(job):
    first_line = json.loads((job.out / "trainer_log.jsonl").read_text().splitlines()[0])
    assert {*first_line, "skipped_steps", "eval_loss"} == set(OWN_FIELDS)
    for name in OWN_FIELDS:
        with pytest.raises(UserError, match=f"{name} is one of the log's own fields"):
            check_metrics({name: 1})
    with pytest.raises(UserError, match="eval_loss is one of the log's own fields"):
        eval_fields(1.0, {"eval_loss": 2.0})


def test_a_refused_metric_ends_the_run_with_a_message(tmp_path, models):
    with_lr = patch(TrainingRun, "log", lambda log, *arguments: log(*arguments, lr=1))
    assert "lr is one of the log's own fields" in Job(tmp_path, models()).refused(with_lr)


@pytest.mark.parametrize("value", [torch.ones(2), np.ones(2), [1.0], "1", None])
def test_a_metric_is_one_number(value):
    with pytest.raises(UserError, match="Log one number"):
        check_metrics({"margin": value})


def test_an_evaluation_s_metrics_are_charted_under_eval():
    assert [chart_tag(name) for name in ("eval_accuracy", "margin")] == ["eval/accuracy", "train/margin"]
