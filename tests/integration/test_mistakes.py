"""A user's mistake ends every rank with status 2 and one message that names the cause, without a traceback."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.harness import conversations, final_weights, logged, run_train, write_ds_config, write_rows
from transformers.activations import ACT2FN

import model_setup
import train
from zeroloop.fast import setup


@pytest.fixture
def attempt(tmp_path, models):
    def start(ranks=1, before=None, arguments=(), **settings):
        rows = write_rows(tmp_path / "rows.jsonl", conversations(4))
        defaults = {"model_name_or_path": models(), "dataset": rows, "max_steps": 1, "output_dir": "out"}
        return run_train(tmp_path, ranks, before, arguments, **defaults | settings)

    return start


def refused(outcome, *words):
    assert set(outcome.statuses) == {2}, outcome.output
    assert "Traceback" not in outcome.output
    (message,) = (line for line in outcome.output.splitlines() if line.startswith("error: "))
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"learning_rat": 1}, ["Unknown setting learning_rat", "Did you mean learning_rate?"]),
        ({"lora_rank": "eight"}, ["lora_rank", "'eight'", "a whole number"]),
        ({"lora_dropout": 1.5}, ["lora_dropout", "below 1"]),
        ({"precision": "fp8"}, ["precision", "bf16 or fp16"]),
        ({"dataset": "row.jsonl"}, ["row.jsonl"]),
        ({"deepspeed": "absent.json"}, ["absent.json", "No such file"]),
        ({"lora_target": "query"}, ["no module query", "q_proj"]),
        ({"lora_target": "input_layernorm"}, ["lora_target"]),
        ({"lora_target": "all,lm_head"}, ["all stands alone", "additional_target"]),
        ({"additional_target": "all"}, ["no module all"]),
        ({"quantization_bit": 4, "finetuning_type": "full"}, ["4-bit", "lora"]),
        ({"optimizer_precision": "bf16"}, ["needs precision bf16"]),
    ],
)
def test_a_wrong_setting_on_two_ranks(attempt, settings, words):
    refused(attempt(2, **settings), *words)


def test_a_missing_recipe(attempt):
    refused(attempt(arguments=["absent.yaml"]), "recipe absent.yaml")


def test_an_unknown_model(attempt, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    refused(attempt(2, model_name_or_path="nobody/no-such-model"), "nobody/no-such-model", "spelling")


@pytest.mark.parametrize(
    ("lost", "word"), [("config.json", "config"), ("tokenizer*", "tokenizer"), ("*.safetensors", "weight")]
)
def test_a_model_folder_that_lacks_a_file(attempt, tmp_path, models, lost, word):
    folder = shutil.copytree(models(), tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    refused(attempt(model_name_or_path=folder), str(folder), word)


@pytest.mark.parametrize("stage", [1, 3])
def test_weights_that_the_files_lack_are_never_left_random(attempt, tmp_path, models, stage):
    file = shutil.copytree(models(), tmp_path / "model") / "model.safetensors"
    save_file({name: each for name, each in load_file(file).items() if "1.mlp.up_proj" not in name}, file)
    outcome = attempt(2, model_name_or_path=file.parent, deepspeed=write_ds_config(tmp_path, stage))
    refused(outcome, "model.layers.1.mlp.up_proj.weight")


def test_a_weights_file_cut_short(attempt, tmp_path, models):
    file = shutil.copytree(models(), tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    refused(attempt(model_name_or_path=file.parent), str(file.parent), "weight")


def test_tokens_beyond_the_embeddings(attempt, models):
    refused(attempt(model_name_or_path=models(vocab_size=257)), "token 257", "add_special_tokens")


def test_a_cutoff_beyond_learnt_positions(attempt, models):
    refused(attempt(model_name_or_path=models("gpt2"), cutoff_len=600), "only 512 positions")


def test_stage_0_becomes_stage_1(attempt, tmp_path):
    output = attempt(deepspeed=write_ds_config(tmp_path, 0)).succeeded().output
    assert "so stage 1 does its job" in output
    assert "ZeRO-1" in output


def test_a_gradient_that_flat_parameters_would_miss(attempt):
    def penalise_weights(_):
        build, loss, built = model_setup.build_model, train.summed_loss, []
        model_setup.build_model = lambda *given: built.append(build(*given)) or built[0]
        train.summed_loss = lambda *given: loss(*given) + sum(each.square().sum() for each in built[0].parameters())

    refused(attempt(before=penalise_weights), "Set fast_paths to false")
    attempt(before=penalise_weights, fast_paths=False).succeeded()


def halve_in_training(module, _, output):  # so that no comparison of outputs beforehand could notice it
    return output / (1 + module.training)


EDITS = {
    "layer hook": lambda decoder, _: decoder.layers[0].mlp.register_forward_hook(halve_in_training),
    "head hook": lambda _, head: head.register_forward_hook(halve_in_training),
    "decoder hook": lambda decoder, _: decoder.register_forward_hook(lambda *_: None),
    "weight hook": lambda decoder, _: decoder.layers[0].mlp.up_proj.weight.register_hook(torch.zeros_like),
    "dropout": lambda decoder, _: setattr(decoder.layers[0].self_attn, "attention_dropout", 0.5),
    "shared": lambda decoder, _: setattr(decoder.layers[0].mlp, "up_proj", decoder.layers[1].mlp.up_proj),
    "activation": lambda decoder, _: setattr(decoder.layers[0].mlp, "act_fn", ACT2FN["gelu"]),
}


def editing(edit):
    def before(_):
        def build(*given, build=model_setup.build_model):
            model = build(*given)
            edit(model.get_decoder(), model.get_output_embeddings())
            return model

        model_setup.build_model = build

    return before


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_model_is_never_bypassed(attempt, edit):
    output = (
        attempt(before=editing(EDITS[edit]), finetuning_type="full", precision="bf16", save_nothing=True)
        .succeeded()
        .output
    )
    assert "fused layers" in output.split("without")[1]
    assert ("rows are padded" in output) == (edit == "head hook")


def test_a_trained_weight_that_the_adapter_would_lack(attempt):
    unfreeze = editing(lambda decoder, _: decoder.norm.weight.requires_grad_(True))
    refused(attempt(before=unfreeze), "norm.weight", "additional_target")


def test_filler_counts_for_nothing_in_any_loss(attempt, tmp_path):
    def edit(_):  # not finite where a log-probability is 0, and not 0 where there is none
        train.summed_loss = lambda output, batch: 7 - (-output.log_probs.exp()).log1p().sum()

    for ranks in (1, 2):
        attempt(ranks, edit, max_samples=2, val_size=1, output_dir=f"on-{ranks}").succeeded()
    for field in ("loss", "grad_norm", "eval_loss"):
        assert logged(tmp_path / "on-2", field) == pytest.approx(logged(tmp_path / "on-1", field), rel=1e-4)


def test_one_ranks_missing_kernels_hold_for_all(attempt):
    def only_the_first_has_them(rank):
        setup.why_no_warm_up = lambda *_: None
        setup.why_no_kernels = lambda *_: "no compiler" if rank else None

    assert "kernels (no compiler)" in attempt(2, only_the_first_has_them).succeeded().output


def test_nodes_whose_deepspeed_configs_differ(attempt, tmp_path):
    def own_folder(rank):
        (folder := tmp_path / f"node-{rank}").mkdir()
        write_ds_config(folder, 2 + rank).rename(folder / "zero.json")
        os.chdir(folder)

    refused(attempt(2, own_folder, deepspeed="zero.json"), "differs", "DeepSpeed config")


def test_default_adapters_on_a_state_space_model(attempt, tmp_path, models):
    attempt(model_name_or_path=models("mamba")).succeeded()
    assert {name.split(".")[-3] for name in final_weights(tmp_path / "out")} >= {"in_proj", "x_proj"}


@pytest.mark.parametrize(
    ("alike", "settings", "warned"), [(1, {}, 1), (0, {}, 0), (1, {"additional_target": "lm_head"}, 0)]
)
def test_lora_that_could_never_learn_to_stop(attempt, tmp_path, models, alike, settings, warned):
    file = shutil.copytree(models(), tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    if alike:
        weights["lm_head.weight"][256:] = weights["lm_head.weight"][256] + 1e-4 * torch.randn(8, 32)
    save_file(weights, file)
    output = attempt(model_name_or_path=file.parent, **settings).succeeded().output
    assert output.count("the result may never stop. Train it by naming it in --add_special_tokens") == warned


def test_a_file_of_ds_configs_that_is_chosen_to_fit_is_read_and_checked(attempt, tmp_path):
    def use_own_ds_configs(_):
        model_setup.DS_CONFIGS = tmp_path

    file = tmp_path / "zero1.json"
    file.write_text('{"zero_optimization": {"stage": 1, "reduce_bucket_size": 1234}, "gradient_clipping": 9}')
    output = attempt(before=use_own_ds_configs).succeeded().output
    assert "the settings override its gradient_clipping" in output
    ds_config = json.loads((tmp_path / "out/run.json").read_text())["ds_config"]
    assert (ds_config["zero_optimization"]["reduce_bucket_size"], ds_config["gradient_clipping"]) == (1234, 1.0)

    file.write_text('{"zero_optimization": {"stage": 1, "reduce_bucket_sise": 1234}}')
    refused(attempt(before=use_own_ds_configs, output_dir="other"), "reduce_bucket_sise", str(file))
