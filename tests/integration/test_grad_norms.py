"""`grad_norms` against plain PyTorch, wherever DeepSpeed keeps the gradient."""

import json
import math
from pathlib import Path

import pytest
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from support import reference
from support.harness import logged, write_ds_config
from support.runs import BATCH, RATE, ROWS, Job, patch

from zeroloop.model.grad_norms import grad_norms

STEPS = 2  # the second would show what the first left behind
TOLERANCE = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.06}
FP16 = {"precision": "fp16"}
REFERENCE = {"reference_mode": True}


def allow_fp16(rank):
    get_accelerator().is_fp16_supported = lambda: True


def write_norms(original, engine):
    Path(f"norms-{engine.global_rank}-{engine.global_steps}.json").write_text(json.dumps(grad_norms(engine)))
    original(engine)


def plain_norms(monkeypatch, folder, lora):
    """For each step, each parameter's norm as the plain loop is about to clip it."""
    models, norms = [], []
    mean_loss, clip = reference.mean_loss, torch.nn.utils.clip_grad_norm_

    def note_and_clip(*arguments):
        norms.append(
            {name: each.grad.norm().item() for name, each in models[0].named_parameters() if each.requires_grad}
        )
        return clip(*arguments)

    with monkeypatch.context() as context:
        context.setattr(reference, "mean_loss", lambda model, rows: models.append(model) or mean_loss(model, rows))
        context.setattr(torch.nn.utils, "clip_grad_norm_", note_and_clip)
        reference.plain_loop(folder, ROWS, STEPS, BATCH, RATE, lora=lora)
    return norms


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("stage", "offload", "settings"),
    [
        (1, False, {"finetuning_type": "lora", "kind": "olmo3"}),  # with fused blocks, and the others with fused layers
        (1, False, {"precision": "bf16"}),
        (2, True, {}),
        (3, False, {}),
        slow(2, False, FP16),
        slow(2, False, REFERENCE),
        slow(3, True, {"fast_paths": False}),
        slow(1, False, {"precision": "bf16", "optimizer_precision": "bf16", "ranks": 1}),
        slow(1, False, FP16 | REFERENCE),
    ],
    ids=str,
)
def test_each_parameter_has_its_whole_norm(tmp_path, models, monkeypatch, stage, offload, settings):
    settings = {"finetuning_type": "full", "precision": "fp32", "ranks": 2} | settings
    folder = models(settings.pop("kind", "llama"), num_hidden_layers=1)
    config = write_ds_config(tmp_path, stage, offload, fp16={"initial_scale_power": 8}).replace(tmp_path / "ds.json")
    job = Job(tmp_path, folder, deepspeed=config, max_steps=STEPS, micro_batch_tokens=1, **settings)
    job.run(allow_fp16, patch(DeepSpeedEngine, "step", write_norms))

    lora = {} if settings["finetuning_type"] == "lora" else None
    for step, expected in enumerate(plain_norms(monkeypatch, folder, lora)):
        for rank in range(settings["ranks"]):
            norms = json.loads((tmp_path / f"norms-{rank}-{step}.json").read_text())
            assert norms == pytest.approx(expected, rel=TOLERANCE[settings["precision"]])
            # The step that follows saw the same gradient.
            assert math.hypot(*norms.values()) == pytest.approx(logged(job.out, "grad_norm")[step], rel=5e-3)
