"""On image-text models too, every layout equals a plain loop that takes each row alone."""

import json
import os
import signal

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from support.harness import SHARED, final_weights, logged, write_ds_config
from support.images import (
    BATCH,
    RATE,
    STEPS,
    exchange,
    mean_loss,
    mixed_rows,
    noise,
    own_inputs,
    plain_loop,
    run,
    tiny_model,
    write_jsonl,
)
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VLMLP,
    Qwen2_5_VLPatchMerger,
    Qwen2_5_VLVisionConfig,
)

import train
from data import rows_of_step
from zeroloop.config import Settings
from zeroloop.fast import vision_tower as shortcuts
from zeroloop.model.inspection import planned_shape

# Seven rows in steps of three: the third step has one row, fewer than the ranks, and the fourth starts an epoch.
slow = pytest.mark.slow


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def compare(folder, root, kind, tuning, ranks, stage, tower=False, projector=False, rows=None, atol=2e-5, **settings):
    model, rows = tiny_model(root, kind), rows or mixed_rows(folder)
    write_jsonl(folder / "rows.jsonl", rows)
    settings |= {"freeze_vision_tower": not tower, "freeze_multi_modal_projector": not projector}
    output = run(folder, model, ranks, stage, finetuning_type=tuning, **settings).succeeded().output
    inputs = [own_inputs(model, kind, row, folder) for row in rows]
    losses, norms, trained = plain_loop(model, inputs, STEPS, BATCH, RATE, tuning == "lora", tower, projector)
    assert logged(folder / "out") == pytest.approx(losses, abs=1e-5)
    assert logged(folder / "out", "grad_norm") == pytest.approx(norms, rel=1e-4)
    trained.save_pretrained(folder / "expected")
    (expected,) = map(load_file, (folder / "expected").glob("*.safetensors"))
    torch.testing.assert_close(final_weights(folder / "out"), expected, atol=atol, rtol=0)
    assert "one by one" not in output
    return output


def fast_line(output):
    return next((line for line in output.splitlines() if line.startswith("fast ")), "")


EVERY_LAYOUT = [
    pytest.param(*case, marks=[] if case in {("lora", 1, 1, False), ("full", 2, 2, True)} else slow)
    for case in (
        (tuning, ranks, stage, trained)
        for tuning in ("lora", "full")
        for ranks, stage in [(1, 1), (2, 1), (2, 2), (2, 3)]
        for trained in (False, True)
    )
]


@pytest.mark.parametrize(("tuning", "ranks", "stage", "trained"), EVERY_LAYOUT)
def test_qwen_in_each_stage(tmp_path, root, tuning, ranks, stage, trained):
    output = compare(tmp_path, root, "qwen2_5_vl", tuning, ranks, stage, trained, trained, micro_batch_tokens=200)
    assert "sequence packing" in fast_line(output)
    assert "fused layers" in fast_line(output)


@pytest.mark.parametrize("trained", [False, pytest.param(True, marks=slow)])
def test_zero3_when_one_rank_never_has_an_image(tmp_path, root, trained):
    rows = mixed_rows(tmp_path)[:2]
    compare(tmp_path, root, "qwen2_5_vl", "full", 2, 3, trained, trained, rows, eval_dataset="rows.jsonl", eval_steps=2)


@slow
@pytest.mark.parametrize(("tuning", "fast"), [("lora", True), ("full", True), ("lora", False)])
@pytest.mark.parametrize(("tower", "projector"), [(False, True), (True, False)])
def test_tower_or_projector_alone_with_recomputation(tmp_path, root, tower, projector, tuning, fast):
    compare(tmp_path, root, "qwen2_5_vl", tuning, 1, 2, tower, projector, gradient_checkpointing=True, fast_paths=fast)


@pytest.mark.parametrize(
    ("tuning", "ranks", "stage", "trained"), [("lora", 1, 1, False), pytest.param("full", 2, 3, True, marks=slow)]
)
@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", "gemma3"])
def test_the_general_path(tmp_path, root, kind, tuning, ranks, stage, trained):
    output = compare(tmp_path, root, kind, tuning, ranks, stage, trained, trained)
    assert "sequence packing" in fast_line(output)


@slow
@pytest.mark.parametrize(("tuning", "ranks", "stage"), [("lora", 1, 1), ("full", 2, 3)])
@pytest.mark.parametrize("kind", ["qwen3_5", "mistral3", "gemma4-e2b", "gemma4-31b"])
def test_recent_families(tmp_path, root, kind, tuning, ranks, stage):
    # Adam magnifies the blocks' rounding in one of Gemma 4's near-zero gradients to 2.4e-5, on any stage.
    output = compare(tmp_path, root, kind, tuning, ranks, stage, projector=tuning == "full", atol=3e-5)
    assert "sequence packing" in fast_line(output)


@slow
def test_zero3_with_everything_offloaded(tmp_path, root):
    offloaded = write_ds_config(tmp_path, 3, offload=True)
    compare(tmp_path, root, "qwen2_5_vl", "lora", 2, 3, deepspeed=offloaded, gradient_checkpointing=True)


