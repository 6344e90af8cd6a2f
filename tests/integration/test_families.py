"""Architectures without fused layers are packed, get the blocks that match them, and equal a plain PyTorch loop."""

import pytest
from integration.test_equivalence import compare
from support.families import FAMILIES

# Named, so that the plain loop adapts the same layers whatever `all` includes.
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {
    "qwen3.5": [*ATTENTION, "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "gate_proj", "up_proj", "down_proj"],
    "gemma4-e2b": [*ATTENTION, "gate_proj", "up_proj", "down_proj", "per_layer_input_gate"],
    "gpt-oss": ["q_proj", "v_proj"],
}


def fast_line(output):
    (line,) = (line for line in output.splitlines() if line.startswith("fast "))
    return line


def compare_lora(folder, models, family, **settings):
    targets = TARGETS[family]
    reference = {"lora": {"target_modules": targets}}
    model = models(**FAMILIES[family])
    return compare(folder, model, "lora", reference=reference, lora_target=",".join(targets), **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_full_tuning_on_one_rank(tmp_path, models, family):
    fast = fast_line(compare(tmp_path, models(**FAMILIES[family]), "full"))
    assert "sequence packing" in fast
    assert "linear layers" in fast
    assert "norms" in fast
    assert ("MLPs" in fast) == (family not in ("gpt-oss", "lfm2"))


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "gemma4-e2b", "gemma4-26b-a4b", "gpt-oss"])
def test_full_tuning_on_zero3_with_two_ranks(tmp_path, models, family):
    output = compare(tmp_path, models(**FAMILIES[family]), "full", ranks=2, stage=3)
    assert "sequence packing" in fast_line(output)


@pytest.mark.parametrize(
    ("family", "ranks", "stage"), [("qwen3.5", 1, 1), ("qwen3.5", 2, 3), ("gemma4-e2b", 2, 2), ("gpt-oss", 1, 1)]
)
def test_lora_with_every_layer_recomputed(tmp_path, models, family, ranks, stage):
    output = compare_lora(tmp_path, models, family, ranks=ranks, stage=stage, gradient_checkpointing=True)
    assert ("fused blocks" in fast_line(output)) == (stage < 3)


def test_recurrent_blocks_are_packed_without_the_fast_paths(tmp_path, models):
    assert fast_line(compare_lora(tmp_path, models, "qwen3.5", fast_paths=False)).split() == [
        "fast",
        "sequence",
        "packing",
    ]
