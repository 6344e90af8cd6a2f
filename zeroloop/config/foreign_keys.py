"""Keys of LLaMA-Factory and of the Hugging Face Trainer that are not settings here.

So that their recipes run unchanged, each such key is ignored, translated to a setting, or refused by name.
"""

from collections.abc import Container

from zeroloop.config.foreign_key_tables import (
    ACCEPTED_VALUES,
    ALTERNATIVES,
    COMPACT_ADAMW,
    IGNORED_KEYS,
    IGNORED_PREFIXES,
    OFF,
    RENAMED_KEYS,
    TOKEN_KEYS,
    UNSET,
)
from zeroloop.config.messages import UserError, notice, without_secrets
from zeroloop.config.values import BOOLEANS, RawValue, RawValues, SettingValues, normalized

SWITCHES = ("bf16", "fp16", "pure_bf16", "disable_gradient_checkpointing")  # each becomes a value of a setting


def is_foreign_key(name: str) -> bool:
    tables = (ACCEPTED_VALUES, RENAMED_KEYS, TOKEN_KEYS, SWITCHES)
    return is_ignored(name) or any(name in table for table in tables)


def is_ignored(name: str) -> bool:
    return name in IGNORED_KEYS or name.startswith(IGNORED_PREFIXES)


def without_foreign_keys(
    raw_values: RawValues, setting_names: Container[str], where: str, recipe: SettingValues
) -> RawValues:
    """Drop, translate or refuse each foreign key. If train.py adds a setting with one's name, that one is kept.

    If `raw_values` are the flags, `recipe` holds the values that they override.
    """
    kept: RawValues = {}
    switches = {}
    ignored = []
    for name, raw in raw_values.items():
        if name in setting_names:
            kept[name] = raw
        elif is_ignored(name):
            ignored.append(name)
        elif name in TOKEN_KEYS:
            if normalized(raw) not in UNSET:
                raise UserError(f"{name} {where} would be saved with the run. Remove it, and export HF_TOKEN instead.")
        elif name == "optim" and normalized(raw) in COMPACT_ADAMW:
            notice(
                f"optim {where} is {raw}, which runs as plain AdamW. To save memory, set optimizer_precision to bf16, "
                "or offload the optimizer with ds_configs/zero2_offload.json."
            )
        elif name in ACCEPTED_VALUES:
            check_accepted(name, raw, where)
        elif name in RENAMED_KEYS:
            if normalized(raw) not in UNSET:
                kept.setdefault(RENAMED_KEYS[name], raw)
        elif name in SWITCHES:
            switches[name] = parse_switch(name, raw, where)
        else:
            kept[name] = raw  # a mistake that the caller reports

    if ignored:
        message = f"These keys {where} have no meaning here, and are ignored: {', '.join(ignored)}."
        if "template" in ignored:
            message += " The model's own chat template is used, unless chat_template names a file."
        notice(message)

    translate_values(kept)
    translate_switches(switches, kept, where, recipe)
    return kept


def check_accepted(name: str, raw: RawValue, where: str) -> None:
    accepted = ACCEPTED_VALUES[name]
    if normalized(raw) not in accepted:
        alternative = ALTERNATIVES.get(name, "for another method, edit train.py or model_setup.py")
        raise UserError(
            f"{name} {where} is {without_secrets(str(raw))}, which zeroloop does not do. "
            f"Remove it or make it {accepted[0]}; {alternative}."
        )


def translate_values(raw_values: RawValues) -> None:
    """Values that the Trainer takes for a key which is a setting here too."""
    if normalized(raw_values.get("lr_scheduler_type")) == "constant_with_warmup":  # any schedule can have a warmup
        raw_values["lr_scheduler_type"] = "constant"
    for name in ("eval_steps", "gradient_checkpointing", "warmup_ratio"):  # null is the Trainer's default
        if name in raw_values and normalized(raw_values[name]) in ("null", "none", "~"):
            del raw_values[name]
    for name in ("use_dora", "use_rslora", "push_to_hub"):  # an empty value or null is off, as for the foreign keys
        if name in raw_values and normalized(raw_values[name]) in OFF:
            raw_values[name] = "false"


def parse_switch(name: str, raw: RawValue, where: str) -> bool:
    if normalized(raw) in OFF:
        return False
    if normalized(raw) not in BOOLEANS:
        raise UserError(f"{name} {where} is {without_secrets(repr(raw))}. It takes true or false.")
    return BOOLEANS[normalized(raw)]


def translate_switches(switches: dict[str, bool], raw_values: RawValues, where: str, recipe: SettingValues) -> None:
    """Write what the SWITCHES ask for into `raw_values`. A flag such as `--bf16 false` undoes the recipe's choice."""
    for dtype in ("bf16", "fp16"):
        if switches.get(dtype):
            set_precision(raw_values, dtype, where)
        elif dtype in switches and recipe.get("precision") == dtype:
            raw_values.setdefault("precision", "auto")

    if switches.get("pure_bf16"):  # the weights and the optimizer's state are kept in bf16
        set_precision(raw_values, "bf16", where)
        raw_values.setdefault("optimizer_precision", "bf16")
    elif "pure_bf16" in switches and "optimizer_precision" in recipe:
        raw_values.setdefault("optimizer_precision", "fp32")

    if switches.get("disable_gradient_checkpointing"):
        raw_values["gradient_checkpointing"] = "false"
    elif "disable_gradient_checkpointing" in switches and "gradient_checkpointing" in recipe:
        raw_values.setdefault("gradient_checkpointing", "auto")


def set_precision(raw_values: RawValues, dtype: str, where: str) -> None:
    other = raw_values.get("precision", "auto")
    if other not in (dtype, "auto"):
        raise UserError(f"Both {dtype} and {other} are asked for {where}. Keep one of them.")
    raw_values["precision"] = dtype
