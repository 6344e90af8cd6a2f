"""Families that Transformers or PEFT treat oddly: each is refused by name, or gives an adapter that opens whole."""

import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support.cli import logits, plain, refused, zeroloop
from support.harness import byte_tokenizer, final_weights, logged, run_train, write_ds_config, write_rows
from support.reference import plain_loop
from support.small_models import ROWS, own_loss, small_model, small_values
from transformers import CONFIG_MAPPING, AutoConfig

import model_setup
from zeroloop.config import Settings
from zeroloop.config.overrides import adapter_overrides, apply_overrides

FAIL_TO_SHARD = [
    *("sarvam_moe", "param2moe", "lara_mini"),  # a conversion splits a weight by the sizes of empty shards
    *("youtu", "rwkv", "xlstm", "marian", "pegasus", "roformer"),  # the initialization reads a shard's shape
    "deepseek_v4",  # a weight is lost in renaming
]


def saved_model(folder, kind):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {kind}")
    small_model(kind).save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    return folder / "model"


def train(folder, ranks=1, stage=None, **settings):
    defaults = {"model_name_or_path": "model", "output_dir": "run", "max_steps": 1, "global_batch_size": len(ROWS)}
    defaults |= {"logging_steps": 1, "deepspeed": write_ds_config(folder, stage) if stage else None}
    return run_train(folder, ranks, dataset=write_rows(folder / "rows.jsonl", ROWS), **defaults | settings)


@pytest.mark.parametrize("kind", FAIL_TO_SHARD)
def test_on_zero3_a_family_is_refused_by_name_unless_transformers_can_shard_it(tmp_path, kind):
    expected = own_loss(plain(saved_model(tmp_path, kind)), byte_tokenizer())
    outcome = train(tmp_path, stage=3)
    if outcome.statuses != [0]:  # which families fail depends on the version of Transformers
        refused(outcome, f"model type {kind}", "ZeRO-3", "ds_configs/zero2.json")
        train(tmp_path, stage=2).succeeded()
    assert logged(tmp_path / "run") == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize("kind", ["rwkv", "sarvam_moe"])
def test_all_ranks_refuse_it(tmp_path, kind):
    saved_model(tmp_path, kind)
    outcome = train(tmp_path, ranks=2, stage=3)
    assert outcome.statuses == [2, 2], outcome.output
    assert f"cannot shard the model type {kind}" in outcome.output
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize("kind", ["llama", "youtu"])
def test_on_zero3_a_folder_that_lacks_a_weight_is_told_so(tmp_path, kind):
    file = saved_model(tmp_path, kind) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items() if name != "model.norm.weight"}
    save_file(weights, file, metadata={"format": "pt"})
    refused(train(tmp_path, stage=3), "lack 1 weights, such as model.norm.weight")


def test_xlstm_is_refused_in_16_bits(tmp_path):
    saved_model(tmp_path, "xlstm")
    refused(train(tmp_path, precision="bf16"), "model type xlstm", "bf16", "--precision fp32")


@pytest.mark.parametrize("kind", ["cpmant", "xlnet"])
def test_a_family_whose_tokens_see_their_targets_is_refused(tmp_path, kind):
    model = plain(saved_model(tmp_path, kind))
    first, second = (model(torch.tensor([[5, 6, last]]), use_cache=False).logits[0, 0] for last in (7, 8))
    assert not torch.allclose(first, second)
    refused(train(tmp_path), f"model type {kind}", "no causal mask")


@pytest.mark.parametrize(("kind", "key"), [("bert", "is_decoder"), ("xlm", "causal")])
def test_an_encoder_is_refused(tmp_path, kind, key):
    folder = saved_model(tmp_path, kind)
    AutoConfig.from_pretrained(folder, **{key: False}).save_pretrained(folder)
    model = plain(folder)
    first, second = (model(torch.tensor([[5, 6, last]])).logits[0, 0] for last in (7, 8))
    assert not torch.equal(first, second)
    refused(train(tmp_path), f"encoder of the model type {kind}", f'"{key}": true')


def test_reformer_is_refused(tmp_path):
    saved_model(tmp_path, "reformer")
    refused(train(tmp_path), "model type reformer", "reversible layers")


def test_an_indexer_that_assumes_left_padding_gives_the_loss_of_each_row_alone(tmp_path):
    expected = own_loss(plain(saved_model(tmp_path, "kolibri1_1")), byte_tokenizer())
    train(tmp_path).succeeded()
    assert logged(tmp_path / "run") == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize("stage", [None, 1, 3])
