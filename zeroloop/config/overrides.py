"""Settings that come from a DeepSpeed config, or from the config of an existing LoRA adapter.

Such a value overrides a default. If it contradicts a value that the user gave, that is an error.
"""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple, get_type_hints

from zeroloop.config.adapter_modules import used_targets
from zeroloop.config.adapter_tokens import trained_tokens
from zeroloop.config.chatml import with_template_markers
from zeroloop.config.ds_config import DsConfig, JsonValue, Section, ignored_keys, parse_ds_config, without_auto
from zeroloop.config.messages import UserError, did_you_mean, notice
from zeroloop.config.muon_section import split_muon_params
from zeroloop.config.settings import MONITORS, Settings
from zeroloop.config.text import read_text
from zeroloop.config.values import convert


class Override(NamedTuple):
    source: str  # the key or the file that it comes from, for error messages
    value: JsonValue  # as written there


Overrides = dict[str, Override]  # by the setting's name

# DeepSpeed's top-level keys that are settings here. The loop, not the engine, forms the batches.
SETTING_OF_KEY = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}

# The keys of optimizer.params: those that are settings, all that take any value, and those that take only one.
SETTING_OF_ADAM_PARAM = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
ADAM_PARAMS = (*SETTING_OF_ADAM_PARAM, "betas", "adam_w_mode", "torch_adam", "fused", "foreach", "set_grad_none")
FIXED_ADAM_PARAMS = {"bias_correction": True, "amsgrad": False}

LR_SCHEDULER_TYPES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
DEEPSPEED_WARMUP_STEPS = 1000  # DeepSpeed's defaults for warmup_num_steps and warmup_max_lr
DEEPSPEED_MAX_LR = 0.001

# An adapter whose config sets one of these is not plain LoRA.
LORA_VARIANT_KEYS = ("rank_pattern", "alpha_pattern", "lora_bias", "layers_to_transform")


def apply_overrides(settings: Settings, overrides: Overrides) -> None:
    """Write the values into `settings`, and record in `settings.stated_by` where each came from."""
    fields_by_name = {field.name: field for field in fields(settings)}
    hints = get_type_hints(type(settings))
    for name, (source, json_value) in overrides.items():
        raw = json_value if isinstance(json_value, list) else str(json_value)
        value = convert(fields_by_name[name], hints[name], raw, f"({source})")
        current = getattr(settings, name)
        agrees = sorted(current) == sorted(value) if isinstance(value, tuple) else current in (value, "auto")
        if name in settings.given and not agrees:
            fix = "Drop the setting"
            if source.endswith(f" in {settings.deepspeed}"):
                fix += ', or write "auto" in the config'
            raise UserError(f"{name} is {current}, but {source} makes it {value}. {fix}.")
        setattr(settings, name, value)
        settings.stated_by[name] = source


# A DeepSpeed config


def ds_config_overrides(settings: Settings) -> Overrides:
    """The settings that the file `settings.deepspeed` gives.

    This and the functions below also put into `settings.sections` what the file asks for that no setting can express.
    """
    path = str(settings.deepspeed)
    with_auto = parse_ds_config(path)
    ds_config = without_auto(with_auto)
    report_ignored_keys(ds_config, settings)

    overrides = {name: Override(key, ds_config[key]) for key, name in SETTING_OF_KEY.items() if key in ds_config}
    overrides |= precision_overrides(ds_config, settings)
    if "optimizer" in ds_config:
        overrides |= optimizer_overrides(ds_config["optimizer"], settings)
    if "scheduler" in ds_config:  # as in DeepSpeed, the scheduler's learning rate overrides the optimizer's
        overrides |= scheduler_overrides(with_auto["scheduler"], settings)
    overrides |= monitor_overrides(ds_config, settings)
    return {name: Override(f"{key} in {path}", value) for name, (key, value) in overrides.items()}


def report_ignored_keys(ds_config: DsConfig, settings: Settings) -> None:
    ignored = ignored_keys(ds_config)
    if not ignored:
        return
    message = f"These keys in {settings.deepspeed} have no effect: {', '.join(ignored)}."
    misplaced_settings = [key for key in ignored if hasattr(settings, key)]
    if misplaced_settings:
        message += f" Set {' and '.join(misplaced_settings)} in the recipe."
    notice(message)


