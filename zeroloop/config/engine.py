"""The DeepSpeed config: what a user's file says, and what the loop adds to it."""

import copy
import json
from typing import Any

from zeroloop.config.messages import UserError, notice
from zeroloop.config.settings import Settings
from zeroloop.config.text import read_text

# DeepSpeed's keys that are settings here. The loop, not the engine, forms the batches.
SETTING_OF_KEY = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}
# DeepSpeed's default of 500M elements would hold a gigabyte or two through every backward pass.
BUCKET_ELEMENTS = 50_000_000


def read_ds_config(path: str) -> dict[str, Any]:
    """The file's content, less its "auto" values: those are the Trainer's way to say "as the settings have it"."""
    try:
        content = json.loads(
            read_text(path, "DeepSpeed config"),
            object_pairs_hook=lambda pairs: {key: value for key, value in pairs if value != "auto"},
        )
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). See ds_configs/.") from None
    if not isinstance(content, dict) or not isinstance(content.get("zero_optimization", {}), dict):
        raise UserError(f"{path} is not a DeepSpeed config. Start from one in ds_configs/.")
    if content.get("zero_optimization", {}).get("stage", 0) not in (0, 1, 2, 3):
        raise UserError(f"{path} asks for ZeRO stage {content['zero_optimization']['stage']!r}. Choose 1, 2 or 3.")
    for section in content.keys() & {"optimizer", "scheduler"}:
        raise UserError(f"{path} has a section `{section}`. Remove it, and set the rate and schedule in the recipe.")
    return content


def adopt_ds_config(settings: Settings) -> None:
    """Let the config's values replace our defaults, but never a value that the user typed."""
    if not settings.deepspeed:
        return
    content = read_ds_config(settings.deepspeed)
    stated = {name: (key, content[key]) for key, name in SETTING_OF_KEY.items() if key in content}
    for precision in ("fp16", "bf16"):
        if content.get(precision, {}).get("enabled"):
            stated["precision"] = (f"{precision}.enabled", precision)
    if content.get("bf16", {}).get("bf16_optimizer_states"):
        stated["optimizer_precision"] = ("bf16.bf16_optimizer_states", "bf16")
    for name, (key, value) in stated.items():
        if name in settings.given and getattr(settings, name) not in (value, "auto"):
            raise UserError(
                f"{name} is {getattr(settings, name)}, but {key} in {settings.deepspeed} makes it {value}. "
                'Drop the setting, or write "auto" in the config.'
            )
        setattr(settings, name, value)


def offloads(ds_config: dict[str, Any], what: str) -> bool:
    """Whether the "optimizer" or the "param"s live off the device."""
    return ds_config["zero_optimization"].get(f"offload_{what}", {}).get("device", "none") != "none"


def complete_ds_config(chosen: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """The config for `deepspeed.initialize`. `settings.precision` must be resolved."""
    result = copy.deepcopy(chosen)
    zero = result.setdefault("zero_optimization", {})
    if not zero.get("stage"):
        notice("ZeRO stage 0 cannot accumulate in fp32 or skip a non-finite step, so stage 1 does its job.")
        zero["stage"] = 1
    if settings.quantization_bit and zero["stage"] == 3:
        raise UserError("ZeRO-3 cannot shard 4-bit weights. Use ds_configs/zero2.json, or drop quantization_bit.")
    if zero["stage"] == 1:
        zero["overlap_comm"] = False  # stage 1 reduces once, in `step`, where nothing is left to overlap
    zero.setdefault("reduce_bucket_size", BUCKET_ELEMENTS)

    # The loop decides how many micro-batches make a step, so the engine's own batch arithmetic is set to 1.
    result.pop("train_batch_size", None)
    result.update(train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1, managed_gradient_accumulation=False)
    result["gradient_clipping"] = settings.max_grad_norm
    # A torch optimizer needs no compiler, which DeepSpeed's own do.
    result.update(zero_force_ds_cpu_optimizer=False, zero_allow_untested_optimizer=True)
    result.setdefault("timers", {"throughput": {"enabled": False}})  # it waits for the GPU at every forward pass

    for precision in ("fp16", "bf16"):
        result.setdefault(precision, {})["enabled"] = settings.precision == precision
    result["bf16"]["immediate_grad_update"] = True  # frees each bf16 gradient as soon as it is added in fp32
    if settings.optimizer_precision == "bf16":
        if settings.precision != "bf16" or offloads(result, "optimizer"):
            raise UserError(
                "optimizer_precision bf16 needs precision bf16 and no optimizer offload. Change one of the three."
            )
        result["bf16"].update(bf16_master_weights_and_grads=True, bf16_optimizer_states=True)
        if zero["stage"] == 1:
            zero.setdefault("contiguous_gradients", False)  # which would hold each gradient twice
    elif settings.precision != "fp32":
        result.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return result