@slow
def test_text_alone_in_a_model_whose_images_look_ahead(tmp_path, root):
    rows = [row for row in mixed_rows(tmp_path) if not row["images"]]
    assert "sequence packing" in fast_line(compare(tmp_path, root, "gemma3", "lora", 2, 3, rows=rows))


def test_a_frozen_tower_is_in_no_backward_pass(tmp_path, root, monkeypatch):
    def forward(self, x, own=Qwen2_5_VLPatchMerger.forward):
        print(f"in the graph: {x.requires_grad}")
        return own(self, x)

    monkeypatch.setattr(Qwen2_5_VLPatchMerger, "forward", forward)
    write_jsonl(tmp_path / "rows.jsonl", mixed_rows(tmp_path))
    output = run(tmp_path, tiny_model(root), fast_paths=False, gradient_checkpointing=True).succeeded().output
    assert "in the graph: False" in output
    assert "in the graph: True" not in output


@slow
def test_tower_shortcuts_are_dropped_if_they_change_its_result(tmp_path, root, monkeypatch):
    monkeypatch.setattr(shortcuts, "attend_within_windows", lambda _, query, *rest, **options: (query, None))
    write_jsonl(tmp_path / "rows.jsonl", mixed_rows(tmp_path))
    assert "one by one" in run(tmp_path, tiny_model(root)).succeeded().output
    run(tmp_path, tiny_model(root), fast_paths=False, output_dir="plain").succeeded()
    assert logged(tmp_path / "out") == pytest.approx(logged(tmp_path / "plain"), abs=1e-5)


