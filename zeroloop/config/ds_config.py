"""The DeepSpeed config: what a user's file says, and what the loop adds to it."""

import difflib
import importlib
import json
from collections import Counter
from contextlib import suppress
from typing import Any, Literal

from zeroloop.config.messages import UserError
from zeroloop.config.settings import Settings
from zeroloop.config.text import read_text

DsConfig = dict[str, Any]

# Top-level keys. DeepSpeed passes over any other in silence.
LOOP_SECTIONS = (
    "optimizer",
    "scheduler",
    "tensorboard",
    "wandb",
)  # the loop does these, and the engine never sees them
ENGINE_SECTIONS = (
    *("zero_optimization", "fp16", "bf16", "data_types", "aio", "checkpoint", "timers", "comms_logger"),
    *("flops_profiler", "compile", "torch_autocast"),
)
VALUES = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("managed_gradient_accumulation", "communication_data_type", "prescale_gradients", "gradient_predivide_factor"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "disable_allgather", "disable_python_gc"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level"),
)
# Every rank trains its own rows on the whole model, and gradients are averaged.
UNSUPPORTED = (
    *("tensor_parallel", "sequence_parallel_size", "expert_parallel", "pipeline", "hybrid_engine", "data_efficiency"),
    *("gradient_allreduce_op", "weight_quantization", "quantize_training", "compression_training", "amp"),
)
TYPES_IN_A_SECTION = {"enabled": bool, "params": dict, "offload_optimizer": dict, "offload_param": dict}
TYPES_IN_A_SECTION |= dict.fromkeys(("output_path", "job_name", "project"), str)
# DeepSpeed's default of 500M elements would hold a gigabyte or two through every backward pass.
BUCKET_ELEMENTS = 50_000_000


def parse_ds_config(path: str) -> dict[str, Any]:
    """The file's content, checked as far as this folder reads it. DeepSpeed's own parser checks the rest."""
    content = load_json(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a DeepSpeed config. Start from one in ds_configs/.")
    if "bfloat16" in content:  # DeepSpeed's older name
        content.setdefault("bf16", content.pop("bfloat16"))
    for key in UNSUPPORTED:
        value = content.get(key)
        asked = value.get("enabled", bool(value)) if isinstance(value, dict) else value
        if asked is True or asked not in (None, False, 1, "mean", "auto"):
            raise UserError(f"{key} in {path} would change what a step means, and is not supported. Remove it.")
    stated = without_auto(content)
    for name in (*LOOP_SECTIONS, *ENGINE_SECTIONS):
        check_type(stated, name, dict, path)
        for key, kind in TYPES_IN_A_SECTION.items():
            check_type(stated.get(name, {}), key, kind, path, f"{name}.")
    if (stage := stated.get("zero_optimization", {}).get("stage", 0)) not in (0, 1, 2, 3):
        raise UserError(f"{path} asks for ZeRO stage {stage!r}. Choose 1, 2 or 3.")
    return content


def load_json(path: str) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UserError(f"{key} is set twice in {path}. Keep one of them.")
        return dict(pairs)

    text = read_text(path, "DeepSpeed config")
    try:
        return json.loads(text, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        # DeepSpeed reads Hjson, which allows comments and trailing commas. It also takes any stray text for a key.
        with suppress(ImportError, ValueError, IndexError):
            content = importlib.import_module("hjson").loads(text, object_pairs_hook=once_each)
            if isinstance(content, dict) and content and all(key.isascii() for key in content):
                return content
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). See ds_configs/.") from None


def check_type(section: dict[str, Any], key: str, kind: type, path: str, prefix: str = "") -> None:
    if key in section and not isinstance(section[key], kind):
        wanted = {dict: "a section in braces", bool: "true or false, without quotes", str: "text"}[kind]
        raise UserError(f"{prefix}{key} in {path} is {json.dumps(section[key])}. It takes {wanted}.")


def without_auto(content: dict[str, Any]) -> dict[str, Any]:
    """Less "auto", which is the Trainer's way to say "as the settings have it", and null."""
    kept = {key: value for key, value in content.items() if value not in ("auto", None)}
    return {key: without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def ignored_keys(content: dict[str, Any]) -> list[str]:
    """Each with the known key that it may be a slip for."""
    known = (*LOOP_SECTIONS, *ENGINE_SECTIONS, *VALUES)
    slips = {key: difflib.get_close_matches(key, known, 1, 0.8) for key in content if key not in (*known, *UNSUPPORTED)}
    found = [f"{key} (did you mean {close[0]}?)" if close else key for key, close in slips.items()]
    for name in ("optimizer", "scheduler"):
        found += [f"{name}.{key}" for key in content.get(name, {}) if key not in ("type", "params")]
    return found


def read_ds_config(path: str) -> dict[str, Any]:
    """The part of the file that is for the engine."""
    content = without_auto(parse_ds_config(path))
    return {key: value for key, value in content.items() if key in (*ENGINE_SECTIONS, *VALUES)}


def zero_stage(ds_config: DsConfig) -> int:
    return ds_config.get("zero_optimization", {}).get("stage", 0)


def offloads(ds_config: DsConfig, what: Literal["optimizer", "param"]) -> bool:
    """Whether the optimizer state, or the parameters, live off the GPU."""
    return ds_config.get("zero_optimization", {}).get(f"offload_{what}", {}).get("device", "none") != "none"


def check_settings_work_with(ds_config: DsConfig, settings: Settings) -> None:
    """`settings.precision` must be resolved."""
    if settings.quantization_bit and zero_stage(ds_config) == 3:
        raise UserError("ZeRO-3 cannot shard 4-bit weights. Use ds_configs/zero2.json, or drop quantization_bit.")
    if settings.optimizer_precision == "bf16" and (settings.precision != "bf16" or offloads(ds_config, "optimizer")):
        raise UserError(
            "optimizer_precision bf16 needs precision bf16 and no optimizer offload. Change one of the three."
        )
