"""`zeroloop evaluate` gives the loss that training logged, and the answers that plain PEFT gives."""

import json
import math

import pytest
import torch
from support.cli import END_OF_TURN_ID, double_the_loss, forget_train_py, greedy, plain, refused, trained_run, zeroloop
from support.harness import byte_tokenizer, conversations, logged, write_rows
from support.runs import patch

from zeroloop.tools import eval_predictions

LOSS_ONLY = ("--max_new_tokens", 0)
SHORT_ANSWERS = ("--max_new_tokens", 2)


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("evaluate")
    return trained_run(folder, models(), val_size=3, max_steps=8, save_steps=8, learning_rate=0.03)


def evaluate(folder, *arguments, **options):
    return zeroloop(folder, "evaluate", *arguments, "--token_cache_dir", folder / "cache", **options)


def read_metrics(output):
    return json.loads((output / "metrics.json").read_text())["metrics"]


def read_predictions(output):
    return [json.loads(line) for line in (output / "predictions.jsonl").read_text().splitlines()]


def prompt_ids(question):
    return byte_tokenizer().apply_chat_template([question], add_generation_prompt=True)["input_ids"]


def reference_loss(model, rows):
    """Transformers' own mean loss per answer token, over rows of one question and one answer."""
    summed_loss = 0
    target_count = 0
    for question, answer in rows:
        prompt = prompt_ids(question)
        targets = [*byte_tokenizer().encode(answer["content"]), END_OF_TURN_ID]
        labels = [-100] * len(prompt) + targets
        output = model(input_ids=torch.tensor([prompt + targets]), labels=torch.tensor([labels]))
        summed_loss += output.loss.item() * len(targets)
        target_count += len(targets)
    return summed_loss / target_count


def test_the_loss_on_the_eval_dataset_is_the_one_that_training_logged(tmp_path, run):
    outcome = evaluate(tmp_path, run / "checkpoint-8", *LOSS_ONLY, "--output", "out").succeeded()
    assert "note:" not in outcome.output
    loss = logged(run, "eval_loss")[-1]
    assert read_metrics(tmp_path / "out") == pytest.approx({"loss": loss, "perplexity": math.exp(loss)}, rel=1e-4)
    assert len(read_predictions(tmp_path / "out")) == 3


def test_another_random_split_is_reported(tmp_path, run):
    assert "may have been trained on" in evaluate(tmp_path, run, "--seed", 1, *LOSS_ONLY).succeeded().output


def test_precision_and_quantization_flags_apply_to_generation_too(tmp_path, run):
    def spy(original, name, settings):
        print("answers in", settings.precision, settings.quantization_bit)
        return original(name, settings)

    install_spy = patch(eval_predictions, "load_model", spy)
    arguments = ("--bf16", "--quantization_bit", 4, "--max_new_tokens", 1)
    outcome = evaluate(tmp_path, run, *arguments, before=lambda: install_spy(rank=0))
    assert "answers in bf16 4" in outcome.succeeded().output


def test_loss_batched_answers_and_scores_equal_those_of_plain_peft(tmp_path, run, models):
    model = plain(models(), run / "final")
    rows = [messages[:2] for messages in conversations(5, seed=1)]
    answer_ids = [greedy(model, prompt_ids(question), 6) for question, _ in rows]
    answers = [byte_tokenizer().decode(ids, skip_special_tokens=True) for ids in answer_ids]
    rows[1][1]["content"] = answers[1]  # so that at least one answer matches its reference
    references = [answer["content"] for _, answer in rows]
    dataset = write_rows(tmp_path / "new.jsonl", rows)
    (tmp_path / "own.py").write_text("def score(prediction, reference):\n    return {'length': len(prediction)}\n")

    arguments = ("--dataset", dataset, "--max_new_tokens", 6, "--batch_size", 3, "--score", "own.py:score")
    evaluate(tmp_path, run, *arguments, "--output", "out").succeeded()

    predictions = read_predictions(tmp_path / "out")
    assert [line["prediction"] for line in predictions] == answers
    assert [line["reference"] for line in predictions] == references
    metrics = read_metrics(tmp_path / "out")
    assert metrics["loss"] == pytest.approx(reference_loss(model, rows), rel=1e-4)
    matches = sum(answer.strip() == reference.strip() for answer, reference in zip(answers, references, strict=True))
    assert matches > 0
    assert metrics["exact_match"] == matches / 5
    assert metrics["length"] == pytest.approx(sum(len(answer.strip()) for answer in answers) / 5)


