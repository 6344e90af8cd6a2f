"""A user's mistake ends every rank with status 2 and one message that names the cause, without a traceback."""

import shutil

import pytest
import torch
from harness import conversations, logged, run_train, write_ds_config, write_rows
from safetensors.torch import load_file, save_file

import model_setup
import train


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
    refused(attempt(model_name_or_path=models(vocab_size=257)), "token 257", "resize_token_embeddings")


def test_a_cutoff_beyond_learnt_positions(attempt, models):
    refused(attempt(model_name_or_path=models("gpt2"), cutoff_len=600), "only 512 positions")


def test_four_bits_under_stage_3(attempt, tmp_path):
    refused(attempt(quantization_bit=4, deepspeed=write_ds_config(tmp_path, 3)), "ZeRO-3", "zero2.json")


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


def test_a_hook_on_a_layer_is_never_bypassed(attempt, tmp_path):
    def silence_an_mlp(_):
        def build(*given, build=model_setup.build_model):
            model = build(*given)
            # Only in training, so that no comparison of outputs beforehand could notice it.
            model.get_decoder().layers[0].mlp.register_forward_hook(lambda mlp, _, y: y * (not mlp.training))
            return model

        model_setup.build_model = build

    assert "layers.0.mlp is replaced or hooked" in attempt(before=silence_an_mlp).succeeded().output
    attempt(output_dir="unhooked").succeeded()
    assert logged(tmp_path / "out") != pytest.approx(logged(tmp_path / "unhooked"), abs=1e-3)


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
    assert output.count("--additional_target lm_head") == warned
