"""Which modules get LoRA adapters, and which parameters stay frozen, according to the settings.

`lora_target: all` is every projection of attention, recurrent blocks, MLPs and routed experts. PEFT's own "all-linear"
differs by model type: it skips the experts of some families, and adapts the routers of others.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zeroloop.config import Settings, UserError
from zeroloop.model.experts import expert_weight_names, is_router, unpacked_shape
from zeroloop.model.loading import frozen_parts, is_experts_class, takes_images

ALL = ("all", "all-linear")
# Transformers keeps the experts' gate and up projections in one parameter, which takes one adapter.
FUSED_PROJECTION = "gate_up_proj"
FUSED_HALVES = ("gate_proj", "up_proj")
LINEAR = (nn.Linear, Conv1D)  # GPT-2's Conv1D is a linear layer with a transposed weight
NEVER_CALLED = ["encoder_attn", "crossattention", "cross_attn", "pooler"]


@dataclass
class LoraTargets:
    """Three arguments of LoraConfig."""

    modules: list[str] | str  # target_modules
    excluded: str | None  # exclude_modules, a regex
    experts: list[str] = field(default_factory=list)  # target_parameters: the routed experts' 3-D weights


def choose(model: PreTrainedModel, settings: Settings) -> LoraTargets:
    frozen = frozen_pattern(model, settings)
    expert_weights = [name for name in stacked_weight_names(model) if not re.fullmatch(frozen, name)]
    named = checked_names(model, settings, expert_weights)
    leave_to_peft = settings.peft_lora_targets and settings.lora_experts

    unusable = unadaptable_modules(model, as_released=leave_to_peft)
    outside_all = [] if named or leave_to_peft else modules_outside_all(model)
    patterns = [frozen, *(rf"{re.escape(name)}(\..*)?" for name in unusable + outside_all)]
    excluded = "|".join(pattern for pattern in patterns if pattern) or None
    candidates = {name: module for name, module in model.named_modules() if not re.fullmatch(excluded or "", name)}
    head = model.get_output_embeddings()
    if outside_all and not expert_weights:
        # PEFT would save "all-linear" as bare names such as dense. In a run from that adapter, they would name more.
        linear = [name for name, module in candidates.items() if isinstance(module, LINEAR) and module is not head]
        return LoraTargets(linear, excluded)
    if leave_to_peft or not expert_weights:
        return LoraTargets(named or "all-linear", excluded)

    # On a mixture of experts, PEFT takes a bare name such as gate_proj to mean the experts too, at twice the rank.
    # It leaves a name alone that comes with its parent's, such as shared_expert.gate_proj.
    if named:
        modules = {shortest_name(name, named) for name in candidates if is_named(name, named)}
    else:
        modules = projection_targets(candidates, head)
    experts = set()
    if settings.lora_experts:
        experts = {shortest_name(name, named) for name in expert_weights if not named or names_weight(name, named)}
    if experts and settings.use_dora:
        raise UserError("PEFT has no DoRA for routed experts. Set lora_experts to false, or drop use_dora.")
    if not modules and not experts:
        raise UserError("lora_target names only the experts, and lora_experts leaves them out. Drop one of the two.")
    return LoraTargets(sorted(modules), excluded, sorted(experts))


def projection_targets(modules: dict[str, nn.Module], head: nn.Module) -> set[str]:
    """Names for all linear layers but the head: short ones, unless another kind of module shares that name.

    In Gemma 4's vision tower, self_attn.q_proj is a wrapper around a linear layer, which PEFT would refuse.
    """
    projections = [name for name, module in modules.items() if isinstance(module, nn.Linear) and module is not head]
    ambiguous = {shortest_name(name, []) for name in modules.keys() - projections}
    targets = set()
    for name in projections:
        short_name = shortest_name(name, [])
        targets.add(name if short_name in ambiguous else short_name)
    return targets


def stacked_weight_names(model: PreTrainedModel) -> list[str]:
    """The 3-D parameters that hold a matrix for each expert.

    Most are in a module called `experts`. JetMoE has a module for each projection, and Inkling has `shared_experts`.
    """
    names = expert_weight_names(model)
    for module_name, module in model.named_modules():
        if not is_experts_class(module):
            continue
        for name, parameter in module.named_parameters(module_name, recurse=False):
            if len(unpacked_shape(parameter)) == 3 and name not in names:
                names.append(name)
    return names


def frozen_pattern(model: PreTrainedModel, settings: Settings) -> str:
    """A regex for the names in a frozen vision tower or projector. For a text model it is empty."""
    return "|".join(rf"{re.escape(part)}(\..*)?" for part in frozen_parts(model, settings))


def unadaptable_modules(model: PreTrainedModel, as_released: bool) -> list[str]:
    """The names of the modules whose adapters would never get a gradient, or would not fit.

    `as_released` is the rule under `peft_lora_targets`: only the `out_proj` of any block with a `conv1d` is left out.
    """
    names = []
    for name, module in model.named_modules():
        has_convolution = hasattr(module, "conv1d")
        if as_released:
            if has_convolution:
                names.append(f"{name}.out_proj")
        elif has_convolution and hasattr(module, "D"):
            # Mamba hands these weights straight to its scan. A delta net has no skip weight `D`, and calls its modules.
            names += [f"{name}.out_proj", f"{name}.dt_proj"]
        elif type(module).__name__.endswith(("Indexer", "GroupedLinear")):
            # Sparse attention uses only the indices that its indexer picks.
            # DeepSeek V4's grouped layer is a Linear by class, but block-diagonal.
            names.append(name)
        elif hasattr(module, "correction_coefs") and module.config.altup_coef_clip is not None:
            # In training, Gemma 3n's AltUp clamps this layer's weight and applies it itself.
            names.append(f"{name}.correction_coefs")
    return names


def modules_outside_all(model: PreTrainedModel) -> list[str]:
    """The names of the modules that get an adapter only if `lora_target` names them."""
    routers = [name for name, module in model.named_modules() if is_router(model, name, module)]
    return routers + never_called_modules(model) + head_transforms(model)


def never_called_modules(model: PreTrainedModel) -> list[str]:
    """What half of an encoder-decoder, or an encoder, still carries when it is used alone as a causal model."""
    if takes_images(model.config):  # its encoder is the vision tower
        return []
    return [name for name, _ in model.named_modules() if is_named(name, NEVER_CALLED)]


def head_transforms(model: PreTrainedModel) -> list[str]:
    """The linear layers between the decoder and the output layer, as in the heads of BERT and RoBERTa."""
    if takes_images(model.config):  # its projector may lie outside the base model too
        return []
    known = {*model.base_model.modules(), model.get_output_embeddings()}
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module not in known]


def checked_names(model: PreTrainedModel, settings: Settings, expert_weights: list[str]) -> list[str]:
    """The names in `lora_target`, or none for `all`. PEFT would ignore a misspelt one if any other matches."""
    named = [target for target in settings.lora_target if target not in ALL]
    if named and len(named) < len(settings.lora_target):
        raise UserError(f"In lora_target, all stands alone. List every module, or put {named[0]} in additional_target.")

    module_names = [name for name, _ in model.named_modules()]
    frozen = frozen_pattern(model, settings)
    for target in (*named, *settings.additional_target):
        if target in named and any(is_named(name, [target]) for name in expert_weights):
            continue
        matches = [name for name in module_names if is_named(name, [target])]
        if target in named and target in FUSED_HALVES and any(is_fused(name) for name in expert_weights):
            if set(FUSED_HALVES) <= set(named):
                continue
            if not matches:
                raise UserError("The experts keep gate_proj and up_proj in one weight. Name both in lora_target.")
        if not matches:
            choices = sorted({name.rsplit(".", 2)[-2] for name, _ in model.named_parameters() if "." in name})
            raise UserError(f"The model has no module {target} to train. Choose among: {', '.join(choices)}.")
        if target in named and all(re.fullmatch(frozen, name) for name in matches):
            raise UserError(f"{target} is frozen. Set freeze_vision_tower or freeze_multi_modal_projector to false.")
    return named


def is_named(name: str, targets: list[str]) -> bool:
    """As in PEFT, a target is the end of a dotted name."""
    return any(f".{name}".endswith(f".{target}") for target in targets)


def is_fused(name: str) -> bool:
    return is_named(name, [FUSED_PROJECTION])


def names_weight(name: str, targets: list[str]) -> bool:
    """Whether `targets` ask for this weight of the experts."""
    if is_named(name, targets) or is_named(name.removesuffix(".weight"), targets):
        return True
    return is_fused(name) and set(FUSED_HALVES) <= set(targets)


def shortest_name(name: str, targets: list[str]) -> str:
    """The last two parts of a dotted name, unless the user's own name for it is longer, and so picks fewer layers."""
    with_parent = ".".join(name.split(".")[-2:])
    given = min((target for target in targets if is_named(name, [target])), key=len, default="")
    return max(with_parent, given, key=len)


def describe(model: nn.Module) -> str:
    """What has adapters, such as `28 x q_proj, v_proj; 12 x experts.down_proj`."""
    counts: Counter[str] = Counter()
    for name, module in model.named_modules():
        if not isinstance(module, LoraLayer):
            continue
        label = name.replace(".base_layer", "").rpartition(".")[2]
        if hasattr(module, "parameter_name"):
            label += f".{module.parameter_name}"
        counts[label] += 1
    groups = []
    for count in dict.fromkeys(counts.values()):
        groups.append(f"{count} x {', '.join(label for label in counts if counts[label] == count)}")
    return "; ".join(groups)
