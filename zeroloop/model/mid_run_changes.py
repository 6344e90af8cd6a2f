"""Refusing a change to the model that the rest of the run would ignore.

ZeRO fixes the set of trained weights when it starts, and fused layers and blocks copy each adapter's options. The
check runs before every forward pass, so it compares flat lists, and looks for names only once it has found a change.
"""

import copy
from operator import attrgetter

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from zeroloop.config import UserError

ADAPTER_OPTIONS = {
    "scaling": "scale",
    "active_adapter": "active adapter",
    "merged_adapters": "merged state",
}
read_adapter_options = attrgetter(*ADAPTER_OPTIONS)


class ChangeGuard:
    def __init__(self, model: nn.Module, honours_freezing: bool) -> None:
        """`model` is the Transformers or PEFT model. `honours_freezing` says that a frozen weight is held still."""
        self.model = model
        self.honours_freezing = honours_freezing
        self.adapters_were_disabled = False
        # `start` fills these. Until then, nothing is checked.
        self.parameters: list[nn.Parameter] = []
        self.trained: list[bool] = []
        self.first_adapter: LoraLayer | None = None
        self.fused_adapters: list[LoraLayer] = []
        self.options: list[tuple[object, ...]] = []
        self.fused_dropouts: list[nn.Dropout] = []
        self.dropout_rates: list[float] = []

    def start(self, fused_modules: nn.Module | None) -> None:
        """Note the model's present state. `fused_modules` holds those that fused layers or blocks stand in for."""
        self.parameters = list(self.model.parameters())
        self.trained = [parameter.requires_grad for parameter in self.parameters]
        self.first_adapter = next((module for module in self.model.modules() if isinstance(module, LoraLayer)), None)
        modules = list(fused_modules.modules()) if fused_modules is not None else []
        self.fused_adapters = [module for module in modules if isinstance(module, LoraLayer)]
        self.options = copy.deepcopy([read_adapter_options(adapter) for adapter in self.fused_adapters])
        dropouts = [dropout for adapter in self.fused_adapters for dropout in adapter.lora_dropout.values()]
        self.fused_dropouts = [dropout for dropout in dropouts if isinstance(dropout, nn.Dropout)]
        self.dropout_rates = [dropout.p for dropout in self.fused_dropouts]

    def check(self) -> None:
        self.check_fused_adapters()
        # PEFT's `disable_adapter()` freezes the adapters for the length of its block.
        if self.first_adapter is not None and self.first_adapter.disable_adapters:
            self.adapters_were_disabled = True
        elif torch.is_grad_enabled() and [parameter.requires_grad for parameter in self.parameters] != self.trained:
            self.check_trained_weights()

    def check_trained_weights(self) -> None:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        for parameter, was_trained in zip(self.parameters, self.trained, strict=True):
            name = names.get(parameter, "A replaced weight")
            if was_trained and not parameter.requires_grad and not self.honours_freezing:
                raise UserError(
                    f"{name} was frozen in mid-run, but the optimizer would go on moving it. "
                    "Freeze it in model_setup.py, or add --reference_mode, which honours this."
                )
            if was_trained or not parameter.requires_grad:
                continue
            if self.adapters_were_disabled and ".lora_" in name:
                parameter.requires_grad_(False)  # at its end, `disable_adapter()` unfreezes even what was frozen before
                continue
            raise UserError(
                f"{name} was unfrozen in mid-run, but the optimizer holds only the weights that were trained at the "
                "start. Leave it trained in model_setup.py, and with --reference_mode freeze it until you need it."
            )

    def check_fused_adapters(self) -> None:
        options = list(map(read_adapter_options, self.fused_adapters))
        if options != self.options:
            for adapter, current, original in zip(self.fused_adapters, options, self.options, strict=True):
                for label, value, original_value in zip(ADAPTER_OPTIONS.values(), current, original, strict=True):
                    if value != original_value:
                        raise fused_layers_would_ignore(f"The {label} of {self.name_of(adapter)} changed in mid-run")
        if [dropout.p for dropout in self.fused_dropouts] != self.dropout_rates:
            raise fused_layers_would_ignore("An adapter's dropout changed in mid-run")
        if len({adapter.disable_adapters for adapter in self.fused_adapters}) > 1:
            raise fused_layers_would_ignore("Only some of the adapters are disabled")

    def name_of(self, module: object) -> str:
        return next((name for name, other in self.model.named_modules() if other is module), "a replaced module")


def fused_layers_would_ignore(change: str) -> UserError:
    return UserError(
        f"{change}, which fused layers and blocks would ignore. Set fast_paths to false, which honours this."
    )
