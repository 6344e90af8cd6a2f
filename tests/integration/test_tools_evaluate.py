import json
import math
import sys

import pytest
import torch
from support.cli import greedy, plain, refused, trained_run, zeroloop
from support.harness import byte_tokenizer, conversations, logged, write_rows
from support.runs import patch

from zeroloop.tools import evaluate as tool


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("evaluate")
    return trained_run(folder, models(), val_size=3, max_steps=8, save_steps=8, learning_rate=0.03)


def evaluate(folder, *arguments, **options):
    return zeroloop(folder, "evaluate", *arguments, "--token_cache_dir", folder / "cache", **options)


def results(folder):
    lines = [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
    return json.loads((folder / "metrics.json").read_text())["metrics"], lines


def prompt_of(messages):
    return byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_the_loss_on_the_held_out_rows_is_the_one_that_training_logged(tmp_path, run):
    outcome = evaluate(tmp_path, run / "checkpoint-8", "--max_new_tokens", 0, "--output", "out").succeeded()
    assert "note:" not in outcome.output
    metrics, lines = results(tmp_path / "out")
    loss = logged(run, "eval_loss")[-1]
    assert metrics == pytest.approx({"loss": loss, "perplexity": math.exp(loss)}, rel=1e-4) and len(lines) == 3


def test_another_draw_of_the_held_out_rows_is_reported(tmp_path, run):
    assert "may have been trained on" in evaluate(tmp_path, run, "--seed", 1, "--max_new_tokens", 0).succeeded().output


def test_flags_for_the_weights_reach_the_answers_too(tmp_path, run):
    def spy(original, name, settings):
        print("answers in", settings.precision, settings.quantization_bit)
        return original(name, settings)

    hook, asked = patch(tool, "load_saved", spy), ("--bf16", "--quantization_bit", 4, "--max_new_tokens", 1)
    assert "answers in bf16 4" in evaluate(tmp_path, run, *asked, before=lambda: hook(0)).succeeded().output


def test_loss_batched_answers_and_scores_equal_those_of_plain_peft(tmp_path, run, models):
    model, tokenizer = plain(models(), run / "final"), byte_tokenizer()
    rows = [each[:2] for each in conversations(5, seed=1)]
    answers = [tokenizer.decode(greedy(model, prompt_of(each[:1]), 6), skip_special_tokens=True) for each in rows]
    rows[1][1]["content"] = answers[1]
    total = count = 0
    for question, answer in rows:
        prompt, trained = prompt_of([question]), [*tokenizer.encode(answer["content"]), 257]
        loss = model(input_ids=torch.tensor([prompt + trained]), labels=torch.tensor([[-100] * len(prompt) + trained]))
        total, count = total + loss.loss.item() * len(trained), count + len(trained)
    (tmp_path / "own.py").write_text("def score(prediction, reference):\n    return {'length': len(prediction)}\n")
    asked = "--dataset", write_rows(tmp_path / "new.jsonl", rows), "--max_new_tokens", 6, "--batch_size", 3
    evaluate(tmp_path, run, *asked, "--score", "own.py:score", "--output", "out").succeeded()

    metrics, lines = results(tmp_path / "out")
    assert [line["prediction"] for line in lines] == answers
    assert [line["reference"] for line in lines] == [each[1]["content"] for each in rows]
    assert metrics["loss"] == pytest.approx(total / count, rel=1e-4)
    assert (
        metrics["exact_match"]
        == sum(a.strip() == r[1]["content"].strip() for a, r in zip(answers, rows, strict=True)) / 5
        > 0
    )
    assert metrics["length"] == pytest.approx(sum(len(each.strip()) for each in answers) / 5)


def test_the_gate_sets_the_exit_status(tmp_path, run):
    short = "--max_new_tokens", 2
    evaluate(tmp_path, run, *short, "--output", "trained").succeeded()
    worse = evaluate(tmp_path, run, *short, "--base", "--baseline", "trained", "--output", "base")
    assert worse.statuses == [1] and "Worse than the baseline: loss" in worse.output
    evaluate(tmp_path, run, *short, "--baseline", "base").succeeded()
    evaluate(tmp_path, run, *short, "--base", "--baseline", "trained", "--max_drop", 10).succeeded()
    refused(evaluate(tmp_path, run, "--dataset", run.parent / "rows.jsonl", "--baseline", "base"), "other rows")
    refused(evaluate(tmp_path, run, "--max_new_tokens", 0, "--baseline", "base"), "exact_match")
    saved = json.loads((tmp_path / "trained/metrics.json").read_text())
    saved["metrics"]["exact_match"] += 0.5
    (tmp_path / "better.json").write_text(json.dumps(saved))
    worse = evaluate(tmp_path, run, *short, "--baseline", "better.json")
    assert worse.statuses == [1] and "Worse than the baseline: exact_match" in worse.output


def test_an_edited_loss_counts_and_a_copy_without_the_mode_never_trains(tmp_path, run):
    zeroloop(tmp_path, "init", ".").succeeded()
    script, anew = tmp_path / "train.py", {"before": lambda: sys.modules.pop("train")}
    script.write_text(script.read_text().replace("-output.log_probs.sum()", "-2 * output.log_probs.sum()"))
    outcome = evaluate(tmp_path, run, "--max_new_tokens", 0, "--output", "out", **anew).succeeded()
    assert results(tmp_path / "out")[0]["loss"] == pytest.approx(2 * logged(run, "eval_loss")[-1], rel=1e-4)
    assert "another train.py" in outcome.output
    script.write_text(script.read_text().replace("settings.loss_of", "False"))
    refused(evaluate(tmp_path, run, **anew), "loss_of")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", {"finetuning_type": "full"}),
        ("gpt2", {"finetuning_type": "full"}),
        ("llama", {"quantization_bit": 4}),
    ],
)
def test_other_kinds_of_run_give_their_logged_loss(tmp_path, models, kind, settings):
    run = trained_run(tmp_path, models(kind), val_size=3, **settings)
    evaluate(tmp_path, run / "checkpoint-2", "--max_new_tokens", 2, "--output", "out").succeeded()
    assert results(tmp_path / "out")[0]["loss"] == pytest.approx(logged(run, "eval_loss")[-1], rel=1e-4)


