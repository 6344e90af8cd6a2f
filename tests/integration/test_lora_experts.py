"""`lora_target` means one thing in every family, and adapters on routed experts compute what plain PEFT's do."""

import copy
import json
import re
from operator import itemgetter

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from support.cli import logits, plain, zeroloop
from support.families import FAMILIES
from support.harness import byte_tokenizer, conversations, final_weights, logged, run_train, write_ds_config, write_rows
from support.reference import encode, mean_loss, plain_loop
from support.runs import stop_at
from transformers import AutoModelForCausalLM, AutoTokenizer

import model_setup
from zeroloop.config import Settings, UserError
from zeroloop.config.overrides import adapter_overrides, apply_overrides
from zeroloop.model.experts import RoutedLora

ROWS = conversations(8)
TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
GROUPS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
MIXTURES = {
    "mixtral": {},
    "qwen3_moe": TOP_2 | {"num_experts": 4},
    "qwen3_5_moe_text": TOP_2 | DELTA_NET | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": TOP_2 | GROUPS,
    "gemma4_text": {
        **{"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    },
    "llama4_text": {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 4},
}
USUAL_SEVEN = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def adapted(folder, **settings):
    """With adapters that already change the output."""
    settings = Settings(**{"lora_rank": 3, "lora_alpha": 6, "precision": "fp32"} | settings)
    model = model_setup.add_adapters(AutoModelForCausalLM.from_pretrained(folder), settings)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name or name.endswith("proj_bias"):
                parameter.normal_(std=0.1)
    return model


def adapted_weights(model):
    """The base model's names for the weights that have an adapter."""
    names = set()
    for name, module in model.get_base_model().named_modules():
        if hasattr(module, "lora_A"):
            names.add(f"{name.replace('.base_layer', '')}.{getattr(module, 'parameter_name', 'weight')}")
    return names


def matrices(folder):
    """The names of all projections' weights, going by the base model's names alone."""
    weights = dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())
    projections = {name for name in weights if re.search(r"proj(_\w+)?\.weight$|experts\.\w+_proj$", name)}
    return {name for name in projections if ".router." not in name}


def gradients(model, rows):
    loss = mean_loss(model, rows)
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters() if "lora_" in name}


@pytest.mark.parametrize("kind", MIXTURES)
def test_all_is_every_projection_and_equals_plain_peft(tmp_path, models, kind):
    folder = models(kind, **MIXTURES[kind])
    model = adapted(folder)
    assert adapted_weights(model) == matrices(folder)
    assert any(isinstance(module, RoutedLora) for module in model.modules()) == (kind != "llama4_text")

    model.save_pretrained(tmp_path)
    reopened = AutoPeftModelForCausalLM.from_pretrained(tmp_path, is_trainable=True)
    assert reopened.load_state_dict(model.state_dict(), strict=True)  # for the experts' biases, not zero here
    rows = [encode(AutoTokenizer.from_pretrained(folder), messages) for messages in ROWS[:2]]
    loss, grads = gradients(model, rows)
    assert all(grad.any() for grad in grads.values())
    torch.testing.assert_close((loss, grads), gradients(reopened, rows), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", MIXTURES)
def test_the_usual_names_dropout_and_leaving_the_experts_out(models, kind):
    folder = models(kind, **MIXTURES[kind])
    expected = {name for name in matrices(folder) if ".linear_attn." not in name}
    model = adapted(folder, lora_target=USUAL_SEVEN, lora_dropout=0.5)
    assert adapted_weights(model) == expected
    assert {rank for module in model.modules() for rank in getattr(module, "r", {}).values()} == {3}
    without_experts = adapted(folder, lora_experts=False)
    assert adapted_weights(without_experts) == {name for name in matrices(folder) if ".experts." not in name}


def test_dropout_reaches_the_experts_adapters_in_training_only(models):
    folder = models("qwen3_moe", **MIXTURES["qwen3_moe"])
    model = adapted(folder, lora_target=("down_proj",), lora_dropout=0.5)
    ids = torch.arange(20)[None]
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)
    merged = copy.deepcopy(model).merge_and_unload()
    torch.testing.assert_close(model.eval()(ids).logits, merged(ids).logits)
    with model.disable_adapter():
        torch.testing.assert_close(model(ids).logits, AutoModelForCausalLM.from_pretrained(folder)(ids).logits)


def test_half_of_the_experts_fused_projection_is_refused(models):
    with pytest.raises(UserError, match="Name both"):
        adapted(models("qwen3_moe", **MIXTURES["qwen3_moe"]), lora_target=("q_proj", "up_proj"))


