"""16-bit runs on the CPU, against a plain loop with the same working weights and fp32 masters."""

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from safetensors.torch import load_file
from support.harness import conversations, final_weights, logged, run_train, write_ds_config, write_rows
from support.reference import plain_loop

import train
from zeroloop.checkpointing.saved import SavedCheckpoint

ROWS = conversations(9)


def short_run(folder, model, name="out", ranks=1, before=None, **settings):
    common = {"dataset": write_rows(folder / "rows.jsonl", ROWS), "finetuning_type": "full", "learning_rate": 1e-3}
    common |= {"max_steps": 4, "global_batch_size": 4, "logging_steps": 1, "micro_batch_tokens": 150}
    return run_train(folder, ranks, before, model_name_or_path=model, output_dir=name, **common | settings)


@pytest.mark.parametrize(("stage", "ranks"), [(1, 1), (1, 2), (2, 2), (3, 2)])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_follows_a_plain_loop(tmp_path, models, precision, dtype, stage, ranks):
    def allow_fp16(_):
        get_accelerator().is_fp16_supported = lambda: True

    config = write_ds_config(tmp_path, stage, fp16={"initial_scale_power": 8})
    outcome = short_run(tmp_path, models(), "out", ranks, allow_fp16, precision=precision, deepspeed=config)
    assert outcome.succeeded().output.count(f", {precision}\n") == 1
    losses, norms, _ = plain_loop(models(), ROWS, 4, 4, 1e-3, working=dtype)
    step = torch.finfo(dtype).eps
    assert logged(tmp_path / "out") == pytest.approx(losses, rel=step / 2)
    assert logged(tmp_path / "out", "grad_norm") == pytest.approx(norms, rel=4 * step)
    assert {each.dtype for each in final_weights(tmp_path / "out").values()} == {dtype}
    assert "CPU Virtual Memory" not in outcome.output
    assert "Warning" not in outcome.output


def test_rounding_in_a_deep_model_is_not_taken_for_another_architecture(tmp_path, models):
    deep = models(num_hidden_layers=64, hidden_size=64, initializer_range=0.35)
    output = short_run(tmp_path, deep, precision="bf16", max_steps=1, save_nothing=True).succeeded().output
    assert "fused layers" in output.split("without")[0]


def test_a_precision_that_the_device_lacks_falls_back(tmp_path, models):
    def refuse_fp16(_):
        get_accelerator().is_fp16_supported = lambda: False

    output = short_run(tmp_path, models(), before=refuse_fp16, precision="fp16").succeeded().output
    assert "This device has no fp16, so the run uses fp32" in output


@pytest.mark.parametrize(("state", "ranks"), [("bf16", 1), ("fp32", 1), ("fp32", 2)])
@pytest.mark.parametrize("spoilt", [1, 2])
def test_the_shortened_update_equals_deepspeeds_own(tmp_path, models, state, ranks, spoilt):
    """It must still clip, and still skip and count a step that is not finite on one rank."""

    def spoil(rank):
        loss, set_rate, steps = train.summed_loss, train.set_learning_rate, []
        train.set_learning_rate = lambda *given: steps.append(set_rate(*given))
        train.summed_loss = lambda *given: loss(*given) * (torch.inf if len(steps) == spoilt and not rank else 1)

    settings = {"precision": "bf16", "optimizer_precision": state, "max_grad_norm": 1e-7}  # clipped below Adam's eps
    for fast in (True, False):
        output = short_run(tmp_path, models(), str(fast), ranks, spoil, fast_paths=fast, save_steps=4, **settings)
        assert ("with bf16 optimizer state" in output.succeeded().output) == (state == "bf16")
        assert logged(tmp_path / str(fast), "skipped_steps") == [1] * (5 - spoilt)
    for field in ("loss", "grad_norm"):
        ours, theirs = (logged(tmp_path / str(fast), field) for fast in (True, False))
        assert ours.pop(spoilt - 1) is theirs.pop(spoilt - 1) is None
        assert ours == pytest.approx(theirs, rel=0.02 if field != "loss" else 0.002)

    # The whole update is smaller than any sensible tolerance on the weights, so compare the updates themselves.
    initial = load_file(models() / "model.safetensors")

    def update_and_momentum(fast):
        index = SavedCheckpoint(tmp_path / str(fast) / "checkpoint-4").index
        update = [(index.read(name) - initial[name].bfloat16()).flatten() for name in sorted(index.shapes)]
        momentum = [index.read(name, "exp_avg").flatten() for name in sorted(index.shapes)]
        return torch.cat(update), torch.cat(momentum)

    tolerance = 0.25 if state == "bf16" else 0.05  # bf16 master weights move in coarse steps; no update gives 1
    for ours, theirs in zip(update_and_momentum(True), update_and_momentum(False), strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_non_finite_steps_between_log_lines_stop_the_run_at_the_limit(tmp_path, models):
    def spoil(_):
        train.summed_loss = lambda output, batch: output.log_probs.sum() * torch.nan

    settings = {"precision": "bf16", "max_steps": 9, "logging_steps": 9, "max_skipped_steps": 3}
    assert "3 steps in a row, up to step 3" in short_run(tmp_path, models(), before=spoil, **settings).output
