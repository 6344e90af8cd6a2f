"""Each fast path against the plain path, in bf16. test_fast_paths.py runs one case in a process of its own:

    PYTHONPATH=.:tests python tests/gpu/fast_path_cases.py NAME FOLDER

Without a GPU the same command is a rehearsal, with fused layers but no kernels and no CUDA graphs.
"""

import contextlib
import gc
import io
import math
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from support.harness import conversations, final_weights, flags, logged, save_tiny_model, write_ds_config, write_rows
from support.reference import plain_loop
from support.streaming import check_streamed_adam
from transformers import AutoModelForCausalLM

import model_setup
import train
from zeroloop.ds_internals.streamed_adam import STREAMED_CHUNK_ELEMENTS
from zeroloop.fast import decoder, layer, setup
from zeroloop.fast.graph_buckets import StaticPacking
from zeroloop.memory import estimate, search
from zeroloop.memory.device import configure_allocator
from zeroloop.model import attention, device
from zeroloop.model.log_prob_model import LogProbModel
from zeroloop.model.recomputation import MemoryPlan

HAS_GPU = torch.cuda.is_available()
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.04}
STEPS = 30
ROWS = conversations(60)
DEFAULT_SETTINGS = {
    "model_name_or_path": "model",
    "dataset": "rows.jsonl",
    "val_size": 6,
    "precision": "bf16",
    "max_steps": STEPS,
    "global_batch_size": 8,
    "logging_steps": 1,
    "eval_steps": 10,
}
# The relative error that is allowed even if two plain runs happen to round alike. One rounding in bf16 is 2**-8.
ERROR_FLOORS = {"gradient": 2**-6, "grad_norms": 2**-6, "losses": 2**-9, "eval_losses": 2**-9}

# The cases replace these by wrappers.
original_add_adapters = model_setup.add_adapters
original_build_engine = train.build_engine
original_set_learning_rate = train.set_learning_rate
original_fill = StaticPacking.fill
original_forward = LogProbModel.forward


class Result(NamedTuple):
    gradient: torch.Tensor | None  # of the first step, with the parameters sorted by name; None under ZeRO-3
    grad_norms: torch.Tensor
    losses: torch.Tensor
    eval_losses: torch.Tensor
    output: str
    replays: int  # micro-batches that went through CUDA graphs


def add_nonzero_adapters(*arguments):
    """LoRA's B starts at zero, which would leave A without a gradient in the first step."""
    model = original_add_adapters(*arguments)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(0.02 * torch.randn(parameter.shape))
        if parameter.requires_grad:  # rounded, so that a run in fp32 starts from the same numbers
            parameter.data.copy_(parameter.data.bfloat16())
    return model


def record_first_gradients(engine, model, gradients):
    """Hook the trained parameters, flat or not, to add the first step's gradients to `gradients` by name."""
    names = {parameter: name for name, parameter in model.model.named_parameters()}

    def record(views, gradient):
        if engine.global_steps == 0:
            for parameter, offset in views:
                gradients[names[parameter]] += gradient.flatten()[offset : offset + parameter.numel()].float()

    for parameter in engine.parameters():
        if parameter.requires_grad:
            views = model.flat_views.get(parameter, [(parameter, 0)])
            parameter.register_hook(partial(record, views))


def run(output_dir, **settings):
    """Run train.py in this process."""
    gradients = defaultdict(float)
    replays = 0

    def build_engine(model, *arguments):
        engine = original_build_engine(model, *arguments)
        if not model.sharded:
            record_first_gradients(engine, model, gradients)
        return engine

    def count_and_fill(*arguments):
        nonlocal replays
        replays += 1
        original_fill(*arguments)

    # DeepSpeed would otherwise remember the last run's process group.
    deepspeed.comm.comm.cdb = None
    deepspeed.utils.groups._WORLD_GROUP = None
    with (
        mock.patch.object(train, "build_engine", build_engine),
        mock.patch.object(model_setup, "add_adapters", add_nonzero_adapters),
        mock.patch.object(StaticPacking, "fill", count_and_fill),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
    ):
        train.main(flags(**DEFAULT_SETTINGS | settings, output_dir=output_dir))
    output = stdout.getvalue()
    assert "cannot be captured" not in output, output
    return Result(
        gradient=torch.cat([gradients[name] for name in sorted(gradients)]).cpu() if gradients else None,
        grad_norms=torch.tensor(logged(Path(output_dir), "grad_norm")),
        losses=torch.tensor(logged(Path(output_dir), "loss")),
        eval_losses=torch.tensor(logged(Path(output_dir), "eval_loss")),
        output=output,
        replays=replays,
    )


