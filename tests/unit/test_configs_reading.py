"""How DeepSpeed configs and other trainers' recipes become settings, and which of them are refused."""

import json
import re
from dataclasses import dataclass

import pytest
from support.harness import ROOT

from zeroloop import config
from zeroloop.config import Settings, UserError, read_settings
from zeroloop.config.ds_config import read_ds_config

ADAMW = {"type": "AdamW", "params": {"lr": 1e-3}}
TRAINER_RECIPE = """
do_train: true
template: qwen
flash_attn: fa2
bf16: true
fp16: false
report_to: []
packing: false
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads settings from flags, a DeepSpeed config (a dict, or the file's text) and a recipe's text."""
    monkeypatch.chdir(tmp_path)

    def read(flags="", ds_config=None, recipe=None, settings_class=Settings):
        arguments = ["--model_name_or_path", "m", "--dataset", "d", *flags.split()]
        if ds_config is not None:
            text = ds_config if isinstance(ds_config, str) else json.dumps(ds_config)
            (tmp_path / "ds.json").write_text(text)
            arguments += ["--deepspeed", "ds.json"]
        if recipe is not None:
            (tmp_path / "recipe.yaml").write_text(recipe)
            arguments.insert(0, "recipe.yaml")
        return read_settings(settings_class, arguments)

    return read


def scheduler(scheduler_type="WarmupLR", **params):
    return {"scheduler": {"type": scheduler_type, "params": params}}


