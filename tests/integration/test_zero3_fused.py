"""The fused layers under ZeRO-3: they equal a plain loop, and the weights are really sharded and released."""

import deepspeed
import pytest
import torch
from safetensors.torch import load_file
from support.families import FAMILIES
from support.harness import final_weights, logged, write_ds_config
from support.reference import plain_loop
from support.runs import BATCH, RATE, ROWS, Job, patch, stop_at
from transformers import BitsAndBytesConfig

import train

STEPS = 4
LAYERS = 5  # more than are ever gathered at once, and an odd number


def job_for(folder, model, **settings):
    return Job(folder, model, **{"max_steps": STEPS, "stage": 3, "ranks": 2, "weight_decay": 0.1} | settings)


def is_fused(output):
    (fast_line,) = (line for line in output.splitlines() if line.startswith("fast "))
    return "fused layers" in fast_line


def assert_follows_plain_loop(job, **reference):
    lora = {} if job.settings.get("finetuning_type", "lora") == "lora" else None
    losses, norms, trained = plain_loop(job.model, ROWS, STEPS, BATCH, RATE, lora=lora, decay=0.1, **reference)
    assert logged(job.out) == pytest.approx(losses, abs=1e-5)
    assert logged(job.out, "grad_norm") == pytest.approx(norms, rel=1e-4)
    trained.save_pretrained(job.folder / "expected")
    (expected,) = map(load_file, (job.folder / "expected").glob("*.safetensors"))
    torch.testing.assert_close(final_weights(job.out), expected, atol=2e-5, rtol=0)


def storage_bytes(tensors):
    """Views of one storage count once."""
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def check_weights_are_sharded(original, engine, *arguments):
    """Takes the place of train_step. Before each layer is gathered, it counts what this rank holds of the layers."""
    model = engine.module
    gatherer = model.fused.gatherer
    parameters = list(model.decoder.layers.parameters())
    whole_bytes = sum(parameter.ds_numel * parameter.element_size() for parameter in parameters)
    held_fractions = []

    def start_gather(index, start_gather=gatherer.start_gather):
        gathered = [weight.data for weight in model.fused.weights] + [parameter.data for parameter in parameters]
        held_fractions.append(storage_bytes(gathered) / whole_bytes)
        start_gather(index)

    gatherer.start_gather = start_gather
    loss = original(engine, *arguments)
    del gatherer.start_gather

    with_padding = 1.15
    assert 0 < max(held_fractions) < with_padding * 2 / LAYERS
    # The flat parameters' shards are no second copy, and the flat parameters themselves hold nothing.
    everything = list(model.parameters())
    model_bytes = sum(parameter.ds_numel * parameter.element_size() for parameter in model.model.parameters())
    shard_bytes = storage_bytes(parameter.ds_tensor for parameter in everything)
    assert shard_bytes < with_padding * model_bytes / model.dist.world_size
    assert storage_bytes(parameter.data for parameter in everything) <= 4
    print("checked the shards")
    return loss


@pytest.mark.parametrize(
    ("tuning", "settings"),
    [
        ("lora", {"micro_batch_tokens": 150, "eval_dataset": "rows.jsonl", "eval_steps": 2}),
        # No size divides by three.
        pytest.param("full", {"ranks": 3, "offload": True, "gradient_checkpointing": True}, marks=pytest.mark.slow),
    ],
)
def test_it_follows_a_plain_loop_with_two_layers_gathered(tmp_path, models, tuning, settings):
    job = job_for(tmp_path, models("qwen2", num_hidden_layers=LAYERS), finetuning_type=tuning, **settings)
    output = job.run(patch(train, "train_step", check_weights_are_sharded))
    assert is_fused(output)
    assert "checked the shards" in output
    assert_follows_plain_loop(job)


@pytest.mark.slow
@pytest.mark.parametrize("fast_paths", [True, False])
def test_four_bit_weights_are_sharded_too(tmp_path, models, fast_paths):
    model = models(hidden_size=64, intermediate_size=128, num_hidden_layers=LAYERS if fast_paths else 1)
    job = job_for(tmp_path, model, quantization_bit=4, fast_paths=fast_paths)
    hooks = [patch(train, "train_step", check_weights_are_sharded)] if fast_paths else []
    assert is_fused(job.run(*hooks)) == fast_paths
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    assert_follows_plain_loop(job, quantization_config=nf4)


@pytest.mark.slow
def test_it_resumes_from_and_into_other_layouts(tmp_path, models):
    job = job_for(tmp_path, models("qwen2"), finetuning_type="full")
    assert not is_fused(job.run(stop_at(1), fast_paths=False))
    assert is_fused(job.run(stop_at(2)))
    assert "Resuming" in job.run(stop_at(3), stage=1, ranks=1)
    assert "Resuming" in job.run(ranks=1, offload=True)
    assert_follows_plain_loop(job)


@pytest.mark.slow
def test_deepspeeds_own_gather_reads_and_writes_a_fused_layers_weight(tmp_path, models):
    def zero_a_weight(original, engine, step, *arguments):
        weight = engine.module.decoder.layers[0].mlp.up_proj.weight
        with torch.no_grad(), deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            torch.save(weight.data.clone(), f"before-{step}-{engine.global_rank}.pt")
            if step == 1:
                weight.zero_()
        return original(engine, step, *arguments)

    model = models()
    job = job_for(tmp_path, model, finetuning_type="full", max_steps=2)
    assert is_fused(job.run(patch(train, "train_step", zero_a_weight)))
    loaded = load_file(model / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert torch.equal(torch.load(tmp_path / "before-1-1.pt"), loaded)
    updated = torch.load(tmp_path / "before-2-1.pt")
    assert updated.abs().max() == pytest.approx(RATE, rel=0.01)  # the size of Adam's first step


@pytest.mark.slow
def test_hierarchical_partitioning_keeps_the_models_own_layers(tmp_path, models):
    config = write_ds_config(tmp_path, 3)
    own_config = tmp_path / "hpz.json"
    own_config.write_text(config.read_text().replace('"stage": 3', '"stage": 3, "zero_hpz_partition_size": 2'))
    output = job_for(tmp_path, models(), deepspeed=own_config, max_steps=1).run()
    assert not is_fused(output)
    assert "zero_hpz_partition_size is set" in output


def test_adapters_in_a_block_that_is_gathered_whole_train_although_its_input_is_frozen(tmp_path, models):
    """The first layer's delta net is such a block, where DeepSpeed's own hooks gather the layers."""
    model = models(**FAMILIES["qwen3.5"])
    unsharded = job_for(tmp_path / "unsharded", model, stage=1, ranks=1, max_steps=2)
    unsharded.run()
    sharded = job_for(tmp_path / "sharded", model, max_steps=2, fast_paths=False)
    sharded.run()
    assert logged(sharded.out, "grad_norm") == pytest.approx(logged(unsharded.out, "grad_norm"), rel=1e-4)
    torch.testing.assert_close(final_weights(sharded.out), final_weights(unsharded.out), atol=2e-5, rtol=0)
