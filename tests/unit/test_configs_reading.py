"""What DeepSpeed configs and other trainers' recipes mean as settings, and which are refused."""

import json
import re
from dataclasses import dataclass

import pytest
from support.harness import ROOT

from zeroloop import config
from zeroloop.config import Settings, UserError, read_settings
from zeroloop.config.ds_config import read_ds_config

ADAM = {"type": "AdamW", "params": {"lr": 1e-3}}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(flags="", ds=None, recipe=None, kind=Settings):
        words = ["--model_name_or_path", "m", "--dataset", "d", *flags.split()]
        if ds is not None:
            (tmp_path / "ds.json").write_text(ds if isinstance(ds, str) else json.dumps(ds))
            words += ["--deepspeed", "ds.json"]
        if recipe is not None:
            (tmp_path / "recipe.yaml").write_text(recipe)
            words.insert(0, "recipe.yaml")
        return read_settings(kind, words)

    return read


def warmup(kind="WarmupLR", **params):
    return {"scheduler": {"type": kind, "params": params}}


@pytest.mark.parametrize(
    ("flags", "ds", "expected"),
    [
        ("", {"train_batch_size": 32, "gradient_clipping": 0.5}, {"global_batch_size": 32, "max_grad_norm": 0.5}),
        ("--bf16", {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}, {"precision": "bf16"}),
        ("", {"bf16": {"enabled": False}, "fp16": {"enabled": False}}, {"precision": "fp32"}),
        ("", {"bfloat16": {"enabled": True}}, {"precision": "bf16"}),
        ("", '// mine\n{"train_batch_size": 8, # rows\n "fp16": {"enabled": true,},}', {"precision": "fp16"}),
        ("", warmup(warmup_max_lr=3e-4), {"learning_rate": 3e-4, "warmup_steps": 1000}),
        ("", warmup("WarmupDecayLR"), {"learning_rate": 1e-3, "lr_scheduler_type": "linear"}),
        ("--learning_rate 5e-5", warmup("WarmupDecayLR", warmup_max_lr="auto"), {"learning_rate": 5e-5}),
        ("", {"optimizer": ADAM} | warmup(warmup_max_lr=3e-4), {"learning_rate": 3e-4}),
        ("", {"optimizer": {"type": "Adam", "params": {"betas": ["auto", 0.95]}}}, {"adam_beta2": 0.95}),
    ],
)
def test_a_config_beats_the_defaults(read, flags, ds, expected):
    settings = read(flags, ds)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "ds", "words"),
    [
        ("--global_batch_size 8", {"train_batch_size": 32}, "global_batch_size is 8.*train_batch_size in ds.json.*32"),
        ("--fp16", {"bf16": {"enabled": True}}, "precision is fp16.*bf16.enabled"),
        ("--bf16", {"bf16": {"enabled": False}}, "precision is bf16.*bf16.enabled false"),
        ("--warmup_ratio 0.1", warmup(warmup_num_steps=5), "warmup_ratio is 0.1.*warmup_num_steps"),
        ("--lr_scheduler_type cosine", warmup(), "lr_scheduler_type is cosine.*WarmupLR"),
        ("--report_to none", {"wandb": {"enabled": True}}, "report_to is none.*wandb.enabled"),
        ("", {"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both fp16 and bf16"),
        ("", {"fp16": True}, "fp16 in ds.json is true. It takes a section"),
        ("", {"fp16": {"enabled": "false"}}, "fp16.enabled.*without quotes"),
        ("", {"train_batch_size": 2.5}, "train_batch_size in ds.json.*a whole number"),
        ("", {"train_batch_size": 0}, "train_batch_size in ds.json.*at least 1"),
        ("", {"gradient_clipping": [1]}, "gradient_clipping in ds.json.*a number"),
        ("", {"zero_optimization": {"offload_param": "cpu"}}, "offload_param.*a section"),
        ("", {"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel.*not supported"),
        ("", {"gradient_allreduce_op": "sum"}, "gradient_allreduce_op.*not supported"),
        ("", warmup("OneCycle"), "OneCycle. Choose WarmupLR"),
        ("", warmup(warmup_type="cubic"), "warmup_type.*log or linear"),
        ("", '{"train_batch_size": 8, "train_batch_size": 4}', "set twice"),
        ("", '{"train_batch_size": 8', "line 1: not valid JSON"),
        ("", "", "not valid JSON"),
        ("--learning_rate 1e-4", {"optimizer": ADAM}, "learning_rate is 0.0001.*optimizer.params.lr.*0.001"),
        ("", {"optimizer": {"type": "Lamb"}}, "Lamb. Choose Adam or AdamW"),
        ("", {"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}, "amsgrad.*not supported"),
    ],
)
def test_conflicts_and_faults_are_refused_by_name(read, flags, ds, words):
    with pytest.raises(UserError, match=words):
        read(flags, ds)


def test_keys_that_deepspeed_would_ignore_get_one_notice(read, capsys):
    settings = read(ds={"gradient_checkpointing": True, "zero_optimisation": {"stage": 3}, "steps_per_print": 1})
    assert capsys.readouterr().out == (
        "note: These keys in ds.json have no effect: gradient_checkpointing, zero_optimisation "
        "(did you mean zero_optimization?). Set gradient_checkpointing in the recipe.\n"
    )
    assert read_ds_config(settings.deepspeed) == {"steps_per_print": 1}


def test_a_config_s_batch_beats_the_quick_start_s(tmp_path):
    (tmp_path / "ds.json").write_text('{"gradient_accumulation_steps": 16}')
    settings = read_settings(Settings, ["--deepspeed", str(tmp_path / "ds.json")], ROOT / "recipes" / "quickstart.yaml")
    assert (settings.global_batch_size, settings.gradient_accumulation_steps) == (None, 16)


def test_a_scheduler_names_another_folder_and_a_stage_does_not(read):
    linear, log = (read(ds=warmup(warmup_type=kind)).output_dir for kind in ("linear", "log"))
    assert linear != log
    assert read(ds={"zero_optimization": {"stage": 3}}).output_dir == read().output_dir


def test_other_trainers_keys(read, capsys):
    recipe = "stage: sft\ntemplate: qwen\nddp_timeout: 9\nbf16: true\nfp16: false\nreport_to: []\npacking: false\n"
    settings = read("--evaluation_strategy epoch", recipe=recipe)
    assert (settings.precision, settings.report_to, settings.eval_strategy) == ("bf16", (), "epoch")
    assert re.findall(r"note: .*ignored: ([^.]*)", capsys.readouterr().out) == ["template, ddp_timeout"]
    flags = {"--bf16 false": "auto", "--fp16 false": "bf16", "--fp16": "fp16", "--precision fp32": "fp32"}
    assert {each: read(each, recipe=recipe).precision for each in flags} == flags


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("stage: dpo", "stage in recipe.yaml is dpo, which zeroloop does not do"),
        ("use_dora: true", "use_dora"),
        ("bf16: true\nfp16: true", "Both fp16 and bf16"),
        ("report_to: mlflow", "mlflow. It takes tensorboard, wandb"),
        ("load_best_model_at_end: true", "needs evaluations"),
    ],
)
def test_keys_that_would_change_the_result_are_refused(read, recipe, words):
    with pytest.raises(UserError, match=words):
        read(recipe=recipe)


def test_a_setting_of_your_own_keeps_its_name(read):
    @dataclass
    class Own(Settings):
        stage: str = config.setting("sft", "The method.")

    assert read(recipe="stage: dpo", kind=Own).stage == "dpo"
