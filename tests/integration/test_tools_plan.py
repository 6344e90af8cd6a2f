import re

import pytest
from support.cli import refused, zeroloop
from support.harness import flags
from transformers import Qwen2Config

GIB = 2**30
# The published sizes of Qwen2.5: hidden, MLP, layers, heads, key heads; and its count of parameters.
SIZES = {"7B": ((3584, 18944, 28, 28, 4), 7_615_616_512), "32B": ((5120, 27648, 64, 40, 8), 32_763_876_352)}
COLUMNS = ("gpu", "least", "host", "traffic", "tokens", "redone", "step", "run", "cost", "verdict")


def plan(folder, size, *arguments, **settings):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
    Qwen2Config(vocab_size=152064, **dict(zip(names, SIZES[size][0], strict=True))).save_pretrained(folder / size)
    return zeroloop(folder, "plan", *arguments, *flags(model_name_or_path=size, **settings))


def table(outcome):
    def read(cell):
        return float(cell.split()[0].replace(",", "")) if cell[0].isdigit() else cell

    rows = [re.split(r"\s{2,}", line) for line in outcome.succeeded().output.splitlines() if line.startswith("zero")]
    return {name: dict(zip(COLUMNS, map(read, cells), strict=True)) for name, *cells in rows}


def test_7b_full_on_two_80_gb_cards_needs_zero3(tmp_path):
    outcome = plan(
        tmp_path, "7B", finetuning_type="full", cutoff_len=256, global_batch_size=2, gpus=2, gpu_memory_gib=79.6
    )  # what an H100 sold as 80 GB has
    rows, count = table(outcome), SIZES["7B"][1]
    assert [rows[name]["verdict"] for name in ("zero1", "zero2", "zero3")] == ["too large", "too tight", "fits"]
    assert "Recommended: zero3," in outcome.output
    assert f"{12 * count / GIB:.2f} GiB under every config" in outcome.output
    # The ZeRO paper: stage 3 moves the weights three times, of which a rank sends all but its own half.
    assert rows["zero3"]["traffic"] == pytest.approx(3 * 2 * count / 2 / GIB, abs=0.1)
    assert rows["zero2_offload"]["host"] - rows["zero2"]["host"] == pytest.approx(16 * count / GIB, abs=0.1)


def test_32b_lora_fits_128_gb_of_unified_memory_where_offload_frees_nothing_and_zero3_adds_traffic(tmp_path):
    (tmp_path / "job.yaml").write_text("cutoff_len: 12288\ngradient_accumulation_steps: 8\nlora_dropout: 0.05\n")
    outcome = plan(tmp_path, "32B", "job.yaml", "--unified", nodes=2, gpu_memory_gib=128e9 / GIB, tflops=100)
    rows = table(outcome)
    assert rows["zero1"]["verdict"] == "fits" and "Recommended: zero1," in outcome.output
    assert "of 16 rows of 12,288 tokens" in outcome.output
    for stage in ("zero2", "zero3"):
        with_offload, without = (rows[name]["least"] + rows[name]["host"] for name in (f"{stage}_offload", stage))
        assert with_offload > without - 0.3
    assert "ZeRO-3 only adds traffic" in outcome.output
    assert rows["zero3"]["traffic"] > 100 * rows["zero1"]["traffic"] and rows["zero3"]["step"] > rows["zero1"]["step"]


def test_time_and_cost_follow_the_steps_and_the_price(tmp_path):
    settings = {"gpu_memory_gib": 140, "tflops": 100, "row_tokens": 256, "rows": 160_000, "price_per_hour": 3}
    row = table(plan(tmp_path, "7B", num_train_epochs=2, **settings))["zero1"]
    # LoRA takes about four operations for each weight and token.
    assert row["step"] == pytest.approx(4 * SIZES["7B"][1] * 16 * 256 / (0.4 * 100e12), rel=0.1)
    assert (row["run"], row["cost"]) == pytest.approx((row["step"] * 20_000 / 3600, 3 * row["run"]), rel=0.01)
    assert row["traffic"] == 0


def test_what_cannot_work_is_never_recommended(tmp_path):
    outcome = plan(tmp_path, "7B", finetuning_type="full", gpu_memory_gib=24, host_memory_gib=64)
    assert table(outcome)["zero3_offload"]["verdict"] == "host too small" and "Nothing fits" in outcome.output
    assert "zero3" not in table(plan(tmp_path, "7B", quantization_bit=4, gpu_memory_gib=24))


def test_mistakes_are_refused(tmp_path):
    refused(plan(tmp_path, "7B"), "--gpu_memory_gib")
    refused(plan(tmp_path, "7B", gpus=0), "--gpus")
    refused(plan(tmp_path, "7B", gpu_memory_gib=80, row_tokens=8, trained_tokens=9), "--row_tokens")
    refused(zeroloop(tmp_path, "plan", "--gpu_memory_gib", 80, "--model_name_or_path", tmp_path), "Cannot load")
