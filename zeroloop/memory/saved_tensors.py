"""Counting the bytes that a decoder layer saves for the backward pass, while it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from peft.tuners.lora import LoraLayer
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from zeroloop.model.layer_widths import is_gated_mlp, is_rms_norm
from zeroloop.model.recurrent import recurrent_blocks


class SavedTensors:
    """Of one layer. It counts storages, since views share theirs, and leaves out the layer's weights."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.weights = {tensor.untyped_storage() for tensor in (*layer.parameters(), *layer.buffers())}
        self.saved: set[UntypedStorage] = set()
        self.saved_with_blocks: set[UntypedStorage] = set()  # if fused blocks ran in place of the modules they match
        self.largest_result_bytes = 0  # of any operation, whether it is saved or not
        self.open_blocks = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(saved_tensors_hooks(self.on_save, lambda packed: packed))  # no backward pass follows
            for block in fusable_modules(self.layer):
                hooks.enter_context(block.register_forward_pre_hook(self.enter_block))
                hooks.enter_context(block.register_forward_hook(self.leave_block))
                if is_gated_mlp(block):
                    for name in ("gate_proj", "up_proj"):
                        hooks.enter_context(block.get_submodule(name).register_forward_hook(self.keep_output))
            yield

    def on_save(self, tensor: Tensor) -> None:
        self.saved.add(tensor.untyped_storage())
        if not self.open_blocks:
            self.saved_with_blocks.add(tensor.untyped_storage())

    def on_result(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self.weights:
            self.largest_result_bytes = max(self.largest_result_bytes, storage.nbytes())

    # A fused block saves only its input, and an MLP also the outputs of gate_proj and up_proj.

    def enter_block(self, block: nn.Module, args: tuple[object, ...]) -> None:
        self.open_blocks += 1
        self.saved_with_blocks.update(arg.untyped_storage() for arg in args if isinstance(arg, Tensor))

    def leave_block(self, block: nn.Module, args: object, output: object) -> None:
        self.open_blocks -= 1

    def keep_output(self, linear: nn.Module, args: object, output: Tensor) -> None:
        self.saved_with_blocks.add(output.untyped_storage())

    def saved_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self.saved - self.weights)

    def saved_bytes_with_blocks(self) -> int:
        return sum(storage.nbytes() for storage in self.saved_with_blocks - self.weights)


def fusable_modules(layer: nn.Module) -> list[nn.Module]:
    """The norms, MLPs and adapted linear layers that fused blocks replace, as far as that shows without weights."""
    never_fused = {module for block in recurrent_blocks(layer) for module in block.modules()}
    fusable = []
    for name, module in layer.named_modules():
        if module in never_fused or "experts" in name.split("."):
            continue
        if any(isinstance(part, LoraLayer) and any(part.use_dora.values()) for part in module.modules()):
            continue
        is_adapted_linear = isinstance(module, LoraLayer) and type(module.get_base_layer()) is nn.Linear
        if is_adapted_linear or is_gated_mlp(module) or is_rms_norm(module):
            fusable.append(module)
    return fusable