def test_a_config_with_no_causal_class_is_refused(tmp_path, stage):
    saved_model(tmp_path, "llama")  # for its weights and tokenizer
    sizes = small_values(AutoConfig.for_model("mllama_text_model"))
    AutoConfig.for_model("mllama_text_model", **sizes).save_pretrained(tmp_path / "model")
    refused(train(tmp_path, stage=stage), "MllamaTextConfig", "causal language model")


def adapted_modules(model):
    return {name for name, module in model.named_modules() if hasattr(module, "lora_A")}


@pytest.mark.parametrize("given", [set(), {"lora_target"}], ids=["the adapter's targets", "all"])
@pytest.mark.parametrize(
    "kind, left_out",
    [
        ("prophetnet", r"\.cross_attn\."),
        ("gemma3n_text", r"\.(modality_router|correction_coefs)$"),
        ("roberta", r"\.lm_head\.dense$"),
        ("bert", r"\.cls\.predictions\.transform\.dense$"),
    ],
)
def test_all_leaves_out_routers_heads_and_unused_modules_and_so_does_a_run_from_its_adapter(
    tmp_path, kind, left_out, given
):
    every_linear = adapted_modules(get_peft_model(small_model(kind), LoraConfig(target_modules="all-linear")))
    expected = {name for name in every_linear if not re.search(left_out, name)}
    assert expected < every_linear

    model = model_setup.add_adapters(small_model(kind), Settings(precision="fp32"))
    assert adapted_modules(model) == expected
    model.save_pretrained(tmp_path)
    assert adapted_modules(PeftModel.from_pretrained(small_model(kind), tmp_path)) == expected

    settings = Settings(adapter_name_or_path=str(tmp_path), precision="fp32")
    settings.given |= given
    apply_overrides(settings, adapter_overrides(settings))
    assert adapted_modules(model_setup.add_adapters(small_model(kind), settings)) == expected

    released = model_setup.add_adapters(small_model(kind), Settings(precision="fp32", peft_lora_targets=True))
    assert adapted_modules(released) == every_linear


def test_lagunas_adapter_opens_whole_in_plain_peft_and_in_the_tools_and_trains_on(tmp_path):
    base = saved_model(tmp_path, "laguna")
    train(tmp_path, max_steps=2, save_steps=2, learning_rate=2e-4, lora_dropout=0).succeeded()
    projections = ["q_proj", "k_proj", "v_proj", "o_proj", "g_proj", "gate_proj", "up_proj", "down_proj"]
    linear = [name for name, module in plain(base).named_modules() if isinstance(module, torch.nn.Linear)]
    lora = {"target_modules": [name for name in linear if name.endswith(tuple(projections))]}
    lora["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    *_, trained = plain_loop(base, ROWS, 2, len(ROWS), 2e-4, lora=lora)
    expected = logits(trained.eval())

    zeroloop(tmp_path, "export", "run/checkpoint-2", "exported").succeeded()
    for adapter in ("run/final", "exported"):
        model = plain(base, tmp_path / adapter)
        shared = [weight for name, weight in model.named_parameters() if re.search("shared_experts.*lora_B", name)]
        assert len(shared) == 3
        assert all(weight.any() for weight in shared)
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)

    zeroloop(tmp_path, "export", "run", "merged", "--merge").succeeded()
    torch.testing.assert_close(logits(plain(tmp_path / "merged")), expected, atol=1e-4, rtol=0)
    zeroloop(tmp_path, "generate", "run", "--prompt", "red", "--max_new_tokens", 1).succeeded()
    train(tmp_path, stage=3, adapter_name_or_path="run/final", output_dir="next").succeeded()
    assert logged(tmp_path / "next") == pytest.approx([own_loss(trained, byte_tokenizer())], abs=1e-5)
    assert final_weights(tmp_path / "next").keys() == final_weights(tmp_path / "run").keys()


def test_export_repairs_a_laguna_adapter_that_peft_itself_saved(tmp_path):
    base = saved_model(tmp_path, "laguna")
    lora = LoraConfig(target_modules=["shared_experts.up_proj"], init_lora_weights=False)
    model = get_peft_model(plain(base), lora)
    model.save_pretrained(tmp_path / "adapter")
    zeroloop(tmp_path, "export", "adapter", "exported").succeeded()
    torch.testing.assert_close(logits(plain(base, tmp_path / "exported")), logits(model))
