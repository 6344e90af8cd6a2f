"""The activations that the estimate counts, against the tensors that a real forward pass leaves alive."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.families import FAMILIES
from support.harness import KINDS, SIZES
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

import model_setup
from zeroloop import fast
from zeroloop.config import Settings
from zeroloop.config.units import GIB
from zeroloop.dataset.collation import collate
from zeroloop.distributed.context import DistContext
from zeroloop.memory import estimate, measurement, search
from zeroloop.memory.estimate import TrainingLayout
from zeroloop.memory.measurement import measured_shape
from zeroloop.memory.search import RowLengths
from zeroloop.memory.stages import FitProblem
from zeroloop.model.inspection import planned_shape
from zeroloop.model.log_prob_model import LogProbModel
from zeroloop.model.recomputation import MemoryPlan

ROWS = 3
ROW_TOKENS = 256
LORA = Settings(precision="fp32", lora_rank=4, lora_dropout=0.0)

# With values as wide as the keys, the CPU's SDPA keeps no scores, like a GPU's.
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 32}
UNDESCRIBED = {
    "glm4_moe_lite": LATENT | {"num_key_value_heads": 4, "n_routed_experts": 4, "moe_intermediate_size": 16},
    "gpt_neox": {},  # one matrix for the query, the key and the value, and an MLP without a gate
    "phi3": {"sliding_window": None},  # a window needs a mask only on the CPU
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 16, "mamba_chunk_size": 64},
    "mamba": {"state_size": 16},  # its scan loops over the tokens
    "bloom": {},  # padded, with eager attention
    "llama4_text": {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 64},  # PEFT copies its experts
}


def tiny_config(kind, repeats=1, **changes):
    """Of two layers, or of those two several times over."""
    sizes = SIZES | KINDS.get(kind, {}) | UNDESCRIBED.get(kind, {}) | changes
    sizes["num_hidden_layers"] *= repeats
    if "layer_types" in sizes:
        sizes["layer_types"] = repeats * sizes["layer_types"]
    if kind == "glm4_moe_lite":
        sizes["mlp_layer_types"] = repeats * ["dense", "sparse"]
    return AutoConfig.for_model(kind, **sizes)


class Allocations(TorchDispatchMode):
    """Follows every storage that an operation makes. Unlike autograd's hooks, it also sees what a closure keeps."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        inputs = {storage_of(tensor) for tensor in tree_leaves((args, kwargs)) if torch.is_tensor(tensor)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if storage_of(tensor) not in inputs:
                self.sizes[storage_of(tensor)] = tensor.untyped_storage().nbytes()
        return result

    def live_bytes(self):
        return sum(size for storage, size in self.sizes.items() if not storage.expired())


def storage_of(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def build(config, settings):
    hf_model = AutoModelForCausalLM.from_config(config)
    if settings.finetuning_type == "lora":
        hf_model = model_setup.add_adapters(hf_model, settings)
    model = LogProbModel(hf_model, settings, DistContext())
    if settings.fast_paths:
        fast.fuse_layers(model, model_setup.build_optimizer(hf_model, settings), total_tokens=0)
    return model


def bytes_kept(model, lengths):
    rows = [np.arange(length) % SIZES["vocab_size"] for length in lengths]
    batch = collate([{"input_ids": row, "labels": row} for row in rows])
    with Allocations() as allocations:
        output = model(batch)
    assert output.log_probs.requires_grad
    return allocations.live_bytes()


def kept_and_estimated(kind, settings):
    """The bytes that two more layers keep, and their estimate. In that difference, the head and embeddings cancel."""
    shallow, deep = (build(tiny_config(kind, repeats), settings) for repeats in (1, 2))
    lengths = (ROWS - 1) * [ROW_TOKENS] + [ROW_TOKENS - 1]  # so that a padded batch needs its mask
    kept = bytes_kept(deep, lengths) - bytes_kept(shallow, lengths)

    shape = measured_shape(tiny_config(kind), settings, ROW_TOKENS)
    layout = TrainingLayout.of({}, settings, world_size=1, fused=False, shape=shape)
    layout = replace(layout, fused_blocks=bool(deep.blocks and deep.blocks.has_weights))
    plan = MemoryPlan(ROWS * ROW_TOKENS)
    estimated = 2 * layout.element_bytes * estimate.saved_per_layer(shape, layout, plan)
    return kept, estimated


@pytest.mark.parametrize("finetuning_type", ["lora", "full"])
@pytest.mark.parametrize("kind", UNDESCRIBED)
def test_the_measurement_equals_what_the_models_own_layers_keep(kind, finetuning_type):
    kept, estimated = kept_and_estimated(kind, replace(LORA, finetuning_type=finetuning_type, fast_paths=False))
    assert estimated == pytest.approx(kept, rel=0.05)


@pytest.mark.parametrize("kind", ["glm4_moe_lite", "gpt_neox", "phi3", "lfm2", "bamba"])
def test_the_measurement_allows_for_fused_blocks(kind):
    kept, estimated = kept_and_estimated(kind, LORA)
    assert estimated == pytest.approx(kept, rel=0.05)


@pytest.mark.parametrize("kind", ["llama", "olmo3"])
def test_dora_is_measured_on_the_families_that_have_formulas(kind):
    settings = replace(LORA, use_dora=True)
    kept, estimated = kept_and_estimated(kind, settings)
    assert estimated == pytest.approx(kept, rel=0.05)
    problem = FitProblem.on_device(tiny_config(kind), settings, ROW_TOKENS, 1, torch.device("cpu"), GIB)
    assert not problem.layout({}).fused
    assert not problem.layout({}).fused_blocks


def test_eager_attention_is_measured_where_reference_mode_pads_a_known_family():
    gpt_oss = {name: value for name, value in FAMILIES["gpt-oss"].items() if name != "kind"}
    settings = replace(LORA, reference_mode=True)
    short, long = (measured_shape(tiny_config("gpt_oss", **gpt_oss), settings, length) for length in (256, 512))
    one_copy_of_the_scores = 4 * SIZES["num_attention_heads"] * (512 - 256)
    assert long.measured.saved.per_token - short.measured.saved.per_token >= one_copy_of_the_scores


@pytest.mark.parametrize("family", [*sorted(FAMILIES.keys() - {"gemma3n", "lfm2"}), "llama", "qwen3", "smollm3"])
def test_the_families_that_the_formulas_describe_are_not_measured(family):
    changes = FAMILIES.get(family, {"kind": family})
    config = tiny_config(**changes)
    assert measured_shape(config, LORA, ROW_TOKENS) == planned_shape(config, LORA)
    assert not measurement.needs_measuring(build(config, LORA).base, LORA, padded=False)


def test_the_formulas_remain_where_a_layer_needs_values(monkeypatch):
    config = tiny_config("gpt2")
    assert measured_shape(config, LORA, ROW_TOKENS).measured
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x: x * x.max().item())
    assert measured_shape(config, LORA, ROW_TOKENS) == planned_shape(config, LORA)


