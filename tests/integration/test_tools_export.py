"""`zeroloop export` writes the weights that final/ holds, and merges as PEFT does."""

import json
import resource
import shutil
import signal

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support.cli import logits, plain, refused, trained_run, zeroloop
from support.harness import ROOT, final_weights, write_ds_config
from support.images import tiny_model
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, BitsAndBytesConfig

from zeroloop.tools import export_shards
from zeroloop.tools.export_weights import quantize_and_dequantize

slow = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    return trained_run(tmp_path_factory.mktemp("lora"), models())


def saved_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def use_one_shard_per_layer():
    export_shards.SHARD_BYTES = 1


@pytest.mark.parametrize(
    ("architecture", "finetuning_type", "stage", "world_size"),
    [
        ("qwen2", "full", 3, 2),
        pytest.param("llama", "lora", 2, 2, marks=slow),
        pytest.param("llama", "lora", 3, 2, marks=slow),
        pytest.param("mixtral", "full", 1, 1, marks=slow),
        pytest.param("gpt2", "full", 2, 2, marks=slow),
    ],
)
def test_the_last_checkpoint_exports_to_what_final_holds(
    tmp_path, models, architecture, finetuning_type, stage, world_size
):
    base = models(architecture)
    ds_config = write_ds_config(tmp_path, stage)
    run = trained_run(tmp_path, base, world_size, finetuning_type=finetuning_type, deepspeed=ds_config)
    out = tmp_path / "out"
    zeroloop(run, "export", "checkpoint-2", out, before=use_one_shard_per_layer).succeeded()

    assert_close(saved_tensors(out), final_weights(run), rtol=0, atol=0)
    if finetuning_type == "lora":
        assert_close(logits(plain(base, out)), logits(plain(base, run / "final")), rtol=0, atol=0)
    else:
        assert_close(logits(plain(out)), logits(plain(run / "final")), rtol=0, atol=0)
        assert len(list(out.glob("*.safetensors"))) > 2


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen2", {"additional_target": "lm_head"}),
        ("llama", {"quantization_bit": 4}),
        pytest.param("qwen2", {"lora_target": "embed_tokens,q_proj"}, marks=slow),
        pytest.param("qwen2", {}, marks=slow),
        pytest.param("gpt2", {}, marks=slow),
        pytest.param("mixtral", {}, marks=slow),
    ],
)
def test_a_merged_model_computes_what_peft_does(tmp_path, models, architecture, settings):
    # With AVX-512, the reference is right only for rows that are whole blocks of 64.
    base = models(
        architecture, **{"hidden_size": 64, "intermediate_size": 64} if "quantization_bit" in settings else {}
    )
    run = trained_run(tmp_path, base, **settings)
    load_options = {}
    if "quantization_bit" in settings:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        load_options = {"quantization_config": nf4, "device_map": "cpu"}
    reference = plain(base, run / "final", **load_options)
    for module in reference.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel of bitsandbytes rounds to bf16
    assert not torch.allclose(logits(reference), logits(plain(base)), atol=0.01)

    for target, source in [("from-final", run), ("from-checkpoint", run / "checkpoint-2")]:
        zeroloop(tmp_path, "export", source, target, "--merge").succeeded()
        assert_close(logits(plain(tmp_path / target)), logits(reference), rtol=0, atol=2e-4)


def test_a_merge_rounds_rows_of_any_width_as_nf4_does():
    weight = torch.randn(128, 96, generator=torch.Generator().manual_seed(0))
    error = (quantize_and_dequantize(weight) - weight).norm() / weight.norm()
    assert error == pytest.approx(0.092, abs=0.005)  # NF4's error on normal values