def test_plain_text_has_a_loss_and_no_answers(tmp_path, models):
    (tmp_path / "text.jsonl").write_text('{"text": "one two three"}\n')
    evaluate(tmp_path, models(), "--dataset", "text.jsonl", "--output", "out").succeeded()
    ids = torch.tensor([[*byte_tokenizer().encode("one two three"), 257]])
    metrics, lines = results(tmp_path / "out")
    assert metrics["loss"] == pytest.approx(plain(models())(input_ids=ids, labels=ids).loss.item(), rel=1e-4)
    assert "exact_match" not in metrics and lines[0]["prediction"] is None


def test_mistakes_are_refused_and_lose_no_answer(tmp_path, run, models):
    (tmp_path / "own.py").write_text("import json\nread = lambda p, r: json.loads(p)\ntext = lambda p, r: p\n")
    refused(evaluate(tmp_path, models()), "--dataset")
    refused(evaluate(tmp_path, run, "--datset", "x"), "Did you mean dataset?")
    refused(evaluate(tmp_path, run, "--output_dir", "out"), "Did you mean --output?")
    refused(evaluate(tmp_path, run, "--preview", 1), "measured nothing")
    refused(evaluate(tmp_path, run, "--score", "own.py:other"), "no function other")
    refused(evaluate(tmp_path, run, "--baseline", "own.py"), "metrics.json")
    refused(evaluate(tmp_path, run, "--max_new_tokens", 2, "--score", "own.py:text"), "finite number")
    refused(evaluate(tmp_path, run, "--max_new_tokens", 2, "--score", "own.py:read", "--output", "out"), "row 1")
    assert len((tmp_path / "out/predictions.jsonl").read_text().splitlines()) == 3
    (tmp_path / "out/metrics.json").write_text("{}")
    refused(evaluate(tmp_path, run, "--output", "out"), "earlier evaluation")
