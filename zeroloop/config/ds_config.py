"""Reading and checking a DeepSpeed config file. `model_setup.build_ds_config` adds the keys that the loop needs."""

import difflib
import importlib
import json
from collections import Counter
from typing import Any, Literal, TypeAlias

from zeroloop.config.limits import MAX_CONFIG_BYTES, check_depth, too_deep
from zeroloop.config.messages import UserError
from zeroloop.config.settings import Settings
from zeroloop.config.text import read_text, without_code_fence
from zeroloop.config.values import check_written_counts

JsonValue: TypeAlias = Any
DsConfig = dict[str, JsonValue]  # a whole config
Section = dict[str, JsonValue]  # an object inside one, such as zero_optimization

# The next four tuples list all the top-level keys that zeroloop knows. DeepSpeed silently ignores an unknown key.

# The loop implements these itself, and the engine never sees them.
LOOP_SECTIONS = ("optimizer", "scheduler", "tensorboard", "wandb")
ENGINE_SECTIONS = (
    "zero_optimization",
    "fp16",
    "bf16",
    "data_types",
    "aio",
    "checkpoint",
    "timers",
    "comms_logger",
    "flops_profiler",
    "compile",
    "torch_autocast",
)
ENGINE_SCALARS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "managed_gradient_accumulation",
    "communication_data_type",
    "prescale_gradients",
    "gradient_predivide_factor",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "disable_allgather",
    "disable_python_gc",
    "steps_per_print",
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "log_level",
)
# The loop assumes plain data parallelism: each rank runs the whole model on its own rows, and gradients are averaged.
UNSUPPORTED_KEYS = (
    "tensor_parallel",
    "expert_parallel",
    "pipeline",
    "hybrid_engine",
    "data_efficiency",
    "gradient_allreduce_op",
    "weight_quantization",
    "quantize_training",
    "compression_training",
    "amp",
)
# Options that DeepSpeed accepts and the loop cannot honour: the feature's name, and why not.
REFUSED_OPTIONS = {
    "zero_optimization.zenflow": "ZenFlow delays most updates, which changes the result",
    "zero_optimization.reflow": "Reflow updates during the backward pass, before the loop has ended the step",
    "zero_optimization.offload_optimizer.super_offload": (
        "SuperOffload updates during the backward pass, before the loop has ended the step"
    ),
    "zero_optimization.zero_quantized_weights": "ZeRO++ quantization changes the result",
    "zero_optimization.zero_quantized_nontrainable_weights": "ZeRO++ quantization changes the result",
    "zero_optimization.zero_quantized_gradients": "ZeRO++ quantization changes the result",
    "compile.deepcompile": "DeepCompile does not let the loop decide where a step ends",
    "sequence_parallel_size": "Ulysses drops the attention mask, so packed rows would see one another",
    "ulysses_sequence_parallel_size": "Ulysses drops the attention mask, so packed rows would see one another",
    "checkpoint.writer": "the fast and decoupled writers may return before a checkpoint's files are whole",
    "datastates_ckpt": "the DataStates writer may return before a checkpoint's files are whole",
    "nebula": "the Nebula writer may return before a checkpoint's files are whole",
    "checkpoint.load_universal": "checkpoint.py loads on any number of ranks without Universal Checkpointing",
}

# The keys inside a section that zeroloop reads before DeepSpeed has validated them.
SECTION_KEY_TYPES = {
    "enabled": bool,
    "params": dict,
    "offload_optimizer": dict,
    "offload_param": dict,
    "output_path": str,
    "job_name": str,
    "project": str,
}
JSON_TYPE_NAMES = {dict: "a section in braces", bool: "true or false, without quotes", str: "text"}

# The default for reduce_bucket_size. DeepSpeed's own, 500M, would hold a gigabyte or two through every backward pass.
BUCKET_ELEMENTS = 50_000_000


def read_ds_config(path: str) -> DsConfig:
    """The part of the file that goes to the engine, without "auto" values."""
    content = without_auto(parse_ds_config(path))
    return {key: value for key, value in content.items() if key in ENGINE_SECTIONS or key in ENGINE_SCALARS}


