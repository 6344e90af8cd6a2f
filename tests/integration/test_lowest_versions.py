"""The lowest Transformers, PEFT and Datasets that pyproject.toml allows train and save as the pinned ones do."""

import json
import re
import site
import sys
import venv
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version
from support import cli, harness, images, published, quantized, reference, runs
from support.launch import ROOT, Project

from zeroloop.tools.launch.install import read_requirements

PACKAGES = ("transformers", "peft", "datasets")
HUB_OF_LOWEST = "huggingface_hub<2"  # the one dependency that differs, which pip would be slow to work out


def lowest_versions():
    required, _ = read_requirements(ROOT, "start")
    lowest = {}
    for name in PACKAGES:
        (lowest[name],) = [bound.version for bound in Requirement(required[name]).specifier if bound.operator == ">="]
    return lowest


@pytest.mark.slow
def test_the_lowest_versions_train_like_a_plain_loop(tmp_path):
    """They go into an environment that borrows all other packages from this one. This file then runs there."""
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    project = Project(tmp_path / "project")
    pins = [f"{name}=={lowest}" for name, lowest in lowest_versions().items()]
    try:
        project.run(python, "-m", "pip", "install", "--quiet", "--no-deps", *pins, HUB_OF_LOWEST).ends()
        project.run(python, __file__, tmp_path, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}").ends()
    finally:
        project.kill_everything()


def check_full_tuning_of_a_text_model(folder):
    """Many published models have a temperature without do_sample, which Transformers up to 5.20 refuses to save."""
    model = harness.save_tiny_model(folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    rows = harness.conversations(6)
    harness.run_train(
        folder,
        model_name_or_path=model,
        dataset=harness.write_rows(folder / "rows.jsonl", rows),
        finetuning_type="full",
        deepspeed=harness.write_ds_config(folder, 3),
        max_steps=2,
        global_batch_size=3,
        learning_rate=1e-3,
        logging_steps=1,
        output_dir="out",
    ).succeeded()
    losses, _, _ = reference.plain_loop(model, rows, steps=2, batch=3, rate=1e-3)
    assert harness.logged(folder / "out") == pytest.approx(losses, abs=1e-5)
    assert json.loads((folder / "out/final/generation_config.json").read_text())["temperature"] == 0.6


def check_lora_on_fused_qwen2_5_vl(folder):
    """In Transformers 5.16, its rotary tables have an axis more."""
    model = images.tiny_model(folder, "qwen2_5_vl")
    rows = images.mixed_rows(folder)
    images.write_jsonl(folder / "rows.jsonl", rows)
    output = images.run(folder, model).succeeded().output
    assert re.search("^fast .*fused layers", output, re.MULTILINE), output
    inputs = [images.own_inputs(model, "qwen2_5_vl", row, folder) for row in rows]
    losses, _, _ = images.plain_loop(
        model, inputs, images.STEPS, images.BATCH, images.RATE, lora=True, tower=False, projector=False
    )
    assert harness.logged(folder / "out") == pytest.approx(losses, abs=1e-5)


def check_lora_on_a_mixture_published_in_4_bits(folder):
    """Reading it patches Transformers' loader, which differs between versions."""
    source = harness.save_tiny_model(folder / "model", **published.QWEN3_MOE)
    model = published.publish(source, folder, published.is_linear_in_transformers_4)
    job = runs.Job(folder, model, max_steps=2)
    job.run()
    losses, _, _ = reference.plain_loop(
        published.with_rounded_experts(folder), runs.ROWS, 2, runs.BATCH, runs.RATE, lora={}
    )
    assert harness.logged(job.out) == pytest.approx(losses, abs=2e-5)


def check_quantized_bases_train_and_merge(folder):
    """Transformers 5.16 crashes on FP8, loads MXFP4 in bf16 only, and would quantize an export again."""
    for save in (quantized.save_bitsandbytes, quantized.save_fp8_mixture, quantized.save_mxfp4):
        place = folder / save.__name__
        place.mkdir()
        save(partial(harness.save_tiny_model, place / "source"), place)
        *_, trained = reference.plain_loop(place / "plain", runs.ROWS, 2, runs.BATCH, runs.RATE, lora={})
        runs.Job(place, place / "quantized", max_steps=2).run()
        cli.zeroloop(place, "export", "out", "merged", "--merge").succeeded()
        merged = cli.plain(place / "merged")
        torch.testing.assert_close(cli.logits(merged), cli.logits(trained.eval()), atol=1e-3, rtol=0)


def check_adapters_that_peft_would_skip_are_refused(folder):
    """PEFT 0.21 would adapt none of GLM's dense and shared MLPs."""
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    job = runs.Job(folder, harness.save_tiny_model(folder / "model", "glm4_moe", **experts), max_steps=1)
    for lora_experts in (True, False):
        assert re.search("cannot adapt .*shared_experts.gate_proj.* PEFT 0.22", job.refused(lora_experts=lora_experts))
    assert "adapted  2 x q_proj, v_proj\n" in job.run(lora_target="q_proj,v_proj")


def check_gemma2_keeps_its_soft_cap(folder):
    """The cap is exaggerated, so that it moves the loss."""
    sizes = {"head_dim": 8, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}
    model = harness.save_tiny_model(folder / "model", "gemma2", **sizes)
    job = runs.Job(folder, model, max_steps=1, global_batch_size=len(runs.ROWS))
    job.run()
    rows = [reference.encode(harness.byte_tokenizer(), messages) for messages in runs.ROWS]
    expected = reference.mean_loss(cli.plain(model, attn_implementation="eager"), rows).item()
    assert harness.logged(job.out) == pytest.approx([expected], abs=1e-5)


if __name__ == "__main__":
    for name, lowest in lowest_versions().items():
        assert Version(version(name)) == Version(lowest), name
    checks = [
        check_full_tuning_of_a_text_model,
        check_lora_on_fused_qwen2_5_vl,
        check_lora_on_a_mixture_published_in_4_bits,
        check_quantized_bases_train_and_merge,
        check_gemma2_keeps_its_soft_cap,
        check_adapters_that_peft_would_skip_are_refused,
    ]
    for check in checks:
        check_folder = Path(sys.argv[1], check.__name__)
        check_folder.mkdir()
        check(check_folder)
