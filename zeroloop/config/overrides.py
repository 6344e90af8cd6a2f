"""What a DeepSpeed config or an existing adapter says about the settings."""

import json
import os
from pathlib import Path
from typing import Any

from zeroloop.config.ds_config import ignored_keys, parse_ds_config, without_auto
from zeroloop.config.messages import UserError, did_you_mean, notice
from zeroloop.config.settings import Settings
from zeroloop.config.text import read_text

Stated = dict[str, tuple[str, Any]]  # for a setting: who states it, and the value as written there

# DeepSpeed's keys that are settings here. The loop, not the engine, forms the batches.
SETTING_OF_KEY = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}
SETTING_OF_ADAM = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
ADAM_KEYS = (*SETTING_OF_ADAM, "betas", "adam_w_mode", "torch_adam", "fused", "foreach", "set_grad_none")
ADAM_FIXED = {"bias_correction": True, "amsgrad": False}
SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
PLAIN_LORA = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "lora_bias", "layers_to_transform")


def stated_by_ds_config(settings: Settings) -> Stated:
    """Also fills `settings.sections`, with what the config asks for beyond any setting."""
    path = str(settings.deepspeed)
    written = parse_ds_config(path)
    content = without_auto(written)
    if ignored := ignored_keys(content):
        own = [key for key in ignored if hasattr(settings, key)]
        hint = f" Set {' and '.join(own)} in the recipe." if own else ""
        notice(f"These keys in {path} have no effect: {', '.join(ignored)}.{hint}")
    stated: Stated = {name: (key, content[key]) for key, name in SETTING_OF_KEY.items() if key in content}
    stated |= precision_of(content, settings)
    if "optimizer" in content:
        stated |= optimizer_of(content["optimizer"], settings)
    if "scheduler" in content:  # after the optimizer, whose rate it overwrites in DeepSpeed too
        stated |= scheduler_of(written["scheduler"], settings)
    for name in ("tensorboard", "wandb"):
        if content.get(name, {}).get("enabled"):
            if "report_to" in settings.given and not settings.report_to:
                raise UserError(f"report_to is none, but {name}.enabled in {path} is true. Drop one of them.")
            settings.sections[name] = content[name]
    if board := settings.sections.get("tensorboard"):
        place = os.path.join(board.get("output_path") or "", board.get("job_name") or "DeepSpeedJobName")
        stated["logging_dir"] = ("tensorboard", place)
    return {name: (f"{key} in {path}", value) for name, (key, value) in stated.items()}


def precision_of(content: dict[str, Any], settings: Settings) -> Stated:
    enabled = {name: content.get(name, {}).get("enabled") for name in ("fp16", "bf16")}
    if all(enabled.values()):
        raise UserError(f"{settings.deepspeed} enables both fp16 and bf16. Keep one: bf16, if the GPU has it.")
    stated: Stated = {}
    off = [name for name, on in enabled.items() if on is False]
    if chosen := next((name for name, on in enabled.items() if on), None):
        stated["precision"] = (f"{chosen}.enabled", chosen)
    elif len(off) == 2 or settings.precision in off:
        stated["precision"] = (" and ".join(f"{name}.enabled false" for name in off), "fp32")
    if content.get("bf16", {}).get("bf16_optimizer_states"):
        stated["optimizer_precision"] = ("bf16.bf16_optimizer_states", "bf16")
    return stated


