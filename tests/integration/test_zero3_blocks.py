"""Fused blocks under ZeRO-3: they equal a plain loop, each layer is gathered once a pass, and the probe checks them."""

from collections import Counter
from contextvars import copy_context
from functools import partial

import pytest
import torch
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator, iter_params
from deepspeed.utils import z3_leaf_module
from safetensors.torch import load_file
from support import images
from support.equivalence import fast_line
from support.families import FAMILIES
from support.harness import final_weights, logged, write_ds_config
from support.reference import plain_loop
from support.runs import BATCH, RATE, ROWS, Job, patch, stop_at, try_on_the_cpu_too
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig

import model_setup
import train
from zeroloop.fast import layer_gather, linear, sharded_layers
from zeroloop.model.log_prob_model import LogProbModel

STEPS = 3
LAYERS = 5  # more than are ever gathered at once, and an odd number
SMOLLM3 = {"kind": "smollm3", "num_hidden_layers": LAYERS}
# With three layers, the first has left its slot by the time of the backward pass.
MIXTURE = FAMILIES["qwen3-moe"] | {"num_hidden_layers": 3}
slow = pytest.mark.slow


def job_for(folder, model, **settings):
    return Job(folder, model, **{"max_steps": STEPS, "stage": 3, "ranks": 2, "weight_decay": 0.1} | settings)


def has_blocks(output):
    return "linear layers" in fast_line(output) and "norms" in fast_line(output)


def assert_equals(out, losses, norms, trained):
    assert logged(out) == pytest.approx(losses, abs=1e-5)
    assert logged(out, "grad_norm") == pytest.approx(norms, rel=1e-4)
    trained.save_pretrained(out.parent / "expected")
    (expected,) = map(load_file, (out.parent / "expected").glob("*.safetensors"))
    torch.testing.assert_close(final_weights(out), expected, atol=2e-5, rtol=0)


def assert_follows_plain_loop(job, **reference):
    lora = {} if job.settings.get("finetuning_type", "lora") == "lora" else None
    assert_equals(job.out, *plain_loop(job.model, ROWS, STEPS, BATCH, RATE, lora=lora, decay=0.1, **reference))


def storage_bytes(tensors):
    """Views of one storage count once."""
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def check_gathers(original, engine, step, micro_batches, *arguments):
    """Takes the place of train_step. It counts the layers' gathers, and the memory that their weights ever occupy."""
    layers = engine.module.decoder.layers
    parameters = set(layers.parameters())
    whole_bytes = sum(parameter.ds_numel * parameter.element_size() for parameter in parameters)
    gathers = Counter()
    seen = []  # holding them stops the allocator from giving a later layer the same memory

    def all_gather(output, own_part):
        gathers[output.dtype] += 1
        own_all_gather(output, own_part)

    def fetch_sub_module(coordinator, module, forward):
        assert parameters.isdisjoint(iter_params(module, recurse=z3_leaf_module(module)))
        own_fetch(coordinator, module, forward)

    def note_weights(layer, *_):
        assert {parameter for parameter in parameters if parameter.numel()} == set(layer.parameters())
        seen.extend(parameter.data for parameter in layer.parameters())

    own_all_gather = layer_gather.all_gather
    own_fetch = PartitionedParameterCoordinator.fetch_sub_module
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(layer_gather, "all_gather", all_gather)
        monkeypatch.setattr(PartitionedParameterCoordinator, "fetch_sub_module", fetch_sub_module)
        hooks = [layer.self_attn.register_forward_pre_hook(partial(note_weights, layer)) for layer in layers]
        loss = original(engine, step, micro_batches, *arguments)
    for hook in hooks:
        hook.remove()

    # One for each layer, pass and dtype. The backward pass finds the last two layers still in their slots.
    dtypes = {parameter.dtype for parameter in parameters}
    assert gathers == dict.fromkeys(dtypes, len(micro_batches) * (2 * LAYERS - 2))
    with_padding = 1.15
    assert 0 < storage_bytes(seen) < with_padding * whole_bytes * 2 / LAYERS
    assert all(parameter.numel() == 0 and parameter.grad is None for parameter in parameters)
    shards = [parameter.ds_tensor for parameter in engine.module.parameters()]
    model_bytes = sum(weight.ds_numel * weight.element_size() for weight in engine.module.model.parameters())
    assert storage_bytes(shards) < with_padding * model_bytes / engine.world_size
    print("checked the gathers")
    return loss