def parse_ds_config(path: str) -> DsConfig:
    """The whole file. Only the keys that zeroloop itself reads are checked here; DeepSpeed's parser checks the rest."""
    content = load_json(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a DeepSpeed config. Start from one in ds_configs/.")
    if "bfloat16" in content:  # DeepSpeed's older name
        content.setdefault("bf16", content.pop("bfloat16"))

    for key in UNSUPPORTED_KEYS:
        if is_turned_on(content.get(key)):
            raise UserError(f"{key} in {path} would change what a step computes, and is not supported. Remove it.")

    explicit = without_auto(content)
    check_refused_options(explicit, path)
    for name in (*LOOP_SECTIONS, *ENGINE_SECTIONS):
        section = explicit.get(name, {})
        check_type(section, dict, f"{name} in {path}")
        for key, expected_type in SECTION_KEY_TYPES.items():
            if key in section:
                check_type(section[key], expected_type, f"{name}.{key} in {path}")

    stage = zero_stage(explicit)
    if stage not in (0, 1, 2, 3):
        raise UserError(f"{path} asks for ZeRO stage {stage!r}. Choose 1, 2 or 3, without quotes.")
    check_options_for_stage(explicit, path)
    return content


def check_refused_options(content: DsConfig, path: str) -> None:
    for option, reason in REFUSED_OPTIONS.items():
        value: JsonValue = content
        for key in option.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        # An empty section asks for the feature with its defaults. Only for a size does 1 mean that it is off.
        if value == {} or is_turned_on(value) or (value == 1 and not option.endswith("_size")):
            raise UserError(f"{option} in {path} is not supported: {reason}. Remove it.")


def check_options_for_stage(content: DsConfig, path: str) -> None:
    """DeepSpeed asserts these only after the model has loaded."""
    zero = content.get("zero_optimization", {})
    if zero_stage(content) == 3 and offloads(content, "optimizer") and zero["offload_optimizer"].get("ratio", 1) != 1:
        raise UserError(
            f"zero_optimization.offload_optimizer.ratio in {path} is not supported: offloading a part of the optimizer "
            "needs DeepSpeed's own CPU Adam, and the loop uses torch's. Remove it."
        )
    scatters_gradients = zero_stage(content) >= 2 and zero.get("reduce_scatter", True)
    if scatters_gradients and content.get("gradient_predivide_factor", 1) != 1:
        raise UserError(f"gradient_predivide_factor in {path} is not supported by ZeRO's reduce-scatter. Remove it.")


def load_json(path: str) -> JsonValue:
    label = f"The DeepSpeed config {path}"
    text = without_code_fence(read_text(path, "DeepSpeed config", MAX_CONFIG_BYTES))
    check_written_counts(text, f"in {path}")
    try:
        content = parse_json(text, path)
    except RecursionError:
        raise too_deep(label) from None
    check_depth(content, label)
    return content


def parse_json(text: str, path: str) -> JsonValue:
    """Parse JSON, or else Hjson as DeepSpeed does, which allows comments and trailing commas."""

    def refuse_duplicates(pairs: list[tuple[str, JsonValue]]) -> Section:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UserError(f"{key} is set twice in {path}. Keep one of them.")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=refuse_duplicates)
    except json.JSONDecodeError as error:
        not_json = UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). See ds_configs/.")
    except ValueError:
        raise UserError(f"{path} has a number with thousands of digits. Correct it.") from None

    try:
        content = importlib.import_module("hjson").loads(text, object_pairs_hook=refuse_duplicates)
    except (ImportError, ValueError, IndexError, OverflowError):
        raise not_json from None
    # Hjson also accepts an empty file, and takes any stray text for a key, such as a name in curly quotes.
    if not isinstance(content, dict) or not content or not all(key.isascii() for key in content):
        raise not_json
    return content


def is_turned_on(value: JsonValue) -> bool:
    """Whether the value of an unsupported key asks for its feature. A parallel size of 1 or a "mean" does not."""
    if isinstance(value, dict):
        value = value.get("enabled", bool(value))
    if value is True:  # checked first, since True == 1
        return True
    return value not in (None, False, 1, "mean", "auto")


def check_type(value: JsonValue, expected_type: type, where: str) -> None:
    if not isinstance(value, expected_type):
        raise UserError(f"{where} is {json.dumps(value)}. It takes {JSON_TYPE_NAMES[expected_type]}.")


def without_auto(content: Section) -> Section:
    """Remove, at any depth, the nulls and the Hugging Face Trainer's "auto", which means "use the setting"."""
    kept = {}
    for key, value in content.items():
        if isinstance(value, dict):
            kept[key] = without_auto(value)
        elif value not in ("auto", None):
            kept[key] = value
    return kept


def ignored_keys(content: DsConfig) -> list[str]:
    """The keys that have no effect. One that looks like a typo comes with a suggestion."""
    supported = (*LOOP_SECTIONS, *ENGINE_SECTIONS, *ENGINE_SCALARS)
    ignored = []
    for key in content:
        if key in supported or key in UNSUPPORTED_KEYS or key in REFUSED_OPTIONS:
            continue
        matches = difflib.get_close_matches(key, supported, n=1, cutoff=0.8)
        ignored.append(f"{key} (did you mean {matches[0]}?)" if matches else key)
    for name in ("optimizer", "scheduler"):
        ignored += [f"{name}.{key}" for key in content.get(name, {}) if key not in ("type", "params")]
    return ignored


def zero_stage(ds_config: DsConfig) -> int:
    return ds_config.get("zero_optimization", {}).get("stage", 0)


def offloads(ds_config: DsConfig, what: Literal["optimizer", "param"]) -> bool:
    """Whether the optimizer state, or the parameters, are offloaded to the CPU or to NVMe."""
    offload = ds_config.get("zero_optimization", {}).get(f"offload_{what}", {})
    return offload.get("device", "none") != "none"


def drop_host_offload(ds_config: DsConfig) -> bool:
    """Remove the offload to the host's memory, but not that to NVMe. Returns whether there was any."""
    zero = ds_config.get("zero_optimization", {})
    keys = [key for key in ("offload_optimizer", "offload_param") if zero.get(key, {}).get("device") == "cpu"]
    keys += [key for key in ("cpu_offload", "cpu_offload_param") if zero.get(key)]  # DeepSpeed's older names
    for key in keys:
        del zero[key]
    return bool(keys)


def check_settings_work_with(ds_config: DsConfig, settings: Settings) -> None:
    """Refuse settings that this config cannot run. `settings.precision` must no longer be "auto"."""
    if settings.optimizer_precision == "bf16" and (settings.precision != "bf16" or offloads(ds_config, "optimizer")):
        raise UserError(
            "optimizer_precision bf16 needs precision bf16 and no optimizer offload. Change one of the three."
        )
