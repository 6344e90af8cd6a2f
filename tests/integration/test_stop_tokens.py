"""A tuned base model stops in plain Transformers, and our tools stop only where the saved files say."""

import json
import shutil

import pytest
from support.base_models import END_OF_TEXT_ID, save_base_model
from support.cards import run_code_of_card
from support.cli import plain, zeroloop
from support.harness import write_rows
from support.runs import Job
from transformers import AutoTokenizer

# It writes `eos_token`, which must stay the token that it was in training.
TEMPLATE = (
    "{{ eos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
END_ID = END_OF_TEXT_ID + 1
QUESTION = {"role": "user", "content": "red"}
ANSWER = "one"
STEPS = 20


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its answers end in <end>, which the base model's config does not know."""
    folder = tmp_path_factory.mktemp("stop")
    base = save_base_model(folder / "base", initializer_range=0.3)
    (base / "tokenizer.model").write_bytes(b"a SentencePiece model")
    (folder / "own.jinja").write_text(TEMPLATE)
    settings = {"max_steps": STEPS, "global_batch_size": 1, "learning_rate": 0.02, "lr_scheduler_type": "constant"}
    job = Job(folder, base, chat_template="own.jinja", add_special_tokens="<end>", **settings)
    rows = write_rows(folder / "rows.jsonl", [[QUESTION, {"role": "assistant", "content": ANSWER}]])
    job.output = job.run(eval_dataset=shutil.copy(rows, folder / "eval.jsonl"), show_answers=1)
    return job


def answer_by_the_card(folder):
    """Load the model with the code in its card, and generate with nothing but the defaults that were saved."""
    names = run_code_of_card(folder)
    inputs = names["tokenizer"].apply_chat_template([QUESTION], add_generation_prompt=True, return_tensors="pt")
    output_ids = names["model"].generate(**inputs, max_new_tokens=12)
    return names["tokenizer"].decode(output_ids[0])


def generated(folder):
    output = zeroloop(folder, "generate", ".", "--prompt", "red", "--max_new_tokens", 12).succeeded().output
    return output.strip()


def assert_works_elsewhere(folder):
    assert answer_by_the_card(folder) == f"<|endoftext|>u:red<end>a:{ANSWER}<end>"
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [END_ID, END_OF_TEXT_ID]
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<end>"
    assert (folder / "tokenizer.model").read_bytes() == b"a SentencePiece model"
    assert "rows.jsonl" in (folder / "README.md").read_text()


def test_the_adapter_stops_in_plain_peft_and_in_our_tools(job):
    assert_works_elsewhere(job.out / "final")
    assert f"\nafter   {ANSWER}\n" in job.output
    assert generated(job.out) == ANSWER


@pytest.mark.parametrize("arguments", [("final", "--merge"), (f"checkpoint-{STEPS}",)])
def test_an_export_stops_in_plain_transformers(tmp_path, job, arguments):
    source, *flags = arguments
    zeroloop(job.out, "export", source, tmp_path, *flags).succeeded()
    assert_works_elsewhere(tmp_path)
    if flags:
        assert plain(tmp_path).config.eos_token_id == END_ID


def test_generate_does_not_hide_a_generation_config_that_lacks_the_token(tmp_path, job):
    final = shutil.copytree(job.out / "final", tmp_path / "final")
    shutil.copy(job.model / "generation_config.json", final)
    output = generated(final)
    assert output.startswith(ANSWER)
    assert output != ANSWER


def test_a_final_of_the_first_release_stops_in_our_tools_and_its_export_is_repaired(tmp_path, job):
    final = shutil.copytree(job.out / "final", tmp_path / "final")
    for name in ("zeroloop.json", "generation_config.json", "tokenizer.model"):
        (final / name).unlink()
    AutoTokenizer.from_pretrained(final, eos_token="<|endoftext|>", chat_template=TEMPLATE).save_pretrained(final)

    assert generated(final) == ANSWER
    zeroloop(tmp_path, "export", "final", "repaired", "--merge").succeeded()
    assert_works_elsewhere(tmp_path / "repaired")