@slow
@pytest.mark.parametrize("finetuning_type", ["lora", "full"])
def test_an_image_text_model_exports_with_its_processor(tmp_path, finetuning_type):
    base = tiny_model(tmp_path)
    settings = {"finetuning_type": finetuning_type, "image_max_pixels": 5000, "val_size": 1, "show_answers": 1}
    run = trained_run(tmp_path, base, **settings)
    if finetuning_type == "lora":
        base_model = AutoModelForImageTextToText.from_pretrained(base)
        expected = PeftModel.from_pretrained(base_model, run / "final").merge_and_unload()
    else:
        expected = AutoModelForImageTextToText.from_pretrained(run / "final")

    for target, source in [("from-final", run), ("from-checkpoint", run / "checkpoint-2")]:
        out = tmp_path / target
        zeroloop(tmp_path, "export", source, target, "--merge").succeeded()
        assert_close(AutoModelForImageTextToText.from_pretrained(out).state_dict(), expected.state_dict())
        assert AutoProcessor.from_pretrained(out).image_processor.size["longest_edge"] == 5000


def test_dtype_applies_to_the_files_and_the_config(tmp_path, run, models):
    out = tmp_path / "out"
    zeroloop(tmp_path, "export", run, "out", "--merge", "--dtype", "bf16").succeeded()
    expected = plain(models(), run / "final").merge_and_unload().bfloat16().state_dict()
    assert_close(saved_tensors(out), dict(expected))
    assert plain(out).dtype == torch.bfloat16
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1  # all files have the same permissions


def test_runs_latest_stands_for_the_run_and_a_merge_that_rounds_says_so(tmp_path, models):
    bf16_base = shutil.copytree(models(), tmp_path / "base")
    plain(models()).bfloat16().save_pretrained(bf16_base)
    trained_run(tmp_path, bf16_base)

    rounded = zeroloop(tmp_path, "export", "runs/latest", "a", "--merge").succeeded()
    assert "rounded to bfloat16" in rounded.output
    exact = zeroloop(tmp_path, "export", "runs/latest/checkpoint-1", "b", "--merge", "--dtype", "fp32").succeeded()
    assert "run/checkpoint-1" in exact.output
    assert "rounded" not in exact.output


def test_an_unfinished_run_exports_its_newest_checkpoint_with_its_template_and_its_edited_adapters(tmp_path, models):
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    run = trained_run(tmp_path, models(), chat_template="own.jinja")
    expected = final_weights(run)
    shutil.rmtree(run / "final")
    (tmp_path / "own.jinja").write_text("edited since")

    # The run's model_setup.py reads a setting that its user added in train.py.
    model_setup = run / "code" / "model_setup.py"
    edit = ("use_rslora=settings.use_rslora,", "use_rslora=settings.rank_stabilized,")
    model_setup.write_text(model_setup.read_text().replace(*edit))
    record = json.loads((run / "run.json").read_text())
    record["settings"]["rank_stabilized"] = True
    (run / "run.json").write_text(json.dumps(record))

    out = tmp_path / "out"
    zeroloop(run, "export", ".", out).succeeded()
    assert_close(saved_tensors(out), expected)
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert json.loads((out / "adapter_config.json").read_text())["use_rslora"]

    # The template travels with a checkpoint that is copied out of its run.
    (tmp_path / "own.jinja").unlink()
    copy = shutil.copytree(run / "checkpoint-1", tmp_path / "copy")
    zeroloop(tmp_path, "export", copy, "away", "--model_name_or_path", models()).succeeded()
    assert AutoTokenizer.from_pretrained(tmp_path / "away").chat_template == TEMPLATE


def test_a_checkpoint_whose_manifest_has_no_template_reads_the_file_and_says_so(tmp_path):
    old = shutil.copytree(ROOT / "tests" / "compat" / "format_v1", tmp_path / "old")
    record = json.loads((old / "run" / "run.json").read_text())
    record["settings"]["chat_template"] = "own.jinja"
    (old / "run" / "run.json").write_text(json.dumps(record))
    arguments = ("export", "run", "out", "--model_name_or_path", "model")
    refused(zeroloop(old, *arguments), "own.jinja", "--chat_template")

    (old / "own.jinja").write_text("{{ messages }}")
    assert "own.jinja is read again" in zeroloop(old, *arguments).succeeded().output
    assert AutoTokenizer.from_pretrained(old / "out").chat_template == "{{ messages }}"