def test_the_baseline_sets_the_exit_status(tmp_path, run):
    evaluate(tmp_path, run, *SHORT_ANSWERS, "--output", "trained").succeeded()
    outcome = evaluate(tmp_path, run, *SHORT_ANSWERS, "--base", "--baseline", "trained", "--output", "base")
    assert outcome.statuses == [1]
    assert "Worse than the baseline: loss" in outcome.output
    evaluate(tmp_path, run, *SHORT_ANSWERS, "--baseline", "base").succeeded()
    evaluate(tmp_path, run, *SHORT_ANSWERS, "--base", "--baseline", "trained", "--max_drop", 10).succeeded()

    refused(evaluate(tmp_path, run, "--dataset", run.parent / "rows.jsonl", "--baseline", "base"), "other rows")
    refused(evaluate(tmp_path, run, *LOSS_ONLY, "--baseline", "base"), "exact_match")

    better = json.loads((tmp_path / "trained/metrics.json").read_text())
    better["metrics"]["exact_match"] += 0.5
    (tmp_path / "better.json").write_text(json.dumps(better))
    outcome = evaluate(tmp_path, run, *SHORT_ANSWERS, "--baseline", "better.json")
    assert outcome.statuses == [1]
    assert "Worse than the baseline: exact_match" in outcome.output


def test_an_edited_loss_counts_and_a_train_py_without_the_loss_mode_never_trains(tmp_path, run):
    zeroloop(tmp_path, "init", ".").succeeded()
    train_py = tmp_path / "train.py"
    double_the_loss(train_py)
    outcome = evaluate(tmp_path, run, *LOSS_ONLY, "--output", "out", before=forget_train_py).succeeded()
    assert read_metrics(tmp_path / "out")["loss"] == pytest.approx(2 * logged(run, "eval_loss")[-1], rel=1e-4)
    assert "another train.py" in outcome.output

    train_py.write_text(train_py.read_text().replace("settings.loss_of", "False"))
    refused(evaluate(tmp_path, run, before=forget_train_py), "loss_of")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("mixtral", {"finetuning_type": "full"}),
        ("gpt2", {"finetuning_type": "full"}),
        ("llama", {"quantization_bit": 4}),
    ],
)
def test_other_kinds_of_run_give_their_logged_loss(tmp_path, models, architecture, settings):
    run = trained_run(tmp_path, models(architecture), val_size=3, **settings)
    evaluate(tmp_path, run / "checkpoint-2", *SHORT_ANSWERS, "--output", "out").succeeded()
    assert read_metrics(tmp_path / "out")["loss"] == pytest.approx(logged(run, "eval_loss")[-1], rel=1e-4)


def test_plain_text_has_a_loss_and_no_answers(tmp_path, models):
    (tmp_path / "text.jsonl").write_text('{"text": "one two three"}\n')
    evaluate(tmp_path, models(), "--dataset", "text.jsonl", "--output", "out").succeeded()

    input_ids = torch.tensor([[*byte_tokenizer().encode("one two three"), END_OF_TURN_ID]])
    expected_loss = plain(models())(input_ids=input_ids, labels=input_ids).loss.item()
    metrics = read_metrics(tmp_path / "out")
    assert metrics["loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert "exact_match" not in metrics
    assert read_predictions(tmp_path / "out")[0]["prediction"] is None


def test_mistakes_are_refused_and_lose_no_answer(tmp_path, run, models):
    (tmp_path / "own.py").write_text("import json\nread = lambda p, r: json.loads(p)\ntext = lambda p, r: p\n")
    refused(evaluate(tmp_path, models()), "--dataset")
    refused(evaluate(tmp_path, run, "--datset", "x"), "Did you mean dataset?")
    refused(evaluate(tmp_path, run, "--output_dir", "out"), "Did you mean --output?")
    refused(evaluate(tmp_path, run, "--preview", 1), "measured nothing")
    refused(evaluate(tmp_path, run, "--score", "own.py:other"), "no function other")
    refused(evaluate(tmp_path, run, "--baseline", "own.py"), "metrics.json")
    refused(evaluate(tmp_path, run, *SHORT_ANSWERS, "--score", "own.py:text"), "finite number")

    refused(evaluate(tmp_path, run, *SHORT_ANSWERS, "--score", "own.py:read", "--output", "out"), "row 1")
    assert len(read_predictions(tmp_path / "out")) == 3

    (tmp_path / "out/metrics.json").write_text("{}")
    refused(evaluate(tmp_path, run, "--output", "out"), "earlier evaluation")