def optimizer_of(section: dict[str, Any], settings: Settings) -> Stated:
    path, kind, params = settings.deepspeed, section.get("type"), section.get("params", {})
    if str(kind).lower() not in ("adam", "adamw"):
        raise UserError(
            f"optimizer.type in {path} is {kind}. Choose Adam or AdamW, "
            "or remove the section and make another optimizer in model_setup.py."
        )
    for key, value in params.items():
        if key not in ADAM_KEYS and (key, value) not in ADAM_FIXED.items():
            raise UserError(
                f"optimizer.params.{key} in {path} is not supported.{did_you_mean(key, ADAM_KEYS)} Remove it."
            )
    stated = {name: (f"optimizer.params.{key}", params[key]) for key, name in SETTING_OF_ADAM.items() if key in params}
    betas = params.get("betas", ["auto", "auto"])
    if not isinstance(betas, list) or len(betas) != 2:
        raise UserError(f"optimizer.params.betas in {path} is {betas!r}. Write two numbers, like [0.9, 0.999].")
    stated |= {f"adam_beta{n}": ("optimizer.params.betas", beta) for n, beta in enumerate(betas, 1) if beta != "auto"}
    # To DeepSpeed, Adam is AdamW unless adam_w_mode is off.
    decoupled = str(kind).lower() == "adamw" or params.get("adam_w_mode", True)
    settings.sections["optimizer"] = "AdamW" if decoupled else "Adam"
    return stated


def scheduler_of(section: dict[str, Any], settings: Settings) -> Stated:
    """Here "auto" and silence differ: a key that is left out has DeepSpeed's default."""
    path, kind = settings.deepspeed, str(section.get("type"))
    if kind not in SCHEDULERS:
        raise UserError(
            f"scheduler.type in {path} is {kind}. Choose {' or '.join(SCHEDULERS)}, "
            "or remove the section and edit set_learning_rate in train.py."
        )
    defaults = {"warmup_num_steps": 1000} | ({"warmup_max_lr": 0.001} if kind == "WarmupDecayLR" else {})
    params = without_auto(defaults | section.get("params", {}))
    stated: Stated = {"lr_scheduler_type": (f"scheduler.type {kind}", SCHEDULERS[kind])}
    if "warmup_max_lr" in params and kind != "WarmupCosineLR":
        stated["learning_rate"] = ("scheduler.params.warmup_max_lr", params.pop("warmup_max_lr"))
    if "warmup_num_steps" in params:
        stated["warmup_steps"] = ("scheduler.params.warmup_num_steps", params.pop("warmup_num_steps"))
        stated["warmup_ratio"] = ("scheduler.params.warmup_num_steps", 0)
    for key, value in params.items():
        sound = value in ("log", "linear") if key == "warmup_type" else type(value) in (int, float) and value >= 0
        if not sound:
            wanted = "log or linear" if key == "warmup_type" else "a number, 0 or more"
            raise UserError(f"scheduler.params.{key} in {path} is {value!r}. It takes {wanted}.")
    params = {key: value if key == "warmup_type" else float(value) for key, value in params.items()}  # 0 is 0.0
    settings.sections["scheduler"] = {"type": kind, "params": params}
    return stated


def stated_by_adapter(settings: Settings) -> Stated:
    """The adapter's shape becomes the run's, so that its checkpoints make sense without that folder."""
    path = Path(str(settings.adapter_name_or_path), "adapter_config.json")
    if not path.is_file():
        final = path.parent / "final"
        cure = (
            f"Did you mean {final}?" if final.is_dir() else "Download the adapter, or `zeroloop export` a checkpoint."
        )
        raise UserError(f"adapter_name_or_path is {path.parent}, which is no folder with an {path.name}. {cure}")
    try:
        lora = json.loads(read_text(path, "adapter's config"))
        kind, rank, alpha, targets = (lora[key] for key in ("peft_type", "r", "lora_alpha", "target_modules"))
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not the config of a LoRA adapter. Name a folder that PEFT saved one in.") from None
    odd = [key for key in PLAIN_LORA if lora.get(key)] + ["bias"] * (lora.get("bias", "none") != "none")
    if kind != "LORA" or odd:
        raise UserError(
            f"{path} is not plain LoRA ({', '.join(odd) or kind}). Merge it into its base model, and train that."
        )
    values = {"finetuning_type": "lora", "lora_rank": rank, "lora_alpha": alpha}
    values["additional_target"] = sorted(lora.get("modules_to_save") or ())
    if "lora_target" not in settings.given and isinstance(targets, list):  # `all` may mean the same; loading tells
        values["lora_target"] = sorted(targets)
    return {name: (str(path), value) for name, value in values.items()}
