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

from zeroloop.tools import export_weights as weights

slow = pytest.mark.slow


def tensors(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    return trained_run(tmp_path_factory.mktemp("lora"), models())


@pytest.mark.parametrize(
    ("kind", "method", "stage", "ranks"),
    [
        ("qwen2", "full", 3, 2),
        pytest.param("llama", "lora", 2, 2, marks=slow),
        pytest.param("llama", "lora", 3, 2, marks=slow),
        pytest.param("mixtral", "full", 1, 1, marks=slow),
        pytest.param("gpt2", "full", 2, 2, marks=slow),
    ],
)
def test_the_last_checkpoint_exports_to_what_final_holds(tmp_path, models, kind, method, stage, ranks):
    run = trained_run(tmp_path, models(kind), ranks, finetuning_type=method, deepspeed=write_ds_config(tmp_path, stage))
    small_shards = lambda: setattr(weights, "SHARD_BYTES", 1)  # noqa: E731
    zeroloop(run, "export", "checkpoint-2", tmp_path / "out", before=small_shards).succeeded()
    assert_close(tensors(tmp_path / "out"), final_weights(run), rtol=0, atol=0)
    opened = [
        plain(models(kind), each) if method == "lora" else plain(each) for each in (tmp_path / "out", run / "final")
    ]
    assert_close(*map(logits, opened), rtol=0, atol=0)
    assert method == "lora" or len(list((tmp_path / "out").glob("*.safetensors"))) > 2


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"additional_target": "lm_head"}),
        ("llama", {"quantization_bit": 4}),
        pytest.param("qwen2", {"lora_target": "embed_tokens,q_proj"}, marks=slow),
        pytest.param("qwen2", {}, marks=slow),
        pytest.param("gpt2", {}, marks=slow),
        pytest.param("mixtral", {}, marks=slow),
    ],
)
def test_a_merged_model_computes_what_peft_does(tmp_path, models, kind, settings):
    run, options = trained_run(tmp_path, models(kind), **settings), {}
    if "quantization_bit" in settings:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        options = {"quantization_config": nf4, "device_map": "cpu"}
    reference = plain(models(kind), run / "final", **options)
    for module in reference.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel of bitsandbytes rounds to bf16
    assert not torch.allclose(logits(reference), logits(plain(models(kind))), atol=0.01)
    for number, source in enumerate([run, run / "checkpoint-2"]):
        zeroloop(tmp_path, "export", source, number, "--merge").succeeded()
        assert_close(logits(plain(tmp_path / str(number))), logits(reference), rtol=0, atol=2e-4)


@slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_an_image_text_model_exports_with_its_processor(tmp_path, method):
    model = tiny_model(tmp_path)
    run = trained_run(tmp_path, model, finetuning_type=method, image_max_pixels=5000, val_size=1, show_answers=1)
    wanted = AutoModelForImageTextToText.from_pretrained(model if method == "lora" else run / "final")
    if method == "lora":
        wanted = PeftModel.from_pretrained(wanted, run / "final").merge_and_unload()
    for number, source in enumerate([run, run / "checkpoint-2"]):
        zeroloop(tmp_path, "export", source, number, "--merge").succeeded()
        out = tmp_path / str(number)
        assert_close(AutoModelForImageTextToText.from_pretrained(out).state_dict(), wanted.state_dict())
        assert AutoProcessor.from_pretrained(out).image_processor.size["longest_edge"] == 5000


def test_dtype_is_that_of_the_files_and_of_the_config(tmp_path, run, models):
    zeroloop(tmp_path, "export", run, "out", "--merge", "--dtype", "bf16").succeeded()
    wanted = plain(models(), run / "final").merge_and_unload().bfloat16().state_dict()
    assert_close(tensors(tmp_path / "out"), dict(wanted))
    assert plain(tmp_path / "out").dtype == torch.bfloat16
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1  # readable by the same people