def relative_error(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def assert_within_noise(result, plain, other_split):
    """The noise is the difference between two plain runs that split their steps into different micro-batches."""
    for field, floor in ERROR_FLOORS.items():
        if getattr(result, field) is None:
            continue
        error = relative_error(getattr(result, field), getattr(plain, field))
        noise = relative_error(getattr(other_split, field), getattr(plain, field))
        print(f"{field}: {error:.1e} beside noise of {noise:.1e}")
        assert error <= max(3 * noise, floor), field


def saved_shapes(output_dir):
    return {name: weight.shape for name, weight in final_weights(Path(output_dir)).items()}


def compare_fast_with_plain(model_type, expect_graphs=True, config_changes=None, fast_settings=None, **settings):
    """Train with and without the fast paths. Returns the two plain runs."""
    save_tiny_model("model", model_type, **SIZES | (config_changes or {}))
    AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16).save_pretrained("model")
    plain = run("plain", fast_paths=False, **settings)
    other_split = run("other", fast_paths=False, micro_batch_tokens=1, **settings)
    fast = run("fast", **{"micro_batch_tokens": 300} | settings | (fast_settings or {}))

    (summary_line,) = (line for line in fast.output.splitlines() if line.startswith("fast "))
    assert "fused layers" in summary_line, fast.output
    assert ("kernels" in summary_line) == HAS_GPU, fast.output
    if expect_graphs and HAS_GPU:
        assert fast.replays > 2 * STEPS, fast.output
    else:
        assert fast.replays == 0, fast.output
    assert plain.losses[-5:].mean() < plain.losses[:5].mean()
    assert_within_noise(fast, plain, other_split)

    # Fusing changes where bf16 rounds, which another split hardly does. A run in fp32 shows whether it rounds worse.
    exact = run("exact", fast_paths=False, **settings | {"precision": "fp32", "optimizer_precision": "fp32"})
    fast_error = relative_error(fast.gradient, exact.gradient)
    plain_error = max(relative_error(result.gradient, exact.gradient) for result in (plain, other_split))
    print(f"gradient from fp32: {fast_error:.1e} beside the plain path's {plain_error:.1e}")
    assert fast_error <= 1.25 * plain_error
    assert saved_shapes("fast") == saved_shapes("plain")
    return plain, other_split


def lora_under_graphs_and_resume():
    plain, other_split = compare_fast_with_plain("qwen2", fast_settings={"save_steps": 15})
    for fast_paths in (True, False):
        output_dir = f"resumed-{fast_paths}"
        shutil.copytree("fast", output_dir, ignore=shutil.ignore_patterns("final", "checkpoint-30"))
        resumed = run(output_dir, fast_paths=fast_paths)
        assert_within_noise(resumed._replace(gradient=None), plain, other_split)  # it did not run the first step


def full_under_graphs():
    compare_fast_with_plain("gemma3_text", finetuning_type="full", learning_rate=2e-4)


def full_on_stage_2():
    compare_fast_with_plain("qwen3", finetuning_type="full", learning_rate=2e-4, deepspeed=write_ds_config(Path(), 2))


def compare_stage_3_with_stage_1(offload, **settings):
    """Five layers, so that gathering one overwrites another."""
    save_tiny_model("model", "qwen2", **SIZES, num_hidden_layers=5)
    settings["micro_batch_tokens"] = 300
    stage_1 = run("stage-1", **settings)
    other_split = run("other", **settings | {"micro_batch_tokens": 1})
    stage_3 = run("stage-3", deepspeed=write_ds_config(Path(), 3, offload), **settings)
    assert "fused layers" in stage_3.output.split("without")[0]
    assert (stage_3.replays > 2 * STEPS) == HAS_GPU, stage_3.output
    assert_within_noise(stage_3, stage_1, other_split)


def lora_on_stage_3_with_offload():
    compare_stage_3_with_stage_1(offload=True, lora_dropout=0.0)


def full_on_stage_3_recomputed():
    compare_stage_3_with_stage_1(offload=False, finetuning_type="full", learning_rate=2e-4, gradient_checkpointing=True)


