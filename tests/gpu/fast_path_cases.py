"""Each fast path beside the plain one, in bf16. test_gpu.py runs a case as: fast_path_cases.py NAME FOLDER"""

import contextlib
import io
import os
import shutil
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import deepspeed
import torch
from support.harness import conversations, final_weights, flags, logged, save_tiny_model, write_ds_config, write_rows
from support.reference import plain_loop
from transformers import AutoModelForCausalLM

import model_setup
import train
from zeroloop.fast import cuda_graphs as graphs
from zeroloop.fast import decoder as fused
from zeroloop.fast import layer, setup
from zeroloop.memory import estimate as memory
from zeroloop.memory import search
from zeroloop.model import attention, device
from zeroloop.model.log_prob_model import LogProbModel

GPU = torch.cuda.is_available()
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.04}
STEPS, ROWS = 30, conversations(60)


class Result(NamedTuple):
    gradient: torch.Tensor  # of the first step, in the order of the names
    norms: torch.Tensor
    losses: torch.Tensor
    evaluations: torch.Tensor
    output: str
    replays: int


def run(name, **settings):
    """train.py in this process, with adapters that start away from zero so that both halves get a gradient."""
    gradients = defaultdict(float)
    replays = []
    build_engine = train.build_engine
    add_adapters = model_setup.add_adapters

    def adapters(*arguments):
        model = add_adapters(*arguments)
        for key, each in model.named_parameters():
            if "lora_B" in key:
                each.data.copy_(0.02 * torch.randn(each.shape))
            if each.requires_grad:  # so that a run in fp32 starts from the same numbers
                each.data.copy_(each.data.bfloat16())
        return model

    def watch(model, *arguments):
        engine = build_engine(model, *arguments)
        names = {parameter: key for key, parameter in model.model.named_parameters()}

        def record(views, gradient):
            if engine.global_steps == 0:
                for parameter, offset in views:
                    gradients[names[parameter]] += gradient.flatten()[offset : offset + parameter.numel()].float()

        for parameter in engine.parameters():
            if parameter.requires_grad and not model.sharded:
                parameter.register_hook(partial(record, model.flat_views.get(parameter, [(parameter, 0)])))
        return engine

    defaults = {"model_name_or_path": "model", "dataset": "rows.jsonl", "val_size": 6, "precision": "bf16"}
    defaults |= {"max_steps": STEPS, "global_batch_size": 8, "logging_steps": 1, "eval_steps": 10, "output_dir": name}
    fill = graphs.Graphs.fill
    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None  # it remembers the last run's group
    with (
        mock.patch.object(train, "build_engine", watch),
        mock.patch.object(model_setup, "add_adapters", adapters),
        mock.patch.object(graphs.Graphs, "fill", lambda *given: replays.append(1) or fill(*given)),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        train.main(flags(**defaults | settings))
    assert "cannot be captured" not in output.getvalue(), output.getvalue()
    gradient = torch.cat([gradients[key] for key in sorted(gradients)]).cpu() if gradients else None
    curves = (torch.tensor(logged(Path(name), field)) for field in ("grad_norm", "loss", "eval_loss"))
    return Result(gradient, *curves, output.getvalue(), len(replays))


def distance(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def agree(result, plain, other_split):
    """Within the noise between two plain runs that split their batches differently.

    Where a split happens to round alike, that noise is nil, and bf16's own step of 2^-8 stands in for it.
    """
    for field, floor in [("gradient", 2**-6), ("norms", 2**-6), ("losses", 2**-9), ("evaluations", 2**-9)]:
        if getattr(result, field) is not None:
            error, noise = (distance(getattr(each, field), getattr(plain, field)) for each in (result, other_split))
            print(f"{field}: {error:.1e} beside noise of {noise:.1e}")
            assert error <= max(3 * noise, floor), field


def compare(kind, graphed=True, changes=None, fast=None, **settings):
    save_tiny_model("model", kind, **SIZES | (changes or {}))
    AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16).save_pretrained("model")
    plain = run("plain", fast_paths=False, **settings)
    other_split = run("other", fast_paths=False, micro_batch_tokens=1, **settings)
    result = run("fast", **{"micro_batch_tokens": 300} | settings | (fast or {}))
    (line,) = (line for line in result.output.splitlines() if line.startswith("fast "))
    assert "fused layers" in line and ("kernels" in line) == GPU, result.output
    assert result.replays > 2 * STEPS if graphed and GPU else not result.replays, result.output
    assert plain.losses[-5:].mean() < plain.losses[:5].mean()
    agree(result, plain, other_split)
    # A split hardly changes where bf16 rounds, and fusing does. So fp32 decides whether it rounds any worse.
    exact = run("exact", fast_paths=False, **settings | {"precision": "fp32", "optimizer_precision": "fp32"})
    ours, *theirs = (distance(each.gradient, exact.gradient) for each in (result, plain, other_split))
    print(f"gradient from fp32: {ours:.1e} beside the plain path's {max(theirs):.1e}")
    assert ours <= 1.25 * max(theirs)
    assert {key: each.shape for key, each in final_weights(Path("fast")).items()} == {
        key: each.shape for key, each in final_weights(Path("plain")).items()
    }
    return plain, other_split


def lora_under_graphs_and_resume():
    plain, other_split = compare("qwen2", fast={"save_steps": 15})
    for fast_paths in (True, False):
        name = f"resumed-{fast_paths}"
        shutil.copytree("fast", name, ignore=shutil.ignore_patterns("final", "checkpoint-30"))
        agree(run(name, fast_paths=fast_paths)._replace(gradient=None), plain, other_split)


def full_under_graphs():
    compare("gemma3_text", finetuning_type="full", learning_rate=2e-4)


def full_on_stage_2():
    compare("qwen3", finetuning_type="full", learning_rate=2e-4, deepspeed=write_ds_config(Path(), 2))


def bf16_optimizer_state():
    with mock.patch.object(fused, "SEGMENT_ELEMENTS", 1000):
        compare("llama", finetuning_type="full", learning_rate=1e-3, optimizer_precision="bf16")


def four_bits():
    compare("llama", quantization_bit=4)


def recomputed_tiled_and_offloaded():
    plans = [
        memory.MemoryPlan(0, selective_recompute=True, recomputed_layers=4, offload_inputs=True, chunk_logits=2**15)
    ]
    with (
        mock.patch.object(search, "candidate_plans", lambda *_: iter(plans)),
        mock.patch.object(layer, "TILE_TOKENS", 64),
    ):
        compare("qwen2", False, {"num_hidden_layers": 4})


def long_rows():
    with mock.patch.object(attention, "LONG_SEQUENCE_TOKENS", 64), mock.patch.object(search, "AMPLE_TOKENS", 64):
        compare("llama", False, fast={"micro_batch_tokens": 1})


def edited_loss_and_disabled_adapter():
    forward, current = LogProbModel.forward, []

    def with_reference(self, batch):
        output = forward(self, batch)
        with torch.no_grad(), self.model.disable_adapter():
            frozen = forward(self, batch).log_probs
        return output._replace(router_loss=(output.log_probs - frozen).square().sum())

    def by_step(optimizer, step, run, set_rate=train.set_learning_rate):
        current[:] = [step]
        set_rate(optimizer, step, run)

    def summed_loss(output, batch):
        return -output.log_probs.sum() * (1 + 1 / current[0]) + output.router_loss

    with (
        mock.patch.object(LogProbModel, "forward", with_reference),
        mock.patch.multiple(train, set_learning_rate=by_step, summed_loss=summed_loss),
    ):
        compare("llama")


def dropout():
    save_tiny_model("model", "llama", **SIZES)
    # Nothing is learnt, and every step has the same row: only the masks can change the loss.
    still = run("still", lora_dropout=0.3, learning_rate=0, max_samples=1, val_size=0, max_steps=8)
    assert len(set(still.losses.tolist())) == 8
    assert (still.replays >= 8) == GPU
    # The same seed gives the same masks with and without graphs and kernels.
    settings = {"lora_dropout": 0.3, "micro_batch_tokens": 300}
    with (
        mock.patch.object(setup, "why_no_warm_up", lambda *_: "off"),
    ):
        eager = run("eager", **settings)
    agree(run("graphed", **settings), eager, eager)


def only_a_log_line_waits_for_the_gpu():
    save_tiny_model("model", "llama", **SIZES)

    def forbid_waiting(optimizer, step, run, set_rate=train.set_learning_rate):
        set_rate(optimizer, step, run)
        if GPU:  # the first steps are timed
            torch.cuda.set_sync_debug_mode("error" if 15 < step < STEPS else "default")

    with mock.patch.object(train, "set_learning_rate", forbid_waiting):
        result = run("ahead", logging_steps=STEPS, eval_steps=STEPS, lora_dropout=0.1, max_skipped_steps=99)
    assert len(result.losses) == 1
    assert ("CUDA graphs, step without host sync\n" in result.output) == GPU


def follow_plain_loop(kind, precision, configs):
    working, place = device.DTYPES[precision], "cuda" if GPU else "cpu"
    save_tiny_model("model", kind, **SIZES)
    expected = torch.tensor(plain_loop("model", ROWS, STEPS, 8, 2e-4, working=working, device_map=place)[0])
    for index, config in enumerate(configs):
        settings = {"finetuning_type": "full", "learning_rate": 2e-4, "val_size": 0, "deepspeed": config}
        error = distance(run(f"{precision}-{index}", precision=precision, **settings).losses, expected)
        print(f"{precision}, {config}: {error:.1e}")
        assert error < (1e-5 if precision == "fp32" else 2**-9), config


def stages_1_and_2_follow_a_plain_loop():
    follow_plain_loop("mistral", "bf16", [write_ds_config(Path(), 1), write_ds_config(Path(), 2, offload=True)])


def stage_3_follows_a_plain_loop():
    follow_plain_loop("mistral", "bf16", [write_ds_config(Path(), 3, offload) for offload in (False, True)])


def fp16_and_fp32_follow_a_plain_loop():
    small_scale = {"enabled": True, "initial_scale_power": 8}  # so that no step is skipped
    follow_plain_loop("qwen2", "fp16", [write_ds_config(Path(), stage, fp16=small_scale) for stage in (1, 3)])
    follow_plain_loop("qwen2", "fp32", [None])


def experts_follow_a_plain_loop():
    follow_plain_loop("mixtral", "bf16", [None])


CASES = [
    lora_under_graphs_and_resume,
    full_under_graphs,
    full_on_stage_2,
    bf16_optimizer_state,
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

if __name__ == "__main__":
    os.chdir(sys.argv[2])
    setup.WORTH_A_WARM_UP = 0
    write_rows(Path("rows.jsonl"), ROWS)
    globals()[sys.argv[1]]()
