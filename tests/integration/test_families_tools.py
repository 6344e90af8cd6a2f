"""Each recent family, in the class in which it is published, goes through every command.

The references are plain Transformers and PEFT, on each row alone. Training is on ZeRO-2, with images where a family
takes them.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file
from support import images, reference
from support.cards import run_code_of_card
from support.cli import END_OF_TURN_ID, zeroloop
from support.families import FAMILIES
from support.harness import byte_tokenizer, final_weights, logged, run_train, write_ds_config
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

pytestmark = pytest.mark.slow

TEXT_FAMILIES = ["qwen3-moe", "gpt-oss"]
QWEN_FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_vl"]
GEMMA_FAMILIES = ["gemma4-e2b", "gemma4-26b-a4b", "gemma4-31b", "gemma3"]
ALL_FAMILIES = [*TEXT_FAMILIES, *QWEN_FAMILIES, *GEMMA_FAMILIES, "mistral3"]
STEPS = 2
RATE = 2e-3
MAX_NEW_TOKENS = 4
SHORT_ANSWERS = ("--max_new_tokens", MAX_NEW_TOKENS)

every_family = pytest.mark.parametrize("family", ALL_FAMILIES)
both_tunings = pytest.mark.parametrize("tuning", ["lora", "full"])


@dataclass
class TrainedRun:
    folder: Path  # the working folder, with the run in out/
    base: Path
    model_class: type
    rows: list  # as in the dataset
    inputs: list  # of each row, with its labels

    @property
    def out(self):
        return self.folder / "out"

    @property
    def eval_loss(self):
        """On all rows after the last step, as training measured it."""
        return logged(self.out, "eval_loss")[-1]

    @cached_property
    def plain_model(self):
        final = self.out / "final"
        if (final / "adapter_config.json").exists():
            return PeftModel.from_pretrained(self.model_class.from_pretrained(self.base), final)
        return self.model_class.from_pretrained(final)

    @cached_property
    def plain_answers(self):
        tokenizer = AutoTokenizer.from_pretrained(self.base)
        answers = [greedy_answer(self.plain_model, inputs) for inputs in self.inputs]
        return tokenizer.batch_decode(answers, skip_special_tokens=True)

    @torch.no_grad()
    def loss_of(self, model):
        return images.mean_loss(model, self.inputs).item()


@torch.no_grad()
def greedy_answer(model, inputs):
    """The answer to a row's last question, by whole forward passes, with no cache and no padding."""
    is_target = inputs["labels"][0] != -100
    prompt_length = int(is_target.int().diff().eq(1).nonzero()[-1]) + 1
    prompt_ids = inputs["input_ids"][0, :prompt_length].tolist()
    image_inputs = {name: inputs[name] for name in inputs.keys() - {"input_ids", "attention_mask", "labels"}}
    answer_ids = []
    while len(answer_ids) < MAX_NEW_TOKENS and END_OF_TURN_ID not in answer_ids:
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:  # [1, T], and 1 at an image's tokens
            image_inputs[name] = F.pad(inputs[name][:, :prompt_length], (0, len(answer_ids)))
        logits = model(input_ids=torch.tensor([prompt_ids + answer_ids]), **image_inputs).logits
        answer_ids.append(logits[0, -1].argmax().item())
    return answer_ids


@pytest.fixture(scope="module")
def trained(tmp_path_factory, models):
    """trained("gpt-oss", "lora") is a finished run, made once for each set of arguments."""
    runs = {}

    def train(family, tuning, **settings):
        folder = tmp_path_factory.mktemp(family)
        rows = images.mixed_rows(folder)
        if family in TEXT_FAMILIES:
            base = models(**FAMILIES[family])
            model_class = AutoModelForCausalLM
            rows = [row for row in rows if not row["images"]]
            encoded = [reference.encode(byte_tokenizer(), row["messages"]) for row in rows]
            inputs = [{"input_ids": input_ids, "labels": labels} for input_ids, labels in encoded]
        else:
            base = images.tiny_model(tmp_path_factory.getbasetemp(), family)
            model_class = AutoModelForImageTextToText
            rows = rows[:5]
            inputs = [images.own_inputs(base, family, row, folder) for row in rows]
        images.write_jsonl(folder / "rows.jsonl", rows)
        settings |= {"max_steps": STEPS, "save_steps": 1, "learning_rate": RATE, "eval_dataset": "rows.jsonl"}
        images.run(folder, base, stage=2, finetuning_type=tuning, **settings).succeeded()
        return TrainedRun(folder, base, model_class, rows, inputs)

    def get(family, tuning, **settings):
        key = repr((family, tuning, settings))
        if key not in runs:
            runs[key] = train(family, tuning, **settings)
        return runs[key]

    return get


