"""The hardware never changes the run: every layout equals a plain PyTorch loop."""

import pytest
import torch
from safetensors.torch import load_file
from support.cli import zeroloop
from support.equivalence import RATE, STEPS, compare
from support.harness import KINDS, final_weights
from transformers import BitsAndBytesConfig
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaMLP

import model_setup
from zeroloop.fast import decoder as fused
from zeroloop.fast import layer
from zeroloop.memory import estimate as memory
from zeroloop.memory import search
from zeroloop.model.fusable import FUSED_ARCHITECTURES
from zeroloop.model.log_prob_model import LogProbModel


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize(("ranks", "tokens"), [(1, 150), (2, 1)])
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_stage(tmp_path, models, stage, offload, ranks, tokens, tuning):
    compare(tmp_path, models(), tuning, ranks, stage, offload, micro_batch_tokens=tokens)


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize(("stage", "ranks", "tokens"), [(1, 2, "auto"), (2, 2, 200), (2, 1, 1)])
def test_without_fast_paths(tmp_path, models, stage, ranks, tokens, tuning):
    output = compare(tmp_path, models(), tuning, ranks, stage, micro_batch_tokens=tokens, fast_paths=False)
    assert "(fast_paths is off)" in output


@pytest.mark.parametrize(("tuning", "stage", "ranks"), [("full", 1, 1), ("lora", 1, 1), ("full", 3, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_architecture(tmp_path, models, kind, tuning, stage, ranks):
    output = compare(tmp_path, models(kind), tuning, ranks, stage)
    (fast,) = (line for line in output.splitlines() if line.startswith("fast "))
    assert "sequence packing" in fast
    assert ("fused layers" in fast) == (kind in FUSED_ARCHITECTURES)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("cohere", {"logit_scale": 0.25}), ("granite", {"logits_scaling": 4.0}), ("phi", {"partial_rotary_factor": 1.0})],
)
def test_logit_scale_and_head_bias(tmp_path, models, kind, changes):
    assert "padded" not in compare(tmp_path, models(kind, **changes), "full")


LLAMA4 = {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 4, "attention_chunk_size": 24}


@pytest.mark.parametrize(
    ("kind", "changes", "stage", "reason"),
    [
        ("llama4_text", LLAMA4, 1, "not plain attention"),
        ("bloom", {}, 1, "attention cannot be replaced"),
        ("gemma2", {"head_dim": 8}, 3, "attention"),
    ],
)
def test_other_models_are_padded_and_say_so(tmp_path, models, kind, changes, stage, reason):
    output = compare(tmp_path, models(kind, **changes), "full", ranks=2, stage=stage)
    assert "rows are padded" in output
    assert reason in output


def stretch_logits(forward):
    def changed(self, *arguments, labels=None, **options):
        output = forward(self, *arguments, **options)
        output.logits = 1.5 * output.logits
        if labels is not None:
            output.loss = self.loss_function(output.logits, labels, self.config.vocab_size)
        return output

    return changed


def mix_neighbours(forward):
    return lambda self, x: forward(self, x + 0.01 * x.cumsum(1))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    ("owner", "change", "reason"),
    [(LlamaForCausalLM, stretch_logits, "changes its logits"), (LlamaMLP, mix_neighbours, "one row would see another")],
)
def test_the_model_is_asked_not_looked_up(tmp_path, models, monkeypatch, owner, change, reason, stage):
    monkeypatch.setattr(owner, "forward", change(owner.forward))
    output = compare(tmp_path, models(), "full", stage=stage)
    assert "rows are padded" in output
    assert reason in output


def test_llama_ignores_a_window_in_its_config(tmp_path, models):
    assert "fused layers" in compare(tmp_path, models(sliding_window=24), "full").split("without")[0]


def test_padding_counts_towards_the_token_budget(tmp_path, models):
    def watch(_):
        def padded(self, batch, padded=LogProbModel.padded_logits):
            print("padded to", len(batch.lengths) * max(batch.lengths))
            return padded(self, batch)

        LogProbModel.padded_logits = padded

    settings = {"micro_batch_tokens": 400, "eval_dataset": "rows.jsonl"}
    output = compare(tmp_path, models("bloom"), "full", before=watch, **settings)
    assert 200 < max(int(line.split()[-1]) for line in output.splitlines() if line.startswith("padded to")) <= 400


def test_rows_go_alone_when_positions_depend_on_the_longest(tmp_path, models):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = models("phi3", rope_parameters=rope, original_max_position_embeddings=100)
    assert "each row goes alone" in compare(tmp_path, model, "full")