CHECK_GATHERS = patch(train, "train_step", check_gathers)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (SMOLLM3, {"micro_batch_tokens": 150, "eval_dataset": "rows.jsonl", "eval_steps": 2}),
        (MIXTURE, {"finetuning_type": "full", "offload": True, "gradient_checkpointing": True}),
        pytest.param(SMOLLM3, {"finetuning_type": "full", "ranks": 3}, marks=slow),  # no size divides by three
        pytest.param(MIXTURE, {"gradient_checkpointing": True}, marks=slow),
    ],
)
def test_it_follows_a_plain_loop_with_one_gather_for_each_layer_and_pass(tmp_path, models, config, settings):
    job = job_for(tmp_path, models(**config | {"num_hidden_layers": LAYERS}), **settings)
    output = job.run(CHECK_GATHERS)
    assert has_blocks(output)
    assert "checked the gathers" in output
    assert_follows_plain_loop(job)


@slow
@pytest.mark.parametrize(
    ("config", "tuning"),
    [
        pytest.param(FAMILIES["gemma4-e2b"], "lora", id="shared-keys"),
        pytest.param({"kind": "mixtral", "num_hidden_layers": 3}, "full", id="router-loss"),
    ],
)
def test_gradients_that_bypass_a_layers_output(tmp_path, models, config, tuning):
    job = job_for(tmp_path, models(**config), finetuning_type=tuning, gradient_checkpointing=True)
    assert has_blocks(job.run())
    assert_follows_plain_loop(job)


@slow
def test_four_bits(tmp_path, models):
    job = job_for(tmp_path, models(**SMOLLM3, hidden_size=64, intermediate_size=128), quantization_bit=4)
    assert has_blocks(job.run(CHECK_GATHERS))
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    assert_follows_plain_loop(job, quantization_config=nf4)


@slow
@pytest.mark.parametrize(("kind", "tuning"), [("qwen3_vl", "full"), ("gemma4-e2b", "lora")])
def test_images_on_one_rank_only(tmp_path, kind, tuning):
    """Gemma 4 also reads its embeddings' weight without calling them, which the probe must gather."""
    model = images.tiny_model(tmp_path, kind)
    rows = images.mixed_rows(tmp_path)[:2]  # one has an image, and each rank gets one
    images.write_jsonl(tmp_path / "rows.jsonl", rows)
    is_full = tuning == "full"
    frozen = {"freeze_vision_tower": not is_full, "freeze_multi_modal_projector": not is_full}
    outcome = images.run(tmp_path, model, 2, 3, finetuning_type=tuning, max_steps=STEPS, **frozen).succeeded()
    assert has_blocks(outcome.output)
    inputs = [images.own_inputs(model, kind, row, tmp_path) for row in rows]
    expected = images.plain_loop(model, inputs, STEPS, images.BATCH, images.RATE, not is_full, is_full, is_full)
    assert_equals(tmp_path / "out", *expected)


@slow
def test_it_resumes_from_and_into_other_layouts(tmp_path, models):
    job = job_for(tmp_path, models(**MIXTURE), finetuning_type="full")
    assert not has_blocks(job.run(stop_at(1), fast_paths=False))
    assert has_blocks(job.run(stop_at(2)))
    assert "Resuming" in job.run(stage=1, ranks=1)
    assert_follows_plain_loop(job)


@slow
def test_a_layer_whose_whole_call_is_recomputed(tmp_path, models):
    """Earlier releases of Transformers checkpoint a layer's `__call__`, and later ones its `forward`."""

    def checkpoint_calls(original, model, plan):
        original(model, plan)
        layer_class = type(model.decoder.layers[0])
        layer_class.__call__ = lambda layer, *args, **kwargs: checkpoint(
            partial(copy_context().run, torch.nn.Module.__call__, layer, **kwargs), *args, use_reentrant=False
        )

    job = job_for(tmp_path, models(**SMOLLM3), gradient_checkpointing=False)
    assert has_blocks(job.run(patch(LogProbModel, "apply_plan", checkpoint_calls), CHECK_GATHERS))
    assert_follows_plain_loop(job)