def test_runs_latest_stands_for_the_run_and_a_merge_that_rounds_says_so(tmp_path, models):
    shutil.copytree(models(), tmp_path / "base")
    plain(models()).bfloat16().save_pretrained(tmp_path / "base")
    trained_run(tmp_path, tmp_path / "base")
    assert "rounded to bfloat16" in zeroloop(tmp_path, "export", "runs/latest", "a", "--merge").succeeded().output
    exact = zeroloop(tmp_path, "export", "runs/latest/checkpoint-1", "b", "--merge", "--dtype", "fp32").succeeded()
    assert "run/checkpoint-1" in exact.output and "rounded" not in exact.output


def test_an_unfinished_run_gives_its_newest_checkpoint_its_template_and_its_edited_adapters(tmp_path, models):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    (tmp_path / "own.jinja").write_text(template)
    run = trained_run(tmp_path, models(), chat_template="own.jinja")
    wanted = final_weights(run)
    shutil.rmtree(run / "final")
    (tmp_path / "own.jinja").write_text("edited since")
    code = run / "code" / "model_setup.py"
    code.write_text(code.read_text().replace("r=settings.lora_rank,", "r=settings.lora_rank, use_rslora=True,"))
    zeroloop(run, "export", ".", tmp_path / "out").succeeded()
    assert_close(tensors(tmp_path / "out"), wanted)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["use_rslora"]

    (tmp_path / "own.jinja").unlink()
    copy = shutil.copytree(run / "checkpoint-1", tmp_path / "copy")
    zeroloop(tmp_path, "export", copy, "away", "--model_name_or_path", models()).succeeded()
    assert AutoTokenizer.from_pretrained(tmp_path / "away").chat_template == template


def test_a_checkpoint_from_before_templates_were_kept_reads_the_file_and_says_so(tmp_path):
    old = shutil.copytree(ROOT / "tests" / "compat" / "format_v1", tmp_path / "old")
    record = json.loads((old / "run" / "run.json").read_text())
    record["settings"]["chat_template"] = "own.jinja"
    (old / "run" / "run.json").write_text(json.dumps(record))
    asked = "export", "run", "out", "--model_name_or_path", "model"
    refused(zeroloop(old, *asked), "own.jinja", "--chat_template")
    (old / "own.jinja").write_text("{{ messages }}")
    assert "own.jinja is read again" in zeroloop(old, *asked).succeeded().output
    assert AutoTokenizer.from_pretrained(old / "out").chat_template == "{{ messages }}"


@pytest.mark.parametrize("command", [("export", "out", "--merge"), ("generate", "--prompt", "red")])
def test_weights_that_a_model_or_an_adapter_lacks_are_never_made_up(tmp_path, run, models, command):
    for whole, words in [(models(), "lack 1 weights"), (run / "final", "does not fit")]:
        copy = shutil.copytree(whole, tmp_path / whole.name)
        (file,) = copy.glob("*.safetensors")
        save_file(dict(list(load_file(file).items())[1:]), file)
        refused(zeroloop(tmp_path, command[0], copy, *command[1:], "--model_name_or_path", models()), words)


def test_a_damaged_adapter_is_named(tmp_path, run):
    copy = shutil.copytree(run / "final", tmp_path / "copy")
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        (copy / name).write_bytes(b"cut")
        refused(zeroloop(tmp_path, "export", "copy", "out"), "adapter in copy is damaged")
        shutil.copy(run / "final" / name, copy)
    (copy / "adapter_model.safetensors").unlink()
    refused(zeroloop(tmp_path, "export", "copy", "out"), "adapter in copy is damaged")


def test_a_checkpoint_that_has_left_its_run_needs_its_own_base(tmp_path, run, models):
    shutil.copytree(run / "checkpoint-2", tmp_path / "copy")
    refused(zeroloop(tmp_path, "export", "copy", "out"), "--model_name_or_path")
    other = models(initializer_range=0.2)
    refused(zeroloop(tmp_path, "export", "copy", "out", "--model_name_or_path", other), "not the base model")
    zeroloop(tmp_path, "export", "copy", "out", "--model_name_or_path", models()).succeeded()
    assert_close(tensors(tmp_path / "out"), final_weights(run))


def test_mistakes_are_refused_and_leave_nothing(tmp_path, run):
    def full_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    refused(zeroloop(tmp_path, "export", run, run / "final"), "exists")
    refused(zeroloop(tmp_path, "export", run, "out", "--merge", before=full_disk), "Cannot write")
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
