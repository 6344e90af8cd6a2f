"""Recipes: their limits, their secrets, their values, and what other trainers' keys mean in them."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import datasets
import huggingface_hub
import pytest
import transformers
import yaml
from support.harness import ROOT

from zeroloop.config import Settings, UserError, read_settings, setting
from zeroloop.config.foreign_key_tables import (
    ACCEPTED_VALUES,
    ALTERNATIVES,
    IGNORED_KEYS,
    NEAREST_SETTINGS,
    RENAMED_KEYS,
)
from zeroloop.config.foreign_keys import is_foreign_key
from zeroloop.config.messages import did_you_mean
from zeroloop.config.recipe import dump_recipe
from zeroloop.config.values import steps_between
from zeroloop.run.schedule import Schedule
from zeroloop.run.step_actions import StepPolicy

TOKEN = "hf_" + "aB3" * 11
ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 18)
)
PAST_A_LIMIT = {
    "flow.yaml": ("a: " + "[" * 100_000, "limit of 20 levels"),
    "block.yaml": ("".join(" " * depth + "a:\n" for depth in range(1000)), "limit of 20 levels"),
    "aliases.yaml": (ALIASES, "limit of 10,000 values"),
    "long-aliases.yaml": ("a: &a " + "x" * 10_000 + "\ndataset: [" + "*a, " * 1000 + "]", "1,048,576 characters"),
    "itself.yaml": ("dataset: &a [*a]", "limit of 20 levels"),
    "many.yaml": ("- a\n" * 200_000, "limit of 10,000 values"),
    "rows.yaml": ('{"text": "a"}\n' * 800_000, "limit of 1,048,576 bytes"),
    "deep.json": ('{"a":' * 600 + "1" + "}" * 600, "limit of 20 levels"),
    "deeper.json": ("[" * 100_000, "limit of 20 levels"),
    "commented.json": ("// mine\n" + '{"a":' * 5000, "limit of 20 levels"),
    "rows.json": ('{"text": "a"}\n' * 800_000, "limit of 1,048,576 bytes"),
}
READ_UNDER_A_MEMORY_CAP = """
import resource, sys
from zeroloop.config import Settings, UserError, read_settings
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
for name in sys.argv[1:]:
    try:
        read_settings(Settings, [name] if name.endswith(".yaml") else ["--deepspeed", name])
    except UserError as error:
        print(error)
