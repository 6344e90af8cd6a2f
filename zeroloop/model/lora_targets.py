"""Which modules get LoRA adapters, and which parameters stay frozen, according to the settings."""

import re

from transformers import PreTrainedModel

from zeroloop.config import Settings, UserError
from zeroloop.model.loading import frozen_parts

ALL = ("all", "all-linear")


def frozen_pattern(model: PreTrainedModel, settings: Settings) -> str:
    """A regex for the names in a frozen vision tower or projector. For a text model it is empty."""
    return "|".join(rf"{re.escape(part)}(\..*)?" for part in frozen_parts(model, settings))


def excluded_modules(model: PreTrainedModel, settings: Settings) -> str | None:
    """A regex for the modules that get no adapter, whatever `lora_target` says."""
    patterns = [frozen_pattern(model, settings)]
    for name, _ in model.named_modules():
        # A state-space block hands the weight of its out_proj straight to a kernel, which would bypass an adapter.
        if name.endswith(".conv1d"):
            patterns.append(re.escape(name.removesuffix("conv1d") + "out_proj"))
    return "|".join(pattern for pattern in patterns if pattern) or None


def target_modules(model: PreTrainedModel, settings: Settings) -> list[str] | str:
    """`lora_target` as PEFT takes it. Each name is checked, since PEFT ignores a misspelt one if any other matches."""
    named = [target for target in settings.lora_target if target not in ALL]
    if named and len(named) < len(settings.lora_target):
        raise UserError(f"In lora_target, all stands alone. List every module, or put {named[0]} in additional_target.")

    module_names = [name for name, _ in model.named_modules()]
    frozen = frozen_pattern(model, settings)
    for target in (*named, *settings.additional_target):
        matches = [name for name in module_names if name == target or name.endswith(f".{target}")]
        if not matches:
            choices = sorted({name.rsplit(".", 2)[-2] for name, _ in model.named_parameters() if "." in name})
            raise UserError(f"The model has no module {target} to train. Choose among: {', '.join(choices)}.")
        if target in named and all(re.fullmatch(frozen, name) for name in matches):
            raise UserError(f"{target} is frozen. Set freeze_vision_tower or freeze_multi_modal_projector to false.")
    return named or "all-linear"