def test_dora_works_beside_the_experts_and_is_refused_on_them(models):
    folder = models("qwen3_moe", **MIXTURES["qwen3_moe"])
    assert len(adapted_weights(adapted(folder, use_dora=True, lora_experts=False))) == 2 * 4
    with pytest.raises(UserError, match="Set lora_experts to false"):
        adapted(folder, use_dora=True)


def test_disabling_one_projections_adapter_leaves_the_other(models):
    model = adapted(models("qwen3_moe", **MIXTURES["qwen3_moe"]))
    ids = torch.arange(20)[None]
    outer = model.get_decoder().layers[0].mlp.experts
    for wrapper in (outer, outer.base_layer):
        wrapper.enable_adapters(False)
        disabled = model(ids).logits
        wrapper.enable_adapters(True)
        assert not torch.allclose(model(ids).logits, disabled)
        wrapper.set_scale("default", 0)
        torch.testing.assert_close(model(ids).logits, disabled)
        wrapper.set_scale("default", 1)


def test_the_experts_save_one_wide_tensor_and_recompute_with_the_same_dropout(models):
    model = adapted(models("gpt_oss", **MIXTURES["gpt_oss"]), lora_dropout=0.5).train().double()
    experts = model.get_decoder().layers[0].mlp.experts
    hidden = torch.randn(3, 32, dtype=torch.float64, requires_grad=True)
    top_k_weights = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)

    def forward(hidden, top_k_weights):
        torch.manual_seed(0)
        return experts(hidden, torch.tensor([[0, 1], [3, 1], [1, 0]]), top_k_weights)

    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.append(saved.shape) or saved, lambda x: x):
        forward(hidden, top_k_weights)
    assert [shape for shape in shapes if len(shape) == 2 and shape[0] == 6 and shape[1] >= 32] == [(6, 2 * 48)]
    assert torch.autograd.gradcheck(forward, (hidden, top_k_weights), fast_mode=True)


def test_a_delta_nets_out_proj_is_adapted_and_mambas_bypassed_weights_are_not(models):
    assert "model.layers.0.linear_attn.out_proj.weight" in adapted_weights(adapted(models("qwen3_5_text", **DELTA_NET)))
    assert {name.split(".")[-2] for name in adapted_weights(adapted(models("mamba")))} == {"in_proj", "x_proj"}