"""


@dataclasses.dataclass
class TypedSettings(Settings):
    options: dict[str, Any] | None = setting(None, "A mapping.")  # noqa: RUF009
    arguments: Mapping[str, Any] | None = setting(None, "Another.")
    shares: tuple[float, ...] = setting((), "Numbers.", least=0)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(recipe, *flags):
        (tmp_path / "recipe.yaml").write_text(f"model_name_or_path: m\ndataset: d\n{recipe}\n")
        return read_settings(TypedSettings, ["recipe.yaml", *flags])

    return read


def test_files_past_a_limit_are_refused_under_a_cap_on_memory(tmp_path):
    for name, (content, _) in PAST_A_LIMIT.items():
        (tmp_path / name).write_text(content)
    command = [sys.executable, "-c", READ_UNDER_A_MEMORY_CAP, *(str(tmp_path / name) for name in PAST_A_LIMIT)]
    errors = subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).splitlines()
    for error, (name, (_, limit)) in zip(errors, PAST_A_LIMIT.items(), strict=True):
        assert name in error
        assert limit in error


def test_an_alias_within_the_limits_works(read):
    assert read("save_steps: &often 7\neval_steps: *often").eval_steps == 7


@pytest.mark.parametrize("secret", [TOKEN, "s3cr3tw0rd"])
@pytest.mark.parametrize(
    "recipe",
    [
        'hf_hub_token: "SECRET',
        "hf_hub_token: SECRET: x",
        "hf_hub_token: *SECRET",
        "hf_hub_token: &SECRET a\nseed: &SECRET 1",
        "hf_hub_token: !SECRET!a b",
        "options: {a: !SECRET b}",
        "\thf_hub_token: SECRET",
        "hf_hub_token: SECRET\x01",
        "hf_hub_token:SECRET\nseed: 1",
        "hf_hub_token=SECRET: 1",
        "seed: 1\n  hf_hub_token:SECRET",
        "seed:\n  swanlab_api_key: SECRET",
        "packing:\n  hub_token: SECRET",
        "hub_token: SECRET",
    ],
)
def test_no_error_shows_a_secret(read, capsys, recipe, secret):
    with pytest.raises(UserError, match=r"recipe\.yaml") as caught:
        read(recipe.replace("SECRET", secret))
    assert secret[-8:].lower() not in (str(caught.value) + capsys.readouterr().out).lower()


@pytest.mark.parametrize("start", ["--deepspeed", "--adapter_name_or_path", "--model_name_or_path", "recipe.yaml", ""])
def test_no_error_shows_a_url_that_was_given_for_a_file(start):
    with pytest.raises(UserError) as caught:
        read_settings(Settings, [*start.split(), "https://me:s3cr3t@localhost/s3cr3t/a.json"])
    assert "s3cr3t" not in str(caught.value)


def test_a_token_does_not_become_part_of_the_value_above_it(read):
    with pytest.raises(UserError, match="line 3: run_name runs on into an indented line with a token"):
        read(f"run_name: first\n  hf_hub_token:{TOKEN}")


def test_a_yaml_error_names_its_line(read):
    with pytest.raises(UserError, match="mapping values are not allowed here at line 3, column 8"):
        read("seed: 1: 2")


def test_a_no_break_space_is_named(read):
    with pytest.raises(UserError, match="line 3 has a no-break space"):
        read("seed:\xa01\nmax_steps: 2")


def test_a_recipe_may_stand_in_a_code_fence(read, tmp_path):
    (tmp_path / "pasted.yaml").write_text("\n```yaml\nmodel_name_or_path: m\ndataset: d\n```\n")
    assert read_settings(TypedSettings, ["pasted.yaml"]) == read("")


@pytest.mark.parametrize(
    "line",
    [
        "max_steps: 2.000",
        "cutoff_len: 4,096",
        "save_steps: 1.500",
        "val_size: 1.000",
        "options: {num_decay_steps: 2.000}",
        """options: '{"num_decay_steps": 2.000}'""",
    ],
)
def test_a_count_that_may_have_a_thousands_separator_is_refused(read, line):
    with pytest.raises(UserError, match=r"ambiguous\. Write \d{4},"):
        read(line)


def test_other_ways_to_write_a_number_work(read):
    settings = read("max_steps: 2e3\ncutoff_len: 8.0\nmax_grad_norm: 1.000\nval_size: 0.100")
    assert (settings.max_steps, settings.cutoff_len, settings.max_grad_norm, settings.val_size) == (2000, 8, 1, 0.1)


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        ("lerning_rate", "learning_rate"),
        ("learningrate", "learning_rate"),
        ("lora_rnak", "lora_rank"),
        ("grad_norm", "max_grad_norm"),
        ("epochs", "num_train_epochs"),
        ("use_lora", "finetuning_type"),
        *((key, None) for key in ("use_magic", "hub_owner", "image_column", "eval_total_limit", "dataset_test_split")),
    ],
)
def test_a_suggestion_is_near_or_absent(read, key, suggestion):
    with pytest.raises(UserError, match="Unknown setting") as caught:
        read(f"{key}: 1")
    assert re.findall(r"Did you mean (\w+)", str(caught.value)) == ([suggestion] if suggestion else [])


def test_a_shared_folder_does_not_make_two_files_alike():
    assert did_you_mean("a/folder", ["a/folder"]) == ""
    assert did_you_mean("/a/long/shared/folder/train.csv", ["/a/long/shared/folder/notes.md"]) == ""


def test_mappings_and_lists_are_yaml_in_a_recipe_and_json_in_a_flag(read):
    options = {"lr": 1e-6, "think": False, "word": "false", "id": "3e4", "day": "2026-01-31", "docs": [{"n": 1}]}
    written = "{lr: 1e-6, think: false, word: 'false', id: '3e4', day: 2026-01-31, docs: [n: 1]}"
    from_recipe = read(f"options: {written}\narguments: {written}\nshares: [0.8, 2]")
    from_flags = read("", "--options", json.dumps(options), "--arguments", json.dumps(options), "--shares", "[0.8, 2]")
    saved_again = read(dump_recipe({"options": options, "arguments": options, "shares": [0.8, 2.0]}))
    for settings in (from_recipe, from_flags, saved_again):
        assert (settings.options, settings.arguments, settings.shares) == (options, options, (0.8, 2.0))
        assert list(settings.options) == list(options)
    assert read("shares: 0.8,2").shares == (0.8, 2.0)
    assert read("", "--lora_target", '["a,b", "c"]').lora_target == ("a,b", "c")
    assert read("", "--dataset", "[12].csv,[ab]").dataset == ("[12].csv", "[ab]")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("options: a=1", "takes a mapping, which in a flag is JSON"),
        ("options: {a: 1, a: 2}", "a key twice"),
        ("options: '" + "[" * 5000 + "'", "limit of 20 levels"),
        ("shares: [a]", "a list of numbers"),
        ("shares: [-1]", "at least 0"),
        ("save_steps: 2.5", "a whole number, or a fraction"),
        ("save_steps: 0", "at least 1"),
    ],
)
def test_a_value_of_the_wrong_shape_is_refused(read, recipe, message):
    with pytest.raises(UserError, match=message):
        read(recipe)


def test_fractions_of_the_run_give_the_trainers_steps(read):
    settings = read("logging_steps: 0.01\neval_steps: 0.3\nsave_steps: 0.25")
    for total_steps in (1, 10, 37):
        state = transformers.TrainerState()
        state.compute_steps(settings, total_steps)
        assert steps_between(settings.logging_steps, total_steps) == state.logging_steps
        assert steps_between(settings.eval_steps, total_steps) == state.eval_steps

    policy = StepPolicy(settings, Schedule(1, 12, 12, 0), False, None)
    assert [step for step in range(1, 13) if policy.is_scheduled_save(step)] == [3, 6, 9, 12]


def test_a_fraction_in_warmup_steps_is_the_ratio(read):
    assert read("warmup_steps: 0.1") == read("warmup_ratio: 0.1")
    assert read("warmup_steps: 9", "--warmup_steps", "0.1") == read("warmup_ratio: 0.1")
    assert read("warmup_steps: 0.1", "--warmup_steps", "0") == read("")


@pytest.mark.parametrize(
    ("brought", "own"),
    [
        ("use_swanlab: false\nuse_muon: false\nuse_llama_pro: false\ninclude_num_input_tokens_seen: true", ""),
        ("double_quantization: true\nquantization_method: bnb\nvideo_min_pixels: 256\ngalore_rank: 16", ""),
        ("hub_token: null\neval_steps: null\nfsdp: []", ""),
        ("use_dora: null\nuse_rslora:\npush_to_hub: none\npure_bf16: null", ""),
        ("pure_bf16: true", "precision: bf16\noptimizer_precision: bf16"),
        ("disable_gradient_checkpointing: true", "gradient_checkpointing: false"),
        ("train_from_scratch: true", "random_weights: true"),
    ],
)
def test_a_brought_key_means_what_it_meant(read, brought, own):
    assert read(brought) == read(own)


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "adamw_bnb_8bit"])
def test_a_compact_adamw_runs_as_adamw_with_a_notice(read, capsys, optim):
    assert read(f"optim: {optim}") == read("")
    assert re.search("runs as plain AdamW.*optimizer_precision", capsys.readouterr().out)


def test_every_key_of_the_trainer_is_known_and_its_default_is_accepted(read):
    own_names = {field.name for field in dataclasses.fields(Settings)}
    for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments):
        if field.name in own_names:
            continue
        assert is_foreign_key(field.name), field.name
        if field.name != "do_train" and field.default is not dataclasses.MISSING:
            read(yaml.safe_dump({field.name: field.default}))


def test_no_setting_is_also_a_foreign_key():
    own_names = {field.name for field in dataclasses.fields(Settings)}
    assert [name for name in own_names if is_foreign_key(name) or name in NEAREST_SETTINGS] == []
    assert {*RENAMED_KEYS.values(), *NEAREST_SETTINGS.values()} <= own_names
    assert not {*IGNORED_KEYS} & {*ACCEPTED_VALUES}
    assert {*ALTERNATIVES} <= {*ACCEPTED_VALUES}


def test_the_keys_that_llama_factorys_web_page_writes_are_accepted(read):
    unused = "use_unsloth enable_liger_kernel packing neat_packing resize_vocab use_llama_pro use_galore use_apollo"
    unused += " use_badam use_swanlab fp16 pure_bf16 create_new_adapter use_rslora use_dora pissa_init pissa_convert"
    unset = "cache_dir rope_scaling neftune_noise_alpha loraplus_lr_ratio additional_target"
    page = dict.fromkeys(unused.split(), False) | dict.fromkeys(unset.split())
    page |= {"stage": "sft", "do_train": True, "template": "qwen3", "flash_attn": "auto", "optim": "adamw_torch"}
    page |= {"report_to": "none", "include_num_input_tokens_seen": True, "video_max_pixels": 65536}
    own = "enable_thinking: true\nddp_timeout: 180000000\nmax_samples: 100000\n"
    assert read(yaml.safe_dump(page) + own + "bf16: true") == read(own + "precision: bf16")


def test_another_stage_is_named_before_its_options(read):
    with pytest.raises(UserError, match=r"stage .* is 'dpo'"):
        read("stage: dpo\npref_beta: 0.1")


@pytest.mark.parametrize(
    ("recipe", "named", "not_named"),
    [
        ("stage: pt\ncutoff_len: 64", "stage", "cutoff_len"),
        ("compute_accuracy: true", "compute_accuracy", "stage"),
        ("resize_vocab: true", "resize_vocab", "add_special_tokens"),
        ("resize_vocab: true\nadd_special_tokens: <a>", "add_special_tokens", "resize_vocab"),
        ("resize_vocab: true\nfinetuning_type: full\npush_to_hub: false", "learning_rate", "resize_vocab"),
        ("push_to_hub: false\nval_size: 2", "val_size", "hub_private_repo"),
    ],
)
def test_a_meaning_that_differs_is_named_where_it_matters(read, capsys, recipe, named, not_named):
    read(f"do_train: true\n{recipe}")
    differences = differences_in(capsys.readouterr().out)
    assert named in differences
    assert not_named not in differences


def differences_in(output):
    return dict(re.findall(r"^  (\w+): (.*)", output, re.MULTILINE))


def test_a_brought_recipe_is_told_the_defaults_that_differ(read, capsys):
    read("val_size: 2")
    assert capsys.readouterr().out == ""

    read("do_train: true\nval_size: 2\nlora_rank: 4")
    differences = differences_in(capsys.readouterr().out)
    assert "lora_rank" not in differences
    trainer = transformers.TrainingArguments
    for name in ("learning_rate", "lr_scheduler_type", "per_device_train_batch_size", "logging_steps", "eval_strategy"):
        assert f"and {getattr(trainer, name)} there" in differences[name]


@pytest.mark.parametrize(("schedule", "differs"), [("constant", True), ("constant_with_warmup", False)])
def test_the_trainers_constant_schedule_has_no_warmup(read, capsys, schedule, differs):
    read(f"do_train: true\nwarmup_steps: 5\nlr_scheduler_type: {schedule}")
    assert ("lr_scheduler_type" in differences_in(capsys.readouterr().out)) == differs


def test_the_docs_table_has_every_difference_that_a_start_can_name():
    source = (ROOT / "zeroloop" / "config" / "differences.py").read_text()
    names = re.findall(r'"(\w+)"(?:\] =|: \()', source)
    table = (ROOT / "docs" / "configs.md").read_text().partition("### Where they differ")[2]
    assert len(names) > 10
    assert [name for name in names if f"\n| `{name}`" not in table] == []


def test_cache_dir_is_where_the_hubs_files_are_looked_for(read, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", huggingface_hub.constants.HF_HUB_CACHE)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", datasets.config.HF_DATASETS_CACHE)
    commit = "a" * 40
    snapshot = tmp_path / "downloads" / "models--owner--tiny" / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text('{"model_type": "llama", "vocab_size": 77}')

    assert read("cache_dir: downloads").output_dir == read("").output_dir
    config = transformers.AutoConfig.from_pretrained("owner/tiny", revision=commit, local_files_only=True)
    assert config.vocab_size == 77
    assert tmp_path / "downloads" == datasets.config.HF_DATASETS_CACHE