def small_pieces(_):
    layer.TILE_TOKENS = 50
    fused.SEGMENT_ELEMENTS = 1000
    candidate_plans = search.candidate_plans
    search.candidate_plans = lambda *given: (
        search.replace(plan, chunk_logits=2**15) for plan in candidate_plans(*given)
    )


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize(("kind", "stage"), [("qwen2", 1), ("gemma3_text", 2), ("mixtral", 2), ("qwen2", 3)])
def test_recomputed_tiled_and_chunked(tmp_path, models, kind, stage, tuning):
    output = compare(tmp_path, models(kind), tuning, 2, stage, before=small_pieces, gradient_checkpointing=True)
    assert "2 of 2 layers recomputed" in output


@pytest.mark.parametrize("fast", [True, False])
def test_some_layers_recomputed(tmp_path, models, fast):
    def one_layer(_):
        search.candidate_plans = lambda *given: iter(
            [memory.MemoryPlan(0, selective_recompute=True, recomputed_layers=1)]
        )

    assert "1 of 2 layers recomputed" in compare(tmp_path, models("qwen3"), "lora", before=one_layer, fast_paths=fast)


@pytest.mark.parametrize("recomputed", [False, True])
def test_no_gradient_starts_from_unwritten_memory(tmp_path, models, recomputed):
    def fill_new_tensors_with_nan(rank):
        small_pieces(rank)
        torch.use_deterministic_algorithms(True, warn_only=True)

    compare(tmp_path, models("qwen2"), "full", before=fill_new_tensors_with_nan, gradient_checkpointing=recomputed)


def test_adapters_too_wide_for_the_activations_kernel(tmp_path, models):
    rank = 2 * memory.GATE_RANK
    compare(tmp_path, models(), "lora", reference={"lora": {"r": rank, "lora_alpha": 2 * rank}}, lora_rank=rank)


@pytest.mark.parametrize(("frozen", "stage", "ranks"), [("lora_A", 1, 1), ("gate_proj.lora_A", 2, 2), ("lora_A", 3, 2)])
def test_frozen_halves_of_adapters_are_saved_and_exported_too(tmp_path, models, frozen, stage, ranks):
    def groups(model):
        for name, each in model.named_parameters():
            each.requires_grad_(each.requires_grad and frozen not in name)
        return [{"params": [each for each in model.parameters() if each.requires_grad]}]

    def edit(_):
        model_setup.build_optimizer = lambda model, settings: torch.optim.AdamW(groups(model))

    output = compare(tmp_path, models(), "lora", ranks, stage, before=edit, reference={"groups": groups}, save_steps=1)
    assert "fused layers" in output.split("without")[0]
    zeroloop(tmp_path, "export", f"out/checkpoint-{STEPS}", "exported").succeeded()
    exported = load_file(tmp_path / "exported" / "adapter_model.safetensors")
    torch.testing.assert_close(exported, final_weights(tmp_path / "out"), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [1, 3])
def test_adapters_on_some_modules_and_a_trained_head(tmp_path, models, stage):
    reference = {"lora": {"target_modules": ["q_proj", "v_proj", "up_proj"], "modules_to_save": ["lm_head"]}}
    settings = {"lora_target": "q_proj,v_proj,up_proj", "additional_target": "lm_head"}
    assert "padded" not in compare(tmp_path, models(), "lora", 2, stage, reference=reference, **settings)


@pytest.mark.parametrize(("stage", "ranks", "fast"), [(1, 1, True), (2, 2, True), (2, 2, False)])
def test_four_bits_with_evaluation_between_steps(tmp_path, models, stage, ranks, fast):
    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    settings = {"quantization_bit": 4, "eval_dataset": "rows.jsonl", "eval_steps": 2, "fast_paths": fast}
    model, reference = models(hidden_size=64, intermediate_size=128), {"quantization_config": packing}
    output = compare(tmp_path, model, "lora", ranks, stage, reference=reference, **settings)
    assert ("fused layers" in output.split("without")[0]) == fast


def test_flat_parameters_follow_groups_chosen_by_name(tmp_path, models):
    def groups(model):
        named = [(name, each) for name, each in model.named_parameters() if "up_proj" not in name]
        return [
            {"params": [each for name, each in named if "k_proj" in name], "lr": 3 * RATE, "lr_scale": 3.0},
            {"params": [each for name, each in named if "k_proj" not in name], "weight_decay": 0.5},
        ]

    def frozen_groups(model):
        for name, each in model.named_parameters():
            each.requires_grad_("up_proj" not in name)
        return groups(model)

    def edit(_):
        model_setup.build_optimizer = lambda model, settings: torch.optim.AdamW(frozen_groups(model))

    output = compare(tmp_path, models(), "full", 2, 2, before=edit, reference={"groups": frozen_groups})
    assert "flat parameters" in output.split("without")[0]