@every_family
@both_tunings
def test_training_equals_the_plain_loop(trained, family, tuning):
    run = trained(family, tuning)
    is_lora = tuning == "lora"
    schedule = (STEPS, images.BATCH, RATE)
    if family in TEXT_FAMILIES:
        conversations = [row["messages"] for row in run.rows]
        losses, norms, _ = reference.plain_loop(run.base, conversations, *schedule, lora={} if is_lora else None)
    else:
        losses, norms, _ = images.plain_loop(run.base, run.inputs, *schedule, is_lora, tower=False, projector=False)
    assert logged(run.out) == pytest.approx(losses, abs=1e-4)
    assert logged(run.out, "grad_norm") == pytest.approx(norms, rel=1e-3)


@every_family
def test_plan_counts_the_adapters(trained, family):
    run = trained(family, "lora")
    output = zeroloop(run.folder, "plan", "out/recipe.yaml", "--gpu_memory_gib", 24).succeeded().output
    adapter_size = sum(tensor.numel() for tensor in final_weights(run.out).values())
    base_size = run.model_class.from_pretrained(run.base).num_parameters()
    assert f"{adapter_size:,} of {base_size + adapter_size:,} parameters" in output


@every_family
@both_tunings
def test_it_resumes_on_another_stage(trained, family, tuning):
    run = trained(family, tuning)
    settings = {"resume_from_checkpoint": "out/checkpoint-1", "deepspeed": write_ds_config(run.folder, 3)}
    run_train(run.folder, arguments=["out/recipe.yaml"], output_dir="resumed", **settings).succeeded()
    assert logged(run.folder / "resumed")[-1] == pytest.approx(logged(run.out)[-1], abs=1e-5)
    assert logged(run.folder / "resumed", "eval_loss")[-1] == pytest.approx(run.eval_loss, abs=1e-4)


@every_family
@both_tunings
def test_the_code_of_the_model_card_gives_the_trained_model(trained, family, tuning):
    run = trained(family, tuning)
    assert run.loss_of(run_code_of_card(run.out / "final")["model"]) == pytest.approx(run.eval_loss, abs=1e-5)
    assert run.loss_of(run.model_class.from_pretrained(run.base)) > run.eval_loss + 0.01


@every_family
@pytest.mark.parametrize(("tuning", "source"), [("lora", "final"), ("lora", "checkpoint-2"), ("full", "checkpoint-2")])
def test_an_export_is_the_trained_model_in_the_base_models_format(tmp_path, trained, family, tuning, source):
    run = trained(family, tuning)
    zeroloop(run.folder, "export", run.out / source, tmp_path, "--merge").succeeded()
    assert load_file(tmp_path / "model.safetensors").keys() == load_file(run.base / "model.safetensors").keys()
    assert run.loss_of(run.model_class.from_pretrained(tmp_path)) == pytest.approx(run.eval_loss, abs=1e-5)


@every_family
@both_tunings
def test_generate_and_evaluate(tmp_path, trained, family, tuning):
    run = trained(family, tuning)
    assert any(run.plain_answers)

    zeroloop(run.folder, "evaluate", "out", "--output", tmp_path, *SHORT_ANSWERS).succeeded()
    lines = (tmp_path / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == run.plain_answers
    metrics = json.loads((tmp_path / "metrics.json").read_text())["metrics"]
    assert metrics["loss"] == pytest.approx(run.loss_of(run.plain_model), abs=1e-5)

    question = run.rows[0]["messages"][0]["content"]
    image_flags = [f"--image={name}" for name in run.rows[0]["images"]]
    outcome = zeroloop(run.folder, "generate", "out/checkpoint-2", "--prompt", question, *image_flags, *SHORT_ANSWERS)
    assert outcome.succeeded().output.endswith(f"{run.plain_answers[0]}\n")


def assert_a_new_run_starts_from_its_adapter(run, **settings):
    settings |= {"max_steps": 1, "global_batch_size": len(run.rows), "output_dir": "next", "save_nothing": True}
    images.run(run.folder, run.base, adapter_name_or_path="out/final", **settings).succeeded()
    assert logged(run.folder / "next") == pytest.approx([run.loss_of(run.plain_model)], abs=1e-5)


@every_family
def test_a_new_run_starts_from_the_adapter(trained, family):
    assert_a_new_run_starts_from_its_adapter(trained(family, "lora"))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4-26b-a4b"])
def test_a_mixture_adapts_its_vision_tower(trained, family):
    run = trained(family, "lora", freeze_vision_tower=False)
    assert any("vis" in name and "lora_B" in name and weight.any() for name, weight in final_weights(run.out).items())
    assert run.loss_of(run.plain_model) == pytest.approx(run.eval_loss, abs=1e-5)
    assert_a_new_run_starts_from_its_adapter(run, freeze_vision_tower=False)