def a_plan_that_runs_out_of_memory_is_replaced():
    """The estimate is made far too low, so the first plan meets the allocator's limit inside the layers."""
    save_tiny_model("model", "llama", **SIZES | {"intermediate_size": 8192, "num_hidden_layers": 8})
    settings = {"global_batch_size": 54, "max_steps": 3, "eval_steps": 3}
    expected = run("roomy", **settings)
    gc.collect()
    torch.cuda.empty_cache()
    budget_gib = torch.cuda.memory_reserved() / 2**30 + 1
    micro_batch_bytes = estimate.micro_batch_bytes
    with mock.patch.object(estimate, "micro_batch_bytes", lambda *arguments: micro_batch_bytes(*arguments) / 4):
        result = run("tight", max_memory_gib=budget_gib, **settings)
    assert ("ran out of memory" in result.output) == HAS_GPU, result.output
    torch.testing.assert_close(result.losses, expected.losses, atol=0, rtol=0.01)
    torch.testing.assert_close(result.grad_norms, expected.grad_norms, atol=0, rtol=0.03)


def bf16_optimizer_state():
    with mock.patch.object(decoder, "SEGMENT_ELEMENTS", 1000):  # one segment for each layer
        compare_fast_with_plain("llama", finetuning_type="full", learning_rate=1e-3, optimizer_precision="bf16")


def bf16_gradients_summed_in_place():
    with mock.patch.multiple(search, LARGE_MODEL_PARAMETERS=0, EFFICIENT_TOKENS=1):
        save_tiny_model("model", "qwen2", **SIZES)
        settings = {"finetuning_type": "full", "learning_rate": 1e-3, "optimizer_precision": "bf16"}
        plain = run("plain", fast_paths=False, **settings)
        other_split = run("other", fast_paths=False, micro_batch_tokens=1, **settings)
        with mock.patch.object(sys.modules[__name__], "record_first_gradients"):  # its hooks would see only a part
            fast = run("fast", micro_batch_tokens=300, **settings)
    assert fast.replays == 0, fast.output
    assert_within_noise(fast, plain, other_split)


def offloaded_tensors_are_pinned_at_their_own_size():
    configure_allocator(torch.device("cuda", 0), math.inf, train.Settings())
    values = torch.randn(2**23 + 1)
    reserved_by_torch = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    for _ in range(3):  # the same addresses come again, so they must have been unregistered
        pinned = get_accelerator().pin_memory(values)
        assert pinned.is_pinned()
        assert torch.equal(pinned.to("cuda", non_blocking=True).cpu(), values)
        assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) == reserved_by_torch
        del pinned


def streamed_adam_follows_torchs():
    configure_allocator(torch.device("cuda", 0), math.inf, train.Settings())
    check_streamed_adam(torch.optim.AdamW, torch.device("cuda", 0), elements=4 * STREAMED_CHUNK_ELEMENTS + 1001)


def four_bits():
    compare_fast_with_plain("llama", quantization_bit=4)


def recomputed_tiled_and_offloaded():
    plan = MemoryPlan(0, selective_recompute=True, recomputed_layers=4, offload_inputs=True, chunk_logits=2**15)
    with (
        mock.patch.object(search, "candidate_plans", lambda *_: iter([plan])),
        mock.patch.object(layer, "TILE_TOKENS", 64),
    ):
        compare_fast_with_plain("qwen2", expect_graphs=False, config_changes={"num_hidden_layers": 4})


def long_rows():
    with mock.patch.object(attention, "LONG_SEQUENCE_TOKENS", 64), mock.patch.object(search, "AMPLE_TOKENS", 64):
        compare_fast_with_plain("llama", expect_graphs=False, fast_settings={"micro_batch_tokens": 1})


def edited_loss_and_disabled_adapter():
    """A loss that changes with the step, and that needs a second forward pass with the adapters off, as DPO does."""
    current_step = None

    def forward_with_reference(self, batch, map_logits=None):
        output = original_forward(self, batch, map_logits)
        with torch.no_grad(), self.model.disable_adapter():
            reference_log_probs = original_forward(self, batch).log_probs
        return output._replace(router_loss=(output.log_probs - reference_log_probs).square().sum())

    def set_learning_rate(optimizer, step, training_run):
        nonlocal current_step
        current_step = step
        original_set_learning_rate(optimizer, step, training_run)

    def summed_loss(output, batch):
        return -output.log_probs.sum() * (1 + 1 / current_step) + output.router_loss

    with (
        mock.patch.object(LogProbModel, "forward", forward_with_reference),
        mock.patch.multiple(train, set_learning_rate=set_learning_rate, summed_loss=summed_loss),
    ):
        compare_fast_with_plain("llama")