def precision_overrides(ds_config: DsConfig, settings: Settings) -> Overrides:
    # A dtype whose `enabled` is missing or "auto" is in neither list.
    dtypes = ("fp16", "bf16")
    enabled = [dtype for dtype in dtypes if ds_config.get(dtype, {}).get("enabled")]
    disabled = [dtype for dtype in dtypes if ds_config.get(dtype, {}).get("enabled") is False]
    if len(enabled) == len(dtypes):
        raise UserError(f"{settings.deepspeed} enables both fp16 and bf16. Keep one: bf16, if the GPU supports it.")

    overrides: Overrides = {}
    if enabled:
        overrides["precision"] = Override(f"{enabled[0]}.enabled", enabled[0])
    elif len(disabled) == len(dtypes) or settings.precision in disabled:
        source = " and ".join(f"{dtype}.enabled false" for dtype in disabled)
        overrides["precision"] = Override(source, "fp32")
    if ds_config.get("bf16", {}).get("bf16_optimizer_states"):
        overrides["optimizer_precision"] = Override("bf16.bf16_optimizer_states", "bf16")
    return overrides


def optimizer_overrides(section: Section, settings: Settings) -> Overrides:
    path = settings.deepspeed
    optimizer_type = str(section.get("type"))
    params = section.get("params", {})
    if optimizer_type.lower() == "muon":
        settings.sections["muon"], params = split_muon_params(params, str(path))
    elif optimizer_type.lower() not in ("adam", "adamw"):
        raise UserError(
            f"optimizer.type in {path} is {json.dumps(section.get('type'))}. Choose Adam, AdamW or Muon, "
            "or remove the section and build another optimizer in model_setup.py."
        )
    for key, value in params.items():
        if key not in ADAM_PARAMS and (key, value) not in FIXED_ADAM_PARAMS.items():
            suggestion = did_you_mean(key, ADAM_PARAMS)
            raise UserError(f"optimizer.params.{key} in {path} is not supported.{suggestion} Remove it.")

    overrides: Overrides = {}
    for key, name in SETTING_OF_ADAM_PARAM.items():
        if key in params:
            overrides[name] = Override(f"optimizer.params.{key}", params[key])

    betas = params.get("betas", ["auto", "auto"])
    if not isinstance(betas, list) or len(betas) != 2:
        raise UserError(f"optimizer.params.betas in {path} is {betas!r}. Write two numbers, like [0.9, 0.999].")
    for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=True):
        if beta != "auto":
            overrides[name] = Override("optimizer.params.betas", beta)

    # DeepSpeed's "Adam" is AdamW too, unless adam_w_mode is false.
    decoupled_weight_decay = optimizer_type.lower() == "adamw" or params.get("adam_w_mode", True)
    settings.sections["optimizer"] = "AdamW" if decoupled_weight_decay else "Adam"
    return overrides


def scheduler_overrides(section: Section, settings: Settings) -> Overrides:
    """`section` still has its "auto" values: "auto" uses the setting, while a missing key has DeepSpeed's default."""
    path = str(settings.deepspeed)
    scheduler_type = str(section.get("type"))
    if scheduler_type not in LR_SCHEDULER_TYPES:
        raise UserError(
            f"scheduler.type in {path} is {scheduler_type}. Choose {' or '.join(LR_SCHEDULER_TYPES)}, "
            "or remove the section and edit set_learning_rate in train.py."
        )
    defaults: Section = {"warmup_num_steps": DEEPSPEED_WARMUP_STEPS}
    if scheduler_type == "WarmupDecayLR":
        defaults["warmup_max_lr"] = DEEPSPEED_MAX_LR
    params = without_auto(defaults | section.get("params", {}))

    overrides = {"lr_scheduler_type": Override(f"scheduler.type {scheduler_type}", LR_SCHEDULER_TYPES[scheduler_type])}
    if "warmup_max_lr" in params and scheduler_type != "WarmupCosineLR":  # which has no such parameter
        overrides["learning_rate"] = Override("scheduler.params.warmup_max_lr", params.pop("warmup_max_lr"))
    if "warmup_num_steps" in params:
        overrides["warmup_steps"] = Override("scheduler.params.warmup_num_steps", params.pop("warmup_num_steps"))
        overrides["warmup_ratio"] = Override("scheduler.params.warmup_num_steps", 0)

    other_params = {key: checked_scheduler_param(key, value, path) for key, value in params.items()}
    settings.sections["scheduler"] = {"type": scheduler_type, "params": other_params}
    return overrides