@pytest.mark.parametrize(("command", "arguments"), [("export", ("out", "--merge")), ("generate", ("--prompt", "red"))])
def test_a_model_or_an_adapter_that_lacks_a_weight_is_refused(tmp_path, run, models, command, arguments):
    for intact, phrase in [(models(), "lack 1 weights"), (run / "final", "does not fit")]:
        copy = shutil.copytree(intact, tmp_path / intact.name)
        (file,) = copy.glob("*.safetensors")
        tensors = load_file(file)
        del tensors[next(iter(tensors))]
        save_file(tensors, file)
        refused(zeroloop(tmp_path, command, copy, *arguments, "--model_name_or_path", models()), phrase)


def test_a_damaged_adapter_is_named(tmp_path, run):
    copy = shutil.copytree(run / "final", tmp_path / "copy")
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        (copy / name).write_bytes(b"cut")
        refused(zeroloop(tmp_path, "export", "copy", "out"), "adapter in copy is damaged", name)
        shutil.copy(run / "final" / name, copy)

    weights_file = copy / "adapter_model.safetensors"
    weights_file.write_bytes(weights_file.read_bytes()[:-1])  # its header is intact
    refused(zeroloop(tmp_path, "generate", "copy", "--prompt", "red"), "adapter in copy is damaged: it has no readable")
    weights_file.unlink()
    refused(zeroloop(tmp_path, "export", "copy", "out"), "adapter in copy is damaged")


def test_an_adapter_in_pefts_pickle_format_is_read(tmp_path, run):
    copy = shutil.copytree(run / "final", tmp_path / "copy")
    torch.save(final_weights(run), copy / "adapter_model.bin")
    (copy / "adapter_model.safetensors").unlink()
    zeroloop(run.parent, "export", copy, tmp_path / "out").succeeded()
    assert_close(saved_tensors(tmp_path / "out"), final_weights(run), rtol=0, atol=0)


def test_a_checkpoint_outside_its_run_needs_its_own_base_model(tmp_path, run, models):
    shutil.copytree(run / "checkpoint-2", tmp_path / "copy")
    refused(zeroloop(tmp_path, "export", "copy", "out"), "--model_name_or_path")
    other_base = models(initializer_range=0.2)
    refused(zeroloop(tmp_path, "export", "copy", "out", "--model_name_or_path", other_base), "not the base model")
    zeroloop(tmp_path, "export", "copy", "out", "--model_name_or_path", models()).succeeded()
    assert_close(saved_tensors(tmp_path / "out"), final_weights(run))


def test_mistakes_are_refused_and_leave_nothing(tmp_path, run):
    def simulate_full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    refused(zeroloop(tmp_path, "export", run, run / "final"), "exists")
    refused(zeroloop(tmp_path, "export", run, "out", "--merge", before=simulate_full_disk), "Cannot write")
    refused(zeroloop(tmp_path, "export", "./no/such/run", "out"), "no/such/run")
    refused(zeroloop(tmp_path, "export", run / "checkpoint-9", "out"), "checkpoint-1, checkpoint-2, final")

    copy = shutil.copytree(run, tmp_path / "copy")
    shard = next(copy.glob("checkpoint-2/*optim_states.pt"))
    shard.write_bytes(shard.read_bytes()[:-8] + bytes(range(8)))
    refused(zeroloop(tmp_path, "export", copy / "checkpoint-2", "out"), shard.name, "checksum")

    (copy / "checkpoint-1" / "manifest.json").unlink()
    refused(zeroloop(tmp_path, "export", copy / "checkpoint-1", "out"), "manifest.json")

    for name in ("checkpoint-1", "checkpoint-2", "final"):
        shutil.rmtree(copy / name)
    refused(zeroloop(tmp_path, "export", copy, "out"), "no checkpoint")

    assert [path.name for path in tmp_path.iterdir()] == ["copy"]
