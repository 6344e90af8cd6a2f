"""Whether a decoder's modules are still as Transformers and PEFT built them.

The fused layers read the modules' weights and never call the modules. So they would silently ignore a hook, a replaced
module or a LoRA variant, and a model that has one keeps its own layers.
"""

from collections.abc import Iterable

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from zeroloop.model.experts import routed_forward
from zeroloop.model.fusable import activation_of
from zeroloop.model.probe import hooked
from zeroloop.model.recurrent import pass_input_by_position

# Apart from Transformers' own classes, a layer may contain these classes from these packages.
KNOWN_PACKAGES = ("torch", "peft", "bitsandbytes")
KNOWN_CLASSES = ("Linear", "Linear4bit", "Identity", "Dropout", "ModuleDict", "ParameterDict")


def why_modules_cannot_be_fused(decoder: PreTrainedModel) -> str | None:
    weights = [weight for _, weight in decoder.layers.named_parameters(remove_duplicate=False)]
    if len(set(weights)) < len(weights):
        return "layers share a weight"
    if hooked(decoder) or any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights):
        return "the decoder or one of its weights is hooked"

    activation_class = type(ACT2FN[activation_of(decoder.config)])
    for name, module in decoder.layers.named_modules(prefix="layers"):
        if module is decoder.layers:
            continue
        is_expected = type(module) is activation_class if name.endswith(".act_fn") else has_known_class(module)
        if not is_expected or hooked(module) or vars(module).get("attention_dropout"):
            return f"{name} is replaced or hooked"
        if isinstance(module, LoraLayer) and not is_plain_lora(module):
            return f"{name} is not one plain LoRA"
    return None


def has_known_class(module: nn.Module) -> bool:
    package = type(module).__module__.split(".")[0]
    return package == "transformers" or (package in KNOWN_PACKAGES and type(module).__name__ in KNOWN_CLASSES)


def is_plain_lora(module: LoraLayer) -> bool:
    """Whether it has exactly one adapter, which is active, has no bias, and is no variant such as DoRA."""
    has_one_active_adapter = list(module.lora_A) == module.active_adapters[:1]
    return has_one_active_adapter and not module.lora_variant and not any(module.lora_bias.values())


def has_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether any has a hook of the user's, and not only one of ours."""
    for module in modules:
        if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
        pre_hooks = module._forward_pre_hooks
        if pre_hooks and any(hook is not pass_input_by_position for hook in pre_hooks.values()):
            return True
    return False


def is_patched(module: nn.Module) -> bool:
    """Whether it has a `forward` of the user's. Experts in 4 bits have one of ours."""
    forward = vars(module).get("forward")
    return forward is not None and getattr(forward, "func", None) is not routed_forward