def checked_scheduler_param(key: str, value: JsonValue, path: str) -> str | float:
    problem = f"scheduler.params.{key} in {path} is {value!r}"
    if key == "warmup_type":
        if value not in ("log", "linear"):
            raise UserError(f"{problem}. It takes log or linear.")
        return value
    is_valid = type(value) in (int, float) and value >= 0  # isinstance would accept a bool
    if not is_valid:
        raise UserError(f"{problem}. It takes a number, 0 or more.")
    return float(value)  # so that 0 and 0.0 give the same run identity


def monitor_overrides(ds_config: DsConfig, settings: Settings) -> Overrides:
    for monitor in MONITORS:
        if not ds_config.get(monitor, {}).get("enabled"):
            continue
        if "report_to" in settings.given and not settings.report_to:
            raise UserError(
                f"report_to is none, but {monitor}.enabled in {settings.deepspeed} is true. Drop one of them."
            )
        settings.sections[monitor] = ds_config[monitor]

    tensorboard = settings.sections.get("tensorboard")
    if not tensorboard:
        return {}
    output_path = tensorboard.get("output_path") or ""
    job_name = tensorboard.get("job_name") or "DeepSpeedJobName"  # DeepSpeed's default
    return {"logging_dir": Override("tensorboard", os.path.join(output_path, job_name))}


# An existing adapter


def adapter_overrides(settings: Settings) -> Overrides:
    """The adapter's rank, alpha and modules. They become settings, so that checkpoints load without its folder."""
    path = Path(str(settings.adapter_name_or_path), "adapter_config.json")
    adapter_config = read_adapter_config(path)
    values = {
        "finetuning_type": "lora",
        "lora_rank": adapter_config["r"],
        "lora_alpha": adapter_config["lora_alpha"],
        "additional_target": sorted(adapter_config.get("modules_to_save") or ()),
        "use_dora": bool(adapter_config.get("use_dora")),
        "use_rslora": bool(adapter_config.get("use_rslora")),
    }
    if adapter_config.get("trainable_token_indices"):
        tokens = trained_tokens(path.parent, adapter_config["trainable_token_indices"])
        values["add_special_tokens"] = list(with_template_markers(tokens, settings.chat_template))
    # A lora_target that the user gave, such as `all`, may name the same modules in other words. Whether it does shows
    # when the adapter's weights are loaded.
    target_modules = adapter_config["target_modules"]
    exclude_modules = adapter_config.get("exclude_modules")
    expert_weights = adapter_config.get("target_parameters") or []
    if "lora_target" not in settings.given and isinstance(target_modules, list):
        values["lora_target"] = sorted([*used_targets(path.parent, target_modules, exclude_modules), *expert_weights])
    # An adapter with none on the experts or on a recurrent block's out_proj is what PEFT itself makes of those names.
    has_out_proj = "out_proj" in str(target_modules) and "out_proj" not in str(exclude_modules)
    # Unless it leaves out a router or a layer of the head, which PEFT never does.
    excludes_more = any(name in str(exclude_modules) for name in ("router", "dense"))
    if not expert_weights and not has_out_proj and not excludes_more and "peft_lora_targets" not in settings.given:
        values["peft_lora_targets"] = True
    return {name: Override(str(path), value) for name, value in values.items()}


def read_adapter_config(path: Path) -> dict[str, JsonValue]:
    """PEFT's adapter_config.json, which must describe plain LoRA."""
    if not path.is_file():
        final = path.parent / "final"
        fix = f"Did you mean {final}?" if final.is_dir() else "Download the adapter, or `zeroloop export` a checkpoint."
        raise UserError(f"adapter_name_or_path is {path.parent}, which is no folder with an {path.name}. {fix}")

    try:
        config = json.loads(read_text(path, "adapter's config"))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict) or not config.keys() >= {"peft_type", "r", "lora_alpha", "target_modules"}:
        raise UserError(f"{path} is not the config of a LoRA adapter. Name a folder that PEFT saved one in.")

    variants = [key for key in LORA_VARIANT_KEYS if config.get(key)]
    if config.get("bias", "none") != "none":
        variants.append("bias")
    if config["peft_type"] != "LORA" or variants:
        reason = ", ".join(variants) or config["peft_type"]
        raise UserError(f"{path} is not plain LoRA ({reason}). Merge it into its base model, and train that.")
    return config