@slow
def test_training_goes_on_after_a_trial_that_failed_in_mid_layer(tmp_path, models):
    def fail_once(original, weight, flat_grads):
        if flat_grads and not failures:  # the probe has no flat gradients
            failures.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 GiB")
        original(weight, flat_grads)

    failures = []
    job = job_for(tmp_path, models(**MIXTURE), finetuning_type="full", gradient_checkpointing=False)
    output = job.run(try_on_the_cpu_too, patch(sharded_layers, "move_grads_to_buffer", fail_once, ranks=[1]))
    assert "ran out of memory, so training takes up to" in output
    assert_follows_plain_loop(job)


@slow
def test_hierarchical_partitioning_keeps_deepspeeds_own_gathers(tmp_path, models):
    config = write_ds_config(tmp_path, 3)
    own_config = tmp_path / "hpz.json"
    own_config.write_text(config.read_text().replace('"stage": 3', '"stage": 3, "zero_hpz_partition_size": 2'))
    job = job_for(tmp_path, models(**FAMILIES["qwen3.5"]), deepspeed=own_config)
    assert "fused blocks (zero_hpz_partition_size is set)" in job.run()
    assert_follows_plain_loop(job)


def test_layers_that_share_a_weight_keep_deepspeeds_own_gathers(tmp_path, models):
    def share_a_norm(original, *arguments):
        model = original(*arguments)
        model.model.layers[1].input_layernorm.weight = model.model.layers[0].input_layernorm.weight
        return model

    job = job_for(tmp_path, models("smollm3"), ranks=1, max_steps=1)
    output = job.run(patch(model_setup, "load_model", share_a_norm))
    assert "fused blocks (on ZeRO-3 a layer must share no weight with the rest of the model)" in output
    assert not has_blocks(output)


# The probe


def test_the_probe_gathers_the_rows_of_added_tokens(tmp_path, models):
    """PEFT keeps them in a module that it never calls."""
    output = job_for(tmp_path, models("smollm3"), ranks=1, max_steps=1, add_special_tokens="<tool>").run()
    assert "sequence packing" in fast_line(output)
    assert has_blocks(output)


# These three mistakes are invisible to a forward pass with LoRA's B at zero.


def wrong_lora_scale(original, self, x, lora_hidden, lora_b):
    return original(self, x, 2 * lora_hidden, lora_b)


def wrong_gradient(original, *arguments, **options):
    output, backward_fn = original(*arguments, **options)
    return output, lambda grad_output: 2 * backward_fn(grad_output)


def failing_backward(original, *arguments, **options):
    def backward_fn(grad_output):
        raise RuntimeError("at 3:4:\nout of shared memory")

    return original(*arguments, **options)[0], backward_fn


MISTAKES = {
    "one rank": (patch(linear.FusedLinear, "forward", failing_backward, ranks=[1]), "out of shared memory"),
    "scale": (patch(linear.FusedLinear, "output_with_lora", wrong_lora_scale), "its layers give a different result"),
    "gradient": (patch(linear.FusedLinear, "forward", wrong_gradient), "its layers give different gradients"),
    "gather": (patch(layer_gather, "all_gather", lambda *_: None), "they gather other weights than DeepSpeed does"),
}


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("mistral", "scale"),
        ("smollm3", "gradient"),
        pytest.param("mistral", "gradient", marks=slow),
        pytest.param("smollm3", "scale", marks=slow),
        pytest.param("mistral", "one rank", marks=slow),
        pytest.param("smollm3", "one rank", marks=slow),
        pytest.param("mistral", "gather", marks=slow),
    ],
)
def test_the_probe_turns_off_wrong_fused_layers_and_blocks(tmp_path, models, kind, mistake):
    hook, reason = MISTAKES[mistake]
    job = job_for(tmp_path, models(kind, num_hidden_layers=3))
    output = job.run(hook)
    assert reason in output, output
    assert "fused" not in fast_line(output)
    assert_follows_plain_loop(job)
