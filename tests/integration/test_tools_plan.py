"""`zeroloop plan`, checked against the ZeRO paper's arithmetic for models of published sizes."""

import re

import pytest
from support.cli import refused, zeroloop
from support.harness import flags
from transformers import BloomConfig, Qwen2Config

GIB = 2**30
H100_GIB = 79.6  # what a card sold as 80 GB has

# Qwen2.5's published sizes.
QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
QWEN_32B = {
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "num_hidden_layers": 64,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
}
QWEN_7B_PARAMETERS = 7_615_616_512

COLUMNS = ("gpu", "min_gpu", "host", "traffic", "micro_batch", "recomputed", "step", "run", "cost", "verdict")


def plan(folder, sizes, *arguments, **settings):
    Qwen2Config(vocab_size=152064, **sizes).save_pretrained(folder / "model")
    return zeroloop(folder, "plan", *arguments, *flags(model_name_or_path="model", **settings))


def read_table(outcome):
    """The printed table, by config and then by column."""
    table = {}
    for line in outcome.succeeded().output.splitlines():
        if line.startswith("zero"):
            name, *cells = re.split(r"\s{2,}", line)
            table[name] = dict(zip(COLUMNS, map(read_cell, cells), strict=True))
    return table


def read_cell(cell):
    """A number without its unit, or else the text."""
    return float(cell.split()[0].replace(",", "")) if cell[0].isdigit() else cell


def test_7b_full_on_two_80_gb_cards_needs_zero3(tmp_path):
    settings = {"finetuning_type": "full", "cutoff_len": 256, "global_batch_size": 2}
    outcome = plan(tmp_path, QWEN_7B, gpus=2, gpu_memory_gib=H100_GIB, **settings)
    table = read_table(outcome)
    assert [table[name]["verdict"] for name in ("zero1", "zero2", "zero3")] == ["too large", "too tight", "fits"]
    assert "Recommended: zero3," in outcome.output

    # A checkpoint holds three fp32 numbers for each parameter, and offload moves four to the host.
    assert f"{12 * QWEN_7B_PARAMETERS / GIB:.2f} GiB under every config" in outcome.output
    offloaded_gib = table["zero2_offload"]["host"] - table["zero2"]["host"]
    assert offloaded_gib == pytest.approx(16 * QWEN_7B_PARAMETERS / GIB, abs=0.1)
    # The ZeRO paper: stage 3 moves the bf16 weights three times, and a rank sends all but its own half.
    assert table["zero3"]["traffic"] == pytest.approx(3 * 2 * QWEN_7B_PARAMETERS / 2 / GIB, abs=0.1)


def test_32b_lora_fits_128_gb_of_unified_memory_where_offload_frees_nothing_and_zero3_adds_traffic(tmp_path):
    (tmp_path / "job.yaml").write_text("cutoff_len: 12288\ngradient_accumulation_steps: 8\nlora_dropout: 0.05\n")
    outcome = plan(tmp_path, QWEN_32B, "job.yaml", "--unified", nodes=2, gpu_memory_gib=128e9 / GIB, tflops=100)
    table = read_table(outcome)
    assert table["zero1"]["verdict"] == "fits"
    assert "Recommended: zero1," in outcome.output
    assert "of 16 rows of 12,288 tokens" in outcome.output

    total_gib = {name: row["min_gpu"] + row["host"] for name, row in table.items()}
    for stage in ("zero2", "zero3"):
        assert total_gib[f"{stage}_offload"] > total_gib[stage] - 0.3

    assert "ZeRO-3 only adds traffic" in outcome.output
    assert table["zero3"]["traffic"] > 100 * table["zero1"]["traffic"]


def test_on_unified_memory_it_leaves_the_host_its_tenth_and_moves_nothing_there(tmp_path):
    spark = {"gpu_memory_gib": 120, "global_batch_size": 16}
    table = read_table(plan(tmp_path, QWEN_32B, "--unified", row_tokens=8192, **spark))
    assert max(row["gpu"] for row in table.values()) < 0.9 * 120
    assert table["zero3_offload"] == table["zero3"]

    assert read_table(plan(tmp_path, QWEN_32B, row_tokens=65536, **spark))["zero1"]["verdict"] == "fits"
    assert "Nothing fits" in plan(tmp_path, QWEN_32B, "--unified", row_tokens=65536, **spark).output


def test_between_nodes_zero3_takes_the_larger_micro_batches_that_training_does(tmp_path):
    job = {"gpu_memory_gib": H100_GIB, "row_tokens": 2048, "global_batch_size": 32}
    one_node = read_table(plan(tmp_path, QWEN_7B, gpus=2, **job))["zero3"]
    two_nodes = read_table(plan(tmp_path, QWEN_7B, nodes=2, **job))["zero3"]
    assert (one_node["micro_batch"], two_nodes["micro_batch"]) == (8192, 16384)