def test_a_towers_odd_width_is_padded_without_changing_its_result():
    mlp, x = Qwen2_5_VLMLP(Qwen2_5_VLVisionConfig(hidden_size=16, intermediate_size=20), bias=True), torch.randn(5, 16)
    gate, up, down = map(shortcuts.widened(mlp).get, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    assert gate(x).shape == (5, 24)
    torch.testing.assert_close(down(mlp.act_fn(gate(x)) * up(x)), mlp(x))


def at_step(number, action):
    def before(_):
        own = train.set_learning_rate

        def watched(optimizer, step, run):
            if step == number:
                action()
            own(optimizer, step, run)

        train.set_learning_rate = watched

    return before


@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), pytest.param(2, 3, marks=slow)])
def test_resume_is_exact_and_final_opens_in_plain_transformers(tmp_path, root, ranks, stage):
    model, rows = tiny_model(root), mixed_rows(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = {"lora_dropout": 0.1, "freeze_vision_tower": False, "eval_dataset": "rows.jsonl"}
    run(tmp_path, model, ranks, stage, output_dir="whole", **settings).succeeded()
    stop = at_step(2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert "Stopped at step 2" in run(tmp_path, model, ranks, stage, stop, **settings).succeeded().output
    assert "Resuming" in run(tmp_path, model, ranks, stage, **settings).succeeded().output
    assert logged(tmp_path / "out") == logged(tmp_path / "whole")
    torch.testing.assert_close(final_weights(tmp_path / "out"), final_weights(tmp_path / "whole"), atol=0, rtol=0)

    final = tmp_path / "out" / "final"
    tuned = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(model), final)
    loss = mean_loss(tuned, [own_inputs(model, "qwen2_5_vl", row, tmp_path) for row in rows])
    assert logged(tmp_path / "out", "eval_loss")[-1] == pytest.approx(loss.item(), abs=1e-5)
    parts = [{"role": "user", "content": [{"type": "image", "image": noise(448, 448)}]}]
    inputs = AutoProcessor.from_pretrained(final).apply_chat_template(parts, tokenize=True, return_dict=True)
    assert inputs["image_grid_thw"].tolist() == [[1, 8, 8]]  # 112 x 112, in patches of 14


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=slow), 2])
def test_an_image_that_is_damaged_mid_run_gives_a_checkpoint_and_its_name(tmp_path, root, ranks):
    for number in range(16):
        noise(56, 56, number).save(tmp_path / f"{number}.jpg")
    rows = [{"messages": exchange("<image>", "a"), "image": f"{number}.jpg"} for number in range(16)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    number = rows_of_step(7, 16, 2, 42)[0]
    victim, settings = tmp_path / f"{number}.jpg", {"max_steps": 8, "global_batch_size": 2, "save_strategy": "no"}
    good = victim.read_bytes()
    outcome = run(tmp_path, tiny_model(root), ranks, 1, at_step(1, lambda: victim.write_bytes(good[:900])), **settings)
    assert outcome.statuses == [2] * ranks, outcome.output
    assert f"rows.jsonl, line {number + 1}: the image {victim} is damaged" in outcome.output
    assert "checkpoint-6" in outcome.output and "Traceback" not in outcome.output
    victim.write_bytes(good)
    assert "Resuming from out/checkpoint-6" in run(tmp_path, tiny_model(root), ranks, **settings).succeeded().output
    assert len(logged(tmp_path / "out")) == 8


def test_a_damaged_image_points_to_no_checkpoint_if_none_is_kept(tmp_path, root):
    rows = [{"messages": exchange("<image>", "a"), "image": f"{number}.jpg"} for number in range(5)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    for number in range(5):
        noise(56, 56, number).save(tmp_path / f"{number}.jpg")
    victim = tmp_path / f"{rows_of_step(2, 5, 1, 42)[0]}.jpg"
    victim.write_bytes(victim.read_bytes()[:900])
    outcome = run(tmp_path, tiny_model(root), max_steps=5, global_batch_size=1, profile=True)
    assert outcome.statuses == [2] and "is damaged" in outcome.output, outcome.output
    assert "checkpoint-" not in outcome.output


@slow
def test_an_image_that_was_damaged_from_the_start_is_mended_as_the_message_says(tmp_path, root):
    for number in range(4):
        noise(56, 56, number).save(tmp_path / f"{number}.png")
    write_jsonl(tmp_path / "rows.jsonl", [{"question": "?", "answer": "a", "image": f"{n}.png"} for n in range(4)])
    run(tmp_path, tiny_model(root), global_batch_size=1, output_dir="whole").succeeded()
    victim = tmp_path / f"{rows_of_step(3, 4, 1, 42)[0]}.png"
    good = victim.read_bytes()
    victim.write_bytes(good[:900])
    assert (
        "add --resume_from_checkpoint out/checkpoint-2" in run(tmp_path, tiny_model(root), global_batch_size=1).output
    )
    victim.write_bytes(good)
    run(tmp_path, tiny_model(root), global_batch_size=1, resume_from_checkpoint="out/checkpoint-2").succeeded()
    torch.testing.assert_close(final_weights(tmp_path / "out"), final_weights(tmp_path / "whole"), atol=0, rtol=0)


def test_an_adapter_for_a_frozen_module_is_refused(tmp_path, root):
    write_jsonl(tmp_path / "rows.jsonl", mixed_rows(tmp_path))
    outcome = run(tmp_path, tiny_model(root), lora_target="q_proj,qkv")
    assert outcome.statuses == [2]
    assert "qkv is frozen. Set freeze_vision_tower" in outcome.output


def test_adapters_on_the_32b_shape():
    folder = SHARED / "models" / "Qwen2.5-VL-32B-Instruct"
    if not folder.is_dir():
        pytest.skip("the model shapes are not beside the checkout")
    sizes = json.loads((folder / "config.json").read_text())
    hidden, inner, keys = sizes["hidden_size"], sizes["intermediate_size"], 128 * sizes["num_key_value_heads"]
    sides = 2 * (hidden + hidden) + 2 * (hidden + keys) + 3 * (hidden + inner)
    assert planned_shape(AutoConfig.from_pretrained(folder), Settings()).trained == 16 * 64 * sides == 134_217_728


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16"},
        {"precision": "bf16", "freeze_vision_tower": False, "stage": 3, "ranks": 2},
        {"quantization_bit": 4},
        {"additional_target": "merger"},
    ],
    ids=str,
)
def test_other_precisions_and_a_whole_projector_stay_near_the_plain_loss(tmp_path, root, settings):
    model, rows = tiny_model(root), mixed_rows(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", rows)
    output = run(tmp_path, model, **settings).succeeded().output
    first = [own_inputs(model, "qwen2_5_vl", rows[index], tmp_path) for index in rows_of_step(1, len(rows), BATCH, 42)]
    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    loading = {"quantization_config": packing} if "quantization_bit" in settings else {}
    expected = mean_loss(AutoModelForImageTextToText.from_pretrained(model, **loading), first).item()
    assert logged(tmp_path / "out")[0] == pytest.approx(expected, rel=0.005)
    assert "sequence packing" in fast_line(output)
    assert any("merger" in name for name in final_weights(tmp_path / "out")) == ("additional_target" in settings)


@slow
def test_real_smolvlm_on_llava_rows_as_they_are(tmp_path):
    source, name = SHARED / "data" / "llava_single_images.json", "HuggingFaceTB/SmolVLM-256M-Instruct"
    if not source.is_file():
        pytest.skip("the sample datasets are not beside the checkout")
    settings = {"dataset": source, "image_max_pixels": 512 * 512, "max_steps": 2, "learning_rate": 1e-3}
    run(tmp_path, name, **settings).succeeded()
    processor, rows = AutoProcessor.from_pretrained(tmp_path / "out" / "final"), []
    for row in json.loads(source.read_text()):
        question, answer = (turn["value"] for turn in row["conversations"])
        image = {"type": "image", "path": str(source.parent / row["image"])}
        messages = exchange([{"type": "text", "text": question.removesuffix("<image>")}, image], answer)
        messages[1]["content"] = [{"type": "text", "text": answer}]
        inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
        count = len(processor.tokenizer.encode(f" {answer}<end_of_utterance>", add_special_tokens=False))
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[0, -count - 1 : -1] = inputs["input_ids"][0, -count - 1 : -1]  # a newline follows
        rows.append({**inputs, "labels": labels})
    with torch.no_grad():
        expected = mean_loss(AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32), rows).item()
    first, second = logged(tmp_path / "out")
    assert second < first == pytest.approx(expected, abs=1e-4)