def dropout():
    save_tiny_model("model", "llama", **SIZES)
    # The learning rate is 0 and every step has the same row, so only the dropout masks can change the loss.
    frozen = run("frozen", lora_dropout=0.3, learning_rate=0, max_samples=1, val_size=0, max_steps=8)
    assert len(set(frozen.losses.tolist())) == 8
    assert (frozen.replays >= 8) == HAS_GPU

    # The same seed gives the same masks with and without CUDA graphs and kernels.
    settings = {"lora_dropout": 0.3, "micro_batch_tokens": 300}
    with mock.patch.object(setup, "why_no_warm_up", lambda *_: "off"):
        eager = run("eager", **settings)
    assert_within_noise(run("graphed", **settings), eager, eager)


def only_a_log_line_waits_for_the_gpu():
    save_tiny_model("model", "llama", **SIZES)

    def forbid_host_syncs(optimizer, step, training_run):
        original_set_learning_rate(optimizer, step, training_run)
        if HAS_GPU:  # the first steps are timed and the last is logged, so those may sync
            torch.cuda.set_sync_debug_mode("error" if 15 < step < STEPS else "default")

    with mock.patch.object(train, "set_learning_rate", forbid_host_syncs):
        result = run("ahead", logging_steps=STEPS, eval_steps=STEPS, lora_dropout=0.1, max_skipped_steps=99)
    assert len(result.losses) == 1
    assert ("CUDA graphs, step without host sync\n" in result.output) == HAS_GPU


def compare_with_plain_loop(model_type, precision, ds_configs, tolerance=2**-9):
    """Full fine-tuning under each DeepSpeed config gives the losses of a plain PyTorch loop."""
    save_tiny_model("model", model_type, **SIZES)
    learning_rate = 2e-4
    dtype = device.DTYPES[precision]
    device_map = "cuda" if HAS_GPU else "cpu"
    expected_losses = plain_loop("model", ROWS, STEPS, 8, learning_rate, working=dtype, device_map=device_map)[0]
    settings = {"precision": precision, "finetuning_type": "full", "learning_rate": learning_rate, "val_size": 0}
    for index, ds_config in enumerate(ds_configs):
        result = run(f"{precision}-{index}", deepspeed=ds_config, **settings)
        error = relative_error(result.losses, torch.tensor(expected_losses))
        print(f"{precision}, {ds_config}: {error:.1e}")
        assert error < (1e-5 if precision == "fp32" else tolerance), ds_config


def stages_1_and_2_follow_a_plain_loop():
    compare_with_plain_loop("mistral", "bf16", [write_ds_config(Path(), 1), write_ds_config(Path(), 2, offload=True)])


def stage_3_follows_a_plain_loop():
    compare_with_plain_loop("mistral", "bf16", [write_ds_config(Path(), 3, offload) for offload in (False, True)])


def fp16_and_fp32_follow_a_plain_loop():
    small_scale = {"enabled": True, "initial_scale_power": 8}  # so that no step is skipped
    compare_with_plain_loop("qwen2", "fp16", [write_ds_config(Path(), stage, fp16=small_scale) for stage in (1, 3)])
    compare_with_plain_loop("qwen2", "fp32", [None])


def experts_follow_a_plain_loop():
    """Rounding sends some tokens to other experts: the plain loop in bf16 is itself 0.006 from the one in fp32."""
    compare_with_plain_loop("mixtral", "bf16", [None], tolerance=2**-8)


CASES = [
    lora_under_graphs_and_resume,
    full_under_graphs,
    full_on_stage_2,
    lora_on_stage_3_with_offload,
    full_on_stage_3_recomputed,
    a_plan_that_runs_out_of_memory_is_replaced,
    bf16_optimizer_state,
    bf16_gradients_summed_in_place,
    offloaded_tensors_are_pinned_at_their_own_size,
    streamed_adam_follows_torchs,
    four_bits,
    recomputed_tiled_and_offloaded,
    long_rows,
    edited_loss_and_disabled_adapter,
    dropout,
    only_a_log_line_waits_for_the_gpu,
    stages_1_and_2_follow_a_plain_loop,
    stage_3_follows_a_plain_loop,
    fp16_and_fp32_follow_a_plain_loop,
    experts_follow_a_plain_loop,
]


def run_in_own_process(module, name, folder, environment):
    command = [sys.executable, module.__file__, name, folder]
    return subprocess.run(command, env=environment, text=True, capture_output=True, timeout=900)


def run_named_case(cases):
    """The entry point of that process. Its command line gives the case's name and a folder."""
    case_name, folder = sys.argv[1:]
    os.chdir(folder)
    setup.WORTH_A_WARM_UP = 0  # these runs are too short to get kernels and CUDA graphs otherwise
    write_rows(Path("rows.jsonl"), ROWS)
    cases[case_name]()


if __name__ == "__main__":
    run_named_case({case.__name__: case for case in CASES})