def test_four_bit_weights_must_fit_one_gpu_even_on_zero3_since_they_load_whole(tmp_path):
    outcome = plan(tmp_path, QWEN_32B, quantization_bit=4, gpus=8, gpu_memory_gib=16)
    assert read_table(outcome)["zero3"]["min_gpu"] > 32.7e9 / 2 / GIB
    assert "Nothing fits" in outcome.output


def test_zero3_gathers_four_bit_weights_in_four_bits(tmp_path):
    """Two gathers of the other rank's half. The embeddings and the head stay in 16 bits."""
    embeddings = 2 * 152064 * QWEN_7B["hidden_size"]
    expected = (2 * embeddings + 0.5 * (QWEN_7B_PARAMETERS - embeddings)) / GIB
    settings = {"gpus": 2, "gpu_memory_gib": 80, "global_batch_size": 2, "quantization_bit": 4}
    assert read_table(plan(tmp_path, QWEN_7B, **settings))["zero3"]["traffic"] == pytest.approx(expected, rel=0.06)


def test_time_and_cost_follow_the_steps_and_the_price(tmp_path):
    settings = {"gpu_memory_gib": 140, "tflops": 100, "row_tokens": 256, "rows": 160_000, "price_per_hour": 3}
    row = read_table(plan(tmp_path, QWEN_7B, num_train_epochs=2, **settings))["zero1"]
    step_flops = 4 * QWEN_7B_PARAMETERS * 16 * 256  # LoRA takes about 4 FLOPs for each parameter and token
    assert row["step"] == pytest.approx(step_flops / (0.4 * 100e12), rel=0.1)
    assert row["run"] == pytest.approx(row["step"] * 20_000 / 3600, rel=0.01)
    assert row["cost"] == pytest.approx(3 * row["run"], rel=0.01)
    assert row["traffic"] == 0


def test_steps_are_counted_as_training_counts_them(tmp_path):
    # In floating point, 1.1 x 50 is a little more than 55.
    outcome = plan(tmp_path, QWEN_7B, gpu_memory_gib=80, rows=800, num_train_epochs=1.1)
    assert "55 of 16 rows" in outcome.succeeded().output


def test_what_cannot_work_is_never_recommended(tmp_path):
    outcome = plan(tmp_path, QWEN_7B, finetuning_type="full", gpu_memory_gib=24, host_memory_gib=64)
    assert read_table(outcome)["zero3_offload"]["verdict"] == "host too small"
    assert "Nothing fits" in outcome.output
    assert "zero2_offload" not in read_table(plan(tmp_path, QWEN_7B, optimizer_precision="bf16", gpu_memory_gib=24))


def test_eager_attentions_scores_are_counted(tmp_path):
    """BLOOM has no other attention. The same tokens cost more in one long row than in eight short ones."""
    layers = 24
    heads = 16
    BloomConfig(hidden_size=1024, n_layer=layers, n_head=heads).save_pretrained(tmp_path / "model")

    def peak_gib(row_tokens):
        settings = {"row_tokens": row_tokens, "micro_batch_tokens": 4096, "gradient_checkpointing": False}
        outcome = zeroloop(tmp_path, "plan", *flags(model_name_or_path="model", gpu_memory_gib=140, **settings))
        return read_table(outcome)["zero1"]["gpu"]

    more_scores = layers * heads * 4096 * (4096 - 512)
    # Each is saved in fp32 by the softmax, and in bf16 by the matmul with the values.
    assert peak_gib(4096) - peak_gib(512) == pytest.approx((4 + 2) * more_scores / GIB, rel=0.05)


def test_mistakes_are_refused(tmp_path):
    refused(plan(tmp_path, QWEN_7B), "--gpu_memory_gib")
    refused(plan(tmp_path, QWEN_7B, gpus=0), "--gpus")
    refused(plan(tmp_path, QWEN_7B, gpu_memory_gib=80, row_tokens=8, trained_tokens=9), "--row_tokens")
    refused(zeroloop(tmp_path, "plan", "--gpu_memory_gib", 80, "--model_name_or_path", tmp_path), "Cannot load")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"finetuning_type": "full"}, "cannot be trained"), ({"quantization_bit": 4}, "cannot be quantized again")],
)
def test_what_training_refuses_on_a_quantized_checkpoint_is_not_planned(tmp_path, settings, cause):
    sizes = QWEN_7B | {"quantization_config": {"quant_method": "fp8"}}
    outcome = plan(tmp_path, sizes, gpu_memory_gib=H100_GIB, **{"finetuning_type": "lora"} | settings)
    assert outcome.statuses == [2]
    assert cause in outcome.output