@pytest.mark.parametrize(
    ("flags", "ds_config", "expected"),
    [
        ("", {"train_batch_size": 32, "gradient_clipping": 0.5}, {"global_batch_size": 32, "max_grad_norm": 0.5}),
        ("--bf16", {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}, {"precision": "bf16"}),
        ("", {"bf16": {"enabled": False}, "fp16": {"enabled": False}}, {"precision": "fp32"}),
        ("", {"bfloat16": {"enabled": True}}, {"precision": "bf16"}),
        ("", '// mine\n{"train_batch_size": 8, # rows\n "fp16": {"enabled": true,},}', {"precision": "fp16"}),
        ("", '```json\n{"train_batch_size": 8.0, "gradient_clipping": 1.000}\n```\n', {"global_batch_size": 8}),
        ("", scheduler(warmup_max_lr=3e-4), {"learning_rate": 3e-4, "warmup_steps": 1000}),
        ("", scheduler("WarmupDecayLR"), {"learning_rate": 1e-3, "lr_scheduler_type": "linear"}),
        ("--learning_rate 5e-5", scheduler("WarmupDecayLR", warmup_max_lr="auto"), {"learning_rate": 5e-5}),
        ("", {"optimizer": ADAMW} | scheduler(warmup_max_lr=3e-4), {"learning_rate": 3e-4}),
        ("", {"optimizer": {"type": "Adam", "params": {"betas": ["auto", 0.95]}}}, {"adam_beta2": 0.95}),
    ],
)
def test_a_ds_config_overrides_the_defaults(read, flags, ds_config, expected):
    settings = read(flags, ds_config)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "ds_config", "message"),
    [
        # The config contradicts a setting that the user gave.
        ("--global_batch_size 8", {"train_batch_size": 32}, "global_batch_size is 8.*train_batch_size in ds.json.*32"),
        ("--fp16", {"bf16": {"enabled": True}}, "precision is fp16.*bf16.enabled"),
        ("--bf16", {"bf16": {"enabled": False}}, "precision is bf16.*bf16.enabled false"),
        ("--warmup_ratio 0.1", scheduler(warmup_num_steps=5), "warmup_ratio is 0.1.*warmup_num_steps"),
        ("--lr_scheduler_type cosine", scheduler(), "lr_scheduler_type is cosine.*WarmupLR"),
        ("--report_to none", {"wandb": {"enabled": True}}, "report_to is none.*wandb.enabled"),
        ("--learning_rate 1e-4", {"optimizer": ADAMW}, "learning_rate is 0.0001.*optimizer.params.lr.*0.001"),
        # A value is invalid.
        ("", {"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both fp16 and bf16"),
        ("", {"fp16": True}, "fp16 in ds.json is true. It takes a section"),
        ("", {"fp16": {"enabled": "false"}}, "fp16.enabled.*without quotes"),
        ("", {"train_batch_size": 2.5}, "train_batch_size in ds.json.*a whole number"),
        ("", {"train_batch_size": 0}, "train_batch_size in ds.json.*at least 1"),
        ("", {"gradient_clipping": [1]}, "gradient_clipping in ds.json.*a number"),
        ("", {"zero_optimization": {"offload_param": "cpu"}}, "offload_param.*a section"),
        ("", scheduler(warmup_type="cubic"), "warmup_type.*log or linear"),
        # A feature is not supported.
        ("", {"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel.*not supported"),
        ("", {"gradient_allreduce_op": "sum"}, "gradient_allreduce_op.*not supported"),
        ("", {"zero_optimization": {"zenflow": {}}}, "zero_optimization.zenflow.*ZenFlow"),
        ("", {"zero_optimization": {"zenflow": {"topk_ratio": "auto"}}}, "ZenFlow"),
        ("", {"zero_optimization": {"reflow": {}}}, "Reflow"),
        ("", {"zero_optimization": {"offload_optimizer": {"super_offload": True}}}, "SuperOffload"),
        ("", {"zero_optimization": {"zero_quantized_gradients": 1}}, "zero_quantized_gradients.*changes the result"),
        ("", {"compile": {"deepcompile": True}}, "DeepCompile"),
        (
            "",
            {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.3}}},
            "ratio in",
        ),
        ("", {"zero_optimization": {"stage": 2}, "gradient_predivide_factor": 4}, "predivide_factor.*Remove"),
        ("", {"sequence_parallel_size": 2}, "Ulysses"),
        ("", {"checkpoint": {"writer": {"type": "python", "decoupled": True}}}, "checkpoint.writer.*whole"),
        ("", {"datastates_ckpt": {"host_cache_size": 8}}, "DataStates"),
        ("", scheduler("OneCycle"), "OneCycle. Choose WarmupLR"),
        ("", {"optimizer": {"type": "Lamb"}}, '"Lamb". Choose Adam, AdamW or Muon'),
        ("", '{"train_batch_size": 1.024}', "train_batch_size in ds.json is 1.024, which is ambiguous"),
        ("", '{"scheduler": {"params": {"warmup_num_steps": 2.000}}}', "warmup_num_steps .* Write 2000"),
        ("", {"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}, "amsgrad.*not supported"),
        # The file cannot be parsed.
        ("", '{"train_batch_size": 8, "train_batch_size": 4}', "set twice"),
        ("", '{"train_batch_size": 8', "line 1: not valid JSON"),
        ("", "", "not valid JSON"),
    ],
)
def test_conflicts_and_invalid_values_are_refused_by_name(read, flags, ds_config, message):
    with pytest.raises(UserError, match=message):
        read(flags, ds_config)


def test_refused_options_may_be_written_out_as_off(read, capsys):
    zero = {"stage": 2, "zenflow": None, "zero_quantized_weights": False}
    off = {"compile": {"deepcompile": False}, "sequence_parallel_size": 1, "nebula": {"enabled": False}}
    settings = read(ds_config={"zero_optimization": zero, "checkpoint": {"writer": None}} | off)
    assert read_ds_config(settings.deepspeed)["zero_optimization"]["stage"] == 2
    assert capsys.readouterr().out == ""


def test_keys_that_deepspeed_would_ignore_get_one_notice(read, capsys):
    ds_config = {"gradient_checkpointing": True, "zero_optimisation": {"stage": 3}, "steps_per_print": 1}
    settings = read(ds_config=ds_config)
    assert capsys.readouterr().out == (
        "note: These keys in ds.json have no effect: gradient_checkpointing, zero_optimisation "
        "(did you mean zero_optimization?). Set gradient_checkpointing in the recipe.\n"
    )
    assert read_ds_config(settings.deepspeed) == {"steps_per_print": 1}


def test_a_batch_factor_in_a_ds_config_overrides_the_quick_starts_batch_size(tmp_path):
    ds_config_file = tmp_path / "ds.json"
    ds_config_file.write_text('{"gradient_accumulation_steps": 16}')
    quick_start = ROOT / "recipes" / "quickstart.yaml"
    settings = read_settings(Settings, ["--deepspeed", str(ds_config_file)], quick_start)
    assert settings.global_batch_size is None
    assert settings.gradient_accumulation_steps == 16


def test_the_default_output_dir_depends_on_the_scheduler_and_not_on_the_zero_stage(read):
    linear_warmup = read(ds_config=scheduler(warmup_type="linear"))
    log_warmup = read(ds_config=scheduler(warmup_type="log"))
    assert linear_warmup.output_dir != log_warmup.output_dir

    zero3 = read(ds_config={"zero_optimization": {"stage": 3}})
    assert zero3.output_dir == read().output_dir


def test_other_trainers_keys_are_translated_or_ignored(read, capsys):
    settings = read("--evaluation_strategy epoch", recipe=TRAINER_RECIPE)
    assert settings.precision == "bf16"
    assert settings.report_to == ()
    assert settings.eval_strategy == "epoch"
    assert re.findall(r"note: .*ignored: ([^.]*)", capsys.readouterr().out) == ["template, flash_attn"]


@pytest.mark.parametrize(
    ("flags", "precision"),
    [("--bf16 false", "auto"), ("--fp16 false", "bf16"), ("--fp16", "fp16"), ("--precision fp32", "fp32")],
)
def test_precision_flags_on_top_of_a_bf16_recipe(read, flags, precision):
    assert read(flags, recipe=TRAINER_RECIPE).precision == precision


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("packing: true", "packing in recipe.yaml is true, which zeroloop does not do"),
        ("optim: lion_8bit", "optim in recipe.yaml is lion_8bit"),
        ("double_quantization: false", "double_quantization.*make it true"),
        ("bf16: true\nfp16: true", "Both fp16 and bf16"),
        ("report_to: mlflow", "mlflow. It takes tensorboard, wandb"),
        ("load_best_model_at_end: true", "needs evaluations"),
    ],
)
def test_keys_that_would_change_the_result_are_refused(read, recipe, message):
    with pytest.raises(UserError, match=message):
        read(recipe=recipe)


def test_a_setting_of_your_own_may_have_the_name_of_a_foreign_key(read):
    @dataclass
    class OwnSettings(Settings):
        optim: str = config.setting("adamw", "The optimizer.")
        video_fps: int = config.setting(1, "Frames a second.")

    settings = read(recipe="optim: lion\nvideo_fps: 3", settings_class=OwnSettings)
    assert (settings.optim, settings.video_fps) == ("lion", 3)