def test_all_leaves_out_a_router_and_a_grouped_layer_that_look_like_projections(models):
    jetmoe = adapted(models("jetmoe", kv_channels=8))
    assert {name.split(".")[-2] for name in adapted_weights(jetmoe)} == {"kv_proj", "input_linear", "output_linear"}
    sizes = {"head_dim": 8, "q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "n_routed_experts": 4}
    model = adapted(models("deepseek_v4", **sizes, **TOP_2))
    names = {name.split(".")[-2] for name in adapted_weights(model)}
    assert "o_b_proj" in names and "o_a_proj" not in names


@pytest.mark.parametrize("released", [False, True])
def test_gemma3ns_clamped_weight_gets_an_adapter_only_in_a_run_of_the_first_release(models, released):
    model = adapted(models(**FAMILIES["gemma3n"]), peft_lora_targets=released).train()
    _, grads = gradients(model, [encode(byte_tokenizer(), ROWS[0])])
    without_gradient = {name.split(".")[-4] for name, grad in grads.items() if grad is None}
    assert without_gradient == ({"correction_coefs"} if released else set())


@pytest.mark.parametrize(
    "config",
    [
        {"kind": "bart", "decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 48},
        {"kind": "big_bird", "is_decoder": True, "attention_type": "original_full"},
    ],
    ids=itemgetter("kind"),
)
def test_all_leaves_out_unused_cross_attention_and_poolers(models, config):
    _, grads = gradients(adapted(models(**config)), [encode(byte_tokenizer(), ROWS[0])])
    assert grads
    assert [name for name, grad in grads.items() if grad is None] == []


def test_a_long_list_of_targets_that_leaves_the_experts_out_opens_in_plain_peft(tmp_path, models):
    folder = models("glm4_moe", **MIXTURES["glm4_moe"], num_hidden_layers=4)
    targets = tuple(name.removesuffix(".weight") for name in matrices(folder) if ".experts." not in name)
    model = adapted(folder, lora_target=targets)
    assert len(targets) >= 20  # from which PEFT shortens the names
    model.save_pretrained(tmp_path)
    assert adapted_weights(AutoPeftModelForCausalLM.from_pretrained(tmp_path)) == adapted_weights(model)


@pytest.mark.parametrize(
    "config",
    [{"kind": "mamba", "num_hidden_layers": 5}, {"kind": "jetmoe", "kv_channels": 8}, FAMILIES["gemma3n"]],
    ids=itemgetter("kind"),
)
def test_a_run_from_an_adapter_leaves_out_the_modules_that_it_left_out(tmp_path, models, config):
    first = adapted(models(**config))
    first.save_pretrained(tmp_path)
    settings = Settings(adapter_name_or_path=str(tmp_path), precision="fp32")
    apply_overrides(settings, adapter_overrides(settings))
    second = model_setup.add_adapters(AutoModelForCausalLM.from_pretrained(models(**config)), settings)
    assert adapted_weights(second) == adapted_weights(first)
    assert ("out_proj" in settings.lora_target) == (config["kind"] == "mamba")  # as in the first release's identity


def train(folder, model, ranks=1, stage=1, **settings):
    defaults = {"max_steps": 3, "global_batch_size": 4, "learning_rate": 2e-4, "logging_steps": 1, "output_dir": "out"}
    return run_train(
        folder,
        ranks,
        model_name_or_path=model,
        dataset=write_rows(folder / "rows.jsonl", ROWS),
        deepspeed=write_ds_config(folder, stage),
        precision="fp32",
        **defaults | settings,
    ).succeeded()


@pytest.mark.slow
def test_training_on_zero3_equals_the_plain_loop_and_the_adapter_trains_on(tmp_path, models):
    folder = models("gpt_oss", **MIXTURES["gpt_oss"], num_hidden_layers=1)
    output = train(tmp_path, folder, ranks=2, stage=3, warmup_steps=1).output
    assert "adapted  1 x q_proj, k_proj, v_proj, o_proj, experts.down_proj, experts.gate_up_proj" in output
    losses, norms, trained = plain_loop(folder, ROWS, 3, 4, 2e-4, lora={}, warmup=1)
    assert logged(tmp_path / "out") == pytest.approx(losses, abs=1e-5)
    assert logged(tmp_path / "out", "grad_norm") == pytest.approx(norms, rel=1e-4)

    train(tmp_path, folder, adapter_name_or_path="out/final", output_dir="next", max_steps=1, global_batch_size=8)
    rows = [encode(AutoTokenizer.from_pretrained(folder), messages) for messages in ROWS]
    assert logged(tmp_path / "next") == pytest.approx([mean_loss(trained, rows).item()], abs=1e-5)


@pytest.mark.slow
def test_jetmoes_experts_train_on_zero3_as_in_the_plain_loop_and_merge(tmp_path, models):
    folder = models("jetmoe", kv_channels=8, num_local_experts=4)
    train(tmp_path, folder, ranks=2, stage=3)
    lora = {"target_modules": ["kv_proj"], "target_parameters": ["input_linear.weight", "output_linear.weight"]}
    losses, norms, trained = plain_loop(folder, ROWS, 3, 4, 2e-4, lora=lora)
    assert logged(tmp_path / "out") == pytest.approx(losses, abs=1e-5)
    assert logged(tmp_path / "out", "grad_norm") == pytest.approx(norms, rel=1e-4)
    zeroloop(tmp_path, "export", "out", "merged", "--merge").succeeded()
    torch.testing.assert_close(logits(plain(tmp_path / "merged")), logits(trained.eval()), atol=1e-4, rtol=0)


def test_a_run_of_the_first_release_keeps_pefts_choice_of_adapters(tmp_path, models):
    folder = models("qwen3_moe", **MIXTURES["qwen3_moe"])
    train(tmp_path, folder, peft_lora_targets=True, before=stop_at(1))
    record_file = tmp_path / "out" / "run.json"
    record = json.loads(record_file.read_text())
    for values in (record["settings"], record["given"], record["asked"]):
        del values["peft_lora_targets"]
    record_file.write_text(json.dumps(record))

    assert "PEFT's own choice" in train(tmp_path, folder).output
    base = AutoModelForCausalLM.from_pretrained(folder)
    expected = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
    expected_size = sum(parameter.numel() for parameter in expected.parameters() if parameter.requires_grad)
    assert sum(tensor.numel() for tensor in final_weights(tmp_path / "out").values()) == expected_size
    assert len(logged(tmp_path / "out")) == 3