@pytest.mark.parametrize("kind", ["opt", "mamba"])
def test_measuring_draws_no_random_numbers(kind):
    """OPT draws one for each layer, to decide whether to drop it. Mamba draws its initial time steps."""
    config = tiny_config(kind, layerdrop=0.5)
    state = torch.get_rng_state()
    assert measured_shape(config, replace(LORA, lora_dropout=0.1), ROW_TOKENS).measured
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("changes", [{"lora_dropout": 0.1}, {"use_dora": True}])
def test_the_adapters_options_are_measured(changes):
    config = tiny_config("gpt_neox")
    plain = measured_shape(config, LORA, ROW_TOKENS).measured
    assert measured_shape(config, replace(LORA, **changes), ROW_TOKENS).measured.saved.per_token > plain.saved.per_token


def test_a_loaded_model_gets_the_measurement_that_chose_its_stage():
    model = build(tiny_config("lfm2"), LORA)
    attention = model.base.config._attn_implementation
    measured = measurement.measure_copy(model.base, LORA, ROW_TOKENS, padded=False)
    assert measured is not None
    assert measured == measured_shape(tiny_config("lfm2"), LORA, ROW_TOKENS).measured
    assert model.base.config._attn_implementation == attention


def test_eager_attentions_scores_make_long_rows_recompute():
    """Gemma 2 2B, whose formula counts about a third of what a row of 4,096 tokens saves."""
    settings = Settings(precision="bf16")
    shape = measured_shape(AutoConfig.for_model("gemma2"), settings, 4096)
    layout = TrainingLayout.of({}, settings, world_size=1, fused=False, shape=shape)
    lengths = RowLengths(4096, 4096, 4096)
    assert search.fit(replace(shape, measured=None), layout, settings, 40 * GIB, lengths).recomputed_layers == 0
    assert search.fit(shape, layout, settings, 40 * GIB, lengths).recomputed_layers > 0


def test_a_recomputed_layer_has_room_for_its_scores_and_their_gradients():
    settings = Settings(precision="bf16")
    config = AutoConfig.for_model("gemma2")
    shape = measured_shape(config, settings, 8192)
    layout = TrainingLayout.of({}, settings, world_size=1, fused=False, shape=shape)
    workspace = estimate.layer_workspace(shape, layout, MemoryPlan(8192, recomputed_layers=shape.layers))
    fp32_scores = 4 * config.num_attention_heads * 8192**2
    assert layout.element_bytes * workspace > 3 * fp32_scores  # the softmax's output, and a gradient on either side


def test_fused_layers_keep_attentions_output_twice_if_it_takes_rows_alone():
    """A CPU takes all rows alone, as a GPU does long ones."""
    shallow, deep = (build(tiny_config("llama", repeats), LORA) for repeats in (1, 2))
    one_row, two_rows = (bytes_kept(deep, rows) - bytes_kept(shallow, rows) for rows in ([512], [256, 256]))

    layout = TrainingLayout(element_bytes=4)
    plans = (MemoryPlan(512, several_long_rows=several) for several in (False, True))
    without, with_copy = (estimate.saved_per_layer(deep.shape, layout, plan) for plan in plans)
    assert 2 * layout.element_bytes * (with_copy - without) == two_rows - one_row > 0
